// Spells numbers, and finds words in text.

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

export function decibelText(value, digits = 4) {
  return Number(value) === Infinity ? "exact" : `${numberText(value, digits)} dB`;
}

export function bytesText(count) {
  const [size, unit] = [
    [1e9, "GB"],
    [1e6, "MB"],
    [1e3, "kB"],
  ].find(([least]) => count >= least) ?? [1, "B"];
  return `${Number((count / size).toPrecision(3))} ${unit}`;
}

/** Pairs of a value and how often it occurs, commonest first. */
export function tally(values) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  return [...counts].sort((a, b) => b[1] - a[1]);
}

export const escaped = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

/** Finds a word anywhere, in any case. But `layers.1` is not in `layers.12`, nor int8 in uint8. */
export function wordPattern(word) {
  if (/^\d+$/.test(word)) return new RegExp(`(?<!\\d)${word}(?!\\d)`);
  const before = /^int\d/i.test(word) ? "(?<!u)" : "";
  const after = /[._%]\d+$/.test(word) ? "(?!\\d)" : "";
  return new RegExp(before + escaped(word) + after, "i");
}
