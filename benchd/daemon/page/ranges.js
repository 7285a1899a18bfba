// The periods that a view can show, and the links that choose one.

import { html } from "./dom.js";
import { addressWith } from "./route.js";

const RANGES = { "5m": 300, "1h": 3600, "6h": 21600, "24h": 86400, "7d": 604800, "30d": 2592000 };
const LEAST_INTERVALS = 60; // a range with fewer is not offered

function offeredRanges(history) {
  const fitting = Object.entries(RANGES).filter(([, seconds]) => seconds >= LEAST_INTERVALS * history.step_seconds);
  const last = fitting.findIndex(([, seconds]) => seconds >= history.retention_seconds);
  return last < 0 ? fitting : fitting.slice(0, last + 1);
}

// The shortest range that shows what came before something that began `seconds` ago.
export function rangeCovering(history, seconds) {
  const ranges = offeredRanges(history);
  return (ranges.find(([, length]) => length >= 1.25 * seconds) ?? ranges.at(-1))[0];
}

export function rangePicker({ status, route, period }) {
  if (!status.history) return null;
  const link = ([name]) => {
    const isCurrent = name === period.since && !period.until;
    const href = addressWith(route, { since: name, until: null });
    return html("a", { href, "aria-current": isCurrent && "true" }, name);
  };
  return html("nav", { class: "ranges", "aria-label": "Period" }, offeredRanges(status.history).map(link));
}
