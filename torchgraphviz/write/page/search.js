// Finds nodes and levels by id, name, module, op or source text.

import { byId, counted, fill, html, wordsOf } from "./dom.js";
import { findNode, model, ops, tensors } from "./model.js";
import { address, nodeAddress } from "./route.js";

const MOST_RESULTS = 50;

const searchBox = byId("search");
const resultList = byId("results");
let searchable;
let activeResult = 0;

function entry(target, title, detail, names, more) {
  const own = names.map((name) => name.toLowerCase());
  return { ...target, title, detail, own, text: [...own, ...more].join("\n").toLowerCase() };
}

function allEntries() {
  return [
    ...model.levels
      .filter((level) => level.parent !== null && level.kind !== "run")
      .map((level) => entry({ level }, level.title, level.place, [level.place, level.title], [])),
    ...model.ops.map((op) => {
      const names = [op.name, op.module, op.title, ...op.results.map((id) => tensors.get(id).name)];
      const target = { id: op.id, source: op.source };
      return entry(target, op.name, op.module, names, [op.id, op.target, op.source]);
    }),
    ...model.tensors
      .filter(({ id }) => !ops.has(id))
      .map(({ id, name, role, node, module }) =>
        entry({ id }, name, role, [name, node], [id, module]),
      ),
  ];
}

/** The node that the query names comes first, then whole names, then parts of names. */
function matches(query) {
  searchable ??= allEntries();
  const [words, named] = [wordsOf(query), findNode(query)?.id];
  const whole = query.toLowerCase();
  const rank = ({ id, own }) => {
    if (named && id === named) return 0;
    if (own.includes(whole)) return 1;
    return words.every((word) => own.some((name) => name.includes(word))) ? 2 : 3;
  };
  return searchable
    .filter(({ id, text }) => (named && id === named) || words.every((word) => text.includes(word)))
    .map((each) => ({ ...each, rank: rank(each) }))
    .sort((a, b) => a.rank - b.rank);
}

function resultElement({ id, level, title, detail, source, rank }, index) {
  return html(
    "a",
    { id: `result-${index}`, role: "option", href: id ? nodeAddress(id) : address({ level }) },
    html("span", { class: "id" }, id ?? level.kind),
    html("b", {}, title),
    html("span", { class: "muted" }, detail),
    rank === 3 && source && html("code", {}, source),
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
  Escape: () => searchBox.blur(),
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
resultList.onclick = () => searchBox.blur();
