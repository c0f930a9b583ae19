// Finds nodes, modules and levels by id, name, op, backend or source text.

import { byId, fill, html, muted } from "./dom.js";
import { focusView } from "./keys.js";
import { idsIn, levelsOfModule, methodOf, model, ops, tensors } from "./model.js";
import { findNodes, isUnused } from "./names.js";
import { backendOf } from "./ops.js";
import { address, nodeAddress } from "./route.js";
import { counted, escaped, wordPattern } from "./text.js";

const MOST_RESULTS = 50;
const RANKS = {
  named: 0,
  wholeName: 1,
  endOfName: 2,
  path: 3,
  inName: 4,
  inNames: 5,
  elsewhere: 6,
};

const searchBox = byId("search");
const resultList = byId("results");
let searchable;
let activeResult = 0;

/** `names` rank above `more`, the other text that it can be found by. */
function entry(shown, names, more) {
  const method = methodOf(shown.id ?? idsIn(shown.level)[0]);
  const text = [...names, ...more, method].join("\n");
  return { ...shown, method, names: names.map((name) => name.toLowerCase()), text };
}

function opEntry(op) {
  const { id, name, module, source, fallback_reason: reason } = op;
  const names = [name, module, op.title, ...op.results.map((each) => tensors.get(each).name)];
  const shown = { id, title: name, detail: module, isFallback: op.is_fallback, reason, source };
  return entry(shown, names, [id, op.target, source, backendOf(op), reason]);
}

function tensorEntry({ id, name, role, node, module, encodings, dtype }) {
  const detail = `${role}, ${encodings[0]?.type ?? dtype ?? "unknown type"}`;
  return entry({ id, title: name, detail }, [name, node], [id, module]);
}

function delegateAround(level) {
  return level?.kind === "delegate" ? level : level && delegateAround(model.levels[level.parent]);
}

/** A module that is called twice, or that delegates cut up, has several levels to tell apart. */
function levelEntry(level) {
  let detail = level.place;
  if (level.kind === "module" && levelsOfModule(level.place).length > 1) {
    const [ids, delegate] = [idsIn(level), delegateAround(level)];
    detail += `, ${counted(ids.length, "op")} from ${ids[0]}`;
    if (delegate) detail += ` in delegate ${delegate.place}`;
  }
  return entry({ level, title: level.title, detail }, [level.place, level.title], []);
}

/** The words in order, each number right after its word: `layer 2 mlp` fits `layers.2.mlp`. */
function pathPattern(words) {
  const partOf = (word) =>
    /^\d+$/.test(word) ? `[a-z]*[._]?(?<!\\d)${word}(?!\\d)` : `.*${escaped(word)}`;
  return new RegExp(words.map(partOf).join(""), "i");
}

function allEntries() {
  return [
    ...model.levels.filter(({ parent, kind }) => parent !== null && kind !== "run").map(levelEntry),
    ...model.ops.map(opEntry),
    ...model.tensors.filter(({ id }) => !ops.has(id)).map(tensorEntry),
  ];
}

/** The node that the query names comes first, then whole names, and unused tensors last. */
function matches(query) {
  searchable ??= allEntries();
  const named = new Set(findNodes(query).map(({ id }) => id));
  const words = query.split(/\s+/);
  const [patterns, asPath, whole] = [
    words.map(wordPattern),
    pathPattern(words),
    query.toLowerCase(),
  ];
  const rankOf = ({ id, names }) => {
    if (named.has(id)) return RANKS.named;
    if (names.includes(whole)) return RANKS.wholeName;
    if (names.some((name) => name.endsWith(`.${whole}`))) return RANKS.endOfName;
    const holding = names.filter((name) => patterns.every((pattern) => pattern.test(name)));
    if (holding.length)
      return holding.some((name) => asPath.test(name)) ? RANKS.path : RANKS.inName;
    const isInNames = patterns.every((pattern) => names.some((name) => pattern.test(name)));
    return isInNames ? RANKS.inNames : RANKS.elsewhere;
  };
  const isById = /^%?[\d.]+$/.test(query);
  const isLast = ({ id }) => isUnused(id) && !(isById && named.has(id));
  return searchable
    .filter(({ id, text }) => named.has(id) || patterns.every((pattern) => pattern.test(text)))
    .map((each) => ({ ...each, rank: rankOf(each) }))
    .sort((a, b) => isLast(a) - isLast(b) || a.rank - b.rank);
}

function resultElement({ id, level, title, detail, method, isFallback, ...more }, index) {
  const why = more.rank === RANKS.elsewhere && (more.reason ?? more.source);
  return html(
    "a",
    {
      id: `result-${index}`,
      role: "option",
      tabindex: -1,
      href: id ? nodeAddress(id) : address({ level }),
    },
    html("span", { class: "id" }, id ?? level.kind),
    html("b", {}, title),
    muted(detail),
    method && html("span", { class: "tag" }, method),
    isFallback && html("span", { class: "tag fallback" }, "fallback"),
    why && html("code", {}, why),
  );
}

function activate(index) {
  const options = resultList.querySelectorAll("a");
  activeResult = (index + options.length) % options.length;
  options.forEach((option, at) => {
    option.setAttribute("aria-selected", at === activeResult);
  });
  options[activeResult]?.scrollIntoView({ block: "nearest" });
  searchBox.setAttribute("aria-activedescendant", options[activeResult]?.id ?? "");
}

function setOpen(isOpen) {
  resultList.hidden = !isOpen;
  searchBox.setAttribute("aria-expanded", isOpen);
}

function search() {
  const query = searchBox.value.trim();
  setOpen(query !== "");
  const found = query ? matches(query) : [];
  const cut =
    found.length > MOST_RESULTS ? `; add a word to see past the first ${MOST_RESULTS}` : "";
  const count = html("p", { class: "muted" }, counted(found.length, "result"), cut);
  fill(resultList, count, found.slice(0, MOST_RESULTS).map(resultElement));
  activate(0);
}

const SEARCH_KEYS = {
  ArrowDown: () => activate(activeResult + 1),
  ArrowUp: () => activate(activeResult - 1),
  Enter: () => resultList.querySelectorAll("a")[activeResult]?.click(),
  Escape: focusView,
};

searchBox.oninput = search;
searchBox.onfocus = search;
searchBox.onblur = () => setOpen(false);
searchBox.onkeydown = (event) => {
  if (!SEARCH_KEYS[event.key] || event.isComposing) return;
  event.preventDefault();
  SEARCH_KEYS[event.key]();
};
// Losing the focus would close the list before a click on it lands.
resultList.onmousedown = (event) => event.preventDefault();
// What was found is in the panel, so that is where the keyboard goes on from.
resultList.onclick = ({ target }) => target.closest("a") && byId("panel").focus();
