// The data that Python wrote into the page, and ways to look things up in it.

import { byId } from "./dom.js";

export function bytesOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return bytes;
}

const packed = new Response(bytesOf(byId("data").textContent)).body;
export const model = await new Response(
  packed.pipeThrough(new DecompressionStream("deflate")),
).json();

export const ops = new Map(model.ops.map((op) => [op.id, op]));
export const tensors = new Map(model.tensors.map((tensor) => [tensor.id, tensor]));
export const overview = model.levels[0];
export const opIdOf = (id) => id.split(".")[0];

/** Empty unless the program has several methods. */
export const methodOf = (id) => (tensors.get(id) ?? ops.get(id))?.method ?? "";

function indexed(items, keysOf) {
  const index = new Map();
  for (const item of items) {
    for (const key of new Set(keysOf(item))) {
      if (!index.has(key)) index.set(key, []);
      index.get(key).push(item);
    }
  }
  return (key) => index.get(key) ?? [];
}

export const consumersOf = indexed(model.ops, (op) => op.inputs.map((input) => input.id));
export const findingsOf = indexed(model.findings, (finding) => [finding.id]);
export const blameOf = indexed(model.blame?.entries ?? [], (entry) => entry.ids);
const levelsShowing = indexed(model.levels, (level) => level.cards.flatMap((c) => c.ids ?? []));

export const levelsInside = indexed(model.levels, (level) => [model.levels[level.parent]]);

/** A module has several levels if it is called several times, or if delegates cut it up. */
export const levelsOfModule = indexed(model.levels, (level) =>
  level.kind === "module" ? [level.place] : [],
);

/** The insides of a delegate, branch or loop, by the id of the op that runs it. */
export const levelsRunBy = indexed(model.levels, (level) =>
  ["delegate", "subgraph"].includes(level.kind) ? [level.place] : [],
);

/** The ids on the cards that show a node. A weight is shown by the ops that read it. */
export function cardIdsOf(id) {
  if (levelsShowing(opIdOf(id)).length) return [opIdOf(id)];
  return consumersOf(id).map((op) => op.id);
}

/** The level to see a node in: `current` if it will do, and otherwise the outermost. */
export function levelFor(id, current) {
  const showing = cardIdsOf(id).flatMap(levelsShowing);
  if (showing.includes(current)) return current;
  return showing[0] ?? levelsRunBy(id)[0] ?? current ?? overview;
}

/** Of all the ops and inputs that a card or level stands for, however deep. */
export function idsIn(part) {
  if (part.opens !== undefined) return idsIn(model.levels[part.opens]);
  part.ids ??= part.cards?.flatMap(idsIn) ?? [];
  return part.ids;
}

/** What a card or level makes, and the weights that it reads. */
export function tensorsIn(part) {
  if (!part.tensors) {
    const ids = idsIn(part).flatMap((id) => {
      const op = ops.get(id);
      if (!op) return id;
      const read = op.inputs.map((input) => input.id);
      return [...read.filter((each) => tensors.get(each).is_weight), ...op.results];
    });
    part.tensors = [...new Set(ids)].map((id) => tensors.get(id)).filter(Boolean);
  }
  return part.tensors;
}

export const opsIn = (part) => idsIn(part).flatMap((id) => ops.get(id) ?? []);

export function findingsIn(part) {
  const ids = new Set([...idsIn(part), ...tensorsIn(part).map((tensor) => tensor.id)]);
  return model.findings.filter((finding) => ids.has(finding.id));
}

export function errorOf(tensor, encodingIndex) {
  return tensor.errors?.find((error) => error.encoding_index === encodingIndex);
}

export function readersBeyond(id, level) {
  return consumersOf(id).filter((op) => !idsIn(level).includes(op.id));
}

/** The levels that show the inside of a delegate. Each one's `place` is the id of its call. */
export const delegates = model.levels.filter(
  (level) => level.kind === "delegate" && ops.has(level.place),
);

export const fallbacks = model.ops.filter((op) => op.is_fallback);

export function isMeasured(name) {
  return model.tensors.some((tensor) => tensor.errors?.some((error) => name in error));
}
