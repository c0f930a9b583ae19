// Where the reader is lives in the address, so that links and the back button work.

import { html } from "./dom.js";
import { findNode, levelFor, model, overview } from "./model.js";

export const TABS = ["graph", "tensors", "findings"];
export const route = { level: overview, tab: "graph", node: undefined, notice: "" };

function parametersOf(hash) {
  if (hash.includes("=")) return new URLSearchParams(hash);
  // "%42" is an id, though it looks like an escaped "B".
  return new URLSearchParams(`node=${hash.replace(/^%(25(?=\d))?(?=[\d.]+$)/, "")}`);
}

export function readRoute() {
  const parameters = parametersOf(location.hash.slice(1));
  const [key, inside, tab] = ["node", "in", "tab"].map((name) => parameters.get(name));
  const found = key ? findNode(key) : undefined;
  const named = inside ?? (found ? undefined : key);
  const level = model.levels.find((each) => each.key === named);
  route.node = found?.id;
  route.level = level ?? (found ? levelFor(found.id) : overview);
  route.tab = TABS.includes(tab) ? tab : "graph";
  const unknown = (key && !found && (inside || !level) && key) || (!level && inside);
  route.notice = unknown ? `Nothing in this model is called “${unknown}”.` : "";
  if (found?.via) route.notice = `${found.via} has no card. It is folded into ${found.id}.`;
}

export function address({ level = route.level, node, tab = "graph" }) {
  const parameters = new URLSearchParams();
  if (node) parameters.set("node", node.slice(1));
  if (level !== (node ? levelFor(node) : overview)) parameters.set("in", level.key);
  if (tab !== "graph") parameters.set("tab", tab);
  return `#${parameters}`;
}

export const nodeAddress = (id) => address({ level: levelFor(id, route.level), node: id });

export function nodeLink(id, ...words) {
  return html("a", { href: nodeAddress(id) }, html("span", { class: "id" }, id), " ", words);
}

export function levelLink(level, ...words) {
  return html("a", { href: address({ level }), title: level.place || undefined }, words);
}

/** Selects without adding to the history, so that Back leaves the level. */
export function select(node) {
  location.replace(address({ node, tab: route.tab }));
}
