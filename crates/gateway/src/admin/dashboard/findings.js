// Renders the diagnosis at the top of the page.

import { formatTime, h } from "./dom.js";
import { renderChangeButton } from "./widgets.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {import("./widgets.js").JsonObject} JsonObject */
/** @typedef {import("./widgets.js").View} View */

const MAX_OTHER_FINDINGS = 5;

/** @type {Record<string, string>} */
const TONE_BY_HEALTH = { healthy: "good", idle: "plain", unconfirmed: "warn" };

/** @type {(tone: string, title: string, ...parts: Child[]) => Child} */
const renderHeader = (tone, title, ...parts) =>
  h(`header.${tone}`, {}, h("h1", { tabindex: -1 }, `${title}.`), parts);

/** @type {(view: View, step: JsonObject) => Child[]} */
function renderNextStep(view, { text, command, set, lift }) {
  const action = set ?? lift;
  const label = action && `${set ? "Apply" : "Lift"} “${action.action} ${action.target}”`;
  const control = action
    ? renderChangeButton(view, label, `${label}?`, set ? "set" : "lift", action)
    : h("code", {}, command);
  return [`${text}: `, control];
}

/** @type {(view: View, finding: JsonObject) => Child} */
function renderDetails(view, { evidence, since, doing, next }) {
  /** @type {[string, Child | Child[]][]} */
  const details = [
    ["Evidence", evidence],
    ["Since", formatTime(since)],
    ["Seawall", doing],
    ["Next", renderNextStep(view, next)],
  ];
  const terms = details
    .filter(([, value]) => value)
    .flatMap(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]);
  return h("dl", {}, terms);
}

/** @param {View} view */
export function renderDiagnosis(view) {
  if (view.isStale) {
    const title = `No word from the gateway for ${Math.floor(view.dataAgeSeconds)} seconds`;
    return renderHeader("stale", title, h("p", {}, "The data below is from then."));
  }
  /** @type {{ [key: string]: JsonObject[] }} */
  const { troubles: findings } = view.overview;
  if (findings.length === 0) {
    const { health, what, evidence } = view.overview.summary;
    return renderHeader(TONE_BY_HEALTH[health], what, h("p", {}, evidence));
  }
  const [first, ...others] = findings;
  const items = others
    .slice(0, MAX_OTHER_FINDINGS)
    .map((finding) =>
      h(
        "details",
        { "data-key": `${finding.cause} ${finding.subject}` },
        h("summary", {}, `${finding.what}.`),
        renderDetails(view, finding),
      ),
    );
  const omittedCount = others.length - items.length;
  return renderHeader(
    findings.some((finding) => finding.urgent) ? "bad" : "warn",
    first.what,
    renderDetails(view, first),
    ...items,
    omittedCount > 0 && h("p.muted", {}, `and ${omittedCount} more in “seawall ctl status”`),
  );
}
