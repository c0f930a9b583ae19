// The ways to colour cards. Each gives a card's paint and a legend that holds for the whole model.

import { html, numberText } from "./dom.js";
import { idsIn, model, ops, overview, tensorsIn } from "./model.js";

const CATEGORY_COLOURS = 8;
const KINDS = {
  quantized: "quantized",
  mixed: "partly",
  float: "float",
  integer: "integer",
  port: "input or output",
};

const weightsIn = (part) => tensorsIn(part).filter((tensor) => tensor.is_weight);
const activationsIn = (part) => tensorsIn(part).filter((tensor) => !tensor.is_weight);

/** A dynamic encoding is applied by the reader, so the tensor itself is still float. */
function dtypeOf(tensor) {
  return tensor.encodings.find((each) => each.scheme !== "dynamic")?.type ?? tensor.dtype ?? "?";
}

function scalesOf(list) {
  return list.flatMap((tensor) => tensor.encodings.flatMap((each) => each.scale_max ?? []));
}

function errorsIn(part, name) {
  return tensorsIn(part).flatMap((tensor) => tensor.errors?.flatMap((e) => e[name] ?? []) ?? []);
}

function swatch(paint, ...words) {
  const box = html("i", {});
  box.style.background = paint;
  return html("span", {}, box, words);
}

function tally(values) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  return [...counts].sort((a, b) => b[1] - a[1]);
}

/** A card that holds several values is striped in proportion. */
function byCategory(valuesIn) {
  const names = tally(valuesIn(overview)).map(([name]) => name);
  const paintOf = (name) =>
    `var(--category-${Math.min(names.indexOf(name), CATEGORY_COLOURS - 1)})`;
  return {
    legend: names.map((name) => swatch(paintOf(name), name)),
    of(card) {
      const values = valuesIn(card);
      const counts = tally(values);
      let done = 0;
      const stripes = counts.map(([name, count]) => {
        done += count;
        return `${paintOf(name)} 0 ${(100 * done) / values.length}%`;
      });
      const hint = counts.map(([name]) => name).join(", ");
      return values.length ? { paint: `linear-gradient(to right, ${stripes})`, hint } : {};
    },
  };
}

/** A card takes the hottest value that it holds. `heatOf` grows with the heat. */
function byHeat(valuesIn, heatOf, textOf, caption) {
  const inOrder = (values) => values.map(Number).sort((a, b) => heatOf(a) - heatOf(b) || 0);
  const isBroken = (value) => !(heatOf(Number(value)) < Infinity);
  const all = inOrder(valuesIn(overview).filter((value) => Number.isFinite(heatOf(Number(value)))));
  const [coolest, hottest] = [all[0], all.at(-1)];
  const ramp = swatch("linear-gradient(to right in oklab, var(--cool), var(--hot))");
  ramp.className = "ramp";
  return {
    legend: all.length ? [caption, " ", textOf(coolest), ramp, textOf(hottest)] : ["none to show"],
    of(card) {
      const values = valuesIn(card);
      if (!values.length) return {};
      const broken = values.find(isBroken);
      if (broken !== undefined) return { paint: "var(--hot)", label: textOf(broken) };
      const value = inOrder(values).at(-1);
      const share = (heatOf(value) - heatOf(coolest)) / (heatOf(hottest) - heatOf(coolest));
      const percent = 100 * Math.max(share || 0, 0);
      const paint = `color-mix(in oklab, var(--hot) ${percent}%, var(--cool))`;
      return { paint, label: textOf(value) };
    },
  };
}

function byScale(listIn) {
  const heatOf = (scale) => (scale > 0 ? Math.log(scale) : NaN);
  const textOf = (scale) => numberText(scale, 4);
  return byHeat((part) => scalesOf(listIn(part)), heatOf, textOf, "largest scale");
}

function byError(name) {
  const textOf = (decibels) => `${numberText(decibels, 3)} dB`;
  const valuesIn = (part) => errorsIn(part, name);
  return byHeat(valuesIn, (decibels) => -decibels, textOf, "worst SQNR");
}

function backendsIn(part) {
  return idsIn(part).flatMap((id) => (ops.has(id) ? (ops.get(id).backend ?? "not delegated") : []));
}

export function isMeasured(name) {
  return model.tensors.some((tensor) => tensor.errors?.some((error) => name in error));
}

export const COLOURINGS = {
  precision: () => ({
    legend: Object.entries(KINDS).map(([kind, words]) => swatch(`var(--${kind})`, words)),
    of: (card) => ({ paint: `var(--${card.kind})` }),
  }),
  dtype: () => byCategory((part) => activationsIn(part).map(dtypeOf)),
  "weight dtype": () => byCategory((part) => weightsIn(part).map(dtypeOf)),
  backend: () => byCategory(backendsIn),
  scale: () => byScale(activationsIn),
  "weight scale": () => byScale(weightsIn),
  ...(isMeasured("local_sqnr_db") && { "local error": () => byError("local_sqnr_db") }),
  ...(isMeasured("total_sqnr_db") && { "total error": () => byError("total_sqnr_db") }),
};
