// Works out which node, module or level a name means, and says so where there is any doubt.

import {
  idsIn,
  levelFor,
  levelsInside,
  levelsOfModule,
  model,
  ops,
  overview,
  tensors,
} from "./model.js";

const isWithin = (module, path) => module === path || module.startsWith(`${path}.`);

/** A float original keeps its name in the program, but the quantized weight is what is meant. */
export const isUnused = (id) => tensors.get(id)?.role === "unused";

/** Takes `42`, `%42`, a name or its end. A folded node, such as a Q or DQ, leads to its stand-in. */
export function findNodes(key) {
  const id = key.startsWith("%") ? key : `%${key}`;
  if (ops.has(id) || tensors.has(id)) return [{ id }];
  const viaFolded = ([own, name, standIn]) => ({ id: standIn, via: `${own} ${name}` });
  const folded = model.folded.find(([own]) => own === id);
  if (folded) return [viaFolded(folded)];
  const named = [
    ...model.ops.filter((op) => op.name === key),
    ...model.tensors.filter((tensor) => tensor.name === key || tensor.node === key),
  ];
  const ids = [...new Set(named.map((each) => each.id))].sort((a, b) => isUnused(a) - isUnused(b));
  if (ids.length) return ids.map((each) => ({ id: each }));
  const hidden = model.folded.filter(([, name]) => name === key).map(viaFolded);
  if (hidden.length || /^[\d.]+$/.test(key)) return hidden;
  const ending = model.tensors.filter((tensor) => tensor.name.endsWith(`.${key}`));
  return ending.map((each) => ({ id: each.id })).sort((a, b) => isUnused(a.id) - isUnused(b.id));
}

let knownPaths;

/** Of every module that holds an op or a weight, in the order of the graph. */
export function modulePaths() {
  const enclosing = (path) => path.split(".").map((_, at, all) => all.slice(0, at + 1).join("."));
  const innermost = () => new Set([...model.ops, ...model.tensors].map((each) => each.module));
  knownPaths ??= [...new Set([...innermost()].filter(Boolean).flatMap(enclosing))];
  return knownPaths;
}

/** A path may leave out its first parts: `layers.3.mlp` finds `model.layers.3.mlp`. */
function findModules(name) {
  if (modulePaths().includes(name)) return [name];
  return modulePaths().filter((path) => path.endsWith(`.${name}`));
}

export function moduleAt(path) {
  const shown = new Set(idsIn(overview));
  const inside = model.ops.filter((op) => shown.has(op.id) && isWithin(op.module, path));
  return { path, ids: inside.map((op) => op.id) };
}

function innermostHolding(ids, level = overview) {
  const inner = levelsInside(level).find((each) => {
    const held = new Set(idsIn(each));
    return ids.every((id) => held.has(id));
  });
  return inner ? innermostHolding(ids, inner) : level;
}

/** A module with no level of its own is shown by its one op, or among the cards around it. */
function placeOfModule(path) {
  if (levelsOfModule(path).length) return { level: levelsOfModule(path)[0] };
  const module = moduleAt(path);
  if (module.ids.length > 1) return { level: innermostHolding(module.ids), module };
  const node = module.ids[0] ?? [...model.ops, ...model.tensors].find(isIn(path)).id;
  return { level: levelFor(node), node, module };
}

const isIn = (path) => (each) => isWithin(each.module, path);

const unknown = (name) => ({ text: `Nothing in this model is called “${name}”.` });

function inside(name, notices) {
  const level = model.levels.find((each) => each.key === name);
  if (level) return { level };
  const [path, ...paths] = findModules(name);
  if (paths.length) notices.push({ text: `This is ${path}. “${name}” also fits:`, paths });
  if (path) return placeOfModule(path);
  // The ids that name a delegate or a run of ops may be written without their "%".
  const byIds = model.levels.find((each) => each.key.replaceAll("%", "") === name);
  return byIds && { level: byIds };
}

function nodeCalled(key, notices) {
  const [first, ...others] = findNodes(key);
  // A mail or chat program may have escaped the "%" of an id, so that %42 became %2542.
  const unescaped = /^%25\d/.test(key) ? findNodes(key.slice(3))[0] : undefined;
  const found = first ?? unescaped;
  if (first && unescaped) {
    const text = `This is ${key}. If “%25” was an escaped “%”, the link meant:`;
    notices.push({ text, ids: [unescaped.id] });
  } else if (unescaped) {
    notices.push({ text: `There is no ${key}, so “%25” was read as an escaped “%”.` });
  }
  const ids = others.map(({ id }) => id).filter((id) => !isUnused(id));
  if (ids.length) notices.push({ text: `This is ${first.id}. “${key}” also names:`, ids });
  if (found?.via)
    notices.push({ text: `${found.via} has no card. It is folded into ${found.id}.` });
  return found?.id;
}

/** The level, node and module that an address names. Doubts are added to `notices`. */
export function placeCalled(nodeKey, insideKey, notices) {
  const node = nodeKey ? nodeCalled(nodeKey, notices) : undefined;
  let place = insideKey ? inside(insideKey, notices) : undefined;
  if (insideKey && !place) notices.push(unknown(insideKey));
  if (node) {
    const isNamesake = modulePaths().includes(nodeKey) && !isIn(nodeKey)(nodeAt(node));
    if (isNamesake && !/^\d+$/.test(nodeKey)) {
      notices.push({ text: `This is ${node}. “${nodeKey}” is also a module:`, paths: [nodeKey] });
    }
    return { level: place?.level ?? levelFor(node), module: place?.module, node };
  }
  if (nodeKey) {
    // A bare name may be a module's. A bare number is an id, though modules are numbered too.
    const module = !place && !/^%?[\d.]+$/.test(nodeKey) && inside(nodeKey, notices);
    if (module) place = module;
    else notices.push(unknown(nodeKey));
  }
  return place || { level: overview };
}

const nodeAt = (id) => ops.get(id) ?? tensors.get(id);
