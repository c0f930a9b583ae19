// The ranking by damage to the output: its own tab, a digest, and a tensor's entry in the panel.

import { byId, facts, fill, html, muted, section, svg } from "./dom.js";
import { blameOf, model } from "./model.js";
import { address, nodeLink } from "./route.js";
import { counted, numberText, rangeText } from "./text.js";

const [HISTOGRAM_WIDTH, HISTOGRAM_HEIGHT, LEVEL_HEIGHT] = [300, 64, 5];
const MOST_LEVELS_DRAWN = 60;
const MOST_IN_DIGEST = 5;

/** A tick under each value that the encoding can hold, where they are few enough to tell apart. */
function levelTicks({ low, high, range_low, range_high, step }, xOf) {
  const first = Math.ceil(Math.max(low, range_low) / step - 0.01);
  const length = Math.floor(Math.min(high, range_high) / step + 0.01) - first + 1;
  if (!(length <= MOST_LEVELS_DRAWN)) return [];
  return Array.from({ length }, (_, at) => {
    const x = xOf((first + at) * step);
    return svg("line", { x1: x, x2: x, y1: HISTOGRAM_HEIGHT, y2: HISTOGRAM_HEIGHT + LEVEL_HEIGHT });
  });
}

/** Heights are logarithmic, since one value in a million may be the whole trouble. */
function histogramFigure(histogram) {
  const { low, high, counts, clipped, range_low, range_high, caption } = histogram;
  const share = (value) => Math.min(Math.max((value - low) / (high - low), 0), 1);
  const xOf = (value) => HISTOGRAM_WIDTH * share(value);
  const [width, most] = [HISTOGRAM_WIDTH / counts.length, Math.max(...counts)];
  const edge = (at) => low + (at * (high - low)) / counts.length;
  const bar = (count, at, isClipped) => {
    const height = ((HISTOGRAM_HEIGHT - 2) * Math.log1p(count)) / Math.log1p(most);
    const place = { x: at * width, y: HISTOGRAM_HEIGHT - height, width: width - 0.6, height };
    const words = `${rangeText(edge(at), edge(at + 1), 3)}: ${counted(count, "value")}`;
    const title = svg("title", {}, words, isClipped && " clipped");
    return count > 0 && svg("rect", { ...place, class: isClipped ? "invalid" : "bin" }, title);
  };
  const band = { x: xOf(range_low), width: xOf(range_high) - xOf(range_low) };
  const viewBox = `0 0 ${HISTOGRAM_WIDTH} ${HISTOGRAM_HEIGHT + LEVEL_HEIGHT}`;
  return html(
    "figure",
    { class: "histogram" },
    svg(
      "svg",
      { viewBox, role: "img", "aria-label": "Histogram against the quantized range" },
      svg("rect", { ...band, height: HISTOGRAM_HEIGHT + LEVEL_HEIGHT, class: "range" }),
      counts.map((count, at) => [bar(count, at, false), bar(clipped[at], at, true)]),
      levelTicks(histogram, xOf),
    ),
    html("div", { class: "ends" }, muted(numberText(low, 3)), muted(numberText(high, 3))),
    html("figcaption", {}, caption),
  );
}

const causeTag = ({ cause_kind }) => cause_kind && html("span", { class: "tag" }, cause_kind);

function entryElement(entry) {
  const others = entry.ids.slice(1).map((id, at) => [" ", nodeLink(id, entry.names[at + 1])]);
  const isModuleNews = entry.module && !entry.name.startsWith(`${entry.module}.`);
  return html(
    "article",
    { class: "blamed" },
    html(
      "div",
      {},
      html("h4", {}, `#${entry.rank} `, nodeLink(entry.id, entry.name), " ", causeTag(entry)),
      facts([
        ["output with only this quantized", html("b", {}, entry.alone)],
        ["module", isModuleNews && entry.module],
        ["encoding", entry.encoding],
        ["same scale", others],
      ]),
      html("p", {}, entry.cause),
    ),
    entry.histogram && histogramFigure(entry.histogram),
  );
}

const listedBlame = () => model.blame.entries.filter((entry) => entry.rank);
const departureNotice = ({ departure }) => departure && html("div", { class: "notice" }, departure);

export function showBlame() {
  if (byId("blame").firstChild) return;
  const { opening, closing } = model.blame;
  const legend =
    "Each figure comes from a run with only that decision quantized. In a histogram the band is " +
    "the quantized range, ticks are its levels, red is clipped, and heights are logarithmic.";
  const scroller = html(
    "div",
    { class: "scroller" },
    departureNotice(model.blame),
    html("p", {}, [...opening, ...closing].join(" ")),
    html("p", {}, muted(legend)),
    listedBlame().map(entryElement),
  );
  fill(byId("blame"), scroller);
}

/** For the overview's panel. */
export function blameDigest() {
  const line = (entry) =>
    html("div", {}, `#${entry.rank} `, nodeLink(entry.id, entry.name), " ", muted(entry.alone));
  return section(
    "What hurts the output",
    departureNotice(model.blame),
    listedBlame().slice(0, MOST_IN_DIGEST).map(line),
    html("a", { href: address({ tab: "blame" }) }, "Causes and histograms"),
  );
}

/** For a tensor in the panel. An estimate is never shown as if it had been measured. */
export function blameElements(id) {
  return blameOf(id).map((entry) =>
    html(
      "div",
      { class: "encoding" },
      facts([
        ["blame", entry.rank && [`#${entry.rank} `, causeTag(entry)]],
        ["output with only this quantized", entry.alone || entry.estimate],
        ["cause", entry.cause],
      ]),
      entry.histogram && histogramFigure(entry.histogram),
    ),
  );
}
