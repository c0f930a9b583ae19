// The side panel: the selected node, or else the module or level, under any notices.

import { blameDigest } from "./blame.js";
import { byId, facts, fill, html, muted, section } from "./dom.js";
import { findingDigest, findingSection } from "./findings.js";
import { layersDigest } from "./grid.js";
import {
  delegates,
  findingsIn,
  idsIn,
  levelsOfModule,
  methodOf,
  model,
  ops,
  opsIn,
  overview,
  readersBeyond,
  tensors,
  tensorsIn,
} from "./model.js";
import { moduleAt } from "./names.js";
import { opDetails, opLinks, tensorDetails } from "./node_panel.js";
import { noteChannels } from "./plot.js";
import { levelLink, listAddress, moduleLink, nodeLink, route } from "./route.js";
import { bytesText, counted, decibelText, numberText, tally } from "./text.js";

const MOST_NAMESAKES = 6;
const HELP = [
  ["click", "select an op, or go inside a stacked card"],
  ["drag, scroll, arrows", "pan"],
  ["Ctrl+scroll, + −", "zoom"],
  ["0", "fit"],
  ["U", "go up a level"],
  ["P", "to this panel and back"],
  ["/", "search"],
];

function measuredSection(measured) {
  const { data, baseline, metrics, outputs, notes, weights_not_measured: weights } = measured;
  const isSeveral = new Set(metrics.map(([, output]) => output).filter(Boolean)).size > 1;
  const figures = metrics.map(([label, output, value]) => [
    label,
    [html("b", {}, value), " ", isSeveral && muted(output)],
  ]);
  const totals = outputs.map(([id, name, sqnr]) => [
    "SQNR",
    [sqnr === null ? "not measured" : html("b", {}, decibelText(sqnr)), " ", nodeLink(id, name)],
  ]);
  const context = [
    ["against", metrics.length + outputs.length > 0 && baseline],
    ["on", data],
    ["not measured", weights > 0 && `${counted(weights, "weight")}, for lack of float values`],
    ["note", notes.length > 0 && notes.join(" ")],
  ];
  return section("Measured error", facts([...figures, ...totals, ...context]));
}

/** With a `level`, each count leads to the list of those ops. */
function opFacts(inside, level) {
  const linked = (words, tab, filter) =>
    level ? html("a", { href: listAddress(tab, filter, level) }, words) : words;
  // The whole model's list has a row for each delegate too, which these counts leave out.
  const onlyOps = level === overview && delegates.length > 0 ? "role!=call" : "";
  const compute = inside.filter((op) => op.is_compute);
  const counts = new Map([["quantized", 0], ...tally(compute.map((op) => op.precision))]);
  const precisions = [...counts].map(([precision, count]) => {
    const words = `${count.toLocaleString("en")} of ${counted(compute.length, "compute op")}`;
    return [precision, linked(words, "ops", `precision=${precision} role=compute`)];
  });
  const backends = tally(inside.flatMap((op) => op.backend ?? [])).map(([backend, count]) => [
    "backend",
    linked(`${backend}: ${counted(count, "op")}`, "ops", `backend="${backend}" ${onlyOps}`.trim()),
  ]);
  const left = inside.filter((op) => op.is_fallback).length;
  return [
    ["holds", linked(counted(inside.length, "op"), "ops", onlyOps)],
    ...precisions,
    ...backends,
    ["fallbacks", left > 0 && linked(counted(left, "op"), "fallbacks", "")],
  ];
}

/** A level may hold only one call of its module, or the part of it that one delegate took. */
function restOfModule(level) {
  if (level.kind !== "module") return false;
  // With many delegates, each op is drawn twice: in its module, and in its delegate.
  const drawn = new Set(idsIn(level));
  const others = [];
  for (const other of levelsOfModule(level.place)) {
    if (idsIn(other).some((id) => drawn.has(id))) continue;
    for (const id of idsIn(other)) drawn.add(id);
    others.push(other);
  }
  const loose = moduleAt(level.place).ids.filter((id) => !drawn.has(id));
  const links = others.map((other) => {
    const [first] = idsIn(other);
    const words = `${counted(idsIn(other).length, "op")} from ${first}`;
    return html("div", {}, levelLink(other, words), " ", muted(methodOf(first)));
  });
  return section("More of this module is elsewhere", links, opLinks(opsIn({ ids: loose })));
}

function delegateFacts(level) {
  const call = level.kind === "delegate" && ops.get(level.place);
  if (!call) return [];
  const weights = tensorsIn(level).reduce((sum, tensor) => sum + (tensor.bytes ?? 0), 0);
  const share = call.ms && `${numberText((100 * call.ms) / model.timed.total_ms, 2)}% of the call`;
  return [
    ["compiled", call.compiled_bytes && bytesText(call.compiled_bytes)],
    ["weights", weights && bytesText(weights)],
    ["time", call.ms && `${numberText(call.ms, 3)} ms, ${share}, on ${model.timed.place}`],
  ];
}

function readerDetails(id) {
  const readers = readersBeyond(id, route.level);
  return [
    html("h2", {}, `Read by ${counted(readers.length, "op")} elsewhere`),
    facts([
      ["tensor", nodeLink(id, tensors.get(id).name)],
      ["read by", opLinks(readers)],
    ]),
  ];
}

function levelDetails(level) {
  const findings = level === overview ? model.findings : findingsIn(level);
  return [
    html("h2", {}, level.title),
    facts([
      [level.place.startsWith("%") ? "id" : "module", level.place],
      ["method", level !== overview && methodOf(idsIn(level)[0])],
      ...delegateFacts(level),
      ...opFacts(opsIn(level), level),
    ]),
    restOfModule(level),
    level === overview && model.blame && route.tab !== "blame" && blameDigest(),
    level === overview && model.measured && measuredSection(model.measured),
    level === overview && route.tab !== "layers" && layersDigest(),
    route.tab !== "findings" && findingDigest(findings, level),
    level === overview && route.tab === "graph" && section("Getting around", facts(HELP)),
  ];
}

function moduleDetails(module) {
  return [
    html("h2", {}, module.path),
    facts(opFacts(opsIn(module))),
    section("Ops", facts([["in order", opLinks(opsIn(module))]])),
    findingSection(findingsIn(module)),
  ];
}

function details() {
  if (route.readersOf) return readerDetails(route.readersOf);
  if (ops.has(route.node)) return opDetails(ops.get(route.node));
  if (route.node) return tensorDetails(tensors.get(route.node));
  return route.module ? moduleDetails(route.module) : levelDetails(route.level);
}

function noticeElement({ text, ids = [], paths = [] }) {
  const idLink = (id) => nodeLink(id, methodOf(id));
  const links = [...ids.map(idLink), ...paths.map(moduleLink)];
  const left = links.length - MOST_NAMESAKES;
  const lines = links.slice(0, MOST_NAMESAKES).map((link) => html("div", {}, link));
  return html("div", { class: "notice" }, text, lines, left > 0 && `and ${left} more`);
}

const panel = byId("panel");
const panelPlaces = new Map();
let panelShows = {};

/** Back returns to where the panel was scrolled to. */
export function showPanel() {
  fill(byId("notices"), route.notices.map(noticeElement));
  if (panelShows.arrival === route.arrival) return;
  panelPlaces.set(panelShows.subject, panel.scrollTop);
  panelShows = { arrival: route.arrival, subject: route.node ?? route.module?.path ?? route.level };
  fill(byId("details"), details());
  noteChannels();
  panel.scrollTop = route.notices.length ? 0 : (panelPlaces.get(panelShows.subject) ?? 0);
  panel.querySelector("figure.chosen")?.scrollIntoView({ block: "nearest" });
}
