"""Finds the part of a graph that the user asks about."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase

from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Graph, Op, id_order
from torchgraphviz.ir.text import near_matches

_STEPS_AROUND = 2
_MOST_CONSUMERS = 8


def select(graph: Graph, focus: str | int) -> set[str]:
    """The ids of the ops that `focus` means, with their results and their weights."""
    text = str(focus).strip()
    try:
        ops = _matching_ops(graph, text)
    except OptionError:
        # An input that nothing reads has no op around it, and is drawn alone.
        inputs = (tensor for tensor in graph.tensors if tensor.role in ("input", "state"))
        if ids := {
            tensor.id
            for tensor in inputs
            if text in (tensor.id, tensor.id[1:], tensor.name, tensor.node)
        }:
            return ids
        raise
    ids = {id for op in ops for id in (op.id, *op.results)}
    stored = (operand.tensor for op in ops for operand in op.operands)
    return ids | {id for id in stored if graph.tensor[id].is_stored}


def _matching_ops(graph: Graph, text: str) -> list[Op]:
    if span := re.fullmatch(r"%?(\d+)\s*(?:\.\.|…)\s*%?(\d+)", text):
        first, last = (id_order(graph.find_id(end))[0] for end in span.groups())
        if found := [op for op in graph.ops if first <= id_order(op.id)[0] <= last]:
            return found
    if re.fullmatch(r"%\S*|\d+", text):
        return _around(graph, graph.find_id(text))
    path = text.removesuffix(".")
    lowered = text.lower()
    words = re.findall(r"\w+", lowered)

    def in_module(matches: Callable[[str], bool]) -> list[Op]:
        return [op for op in graph.ops if any(matches(call.path) for call in op.modules)]

    def named() -> list[Op]:
        ids = [op.id for op in graph.ops if op.name == text]
        ids += [
            tensor.id
            for tensor in graph.tensors
            if text in (tensor.name, tensor.node) and not tensor.is_unused
        ]
        return [op for id in dict.fromkeys(ids) for op in _around(graph, id)]

    def of_type() -> list[Op]:
        return [op for op in graph.ops if lowered in (op.kind, op.title.lower(), op.target.lower())]

    def mentions(describe: Callable[[Op], str]) -> list[Op]:
        return [op for op in graph.ops if words and all(w in describe(op).lower() for w in words)]

    searches: list[Callable[[], list[Op]]] = [
        lambda: in_module(path.__eq__),
        lambda: [op for op in graph.ops if text in op.scope.split("/")],
        lambda: in_module(lambda module: module.endswith(f".{path}")),
        # The first `linear` is also named so, but a user who types that means them all.
        lambda: found if len(found := of_type()) > 1 else [],
        named,
        of_type,
        lambda: _around(graph, f"%{text}") if f"%{text}" in graph.tensor else [],
        lambda: in_module(
            lambda module: fnmatchcase(module, text) or fnmatchcase(module, f"*.{text}")
        ),
        lambda: [op for op in graph.ops if fnmatchcase(op.name, text)],
        lambda: mentions(lambda op: " ".join(f"{call.path} {call.type}" for call in op.modules)),
        lambda: mentions(lambda op: str(op.source or "")),
    ]
    for search in searches:
        if found := search():
            return found
    names = {
        name for op in graph.ops for name in (op.name, op.kind, *(call.path for call in op.modules))
    }
    names |= {name.rpartition(".")[2] for name in names}
    raise OptionError(
        f"Nothing matches the focus {text!r}.{near_matches(text, names)} "
        "Give a module path, a glob, a name, an id, an op type or text from the source."
    )


def _around(graph: Graph, id: str) -> list[Op]:
    """An op with its near producers and consumers; for a delegate or branch, all inside it."""
    op = graph.producer(id)
    inner = tuple(scope.name for scope in graph.scopes if scope.caller == id)
    if op and inner:
        return [
            op,
            *(op for op in graph.ops if f"{op.scope}/".startswith(tuple(f"{n}/" for n in inner))),
        ]
    found = {op.id: op} if op else {}
    while op and not op.is_shown and (references := op.references()):
        id = references[0][1]
        op = graph.producer(id)
    upstream = [id]
    downstream = list(op.results) if op else [id]
    for step in range(_STEPS_AROUND + 1):
        producers = [maker for id in upstream if (maker := graph.producer(id))]
        consumers = [
            reader for id in downstream for reader in graph.consumers(id)[:_MOST_CONSUMERS]
        ]
        consumers = consumers if step < _STEPS_AROUND else []
        found |= {op.id: op for op in (*producers, *consumers)}
        upstream = [operand.tensor for op in producers for operand in op.operands]
        downstream = [id for consumer in consumers for id in consumer.results]
    if not found:
        raise OptionError(f"{id} is a scale or is unused, so no op surrounds it. Choose an op.")
    return list(found.values())
