"""The base of the frozen data whose equality leaves some fields out.

What `draw_graph` builds is made of msgspec's structs, and is copied with msgspec's `replace`. A
dataclass takes twenty times as long to define, to make and to copy, and a graph has thousands.
"""

from typing import ClassVar

from msgspec import Struct
from msgspec.structs import asdict, astuple, replace


class PartlyCompared(Struct, frozen=True, eq=False):
    NOT_COMPARED: ClassVar[tuple[str, ...]] = ()
    """The fields that only some sources of a program state. The repr leaves them out too."""

    def _compared(self) -> tuple[object, ...]:
        return astuple(replace(self, **dict.fromkeys(self.NOT_COMPARED)))

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        return isinstance(other, type(self)) and self._compared() == other._compared()

    def __ne__(self, other: object) -> bool:
        """A struct does not derive it from `__eq__`, as other classes do."""
        return not self == other

    def __hash__(self) -> int:
        return hash(self._compared())

    def __repr__(self) -> str:
        shown = (item for item in asdict(self).items() if item[0] not in self.NOT_COMPARED)
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown)})"
