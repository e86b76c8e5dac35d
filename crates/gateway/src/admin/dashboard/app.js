// Polls `/api/overview` each second, and renders it.

import { changeEvents, confirmChange, reconcileChanges, showToast, undoChange } from "./changes.js";
import { getElement, h, patchChildren } from "./dom.js";
import { renderPage } from "./panels.js";
import { callApi, isLoggedIn, logOut, sessionEvents, startSession } from "./session.js";

/** @typedef {import("./widgets.js").JsonObject} JsonObject */

const POLL_INTERVAL_MS = 1000;
/** Long enough for the first overview to arrive over a slow link. */
const REQUEST_TIMEOUT_MS = 30_000;
/** Data is stale after this time plus twice the duration of the last request. */
const STALE_MS = 4000;

/** `performance.now()` at the last overview response, or 0 if there has been none. */
let lastResponseMs = 0;
let lastRequestDurationMs = 0;
/** The time range that `view.timeline` has been loaded for. */
let loadedSeconds = 0;
let requestCount = 0;
let activeRequestCount = 0;

/** @type {import("./widgets.js").View} */
const view = {
  overview: {},
  timeline: [],
  rates: new Map(),
  dataAgeSeconds: 0,
  isStale: false,
  spanSeconds: 300,
  filter: "",
  setOptions(options) {
    Object.assign(view, options);
    redrawPage();
  },
  confirmChange,
  undoChange,
  logOut,
  pressButton: (index) =>
    callApi("press", REQUEST_TIMEOUT_MS, { button: index }).then(
      ({ text }) => showToast(text),
      (error) => showToast(error.message),
    ),
};

function redrawPage() {
  if (!lastResponseMs) return;
  const ageMs = performance.now() - lastResponseMs;
  view.dataAgeSeconds = ageMs / 1000;
  view.isStale = ageMs >= STALE_MS + 2 * lastRequestDurationMs;
  patchChildren(getElement("page"), renderPage(view));
  document.title = `${document.querySelector("header h1")?.textContent} Seawall`;
}

/**
 * @param {JsonObject[]} routes
 * @param {number} elapsedSeconds
 */
function updateRates(routes, elapsedSeconds) {
  /** @type {JsonObject[]} */
  const previousRoutes = view.overview.routes ?? [];
  const previousByName = new Map(previousRoutes.map((route) => [route.name, route.outcomes]));
  view.rates = new Map(
    routes.map(({ name, outcomes }) => {
      const previousCounts = previousByName.get(name) ?? outcomes;
      const rates = Object.entries(outcomes).map(([outcome, count]) => [
        outcome,
        Math.max(0, Number(count) - (previousCounts[outcome] ?? 0)) / elapsedSeconds,
      ]);
      return [name, Object.fromEntries(rates)];
    }),
  );
}

async function refreshOverview() {
  const requestNumber = ++requestCount;
  const startedAtMs = performance.now();
  const spanSeconds = Math.max(view.spanSeconds, loadedSeconds);
  const keptSamples = spanSeconds > loadedSeconds ? [] : view.timeline;
  const query = `after=${keptSamples.at(-1)?.time ?? 0}&limit=${spanSeconds}`;
  const overview = await callApi(`overview?${query}`, REQUEST_TIMEOUT_MS);
  // A later request reflects a change that this one may have missed.
  if (requestNumber !== requestCount || !isLoggedIn()) return;
  const nowMs = performance.now();
  // The extra refresh after a change comes too soon to compute a rate.
  if (nowMs - lastResponseMs > POLL_INTERVAL_MS / 2)
    updateRates(overview.routes, (nowMs - lastResponseMs) / 1000);
  view.timeline = [...keptSamples, ...overview.timeline].slice(-spanSeconds);
  view.overview = overview;
  loadedSeconds = spanSeconds;
  lastResponseMs = nowMs;
  lastRequestDurationMs = nowMs - startedAtMs;
  reconcileChanges(overview.history);
  redrawPage();
}

/** Ignores errors: the page reports stale data instead. */
async function pollOverview() {
  if (!isLoggedIn() || document.hidden) return;
  activeRequestCount += 1;
  await refreshOverview().catch(() => {});
  activeRequestCount -= 1;
}

sessionEvents.addEventListener("login", () => {
  if (!lastResponseMs) getElement("page").replaceChildren(h("p.muted", {}, "Waiting for the gateway…"));
  pollOverview();
});
sessionEvents.addEventListener("logout", () => {
  lastResponseMs = 0;
  getElement("page").replaceChildren();
});
changeEvents.addEventListener("change", pollOverview);
document.onvisibilitychange = pollOverview;
setInterval(() => {
  if (!document.hidden) redrawPage();
}, 2 * POLL_INTERVAL_MS);

await startSession();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
  if (activeRequestCount === 0) await pollOverview();
}
