// Shows what the address asks for.

import { showBlame } from "./blame.js";
import { byId, fill, html } from "./dom.js";
import { showFindings } from "./findings.js";
import { showGraph } from "./graph.js";
import { showLayers } from "./grid.js";
import { focusView, upAddress } from "./keys.js";
import { fallbacks, model } from "./model.js";
import { showFallbacks, showOps } from "./ops.js";
import { showPanel } from "./panel.js";
import { address, followAddress, nodeAddress, route, setSetting, TABS } from "./route.js";
import "./gestures.js";
import "./search.js";
import { showTensors } from "./tensors.js";

const NEAREST = { block: "nearest", inline: "nearest" };
const withCount = (title, list) => `${title} (${list.length.toLocaleString("en")})`;
const VIEWS = {
  graph: { title: "Graph", show: showGraph },
  blame: { title: "Blame", show: showBlame },
  layers: { title: "Layers", show: showLayers },
  tensors: { title: "Tensors", show: showTensors, isList: true },
  ops: { title: "Ops", show: showOps, isList: true },
  fallbacks: { title: withCount("Fallbacks", fallbacks), show: showFallbacks, isList: true },
  findings: { title: withCount("Findings", model.findings), show: showFindings, isList: true },
};

function crumbs(level) {
  const parent = model.levels[level.parent];
  const isCurrent = level === route.level;
  const href = isCurrent ? address({ tab: route.tab }) : upAddress(level);
  return [parent && crumbs(parent), html("a", { href, "aria-current": isCurrent }, level.crumb)];
}

function tabLink(tab) {
  const { node, module } = route;
  const isToCard = tab === "graph" && node;
  const href = isToCard ? nodeAddress(node) : address({ node, module: module?.path, tab });
  return html("a", { href, "aria-current": tab === route.tab }, VIEWS[tab].title);
}

function showTheme() {
  const theme = route.settings.theme ?? "";
  const isKnown = ["", "light", "dark"].includes(theme);
  if (!isKnown) route.notices.push({ text: `The theme is light or dark, not “${theme}”.` });
  document.documentElement.style.colorScheme = isKnown ? theme : "";
}

function showRoute() {
  const focused = document.activeElement;
  const wasInPanel = byId("panel").contains(focused);
  showTheme();
  fill(byId("tabs"), TABS.map(tabLink)).querySelector("[aria-current]").scrollIntoView(NEAREST);
  fill(byId("crumbs"), crumbs(route.level)).scrollLeft = byId("crumbs").scrollWidth;
  for (const tab of TABS) byId(tab).hidden = tab !== route.tab;
  byId("list-tools").hidden = !VIEWS[route.tab].isList;
  byId("grouping").hidden = route.tab !== "findings";
  VIEWS[route.tab].show();
  showPanel();
  // A link that was just followed may be gone, and the focus would fall back to the page's start.
  if (focused.checkVisibility()) return;
  if (wasInPanel) byId("panel").focus({ preventScroll: true });
  else focusView();
}

byId("theme").onclick = () => {
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const current = document.documentElement.style.colorScheme || preferred;
  setSetting("theme", current === "dark" ? "light" : "dark");
};

fill(byId("name"), model.name);
fill(byId("headline"), model.headline);
for (const tab of TABS.slice(1)) {
  byId("graph").parentElement.append(html("section", { id: tab, hidden: true }));
}
addEventListener("route", showRoute);
followAddress();
