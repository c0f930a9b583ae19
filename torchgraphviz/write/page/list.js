// What the lists of tensors, ops and findings share: the filter, the count and the reader's place.

import { FilterError } from "./conditions.js";
import { byId, fill, html } from "./dom.js";
import { parseFilter } from "./filter.js";
import { overview } from "./model.js";
import { route, setSetting } from "./route.js";
import { counted } from "./text.js";

export const listSetting = (name) => route.settings[`${route.tab}.${name}`] ?? "";
export const setListSetting = (name, value) => setSetting(`${route.tab}.${name}`, value);

/** The module or level that the list is narrowed to, if it is. */
function narrowedTo() {
  const isNarrowed = !["", "0", "false"].includes(listSetting("only"));
  return isNarrowed ? (route.module ?? route.level) : undefined;
}

function filtered(list, notes) {
  const test = parseFilter(listSetting("filter"), { ...list, notes });
  const part = narrowedTo();
  const inside = part && part !== overview && new Set(list.idsIn(part));
  return list.rows.filter((row) => (!inside || inside.has(row.id)) && test(row));
}

/**
 * Gives the function that shows a list. `draw(scroller, rows, notes)` fills it, only when the rows
 * change, so that the reader comes back to the same place. `reveal` then shows the selection.
 */
export function listView({ noun, example, allRows, prepare, draw, reveal, ...list }) {
  const count = html("output", { id: `${noun}-count` });
  const [remarks, aside] = [html("span", {}), html("span", {})];
  const scroller = html("div", { class: "scroller" });
  let drawnFor;
  let scrolled = {};
  scroller.onscroll = () => {
    if (scroller.offsetParent) scrolled = { top: scroller.scrollTop, left: scroller.scrollLeft };
  };

  function redraw() {
    const notes = [];
    try {
      const rows = filtered(list, notes);
      const total = counted(list.rows.length, noun === "tensor" ? "row" : noun);
      const isAll = rows.length === list.rows.length;
      count.value = isAll ? total : `${rows.length.toLocaleString("en")} of ${total}`;
      draw(scroller, rows, notes);
      fill(remarks, [...new Set(notes)].join(" "));
    } catch (error) {
      if (!(error instanceof FilterError)) throw error;
      count.value = "Not understood.";
      draw(scroller, [], []);
      fill(remarks, error.message);
    }
    scrolled = { top: 0, left: scrolled.left };
  }

  return () => {
    if (!list.rows) {
      list.rows = allRows();
      prepare?.(scroller, list.rows);
      const status = html("p", { class: "status", role: "status" }, count, remarks, aside);
      fill(byId(route.tab), status, scroller);
    }
    if (byId("filter").value !== listSetting("filter"))
      byId("filter").value = listSetting("filter");
    byId("filter").placeholder = `Filter, such as: ${example}`;
    byId("only-inside").checked = Boolean(narrowedTo());
    const part = narrowedTo();
    const wanted = [part?.path ?? part?.key, ...["filter", "sort", "group"].map(listSetting)];
    if (drawnFor !== JSON.stringify(wanted)) redraw();
    drawnFor = JSON.stringify(wanted);
    byId("filter").setAttribute("aria-invalid", count.value === "Not understood.");
    scroller.scrollTo(scrolled);
    fill(aside, reveal?.(scroller));
  };
}

byId("filter").oninput = ({ target }) => setListSetting("filter", target.value);
byId("only-inside").onchange = ({ target }) => setListSetting("only", target.checked ? "1" : "");
