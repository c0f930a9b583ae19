"""A value in the graph."""

from dataclasses import dataclass, field
from typing import Literal

from torchgraphviz.ir.dtypes import storage_bits
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.sizes import Size, element_count
from torchgraphviz.ir.values import Stats, Values

TensorRole = Literal["input", "parameter", "buffer", "constant", "state", "activation"]


@dataclass(frozen=True, slots=True)
class Tensor:
    """An input, a constant or the result of an op. An unknown dtype or shape is None."""

    id: str
    name: str
    """The name that the user knows, such as `conv1.weight`."""
    node: str
    """The name of its node in the program."""
    role: TensorRole
    dtype: str | None
    shape: tuple[Size, ...] | None
    scope: str
    module: str = ""
    size: Size | None = None
    """What a symbolic integer stands for."""
    encodings: tuple[Encoding, ...] = ()
    is_folded: bool = False
    """A scale, a Q or DQ result or the like, which is shown as part of another tensor."""
    is_static: bool = False
    """Depends on no input and no state."""
    is_unused: bool = False
    original: str | None = None
    """The id of the float tensor that this weight was quantized from, if it is still there."""
    values: Values | None = field(default=None, compare=False, repr=False)
    dim_order: tuple[int, ...] | None = None
    """Its axes from the outermost in memory, where the program fixes that: (0, 2, 3, 1) is NHWC."""
    starts_unset: bool = False
    """State whose first value the final program does not store."""

    @property
    def op_id(self) -> str:
        return self.id.partition(".")[0]

    @property
    def is_stored(self) -> bool:
        return self.role not in ("input", "activation")

    @property
    def is_weight(self) -> bool:
        """Stored in the program, or quantized after being computed from what is."""
        return self.is_stored or (self.is_static and bool(self.encodings))

    @property
    def stats(self) -> Stats | None:
        return self.values.stats if self.values else None

    @property
    def nbytes(self) -> int | None:
        count, bits = element_count(self.shape), storage_bits(self.dtype)
        return None if count is None or bits is None else count * bits // 8
