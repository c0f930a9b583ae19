"""Cuts the part that computes some tensors out of a program, and exports it anew."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from torchgraphviz.analysis.bind import Sizes, bind_sizes
from torchgraphviz.errors import OptionError, TorchGraphvizError, first_line
from torchgraphviz.ir import Size
from torchgraphviz.run.engine.cutting import Cut
from torchgraphviz.run.engine.flattening import ID
from torchgraphviz.run.engine.isolation import frozen_copy
from torchgraphviz.run.engine.model import LiveProgram, Model
from torchgraphviz.run.engine.schedule import Memory, needed_nodes
from torchgraphviz.run.inputs.random_batches import example_inputs
from torchgraphviz.run.inputs.signature import Inputs

Key = str | int


def extract_part(
    source: LiveProgram, keys: Sequence[Key], cut_keys: Sequence[Key], sizes: Sizes | None = None
) -> ExportedProgram:
    if not keys:
        raise OptionError("Give the id of at least one tensor to extract, such as '%42'.")
    first = source.graph.find_id(keys[0])
    method = source.graph.method_of(source.graph.tensor.get(first) or source.graph.op[first])
    model = Model(source, method)
    model.signature.sizes = sizes or {}
    targets = _nodes(model, keys)
    cuts = list(dict.fromkeys(_nodes(model, cut_keys)))
    flat = model.flat
    originals = flat.graph.find_nodes(op="placeholder")
    given = example_inputs(model)
    examples = dict(zip(originals, given.values(), strict=True))
    if cuts:
        examples |= _values(model, given, cuts)
        _size_from_cuts(model, cuts)
    memory = Memory(flat.graph, cuts)
    needed = needed_nodes(flat.graph, memory, targets, cuts, flat.updates)
    if idle := [node for node in cuts if node not in needed]:
        raise OptionError(
            f"{model.tensor_text(idle[0].meta[ID])} does not lead to the tensors to extract, or "
            "only through another of the new inputs. Leave it out."
        )
    inputs = [*cuts, *(n for n in originals if n not in cuts and (n in needed or not cuts))]
    part, results = _copied(model, memory, needed, inputs, targets, is_cut=bool(cuts))
    bound = bind_sizes(model.graph, sizes)
    tensors = [bound.tensor[node.meta[ID]] for node in inputs]
    try:
        return part.export(results, tensors, [examples[n] for n in inputs], nests_inputs=not cuts)
    except Exception as error:  # tracing runs every op's own code
        cause = first_line(error)
        raise TorchGraphvizError(
            f"torch cannot export the part that computes {', '.join(map(str, keys))}: {cause}. "
            "Try other tensors, or get the values with `torchgraphviz run --node`."
        ) from error


def _nodes(model: Model, keys: Sequence[Key]) -> list[Node]:
    ids = [id for key in keys for id in model.tensor_ids(key)]
    for id in ids:
        if scopes := model.enclosing(id, ("branch", "loop")):
            scope = model.graph.scope[scopes[-1]]
            why = "a value for each turn" if scope.kind == "loop" else "a value only when that runs"
            raise OptionError(
                f"{model.tensor_text(id)} is inside the {scope.label} of {scope.caller}, so it has "
                f"{why}. Take {scope.caller} instead, or the tensors that go into it."
            )
    return [model.flat.nodes[id] for id in ids]


def _size_from_cuts(model: Model, cuts: list[Node]) -> None:
    """Reads sizes off the new inputs, so that no original input is kept for its shape alone."""
    graph, tensors = model.flat.graph, model.graph.tensor
    axes: dict[Size | None, tuple[Node, int]] = {
        size: (node, axis)
        for node in cuts
        for axis, size in enumerate(tensors[node.meta[ID]].shape or ())
    }
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
        if node not in cuts and (found := axes.get(tensors[node.meta[ID]].size)):
            node.args = found
    # As inputs they exist from the start, ahead of the sizes that are now read off them.
    for node in cuts:
        if (first := next(iter(graph.nodes))) is not node:
            first.prepend(node)


def _copied(
    model: Model,
    memory: Memory,
    needed: set[Node],
    inputs: list[Node],
    targets: list[Node],
    is_cut: bool,
) -> tuple[Cut, Node | tuple[Node, ...]]:
    """The needed nodes, and what to return. Only a part with the original inputs keeps state."""
    part = Cut(model)
    for node in inputs:
        part.add_input(node, node.name)
    changing = {owner for node in needed for owner in memory.written.get(node, ())}
    if not is_cut:
        changing.update(model.flat.updates)
    results = {}
    for node in model.flat.graph.nodes:
        if node in needed and node not in part.read_as:
            part.copy(node)
        if node in targets:
            result = part.read_as[node]
            is_tensor = model.graph.tensor[node.meta[ID]].shape is not None
            # A later write would change the value before it is returned.
            if is_tensor and memory.owner[node] in changing:
                result = part.graph.call_function(torch.ops.aten.clone.default, (result,))
            results[node] = result
    if not is_cut:
        part.update_state(part.read_as)
    returned = tuple(results[node] for node in targets)
    return part, returned[0] if len(returned) == 1 else returned


class _Complete(TorchGraphvizError):
    """Ends a run early: the op that a reproducer is for may well be one that fails."""


def _values(model: Model, examples: Inputs, nodes: list[Node]) -> dict[Node, Any]:
    found = {}
    ids = [node.meta[ID] for node in nodes]

    def keep(id: str, value: Any) -> None:
        if id in ids:
            found[id] = frozen_copy(value)
        if len(found) == len(ids):
            raise _Complete

    with contextlib.suppress(_Complete):
        model.run(examples, visit=keep)
    return {node: found[node.meta[ID]] for node in nodes}
