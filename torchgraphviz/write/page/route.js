// All that the reader has chosen lives in the address, so that links, reload and Back work.
//
// An address has a place (`node`, `in`, `tab`, `channel`) and settings. A link inside the page
// names only a place, and the settings in force are carried over to it.

import { html, isPlainClick } from "./dom.js";
import { levelFor, model, overview, tensors } from "./model.js";
import { placeCalled } from "./names.js";

const HAS_TAB = {
  graph: true,
  blame: Boolean(model.blame),
  layers: model.grids.length > 0,
  tensors: true,
  ops: true,
  fallbacks: model.is_lowered,
  findings: true,
};
export const TABS = Object.keys(HAS_TAB).filter((tab) => HAS_TAB[tab]);

const PLACE_KEYS = ["node", "in", "tab", "channel"];
const PREFERENCES = ["colour", "theme"];
const LISTS = ["tensors", "ops", "fallbacks", "findings"];
const LIST_SETTINGS = ["filter", "sort", "group", "only"];

export const route = {
  /** As the address spells it. */
  place: {},
  /** A list's settings are under names such as `tensors.filter`. */
  settings: {},
  notices: [],
  /** Counts the reader's moves. A change of settings is none. */
  arrival: 0,
  tab: "graph",
  level: overview,
  node: undefined,
  module: undefined,
};

/** "%42" is an id, though it looks like an escaped "B". It is neither escaped nor unescaped. */
const isIds = (key, text) => ["node", "in"].includes(key) && /^%[\d.%~]+$/.test(text);

function decoded(key, text) {
  if (isIds(key, text)) return text;
  // A "+" stands for a space, except in a number such as 1e+3.
  const escapes = text.replace(/(\de)\+(?=\d)/gi, "$1%2B");
  return new URLSearchParams(`text=${escapes}`).get("text");
}

function pairsOf(hash) {
  const pairOf = (part) => {
    const [, key = "node", text] = /^(?:([^=]*)=)?(.*)$/s.exec(part);
    return [key, decoded(key, text)];
  };
  return hash.slice(1).split("&").filter(Boolean).map(pairOf);
}

/** A link inside the page keeps the channel that the reader chose. */
function read(hash, carried, isLink = true) {
  const pairs = pairsOf(hash);
  const place = Object.fromEntries(pairs.filter(([key]) => PLACE_KEYS.includes(key)));
  if (isLink) place.channel ??= route.place.channel;
  const [settings, notices] = [{ ...carried }, []];
  // A plain `filter` or `sort` is that of the list on screen, which is the tensors unless named.
  if (pairs.some(([key]) => LIST_SETTINGS.includes(key))) place.tab ??= "tensors";
  const tab = TABS.includes(place.tab) ? place.tab : "graph";
  if (place.tab && place.tab !== tab) {
    notices.push({ text: `This page has no tab “${place.tab}”. It has ${TABS.join(", ")}.` });
  }
  for (const [key, value] of pairs.filter(([each]) => !PLACE_KEYS.includes(each))) {
    const name = LIST_SETTINGS.includes(key) ? `${tab}.${key}` : key;
    const [list, setting] = name.split(".");
    const isKnown = LISTS.includes(list) && LIST_SETTINGS.includes(setting);
    if (isKnown || PREFERENCES.includes(name)) settings[name] = value;
    else notices.push({ text: `The “${key}” in the address means nothing here.` });
  }
  if (place.channel) {
    const [, id] = /^(.*)-\d+$/.exec(place.channel) ?? [];
    const hasPlot = tensors.get(`%${id}`)?.encodings.some((each) => each.count > 1 && each.scales);
    if (!hasPlot) {
      notices.push({ text: `No plot has the channel “${place.channel}”.` });
      place.channel = undefined;
    } else if (!isLink && !history.state?.isVisited) place.node ??= id;
  }
  const { level, node, module } = placeCalled(place.node, place.in, notices);
  Object.assign(route, { place, settings, notices, tab, level, node, module });
}

function hashOf(parameters) {
  const partOf = ([key, text]) =>
    isIds(key, text) ? `${key}=${text}` : new URLSearchParams({ [key]: text });
  const given = Object.entries(parameters).filter(([, text]) => text);
  return `#${given.map(partOf).join("&")}`;
}

function wholeHash() {
  const short = (name) => name.replace(`${route.tab}.`, "");
  const settings = Object.entries(route.settings).map(([name, value]) => [short(name), value]);
  return hashOf({ ...route.place, ...Object.fromEntries(settings) });
}

function announce({ isMove = true } = {}) {
  if (isMove) route.arrival += 1;
  history.replaceState({ isVisited: true }, "", wholeHash());
  dispatchEvent(new Event("route"));
}

/** An address brings only its own filters. On Back, the reader's colours stay as they are now. */
export function followAddress() {
  const isReturn = history.state?.isVisited;
  const before = route.settings;
  const preferred = Object.entries(before).filter(([name]) => PREFERENCES.includes(name));
  read(location.hash, Object.fromEntries(preferred), false);
  for (const name of PREFERENCES)
    if (isReturn && name in before) route.settings[name] = before[name];
  announce();
}

export function go(hash) {
  const before = wholeHash();
  read(hash, route.settings);
  if (wholeHash() !== before) history.pushState(null, "", wholeHash());
  announce();
}

export function setSetting(name, value) {
  route.settings[name] = value;
  read(wholeHash(), route.settings);
  announce({ isMove: false });
}

/** Keeps the channel that the reader chose in a plot, which shows it already. */
export function setChannel(channel) {
  route.place.channel = channel;
  history.replaceState(history.state, "", wholeHash());
}

/** `settings` are those of the list in `tab`, such as `filter`; an empty one is cleared. */
export function address({ level = route.level, module, node, tab = "graph", ...settings }) {
  const isImplied = level === (node ? levelFor(node) : overview);
  const inside = module ?? (isImplied ? "" : level.key);
  const place = hashOf({ node: node?.slice(1), in: inside, tab: tab !== "graph" && tab });
  return [place, `${new URLSearchParams(settings)}`].filter(Boolean).join("&");
}

export const nodeAddress = (id) => address({ level: levelFor(id, route.level), node: id });

/** A whole list, with this filter alone. */
export const listAddress = (tab, filter, level = overview) =>
  address({ level, tab, filter, only: level === overview ? "" : "1" });

export function nodeLink(id, ...words) {
  return html("a", { href: nodeAddress(id) }, html("span", { class: "id" }, id), " ", words);
}

export function levelLink(level, ...words) {
  return html("a", { href: address({ level }), title: level.place || undefined }, words);
}

export const moduleLink = (path) => path && html("a", { href: address({ module: path }) }, path);

/** Selects without adding to the history, so that Back leaves the level. */
export function select(node) {
  const module = route.tab === "graph" ? undefined : route.module?.path;
  read(address({ node, module, tab: route.tab }), route.settings);
  announce();
}

// The browser would ignore a link to where the reader is, though they may have panned away.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  if (!link || event.defaultPrevented || !isPlainClick(event)) return;
  event.preventDefault();
  go(link.getAttribute("href"));
});
addEventListener("hashchange", followAddress);
