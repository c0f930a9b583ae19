// The plot of an encoding's scales, along its channels or blocks.

import { byId, html, muted, svg } from "./dom.js";
import { chosenChannels, noteChannelsOf } from "./route.js";
import { faultsOf, isFatal, keptScales } from "./scales.js";
import { counted, numberText, rangeText } from "./text.js";

const [PLOT_WIDTH, PLOT_HEIGHT, PLOT_PADDING] = [300, 90, 4];
const WIDEST_LINEAR_RATIO = 100;
const POINTER_REACH = 4;
const LEAST_PEAK = 6;
const PEAK_OVER_SPREAD = 4;

const median = (numbers) => Float64Array.from(numbers).sort()[numbers.length >> 1];
const isBroken = (point) => point.fault !== undefined && isFatal(point.fault);
const bestOf = (items, costOf) => items.reduce((a, b) => (costOf(b) < costOf(a) ? b : a));

/** Maps a scale to its height in the plot. */
function axisFor(scales) {
  const sorted = Float64Array.from(scales).sort();
  const [least, most] = [sorted[0] ?? 0, sorted.at(-1) ?? 0];
  const isLog = least > 0 && most / least > WIDEST_LINEAR_RATIO;
  const warp = isLog ? Math.log : Number;
  const [floor, ceiling] = isLog ? [least, most] : [Math.min(least, 0), Math.max(most, 0)];
  const share = (scale) => (warp(scale) - warp(floor)) / (warp(ceiling) - warp(floor)) || 0;
  const y = (scale) => PLOT_HEIGHT - PLOT_PADDING - share(scale) * (PLOT_HEIGHT - 2 * PLOT_PADDING);
  return { y, caption: `${isLog ? "log" : "linear"} axis, ${rangeText(floor, ceiling, 4)}` };
}

function pointsOf(encoding) {
  const { scales, indices, zeroPoints, marks } = keptScales(encoding);
  const faults = faultsOf(encoding);
  return Array.from(scales, (scale, at) => ({
    scale,
    index: indices ? indices[at] : at,
    zeroPoint: zeroPoints ? zeroPoints[at] : encoding.zero_point_min,
    fault: marks && faults[marks[at] - 1],
  }));
}

/** One mark for each column, from the lowest scale there to the highest. */
function markOf(points, width) {
  const place = { x: points[0].x - width / 2, width: Math.max(width - 1, 1.5) };
  if (points.some(isBroken)) {
    return svg("rect", { ...place, y: 0, height: PLOT_HEIGHT, class: "invalid" });
  }
  const [top, bottom] = [bestOf(points, ({ y }) => y).y, bestOf(points, ({ y }) => -y).y];
  const isDoubtful = points.some((point) => point.fault);
  const extent = { y: top - 1, height: bottom - top + 2 };
  return svg("rect", { ...place, ...extent, class: isDoubtful && "doubtful" });
}

/** Several channels share a pixel, so a broken scale or a peak draws the pointer to itself. */
function pointFinder(points, width) {
  const heights = points.filter((point) => !isBroken(point)).map((point) => point.y);
  const middle = median(heights);
  const spread = median(heights.map((y) => Math.abs(y - middle)));
  const least = Math.max(LEAST_PEAK, PEAK_OVER_SPREAD * spread);
  const isPeak = (point) => Math.abs(point.y - middle) > least;
  return (x, y) => {
    const across = (point) => Math.abs(point.x - x);
    const nearest = across(bestOf(points, across));
    const near = points.filter((p) => across(p) <= Math.max(POINTER_REACH - width / 2, nearest));
    const notable = near.filter((point) => isBroken(point) || isPeak(point));
    if (notable.length) {
      const down = (point) => (isBroken(point) ? 0 : Math.abs(point.y - y) / PLOT_HEIGHT);
      return bestOf(notable, (point) => across(point) + down(point));
    }
    const under = near.filter((point) => across(point) === nearest);
    return bestOf(under, (point) => Math.abs(point.y - y));
  };
}

const isChannel = (index, count) => Number.isInteger(index) && index >= 0 && index < count;

function readingAt(index, points, { count, step }) {
  if (!isChannel(index, count)) return `runs from 0 to ${count - 1}`;
  const point = points.find((each) => each.index === index);
  if (point) {
    const isPlain = !point.fault || ["nan", "inf", "zero"].includes(point.fault);
    const scale = numberText(point.scale) + (isPlain ? "" : ` (${point.fault})`);
    return `scale ${scale}, zero point ${numberText(point.zeroPoint) || "missing"}`;
  }
  const first = index - (index % step);
  const run = points.filter((each) => each.index >= first && each.index < first + step);
  const scales = run.map((each) => each.scale).filter((scale) => !Number.isNaN(scale));
  const range = scales.length ? rangeText(Math.min(...scales), Math.max(...scales)) : "nan";
  const andNan = scales.length && scales.length < run.length ? " and nan" : "";
  return `not kept; ${first} to ${Math.min(first + step, count) - 1}: ${range}${andNan}`;
}

function captionOf(encoding, axis, noun) {
  const fatal = faultsOf(encoding).filter(isFatal);
  const doubtful = faultsOf(encoding).filter((fault) => !isFatal(fault));
  return html(
    "figcaption",
    {},
    `${counted(encoding.count, "scale")}; ${axis.caption}.`,
    fatal.length > 0 && ` Red marks a scale that is ${fatal.join(" or ")}.`,
    doubtful.length > 0 && ` Amber marks a scale that is ${doubtful.join(" or ")}.`,
    encoding.step &&
      ` Reduced: each mark spans the true lowest and highest of ${counted(encoding.step, noun)}.` +
        ' A workbook written with channels="all" lists every one.',
  );
}

export function noteChannels() {
  noteChannelsOf([...byId("panel").querySelectorAll("figure")].map(({ dataset }) => dataset.id));
}

/** `id` is the tensor's, for the address to say in which plot a channel was chosen. */
export function scalePlot(encoding, id) {
  if (!(encoding.count > 1)) return undefined;
  if (!encoding.scales) return html("p", {}, muted("Only the range of these scales was kept."));
  const points = pointsOf(encoding);
  const axis = axisFor(points.filter((point) => !isBroken(point)).map((point) => point.scale));
  const runs = Math.ceil(encoding.count / (encoding.step ?? 1));
  const columns = Math.min(runs, PLOT_WIDTH);
  const width = PLOT_WIDTH / columns;
  const xOf = (index) => {
    const column = Math.floor((Math.floor(index / (encoding.step ?? 1)) * columns) / runs);
    return (column + 0.5) * width;
  };
  for (const point of points) Object.assign(point, { x: xOf(point.index), y: axis.y(point.scale) });
  const marks = [...Map.groupBy(points, (point) => point.x).values()].map((p) => markOf(p, width));
  const noun = encoding.scheme === "per-block" ? "block" : "channel";
  const box = html("input", { type: "number", min: 0, max: encoding.count - 1 });
  const [reading, pointed] = [html("output", {}), html("div", { class: "pointed" })];
  const cursor = svg("line", { y1: 0, y2: PLOT_HEIGHT });
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${PLOT_WIDTH} ${PLOT_HEIGHT}`, role: "img", "aria-label": `Scale by ${noun}` },
    cursor,
    marks,
  );

  let isChosen = chosenChannels.has(id);
  function show() {
    const index = box.valueAsNumber;
    reading.value = readingAt(index, points, encoding);
    cursor.setAttribute("transform", `translate(${xOf(index) || -1})`);
  }
  function choose() {
    isChosen = box.value !== "";
    if (isChannel(box.valueAsNumber, encoding.count)) chosenChannels.set(id, box.valueAsNumber);
    else chosenChannels.delete(id);
    noteChannels();
    pointed.textContent = "";
    show();
  }
  let findPoint;
  function indexUnder(event) {
    findPoint ??= pointFinder(points, width);
    const { left, top, width: drawnWidth } = plot.getBoundingClientRect();
    const zoom = drawnWidth / PLOT_WIDTH;
    return findPoint((event.clientX - left) / zoom, (event.clientY - top) / zoom).index;
  }
  box.oninput = choose;
  plot.onclick = (event) => {
    box.value = indexUnder(event);
    choose();
  };
  plot.onpointermove = (event) => {
    const index = indexUnder(event);
    if (isChosen) pointed.textContent = `${noun} ${index}: ${readingAt(index, points, encoding)}`;
    else box.value = index;
    show();
  };
  plot.onpointerleave = () => pointed.replaceChildren();

  const notable = points.find(isBroken) ?? points.find((point) => point.fault);
  box.value = chosenChannels.get(id) ?? (notable ?? bestOf(points, ({ scale }) => -scale)).index;
  show();
  const controls = html("div", { class: "reading" }, html("label", {}, `${noun} `, box), reading);
  const attributes = { class: isChosen && "chosen", "data-id": id };
  return html("figure", attributes, plot, controls, pointed, captionOf(encoding, axis, noun));
}
