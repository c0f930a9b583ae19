"""Copies some nodes of a model into a new graph, and exports that as a program of its own."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.dynamic_shapes import _IntWrapper
from torch.fx import Graph, GraphModule
from torch.fx.graph import _PyTreeCodeGen, _PyTreeInfo
from torch.utils._pytree import tree_structure, tree_unflatten

from torchgraphviz.ir import Tensor
from torchgraphviz.run.engine.isolation import export_quietly
from torchgraphviz.run.engine.model import Model
from torchgraphviz.run.runtime.file_model import Runnable


def export_graph(
    model: Model, graph: Graph, tensors: list[Tensor], examples: list[Any], is_cut: bool
) -> ExportedProgram:
    """`tensors` say which sizes of its inputs vary. Unless it is cut, they are nested as before."""
    tree = None if is_cut else model.signature.tree
    if tree is not None:
        results = graph.output_node().args[0]
        info = _PyTreeInfo(model.signature.parameter_names, tree, tree_structure(results))
        graph.output_node().args = (list(results) if isinstance(results, tuple) else [results],)
        graph.set_codegen(_PyTreeCodeGen(info))
    state = model.fresh_state()
    module = GraphModule({name: state[name] for name in model.flat.used_by(graph)}, graph)

    def export(use_names: bool) -> ExportedProgram:
        varying: list[tuple[Any, Any]] = []
        for tensor, example in zip(tensors, examples, strict=True):
            if isinstance(tensor.size, str) and type(example) is int:
                varying.append((_IntWrapper(example), Dim.AUTO))
            else:
                varying.append((example, dict(dynamic_axes(model, tensor, use_names))))
        leaves = [value for value, _ in varying]
        args, kwargs = (tuple(leaves), {}) if tree is None else tree_unflatten(leaves, tree)
        return export_quietly(module, args, kwargs, varying)

    if model.graph.symbols:
        # Named sizes admit no further conditions, which the ops may impose.
        with contextlib.suppress(torch._dynamo.exc.UserError):
            return export(use_names=True)
    return export(use_names=False)


def dynamic_axes(model: Runnable, tensor: Tensor, use_names: bool) -> Iterator[tuple[int, Any]]:
    symbols = {s.name: s for s in model.graph.symbols if not s.is_data_dependent}
    for axis, size in enumerate(tensor.shape or ()):
        if isinstance(size, str) and (symbol := symbols.get(size)):
            bounds = {"min": symbol.low, "max": symbol.high}
            yield axis, Dim(size, **bounds) if use_names else Dim.AUTO(**bounds)
        elif isinstance(size, str):
            yield axis, Dim.AUTO
