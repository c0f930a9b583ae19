// The keys that work anywhere in the page, and where the focus goes.

import { byId } from "./dom.js";
import { model } from "./model.js";
import { address, go, route, select } from "./route.js";
import { VIEW_KEYS } from "./viewport.js";

export function focusView() {
  const left = byId(route.tab).querySelector("a.card.left");
  if (left) return left.focus({ preventScroll: true });
  const view = byId(route.tab).querySelector(".scroller") ?? byId(route.tab);
  view.tabIndex = -1;
  view.focus({ preventScroll: true });
}

/** The selection stays, so that the card that holds it is the one in view. */
export const upAddress = (level) => address({ level, node: route.node, tab: route.tab });

function goUp() {
  const level = model.levels[route.level.parent];
  if (!level) return;
  go(upAddress(level));
  focusView();
}

function togglePanel() {
  if (!byId("panel").contains(document.activeElement)) return byId("panel").focus();
  const selected = byId(route.tab).querySelector("a.selected, .selected a");
  return selected ? selected.focus() : focusView();
}

const PAGE_KEYS = {
  "/": () => byId("search").select(),
  u: goUp,
  p: togglePanel,
  escape: () => select(undefined),
};

document.onkeydown = (event) => {
  const isTyping = event.target.matches("input, select");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  // The arrows scroll the panel while it has the focus.
  const isScrolling = byId("panel").contains(event.target) && /^(Arrow|Page)/.test(event.key);
  const viewKey = route.tab === "graph" && !isScrolling && VIEW_KEYS[event.key];
  const action = PAGE_KEYS[event.key.toLowerCase()] ?? viewKey;
  if (!action) return;
  event.preventDefault();
  action();
};
