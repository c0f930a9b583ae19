"""Seeded inputs that a model accepts."""

import contextlib
import copy
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from msgspec import Struct, field
from torch.utils._pytree import tree_leaves

from torchgraphviz.errors import OptionError, TorchGraphvizError, UnsupportedProgramError
from torchgraphviz.ir import Graph, Op, Ref, Size, Tensor
from torchgraphviz.ir.dtypes import full_range, is_narrow
from torchgraphviz.ir.families import KEEPS_INDICES
from torchgraphviz.ir.sizes import substitute, symbols_in
from torchgraphviz.ir.text import near_matches
from torchgraphviz.quant.evidence import first_argument
from torchgraphviz.run.engine.isolation import frozen_copy
from torchgraphviz.run.engine.model import Model
from torchgraphviz.run.inputs.signature import Inputs, laid_out
from torchgraphviz.run.runtime.file_model import Runnable

Range = tuple[float, float]
_LARGEST_DRAWN = 1e15
"""An example beyond this is a mask, or memory that was never set."""
_MOST_REFUSALS = 3


class RandomBatches(Struct, frozen=True):
    """`ranges` gives the lowest and highest value of an input, both included."""

    model: Runnable
    count: int = 1
    seed: int = 0
    ranges: Mapping[str, Range] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Inputs]:
        signature = self.model.signature
        free = {n: tensor for n, tensor in signature.inputs.items() if n not in signature.fixed}
        for name in self.ranges.keys() - free.keys():
            near = near_matches(name, free)
            raise OptionError(f"No input is called {name!r}. The model takes {signature}.{near}")
        values = _symbol_values(self.model)
        limits = _index_limits(self.model.input_graph, values)
        generator = torch.Generator().manual_seed(self.seed)
        for _ in range(self.count):
            batch: Inputs = dict(signature.fixed)
            for name, tensor in free.items():
                value = _drawn(
                    tensor, values, self.ranges.get(name), limits.get(tensor.id), generator
                )
                batch[name] = laid_out(value, tensor) if tensor.size is None else value
            yield batch


def example_inputs(model: Runnable) -> Inputs:
    """The inputs that the program was exported with, or random ones if it has lost them."""
    if given := getattr(model.program, "example_inputs", None):
        named = dict(zip(model.signature.parameter_names, given[0], strict=False))
        with contextlib.suppress(OptionError):
            inputs = model.signature.checked(named | given[1])
            return {name: frozen_copy(value) for name, value in inputs.items()}
    return model.signature.checked(next(iter(RandomBatches(model))))


def like_the_examples(model: Model, examples: Inputs, are_whole: bool = False) -> Iterator[Inputs]:
    """Seeded inputs within the range of each example, which the program takes in turn after those.

    Where an example is one value throughout, it says nothing of the range. With `are_whole`, floats
    are small whole numbers, among which zeros and equal values are common.
    """
    tensors = {name: x for name, x in examples.items() if isinstance(x, torch.Tensor) and x.numel()}
    ranges: dict[str, Range] = {}
    for name, example in tensors.items():
        finite = (example.real if example.is_complex() else example).double().nan_to_num(0, 0, 0)
        if finite.min() < finite.max() and finite.abs().max() < _LARGEST_DRAWN:
            ranges[name] = float(finite.min()), float(finite.max())
    floats = [name for name, example in tensors.items() if example.is_floating_point()]
    # Most functions are defined between 0 and 1.
    careful = dict.fromkeys(floats, (0.1, 0.9)) | ranges
    if are_whole:
        ranges |= dict.fromkeys(floats, (-2, 2))
        careful |= dict.fromkeys(floats, (0.5, 2.5))
    state = model.fresh_state()
    refusals = 0
    if model.schedule.written_attributes:
        model.run(copy.deepcopy(examples), state=state)
    for seed in itertools.count():
        batch = next(iter(RandomBatches(model, 1, seed, careful if refusals else ranges)))
        for name, example in tensors.items():
            if are_whole and name in floats:
                batch[name].round_()
            elif (
                "mask" in name.lower()
                and name not in ranges
                and name not in floats
                and example.ndim
            ):
                batch[name][..., example.shape[-1] // 2 + 1 :] = 0  # This is padding.
        try:
            after = model.copy_of(state)
            outputs = tree_leaves(model.run(copy.deepcopy(batch), state=after))
            is_taken = not any(x.isnan().any() for x in outputs if isinstance(x, torch.Tensor))
        except TorchGraphvizError:
            is_taken = False
        if is_taken:
            state = after
            yield batch
        elif (refusals := refusals + 1) > _MOST_REFUSALS:
            return


def _symbol_values(model: Runnable) -> dict[str, int]:
    """What the user bound, or else the size that the model was exported with."""
    signature = model.signature
    graph = signature.bound({})
    for name, example in signature.examples.items():
        sizes = [example] if isinstance(example, torch.SymInt) else getattr(example, "shape", ())
        tensor = signature.inputs[name]
        for size, expression in zip(sizes, tensor.shape or [tensor.size or 0], strict=False):
            bound = {
                symbol.name: symbol.value for symbol in graph.symbols if symbol.value is not None
            }
            # `int(size)` would pin the symbol in the caller's program.
            hint = size.node.hint if isinstance(size, torch.SymInt) else None
            unbound = set(symbols_in(expression)) - bound.keys()
            if isinstance(hint, int) and len(unbound) == 1:
                (symbol,) = unbound
                first, second = (substitute(expression, bound | {symbol: n}) for n in (0, 1))
                value = (hint - int(first)) // max(int(second) - int(first), 1)
                graph = signature.bound(bound | {symbol: value})
    return {
        symbol.name: min(max(symbol.low or 0, 2), symbol.high or 2**62)
        if symbol.value is None
        else symbol.value
        for symbol in graph.symbols
        if not symbol.is_data_dependent
    }


def _drawn(
    tensor: Tensor,
    values: Mapping[str, int],
    extent: Range | None,
    limit: int | None,
    generator: torch.Generator,
) -> Any:
    if tensor.size is not None:
        return substitute(tensor.size, values)
    dtype = getattr(torch, tensor.dtype or "", None)
    if tensor.shape is None or dtype is None:
        raise UnsupportedProgramError(
            f"The program does not say what input {tensor.name} is. Pass the ExportedProgram "
            "from torch.export.export(model, example_inputs)."
        )
    shape = [int(substitute(size, values)) for size in tensor.shape]
    if dtype.is_floating_point or dtype.is_complex:
        if extent is None:
            return torch.randn(shape, generator=generator).to(dtype)
        return torch.empty(shape).uniform_(*extent, generator=generator).to(dtype)
    lowest, highest = full_range(tensor.dtype) or (0, 1)
    if extent:
        low, high = math.ceil(extent[0]), math.floor(extent[1])
        if not lowest <= low <= high <= min(highest, 2**63 - 2):
            raise OptionError(
                f"Input {tensor.name} is {tensor.dtype}, which cannot fill the range "
                f"{extent[0]:g}..{extent[1]:g}. Give whole numbers within {lowest}..{highest}."
            )
    elif limit is not None:
        low = 0
        high = min(max(limit - 1, 0), highest)
    elif "mask" in tensor.name.lower():  # a row with nothing to attend to would give NaN
        low, high = 1, 1
    else:
        low, high = (lowest, highest) if is_narrow(tensor.dtype) else (0, 1)
    return torch.randint(low, high + 1, shape, generator=generator).to(dtype)


def _index_limits(graph: Graph, values: Mapping[str, int]) -> dict[str, int]:
    """The number that each input must stay below, if it is used as an index."""
    origins = {tensor.id: {tensor.id: 0} for tensor in graph.tensors if tensor.role == "input"}
    limits: dict[str, int] = {}
    for op in graph.ops:
        for index, size in _indexed_sizes(op, graph):
            if isinstance(count := substitute(size, values), int):
                for id, added in origins.get(index.id, {}).items():
                    limits[id] = min(limits.get(id, count - added), count - added)
        other = op.arguments.get("other")
        shift = other if op.family == "add" and isinstance(other, int) else None
        if op.family in KEEPS_INDICES or shift is not None:
            read = [id for name, id in op.references() if name not in ("other", "size")]
            found = {
                id: n + (shift or 0) for source in read for id, n in origins.get(source, {}).items()
            }
            origins.update(dict.fromkeys(op.results, found))
    return limits


def _indexed_sizes(op: Op, graph: Graph) -> Iterator[tuple[Ref, Size]]:
    table = first_argument(op)
    indices = op.arguments.get("indices", op.arguments.get("index"))
    shape = graph.tensor[table.id].shape if isinstance(table, Ref) else None
    axis = op.arguments.get("dim", 0)
    if shape and isinstance(axis, int):
        groups = indices if isinstance(indices, tuple) else (indices,)
        for index, size in zip(groups, shape[axis:], strict=False):
            if isinstance(index, Ref) and graph.tensor[index.id].dtype != "bool":
                yield index, size
