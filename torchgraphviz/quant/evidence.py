"""What recognisers look at, a graph before its Q and DQ are folded, and the facts they report."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from torchgraphviz.ir import Argument, Encoding, Graph, Op, Ref, Tensor, Values
from torchgraphviz.ir.families import FILLS, REARRANGING, SELECTIONS
from torchgraphviz.ir.op import Annotation, refs_in

_NOT_MUTATING = ("detach_", "requires_grad_")
_VIEWS = SELECTIONS | {"reshape", "transpose"}


class Conversion(Struct, frozen=True):
    """`result` is `source` in another form. A fake quantize goes there and back in one step."""

    direction: Literal["quantize", "dequantize", "fake_quantize", "same"]
    source: str
    result: str
    encoding: Encoding | None = None
    unread: tuple[str, ...] = ()
    """Ids of parameters without known values, which a Q and its DQ must share."""
    through: tuple[str, ...] = ()
    """Ids of the views that lie between the two."""


class Stated(Struct, frozen=True):
    """`tensor` is read under `encoding`: by the op with the name `consumer`, or else by all."""

    tensor: str
    encoding: Encoding
    consumer: str | None = None


class Unpacked(Struct, frozen=True):
    """A stored tensor is really `tensor`, with another dtype, shape or name than it reports."""

    tensor: Tensor


Fact = Conversion | Stated | Unpacked


class Evidence:
    def __init__(self, graph: Graph, annotations: Mapping[str, Sequence[Annotation]]) -> None:
        self.graph, self.annotations = graph, annotations
        self.references = {op.id: op.references() for op in graph.ops}
        self.users: dict[str, list[Op]] = defaultdict(list)
        for op in graph.ops:
            for _, id in self.references[op.id]:
                self.users[id].append(op)
        self.returned = {output.tensor for output in graph.outputs}
        self.mutated = self._mutated()
        self.static = {
            tensor.id
            for tensor in graph.tensors
            if tensor.is_stored and tensor.id not in self.mutated
        }
        """What depends on no input and no state."""
        for op in graph.ops:
            is_fixed = op.family not in ("random", "carry")
            if is_fixed and all(id in self.static for _, id in self.references[op.id]):
                self.static.update(op.results)

    def tensor(self, argument: object) -> Tensor | None:
        return self.graph.tensor[argument.id] if isinstance(argument, Ref) else None

    def producer(self, argument: object) -> Op | None:
        return self.graph.producer(argument.id) if isinstance(argument, Ref) else None

    def values_of(self, tensor: Tensor) -> Values | None:
        """A stored tensor's own values, or those of the part that was unpacked from a subclass."""
        op = self.graph.producer(tensor.id)
        if not op or op.family != "unpack":
            return tensor.values
        outer = self.tensor(first_argument(op))
        values = self.values_of(outer) if outer else None
        return values.subclass.parts.get(part_name(op)) if values and values.subclass else None

    def readers(self, id: str) -> list[Op]:
        """The ops that read a tensor's values, and not only its type or its size."""
        return [user for user in self.users[id] if user.family not in ("noise", "size")]

    def final_readers(self, id: str) -> list[Op]:
        """The ops that read a tensor's values, however it is viewed or cast before."""
        direct = self.readers(id)
        views = [op for op in direct if op.family in REARRANGING and op.results]
        behind = (reader for op in views for reader in self.final_readers(op.results[0]))
        return [*(op for op in direct if op.family not in REARRANGING), *behind]

    def only_reader(self, id: str) -> Op | None:
        readers = self.readers(id)
        is_alone = len(readers) == 1 and readers[0].results and id not in self.returned
        return readers[0] if is_alone else None

    def strip(self, argument: Argument, families: Collection[str]) -> tuple[Argument, list[Op]]:
        """Walks back through ops of these families, and returns them in the order they run."""
        passed = []
        while (op := self.producer(argument)) and op.family in families:
            if not isinstance(source := first_argument(op), Ref):
                break
            argument = source
            passed.append(op)
        return argument, passed[::-1]

    def origin(self, argument: Argument) -> Argument:
        return self.strip(argument, REARRANGING)[0]

    def varies(self, argument: object) -> bool:
        """Whether it is computed at run time, or is state such as the scales of a KV cache."""
        if not isinstance(argument, Ref):
            return False
        source = self.origin(argument)
        tensor, op = self.tensor(source), self.producer(source)
        if tensor is None or (op and op.family in FILLS):
            return False
        return tensor.id not in self.static or (op is not None and op.family == "choose_scales")

    def _mutated(self) -> set[str]:
        names = {output.name for output in self.graph.outputs if output.role == "state"}
        found = {
            tensor.id for tensor in self.graph.tensors if tensor.is_stored and tensor.name in names
        }
        for op in self.graph.ops:
            title = op.title
            written = [op.arguments.get(name) for name in op.spec.writes]
            if title.endswith("_") and not title.endswith("__") and title not in _NOT_MUTATING:
                written.append(first_argument(op))
            targets = [self.tensor(self.strip(argument, _VIEWS)[0]) for argument in written]
            is_unread = not any(self.users[id] or id in self.returned for id in op.results)
            if op.family == "unknown" and "." in op.kind and is_unread:
                # A custom op whose result nobody reads is there to write to a buffer.
                read = (self.graph.tensor[id] for _, id in self.references[op.id])
                targets += [tensor for tensor in read if tensor.role == "buffer"]
            found.update(target.id for target in targets if target and target.is_stored)
        return found


def first_argument(op: Op) -> Argument:
    return next(iter(op.arguments.values()), None)


def part_name(unpack: Op) -> str:
    return str(list(unpack.arguments.values())[-1])


def ids_in(*arguments: Argument) -> tuple[str, ...]:
    return tuple(ref.id for ref in refs_in(arguments))
