"""The batches that plans are tried on, with what the float model makes of them."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils._pytree import tree_leaves, tree_map

from torchgraphviz.errors import OptionError
from torchgraphviz.ir.measurement import Metric, OutputMetric
from torchgraphviz.run.isolation import first_line, quietly_exported, snapshot
from torchgraphviz.run.metrics import OutputComparison
from torchgraphviz.run.model import Model, opened_model
from torchgraphviz.run.signature import Inputs, is_one_batch

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Examples:
    """They are kept, so that an iterator or a shuffling loader gives each plan the same."""

    def __init__(self, model: Model, inputs: Sequence[Inputs]) -> None:
        self._model, self.inputs, state = model, inputs, model.fresh_state()
        self._expected = [list(map(snapshot, model.run(each, state=state))) for each in inputs]

    def arguments(self) -> list[Arguments]:
        """Copies, since a model may write to its input."""
        nested = self._model.signature.as_arguments
        return [nested(map(snapshot, each.values())) for each in self.inputs]

    def metrics(self, outputs: Iterable[list[Any]], metric: Metric) -> tuple[OutputMetric, ...]:
        comparison = OutputComparison(self._model, metric, is_brief=True)
        for found, expected in zip(outputs, self._expected, strict=True):
            comparison.add(found, expected)
        if not any(each.name in ("sqnr", "kl") for each in comparison.metrics()):
            raise OptionError("The model returns no float tensor to judge it by. Return one.")
        return comparison.metrics()


def opened_with_examples(model: object, batches: object) -> tuple[Model, Examples, Examples | None]:
    """The float model, the batches to search with, and every third batch if there are three."""
    if is_one_batch(batches):
        batches = [batches]
    if isinstance(model, nn.Module) and not isinstance(model, torch.fx.GraphModule):
        if not isinstance(batches, Iterable) or not (batches := list(batches)):
            raise OptionError("There are no batches to run. Give a list of argument tuples.")
        model = exported(sharing_copy(model), list(map(_as_arguments, batches)))
    opened = opened_model(model)
    if any(tensor.encodings and not tensor.is_weight for tensor in opened.graph.tensors):
        raise OptionError("The model is quantized already. Pass the float model.")
    inputs = [tree_map(snapshot, each) for each in opened.signature.batches(batches)]
    seen, unseen = [each for i, each in enumerate(inputs) if i % 3 != 2], inputs[2::3]
    return opened, Examples(opened, seen), Examples(opened, unseen) if unseen else None


def sharing_copy(module: nn.Module) -> nn.Module:
    """A copy in eval mode with the same parameters, which quantizing replaces but never writes."""
    return copy.deepcopy(module, {id(each): each for each in module.parameters()}).eval()


def exported(module: nn.Module, batches: Sequence[Arguments]) -> ExportedProgram:
    """Each size in which the batches differ can vary, up to the largest."""
    tensors = [[leaf for leaf in tree_leaves(each) if isinstance(leaf, Tensor)] for each in batches]
    largest = max(range(len(batches)), key=lambda i: sum(t.numel() for t in tensors[i]))
    shapes = ShapesCollection()
    for alike in zip(*tensors, strict=False):
        sizes = enumerate(zip(*(each.shape for each in alike), strict=False))
        if axes := {axis: Dim.AUTO(max=max(seen)) for axis, seen in sizes if len(set(seen)) > 1}:
            shapes[alike[largest]] = axes
    try:
        return quietly_exported(module, *batches[largest], shapes if len(shapes) else None)
    except Exception as error:  # tracing runs the module's own code
        raise OptionError(
            f"The model cannot be exported with these batches: {first_line(error)}. Check that "
            "torch.export.export takes it. A language model needs use_cache=False."
        ) from error


def _as_arguments(batch: object) -> Arguments:
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return tuple(batch) if isinstance(batch, tuple | list) else (batch,), {}
