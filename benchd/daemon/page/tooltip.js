// The values under the pointer.

import { html } from "./dom.js";

// `position` is from 0 to 1 across the parent. `rows` have a name, a value and a style.
export function tooltip(position, title, rows, notes = []) {
  const style = position < 0.4 ? { left: `${100 * position}%` } : { right: `${100 * (1 - position)}%` };
  const row = ({ style: kind, name, value }) =>
    html("div", { class: "row" }, html("span", { class: `key ${kind ?? "unmarked"}` }, name), html("b", {}, value));
  return html(
    "div",
    { class: "tooltip", role: "status", style },
    html("div", { class: "dim" }, title),
    rows.map(row),
    notes.map((note) => html("div", { class: "note" }, note)),
  );
}

// Which of `count` equal columns of the event's element the pointer is over.
export function pointedIndex(event, count) {
  const box = event.currentTarget.getBoundingClientRect();
  return Math.max(0, Math.min(count - 1, Math.floor(((event.clientX - box.left) / box.width) * count)));
}
