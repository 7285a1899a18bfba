// The tables of alarms, failures and events. In the view of all probes, each row names its probe.

import { html } from "./dom.js";
import { number, probeKey, probeName, span, words } from "./format.js";
import { badge, dim, expandable, openAlarms } from "./parts.js";
import { addressAround } from "./route.js";

const FIRST_ROWS = 8;
const ENDINGS = { recovered: "recovered", accepted: "accepted as the baseline", removed: "the probe was removed" };

export function evidence({ zone }, alarm) {
  return html(
    "ul",
    { class: "evidence" },
    alarm.evidence.map((line) => html("li", {}, line)),
    alarm.evidence_period && html("li", { class: "dim" }, `measured ${zone.period(...alarm.evidence_period)}`),
  );
}

// The daemon's memory since it started, in the form of the history, for when there is none.
export function listsOfStatus(status) {
  return {
    alarms: status.past_alarms.map((alarm) => ({ ...alarm, seen_at: alarm.cleared_at, evidence: [] })),
    failures: status.failures.map((failure) => ({ ...failure, last: failure.time })),
    events: [],
  };
}

export function lists(context, source, isWanted) {
  const identity = (item, alarm) => `${probeKey(item)} ${alarm.signal} ${alarm.onset}`;
  const open = new Set(context.status.probes.flatMap((probe) => openAlarms(probe).map((alarm) => identity(probe, alarm))));
  const past = source.alarms.filter((alarm) => !open.has(identity(alarm, alarm))).sort((a, b) => b.onset - a.onset);
  const table = (title, all, items, head, row) =>
    listTable(context, title, items.filter(isWanted), head, row, all.length >= source.list_limit);
  return [
    table("Past alarms", source.alarms, past, ["Began", "Lasted", "At its peak"], (alarm) => alarmRow(context, alarm)),
    table("Failures", source.failures, source.failures, ["Last seen", "Requests", "Error"], (failure) =>
      failureRow(context, failure, source),
    ),
    table("Events", source.events, source.events, ["Time", "Event"], eventRow),
  ];
}

function alarmRow(context, alarm) {
  const ending = ENDINGS[alarm.ending] ?? "its end was not observed";
  const summary = [badge(alarm.severity), " ", alarm.summary, dim(`; ${ending}`)];
  return {
    key: `${alarm.signal} ${alarm.onset}`,
    time: alarm.onset,
    period: [alarm.onset, alarm.seen_at],
    cells: [
      span(alarm.seen_at - alarm.onset),
      alarm.evidence.length ? html("details", {}, html("summary", {}, summary), evidence(context, alarm)) : summary,
    ],
  };
}

// Messages are counted by the hour, so a count may reach outside the period that is shown.
function failureRow({ zone }, failure, { since, until }) {
  const isWider = failure.first < since || failure.last > until;
  const scope = isWider && dim(` (counted over ${zone.period(failure.first, failure.last)})`);
  return {
    key: `${failure.outcome} ${failure.error}`,
    time: failure.last,
    period: [failure.first ?? failure.last, failure.last],
    cells: [`${number(failure.count)}×`, [badge("down", words(failure.outcome)), " ", failure.error, scope]],
  };
}

function eventRow(event) {
  return {
    key: `${event.kind} ${event.time}`,
    time: event.time,
    period: [event.time, event.time],
    cells: [[event.state && [badge(event.state), " "], event.text]],
  };
}

function listTable(context, title, items, head, describe, isTruncated) {
  if (!items.length) return null;
  const { route, zone, status } = context;
  const { shown, button } = expandable(context, title, items, FIRST_ROWS);
  const row = (item) => {
    const { key, time, period, cells } = describe(item);
    const probe = route.probe ? route : item.probe ? item : status.probes.find((each) => each.target === item.target);
    const when = zone.moment(time, status.time);
    return html(
      "tr",
      { key: `${probeKey(item)} ${key}` },
      html("td", { class: "when" }, probe && status.history ? html("a", { href: addressAround(probe, ...period) }, when) : when),
      !route.probe && html("td", { class: "who" }, probeName(item) || "benchd"),
      cells.map((cell, index) => html("td", { class: index === cells.length - 1 ? "what" : "amount" }, cell)),
    );
  };
  const columns = route.probe ? head : [head[0], "Probe", ...head.slice(1)];
  return html(
    "section",
    { key: title, "aria-label": title },
    html("h2", {}, title, isTruncated && dim(" only the newest; choose a shorter period for others")),
    html(
      "table",
      { class: "list" },
      html("thead", {}, html("tr", {}, columns.map((name) => html("th", {}, name)))),
      html("tbody", {}, shown.map(row)),
    ),
    button,
  );
}
