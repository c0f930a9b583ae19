// A list as a table that sorts. Columns have fixed widths, so that nothing moves under the pointer.

import { appendLazily, fill, html } from "./dom.js";
import { listSetting, listView, setListSetting } from "./list.js";
import { opIdOf } from "./model.js";
import { nodeLink, route, select } from "./route.js";
import { pathElement, widthOf } from "./widths.js";

const naturally = new Intl.Collator("en", { numeric: true }).compare;

/** Empty cells go last either way, and NaN counts as the largest. A range goes by its near end. */
function sortedRows(rows, column, sign) {
  const keyOf = (row) => column.values(row).at(column.isNumber && sign < 0 ? -1 : 0);
  const byNumber = (a, b) => Number.isNaN(a) - Number.isNaN(b) || a - b || 0;
  const compare = column.isNumber ? byNumber : naturally;
  const keyed = rows.map((row) => [keyOf(row), row]);
  keyed.sort(([a], [b]) => {
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
    return sign * compare(a, b);
  });
  return keyed.map(([, row]) => row);
}

function headerCell(column) {
  const { name } = column;
  const direction = new Map([
    [name, "ascending"],
    [`-${name}`, "descending"],
  ]).get(listSetting("sort"));
  const onclick = ({ target }) => {
    const scroller = target.closest(".scroller");
    setListSetting("sort", direction === "ascending" ? `-${name}` : name);
    scroller.querySelector("[aria-sort] button").focus({ preventScroll: true });
  };
  const button = html("button", { type: "button", onclick }, name);
  const cell = html("th", { class: column.isNumber && "number", "aria-sort": direction }, button);
  cell.style.width = `${column.width}px`;
  return cell;
}

function rowElement(row, columns) {
  const onclick = (event) => {
    if (!event.target.closest("a")) select(row.id);
  };
  const cells = columns.slice(1).map((column) => {
    const text = column.text(row);
    const classes =
      [column.isNumber && "number", column.tone?.(row)].filter(Boolean).join(" ") || undefined;
    const title = column.title?.(row) ?? text;
    return html(
      "td",
      { class: classes, title },
      column.isPath ? pathElement(text, column.width) : text,
    );
  });
  const attributes = { "data-id": row.id, class: isSelected(row.id) && "selected", onclick };
  return html("tr", attributes, html("td", {}, nodeLink(row.id)), cells);
}

/** An op with several results stands for all of them, and each of them for the op. */
const isSelected = (id) => route.node && (opIdOf(id) === route.node || isSelectedResult(id));
const isSelectedResult = (id) => id === route.node || id === opIdOf(route.node);

/** `above(rows)` gives what goes before the table. The rest is as for `listView`. */
export function tableView({ above, ...list }) {
  let shown;
  let listed = [];
  let revealedFor;

  function drawRows(scroller, focus) {
    const body = appendLazily(html("tbody", {}), listed, (row) => rowElement(row, shown), focus);
    const head = html("thead", {}, html("tr", {}, shown.map(headerCell)));
    const table = html("table", { class: "list" }, head, body);
    table.style.width = `${shown.reduce((sum, column) => sum + column.width, 0)}px`;
    fill(scroller, above?.(listed), table);
  }

  function prepare(scroller, allRows) {
    shown = list.columns
      .filter((column) => !column.isHidden && !column.absent)
      .map((column) => ({ ...column, width: widthOf(column, allRows) }))
      .filter((column) => column.width);
    scroller.style.setProperty("--id-width", `${shown[0].width}px`);
  }

  function draw(scroller, rows, notes) {
    const [, minus, name] = /^(-?)(.*)$/s.exec(listSetting("sort"));
    const column = list.columns.find((each) => each.name === name && !each.absent);
    if (name && !column) notes.push(`There is no column “${name}” to sort by.`);
    listed = column ? sortedRows(rows, column, minus ? -1 : 1) : rows;
    drawRows(scroller, 0);
  }

  function reveal(scroller) {
    for (const row of scroller.querySelectorAll("tbody tr")) {
      row.classList.toggle("selected", Boolean(isSelected(row.dataset.id)));
    }
    const index = listed.findIndex((row) => isSelected(row.id));
    // A new sort or filter starts from the top; a new selection or tab goes to the selected row.
    if (index >= 0 && revealedFor !== route.arrival) {
      if (!scroller.querySelector("tr.selected")) drawRows(scroller, index);
      const [box, view] = [scroller.querySelector("tr.selected"), scroller].map((element) =>
        element.getBoundingClientRect(),
      );
      const isInView = box.top >= view.top + box.height && box.bottom <= view.bottom;
      if (!isInView) scroller.scrollTop += box.top - view.top - view.height / 3;
    }
    revealedFor = route.arrival;
    return route.node && index < 0 && `The selected ${route.node} is not among them.`;
  }

  return listView({ ...list, prepare, draw, reveal });
}
