// The single conditions of a filter: a word, or a column compared with a value.
//
// Each takes a `list` of { columns, rows, keywords, notes } and gives a test of a row. Whatever the
// reader should know about the answer is added to `notes`.

import { counted, escaped, wordPattern } from "./text.js";

export class FilterError extends Error {}

const DECIMAL = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const NAMED_NUMBERS = new Map([
  ["nan", NaN],
  ["inf", Infinity],
  ["+inf", Infinity],
  ["-inf", -Infinity],
]);
const ORDERINGS = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
};
const FEWEST_ROUNDED_DIGITS = 4;
const MOST_VALUES_NAMED = 8;

export function numberIn(text) {
  if (/^[\d.]+%$/.test(text)) return Number(`${text.slice(0, -1)}e-2`);
  const plain = /^-?[1-9]\d{0,2}(,\d{3})+$/.test(text) ? text.replaceAll(",", "") : text;
  return DECIMAL.test(plain) ? Number(plain) : NAMED_NUMBERS.get(plain.toLowerCase());
}

/** Scales are float32, so 0.1 and 0.10000000149011612 are one number. */
function asFloat32(number) {
  const single = Math.fround(number);
  return Number.isSafeInteger(number) || !single || !Number.isFinite(single) ? number : single;
}

/** A cell or a card shows fewer digits than a value has, and is copied as it is shown. */
function equalTo(column, text, { rows, notes }) {
  const limit = numberIn(text);
  // A card leaves out the zeros at the end, so its 0.287 stands for 0.2870.
  const given = text.replace(/e.*|\D/gi, "").replace(/^0+/, "").length;
  const digits = Math.max(given, FEWEST_ROUNDED_DIGITS);
  const isExact = (value) => Object.is(asFloat32(value) + 0, asFloat32(limit) + 0);
  const isRounded = (value) =>
    Math.abs(value - limit) < Math.abs(limit) / 100 &&
    Number(value.toPrecision(Math.min(digits, 17))) === limit;
  const holds = (row, test) => (column.everyValue?.(row) ?? column.values(row)).some(test);
  const exact = new Set(rows.filter((row) => holds(row, isExact)));
  const isShown = (row) => column.text(row).split(" ").map(numberIn).includes(limit);
  const isNear = (row) => holds(row, isRounded) || isShown(row);
  const rounded = new Set(rows.filter((row) => !exact.has(row) && isNear(row)));
  const test = (row) => exact.has(row) || rounded.has(row);
  const spans = ([low, high]) => low < limit && limit < high;
  const open = rows.filter((row) => column.isReduced?.(row) && spans(column.values(row)));
  const undecided = open.filter((row) => !test(row)).length;
  if (rounded.size) notes.push(`In ${counted(rounded.size, "row")} it only rounds to ${text}.`);
  if (undecided) {
    notes.push(`${counted(undecided, "more row")} may hold ${text}: not all channels were kept.`);
  }
  return test;
}

/** `units` has the factor of each unit that the column's numbers may be written in. */
function withoutUnit(given, units = {}) {
  const [, number, unit] = /^(.*?)([a-z]*)$/.exec(given.toLowerCase());
  if (!Object.hasOwn(units, unit) || numberIn(number) === undefined) return given;
  return units[unit] === 1 ? number : String(numberIn(number) * units[unit]);
}

function numberCondition(column, sign, given, list) {
  const text = withoutUnit(given, column.units);
  const limit = numberIn(text);
  if (limit === undefined) throw new FilterError(`${column.name} takes a number, not “${given}”.`);
  if (sign === "=" || sign === ":") return equalTo(column, text, list);
  if (sign !== "!=" && Number.isNaN(limit)) throw new FilterError(`Write ${column.name}=nan.`);
  const compare = ORDERINGS[sign] ?? ((a, b) => !Object.is(a + 0, b + 0));
  const allows = (value) => compare(asFloat32(value), asFloat32(limit));
  return Object.assign((row) => column.values(row).some(allows), { column, allows });
}

/** In `scale>0.05 scale<0.06`, one channel must meet both. */
export function allOf(tests, { rows, notes }) {
  const byColumn = Map.groupBy(tests, (test) => test.column);
  const joined = [...byColumn].filter(([column, alike]) => column?.everyValue && alike.length > 1);
  const isMetAtOnce = (row, [column, alike]) =>
    (column.everyValue(row) ?? column.values(row)).some((value) =>
      alike.every((test) => test.allows(value)),
    );
  const meetsEach = (row) => tests.every((test) => test(row));
  const test = (row) => meetsEach(row) && joined.every((each) => isMetAtOnce(row, each));
  const isOpen = (row) => joined.some(([column]) => column.isReduced(row)) && meetsEach(row);
  const undecided = rows.filter((row) => isOpen(row) && !test(row)).length;
  if (undecided) {
    notes.push(`${counted(undecided, "more row")} may meet it: not all channels were kept.`);
  }
  return test;
}

function textCondition(column, sign, text, { rows, notes }) {
  if (sign in ORDERINGS) throw new FilterError(`${column.name} is text: use =, != or :.`);
  const whole = escaped(text).replaceAll("\\*", ".*").replace(/, ?/g, ", ?");
  const pattern = sign === ":" ? wordPattern(text) : new RegExp(`^${whole}$`, "i");
  const valuesOf = (row) => (column.values(row).length ? column.values(row) : [""]);
  const test = (row) => valuesOf(row).some((value) => pattern.test(value));
  if (!rows.some(test)) {
    const known = [...new Set(rows.map(column.text))].filter(Boolean);
    const hint = sign === ":" ? "" : ` To match a part of it, write ${column.name}:${text}.`;
    const isFew = known.length > 0 && known.length <= MOST_VALUES_NAMED;
    notes.push(`No ${column.name} is “${text}”.${isFew ? ` There is ${known.join("; ")}.` : hint}`);
  }
  return sign === "!=" ? (row) => !test(row) : test;
}

export function columnCalled(name, { columns }) {
  return columns.find((column) => column.name === name.toLowerCase());
}

export function comparison(name, sign, value, list) {
  const column = columnCalled(name, list);
  if (!column) {
    const names = list.columns.filter((each) => !each.absent).map((each) => each.name);
    throw new FilterError(`There is no column “${name}”. There are ${names.join(", ")}.`);
  }
  if (column.absent) throw new FilterError(`This page has no ${column.name}: ${column.absent}.`);
  return (column.isNumber ? numberCondition : textCondition)(column, sign, value, list);
}

/** A word is looked for in every text column, and a fraction among the scales as well. */
export function wordCondition(word, isQuoted, list) {
  const keyword = !isQuoted && list.keywords?.get(word.toLowerCase());
  if (keyword) return comparison(...keyword, list);
  const pattern = wordPattern(word);
  const searched = list.columns.filter((column) => !column.isNumber && !column.isUnsearched);
  const isInText = (row) => {
    row.words ??= searched.flatMap((column) => column.values(row)).join("\n");
    return pattern.test(row.words);
  };
  const isFraction = !isQuoted && numberIn(word) !== undefined && /[.a-z]/i.test(word);
  const scale = isFraction && columnCalled("scale", list);
  const isScale = scale ? equalTo(scale, word, list) : () => false;
  const test = (row) => isScale(row) || isInText(row);
  if (!list.rows.some(test)) list.notes.push(`No row holds “${word}”.`);
  // The 8 of `bits=4 or 8` has no column, which is easily overlooked.
  else if (!isQuoted && /^-?\d+$/.test(word)) list.notes.push(`“${word}” was looked for as text.`);
  return test;
}
