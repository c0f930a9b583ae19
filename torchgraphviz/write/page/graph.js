// Draws a level: its own words, in the boxes that Graphviz placed for its shape.

import { COLOURINGS } from "./colours.js";
import { byId, counted, fill, html, svg } from "./dom.js";
import { cardIdsOf, consumersOf, findingsIn, idsIn, model } from "./model.js";
import { address, levelLink, nodeAddress, route, select } from "./route.js";
import { lookAt, reveal } from "./viewport.js";

const ARROW_HALF_WIDTH = 0.45;

let drawn = { cards: [], edges: [] };
let colouring;

function placed(element, box) {
  const [left, top, width, height] = box.map((length) => `${length}px`);
  Object.assign(element.style, { left, top, width, height });
  return element;
}

function linkOf(card) {
  if (card.opens !== undefined) return { href: address({ level: model.levels[card.opens] }) };
  if (card.kind === "outside") {
    const readers = consumersOf(card.about).filter((op) => !idsIn(route.level).includes(op.id));
    if (card.is_entry) return { href: nodeAddress(card.about) };
    if (readers.length === 1) return { href: nodeAddress(readers[0].id) };
  }
  const node = card.about ?? card.ids?.[0];
  if (!node) return {};
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    select(node);
  };
  return { href: address({ node }), onclick };
}

function findingTags(card) {
  const findings = findingsIn(card);
  return [...new Set(findings.map((finding) => finding.severity))].map((severity) => {
    const alike = findings.filter((finding) => finding.severity === severity);
    const noun = severity === "info" ? "note" : severity;
    const words = alike.length === 1 ? alike[0].rule : counted(alike.length, noun);
    return html("span", { class: `tag ${severity}` }, words);
  });
}

function cardElement(card) {
  const classes = `card ${card.kind}${card.opens === undefined ? "" : " folded"}`;
  const cells = card.rows.map((row) => row.map((text) => html("span", {}, text)));
  return html(
    "a",
    { class: classes, ...linkOf(card) },
    html("div", { class: "head" }, html("b", {}, card.title), html("span", {}, card.subtitle)),
    cells.length > 0 && html("div", { class: "rows" }, cells),
    html("div", { class: "tags" }, findingTags(card), html("span", { class: "tag value" })),
  );
}

function edgeElement([, , curve, [tipX, tipY]]) {
  const [x, y] = curve.slice(-2);
  const [dx, dy] = [(tipY - y) * ARROW_HALF_WIDTH, (x - tipX) * ARROW_HALF_WIDTH];
  return svg(
    "g",
    { class: "edge" },
    svg("path", { d: `M${curve.slice(0, 2)}C${curve.slice(2)}` }),
    svg("polygon", { points: [tipX, tipY, x + dx, y + dy, x - dx, y - dy].join(" ") }),
  );
}

function frameElement(frame) {
  return html(
    "div",
    { class: `frame ${frame.kind}` },
    levelLink(model.levels[frame.opens], frame.title),
  );
}

function drawLevel(level) {
  const layout = model.layouts[level.layout];
  const [width, height] = layout.size;
  const cards = layout.cards.map((box, index) => placed(cardElement(level.cards[index]), box));
  const frames = layout.frames.map((box, index) => placed(frameElement(level.frames[index]), box));
  const edges = layout.edges.map(edgeElement);
  fill(byId("canvas"), frames, svg("svg", { width, height }, edges), cards);
  byId("unplaced").hidden = !layout.is_stacked;
  drawn = { level, layout, cards, edges };
  paintCards();
  lookAt(level, layout.size);
}

function paintCards() {
  colouring ??= COLOURINGS[byId("colour").value]();
  fill(byId("legend"), colouring.legend);
  drawn.cards.forEach((element, index) => {
    const { paint, label, hint } = colouring.of(drawn.level.cards[index]);
    element.querySelector(".head").style.background = paint ?? "";
    element.title = hint ?? "";
    fill(element.querySelector(".value"), label);
  });
}

export function showGraph() {
  if (drawn.level !== route.level) drawLevel(route.level);
  const wanted = route.node ? cardIdsOf(route.node) : [];
  const chosen = route.level.cards.map((card) => wanted.some((id) => idsIn(card).includes(id)));
  drawn.cards.forEach((element, index) => {
    element.classList.toggle("selected", chosen[index]);
  });
  drawn.layout.edges.forEach(([source, target], index) => {
    drawn.edges[index].classList.toggle("selected", chosen[source] || chosen[target]);
  });
  const isClicked = drawn.cards.some((element) => element.matches(":focus:hover"));
  if (chosen.includes(true) && !isClicked) reveal(drawn.cards[chosen.indexOf(true)]);
}

fill(
  byId("colour"),
  Object.keys(COLOURINGS).map((name) => html("option", {}, name)),
).onchange = () => {
  colouring = undefined;
  paintCards();
};
