"""The values of one method, which its instructions refer to by index, and when each is alive.

A view is no instruction: it is a value that nothing writes, at the address of another.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from torchgraphviz.dialects import spec_of
from torchgraphviz.ir import Ref
from torchgraphviz.readers.limits import DamageError
from torchgraphviz.readers.pte.container import Container
from torchgraphviz.readers.pte.flatbuffer import Table, item, schemas
from torchgraphviz.readers.pte.spans import Span, byte_count, checked_shape
from torchgraphviz.readers.raw import RawValue, edge_arguments

_DTYPES = {
    "BYTE": "uint8",
    "CHAR": "int8",
    "SHORT": "int16",
    "INT": "int32",
    "LONG": "int64",
    "HALF": "float16",
    "FLOAT": "float32",
    "DOUBLE": "float64",
}
_KINDS_OF_ARGUMENT: dict[str, tuple[type, ...]] = {
    r"(\w+_)?dtype": (str,),
    r"axis|groups|group_size": (int,),
    r"(\w+_)?quant_m(in|ax)": (int, Ref),
    r"(\w+_)?(scales?|zero_points?|zp)": (int, float, Ref),
    r"block_size": (tuple,),
}
"""The arguments that recognising quantization relies on. Any may also be None."""
_SCALARS = {"Int": "SymInt", "Double": "SymFloat", "Bool": "SymBool"}
_LISTS_OF_INDICES = ("IntList", "TensorList", "OptionalTensorList")


def check_arguments(arguments: Mapping[str, object]) -> None:
    for name, value in arguments.items():
        if value is not None and not isinstance(value, _kinds_of(name)):
            raise DamageError(f"an op has the wrong kind of value for its {name}")


@cache
def _kinds_of(name: str) -> tuple[type, ...]:
    found = (kinds for pattern, kinds in _KINDS_OF_ARGUMENT.items() if re.fullmatch(pattern, name))
    return next(found, (object,))


def dtype_named(scalar_type: str) -> str | None:
    """torch's name for a member of ExecuTorch's `ScalarType`."""
    if scalar_type.startswith("unknown"):
        return None
    return _DTYPES.get(scalar_type) or scalar_type.lower().replace("float8", "float8_")


@cache
def argument_names(target: str, count: int) -> Sequence[str]:
    """Numbers where the names are unknown. `count` leaves out the `out` arguments.

    An out variant takes the arguments of a functional overload: `add.Scalar_out` those of
    `add.Scalar`, and `mean.out` those of whichever `mean` has as many.
    """
    op, _, overload = target.rpartition(".")
    plain = {name: [n for n in names if n != "out"] for name, names in _overloads()[op].items()}
    fitting = {name: names for name, names in plain.items() if len(names) == count}
    for name in (overload, overload.removesuffix("_out"), "default", "Tensor", *fitting):
        if name in fitting:
            return fitting[name]
    known = spec_of(target).arguments[:count]
    return (*known, *map(str, range(len(known), count)))


@cache
def _overloads() -> dict[str, dict[str, Sequence[str]]]:
    found: dict[str, dict[str, Sequence[str]]] = defaultdict(dict)
    for target, names in edge_arguments().items():
        op, _, overload = target.rpartition(".")
        found[op][overload] = names
    return found


class PlanTensor(Struct, frozen=True):
    """A dynamic shape is stored as its upper bound."""

    dtype: str | None
    shape: tuple[int, ...]
    dim_order: tuple[int, ...]
    place: tuple[int, int] | None = None
    """Its arena and address, if it is planned."""
    data: Span | None = None
    name: str = ""
    is_dynamic: bool = False

    @property
    def bytes(self) -> int:
        return byte_count(self.dtype, self.shape)


class Indices(Struct, frozen=True):
    """A list of other values. A negative index is an absent tensor."""

    items: tuple[int, ...]


class PlanValues:
    """`values[index]` is a `PlanTensor`, `Indices` or a literal."""

    def __init__(self, plan: Table, container: Container) -> None:
        tables = [value["val"] for value in plan["values"]]
        self._kinds = [table.kind if table else "Null" for table in tables]
        self._values = [_decoded(table, container) for table in tables]
        self._container = container

    def __getitem__(self, index: int) -> Any:
        return item(self._values, index, "value")

    def __len__(self) -> int:
        return len(self._values)

    def tensor(self, index: int) -> PlanTensor | None:
        found = self[index]
        return found if isinstance(found, PlanTensor) else None

    def members(self, index: int) -> tuple[int, ...]:
        """The indices in a list, or else the index itself."""
        found = self[index]
        if not isinstance(found, Indices):
            return (index,)
        self._container.budget.spend(len(found.items))
        if any(member >= 0 and isinstance(self[member], Indices) for member in found.items):
            raise DamageError("a list holds a list")
        return found.items

    def raw_value(self, index: int) -> RawValue:
        """It gets a new key, since an instruction may write a value that another has written."""
        key = self._container.new_key()
        tensor = self.tensor(index)
        if tensor is None:
            return RawValue(key, _SCALARS.get(self._kinds[index]))
        return RawValue(key, tensor.dtype, tensor.shape, None, tensor.dim_order, tensor.is_dynamic)


def dtype_numbered(number: int) -> str:
    """A dtype that is an argument is stored as a plain number."""
    member = schemas()["program"].enums["ScalarType"][1].get(number, "unknown")
    return dtype_named(member) or "unknown"


def layout_of(table: Table) -> PlanTensor:
    """The layout in a `Tensor` of a .pte, or in a `TensorLayout` of a .ptd."""
    shape = checked_shape(table["sizes"])
    order = tuple(table.small_bytes("dim_order"))
    if sorted(order) != list(range(len(shape))):
        raise DamageError("a tensor's dim order does not fit its shape")
    return PlanTensor(dtype_named(table["scalar_type"]), shape, order)


def _decoded(table: Table | None, container: Container) -> Any:
    if table is None or table.kind == "Null":
        return None
    if table.kind == "Tensor":
        return _tensor(table, container)
    if table.kind.startswith("unknown"):
        raise DamageError("a value is of a kind that we do not know")
    (found,) = table.fields().values()
    return Indices(found) if table.kind in _LISTS_OF_INDICES else found


def _tensor(table: Table, container: Container) -> PlanTensor:
    layout = layout_of(table)
    place = None
    data = None
    index, extra = table["data_buffer_idx"], table["extra_tensor_info"]
    name = extra["fully_qualified_name"] if extra else ""
    if allocation := table["allocation_info"]:
        address = allocation["memory_offset_high"] << 32 | allocation["memory_offset_low"]
        place = allocation["memory_id"], address
    if extra and extra["location"] == "EXTERNAL":
        data = container.by_key(name, layout.bytes)
    elif index and place:
        data = container.initial_state(extra["mutable_data_segments_idx"] if extra else 0, index)
    elif index:
        data = container.constant(index)
    is_dynamic = table["shape_dynamism"] != "STATIC"
    return replace(layout, place=place, data=data, name=name, is_dynamic=is_dynamic)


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
