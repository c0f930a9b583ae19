// Shows what the address asks for, and sets up the keys and the theme.

import { byId, fill, html } from "./dom.js";
import { showFindings } from "./findings.js";
import { showGraph } from "./graph.js";
import { model } from "./model.js";
import { showPanel } from "./panel.js";
import { address, readRoute, route, select, TABS } from "./route.js";
import { showTensors } from "./table.js";
import { VIEW_KEYS } from "./viewport.js";

const VIEWS = {
  graph: ["Graph", showGraph],
  tensors: ["Tensors", showTensors],
  findings: [`Findings (${model.findings.length.toLocaleString("en")})`, showFindings],
};

function crumbs(level) {
  const parent = model.levels[level.parent];
  const link = { href: address({ level, tab: route.tab }), "aria-current": level === route.level };
  return [parent && crumbs(parent), html("a", link, level.crumb)];
}

function tabLink(tab) {
  const link = { href: address({ node: route.node, tab }), "aria-current": tab === route.tab };
  return html("a", link, VIEWS[tab][0]);
}

function showRoute() {
  readRoute();
  fill(byId("tabs"), TABS.map(tabLink));
  fill(byId("crumbs"), crumbs(route.level));
  for (const tab of TABS) byId(tab).hidden = tab !== route.tab;
  VIEWS[route.tab][1]();
  showPanel();
}

function goUp() {
  const level = model.levels[route.level.parent];
  if (level) location.assign(address({ level, tab: route.tab }));
}

const PAGE_KEYS = {
  "/": () => byId("search").select(),
  u: goUp,
  U: goUp,
  Escape: () => select(undefined),
};

document.onkeydown = (event) => {
  const isTyping = event.target.matches("input, select");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const isInGraph = route.tab === "graph" && !byId("panel").contains(event.target);
  const action = PAGE_KEYS[event.key] ?? (isInGraph && VIEW_KEYS[event.key]);
  if (!action) return;
  event.preventDefault();
  action();
};

byId("theme").onclick = () => {
  const { style } = document.documentElement;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  style.colorScheme = (style.colorScheme || preferred) === "dark" ? "light" : "dark";
};

fill(byId("name"), model.name);
fill(byId("headline"), model.headline);
window.onhashchange = showRoute;
showRoute();
