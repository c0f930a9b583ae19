// Draws a level: its own words, in the boxes that Graphviz placed for its shape.

import { COLOURINGS } from "./colours.js";
import { byId, fill, html, isPlainClick, svg } from "./dom.js";
import { cardIdsOf, findingsIn, idsIn, levelsRunBy, model, opsIn, readersBeyond } from "./model.js";
import { address, levelLink, nodeAddress, route, select, setSetting } from "./route.js";
import { counted } from "./text.js";
import { keepInSight, lookAt } from "./viewport.js";

const ARROW_HALF_WIDTH = 0.45;

let drawn = { cards: [], edges: [] };
let isClicking = false;
const colourings = {};

function placed(element, box) {
  const [left, top, width, height] = box.map((length) => `${length}px`);
  Object.assign(element.style, { left, top, width, height });
  return element;
}

function linkOf(card) {
  if (card.opens !== undefined) return { href: address({ level: model.levels[card.opens] }) };
  if (card.kind === "outside") {
    if (card.is_entry) return { href: nodeAddress(card.about) };
    const readers = readersBeyond(card.about, route.level);
    if (readers.length === 1) return { href: nodeAddress(readers[0].id) };
    if (readers.length > 1) return { href: address({ readersOf: card.about }) };
  }
  const node = card.about ?? card.ids?.[0];
  if (!node) return {};
  const onclick = (event) => {
    if (!isPlainClick(event)) return;
    event.preventDefault();
    isClicking = event.detail > 0;
    select(node);
    isClicking = false;
  };
  return { href: address({ node }), onclick };
}

function findingTags(card) {
  const findings = findingsIn(card);
  return [...new Set(findings.map((finding) => finding.severity))].map((severity) => {
    const alike = findings.filter((finding) => finding.severity === severity);
    const noun = severity === "info" ? "note" : severity;
    const words = alike.length === 1 ? alike[0].rule : counted(alike.length, noun);
    return html("span", { class: `tag ${severity}`, title: words }, words);
  });
}

function fallbackTag(card) {
  const inside = opsIn(card);
  const count = inside.filter((op) => op.is_fallback).length;
  const words = count === inside.length && !card.opens ? "fallback" : counted(count, "fallback");
  const isCostly = inside.some((op) => op.is_costly);
  return count > 0 && html("span", { class: isCostly ? "tag fallback" : "tag" }, words);
}

function cardElement(card) {
  const classes = `card ${card.kind}${card.opens === undefined ? "" : " folded"}`;
  const cells = card.rows.map((row) => row.map((text) => html("span", {}, text)));
  return html(
    "a",
    { class: classes, ...linkOf(card) },
    html("div", { class: "head" }, html("b", {}, card.title), html("span", {}, card.subtitle)),
    cells.length > 0 && html("div", { class: "rows" }, cells),
    html("div", { class: "tags" }, findingTags(card), fallbackTag(card)),
    html("div", { class: "tags below" }, html("span", { class: "tag value" })),
  );
}

function edgeElement([, , curve, [tipX, tipY]], label) {
  const [x, y] = curve.slice(-2);
  const [dx, dy] = [(tipY - y) * ARROW_HALF_WIDTH, (x - tipX) * ARROW_HALF_WIDTH];
  return svg(
    "g",
    { class: "edge" },
    svg("path", { d: `M${curve.slice(0, 2)}C${curve.slice(2)}` }),
    svg("polygon", { points: [tipX, tipY, x + dx, y + dy, x - dx, y - dy].join(" ") }),
    label && svg("text", { x: tipX + 6, y: tipY - 14 }, label),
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
  const edges = layout.edges.map((edge, index) => edgeElement(edge, level.labels[index]));
  fill(byId("canvas"), frames, svg("svg", { width, height }, edges), cards);
  byId("unplaced").hidden = !layout.is_stacked;
  drawn = { level, layout, cards, edges };
  lookAt(level, layout.size);
}

function colouringName() {
  const name = route.settings.colour || "precision";
  if (Object.hasOwn(COLOURINGS, name)) return name;
  const known = Object.keys(COLOURINGS).join(", ");
  route.notices.push({ text: `This page cannot colour by “${name}”. It has ${known}.` });
  return "precision";
}

function paintCards(name) {
  colourings[name] ??= COLOURINGS[name]();
  byId("colour").value = name;
  fill(byId("legend"), colourings[name].legend);
  drawn.cards.forEach((element, index) => {
    const { paint, label, hint } = colourings[name].of(drawn.level.cards[index]);
    element.querySelector(".head").style.background = paint ?? "";
    element.title = hint ?? "";
    fill(element.querySelector(".value"), label);
  });
}

/** Gives the class to the cards that hold any of these ids, and says which they are. */
function markCards(className, ids) {
  const wanted = new Set(ids);
  return drawn.level.cards.map((card, index) => {
    const isWanted = idsIn(card).some((id) => wanted.has(id));
    return drawn.cards[index].classList.toggle(className, isWanted);
  });
}

function isBelow(level, outer) {
  const parent = model.levels[level?.parent];
  return parent !== undefined && (parent === outer || isBelow(parent, outer));
}

export function showGraph() {
  if (drawn.level !== route.level) {
    const left = isBelow(drawn.level, route.level) ? idsIn(drawn.level) : [];
    drawLevel(route.level);
    drawn.left = drawn.cards[markCards("left", left).indexOf(true)];
  }
  paintCards(colouringName());
  const chosen = markCards("selected", route.node ? cardIdsOf(route.node) : route.module?.ids);
  drawn.layout.edges.forEach(([source, target], index) => {
    drawn.edges[index].classList.toggle("selected", chosen[source] || chosen[target]);
  });
  const card = drawn.cards[chosen.indexOf(true)];
  if (route.node && !card && !route.level.cards.some((each) => each.about === route.node)) {
    const ids = cardIdsOf(route.node).length ? [route.node] : [];
    const text = ids.length ? "The selection is not in this level:" : `${route.node} has no card.`;
    if (!levelsRunBy(route.node).length) route.notices.push({ text, ids });
  }
  // A card that was just clicked must not move from under the pointer.
  if (drawn.arrival !== route.arrival) keepInSight(card ?? drawn.left, !isClicking, Boolean(card));
  Object.assign(drawn, { arrival: route.arrival, left: undefined });
}

fill(
  byId("colour"),
  Object.keys(COLOURINGS).map((name) => html("option", {}, name)),
).onchange = ({ target }) => setSetting("colour", target.value === "precision" ? "" : target.value);
