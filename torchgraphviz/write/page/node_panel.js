// What the panel says about an op or a tensor.

import { blameElements } from "./blame.js";
import { appendLazily, facts, html, muted, section } from "./dom.js";
import { findingSection } from "./findings.js";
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
  tensors,
} from "./model.js";
import { scalePlot } from "./plot.js";
import { levelLink, moduleLink, nodeLink, route } from "./route.js";
import { faultsOf, faultsText, isFatal, scaleText } from "./scales.js";
import { bytesText, decibelText, numberText, rangeText } from "./text.js";

const UNKNOWN_PRECISION = "unknown: the program does not say how this op computes";

export const opLink = (op) => html("div", {}, nodeLink(op.id, op.title), " ", muted(op.module));
export const opLinks = (list) => list.length > 0 && appendLazily(html("div", {}), list, opLink);

function errorFacts(error = {}) {
  const ifKnown = (value, textOf) => value !== undefined && textOf(value);
  return [
    ["local SQNR", ifKnown(error.local_sqnr_db, decibelText)],
    ["total SQNR", ifKnown(error.total_sqnr_db, decibelText)],
    ["RMSE / scale", numberText(error.rmse_over_scale, 4)],
    ["clipped", ifKnown(error.clipped_share, (share) => `${numberText(share * 100, 4)}%`)],
    ["levels used", numberText(error.levels_used)],
    ["observed", rangeText(error.observed_min, error.observed_max)],
  ];
}

function encodingElement(encoding, id, error) {
  const storage = encoding.dtype && !encoding.type.startsWith(encoding.dtype);
  const [fault] = faultsOf(encoding);
  const tone = `tag ${isFatal(fault) ? "error" : "warning"}`;
  return html(
    "div",
    { class: "encoding" },
    facts([
      ["encoding", `${encoding.type} ${encoding.scheme}${storage ? `, in ${encoding.dtype}` : ""}`],
      ["applied", encoding.is_off && "no: its fake quantize is switched off"],
      ["axis", numberText(encoding.axis)],
      ["block", encoding.block],
      ["scale", scaleText(encoding)],
      [
        isFatal(fault) ? "invalid" : "doubtful",
        fault && html("span", { class: tone }, faultsText(encoding)),
      ],
      ["zero point", rangeText(encoding.zero_point_min, encoding.zero_point_max)],
      ["q range", rangeText(encoding.qmin, encoding.qmax)],
      ["real range", rangeText(encoding.real_min, encoding.real_max)],
      ["note", encoding.note],
      ...errorFacts(error),
    ]),
    scalePlot(encoding, id),
  );
}

/** `input` says how the selected op reads the tensor, if it does. */
function tensorElement(tensor, input) {
  const name = ops.get(opIdOf(tensor.id))?.name === tensor.name && tensor.module;
  return html(
    "div",
    { class: "tensor", "data-id": tensor.id },
    html("h4", {}, input && `${input.name} `, nodeLink(tensor.id, tensor.name), " ", muted(name)),
    facts([
      ["type", `${tensor.dtype ?? "unknown"} ${tensor.shape}`],
      ["in memory", tensor.dim_order],
      ["read as", input?.read_as],
      ["through", input?.through],
      ["mismatch", input?.mismatch && nodeLink(input.mismatch, "its Q and DQ disagree")],
      ["stored range", rangeText(tensor.min, tensor.max)],
      ["samples", tensor.samples?.map((sample) => numberText(sample, 4)).join(", ")],
      ["bytes", tensor.bytes?.toLocaleString("en")],
      ["packed bytes", tensor.encodings.length > 0 && tensor.packed_bytes?.toLocaleString("en")],
      ["read by", !input && opLinks(consumersOf(tensor.id))],
      ["total SQNR", model.measured?.unmatched.includes(tensor.id) && "not in the reference"],
      ["leaves as", tensor.leaves?.join(", ")],
    ]),
    tensor.encodings.map((each, at) => encodingElement(each, tensor.id, errorOf(tensor, at))),
    !tensor.encodings.length && facts(errorFacts(errorOf(tensor, 0))),
    blameElements(tensor.id),
  );
}

export function opDetails(op) {
  const card = route.level.cards.find(
    (each) => each.opens === undefined && each.ids?.includes(op.id),
  );
  const others = card?.ids.filter((id) => id !== op.id).map((id) => ops.get(id)) ?? [];
  const last = ops.get(card?.ids.at(-1)) ?? op;
  const resultsOf = ({ results }) => results.map((id) => tensorElement(tensors.get(id)));
  const around = levelsRunBy(op.caller).find((level) => idsIn(level).includes(op.id));
  const inputs = op.inputs.map((input) => tensorElement(tensors.get(input.id), input));
  const remark = op.role === "call" ? "" : "; its ops cannot be read";
  const fallback = op.is_fallback && html("span", { class: "tag fallback" }, "fallback");
  return [
    html("h2", {}, op.title, " ", muted(op.id)),
    facts([
      ["name", op.name],
      ["op", op.target],
      ["module", moduleLink(op.module)],
      ["precision", op.precision === "unknown" ? UNKNOWN_PRECISION : op.precision],
      ["backend", fallback || op.backend],
      ["compiled", op.compiled_bytes && bytesText(op.compiled_bytes) + remark],
      ...(op.compile_specs ?? []),
      ["reason", fallback && (op.fallback_reason ?? muted("not recorded"))],
      ["time", op.ms && `${numberText(op.ms, 3)} ms on ${model.timed.place}`],
      ["its delegate's time", !op.ms && op.delegate_ms && `${numberText(op.delegate_ms, 3)} ms`],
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

export function tensorDetails(tensor) {
  const producer = ops.get(opIdOf(tensor.id));
  return [
    html("h2", {}, tensor.name, " ", muted(tensor.id)),
    facts([
      ["role", tensor.role],
      ["node", tensor.node],
      ["module", moduleLink(tensor.module)],
      ["method", tensor.method],
      ["made by", producer && opLink(producer)],
    ]),
    findingSection(findingsOf(tensor.id)),
    section("Tensor", tensorElement(tensor)),
  ];
}
