"""What recognisers look at, and what they report."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from torchgraphviz.ir import kinds
from torchgraphviz.ir.dtypes import Array, numpy_dtype, widened
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Annotation, Argument, Op, Ref, refs_in
from torchgraphviz.ir.tensor import Tensor

UNPACK = "access_subclass_inner_tensor"
_NOT_MUTATING = ("detach_", "requires_grad_")


@dataclass(frozen=True)
class Conversion:
    """`result` is `source` in another form. A fake quantize goes there and back in one step."""

    direction: Literal["quantize", "dequantize", "fake", "same"]
    source: str
    result: str
    encoding: Encoding | None = None
    unread: tuple[str, ...] = ()
    """Ids of parameters without known values, which a Q and its DQ must share."""


@dataclass(frozen=True)
class Holding:
    """`tensor` is read under `encoding`: by the op with the name `consumer`, or else by all."""

    tensor: str
    encoding: Encoding
    consumer: str | None = None
    parameters: tuple[str, ...] = ()
    """Arguments of the consumer that only carry the encoding."""


Fact = Conversion | Holding
Recogniser = Callable[[Op, "Program"], Iterable[Fact]]


class Program:
    """A graph before folding, with the facts found so far."""

    def __init__(self, graph: Graph, annotations: Mapping[str, Sequence[Annotation]]) -> None:
        self.graph, self.annotations = graph, annotations
        self.tensors = dict(graph.tensor)
        self.facts: list[Fact] = []
        self.aliases: dict[str, str] = {}
        """For a weight that lost its name, the name of a tensor that was stored beside it."""
        self.dissolved: dict[str, tuple[object, Encoding, tuple[str, ...]]] = {}
        """For each result of an arithmetic Q: its parameters, encoding and `unread` ids."""
        self.references = {op.id: op.references() for op in graph.ops}
        self.users: dict[str, list[Op]] = defaultdict(list)
        for op in graph.ops:
            for _, id in self.references[op.id]:
                self.users[id].append(op)
        self._returned = {output.tensor for output in graph.outputs}
        self.mutated = self._mutated()
        self.static = {t.id for t in graph.tensors if t.is_stored and t.id not in self.mutated}
        for op in graph.ops:
            is_random = "rand" in op.kind or op.kind == "carry"
            if not is_random and all(id in self.static for _, id in self.references[op.id]):
                self.static.update(op.results)

    def tensor(self, argument: object) -> Tensor | None:
        return self.tensors[argument.id] if isinstance(argument, Ref) else None

    def producer(self, argument: object) -> Op | None:
        return self.graph.producer(argument.id) if isinstance(argument, Ref) else None

    def strip(self, argument: Argument, skipped: frozenset[str]) -> tuple[Argument, list[Op]]:
        """Walk back through ops of the given kinds; they are returned in the order they run."""
        passed = []
        while (op := self.producer(argument)) and op.kind in skipped:
            if not isinstance(source := first_argument(op), Ref):
                break
            argument = source
            passed.append(op)
        return argument, passed[::-1]

    def origin(self, argument: Argument) -> Argument:
        return self.strip(argument, kinds.REARRANGING)[0]

    def varies(self, argument: object) -> bool:
        """Whether it is computed at run time, or is state such as the scales of a KV cache."""
        if not isinstance(argument, Ref):
            return False
        source = self.origin(argument)
        tensor, op = self.tensor(source), self.producer(source)
        if tensor is None:
            return False
        return tensor.id not in self.static or (op is not None and "choose_" in op.kind)

    def value(self, argument: object) -> Array | None:
        """The numbers that a literal or constant argument stands for, if they are certain."""
        if not isinstance(argument, Ref):
            array = None if argument is None else np.asarray(argument)
            return None if array is None or array.dtype.kind in "OUS" else widened(array)
        source, passed = self.strip(argument, kinds.REARRANGING)
        array = self._stored_value(source)
        for op in passed:
            array = None if array is None else self._rearranged(array, op)
        return None if array is None else widened(array)

    def _stored_value(self, argument: Argument) -> Array | None:
        tensor, op = self.tensor(argument), self.producer(argument)
        values = tensor.values if tensor else None
        if op and op.kind == UNPACK:
            whole, name = self.tensor(first_argument(op)), list(op.arguments.values())[-1]
            subclass = whole.values.subclass if whole and whole.values else None
            values = subclass.parts.get(str(name)) if subclass else None
        elif op and tensor and op.kind in ("full", "scalar_tensor"):
            fill = op.arguments.get("fill_value", op.arguments.get("s"))
            shape, dtype = _fixed_shape(tensor), numpy_dtype(tensor.dtype or "")
            if isinstance(fill, int | float) and shape is not None and dtype is not None:
                return np.broadcast_to(np.asarray(fill).astype(dtype), shape)
        return values.load() if values else None

    def _rearranged(self, array: Array, op: Op) -> Array | None:
        result = self.tensors[op.results[0]] if op.results else None
        if op.kind in kinds.TRANSPOSES:
            order = kinds.permutation(op, array.ndim)
            return None if order is None else array.transpose(order)
        shape = _fixed_shape(result) if result else None
        dtype = numpy_dtype(result.dtype or "") if result else None
        if shape is None or dtype is None or np.prod(shape) != array.size:
            return None
        if op.kind in kinds.RESHAPES and dtype != array.dtype:  # a view of the same bytes
            return None
        return array.reshape(shape).astype(dtype, copy=False)

    def _mutated(self) -> set[str]:
        names = {output.name for output in self.graph.outputs if output.role == "state"}
        found = {t.id for t in self.graph.tensors if t.is_stored and t.name in names}
        views = kinds.RESHAPES | kinds.TRANSPOSES | kinds.SELECTIONS
        for op in self.graph.ops:
            title = op.title
            if title.endswith("_") and not title.endswith("__") and title not in _NOT_MUTATING:
                target = self.tensor(self.strip(first_argument(op), views)[0])
                if target and target.is_stored:
                    found.add(target.id)
            elif "." in op.kind and not any(self.users[id] for id in op.results):
                # A custom op whose result nobody reads is there to write to a buffer.
                targets = (self.tensors[id] for _, id in self.references[op.id])
                is_writer = "quantize" not in op.kind and not op.target.startswith("observer.")
                if is_writer and self._returned.isdisjoint(op.results):
                    found.update(target.id for target in targets if target.role == "buffer")
        return found


def first_argument(op: Op) -> Argument:
    return next(iter(op.arguments.values()), None)


def ids_in(*arguments: Argument) -> tuple[str, ...]:
    return tuple(ref.id for ref in refs_in(arguments))


def _fixed_shape(tensor: Tensor) -> tuple[int, ...] | None:
    sizes = tuple(size for size in tensor.shape or () if isinstance(size, int))
    return sizes if tensor.shape is not None and len(sizes) == len(tensor.shape) else None
