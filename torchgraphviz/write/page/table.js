// The table of tensors: a row for each tensor and encoding, as in the workbook.

import { isMeasured } from "./colours.js";
import { appendLazily, byId, counted, fill, html, numberText, wordsOf } from "./dom.js";
import {
  consumersOf,
  errorOf,
  findingsOf,
  model,
  opIdOf,
  ops,
  overview,
  tensorsIn,
} from "./model.js";
import { nodeLink, route, select } from "./route.js";

const COMPARISON = /^(\w+)(<=|>=|<|>|=)(.+)$/;
const COMPARE = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
  "=": (a, b) => a === b || (Number.isNaN(a) && Number.isNaN(b)),
};

const ERROR_COLUMNS = ["local_sqnr_db", "total_sqnr_db"].filter(isMeasured);
const NUMBER_COLUMNS = [
  ...["scale_min", "scale_max", "zero_point"],
  ...ERROR_COLUMNS,
  ...["count", "bits", "real_min", "real_max"],
];
const COLUMNS = [
  ...["id", "name", "shape", "dtype", "scheme"],
  ...NUMBER_COLUMNS,
  ...["findings", "module", "op", "role"],
];
const TEXT_COLUMNS = COLUMNS.filter((column) => !NUMBER_COLUMNS.includes(column));

let allRows;
let order = { column: "place", sign: 1 };
let listedFor;

/** Until the reader sorts them, weights are next to the op that first reads them. */
function placeOf(tensor) {
  if (tensor.role === "unused") return Number.MAX_VALUE;
  const reader = tensor.is_weight && consumersOf(tensor.id)[0];
  return Number(opIdOf((reader || tensor).id).slice(1));
}

function rowsOf(tensor) {
  const rules = findingsOf(tensor.id).map((finding) => finding.rule);
  return (tensor.encodings.length ? tensor.encodings : [{}]).map((encoding, index) => ({
    ...tensor,
    ...encoding,
    ...errorOf(tensor, index),
    place: placeOf(tensor),
    scheme: encoding.scheme ?? "none",
    zero_point:
      encoding.zero_point_min === encoding.zero_point_max ? encoding.zero_point_min : undefined,
    findings: rules.join(", "),
    op: ops.get(opIdOf(tensor.id))?.title,
    role: [tensor.role, ...(tensor.leaves ?? [])].join(", "),
  }));
}

function cellText(row, column) {
  if (column === "zero_point" && row.zero_point_min !== row.zero_point_max) return "varies";
  const digits = ERROR_COLUMNS.includes(column) ? 4 : undefined;
  return NUMBER_COLUMNS.includes(column) ? numberText(row[column], digits) : (row[column] ?? "");
}

const parsed = (text) => Number(text.replace(/^(-?)inf$/, "$1Infinity"));

/** A word is looked for in every text column, unless it is a comparison such as `bits<8`. */
function testFor(word) {
  const [, column, sign, limit] = COMPARISON.exec(word) ?? [];
  if (NUMBER_COLUMNS.includes(column)) {
    return (row) =>
      row[column] !== undefined && COMPARE[sign](parsed(cellText(row, column)), parsed(limit));
  }
  return (row) => {
    row.text ??= [row.type, ...TEXT_COLUMNS.map((name) => row[name])].join("\n").toLowerCase();
    return row.text.includes(word);
  };
}

const naturally = new Intl.Collator("en", { numeric: true }).compare;

/** Empty cells go last either way, and NaN counts as the largest number. */
function compareRows(first, second) {
  const [a, b] = [first[order.column] ?? "", second[order.column] ?? ""];
  if (a === "" || b === "") return (a === "") - (b === "");
  if (TEXT_COLUMNS.includes(order.column)) return order.sign * naturally(a, b);
  return order.sign * ((a === "NaN") - (b === "NaN") || a - b || 0);
}

const alignment = (column) => NUMBER_COLUMNS.includes(column) && "number";

function headerCell(column) {
  const isSorted = column === order.column;
  const onclick = () => {
    order = { column, sign: isSorted ? -order.sign : 1 };
    listTensors();
    byId("tensor-rows").querySelector("[aria-sort] button").focus();
  };
  const direction = isSorted && (order.sign > 0 ? "ascending" : "descending");
  const button = html("button", { type: "button", onclick }, column);
  return html("th", { class: alignment(column), "aria-sort": direction }, button);
}

function rowElement(row) {
  const onclick = (event) => {
    if (!event.target.closest("a")) select(row.id);
  };
  const cells = COLUMNS.slice(1).map((column) => {
    const text = cellText(row, column);
    return html("td", { class: alignment(column), title: text }, text);
  });
  const attributes = { "data-id": row.id, class: row.id === route.node && "selected", onclick };
  return html("tr", attributes, html("td", {}, nodeLink(row.id)), cells);
}

function listTensors() {
  allRows ??= model.tensors.filter((tensor) => !tensor.is_folded).flatMap(rowsOf);
  const tests = wordsOf(byId("filter").value).map(testFor);
  if (byId("only-inside").checked && route.level !== overview) {
    const inside = new Set(tensorsIn(route.level).map((tensor) => tensor.id));
    tests.push((row) => inside.has(row.id));
  }
  const rows = allRows.filter((row) => tests.every((test) => test(row))).sort(compareRows);
  const head = html("thead", {}, html("tr", {}, COLUMNS.map(headerCell)));
  const body = appendLazily(html("tbody", {}), rows, rowElement);
  fill(byId("tensor-rows"), html("table", {}, head, body)).scrollTop = 0;
  const total = counted(allRows.length, "row");
  byId("tensor-count").value = tests.length
    ? `${rows.length.toLocaleString("en")} of ${total}`
    : total;
  listedFor = route.level;
}

export function showTensors() {
  if (listedFor !== route.level) listTensors();
  for (const row of byId("tensor-rows").querySelectorAll("tbody tr")) {
    row.classList.toggle("selected", row.dataset.id === route.node);
  }
}

byId("filter").oninput = listTensors;
byId("only-inside").onchange = listTensors;
