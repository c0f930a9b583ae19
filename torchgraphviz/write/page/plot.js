// The plot of an encoding's scales, along its channels or blocks.

import { counted, html, numberText, rangeText, svg } from "./dom.js";
import { bytesOf } from "./model.js";

const [PLOT_WIDTH, PLOT_HEIGHT, PLOT_PADDING] = [340, 90, 4];
const WIDEST_LINEAR_RATIO = 100;

const floatsOf = (base64) => new Float32Array(bytesOf(base64).buffer);
const isValidScale = (scale) => Number.isFinite(scale) && scale !== 0;

/** Maps a scale to its height in the plot. */
function axisFor(values) {
  const valid = values.filter(isValidScale).sort((a, b) => a - b);
  const [least, most] = [valid[0] ?? 0, valid.at(-1) ?? 0];
  const isLog = least > 0 && most / least > WIDEST_LINEAR_RATIO;
  const warp = isLog ? Math.log : Number;
  const [floor, ceiling] = isLog ? [least, most] : [Math.min(least, 0), Math.max(most, 0)];
  const share = (scale) => (warp(scale) - warp(floor)) / (warp(ceiling) - warp(floor)) || 0;
  const y = (scale) => PLOT_HEIGHT - PLOT_PADDING - share(scale) * (PLOT_HEIGHT - 2 * PLOT_PADDING);
  return { y, caption: `${isLog ? "log" : "linear"} axis, ${rangeText(floor, ceiling, 4)}` };
}

/** One mark for each pixel across, from the lowest scale there to the highest. */
function marksFor(lows, highs, y) {
  const columns = Math.min(lows.length, PLOT_WIDTH);
  const width = PLOT_WIDTH / columns;
  return Array.from({ length: columns }, (_, column) => {
    const [start, end] = [column, column + 1].map((at) => Math.floor((at * lows.length) / columns));
    const values = [...lows.subarray(start, end), ...highs.subarray(start, end)];
    const [top, bottom] = [y(Math.max(...values)), y(Math.min(...values))];
    const extent = values.every(isValidScale)
      ? { y: top - 1, height: bottom - top + 2 }
      : { y: 0, height: PLOT_HEIGHT, class: "invalid" };
    return svg("rect", { x: column * width, width: Math.max(width - 1, 1.5), ...extent });
  });
}

function readingAt(encoding, lows, highs) {
  const zeroPoints = encoding.zero_points && new Float64Array(bytesOf(encoding.zero_points).buffer);
  return (index) => {
    if (!encoding.step) {
      const zeroPoint = zeroPoints ? zeroPoints[index] : encoding.zero_point_min;
      return `scale ${numberText(lows[index])}, zero point ${numberText(zeroPoint) || "missing"}`;
    }
    const bin = Math.floor(index / encoding.step);
    const last = Math.min((bin + 1) * encoding.step, encoding.count) - 1;
    return `${bin * encoding.step} to ${last}: ${rangeText(lows[bin], highs[bin])}`;
  };
}

export function scalePlot(encoding) {
  if (!(encoding.count > 1)) return undefined;
  if (!encoding.scales && !encoding.lows) {
    return html("p", { class: "muted" }, "The snapshot kept only the range of these scales.");
  }
  const [lows, highs] = [encoding.lows, encoding.highs].map((e) => floatsOf(e ?? encoding.scales));
  const values = [...lows, ...(encoding.step ? highs : [])];
  const axis = axisFor(values);
  const read = readingAt(encoding, lows, highs);
  const noun = encoding.scheme === "per-block" ? "block" : "channel";
  const index = html("input", { type: "number", min: 0, max: encoding.count - 1 });
  const reading = html("output", {});
  const cursor = svg("line", { y1: 0, y2: PLOT_HEIGHT });
  function show() {
    const at = index.valueAsNumber;
    const exists = Number.isInteger(at) && at >= 0 && at < encoding.count;
    reading.value = exists ? read(at) : `runs from 0 to ${encoding.count - 1}`;
    const x = exists ? ((at + 0.5) / encoding.count) * PLOT_WIDTH : -1;
    cursor.setAttribute("transform", `translate(${x})`);
  }
  function pointAt(position) {
    index.value = Math.max(0, Math.min(Math.floor(position), encoding.count - 1));
    show();
  }
  index.oninput = show;
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${PLOT_WIDTH} ${PLOT_HEIGHT}`, role: "img", "aria-label": `Scale by ${noun}` },
    cursor,
    marksFor(lows, highs, axis.y),
  );
  plot.onpointermove = (event) => {
    const { left, width } = plot.getBoundingClientRect();
    pointAt(((event.clientX - left) / width) * encoding.count);
  };
  const invalid = highs.findIndex((high, at) => !isValidScale(high) || !isValidScale(lows[at]));
  const largest = highs.reduce((best, high, at) => (high > highs[best] ? at : best), 0);
  pointAt((invalid < 0 ? largest : invalid) * (encoding.step ?? 1));
  return html(
    "figure",
    {},
    plot,
    html("div", { class: "reading" }, html("label", {}, `${noun} `, index), reading),
    html(
      "figcaption",
      {},
      `${counted(encoding.count, "scale")}; ${axis.caption}.`,
      invalid >= 0 && " Red marks a scale that is 0, inf or nan.",
      encoding.step &&
        ` Reduced: each mark spans the true lowest and highest of ${counted(encoding.step, noun)}.` +
          ' A workbook written with channels="all" lists every one.',
    ),
  );
}
