// Finds nodes, modules and levels by id, name, op, backend or source text.

import { byId, fill, html, muted } from "./dom.js";
import { focusView } from "./keys.js";
import { idsIn, methodOf, model, ops, tensors } from "./model.js";
import { findNodes, isUnused } from "./names.js";
import { backendOf } from "./ops.js";
import { address, nodeAddress } from "./route.js";
import { counted, wordPattern } from "./text.js";

const MOST_RESULTS = 50;
const RANKS = { named: 0, wholeName: 1, endOfName: 2, inName: 3, elsewhere: 4 };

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

function allEntries() {
  const levelEntry = (level) =>
    entry({ level, title: level.title, detail: level.place }, [level.place, level.title], []);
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
  const [patterns, whole] = [query.split(/\s+/).map(wordPattern), query.toLowerCase()];
  const rankOf = ({ id, names }) => {
    if (named.has(id)) return RANKS.named;
    if (names.includes(whole)) return RANKS.wholeName;
    if (names.some((name) => name.endsWith(`.${whole}`))) return RANKS.endOfName;
    const isInNames = patterns.every((pattern) => names.some((name) => pattern.test(name)));
    return isInNames ? RANKS.inName : RANKS.elsewhere;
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
