// The ways to colour cards. Each gives a card's paint and a legend that holds for the whole model.

import { html } from "./dom.js";
import { blameOf, isMeasured, model, opsIn, overview, tensorsIn } from "./model.js";
import { faultsOf, isFatal } from "./scales.js";
import { decibelText, numberText, tally } from "./text.js";

const CATEGORY_COLOURS = 8;
const LEAST_TOP_HEAT = 0.45;
const RATIO_FOR_FULL_HEAT = 10;
const KINDS = {
  quantized: "quantized",
  mixed: "partly",
  float: "float",
  integer: "integer",
  unknown: "unknown",
  mismatch: "Q and DQ disagree",
  state: "state",
  port: "input or output",
};

const weightsIn = (part) => tensorsIn(part).filter((tensor) => tensor.is_weight);
const activationsIn = (part) => tensorsIn(part).filter((tensor) => !tensor.is_weight);

/** A tensor is still float under an encoding that its reader applies, or that is switched off. */
function dtypeOf(tensor) {
  return (
    tensor.encodings.find((each) => each.scheme !== "dynamic" && !each.is_off)?.type ??
    tensor.dtype ??
    "?"
  );
}

export function swatch(paint, ...words) {
  const box = html("i", {});
  box.style.background = paint;
  return html("span", {}, box, words);
}

/** `share` runs from 0, the coolest, to 1. */
export function heatPaint(share) {
  return `color-mix(in oklab, var(--hot) ${100 * Math.min(Math.max(share || 0, 0), 1)}%, var(--cool))`;
}

/** `top` is the heat of its hot end. */
export function ramp(coolWords, hotWords, top) {
  const [box] = swatch(
    `linear-gradient(to right in oklab, var(--cool), ${heatPaint(top)})`,
  ).children;
  return html("span", { class: "ramp" }, coolWords, " ", box, " ", hotWords);
}

/** The worst tensor of a healthy model must stand out, but not look like a fault. */
export function topHeatFor(worstDecibels) {
  const { good_db: good, bad_db: bad } = model.measured;
  return Math.min(Math.max((good - worstDecibels) / (good - bad), LEAST_TOP_HEAT), 1);
}

/** Names beyond the palette share its last colour, and so its last entry in the legend. */
export function palette(names) {
  const last = CATEGORY_COLOURS - 1;
  const paintOf = (name) => `var(--category-${Math.min(names.indexOf(name), last)})`;
  const legend = names.slice(0, last).map((name) => swatch(paintOf(name), name));
  if (names.length > last) legend.push(swatch(paintOf(names[last]), names.slice(last).join(", ")));
  return { paintOf, legend };
}

/** A card that holds several values is striped in proportion. */
function byCategory(valuesIn) {
  const { paintOf, legend } = palette(tally(valuesIn(overview)).map(([name]) => name));
  return {
    legend,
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

/**
 * A card takes the hottest of its readings, each { heat, label }. A heat of Infinity is a fault and
 * has its own colour: at the end of the ramp it would pass for the worst of the healthy values.
 * `topFor(hottest, coolest)` says how much of the ramp to use, so that like values stay calm.
 */
function byHeat(readingsIn, [coolWord, hotWord], faultWords, topFor = () => 1) {
  const hottestOf = (readings) => readings.reduce((a, b) => (b.heat > a.heat ? b : a), readings[0]);
  const all = readingsIn(overview);
  const healthy = all.filter(({ heat }) => Number.isFinite(heat)).sort((a, b) => a.heat - b.heat);
  const [coolest, hottest] = [healthy[0], healthy.at(-1)];
  const top = hottest && topFor(hottest.heat, coolest.heat);
  return {
    legend: [
      coolest && ramp(`${coolWord} ${coolest.label}`, `${hotWord} ${hottest.label}`, top),
      all.some(({ heat }) => heat === Infinity) && swatch("var(--broken)", faultWords),
      all.some(({ heat }) => heat === -Infinity) && swatch("var(--port)", "exact"),
      !all.length && "none to show",
    ],
    of(card) {
      const { heat, label } = hottestOf(readingsIn(card)) ?? {};
      if (heat === undefined) return {};
      if (!Number.isFinite(heat)) return { paint: `var(--${heat > 0 ? "broken" : "port"})`, label };
      return {
        paint: heatPaint((top * (heat - coolest.heat)) / (hottest.heat - coolest.heat)),
        label,
      };
    },
  };
}

function scaleReading(encoding) {
  const [fault] = faultsOf(encoding);
  if (fault && isFatal(fault)) return { heat: Infinity, label: fault };
  if (encoding.scale_max === undefined || encoding.is_off) return [];
  const largest =
    -encoding.scale_min > encoding.scale_max ? encoding.scale_min : encoding.scale_max;
  const remark = fault && largest > 0 ? `, some ${fault}` : "";
  return { heat: Math.log(Math.abs(largest)), label: numberText(largest, 4) + remark };
}

function byScale(listIn) {
  const readingsIn = (part) => listIn(part).flatMap((each) => each.encodings.flatMap(scaleReading));
  const topFor = (highest, lowest) =>
    Math.min((highest - lowest) / Math.log(RATIO_FOR_FULL_HEAT), 1);
  return byHeat(readingsIn, ["largest scale, from", "to"], "invalid scale", topFor);
}

function byError(name) {
  const readingOf = (error) => {
    const decibels = Number(error[name]);
    const heat = Number.isNaN(decibels) ? Infinity : -decibels;
    return name in error ? { heat, label: decibelText(decibels, 3) } : [];
  };
  const readingsIn = (part) => tensorsIn(part).flatMap((t) => t.errors?.flatMap(readingOf) ?? []);
  return byHeat(readingsIn, ["best SQNR", "worst"], "-inf dB: not finite", (heat) =>
    topHeatFor(-heat),
  );
}

/** By rank, which is the one order that holds whatever the metric. */
function byBlame() {
  const readingOf = ({ rank }) => (rank ? { heat: -rank, label: `#${rank}` } : []);
  const readingsIn = (part) => tensorsIn(part).flatMap(({ id }) => blameOf(id).flatMap(readingOf));
  return byHeat(readingsIn, ["rank by damage,", "worst"]);
}

/** An op inside a delegate has only the time of the whole delegate. */
function byTime() {
  const readingOf = ({ ms, delegate_ms: whole }) => {
    const label = ms ? `${numberText(ms, 3)} ms` : `its delegate: ${numberText(whole, 3)} ms`;
    return ms || whole ? { heat: ms || whole, label } : [];
  };
  const readingsIn = (part) => opsIn(part).flatMap(readingOf);
  const topFor = (slowest, quickest) => 1 - quickest / slowest;
  return byHeat(readingsIn, ["quickest", "slowest"], undefined, topFor);
}

function byPrecision() {
  const seen = new Set(model.levels.flatMap((level) => level.cards.map((card) => card.kind)));
  const kinds = Object.entries(KINDS).filter(([kind]) => seen.has(kind));
  return {
    legend: kinds.map(([kind, words]) => swatch(`var(--${kind})`, words)),
    of: (card) => ({ paint: `var(--${card.kind})` }),
  };
}

export const COLOURINGS = {
  precision: byPrecision,
  dtype: () => byCategory((part) => activationsIn(part).map(dtypeOf)),
  "weight dtype": () =>
    byCategory((part) =>
      weightsIn(part)
        .filter((tensor) => tensor.is_layer_weight)
        .map(dtypeOf),
    ),
  backend: () => byCategory((part) => opsIn(part).map((op) => op.backend ?? "not delegated")),
  scale: () => byScale(activationsIn),
  "weight scale": () => byScale(weightsIn),
  ...(model.timed && { time: byTime }),
  ...(model.blame && { blame: byBlame }),
  ...(isMeasured("local_sqnr_db") && { "local error": () => byError("local_sqnr_db") }),
  ...(isMeasured("total_sqnr_db") && { "total error": () => byError("total_sqnr_db") }),
};
