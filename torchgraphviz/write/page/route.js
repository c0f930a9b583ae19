// All that the reader has chosen lives in the address, so that links, reload and Back work.
//
// An address has a place (`node`, `in`, `readers`, `tab`, `channel`) and settings. A link inside
// the page names only a place, and the settings in force are carried over to it.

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

const PLACE_KEYS = ["node", "in", "readers", "tab", "channel"];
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
  /** The id of a tensor whose readers beyond this level are shown. */
  readersOf: undefined,
};

/** By a tensor's id, the channel that the reader chose in its plot. */
export const chosenChannels = new Map();

/** "%42" is an id, though it looks like an escaped "B". It is neither escaped nor unescaped. */
const isIds = (key, text) => ["node", "in"].includes(key) && /^%[\d.%~]+$/.test(text);

function decoded(key, text) {
  if (isIds(key, text)) return text;
  // A "+" stands for a space, except in a number such as 1e+3. The "3E" of "%3E" is none.
  const escapes = text.replace(/(?<!%)(\de)\+(?=\d)/gi, "$1%2B");
  return new URLSearchParams(`text=${escapes}`).get("text");
}

/** A space is never written as "+", which could be read back as the sign of an exponent. */
const encoded = (parameters) => `${new URLSearchParams(parameters)}`.replaceAll("+", "%20");

function pairsOf(hash) {
  const pairOf = (part) => {
    const [, key = "node", text] = /^(?:([^=]*)=)?(.*)$/s.exec(part);
    return [key, decoded(key, text)];
  };
  return hash.slice(1).split("&").filter(Boolean).map(pairOf);
}

/** Takes a list such as `217-5,218-40`, and gives the id of the first tensor that has a plot. */
function readChannels(list, notices) {
  let first;
  for (const choice of list.split(",")) {
    const [, number, index] = /^(.*)-(\d+)$/.exec(choice) ?? [];
    const id = `%${number}`;
    if (tensors.get(id)?.encodings.some(({ count, scales }) => count > 1 && scales)) {
      chosenChannels.set(id, Number(index));
      first ??= number;
    } else notices.push({ text: `No plot has the channel “${choice}”.` });
  }
  return first;
}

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
  // An address that names only a channel leads to its plot.
  const plotted = place.channel && readChannels(place.channel, notices);
  if (plotted && !isLink) place.node ??= plotted;
  const readersOf = tensors.has(`%${place.readers}`) ? `%${place.readers}` : undefined;
  if (place.readers && !readersOf) notices.push({ text: `There is no tensor %${place.readers}.` });
  const { level, node, module } = placeCalled(place.node, place.in, notices);
  Object.assign(route, { place, settings, notices, tab, level, node, module, readersOf });
}

function hashOf(parameters) {
  const partOf = ([key, text]) => (isIds(key, text) ? `${key}=${text}` : encoded({ [key]: text }));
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

/** The address has the channels of the plots on screen, so that it opens on what the reader saw. */
export function noteChannelsOf(plottedIds) {
  const chosen = [...new Set(plottedIds)].filter((id) => chosenChannels.has(id));
  route.place.channel = chosen.map((id) => `${id.slice(1)}-${chosenChannels.get(id)}`).join(",");
  history.replaceState(history.state, "", wholeHash());
}

/** `settings` are those of the list in `tab`, such as `filter`; an empty one is cleared. */
export function address({ level = route.level, tab = "graph", ...rest }) {
  const { module, node, readersOf, ...settings } = rest;
  const isImplied = level === (node ? levelFor(node) : overview);
  const inside = module ?? (isImplied ? "" : level.key);
  const place = hashOf({
    node: node?.slice(1),
    in: inside,
    readers: readersOf?.slice(1),
    tab: tab !== "graph" && tab,
  });
  return [place, encoded(settings)].filter(Boolean).join("&");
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
