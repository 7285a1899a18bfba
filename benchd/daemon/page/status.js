// Draws /api/status. Everything goes in as text nodes, so text from a server cannot become markup.
"use strict";

const REFRESH_MS = 2000;
const VERDICTS = {
  down: "down",
  silent: "not being measured",
  regressed: "slower than usual",
  failing: "failing some requests or missing the SLO",
  starting: "waiting for a first reply",
  paused: "paused",
  learning: "up, and still learning the latency baseline",
};

function build(namespace) {
  return (tag, attributes, ...children) => {
    const node = document.createElementNS(namespace, tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.append(...children.flat(Infinity).filter((child) => child || child === 0));
    return node;
  };
}
const html = build("http://www.w3.org/1999/xhtml");
const svg = build("http://www.w3.org/2000/svg");

const round = (value) => Number(value.toPrecision(3)).toLocaleString();
const duration = (seconds) => (seconds < 1 ? `${round(seconds * 1000)} ms` : `${round(seconds)} s`);
const name = (item) => `${item.target} / ${item.probe}`;

function clock(time) {
  const date = new Date(time * 1000);
  const today = date.toDateString() === new Date().toDateString();
  return today ? date.toLocaleTimeString() : date.toLocaleString();
}

function plot(probe, signalTable) {
  const key = probe.plotted_signal;
  const [points, signal, signalLabel] = [probe[key], probe.signals[key], signalTable[key].label];
  if (points.length < 2) return html("p", { class: "dim" }, `Not enough requests yet to plot ${signalLabel}.`);
  const title = `Typical ${signalLabel}${signal.learning ? "" : ", its baseline (dashed) and the range that raises no alarm"}`;
  const [left, right, top, bottom] = [56, 496, 18, 128];
  const [first, last] = [points[0][0], points.at(-1)[0]];
  const limit = signal.learning ? 0 : signal.baseline_seconds * (signal.threshold_ratio || 1);
  const highest = 1.1 * Math.max(limit, ...points.map((point) => point[1]));
  const x = (time) => left + ((right - left) * Math.max(0, time - first)) / (last - first || 1);
  const y = (seconds) => bottom - ((bottom - top) * seconds) / highest;
  const label = (at, height, anchor, text) => svg("text", { x: at, y: height, "text-anchor": anchor }, text);
  const level = (kind, seconds, hasRoom = true) => [
    svg("line", { class: kind, x1: left, x2: right, y1: y(seconds), y2: y(seconds) }),
    hasRoom && label(left - 6, y(seconds) + 4, "end", seconds ? duration(seconds) : "0"),
  ];
  const box = (kind, from, upper, lower) =>
    svg("rect", { class: kind, x: from, width: right - from, y: upper, height: lower - upper });
  return svg(
    "svg",
    { viewBox: "0 0 500 146", role: "img", "aria-label": title },
    label(left, 10, "start", title),
    level("axis", 0, signal.learning || y(signal.baseline_seconds) < bottom - 12),
    level("axis", highest),
    !signal.learning && [box("normal", left, y(limit), y(signal.baseline_seconds)), level("baseline", signal.baseline_seconds)],
    signal.alarm && box("slow", x(signal.alarm.onset), top, bottom),
    svg("polyline", { points: points.map(([time, seconds]) => `${x(time)},${y(seconds)}`).join(" ") }),
    label(left, 143, "start", clock(first)),
    label(right, 143, "end", clock(last)),
  );
}

function describeSignal(signal) {
  const baseline = signal.learning
    ? `learning the baseline, ${Math.floor(signal.learned * 100)}% done`
    : `baseline ${duration(signal.baseline_seconds)}`;
  if (signal.blind) return `${baseline}; not measured now, because recent requests failed or gave no value`;
  if (signal.learning) return `${signal.last_block_seconds ? `${duration(signal.last_block_seconds)}; ` : ""}${baseline}`;
  const scaled = (ratio) => `${duration(signal.baseline_seconds * ratio)} (×${ratio.toFixed(2)})`;
  // An alarm's ratio may be adjusted for the host's speed, so it does not give the latency itself.
  const seconds = signal.alarm ? signal.last_block_seconds : signal.baseline_seconds * signal.ratio;
  const current = signal.ratio && seconds ? `${duration(seconds)}, ` : "";
  const usual = signal.usual_ratio ? `; up to ${scaled(signal.usual_ratio)} is usual at this time of day` : "";
  return [current + baseline, html("span", { class: "dim" }, `${usual}; alarm above ${scaled(signal.threshold_ratio)}`)];
}

function describeEnergy(energy) {
  if (energy.problem) return `cannot be read from ${energy.problem}`;
  if (energy.shared) return "no joules per token, because a pod that benchd does not probe uses the same GPU";
  if (energy.watts === null) return "not measured yet";
  const basis = energy.basis === "server" ? "all clients' tokens" : "benchd's tokens only";
  const cost = `${round(energy.watts)} W, ${round(energy.joules_per_output_token)} J per token`;
  return [cost, html("span", { class: "dim" }, `; counting ${basis}`)];
}

function alarmDetails(alarm) {
  return html(
    "div",
    { class: `alarm ${alarm.severity}` },
    html("strong", {}, alarm.summary),
    html("span", { class: "badge" }, alarm.severity),
    html("span", { class: "dim" }, ` began ${clock(alarm.onset)}`),
    html("ul", {}, alarm.evidence.map((line) => html("li", {}, line))),
    alarm.evidence_period && html("p", { class: "dim" }, `Measured from ${alarm.evidence_period.map(clock).join(" to ")}`),
  );
}

function card(probe, signalTable) {
  const signals = Object.entries(probe.signals);
  const facts = signals.map(([key, signal]) => [signalTable[key].label, describeSignal(signal)]);
  if (probe.energy) facts.push(["Energy", describeEnergy(probe.energy)]);
  const pause = probe.paused_until ? `until ${clock(probe.paused_until)}` : "outside its active hours";
  if (probe.state === "paused") facts.unshift(["Paused", pause]);
  if (probe.state === "failing") facts.unshift(["Requests", "too many recently failed, were slower than the SLO, or were skipped"]);
  if (probe.backing_off) facts.unshift(["Load", "backing off, because the server reports that it is overloaded"]);
  facts.unshift(...probe.notes.map((note) => ["Note", note]));
  const server = probe.backend ? `${probe.model} on ${probe.backend} ${probe.version || ""}` : "server not detected yet";
  return html(
    "article",
    { class: probe.state },
    html(
      "div",
      {},
      html("h3", {}, name(probe), html("span", { class: "badge" }, probe.state)),
      html("p", { class: "dim" }, server),
      html("dl", {}, facts.map(([term, text]) => [html("dt", {}, term), html("dd", {}, text)])),
    ),
    plot(probe, signalTable),
    signals.map(([, signal]) => signal.alarm && alarmDetails(signal.alarm)),
  );
}

function table(title, head, rows) {
  const line = (tag) => (cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  return rows.length > 0 && [html("h2", {}, title), html("table", {}, line("th")(head), rows.map(line("td")))];
}

function showVerdict(state, text) {
  const verdict = document.getElementById("verdict");
  if (verdict.textContent !== text) verdict.textContent = text;
  verdict.className = state;
  document.title = `${text} · benchd`;
}

function verdictOn(status) {
  const worst = status.probes.filter((probe) => probe.state === status.state);
  if (status.state === "silent" && status.empty_groups.length) return `No targets in group ${status.empty_groups.join(", ")}`;
  if (!worst.length) return status.state === "idle" ? "This shard has no targets" : "Discovering targets";
  if (status.state === "ok") return status.problems.length ? "All probes are healthy, but benchd needs attention" : "All probes are healthy";
  const subject = worst.length === 1 ? `${name(worst[0])} is` : `${worst.length} of ${status.probes.length} probes are`;
  return `${subject} ${VERDICTS[status.state]}`;
}

function show(status) {
  showVerdict(status.state === "ok" && status.problems.length ? "failing" : status.state, verdictOn(status));
  const simulated = status.probes.some((probe) => probe.labels.simulated === "true");
  document.getElementById("about").textContent =
    `benchd ${status.version} · ${clock(status.time)}${simulated ? " · a demo: the server is simulated" : ""}`;
  const definitions = Object.values(status.signals).map((signal) => html("div", {}, signal.help));
  document.getElementById("glossary").replaceChildren(...definitions);
  const past = status.past_alarms.map((a) => [name(a), clock(a.onset), clock(a.cleared_at), a.ending, a.severity, a.summary]);
  const failures = status.failures.map((f) => [name(f), clock(f.time), f.count, f.outcome, f.error]);
  const content = html(
    "main",
    { id: "content" },
    status.empty_groups.map((group) => html("article", { class: "silent" }, `Group ${group} has no targets, so benchd is measuring nothing in it.`)),
    status.problems.map((text) => html("article", { class: "failing" }, `benchd: ${text}`)),
    status.probes.map((probe) => card(probe, status.signals)),
    table("Past alarms", ["Probe", "Began", "Cleared", "Ending", "Severity", "At its peak"], past),
    table("Recent failures", ["Probe", "Last seen", "Count", "Outcome", "Error"], failures),
  );
  document.getElementById("content").replaceWith(content);
}

async function refresh() {
  try {
    const response = await fetch("api/status", { signal: AbortSignal.timeout(5000) });
    const status = await response.json();
    if (getSelection().isCollapsed) show(status); // someone may be copying a message
  } catch {
    showVerdict("silent", "benchd is not responding");
    document.getElementById("content").className = "stale";
  }
  setTimeout(refresh, REFRESH_MS);
}
refresh();
