// Fits a table's columns to their text, and long paths to their columns.

import { html } from "./dom.js";

const [CELL_PADDING, WIDEST_TEXT, TEXTS_MEASURED] = [14, 200, 50];

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = "12px system-ui, sans-serif";
// The table sets all digits at one width.
const measure = (text) => ruler.measureText(text.replace(/\d/g, "0")).width;

/** Room for the longest text in any row, whatever the filter. No room if it is always empty. */
export function widthOf(column, rows) {
  const texts = [...new Set(rows.map(column.text))].filter(Boolean);
  if (!texts.length && rows.length) return 0;
  const longest = texts.sort((a, b) => b.length - a.length).slice(0, TEXTS_MEASURED);
  const needed = Math.max(0, ...longest.map(measure)) + CELL_PADDING;
  const width = Math.min(needed, column.isNumber ? Infinity : (column.widest ?? WIDEST_TEXT));
  return Math.ceil(Math.max(width, measure(`${column.name}↓`) + CELL_PADDING));
}

function pathPart(text, room) {
  const part = html("span", { class: "path" }, html("bdi", {}, text));
  part.style.maxWidth = room;
  return part;
}

/** What is cut from a path is its start, and then its middle: its number and its end tell most. */
export function pathElement(path) {
  const [, head, tail] = /^(.{3,}\.\d+\.)(.+)$/.exec(path) ?? [];
  if (!head) return pathPart(path, "100%");
  const least = Math.ceil(measure(`…${/[\d.]+$/.exec(head)[0].replace(/^\./, "")}`)) + 1;
  return [
    pathPart(head, `max(${least}px, 100% - ${Math.ceil(measure(tail)) + 1}px)`),
    pathPart(tail, `calc(100% - ${least}px)`),
  ];
}
