// Numbers, durations and names as text.

export const NO_VALUE = "–";

const SIGNIFICANT = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });

export const number = (value) => (value == null ? NO_VALUE : (value >= 100 ? WHOLE : SIGNIFICANT).format(value));
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const ratio = (value) => `×${value.toFixed(2)}`;
export const words = (name) => name.replaceAll("_", " ");

export function latency(seconds) {
  if (seconds == null) return NO_VALUE;
  if (seconds === 0) return "0";
  if (seconds < 0.00009995) return `${number(seconds * 1e6)} µs`;
  return seconds < 0.9995 ? `${number(seconds * 1000)} ms` : `${number(seconds)} s`;
}

// Rounded down, so that a share with any failure in it never reads 100%.
export function percent(share) {
  return share == null ? NO_VALUE : `${Math.floor(share * 10000 + 1e-6) / 100}%`;
}

export function span(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (whole < 60) return `${whole} s`;
  const minutes = Math.round(whole / 60);
  if (minutes < 60) return `${minutes} min`;
  const two = (large, largeUnit, small, smallUnit) => `${large} ${largeUnit}${small ? ` ${small} ${smallUnit}` : ""}`;
  if (minutes < 48 * 60) return two(Math.floor(minutes / 60), "h", minutes % 60, "min");
  const hours = Math.round(minutes / 60);
  return two(Math.floor(hours / 24), "d", hours % 24, "h");
}

export const stateLabel = (state) => (state === "regressed" ? "slow" : state);
export const probeName = (item) => [item.target, item.probe].filter(Boolean).join(" / ");
export const probeKey = (item) => JSON.stringify([item.target, item.probe]);

export function serverName(probe) {
  return probe.backend ? `${probe.model} on ${probe.backend} ${probe.version ?? ""}`.trim() : "";
}
