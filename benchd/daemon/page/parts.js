// Small pieces that both views show.

import { html } from "./dom.js";
import { number, span, stateLabel } from "./format.js";
import { address } from "./route.js";

const ITEMS_PER_CLICK = 200; // thousands of rows would make every redraw slow

export const badge = (kind, text = stateLabel(kind)) => html("span", { class: `badge ${kind}` }, text);
export const notice = (kind, ...content) => html("p", { class: `notice ${kind}` }, content);
export const dim = (...content) => html("span", { class: "dim" }, content);

export function sinceWhen({ zone, status }, time) {
  return html("span", { class: "since" }, `· since ${zone.moment(time, status.time)} (${span(status.time - time)})`);
}

// The daemon writes the end of a pause in UTC, and the page shows the reader's own zone.
export const reasonOf = ({ zone, status }, probe) =>
  probe.paused_until ? `paused until ${zone.moment(probe.paused_until, status.time)}` : probe.reason;

export const openAlarms = (probe) =>
  Object.entries(probe.signals).flatMap(([signal, { alarm }]) => (alarm ? [{ signal, ...alarm }] : []));

// The group and the labels, as the terms that filter by them.
export function labelTerms(probe) {
  const labels = { ...(probe.group && { group: probe.group }), ...probe.labels };
  return Object.entries(labels).map(([name, value]) => `${name}=${value}`);
}

export const quotedTerm = (term) => (/[\s"]/.test(term) ? JSON.stringify(term) : term);

export function labelLinks(probe, parameters = {}) {
  const link = (term) => html("a", { class: "label", href: address({}, { ...parameters, filter: quotedTerm(term) }) }, term);
  return labelTerms(probe).map(link);
}

// The latency now. An alarm's ratio may be adjusted for the host's speed, so it does not give that.
export function currentSeconds(signal) {
  if (signal.blind) return null;
  if (signal.learning || signal.alarm) return signal.last_block_seconds;
  return signal.ratio && signal.baseline_seconds * signal.ratio;
}

// A list that shows its first `limit` items until the reader asks for more.
export function expandable({ ui, update }, name, items, limit, rest = "more") {
  const count = ui.expanded.get(name) ?? limit;
  if (items.length <= count) return { shown: items, button: null };
  const onclick = () => update(() => ui.expanded.set(name, count + ITEMS_PER_CLICK));
  const hidden = items.length - count;
  const amount = hidden > ITEMS_PER_CLICK ? `${ITEMS_PER_CLICK} of ${number(hidden)}` : number(hidden);
  return { shown: items.slice(0, count), button: html("button", { class: "more", onclick }, `Show ${amount} ${rest}`) };
}
