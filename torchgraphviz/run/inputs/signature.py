"""What a method takes, and whether a batch fits."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch.utils._pytree import TreeSpec, tree_leaves

from torchgraphviz.analysis.bind import Sizes, bind_sizes
from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Graph, Tensor, is_float, is_real, widened
from torchgraphviz.ir.measured import LABELS
from torchgraphviz.ir.text import counted, near_matches, type_text
from torchgraphviz.readers.fx import children_of
from torchgraphviz.readers.fx_types import torch_name
from torchgraphviz.run.engine.grids import grid_of

Inputs = dict[str, Any]
"""A value for each input of the graph, by name and in order."""


class Signature:
    def __init__(self, program: Any, graph: Graph, method: str, examples: Inputs) -> None:
        named = {
            tensor.name: tensor
            for tensor in graph.tensors
            if tensor.role == "input" and tensor.scope == method
        }
        self.inputs = {name: named[name] for name in examples}
        self.examples = examples
        self.is_of_a_file = program is None
        self.fixed = {
            name: value
            for name, value in examples.items()
            if isinstance(value, bool | int | float | str)
            or (value is None and _records_values(examples))
        }
        """Arguments that export turned into constants."""
        self.tree, self.parameter_names = _calling_convention(program)
        self.sizes: Sizes = {}
        """What the user has bound, which every batch must agree with."""
        self._graph = Graph(graph.name, (), tuple(self.inputs.values()), (), (), graph.symbols)
        self._parameters: dict[str, tuple[TreeSpec | None, list[str]]] = {
            name: (None, [name]) for name in examples
        }
        if self.tree is not None:
            positional, keywords = children_of(self.tree)
            leaves = iter(examples)
            trees = [*children_of(positional), *children_of(keywords)]
            self._parameters = {
                name: (tree, [next(leaves) for _ in range(tree.num_leaves)])
                for name, tree in zip(self.parameter_names, trees, strict=True)
            }

    def batches(self, given: object) -> Iterator[Inputs]:
        """Checked inputs, one batch at a time."""
        return (inputs for inputs, _ in self.labelled_batches(given))

    def labelled_batches(self, given: object) -> Iterator[tuple[Inputs, object]]:
        """Each with its labels, or with None."""
        if is_one_batch(given):
            given = [given]
        if not isinstance(given, Iterable) or isinstance(given, str | bytes):
            raise OptionError(
                "The inputs must be a tuple of arguments, a dict of them, or an iterable of "
                f"either, not {type(given).__name__}."
            )
        index = -1
        for index, batch in enumerate(given):
            try:
                inputs = self.checked(batch)
            except OptionError as error:
                raise OptionError(f"Batch {index}: {error}" if index else str(error)) from None
            yield inputs, batch.get(LABELS) if isinstance(batch, Mapping) else None
        if index < 0:
            raise OptionError("There are no batches to run. An iterator can be used only once.")

    def checked(self, batch: object) -> Inputs:
        found = self.fixed | self._by_name(batch)
        if missing := [name for name in self.inputs if name not in found]:
            raise OptionError(f"Input {missing[0]} is missing. The model takes {self}.")
        inputs = {
            name: self._converted(tensor, found[name]) for name, tensor in self.inputs.items()
        }
        self.bound(self._sizes_of(inputs))
        return inputs

    def with_lost_name(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """A file's only input has lost its name, so it takes the only array, whatever its name."""
        others = [name for name in batch if name != LABELS]
        free = [name for name in self.inputs if name not in self.fixed]
        if not (self.is_of_a_file and len(others) == len(free) == 1):
            return dict(batch)
        return {name if name == LABELS else free[0]: value for name, value in batch.items()}

    def as_arguments(self, values: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """One value for each input, nested as the args and kwargs that the program takes."""
        return (tuple(values), {}) if self.tree is None else self.tree.unflatten(list(values))

    def bound(self, sizes: Sizes) -> Graph:
        """The inputs alone, under these sizes and the user's."""
        # Export reports a lowest size of 2 where it only means "not specialised to 0 or 1".
        is_small = 1 in tree_leaves([*sizes.values(), *self.sizes.values()])
        symbols = (
            replace(symbol, low=1) if is_small and symbol.low == 2 else symbol
            for symbol in self._graph.symbols
        )
        graph = replace(self._graph, symbols=tuple(symbols))
        for name in self.sizes.keys() & sizes.keys():
            if tree_leaves(self.sizes[name]) != tree_leaves(sizes[name]):
                raise OptionError(
                    f"Input {name} is {sizes[name]}, but was set to {self.sizes[name]}."
                )
        return bind_sizes(graph, {**self.sizes, **sizes})

    def __str__(self) -> str:
        texts = (
            f"{name}={self.fixed[name]!r}" if name in self.fixed else f"{name}: {type_text(tensor)}"
            for name, tensor in self.inputs.items()
        )
        return "; ".join(texts) or "no inputs"

    def _sizes_of(self, inputs: Inputs) -> Sizes:
        sizes: dict[str, Any] = {}
        for name, value in inputs.items():
            if isinstance(value, torch.Tensor) and self.inputs[name].shape is not None:
                sizes[name] = list(value.shape)
            elif isinstance(self.examples[name], torch.SymInt):
                sizes[name] = value
        return sizes

    def _by_name(self, batch: object) -> Inputs:
        if not isinstance(batch, Mapping):
            arguments = batch if isinstance(batch, tuple | list) else (batch,)
            if len(arguments) > len(self._parameters):
                raise OptionError(
                    f"Got {counted(len(arguments), 'argument')}, but the model takes {self}. Give "
                    "several batches as a list, and labels only in a dict of the inputs."
                )
            batch = dict(zip(self._parameters, arguments, strict=False))
        else:
            batch = self.with_lost_name(batch)
        found: Inputs = {}
        # A data set or a tokenizer gives more than the model takes, such as labels.
        needed = self._parameters.keys() - self.fixed.keys()
        is_whole = needed <= batch.keys() or self.inputs.keys() - self.fixed.keys() <= batch.keys()
        for name, value in batch.items():
            tree, leaves = self._parameters.get(name, (None, [name]))
            if name not in self._parameters and name not in self.inputs:
                if is_whole and needed and not str(name).startswith("arr_"):
                    continue
                near = near_matches(str(name), self.inputs)
                raise OptionError(f"No input is called {name!r}. The model takes {self}.{near}")
            try:
                values = [value] if tree is None else tree.flatten_up_to(value)
            except (ValueError, TypeError):
                raise OptionError(
                    f"Argument {name} is not nested as it was for export, where it held "
                    f"{', '.join(leaves)}."
                ) from None
            found.update(zip(leaves, values, strict=True))
        return found

    def _converted(self, tensor: Tensor, value: Any) -> Any:
        name, example = tensor.name, self.examples[tensor.name]
        is_array = isinstance(value, np.ndarray | np.generic)
        if example is None and name not in self.fixed:
            return torch.tensor(value) if is_array else value
        if not isinstance(example, torch.Tensor):
            value = value.item() if is_array and value.size == 1 else value
            if name in self.fixed and (type(value) not in _LITERALS or value != example):
                raise OptionError(f"Export fixed input {name} at {example!r}. Pass that value.")
            return value
        if is_array:
            value = _as_tensor(np.asarray(value), example.dtype)
        if not isinstance(value, torch.Tensor) or value.dtype != example.dtype:
            got = torch_name(value.dtype) if hasattr(value, "dtype") else type(value).__name__
            raise OptionError(f"Input {name} must be {type_text(tensor)}, not {got}. Convert it.")
        return laid_out(value, tensor) if is_array else value


_LITERALS = (bool, int, float, str, type(None))


def is_one_batch(given: object) -> bool:
    return isinstance(given, tuple | Mapping | torch.Tensor | np.ndarray)


def batch_count(given: object) -> int | None:
    if is_one_batch(given):
        return 1
    try:
        return len(given) if isinstance(given, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None


def _as_tensor(array: Any, dtype: torch.dtype) -> Any:
    """numpy picks its own widths, so an array is converted if its kind and its integers fit."""
    if array.dtype.kind in "OUSMm":
        return array
    array = array.astype(float) if array.dtype == np.longdouble else widened(array)
    tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    if is_float(torch_name(dtype)):
        return tensor.to(dtype) if tensor.is_floating_point() else tensor
    fits = array.dtype.kind in "biu" and np.array_equal(tensor.to(dtype).numpy(), array)
    return tensor.to(dtype) if fits else tensor


def _records_values(examples: Inputs) -> bool:
    """A graph from `symbolic_trace` records nothing, so there None does not mean None."""
    return any(value is not None for value in examples.values())


def _calling_convention(program: Any) -> tuple[TreeSpec | None, list[str]]:
    """The nesting of (args, kwargs), if there is any, and the name of each argument."""
    if program is None:
        return None, []
    if isinstance(program, torch.fx.GraphModule):
        info = getattr(program.graph._codegen, "pytree_info", None)
        tree, names = (info.in_spec, info.orig_args) if info else (None, None)
    else:
        call = program.module_call_graph[0].signature if program.module_call_graph else None
        tree, names = (call.in_spec, call.forward_arg_names) if call else (None, None)
    if tree is None or [child.type for child in children_of(tree)] != [tuple, dict]:
        return None, []
    positional, keywords = children_of(tree)
    names = names or [f"arg_{index}" for index in range(positional.num_children)]
    return tree, [*names[: positional.num_children], *keywords.context]


def laid_out(value: torch.Tensor, tensor: Tensor) -> torch.Tensor:
    """The value in the memory layout that the input was exported with."""
    if len(order := tensor.dim_order or ()) != value.ndim:
        return value
    return torch.empty_permuted(value.shape, order, dtype=value.dtype).copy_(value)


def as_fed(value: torch.Tensor, tensor: Tensor, planned: Tensor) -> torch.Tensor:
    """`tensor` is the program's input, and `planned` the file's, which may take stored integers."""
    value = in_a_layout_of_the_runtime(value, planned)
    if value.is_floating_point() and not is_real(planned.dtype):
        grid = next(
            (grid_of(encoding, value) for encoding in tensor.encodings + planned.encodings), None
        )
        if grid:
            stored = torch.empty_like(value, dtype=getattr(torch, str(planned.dtype)))
            return stored.copy_(grid.stored(grid.split(value.float())).reshape(value.shape))
    return value


def in_a_layout_of_the_runtime(value: torch.Tensor, planned: Tensor) -> torch.Tensor:
    """The runtime takes contiguous or channels-last memory as it lies, and refuses any other."""
    order = planned.dim_order or ()
    is_taken = value.is_contiguous() or value.is_contiguous(memory_format=torch.channels_last)
    if is_taken and value.ndim == len(order) and not value.permute(order).is_contiguous():
        return value
    return laid_out(value, planned)
