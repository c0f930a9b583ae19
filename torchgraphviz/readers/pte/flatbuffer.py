"""Reads flatbuffer tables by the names in `schemas.txt`, and trusts no offset or length.

A table starts with the distance to its vtable, which holds the offset of each field in the table,
or 0 for a field at its default. A string, vector or table in a field is a distance to go forward.
"""

import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct, field

from torchgraphviz.readers.limits import DamageError
from torchgraphviz.readers.pte.spans import Span

MAX_ITEMS = 20_000_000
_ITEMS_IN_ANY_FILE = 100_000
_CODES = {"bool": "?", "f32": "f", "f64": "d"} | {
    f"{sign}{bits}": code.upper() if sign == "u" else code
    for sign in "iu"
    for bits, code in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))
}
_UNPACK = {type: struct.Struct(f"<{code}").unpack_from for type, code in _CODES.items()}
_PYTHON_TYPES: dict[str, type] = {"bool": bool, "f32": float, "f64": float}
_PAST_THE_END = "an offset points past the end, as when a file is cut short"
_T = TypeVar("_T")


class Field(NamedTuple):
    slot: int
    type: str
    default: str


class Schema(Struct):
    tables: dict[str, dict[str, Field]] = field(default_factory=dict)
    enums: dict[str, tuple[str, dict[int, str]]] = field(default_factory=dict)
    """The type that each is stored as, and its members by number."""
    unions: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    """The name and table of each member."""


class Budget:
    """Offsets can point at the same bytes again and again, so a small file could ask for any work.

    A real file spends several bytes on each item that it describes.
    """

    def __init__(self, file_length: int) -> None:
        self._left = min(_ITEMS_IN_ANY_FILE + file_length, MAX_ITEMS)

    def spend(self, items: int) -> None:
        self._left -= items
        if self._left < 0:
            raise DamageError(
                f"it describes more items than it has bytes, or over the limit of {MAX_ITEMS:,}"
            )


class _Buffer:
    def __init__(self, span: Span, schema: Schema, budget: Budget) -> None:
        self.span = span
        self.data = span.view()
        self.schema = schema
        self.budget = budget
        self._vtables: dict[int, tuple[int, ...]] = {}

    def number(self, type: str, position: int) -> Any:
        try:
            return _UNPACK[type](self.data, position)[0]
        except struct.error:
            raise DamageError(_PAST_THE_END) from None

    def numbers(self, code: str, position: int, count: int) -> tuple[Any, ...]:
        try:
            return struct.unpack_from(f"<{count}{code}", self.data, position)
        except struct.error:
            raise DamageError(_PAST_THE_END) from None

    def follow(self, position: int) -> int:
        distance: int = self.number("u32", position)
        return position + distance

    def field_offsets(self, position: int) -> tuple[int, ...]:
        """The offsets of the fields of the table there.

        Tables that have the same fields share a vtable.
        """
        vtable = position - self.number("i32", position)
        if vtable not in self._vtables:
            # No other distance leads back, and `struct` would count it from the end.
            if vtable < 0:
                raise DamageError(_PAST_THE_END)
            count = min(max(self.number("u16", vtable) // 2 - 2, 0), 32)
            self._vtables[vtable] = self.numbers("H", vtable + 4, count)
        return self._vtables[vtable]


class Table:
    """`table["field"]` is a number, a text, a tuple, a `Span` of bytes, a table or None.

    An enum gives its member's name. A union gives a table whose `kind` is the member's name.
    """

    __slots__ = ("_buffer", "_fields", "_offsets", "_position", "kind")

    def __init__(self, buffer: _Buffer, position: int, table: str, kind: str = "") -> None:
        self._buffer = buffer
        self._position = position
        self.kind = kind or table
        self._fields = buffer.schema.tables.get(table, {})
        self._offsets = buffer.field_offsets(position)
        buffer.budget.spend(4)

    @property
    def field_names(self) -> list[str]:
        return list(self._fields)

    def fields(self) -> dict[str, Any]:
        return {name: self[name] for name in self._fields}

    def required(self, name: str) -> "Table":
        found: Table | None = self[name]
        if found is None:
            raise DamageError(f"a table of type {self.kind} lacks its {name}")
        return found

    def __getitem__(self, name: str) -> Any:
        slot, type, default = self._fields[name]
        buffer = self._buffer
        position = self._place(slot)
        if type in _CODES:
            if position:
                return buffer.number(type, position)
            return _PYTHON_TYPES.get(type, int)(int(default or 0))
        if type in buffer.schema.enums:
            stored, members = buffer.schema.enums[type]
            number = buffer.number(stored, position) if position else 0
            return default if default and not position else members.get(number, f"unknown{number}")
        if type == "string":
            return self._text(position)
        if type.startswith("["):
            return self._vector(position, type[1:-1])
        if not position:
            return None
        if type not in buffer.schema.unions:
            return Table(buffer, buffer.follow(position), type)
        # Which member it is stands in the slot before.
        tag = buffer.number("u8", place) if (place := self._place(slot - 1)) else 0
        choices = buffer.schema.unions[type]
        kind, table = choices[tag - 1] if 0 < tag <= len(choices) else (f"unknown{tag}", "")
        return Table(buffer, buffer.follow(position), table, kind)

    def _place(self, slot: int) -> int:
        offset: int = self._offsets[slot] if slot < len(self._offsets) else 0
        return self._position + offset if offset else 0

    def _extent(self, position: int) -> tuple[int, int]:
        """Where the items of a vector or string start, and how many there are."""
        if not position:
            return 0, 0
        start = self._buffer.follow(position)
        return start + 4, self._buffer.number("u32", start)

    def _text(self, position: int) -> str:
        if not position:
            return ""
        data: bytes = self._buffer.numbers("s", *self._extent(position))[0]
        self._buffer.budget.spend(len(data) // 8)
        return data.decode(errors="replace")

    def _vector(self, position: int, type: str) -> Any:
        buffer, (start, count) = self._buffer, self._extent(position)
        if type == "u8":
            return buffer.span.part(start, count, "a vector of bytes")
        if count > len(buffer.data):
            raise DamageError("a list is longer than the file")
        buffer.budget.spend(count)
        if type in _CODES:
            return buffer.numbers(_CODES[type], start, count)
        places = range(start, start + 4 * count, 4)
        if type == "string":
            return tuple([self._text(place) for place in places])
        return tuple([Table(buffer, buffer.follow(place), type) for place in places])

    def small_bytes(self, name: str) -> bytes:
        """A field of bytes that is no tensor's data, without opening the file again."""
        start, count = self._extent(self._place(self._fields[name].slot))
        self._buffer.budget.spend(count // 8)
        return bytes(self._buffer.numbers("s", start, count)[0])


def root_table(span: Span, schema: str, table: str, budget: Budget) -> Table:
    buffer = _Buffer(span, schemas()[schema], budget)
    return Table(buffer, buffer.follow(0), table)


def item(items: Sequence[_T], index: int, what: str) -> _T:
    """The item at an index that comes from the file, and so may be out of range."""
    if not 0 <= index < len(items):
        raise DamageError(f"it refers to {what} {index}, of which it has {len(items)}")
    return items[index]


@cache
def schemas() -> dict[str, Schema]:
    text = Path(__file__).with_name("schemas.txt").read_text("ascii").replace("\n    ", " ")
    found: dict[str, Schema] = {}
    for line in text.splitlines():
        match line.split():
            case ["schema", name]:
                schema = found[name] = Schema()
            case ["enum", name, stored, *members]:
                schema.enums[name] = stored, _numbered(members)
            case ["union", name, *members]:
                schema.unions[name] = [(m.split(":")[0], m.split(":")[-1]) for m in members]
            case ["table", name, *fields]:
                schema.tables[name] = _with_slots(fields, schema)
    return found


def _numbered(members: list[str]) -> dict[int, str]:
    found, number = {}, -1
    for member in members:
        name, _, given = member.partition("=")
        number = int(given) if given else number + 1
        found[number] = name
    return found


def _with_slots(fields: list[str], schema: Schema) -> dict[str, Field]:
    found, slot = {}, -1
    for field_text in fields:
        name, _, rest = field_text.partition(":")
        type, _, default = rest.partition("=")
        slot += 2 if type in schema.unions else 1
        if name != "_":
            found[name] = Field(slot, type, default)
    return found
