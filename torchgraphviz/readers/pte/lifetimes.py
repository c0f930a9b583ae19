"""When each planned tensor is alive, and which tensor a view looks at.

A view is no instruction: it is a value that nothing writes, at the address of another.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torchgraphviz.readers.limits import DamageError
from torchgraphviz.readers.pte.plan_values import PlanTensor, PlanValues


class Lifetime(NamedTuple):
    key: str
    arena: int
    address: int
    bytes: int
    first: int
    last: int


class Lifetimes:
    def __init__(self, values: PlanValues, arenas: tuple[int, ...]) -> None:
        if min(arenas, default=0) < 0:
            raise DamageError("an arena has a negative size")
        self._values, self._arenas = values, arenas
        self._latest: dict[tuple[int, int], int] = {}
        self._bases: dict[int, int] = {}
        self._lives: dict[int, Lifetime] = {}
        self._read: set[int] = set()

    def __iter__(self) -> Iterator[Lifetime]:
        return iter(self._lives.values())

    def write(self, index: int, key: str, position: int) -> None:
        tensor = self._values.tensor(index)
        if tensor is None or tensor.place is None:
            return
        if index in self._bases or index in self._lives:
            self.extend(index, position)
            return
        arena, address = tensor.place
        if not 0 < arena < len(self._arenas) or address + tensor.bytes > self._arenas[arena]:
            raise DamageError("a tensor is planned outside its arena")
        self._latest[tensor.place] = index
        self._lives[index] = Lifetime(key, arena, address, tensor.bytes, position, position)

    def read(self, index: int, position: int) -> None:
        self._read.add(self._bases.get(index, index))
        self.extend(index, position)

    def extend(self, index: int, position: int) -> None:
        base = self._bases.get(index, index)
        if (life := self._lives.get(base)) and position > life.last:
            self._lives[base] = life._replace(last=position)

    def was_read(self, index: int) -> bool:
        return index in self._read

    def base_of(self, view: PlanTensor) -> int | None:
        """The tensor that was last written where this one lies, if it has the same bytes.

        A view of a dynamic shape is an instruction of its own.
        """
        index = self._latest.get(view.place) if view.place and not view.is_dynamic else None
        base = None if index is None else self._values.tensor(index)
        return index if base and (base.dtype, base.bytes) == (view.dtype, view.bytes) else None

    def add_view(self, index: int, base: int) -> None:
        self._bases[index] = base
