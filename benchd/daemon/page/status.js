// Keeps the page's data fresh, and draws the view that the address names.
//
// The page decides nothing about health. Each state, reason and start time is the daemon's.

import { getJson } from "./api.js";
import { html, render } from "./dom.js";
import { probeKey, probeName } from "./format.js";
import { footer, header, verdict } from "./header.js";
import { chartedProbes, overview } from "./overview.js";
import { openAlarms } from "./parts.js";
import { probeView } from "./probe_view.js";
import { rangeCovering } from "./ranges.js";
import { currentRoute } from "./route.js";
import { TimeZone } from "./time.js";

// All in seconds. A large fleet is refreshed less often, so that a page does not load the daemon.
const [REFRESH, REFRESH_PER_PROBE] = [2, 0.005];
const [STATUS_TIMEOUT, HISTORY_TIMEOUT] = [5, 30];
const [RETRY_HISTORY, LONGEST_HISTORY_AGE] = [10, 300];
const OVERVIEW_PERIOD = 12 * 3600; // the default range covers this, if the history does

const root = document.getElementById("page");
const page = { status: null, statusError: null, zone: new TimeZone(storedZone() === "utc"), defaultRange: null };
const ui = { pointer: null, expanded: new Map() };
const histories = new Map(); // by query: the last answer or error, and when to ask again
let refreshTimer = null; // null during a refresh
let isDrawDue = false;

function storedZone(value) {
  try {
    return value ? localStorage.setItem("zone", value) : localStorage.getItem("zone");
  } catch {
    return null; // the browser may forbid storage
  }
}

function switchZone() {
  update(() => (page.zone = new TimeZone(!page.zone.isUtc)));
  storedZone(page.zone.isUtc ? "utc" : "local");
}

function update(change) {
  change();
  if (!isDrawDue) requestAnimationFrame(draw);
  isDrawDue = true;
}

// The default is chosen once for each address, so that the charts do not jump when an alarm clears.
function periodOf(route) {
  const { status } = page;
  if (!status?.history) return {};
  if (!page.defaultRange) {
    const probe = status.probes.find((each) => probeKey(each) === probeKey(route));
    const starts = probe?.problems.length ? [probe.since, ...openAlarms(probe).map((alarm) => alarm.onset)] : [];
    const wanted = route.probe ? Math.min(status.time, ...starts) : status.time - OVERVIEW_PERIOD;
    page.defaultRange = rangeCovering(status.history, status.time - Math.max(wanted, status.history.began_at ?? status.time));
  }
  return { since: route.parameters.since || page.defaultRange, until: route.parameters.until };
}

const historyQuery = ({ target, probe }, period) => JSON.stringify({ target, probe, ...period });

function wantedHistories(route) {
  if (!page.status?.history || page.statusError) return [];
  return (route.probe ? [route] : [{}, ...chartedProbes(page.status)]).map((each) => historyQuery(each, periodOf(route)));
}

function refreshHistories() {
  const wanted = wantedHistories(currentRoute());
  if (wanted.length) for (const query of histories.keys()) if (!wanted.includes(query)) histories.delete(query);
  if (document.hidden) return;
  for (const query of wanted) {
    if (!histories.has(query)) histories.set(query, { dueAt: 0 });
    if (histories.get(query).dueAt <= performance.now()) loadHistory(query, histories.get(query));
  }
}

async function loadHistory(query, entry) {
  let lifetime = RETRY_HISTORY;
  entry.dueAt = Infinity;
  try {
    entry.content = await getJson("api/history", JSON.parse(query), HISTORY_TIMEOUT);
    entry.error = null;
    lifetime = Math.min(entry.content.step / (entry.content.probes ? 30 : 6), LONGEST_HISTORY_AGE);
    if (entry.content.probes) lifetime = Math.max(lifetime, page.status.history?.step_seconds ?? 0);
  } catch (error) {
    Object.assign(entry, { content: null, error });
  }
  entry.dueAt = performance.now() + 1000 * lifetime;
  draw();
}

async function refresh() {
  clearTimeout(refreshTimer);
  refreshTimer = null;
  const delay = Math.max(REFRESH, REFRESH_PER_PROBE * (page.status?.probes.length ?? 0));
  try {
    const status = await getJson("api/status", { points: "false" }, Math.max(STATUS_TIMEOUT, 2 * delay));
    if (changes(status) !== changes(page.status)) expireHistories();
    Object.assign(page, { status, statusError: null });
  } catch (error) {
    page.statusError = error;
  }
  refreshTimer = setTimeout(refresh, 1000 * delay);
  draw();
  refreshHistories();
}

// An alarm that clears should be among the past ones at once.
const changes = (status) => status?.past_alarms[0]?.cleared_at;

function expireHistories() {
  for (const entry of histories.values()) if (entry.dueAt < Infinity) entry.dueAt = 0;
}

function draw() {
  isDrawDue = false;
  const route = currentRoute();
  const period = periodOf(route);
  const context = {
    ...page,
    route,
    period,
    ui,
    update,
    switchZone,
    historyOf: (probe) => histories.get(historyQuery(probe, period))?.content,
    historyError: [...histories.values()].find((entry) => entry.error)?.error,
  };
  let view = null;
  try {
    view = page.status && (route.probe ? probeView(context) : overview(context));
  } catch (error) {
    context.statusError = error; // or the page would go on showing its last, perhaps healthy, state
    reportError(error);
  }
  render(root, [header(context), html("main", { class: `view${context.statusError ? " stale" : ""}` }, view), footer(context)]);
  showInTab(verdict(context), route);
}

function showInTab(parts, route) {
  const title = `${route.probe ? `${probeName(route)} · ` : ""}${parts.map((part) => part.text).join(", ")} · benchd`;
  if (document.title === title) return;
  document.title = title;
  const shown = [...root.querySelectorAll("h1 > *")];
  const colour = getComputedStyle(shown.find((part) => !part.matches(".ok")) ?? shown[0]).color;
  const icon = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 2 2"><circle cx="1" cy="1" r=".8" fill="${colour}"/></svg>`;
  document.querySelector("link[rel=icon]").href = `data:image/svg+xml,${encodeURIComponent(icon)}`;
}

addEventListener("hashchange", (event) => {
  const [before, after] = [event.oldURL, event.newURL].map((url) => new URL(url).hash.split("?")[0] || "#/");
  ui.pointer = null;
  if (before !== after) {
    page.defaultRange = null;
    ui.expanded.clear();
    scrollTo(0, 0);
  }
  refreshHistories();
  draw();
});
addEventListener("resize", () => update(() => {}));
// A browser slows the timers of a hidden tab, whose last state may be minutes old.
document.addEventListener("visibilitychange", () => !document.hidden && refreshTimer && refresh());
draw();
refresh();
