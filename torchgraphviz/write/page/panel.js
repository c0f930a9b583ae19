// The side panel: all that is known about the selected node, or else about the level.

import { appendLazily, byId, counted, fill, html, numberText, rangeText } from "./dom.js";
import { findingList } from "./findings.js";
import {
  consumersOf,
  errorOf,
  findingsIn,
  findingsOf,
  idsIn,
  levelsRunBy,
  model,
  opIdOf,
  ops,
  overview,
  tensors,
} from "./model.js";
import { scalePlot } from "./plot.js";
import { levelLink, nodeLink, route } from "./route.js";

const HELP = [
  ["click", "select an op, or go inside a stacked card"],
  ["drag, scroll, arrows", "pan"],
  ["Ctrl+scroll, + −", "zoom"],
  ["0", "fit"],
  ["U", "go up a level"],
  ["/", "search"],
];

/** A list of the pairs that have a value. */
function facts(pairs) {
  const known = pairs.filter(([, value]) => value && value.length !== 0);
  const rows = known.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]);
  return known.length > 0 && html("dl", {}, rows);
}

function section(title, ...content) {
  const isEmpty = !content.flat(Infinity).some(Boolean);
  return !isEmpty && html("section", { "aria-label": title }, html("h3", {}, title), content);
}

function findingSection(findings) {
  return section("Findings", findings.length > 0 && findingList(findings));
}

const opLink = (op) => html("div", {}, nodeLink(op.id, op.title), " ", muted(op.module));
const muted = (...words) => html("span", { class: "muted" }, words);

function errorFacts(error) {
  const withUnit = (value, unit) => value !== undefined && `${numberText(value, 4)}${unit}`;
  return [
    ["local SQNR", withUnit(error.local_sqnr_db, " dB")],
    ["total SQNR", withUnit(error.total_sqnr_db, " dB")],
    ["RMSE / scale", withUnit(error.rmse_over_scale, "")],
    ["clipped", withUnit(error.clipped_share && error.clipped_share * 100, "%")],
    ["levels used", numberText(error.levels_used)],
    ["observed", rangeText(error.observed_min, error.observed_max)],
  ];
}

function encodingElement(encoding, error) {
  const storage =
    encoding.dtype && encoding.dtype !== encoding.type && !encoding.type.includes("?");
  const [lowest, highest] = [encoding.zero_point_min, encoding.zero_point_max];
  return html(
    "div",
    { class: "encoding" },
    facts([
      ["encoding", `${encoding.type} ${encoding.scheme}${storage ? `, in ${encoding.dtype}` : ""}`],
      ["axis", numberText(encoding.axis)],
      ["block", encoding.block],
      ["scale", rangeText(encoding.scale_min, encoding.scale_max)],
      ["zero point", rangeText(lowest, highest)],
      ["q range", rangeText(encoding.qmin, encoding.qmax)],
      ["real range", rangeText(encoding.real_min, encoding.real_max)],
      ["note", encoding.note],
      ...errorFacts(error ?? {}),
    ]),
    scalePlot(encoding),
  );
}

/** `input` says how the selected op reads the tensor, if it does. */
function tensorElement(tensor, input) {
  const readers = input ? [] : consumersOf(tensor.id);
  const name = ops.get(opIdOf(tensor.id))?.name === tensor.name && tensor.module;
  return html(
    "div",
    { class: "tensor", "data-id": tensor.id },
    html("h4", {}, input && `${input.name} `, nodeLink(tensor.id, tensor.name), " ", muted(name)),
    facts([
      ["type", `${tensor.dtype ?? "unknown"} ${tensor.shape}`],
      ["read as", input?.read_as],
      ["through", input?.through],
      ["mismatch", input?.mismatch && nodeLink(input.mismatch, "its Q and DQ disagree")],
      ["stored range", rangeText(tensor.min, tensor.max)],
      ["samples", tensor.samples?.map((sample) => numberText(sample, 4)).join(", ")],
      ["bytes", tensor.bytes?.toLocaleString("en")],
      ["read by", readers.length > 0 && appendLazily(html("div", {}), readers, opLink)],
      ["total SQNR", model.measured?.unmatched.includes(tensor.id) && "not in the reference"],
      ["leaves as", tensor.leaves?.join(", ")],
    ]),
    tensor.encodings.map((encoding, index) => encodingElement(encoding, errorOf(tensor, index))),
    !tensor.encodings.length && facts(errorFacts(errorOf(tensor, 0) ?? {})),
  );
}

function moduleLink(path) {
  const level = model.levels.find((each) => each.kind === "module" && each.place === path);
  return level && path ? levelLink(level, path) : path;
}

function opDetails(op) {
  const card = route.level.cards.find(
    (each) => each.opens === undefined && each.ids?.includes(op.id),
  );
  const others = card?.ids.filter((id) => id !== op.id).map((id) => ops.get(id)) ?? [];
  const last = ops.get(card?.ids.at(-1)) ?? op;
  const resultsOf = ({ results }) => results.map((id) => tensorElement(tensors.get(id)));
  const around = levelsRunBy(op.caller).find((level) => idsIn(level).includes(op.id));
  const inputs = op.inputs.map((input) => tensorElement(tensors.get(input.id), input));
  return [
    html("h2", {}, op.title, " ", muted(op.id)),
    facts([
      ["name", op.name],
      ["op", op.target],
      ["module", moduleLink(op.module)],
      ["precision", op.precision],
      ["graph", around ? levelLink(around, op.graph) : op.graph],
      ["runs", levelsRunBy(op.id).map((level) => html("div", {}, levelLink(level, level.title)))],
      ["same card", others.map(opLink)],
    ]),
    op.source && html("code", {}, op.source),
    findingSection(findingsIn({ ids: [op.id] })),
    section("Results", resultsOf(op)),
    last !== op && section(`After ${last.title}`, resultsOf(last)),
    section("Inputs", inputs),
    section("Arguments", facts(op.arguments.map(([name, text]) => [name, text || '""']))),
  ];
}

function tensorDetails(tensor) {
  const producer = ops.get(opIdOf(tensor.id));
  return [
    html("h2", {}, tensor.name, " ", muted(tensor.id)),
    facts([
      ["role", tensor.role],
      ["node", tensor.node],
      ["module", moduleLink(tensor.module)],
      ["made by", producer && opLink(producer)],
    ]),
    findingSection(findingsOf(tensor.id)),
    section("Tensor", tensorElement(tensor)),
  ];
}

function measuredSection({ data, outputs }) {
  const totals = outputs.map(([id, name, sqnr]) => [
    "output",
    [nodeLink(id, name), sqnr === null ? " not measured" : ` ${numberText(sqnr, 4)} dB total SQNR`],
  ]);
  return section("Measured error", facts([["on", data], ...totals]));
}

function levelDetails(level) {
  const inside = idsIn(level).flatMap((id) => ops.get(id) ?? []);
  const compute = inside.filter((op) => op.is_compute);
  const quantized = compute.filter((op) => op.precision === "quantized").length;
  return [
    html("h2", {}, level.title),
    facts([
      [level.place.startsWith("%") ? "id" : "module", level.place],
      ["holds", counted(inside.length, "op")],
      [
        "quantized",
        `${quantized.toLocaleString("en")} of ${counted(compute.length, "compute op")}`,
      ],
    ]),
    level === overview && model.measured && measuredSection(model.measured),
    level === overview && section("Getting around", facts(HELP)),
    route.tab !== "findings" &&
      findingSection(level === overview ? model.findings : findingsIn(level)),
  ];
}

function details() {
  if (ops.has(route.node)) return opDetails(ops.get(route.node));
  return route.node ? tensorDetails(tensors.get(route.node)) : levelDetails(route.level);
}

export function showPanel() {
  const notice = route.notice && html("p", { class: "notice", role: "status" }, route.notice);
  fill(byId("panel"), notice, details()).scrollTop = 0;
}
