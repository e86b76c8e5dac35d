// The view model, and the elements that several panels use.

import { h } from "./dom.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {Record<string, any>} JsonObject An object in an API response. */
/**
 * @typedef {object} View
 * @property {JsonObject} overview
 * @property {import("./chart.js").Sample[]} timeline
 * @property {Map<string, Record<string, number>>} rates Requests per second, by route and outcome.
 * @property {number} dataAgeSeconds Time since the last response.
 * @property {boolean} isStale Whether that is longer than the link explains.
 * @property {number} spanSeconds The time range of the charts.
 * @property {string} filter
 * @property {(options: { spanSeconds?: number, filter?: string }) => void} setOptions
 * @property {(question: string, operation: "set" | "lift", action: JsonObject) => void} confirmChange
 * @property {(changeId: string) => void} undoChange
 * @property {(index: number) => void} pressButton
 * @property {() => void} logOut
 */

export const MAX_ROWS = 25;

/** @type {(tone: string, text: string) => Child} */
export const renderBadge = (tone, text) => h(`span.badge.${tone}`, {}, text);

/** @type {(text: string) => string} */
export const formatLabel = (text) => text.replaceAll("_", " ");

/** @type {(view: View, label: string, question: string, operation: "set" | "lift", action: JsonObject) => Child} */
export const renderChangeButton = (view, label, question, operation, action) =>
  h(
    "button",
    {
      "data-key": question,
      "aria-label": question,
      onclick: () => view.confirmChange(question, operation, action),
    },
    label,
  );

/**
 * A title that starts with # marks a numeric column, and one with ~ is hidden on narrow screens.
 * @param {string[]} titles
 * @param {(Child | Child[])[][]} rows
 */
export function renderTable(titles, rows) {
  const columnClasses = titles.map(
    (title) => (title.includes("#") ? ".number" : "") + (title.includes("~") ? ".extra" : ""),
  );
  const head = h(
    "tr",
    {},
    titles.map((title, index) =>
      h(`th${columnClasses[index]}`, { scope: "col" }, title.replace(/^[#~]+/, "")),
    ),
  );
  const body = rows.slice(0, MAX_ROWS).map((row) =>
    h(
      "tr",
      {},
      row.map((cell, index) => h(`td${columnClasses[index]}`, {}, cell)),
    ),
  );
  const overflowNote = rows.length > MAX_ROWS && h("p.muted", {}, `and ${rows.length - MAX_ROWS} more`);
  return (
    rows.length > 0 &&
    h("div.scroll", {}, h("table", {}, h("thead", {}, head), h("tbody", {}, body)), overflowNote)
  );
}

/** @type {(title: string, ...parts: Child[]) => Child} */
export const renderCard = (title, ...parts) =>
  parts.some(Boolean) && h("section.card", { "data-key": title }, h("h2", {}, title), parts);
