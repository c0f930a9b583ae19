// The columns of a list: what a filter compares, what a sort orders and what a cell shows.
//
// A cell may hold several values, such as the ops that read a weight or the ends of a range. A
// column that `isHidden` can still be filtered by, and one that is `absent` says why this page
// lacks it. Text is cut at `widest` pixels; a number never is.

import { model } from "./model.js";
import { numberText, rangeText } from "./text.js";

const asList = (value) => [value ?? []].flat().filter((each) => each !== "");

export function textColumn(name, more = {}) {
  const get = more.get ?? ((row) => row[name]);
  const values = (row) => asList(get(row));
  return { name, values, text: (row) => values(row).join(", "), ...more };
}

export function numberColumn(name, more = {}) {
  const get = more.get ?? ((row) => row[name]);
  const values = (row) => asList(get(row)).map(Number);
  function text(row) {
    const [first, ...others] = values(row);
    if (!others.length) return numberText(first, more.digits);
    return rangeText(first, others[0], more.digits);
  }
  return { name, values, text, isNumber: true, ...more };
}

export const ID_COLUMN = textColumn("id", {
  get: (row) => row.id && [row.id, row.id.slice(1)],
  text: (row) => row.id,
});

/** Paths differ in their numbers and at their ends, so a narrow cell leaves out other words. */
export const pathColumn = (name, widest) => textColumn(name, { widest, isPath: true });

/** The page counts "2 warnings", and so that word finds them. */
export const SEVERITY_WORDS = Object.entries({
  errors: "error",
  warnings: "warning",
  notes: "info",
}).map(([word, severity]) => [word, ["severity", "=", severity]]);

export const METHOD_COLUMN = textColumn("method", {
  absent: model.ops.some((op) => op.method) ? undefined : "the program has one method",
});
