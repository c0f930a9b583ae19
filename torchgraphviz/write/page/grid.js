// Repeated blocks as a grid: a row for each block, and a column for each layer in it.

import { heatPaint, palette, ramp, swatch, topHeatFor } from "./colours.js";
import { byId, fill, html, isPlainClick, muted, section, svg } from "./dom.js";
import { model, tensors } from "./model.js";
import { address, nodeAddress, route, select } from "./route.js";
import { bytesText, counted, decibelText, numberText, tally } from "./text.js";

const cellsOf = (grid) => grid.rows.flatMap((row) => row.cells).filter(Boolean);
const allCells = model.grids.flatMap(cellsOf);
const layerCells = allCells.filter((cell) => cell.weights.length);
const widths = tally(layerCells.map((cell) => cell.text));
const widthPalette = palette(widths.map(([text]) => text).filter((text) => text !== "float"));

const errors = allCells.flatMap((cell) => cell.sqnr_db ?? []).map(Number);
const finiteErrors = errors.filter(Number.isFinite);
const [worstError, bestError] = [Math.min(...finiteErrors), Math.max(...finiteErrors)];

function widthPaint({ text, weights }) {
  if (!weights.length) return "var(--desk)";
  return text === "float" ? "var(--float)" : widthPalette.paintOf(text);
}

function errorPaint(cell) {
  const decibels = Number(cell.sqnr_db);
  if (cell.sqnr_db === undefined) return "var(--desk)";
  if (!Number.isFinite(decibels)) return decibels > 0 ? "var(--port)" : "var(--broken)";
  return heatPaint((topHeatFor(worstError) * (bestError - decibels)) / (bestError - worstError));
}

/** Tied layers share a weight, which is counted once. */
function packedSize(cells) {
  const sizes = [...new Set(cells.flatMap((cell) => cell.weights))].map(
    (id) => tensors.get(id).packed_bytes,
  );
  return sizes.includes(undefined) ? "" : bytesText(sizes.reduce((a, b) => a + b, 0));
}

function widthLegend(withSizes) {
  return widths.map(([text, count]) => {
    const cells = layerCells.filter((cell) => cell.text === text);
    const size = withSizes && packedSize(cells);
    const words = withSizes ? [counted(count, "layer"), size && `${size} packed`] : [`× ${count}`];
    return swatch(widthPaint(cells[0]), text, " ", muted(words.filter(Boolean).join(", ")));
  });
}

function errorLegend() {
  const [best, worst] = [bestError, worstError].map((each) => decibelText(each, 3));
  return [
    finiteErrors.length > 0 && ramp(`best SQNR ${best}`, `worst ${worst}`, topHeatFor(worstError)),
    errors.includes(-Infinity) && swatch("var(--broken)", "-inf dB: not finite"),
    errors.includes(Infinity) && swatch("var(--port)", "exact"),
  ];
}

/** A click selects the tensor, and the link in the panel then leads to the graph. */
function chip(id, paint, words) {
  const onclick = (event) => {
    if (!isPlainClick(event)) return;
    event.preventDefault();
    select(id);
  };
  const link = { href: id && nodeAddress(id), title: tensors.get(id)?.name, "data-id": id };
  const element = id ? html("a", { ...link, onclick }, words) : html("span", {}, words);
  element.style.background = paint;
  return element;
}

function cellElement(cell) {
  if (!cell) return html("td", {});
  const decibels = Number(cell.sqnr_db);
  const exactOrNot = decibels === Infinity ? "exact" : numberText(decibels);
  const figure = Number.isFinite(decibels) ? decibels.toFixed(1) : exactOrNot;
  const error = errors.length > 0 && chip(cell.worst, errorPaint(cell), cell.worst ? figure : "–");
  return html("td", {}, html("div", {}, chip(cell.weights[0], widthPaint(cell), cell.text), error));
}

function gridElement({ path, layers, rows }) {
  const start = path.slice(
    0,
    path.lastIndexOf(".", path.lastIndexOf(".", path.indexOf("*")) - 1) + 1,
  );
  const rowElement = ({ block, cells }) => {
    const link = html("a", { href: address({ module: block }) }, block.slice(start.length));
    return html("tr", {}, html("th", { scope: "row" }, link), cells.map(cellElement));
  };
  const heads = layers.map((layer) => html("th", { scope: "col" }, layer));
  return html(
    "table",
    { class: "grid" },
    html("caption", {}, path),
    html("thead", {}, html("tr", {}, html("th", {}), heads)),
    html("tbody", {}, rows.map(rowElement)),
  );
}

export function showLayers() {
  const view = byId("layers");
  if (!view.firstChild) {
    const figures = "The figure is the worst local SQNR, in dB, of its weight, input and result.";
    const words = html("p", {}, muted(`${model.grid_legend}. `, errors.length > 0 && figures));
    const legend = html("div", { class: "legend" }, widthLegend(true), errorLegend());
    fill(view, html("div", { class: "scroller" }, legend, model.grids.map(gridElement), words));
  }
  for (const link of view.querySelectorAll("[data-id]")) {
    link.classList.toggle("selected", link.dataset.id === route.node);
  }
}

/** The largest grid on its side, with a dot for each cell. */
function thumbnail({ rows, layers }, paintOf, label) {
  const dots = rows.flatMap(({ block, cells }, x) =>
    cells.map((cell, y) => {
      if (!cell) return undefined;
      const title = svg("title", {}, `${block}: ${layers[y]}`);
      const dot = svg("rect", { x, y, width: 0.9, height: 0.9 }, title);
      dot.style.fill = paintOf(cell).replace("--broken", "--broken-plain");
      return dot;
    }),
  );
  const viewBox = `0 0 ${rows.length} ${layers.length}`;
  const size = { viewBox, preserveAspectRatio: "none", height: Math.min(9 * layers.length, 120) };
  const link = { href: address({ tab: "layers" }), class: "thumbnail", "aria-label": label };
  return html("a", link, svg("svg", size, dots));
}

/** For the overview's panel, if the blocks differ in anything. */
export function layersDigest() {
  const [grid] = model.grids;
  if (widths.length < 2 && !errors.length) return false;
  const legend = (entries) => html("div", { class: "legend" }, entries);
  return section(
    "Layers",
    html("p", {}, muted(`${counted(grid.rows.length, "block")} of ${grid.path}, left to right`)),
    widths.length > 1 && [thumbnail(grid, widthPaint, "Bits by block"), legend(widthLegend())],
    errors.length > 0 && [thumbnail(grid, errorPaint, "Error by block"), legend(errorLegend())],
  );
}
