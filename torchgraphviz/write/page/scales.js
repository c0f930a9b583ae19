// An encoding's scales: the ones that the page keeps, and their range in words.

import { bytesOf } from "./model.js";
import { numberText, rangeText } from "./text.js";

const ARRAYS = { f4: Float32Array, f8: Float64Array, u1: Uint8Array, u4: Uint32Array };
const unpacked = (array) => array && new ARRAYS[array.dtype](bytesOf(array.bytes).buffer);

/** `indices` says which channels these are, unless they are all of them. */
export function keptScales(encoding) {
  encoding.kept ??= encoding.scales && {
    scales: unpacked(encoding.scales),
    indices: unpacked(encoding.indices),
    zeroPoints: unpacked(encoding.zero_points),
    marks: unpacked(encoding.marks),
  };
  return encoding.kept;
}

/** The names of what is wrong with some of its scales, worst first. */
export const faultsOf = (encoding) => encoding.faults?.map(([name]) => name) ?? [];

/** These two still give values back: some formats mean the one, and kernels widen the other. */
export const isFatal = (fault) => !["negative", "subnormal in float16"].includes(fault);

/** The lowest and highest of its other scales, and then NaN if it has one. */
export function scaleEnds(encoding) {
  if (encoding.scale_min === undefined) return [];
  const ends = [encoding.scale_min, encoding.scale_max].map(Number);
  return faultsOf(encoding).includes("nan") ? [...ends, NaN] : ends;
}

export function scaleText(encoding, digits) {
  const [low, high, nan] = scaleEnds(encoding);
  const range = rangeText(low, high, digits);
  return nan === undefined || Number.isNaN(low) ? range : `${range} and nan`;
}

/** Such as `2 nan, 1 zero`. A snapshot that kept only the range cannot count them. */
export function faultsText(encoding) {
  const textOf = ([name, count]) =>
    (count && encoding.count > 1 ? `${numberText(count)} ` : "") + name;
  return encoding.faults?.map(textOf).join(", ");
}
