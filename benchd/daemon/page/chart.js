// A chart of some series of the history, with its axes, alarms, events, gaps and tooltip.
//
// Shapes are drawn in a stretched SVG whose x is the interval's index and whose y is from 0 to 1.
// Text is placed in percentages outside it, so a chart takes any width while text keeps its size.

import { html, svg } from "./dom.js";
import { NO_VALUE, latency } from "./format.js";
import { addressWith } from "./route.js";
import { describeStates, stateSeconds, stripShapes } from "./strip.js";
import { pointedIndex, tooltip } from "./tooltip.js";

const PIXELS_PER_TIME_TICK = 80;
const MOST_VALUE_TICKS = 5;
// A peak is cut off if it is this many times the highest of that share of the values.
const OUTLIERS = [
  { factor: 30, share: 0.7 },
  { factor: 4, share: 0.97 },
];
const LEAST_ZOOM_INTERVALS = 3;
const MARKED_EVENTS = { restart: "restart", new_version: "new version", new_model: "new model", baseline_accepted: "accepted" };

// What the charts of one history share. `name` tells it from other probes' on the same page.
export function timeline(context, history, name) {
  const { times, step } = history;
  const order = Object.keys(context.status.counts);
  const states = times.map((_, index) => stateSeconds(order, history, history.states, index));
  return {
    ...context,
    history,
    name,
    states,
    count: times.length,
    position: (time) => Math.max(0, Math.min(1, (time - times[0]) / (step * times.length))),
    pointed: context.ui.pointer?.timeline === name ? context.ui.pointer : null,
  };
}

// Each of `series` has a name, values, a style and a shape:
//   line    `band`, if given, has the upper values of an area above it
//   bar     stacked on the bars before it
//   none    shown only in the tooltip
export function chart(line, { id, title, subtitle, help, series, format = latency, signal, isCount, isWide }) {
  series = series.filter((each) => each.values?.some((value) => value != null));
  const { ticks, isCut } = valueAxis(series, line.count, isCount);
  const y = (value) => 1 - Math.min(value / ticks.at(-1), 1.02);
  const alarms = line.history.alarms.filter((alarm) => !signal || alarm.signal === signal);
  const rows = (index) =>
    series
      .filter((each) => each.values[index] != null && (each.values[index] || !isCount))
      .map((each) => ({ ...each, value: format(each.values[index]) }));
  const drawing = [
    stretched(line, gapShapes(line)),
    // One group, so that alarms that overlap are no darker. The critical ones come last, on top.
    svg("g", { class: "alarm-areas" }, alarms.toSorted((a, b) => b.severity.localeCompare(a.severity)).map((alarm) => alarmShape(line, alarm))),
    ticks.map((tick) => svg("line", { class: "grid", x2: "100%", y1: percent(y(tick)), y2: percent(y(tick)) })),
    ticks.map((tick) => svg("text", { class: "value-tick", x: -7, y: percent(y(tick)), dy: 4 }, format(tick))),
    stretched(line, barShapes(series, line.count, y), lineShapes(series, y)),
    eventMarks(line, isWide),
    !series.length && svg("text", { class: "empty", x: "50%", y: "45%" }, "Nothing was measured in this period"),
  ];
  const legend = series.filter((each) => each.shape !== "none" || each.style);
  return html(
    "figure",
    { key: id, class: `chart${isWide ? " wide" : ""}`, "data-chart": id },
    html("figcaption", {}, html("h3", { title: help }, title), subtitle && html("span", { class: "dim" }, subtitle)),
    plotArea(line, { id, label: `${id} over time`, isWide, rows, alarms }, drawing),
    html(
      "p",
      { class: "legend" },
      legend.map((each) => html("span", { class: `key ${each.style}` }, each.name)),
      isCut && html("span", { class: "dim" }, "peaks are cut off; point at one for its value"),
    ),
  );
}

export function stateChart(line) {
  const present = new Set(line.states.flat().map(([state]) => state));
  const legend = [...Object.keys(line.status.counts), "gap"].filter((state) => present.has(state));
  const rows = (index) => describeStates(line.states[index]);
  return html(
    "figure",
    { key: "state", class: "chart wide states", "data-chart": "state" },
    html("figcaption", {}, html("h3", {}, "State")),
    plotArea(line, { id: "state", label: "State over time", isWide: true, rows, alarms: [] }, stretched(line, stripShapes(line.states, 0))),
    html(
      "p",
      { class: "legend" },
      describeStates(legend.map((state) => [state, line.history.total.state_seconds[state]])).map(({ style, name, value }) =>
        html("span", { class: `key ${style}` }, style === "gap" ? name : `${name} ${value}`),
      ),
    ),
  );
}

const percent = (share) => `${(100 * share).toFixed(2)}%`;

function stretched(line, ...shapes) {
  return svg("svg", { viewBox: `0 0 ${line.count} 1`, preserveAspectRatio: "none" }, shapes);
}

function stackedTotals(series, count) {
  const bars = series.filter((each) => each.shape === "bar");
  return Array.from({ length: count }, (_, index) => bars.reduce((sum, bar) => sum + (bar.values[index] ?? 0), 0));
}

// Round ticks from 0. One timeout must not flatten a whole day, so rare peaks may be cut off.
function valueAxis(series, count, isCount) {
  const drawn = series.filter((each) => each.shape === "line").flatMap((each) => [each.values, each.band ?? []]);
  const sorted = [...drawn, stackedTotals(series, count)].map((values) => values.filter(Boolean).sort((a, b) => a - b));
  const highestAt = (share) => Math.max(0, ...sorted.map((values) => values[Math.ceil(share * values.length) - 1] ?? 0));
  const cut = isCount ? undefined : OUTLIERS.find(({ factor, share }) => highestAt(1) > factor * highestAt(share));
  const isCut = cut !== undefined;
  const highest = (isCut ? 1.5 * highestAt(cut.share) : highestAt(1)) || 1;
  const least = Math.max(highest / (MOST_VALUE_TICKS - 1), isCount ? 1 : 0);
  const step = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(least))).find((each) => each >= least);
  const ticks = Array.from({ length: Math.ceil(highest / step - 1e-9) + 1 }, (_, n) => n * step);
  return { ticks, isCut };
}

// The runs of consecutive indices that pass the test.
function runs(count, test) {
  const found = [];
  for (let index = 0; index < count; index++) {
    if (!test(index)) continue;
    if (found.at(-1)?.at(-1) === index - 1) found.at(-1).push(index);
    else found.push([index]);
  }
  return found;
}

function lineShapes(series, y) {
  const lines = series.filter((each) => each.shape === "line");
  return lines.reverse().map(({ name, values, band, style }) => {
    const stretches = runs(values.length, (index) => values[index] != null);
    const points = (of, indices) => {
      const at = (index, offset) => `${index + offset},${y(of[index]).toFixed(4)}`;
      // A lone value is drawn as wide as its interval, or it could not be seen.
      return indices.length > 1 ? indices.map((index) => at(index, 0.5)) : [at(indices[0], 0.1), at(indices[0], 0.9)];
    };
    const area = (indices) => `M${[...points(values, indices), ...points(band, indices).reverse()].join("L")}z`;
    return svg(
      "g",
      { key: name },
      band && svg("path", { class: "area band", d: stretches.map(area).join("") }),
      svg("path", { class: `line ${style}`, d: stretches.map((indices) => `M${points(values, indices).join("L")}`).join("") }),
    );
  });
}

function barShapes(series, count, y) {
  const bottoms = Array(count).fill(0);
  const width = count > 100 ? 1 : 0.85;
  const bar = (value, index) => {
    if (!value) return "";
    const [bottom, top] = [y(bottoms[index]), y((bottoms[index] += value))];
    // One failure among thousands of requests must still show.
    return `M${index + (1 - width) / 2},${bottom.toFixed(4)}h${width}V${Math.min(top, bottom - 0.012).toFixed(4)}h${-width}z`;
  };
  const bars = series.filter((each) => each.shape === "bar");
  return bars.map(({ name, values, style }) => svg("path", { key: name, class: `area ${style}`, d: values.map(bar).join("") })).reverse();
}

function gapShapes(line) {
  const isGap = (index) => line.states[index].every(([state]) => state === "gap" || state === "paused");
  return runs(line.count, isGap).map((run) => svg("rect", { class: "gap-area", x: run[0], width: run.length, height: 1 }));
}

function alarmShape(line, alarm) {
  const [start, end] = [line.position(alarm.onset), line.position(alarm.seen_at)];
  const width = percent(Math.max(end - start, 0.003));
  return svg("rect", { class: `alarm-area ${alarm.severity}`, x: percent(start), width, height: "100%" });
}

function plotWidth(isWide) {
  const page = document.getElementById("page").clientWidth;
  return (isWide || page < 800 ? page : page / 2) - 100;
}

function eventMarks(line, isWide) {
  const marked = line.history.events.filter((event) => MARKED_EVENTS[event.kind]).reverse();
  const room = 80 / plotWidth(isWide); // that a label needs, as a share of the plot
  let freeFrom = 0;
  return marked.map((event) => {
    const position = line.position(event.time);
    // The restart that brought a new version leaves the room to it.
    const isExplained = (other) => other.kind.startsWith("new_") && Math.abs(line.position(other.time) - position) < room;
    const hasRoom = position - room / 2 >= freeFrom && !(event.kind === "restart" && marked.some(isExplained));
    if (hasRoom) freeFrom = position + room / 2;
    const x = percent(position);
    const anchor = position > 1 - room / 2 ? "end" : "middle";
    return svg(
      "g",
      { class: "event" },
      svg("line", { x1: x, x2: x, y1: -2, y2: "100%" }),
      hasRoom && svg("text", { x, y: -5, "text-anchor": anchor }, MARKED_EVENTS[event.kind]),
    );
  });
}

function timeTicks(line, isWide) {
  const { times, step } = line.history;
  const ticks = line.zone.ticks(times[0], times.at(-1) + step, plotWidth(isWide) / PIXELS_PER_TIME_TICK + 1);
  return ticks.map(({ time, label }) => {
    const position = line.position(time);
    const x = percent(position);
    return svg(
      "g",
      { class: "time-tick" },
      svg("line", { x1: x, x2: x, y1: "100%", y2: "100%" }),
      svg("text", { x, y: "100%", dy: 17, "text-anchor": position > 0.97 ? "end" : "middle" }, label),
    );
  });
}

function plotArea(line, { id, label, isWide, rows, alarms }, drawing) {
  const { pointed, count } = line;
  const index = pointed && Math.min(pointed.index, count - 1);
  const position = (index + 0.5) / count;
  const dragged = pointed?.from != null && [Math.min(pointed.from, index), Math.max(pointed.from, index) + 1];
  return html(
    "div",
    { class: "plot", tabindex: 0, ...pointerHandlers(line, id) },
    svg(
      "svg",
      { role: "img", "aria-label": label },
      drawing,
      timeTicks(line, isWide),
      dragged && svg("rect", { class: "dragged", x: percent(dragged[0] / count), width: percent((dragged[1] - dragged[0]) / count), height: "100%" }),
      pointed && svg("line", { class: "crosshair", x1: percent(position), x2: percent(position), y2: "100%" }),
    ),
    pointed?.chart === id && intervalTooltip(line, index, rows(index), alarms),
  );
}

function intervalTooltip(line, index, rows, alarms) {
  const { history, zone } = line;
  const [start, end] = [history.times[index], history.times[index] + history.step];
  const notes = [
    ...alarms.filter((alarm) => alarm.onset < end && alarm.seen_at >= start).map((alarm) => alarm.summary),
    ...history.events.filter((event) => event.kind !== "state" && event.time >= start && event.time < end).map((event) => event.text),
  ];
  const why = describeStates(line.states[index]).map((state) => state.name).join(", ");
  const shown = rows.length ? rows : [{ name: why, value: NO_VALUE }];
  return tooltip((index + 0.5) / line.count, zone.period(start, end), shown, notes.slice(0, 4));
}

// The pointer or the arrow keys choose an interval. Dragging a mouse zooms in.
function pointerHandlers(line, chart) {
  const { ui, update, count, history } = line;
  const point = (index, from) => update(() => (ui.pointer = { timeline: line.name, chart, index, from }));
  const leave = () => update(() => (ui.pointer = null));
  return {
    onpointerdown(event) {
      const index = pointedIndex(event, count);
      const canZoom = event.pointerType === "mouse" && event.button === 0 && line.route.probe;
      if (canZoom) event.currentTarget.setPointerCapture(event.pointerId);
      point(index, canZoom ? index : null);
    },
    onpointermove(event) {
      const index = pointedIndex(event, count);
      if (index !== ui.pointer?.index || chart !== ui.pointer.chart) point(index, ui.pointer?.from);
    },
    onpointerup() {
      const { from, index } = ui.pointer ?? {};
      if (from == null) return;
      point(index);
      if (Math.abs(index - from) < LEAST_ZOOM_INTERVALS) return;
      const [since, last] = [Math.min(from, index), Math.max(from, index)].map((each) => history.times[each]);
      location.hash = addressWith(line.route, { since, until: last + history.step });
    },
    // A finger that lifts also leaves, and its values should stay.
    onpointerleave: (event) => event.pointerType === "mouse" && leave(),
    onblur: () => ui.pointer?.chart === chart && leave(),
    onkeydown(event) {
      const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (move) point(Math.max(0, Math.min(count - 1, (ui.pointer?.index ?? count) + move)));
    },
  };
}
