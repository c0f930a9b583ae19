// The tables of all ops, and of those that no delegate took.

import { ID_COLUMN, METHOD_COLUMN, numberColumn, pathColumn, textColumn } from "./columns.js";
import { html, muted } from "./dom.js";
import { listSetting } from "./list.js";
import { delegates, fallbacks, idsIn, model, ops, opsIn, overview } from "./model.js";
import { address } from "./route.js";
import { tableView } from "./table.js";
import { counted, tally } from "./text.js";

const MOST_COUNTED_OPS = 24;

export const backendOf = (op) => op.backend ?? (op.is_fallback ? "fallback" : undefined);

const ifLowered = { absent: model.is_lowered ? undefined : "the program has no delegate" };
const OP_COLUMNS = {
  op: textColumn("op", { widest: 240, get: (op) => [op.title, op.target], text: (op) => op.title }),
  name: pathColumn("name", 170),
  module: pathColumn("module", 230),
  precision: textColumn("precision"),
  backend: textColumn("backend", { get: backendOf, ...ifLowered }),
  reason: textColumn("reason", { widest: 700, get: (op) => op.fallback_reason, ...ifLowered }),
  ms: numberColumn("ms", {
    digits: 3,
    units: { us: 1e-3, ms: 1, s: 1e3 },
    absent: model.timed ? undefined : "it was not profiled",
  }),
  role: textColumn("role"),
  method: METHOD_COLUMN,
  source: textColumn("source", { widest: 900 }),
};
const opColumns = (names) => [ID_COLUMN, ...names.split(" ").map((name) => OP_COLUMNS[name])];

/** How often each op is listed. A click adds it to the filter. */
function opCounts(rows) {
  const counts = tally(rows.map((op) => op.title));
  const links = counts.slice(0, MOST_COUNTED_OPS).map(([title, count]) => {
    const before = listSetting("filter").trim();
    const filter = `${/\bor\b|\|/i.test(before) ? `(${before})` : before} op=${title}`.trim();
    const href = address({ tab: "fallbacks", filter });
    return html("a", { class: "tag", href }, `${count.toLocaleString("en")} ${title}`);
  });
  const left = counts.length - links.length;
  return (
    links.length > 1 && html("p", { class: "counts" }, links, left > 0 && muted(`${left} more`))
  );
}

// The filter keeps each row's words on the row, and the two tables have their own.
const copies = (list) => list.map((op) => ({ ...op }));

/** A delegate is timed as a whole, so it has a row. Its module is the one around all its ops. */
function delegateRow(level) {
  const inside = opsIn(level);
  const paths = inside.filter((op) => op.module).map((op) => op.module.split("."));
  const [first = []] = paths;
  const end = first.findIndex((part, at) => paths.some((path) => path[at] !== part));
  const module = (end < 0 ? first : first.slice(0, end)).join(".");
  const title = `delegate of ${counted(inside.length, "op")}`;
  return { ...ops.get(level.place), title, module, backend: inside[0]?.backend };
}

function allOpRows() {
  const rows = [...copies(opsIn(overview)), ...delegates.map(delegateRow)];
  return rows.sort((a, b) => a.id.slice(1) - b.id.slice(1));
}

export const showOps = tableView({
  noun: "op",
  example: "precision=float role=compute",
  columns: opColumns("op name module precision backend ms role method reason source"),
  allRows: allOpRows,
  idsIn,
});

export const showFallbacks = tableView({
  noun: "fallback",
  example: "role=compute not embedding",
  columns: opColumns("op module ms precision reason name role method source"),
  allRows: () => copies(fallbacks).sort((a, b) => a.fallback_rank - b.fallback_rank),
  above: opCounts,
  idsIn,
});
