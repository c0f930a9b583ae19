// Builds elements. Strings only ever become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (value !== undefined && value !== false) element.setAttribute(name, value);
  }
  return fill(element, children);
}

/** Replaces the children, leaving out those that a condition made empty. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

export function html(tag, attributes, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export const muted = (...words) => html("span", { class: "muted" }, words);

/** A list of the pairs that have a value. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value && value.length !== 0);
  const rows = known.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]);
  return known.length > 0 && html("dl", {}, rows);
}

export function section(title, ...content) {
  const isEmpty = !content.flat(Infinity).some(Boolean);
  return !isEmpty && html("section", { "aria-label": title }, html("h3", {}, title), content);
}

/** A click that the browser would follow in this tab. */
export const isPlainClick = (event) => !(event.ctrlKey || event.metaKey || event.shiftKey);

const BATCH = 100;

/** Builds the items around `focus`, and more whenever either end is scrolled into view. */
export function appendLazily(container, items, build, focus = 0) {
  let start = Math.max(focus - BATCH / 2, 0);
  let end = start;
  const watcher = new IntersectionObserver((entries) => {
    const seen = entries.find((entry) => entry.isIntersecting)?.target;
    if (seen === container.lastElementChild) growDown();
    else if (seen) growUp(seen);
  });
  function watchEnds() {
    watcher.disconnect();
    if (start > 0) watcher.observe(container.firstElementChild);
    if (end < items.length) watcher.observe(container.lastElementChild);
  }
  function growDown() {
    container.append(...items.slice(end, end + BATCH).map(build));
    end += BATCH;
    watchEnds();
  }
  function growUp(first) {
    const [top, from] = [first.getBoundingClientRect().top, Math.max(start - BATCH, 0)];
    container.prepend(...items.slice(from, start).map(build));
    // The new items would otherwise push what the reader is looking at out of sight.
    container.closest(".scroller").scrollTop += first.getBoundingClientRect().top - top;
    start = from;
    watchEnds();
  }
  growDown();
  return container;
}
