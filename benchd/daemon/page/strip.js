// A probe's states over time, as one column for each interval.
//
// A column is divided by the time spent in each state. Time that benchd did not observe stays empty.

import { svg } from "./dom.js";
import { span, stateLabel } from "./format.js";

const LEAST_SHARE = 0.2; // of a column, so that a minute's trouble in a day still shows
const UNNOTICED_SECONDS = 1; // sampling leaves gaps this small

// The seconds of an interval that the history can know about. The last one is not over yet.
function knownSeconds(history, index, knownUntil) {
  return Math.max(0, Math.min(history.step, knownUntil - history.times[index]));
}

// Each state of an interval with its seconds, the worst first, and then `gap` for the rest.
export function stateSeconds(order, history, states, index, knownUntil = history.until) {
  const seconds = states[index] ?? {};
  const parts = order.filter((state) => seconds[state] > 0).map((state) => [state, seconds[state]]);
  const unobserved = knownSeconds(history, index, knownUntil) - parts.reduce((sum, [, each]) => sum + each, 0);
  return unobserved > UNNOTICED_SECONDS || !parts.length ? [...parts, ["gap", Math.max(unobserved, 0)]] : parts;
}

export function describeStates(parts) {
  return parts.map(([state, seconds]) => ({
    style: state,
    name: state === "gap" ? "not observed" : stateLabel(state),
    value: span(seconds),
  }));
}

// `columns` are results of `stateSeconds`. The drawing is as wide as their number, and 1 high.
export function stripShapes(columns, spacing) {
  const paths = {};
  columns.forEach((parts, index) => {
    const total = parts.reduce((sum, [, seconds]) => sum + seconds, 0) || 1;
    const shares = parts.map(([state, seconds]) => Math.max(seconds / total, state === "ok" ? 0 : LEAST_SHARE));
    const scale = shares.reduce((sum, share) => sum + share, 0);
    let bottom = 1;
    parts.forEach(([state], n) => {
      const [height, width] = [shares[n] / scale, 1 - spacing];
      paths[state] = `${paths[state] ?? ""}M${index},${bottom.toFixed(3)}h${width}v${(-height).toFixed(3)}h${-width}z`;
      bottom -= height;
    });
  });
  return Object.entries(paths).map(([state, d]) => svg("path", { key: state, class: `state ${state}`, d }));
}
