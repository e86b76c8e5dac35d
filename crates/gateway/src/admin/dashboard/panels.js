// Renders the overview document as the panels of the page.

import { renderChart } from "./chart.js";
import { formatDuration, formatNumber, formatPercent, formatTime, h } from "./dom.js";
import { renderDiagnosis } from "./findings.js";
import {
  formatLabel,
  MAX_ROWS,
  renderBadge,
  renderCard,
  renderChangeButton,
  renderTable,
} from "./widgets.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {import("./widgets.js").JsonObject} JsonObject */
/** @typedef {import("./widgets.js").View} View */

const MAX_UPSTREAM_CARDS = 12;

/** @param {View} view */
function renderToolbar({ overview, spanSeconds, setOptions, pressButton, logOut }) {
  /** @type {(seconds: number, label: string) => Child} */
  const renderSpanButton = (seconds, label) =>
    h(
      "button",
      { "aria-pressed": spanSeconds === seconds, onclick: () => setOptions({ spanSeconds: seconds }) },
      label,
    );
  /** @type {string[]} */
  const buttons = overview.buttons;
  return h(
    "nav",
    {},
    h(
      "p.buttons",
      {},
      buttons.map((label, index) => h("button.main", { onclick: () => pressButton(index) }, label)),
    ),
    h(
      "p.buttons",
      {},
      renderSpanButton(300, "5 minutes"),
      renderSpanButton(3600, "1 hour"),
      h("button", { onclick: logOut }, "Log out"),
    ),
  );
}

/** @param {View} view */
function renderCharts({ timeline, spanSeconds }) {
  /** @type {import("./chart.js").Line[]} */
  const traffic = [
    ["offered", "offered", "plain"],
    ["served", "served", "good"],
    ["shed", "shed", "warn"],
    ["degraded", "degraded", "other"],
    ["failed", "failed", "bad"],
    ["limited", "limited", "accent"],
    ["other", "other", "rest"],
  ];
  return h(
    "div.charts",
    {},
    renderChart("Requests a second", traffic, timeline, spanSeconds, formatNumber),
    renderChart(
      "Latency",
      [
        ["p99_ms", "p99", "plain"],
        ["mean_ms", "mean", "accent"],
      ],
      timeline,
      spanSeconds,
      formatDuration,
    ),
    renderChart(
      "At once",
      [
        ["limit", "limit", "plain"],
        ["in_flight", "in flight", "accent"],
      ],
      timeline,
      spanSeconds,
      formatNumber,
    ),
  );
}

/** @param {View} view */
function renderOverrides(view) {
  /** @type {{ [list: string]: JsonObject[] }} */
  const { settings: overrides, faults } = view.overview;
  const rows = overrides.map((override) => [
    override.text,
    override.why,
    `${override.who}, ${formatTime(override.since)}`,
    override.until ? formatTime(override.until) : "it is lifted",
    renderChangeButton(view, "Lift", `Lift “${override.text}”?`, "lift", override.lift),
  ]);
  const faultRows = faults.map((fault) => [
    [renderBadge("bad", "drill"), " ", fault.text],
    "",
    "",
    formatTime(fault.until),
    "",
  ]);
  return renderCard(
    "In force",
    renderTable(["Setting", "Why", "~Set by", "~Until", "#"], [...faultRows, ...rows]),
  );
}

/** @param {View} view */
function renderRoutes(view) {
  /** @type {JsonObject[]} */
  const routes = view.overview.routes;
  const routeStats = routes
    .filter((route) => route.name.toLowerCase().includes(view.filter.toLowerCase()))
    .map((route) => {
      const rates = view.rates.get(route.name) ?? {};
      const offered = Object.values(rates).reduce((sum, rate) => sum + rate, 0);
      const { served = 0, ...otherRates } = rates;
      const [topOutcome] = Object.entries(otherRates)
        .filter(([, rate]) => rate > 0)
        .sort(([, leftRate], [, rightRate]) => rightRate - leftRate);
      return {
        route,
        offered,
        served,
        topOutcome,
        isImpaired: route.degraded > 0 || route.open_breakers.length > 0,
      };
    });
  // A list within MAX_ROWS keeps the config's order, so that its rows do not move.
  if (routeStats.length > MAX_ROWS)
    routeStats.sort(
      (a, b) => +b.isImpaired - +a.isImpaired || +!!b.topOutcome - +!!a.topOutcome || b.offered - a.offered,
    );
  const rows = routeStats.map(({ route, offered, served, topOutcome }) => {
    const action = { action: "degrade", target: route.name };
    const hasOverride = view.overview.settings.some(
      (/** @type {JsonObject} */ override) =>
        override.lift.action === "degrade" && override.lift.target === route.name,
    );
    const badges = [
      route.degraded > 0 && renderBadge("other", `off for ${formatPercent(route.degraded)}`),
      route.open_breakers.length > 0 && renderBadge("bad", "breaker open"),
      route.canary !== null && renderBadge("accent", `canary ${formatPercent(route.canary)}`),
      topOutcome &&
        renderBadge("warn", `${formatPercent(topOutcome[1] / offered)} ${formatLabel(topOutcome[0])}`),
    ];
    return [
      [h("b", {}, route.name), ...badges],
      route.priority ?? "–",
      formatNumber(Math.round(offered)),
      offered ? formatPercent(served / offered) : "–",
      route.budget
        ? h(
            route.budget.left < 0.25 ? "span.bad" : "span",
            { title: `burning at ${formatNumber(route.budget.burn_rate)}×` },
            formatPercent(Math.max(0, route.budget.left)),
          )
        : "–",
      route.priority &&
        (hasOverride
          ? renderChangeButton(view, "Restore", `Restore ${route.name}?`, "lift", action)
          : renderChangeButton(view, "Degrade", `Degrade ${route.name}?`, "set", action)),
    ];
  });
  /** @param {Event} event */
  const oninput = (event) =>
    view.setOptions({ filter: /** @type {HTMLInputElement} */ (event.target).value });
  const searchInput =
    routes.length > MAX_ROWS &&
    h("input", { type: "search", placeholder: "Find a route", "aria-label": "Find a route", oninput });
  return renderCard(
    "Routes",
    searchInput,
    renderTable(["Route", "~Priority", "#~Per second", "#Served", "#~Budget left", "#"], rows),
  );
}

/** @type {(view: View, endpoint: JsonObject, canDrain: boolean) => (Child | Child[])[]} */
function renderEndpointCells(view, { address, out, share, latency_ms: latencyMs, lift }, canDrain) {
  if (lift) {
    const button = renderChangeButton(view, "Undrain", `Undrain ${lift.target}?`, "lift", lift);
    return [[address, renderBadge("other", "drained")], "–", "–", button];
  }
  const action = { action: "drain", target: address };
  return [
    [address, out ? renderBadge("bad", formatLabel(out)) : renderBadge("good", "up")],
    formatPercent(share),
    formatDuration(latencyMs),
    canDrain && renderChangeButton(view, "Drain", `Drain ${address}?`, "set", action),
  ];
}

/** @type {(view: View, zone: string) => Child[]} */
function renderZoneCells(view, zone) {
  const action = { action: "drain-zone", target: zone };
  return [
    h("b", {}, `Zone ${zone}`),
    "",
    "",
    renderChangeButton(view, "Drain", `Drain zone ${zone}?`, "set", action),
  ];
}

/** @type {(view: View, upstream: JsonObject) => Child} */
function renderUpstream(view, { name, limit, queued, capacity_used: used, observing, endpoints, drained }) {
  /** @type {JsonObject[]} */
  const allEndpoints = [...endpoints, ...drained];
  // Ejected and drained endpoints come first, so that a long list cannot hide them.
  const { problems = [], healthy = [] } = Object.groupBy(allEndpoints, ({ out, lift }) =>
    out || lift ? "problems" : "healthy",
  );
  const zones = Map.groupBy(healthy, (endpoint) => endpoint.zone ?? "");
  /** @type {(endpoint: JsonObject) => (Child | Child[])[]} */
  const renderCells = (endpoint) => renderEndpointCells(view, endpoint, endpoints.length > 1);
  const hasZones = new Set(allEndpoints.map((endpoint) => endpoint.zone)).size > 1;
  const rows = [
    ...problems.map(renderCells),
    ...[...zones].flatMap(([zone, members]) => [
      ...(zone && hasZones ? [renderZoneCells(view, zone)] : []),
      ...members.map(renderCells),
    ]),
  ];
  const details = [
    `limit ${formatNumber(limit)}`,
    `${queued} waiting`,
    used !== null && `${formatPercent(used)} of capacity`,
    observing && "observing only",
  ];
  return renderCard(
    `Upstream ${name}`,
    h("p.muted", {}, details.filter(Boolean).join(" · ")),
    renderTable(["Endpoint", "#Share", "#~Latency", "#"], rows),
  );
}

/** @param {View} view */
function renderTopUsage(view) {
  /** @type {{ [list: string]: JsonObject[] }} */
  const { addresses, keys, classes } = view.overview.top;
  const usageTitles = ["#Requests", "#~Service time", "#Rejections"];
  /** @type {(usage: JsonObject) => Child[]} */
  const formatUsage = (usage) => [
    formatNumber(usage.requests),
    formatDuration(usage.service_time_ms),
    formatNumber(usage.rejections),
  ];
  /** @type {(row: JsonObject) => (Child | Child[])[]} */
  const renderCallerCells = (row) => [
    [row.caller, row.dominant && renderBadge("warn", "dominant")],
    ...formatUsage(row),
  ];
  const addressRows = addresses.map((row) => [
    ...renderCallerCells(row),
    renderChangeButton(view, "Deny", `Deny ${row.caller}?`, "set", { action: "deny", target: row.caller }),
  ]);
  const classRows = classes.map((row) => [
    [row.class, h("div.muted", {}, `route ${row.route}`)],
    ...formatUsage(row),
  ]);
  return [
    renderCard(
      "Top callers, last minute",
      renderTable(["Address", ...usageTitles, "#"], addressRows),
      renderTable(["Caller key (hash)", ...usageTitles], keys.map(renderCallerCells)),
    ),
    renderCard("Top request classes, last minute", renderTable(["Class", ...usageTitles], classRows)),
  ];
}

/** @param {View} view */
function renderHistory({ overview, undoChange }) {
  /** @type {JsonObject[]} */
  const changes = overview.history;
  const rows = changes.map(({ id, time, who, why, text, undoable }) => [
    [text, h("div.muted", {}, `${who}, ${formatTime(time)}`, why && `: ${why}`)],
    undoable &&
      h("button", { "data-key": id, "aria-label": `Undo ${text}`, onclick: () => undoChange(id) }, "Undo"),
  ]);
  return renderCard("History", renderTable(["Change", "#"], rows));
}

/** @param {View} view */
function renderDetailCards(view) {
  /** @type {{ [list: string]: JsonObject[] }} */
  const { fleet, limits, hot_keys: hotKeys, jobs, drills, events } = view.overview;
  const { cache, plan_actions: planActions, dependencies } = view.overview;
  const gatewayRows = fleet
    .toSorted((a, b) => a.name.localeCompare(b.name))
    .map(({ name, zone, now: sample, trouble: finding }) => [
      [
        name,
        finding
          ? renderBadge(finding.urgent ? "bad" : "warn", finding.what)
          : renderBadge("good", "no findings"),
      ],
      zone ?? "–",
      formatNumber(sample.offered),
      formatNumber(sample.served),
    ]);
  const nodeRows = Object.entries(dependencies).flatMap(([name, { nodes }]) =>
    nodes.map((/** @type {JsonObject} */ node) => [
      [
        h("b", {}, name),
        " ",
        node.address,
        !node.up
          ? renderBadge("bad", "down")
          : node.role === "replica" && !node.fresh
            ? renderBadge("warn", "behind")
            : renderBadge("good", "up"),
      ],
      node.role ?? "–",
      node.lag_seconds === null ? "–" : `${formatNumber(node.lag_seconds)} s`,
    ]),
  );
  const limitRows = limits.map((limit) => [
    limit.name,
    formatPercent(limit.refused_share),
    limit.top_refused
      .slice(0, 3)
      .map((/** @type {JsonObject} */ entry) =>
        h("div", {}, `${entry.key} (${formatNumber(entry.refused)})`),
      ),
  ]);
  const jobRows = jobs.map(
    ({
      name,
      report: {
        next,
        running,
        runs: [lastRun],
      },
    }) => [
      [
        name,
        running && renderBadge("accent", "running"),
        lastRun &&
          renderBadge(lastRun.outcome === "succeeded" ? "good" : "bad", formatLabel(lastRun.outcome)),
      ],
      lastRun?.detail,
      formatTime(next),
    ],
  );
  const drillRows = drills
    .toReversed()
    .map((drill) => [
      [drill.name, renderBadge(drill.passed ? "good" : "bad", drill.passed ? "passed" : "failed")],
      drill.summary,
      formatTime(drill.finished),
    ]);
  const eventItems = events.map((event) =>
    h(
      `li.${event.is_bad ? "warn" : "good"}`,
      {},
      h("time", {}, formatTime(event.time)),
      h("span", {}, h("b", {}, `${event.kind} ${event.subject}`), " ", event.text),
    ),
  );
  return [
    renderCard("Fleet", renderTable(["Gateway", "~Zone", "#Offered", "#Served"], gatewayRows)),
    renderCard("Dependencies", renderTable(["Node", "Role", "#Lag"], nodeRows)),
    renderCard("Rate limits", renderTable(["Limit", "#Refused, last minute", "Most refused"], limitRows)),
    renderCard(
      "Cache",
      cache &&
        h(
          "p.muted",
          {},
          `${formatNumber(cache.entries)} entries · ${formatNumber(cache.bytes / 2 ** 20)} MiB`,
        ),
      renderTable(
        ["Hot key", "#Hits a second"],
        hotKeys.slice(0, 8).map((hotKey) => [hotKey.url, formatNumber(hotKey.hits_per_second)]),
      ),
    ),
    renderCard(
      "Plans",
      renderTable(
        ["Plan", "#"],
        Object.entries(planActions).map(([plan, actions]) => [
          [h("b", {}, plan), h("div.muted", {}, actions.join("; "))],
          renderChangeButton(view, "Apply", `Apply plan ${plan}?`, "set", { action: "plan", target: plan }),
        ]),
      ),
    ),
    renderCard("Jobs", renderTable(["Job", "~Last run", "#Next"], jobRows)),
    renderCard("Drills", renderTable(["Drill", "~Result", "#When"], drillRows)),
    renderCard(
      "Events",
      eventItems.length
        ? h("ol.events", { tabindex: 0, "aria-label": "Events" }, eventItems)
        : h("p.muted", {}, "Nothing has happened yet."),
    ),
  ];
}

/** @param {View} view */
export function renderPage(view) {
  const { upstreams, version, pid } = view.overview;
  /** @type {(upstream: JsonObject) => number} */
  const hasEjectedEndpoint = (upstream) =>
    +upstream.endpoints.some((/** @type {JsonObject} */ endpoint) => endpoint.out);
  /** @type {JsonObject[]} */
  const sortedUpstreams =
    upstreams.length > MAX_UPSTREAM_CARDS
      ? upstreams.toSorted(
          (/** @type {JsonObject} */ a, /** @type {JsonObject} */ b) =>
            hasEjectedEndpoint(b) - hasEjectedEndpoint(a) || b.in_flight - a.in_flight,
        )
      : upstreams;
  const overflowCard =
    sortedUpstreams.length > MAX_UPSTREAM_CARDS &&
    renderCard(
      "More upstreams",
      h(
        "p.muted",
        {},
        `${sortedUpstreams.length - MAX_UPSTREAM_CARDS} quieter ones are in “seawall ctl status”.`,
      ),
    );
  return h(
    "main",
    {},
    renderDiagnosis(view),
    h(
      view.isStale ? "div.body.outdated" : "div.body",
      {},
      renderToolbar(view),
      renderCharts(view),
      h("div.controls", {}, renderOverrides(view)),
      h("div.controls", {}, renderRoutes(view)),
      h(
        "div.cards",
        {},
        sortedUpstreams.slice(0, MAX_UPSTREAM_CARDS).map((upstream) => renderUpstream(view, upstream)),
        overflowCard,
        renderTopUsage(view),
        renderHistory(view),
        renderDetailCards(view),
      ),
      h("footer.muted", {}, `Seawall ${version}, process ${pid}`),
    ),
  );
}
