// Filters and groups the probes of the overview.

import { probeName, serverName, stateLabel } from "./format.js";
import { labelTerms, openAlarms } from "./parts.js";

// What a probe can be grouped by, or matched exactly with NAME=VALUE.
function properties(probe) {
  const { group, model, backend, version, target } = probe;
  return { ...probe.labels, group, model, backend, version, target, probe: probe.probe, state: probe.state };
}

// Quotes may be around a whole term, or around the value of NAME=VALUE.
function terms(filter) {
  const quoted = /"(?:[^"\\]|\\.)*"/g;
  const unquote = (text) => {
    try {
      return JSON.parse(text);
    } catch {
      return text.slice(1, -1);
    }
  };
  const found = filter.match(new RegExp(`(?:${quoted.source}|[^\\s"])+`, "g")) ?? [];
  return found.map((term) => term.replace(quoted, unquote));
}

// Every term must match. A word may be anywhere in the row, and NAME=VALUE must match exactly.
export function matcher(filter) {
  const wanted = terms(filter);
  return (probe) =>
    wanted.every((term) => {
      const [name, ...rest] = term.split("=");
      if (rest.length) {
        const [value, actual] = [rest.join("="), properties(probe)[name] ?? ""];
        return value === actual || (name === "state" && value === stateLabel(actual));
      }
      const reason = probe.state === "ok" ? "" : probe.reason;
      const alarms = openAlarms(probe).flatMap((alarm) => [alarm.summary, alarm.severity]);
      const row = [probeName(probe), probe.state, stateLabel(probe.state), reason, serverName(probe), ...labelTerms(probe), ...alarms];
      return row.join("\n").toLowerCase().includes(term.toLowerCase());
    });
}

// The properties that divide the probes into several groups, but not into one for each.
export function groupings(probes) {
  const values = new Map();
  for (const probe of probes) {
    for (const [name, value] of Object.entries(properties(probe))) {
      if (!values.has(name)) values.set(name, { distinct: new Set(), count: 0 });
      values.get(name).distinct.add(value);
      values.get(name).count++;
    }
  }
  const divides = ({ distinct, count }) => distinct.size < probes.length && (distinct.size > 1 || count < probes.length);
  return [...values].filter(([name, each]) => name !== "state" && divides(each)).map(([name]) => name);
}

// The probes come worst first, and so do the groups.
export function grouped(probes, by) {
  const groups = new Map();
  for (const probe of probes) {
    const value = String(properties(probe)[by] ?? "");
    if (!groups.has(value)) groups.set(value, []);
    groups.get(value).push(probe);
  }
  return [...groups];
}
