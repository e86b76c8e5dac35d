// DOM construction, reconciliation and value formatting. Strings become text nodes, never markup.

/** @typedef {Node | string | number | null | undefined | false} Child */
/** @typedef {Record<string, string | number | boolean | ((event: Event) => unknown)>} Attributes */

const SVG_TAGS = ["svg", "path"];

/** @type {(id: string) => HTMLInputElement} */
export const getElement = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/**
 * Creates an element, in hyperscript style.
 * @param {string} selector A tag name, optionally followed by classes, such as `p.muted`.
 * @param {Attributes} attributes
 * @param {(Child | Child[])[]} children
 * @returns {HTMLElement}
 */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const namespace = SVG_TAGS.includes(tag) ? "http://www.w3.org/2000/svg" : "http://www.w3.org/1999/xhtml";
  const element = /** @type {HTMLElement} */ (document.createElementNS(namespace, tag));
  if (classes.length) element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") Object.assign(element, { [key]: value });
    else element.setAttribute(key, String(value));
  }
  const visibleChildren = children.flat().filter((child) => child || child === 0);
  element.append(...visibleChildren.map((child) => (child instanceof Node ? child : String(child))));
  return element;
}

/**
 * Reconciles the children of `current` with those of `next`. It reuses the existing nodes, so that
 * focus, scroll position and selection survive the update. A node whose `data-key` differs is
 * replaced, so that a button's action does not change during a click.
 * @param {HTMLElement} current
 * @param {HTMLElement} next
 */
export function patchChildren(current, next) {
  const nextNodes = [...next.childNodes];
  for (const [index, node] of nextNodes.entries()) {
    const existing = current.childNodes[index];
    if (!existing) current.append(node);
    else if (existing.nodeName !== node.nodeName) existing.replaceWith(node);
    else if (node instanceof Text) {
      if (existing.nodeValue !== node.data) existing.nodeValue = node.data;
    } else patchElement(/** @type {HTMLElement} */ (existing), /** @type {HTMLElement} */ (node));
  }
  while (current.childNodes.length > nextNodes.length) current.lastChild?.remove();
}

/**
 * @param {HTMLElement} current
 * @param {HTMLElement} next
 */
function patchElement(current, next) {
  if (current.dataset.key !== next.dataset.key) return current.replaceWith(next);
  if (current.hasAttribute("open")) next.setAttribute("open", "");
  for (const name of current.getAttributeNames()) if (!next.hasAttribute(name)) current.removeAttribute(name);
  for (const { name, value } of next.attributes)
    if (current.getAttribute(name) !== value) current.setAttribute(name, value);
  current.onclick = next.onclick;
  patchChildren(current, next);
}

const COMPACT_FORMAT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number | null | undefined} value */
export const formatNumber = (value) => (value == null ? "–" : COMPACT_FORMAT.format(value));

/** @param {number | null | undefined} ratio */
export const formatPercent = (ratio) => (ratio == null ? "–" : `${Math.round(ratio * 1000) / 10}%`);

/** @param {number | null | undefined} durationMs */
export const formatDuration = (durationMs) =>
  durationMs == null
    ? "–"
    : durationMs < 1000
      ? `${formatNumber(durationMs)} ms`
      : `${formatNumber(durationMs / 1000)} s`;

/** @param {string | number} time */
export function formatTime(time) {
  const date = new Date(time);
  const isWithin12Hours = Math.abs(Date.now() - date.getTime()) < 12 * 3600_000;
  return isWithin12Hours
    ? date.toLocaleTimeString("en-GB")
    : date.toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
}
