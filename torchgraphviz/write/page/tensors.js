// The table of tensors: a row for each tensor and encoding, as in the workbook.

import {
  ID_COLUMN,
  METHOD_COLUMN,
  numberColumn,
  pathColumn,
  SEVERITY_WORDS,
  textColumn,
} from "./columns.js";
import {
  consumersOf,
  errorOf,
  findingsOf,
  isMeasured,
  model,
  opIdOf,
  ops,
  tensorsIn,
} from "./model.js";
import { faultsOf, isFatal, keptScales, scaleEnds, scaleText } from "./scales.js";
import { tableView } from "./table.js";

const BYTE_UNITS = { b: 1, kb: 1e3, mb: 1e6, gb: 1e9 };

/** Until the reader sorts them, weights are next to the op that first reads them. */
function placeOf(tensor) {
  if (tensor.role === "unused") return Number.MAX_VALUE;
  const reader = tensor.is_weight && consumersOf(tensor.id)[0];
  return Number(opIdOf((reader || tensor).id).slice(1));
}

function rowsOf(tensor) {
  // As in the workbook, a weight's op is the one that reads it.
  const about = tensor.is_weight
    ? consumersOf(tensor.id)
    : [ops.get(opIdOf(tensor.id)) ?? []].flat();
  return (tensor.encodings.length ? tensor.encodings : [{}]).map((encoding, index) => ({
    ...tensor,
    ...encoding,
    ...errorOf(tensor, index),
    encoding,
    about,
    place: placeOf(tensor),
    kind: tensor.is_weight ? "weight" : "activation",
    dtype: (!encoding.is_off && encoding.type) || tensor.dtype,
    stored_dtype: encoding.dtype ?? tensor.dtype,
    scheme: encoding.is_off ? "off" : (encoding.scheme ?? "none"),
    role: [tensor.role, ...(tensor.leaves ?? [])],
  }));
}

const distinct = (values) => [...new Set(values)].filter(Boolean);
const isReduced = (row) => row.count > 1 && (!row.scales || row.indices);
const withNan = (name) => (row) => [row[name] ?? [], scaleEnds(row).slice(2)].flat();

/** As a card spells it: `per-channel(0)` or `per-block(1×32)`. */
function granularityOf({ scheme, axis, block }) {
  const sides = block?.replace(/[[\]]/g, "").replaceAll(", ", "×");
  return (axis ?? sides) === undefined ? [] : `${scheme}(${sides ?? axis})`;
}

function scaleTone(row) {
  const [fault] = faultsOf(row);
  return fault && (isFatal(fault) ? "error" : "warning");
}

function scaleEndColumn(name) {
  const column = numberColumn(name, { get: withNan(name) });
  return { ...column, text: numberColumn(name).text };
}

function measuredColumn(name, more) {
  const needs = name === "total_sqnr_db" ? "inputs and a reference" : "inputs";
  const absent = isMeasured(name) ? undefined : `draw it with ${needs}`;
  return numberColumn(name, { digits: 4, absent, ...more });
}

const TENSOR_COLUMNS = [
  ID_COLUMN,
  pathColumn("name", 200),
  pathColumn("module", isMeasured("local_sqnr_db") ? 120 : 190),
  textColumn("dtype"),
  textColumn("scheme"),
  numberColumn("scale", {
    get: scaleEnds,
    everyValue: (row) => keptScales(row.encoding)?.scales,
    isReduced,
    text: (row) => scaleText(row, row.count > 1 ? 3 : undefined),
    title: (row) => scaleText(row),
    tone: scaleTone,
  }),
  numberColumn("zero_point", {
    get: (row) => [row.zero_point_min ?? [], row.zero_point_max ?? []].flat(),
    everyValue: (row) => keptScales(row.encoding)?.zeroPoints,
    isReduced,
  }),
  measuredColumn("local_sqnr_db", { units: { db: 1 } }),
  textColumn("findings", {
    widest: 120,
    get: (row) => distinct(findingsOf(row.id).map((finding) => finding.rule)),
    tone: (row) => findingsOf(row.id)[0]?.severity,
  }),
  measuredColumn("total_sqnr_db", { units: { db: 1 } }),
  textColumn("shape"),
  textColumn("op", {
    get: (row) => row.about.flatMap((op) => [op.title, op.target]),
    text: (row) => distinct(row.about.map((op) => op.title)).join(", "),
  }),
  METHOD_COLUMN,
  scaleEndColumn("scale_min"),
  scaleEndColumn("scale_max"),
  numberColumn("offset", {
    get: (row) =>
      row.zero_point_min === undefined ? [] : [-row.zero_point_max, -row.zero_point_min],
    everyValue: (row) => keptScales(row.encoding)?.zeroPoints?.map((zeroPoint) => -zeroPoint),
    isReduced,
  }),
  numberColumn("count"),
  numberColumn("bits"),
  numberColumn("axis"),
  textColumn("block"),
  numberColumn("real_min"),
  numberColumn("real_max"),
  numberColumn("qmin"),
  numberColumn("qmax"),
  textColumn("kind", { isUnsearched: true }),
  textColumn("role"),
  textColumn("stored_dtype", { isUnsearched: true }),
  numberColumn("bytes", { units: BYTE_UNITS }),
  numberColumn("packed_bytes", { units: BYTE_UNITS }),
  textColumn("backend", {
    isHidden: true,
    get: (row) => distinct(row.about.map((op) => op.backend)),
  }),
  textColumn("severity", {
    isHidden: true,
    get: (row) => distinct(findingsOf(row.id).map((finding) => finding.severity)),
  }),
  textColumn("granularity", { isHidden: true, get: granularityOf }),
  ...["min", "max"].map((name) => numberColumn(name, { isHidden: true })),
  ...["node", "note", "dim_order"].map((name) =>
    textColumn(name, { isHidden: true, isUnsearched: true }),
  ),
  ...["rmse_over_scale", "clipped_share", "levels_used"].map((name) =>
    measuredColumn(name, { isHidden: true }),
  ),
];

export const showTensors = tableView({
  noun: "tensor",
  example: "weights not int4 scale > 0.1",
  columns: TENSOR_COLUMNS,
  // These are the workbook's sheets, and as plain words they would find `attn_weights` too.
  keywords: new Map([
    ...["activation", "activations", "weight", "weights"].map((word) => [
      word,
      ["kind", "=", word.replace(/s$/, "")],
    ]),
    ...SEVERITY_WORDS,
  ]),
  allRows: () =>
    model.tensors
      .filter((tensor) => !tensor.is_folded)
      .flatMap(rowsOf)
      .sort((a, b) => a.place - b.place),
  idsIn: (part) => tensorsIn(part).map((tensor) => tensor.id),
});
