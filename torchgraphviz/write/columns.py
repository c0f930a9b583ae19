"""How a table's columns are described: their names, their widths and how they show numbers."""

from collections.abc import Mapping, Sequence
from operator import attrgetter

from msgspec import Struct

from torchgraphviz.write.cells import DECIBELS

Row = Sequence[object]
_NAME_OF = attrgetter("name")


class Column(Struct, frozen=True):
    name: str
    widest: int = 40
    """The most characters that it gives to a text. A number always gets the room that it needs."""
    fixed_format: str = ""
    """Without one, each number shows `digits` significant digits."""
    digits: int = 4
    colour_scale: bool = False
    """White for the lowest values and blue for the highest. Red is kept for faults."""
    is_sqnr: bool = False
    """White where the error is small, and red where it swamps the values."""
    is_path: bool = False
    """Where its texts are cut they keep their ends, since that is where paths differ."""
    wraps: bool = False
    """It holds sentences, which go on in further lines."""


def path_column(name: str, widest: int = 44) -> Column:
    return Column(name, widest, is_path=True)


def scale_column(name: str, colour_scale: bool = False) -> Column:
    return Column(name, digits=5, colour_scale=colour_scale)


def decibel_column(name: str, is_shaded: bool = False) -> Column:
    return Column(name, fixed_format=DECIBELS, is_sqnr=is_shaded)


def in_order(columns: Sequence[Column], cells: Mapping[str, object]) -> list[object]:
    """A row, from its values by the names of their columns."""
    return list(map(cells.get, map(_NAME_OF, columns)))
