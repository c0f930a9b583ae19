"""The values of one method, which its instructions refer to by index."""

from dataclasses import dataclass, replace
from typing import Any

from torchgraphviz.readers.limits import DamageError
from torchgraphviz.readers.pte.container import Container
from torchgraphviz.readers.pte.flatbuffer import Table, item, schemas
from torchgraphviz.readers.pte.kernels import dtype_named
from torchgraphviz.readers.pte.spans import Span, byte_count, checked_shape
from torchgraphviz.readers.raw import RawValue

_SCALARS = {"Int": "SymInt", "Double": "SymFloat", "Bool": "SymBool"}
_LISTS_OF_INDICES = ("IntList", "TensorList", "OptionalTensorList")


@dataclass(frozen=True)
class PlanTensor:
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


@dataclass(frozen=True)
class Indices:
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
        return found if isinstance(found := self[index], PlanTensor) else None

    def members(self, index: int) -> tuple[int, ...]:
        """The indices in a list, or else the index itself."""
        found = self[index]
        if not isinstance(found, Indices):
            return (index,)
        self._container.budget.spend(len(found.items))
        if any(each >= 0 and isinstance(self[each], Indices) for each in found.items):
            raise DamageError("a list holds a list")
        return found.items

    def described(self, index: int) -> RawValue:
        """Under a new key, since an instruction may write a value that another has written."""
        key, tensor = self._container.new_key(), self.tensor(index)
        if tensor is None:
            return RawValue(key, _SCALARS.get(self._kinds[index]))
        return RawValue(key, tensor.dtype, tensor.shape, dim_order=tensor.dim_order)


def dtype_numbered(number: int) -> str:
    """A dtype that is an argument is stored as a plain number."""
    member = schemas()["program"].enums["ScalarType"][1].get(number, "unknown")
    return dtype_named(member) or "unknown"


def layout_of(table: Table) -> PlanTensor:
    """From a `Tensor` of a .pte, or a `TensorLayout` of a .ptd."""
    shape, order = checked_shape(table["sizes"]), tuple(table.small_bytes("dim_order"))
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
    layout, place, data = layout_of(table), None, None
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
