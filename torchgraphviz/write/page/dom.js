// Builds elements and spells numbers. Strings only ever become text nodes, never markup.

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

/** Adds items a screenful at a time, as `container` is scrolled to its end. */
export function appendLazily(container, items, build, batch = 100) {
  let shown = 0;
  const watcher = new IntersectionObserver((entries) => {
    if (entries.some((entry) => entry.isIntersecting)) more();
  });
  function more() {
    watcher.disconnect();
    container.append(...items.slice(shown, shown + batch).map(build));
    shown += batch;
    if (shown < items.length) watcher.observe(container.lastElementChild);
  }
  more();
  return container;
}

/** The fewest digits that give the same float32 back, unless `digits` asks for fewer still. */
export function numberText(value, digits = 9) {
  if (value === undefined) return "";
  const number = Number(value);
  if (Number.isNaN(number)) return "nan";
  if (!Number.isFinite(number)) return number > 0 ? "inf" : "-inf";
  if (Number.isSafeInteger(number)) return String(number);
  const single = Math.fround(number);
  const target = single !== 0 && Number.isFinite(single) ? single : number;
  let rounded = target;
  for (let count = 1; count <= digits; count++) {
    rounded = Number(target.toPrecision(count));
    if (target === single && Math.fround(rounded) === single) break;
  }
  const size = Math.abs(rounded);
  return size < 1e-4 || size >= 1e9 ? rounded.toExponential() : String(rounded);
}

export function rangeText(low, high, digits) {
  const [first, last] = [numberText(low, digits), numberText(high, digits)];
  return first === last ? first : `${first} … ${last}`;
}

export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

export const wordsOf = (text) => text.toLowerCase().split(/\s+/).filter(Boolean);
