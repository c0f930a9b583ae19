"""Copies some nodes of a model into a new graph, and exports that as a program of its own."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.dynamic_shapes import _IntWrapper
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import _PyTreeCodeGen, _PyTreeInfo
from torch.utils._pytree import tree_structure, tree_unflatten

from torchgraphviz.ir import Tensor
from torchgraphviz.run.engine.flattening import ID
from torchgraphviz.run.engine.isolation import export_quietly
from torchgraphviz.run.engine.model import Model
from torchgraphviz.run.runtime.file_model import Runnable


class Cut:
    """A new graph, into which the caller copies some nodes of the model, in their order."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.graph = Graph()
        self.read_as: dict[Node, Any] = {}
        """What a copied node reads in place of each of the model's: an input, a copy or a value."""
        self.copies: dict[Node, Node] = {}

    def add_input(self, node: Node, name: str) -> None:
        """The copied nodes read this input in place of the node, even if that is copied too."""
        self.read_as[node] = self.graph.placeholder(name)

    def copy(self, node: Node) -> Node:
        copied = self.copies[node] = self.graph.node_copy(node, self.read_as.__getitem__)
        self.read_as.setdefault(node, copied)
        return copied

    def update_state(self, values: Mapping[Node, Node]) -> None:
        """Writes each state that was copied, if `values` has the node that gives its new value."""
        for holder, update in self._model.flat.updates.items():
            if holder in self.copies and update in values:
                arguments = self.copies[holder], values[update]
                self.graph.call_function(torch.ops.aten.copy_.default, arguments)

    def export(
        self, results: Any, tensors: list[Tensor], examples: list[Any], nests_inputs: bool
    ) -> ExportedProgram:
        """`tensors` say which inputs' sizes vary. With `nests_inputs`, they nest as the model's."""
        model, graph = self._model, self.graph
        for node in graph.nodes:
            node.meta.pop(ID, None)
        tree = model.signature.tree if nests_inputs else None
        if tree is None:
            graph.output(results)
        else:
            graph.output(list(results) if isinstance(results, tuple) else [results])
            info = _PyTreeInfo(model.signature.parameter_names, tree, tree_structure(results))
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
    symbols = {
        symbol.name: symbol for symbol in model.graph.symbols if not symbol.is_data_dependent
    }
    for axis, size in enumerate(tensor.shape or ()):
        if isinstance(size, str) and (symbol := symbols.get(size)):
            bounds = {"min": symbol.low, "max": symbol.high}
            yield axis, Dim(size, **bounds) if use_names else Dim.AUTO(**bounds)
        elif isinstance(size, str):
            yield axis, Dim.AUTO
