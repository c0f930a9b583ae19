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

const isIndex = (part) => /^\d+$/.test(part);

/** The places of a path's words, in the order in which they may go. Its numbers and end stay. */
function leastTellingFirst(parts) {
  const words = [...parts.keys()].filter((at) => !isIndex(parts[at]) && at < parts.length - 1);
  const firstIndex = parts.findIndex(isIndex);
  const lastIndex = parts.findLastIndex(isIndex);
  // The word before the first number says what is counted, such as `stages`.
  const turnOf = (at) => (at === firstIndex - 1 ? lastIndex : at);
  return words.sort((a, b) => turnOf(a) - turnOf(b));
}

/** Runs of `{ text, isCut }`. A cut takes the dots around it along. */
function runsOf(parts, cut) {
  const runs = [];
  function add(text, isCut) {
    if (runs.at(-1)?.isCut === isCut) runs.at(-1).text += text;
    else runs.push({ text, isCut });
  }
  parts.forEach((part, at) => {
    if (at > 0) add(".", cut.has(at) || cut.has(at - 1));
    add(part, cut.has(at));
  });
  return runs;
}

/** Words are left out until it fits, as in `…2…0…1.convolution`. A copy still has them all. */
export function pathElement(path, columnWidth) {
  const fits = (runs) =>
    measure(runs.map(({ text, isCut }) => (isCut ? "…" : text)).join("")) <=
    columnWidth - CELL_PADDING;
  const [parts, cut] = [path.split("."), new Set()];
  for (const at of leastTellingFirst(parts)) {
    if (fits(runsOf(parts, cut))) break;
    cut.add(at);
  }
  const runs = runsOf(parts, cut);
  if (!fits(runs)) {
    // Even the last word is too long. Its start goes, since a node's name ends in its number.
    const [start, end] = [
      { text: "", isCut: true },
      { text: parts.at(-1), isCut: false },
    ];
    runs.at(-1).text = runs.at(-1).text.slice(0, -end.text.length);
    runs.push(start, end);
    while (!fits(runs) && end.text.length > 1) {
      start.text += end.text[0];
      end.text = end.text.slice(1);
    }
  }
  return runs.map(({ text, isCut }) => (isCut ? html("span", { class: "cut" }, text) : text));
}
