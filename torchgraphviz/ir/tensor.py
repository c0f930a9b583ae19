"""A value in the graph, and the contents of a constant, which load only when asked for."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache, partial, reduce
from typing import Literal

import numpy as np
from msgspec import Struct, field

from torchgraphviz.ir.dtypes import Array, storage_bits, widened
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.frozen import PartlyCompared
from torchgraphviz.ir.sizes import Size, element_count

SAMPLE_COUNT = 6
_CHUNK_BYTES = 1 << 19
"""So few stay in the processor's cache between the search for the lowest and for the highest."""
_CHUNKS_MAPPED = 8
_GOLDEN_RATIO = 0.6180339887
TensorRole = Literal["input", "parameter", "buffer", "constant", "state", "activation"]


class Stats(Struct, frozen=True):
    """The extremes of a constant, and values from all over it, as stored."""

    low: float
    high: float
    samples: tuple[float, ...]


class Subclass(Struct, frozen=True):
    """A tensor subclass: inner tensors by name, and its plain attributes."""

    name: str
    parts: Mapping[str, "Values"] = field(default_factory=dict)
    attributes: Mapping[str, object] = field(default_factory=dict)


class Values(Struct, frozen=True, eq=False, dict=True):
    """`load` gives a view of the data, never to be written to, or None if there is no data."""

    load: Callable[[], Array | None] = lambda: None
    subclass: Subclass | None = None
    is_mapped: bool = False
    recorded_stats: Stats | None = None
    peek: Callable[[], Array | None] | None = None
    """It stands in for `load`, where that would first read all of the data to check it."""

    @cached_property
    def stats(self) -> Stats | None:
        array = self.load()
        if array is None or array.size == 0 or array.dtype.kind == "c":
            return self.recorded_stats
        samples = widened(np.asarray(array.flat[sample_positions(array.size)]))
        lows, highs = zip(*((c.min(), c.max()) for c in self._chunks(array)), strict=True)
        # Unlike `min`, numpy's gives NaN if any is.
        low, high = reduce(np.minimum, lows), reduce(np.maximum, highs)
        return Stats(float(low), float(high), tuple(map(float, samples.tolist())))

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle keeps the statistics alone, as a snapshot does, since weights are large."""
        return partial(Values, subclass=self.subclass, recorded_stats=self.stats), ()

    def __deepcopy__(self, _: object) -> "Values":
        return self

    def _chunks(self, array: Array) -> Iterator[Array]:
        rows = _in_storage_order(array)
        step = max(1, _CHUNK_BYTES * len(rows) // rows.nbytes)
        for number, start in enumerate(range(0, len(rows), step), 1):
            # Mapping the file afresh gives back the pages already read.
            is_due = self.is_mapped and number % _CHUNKS_MAPPED == 0
            if is_due and (fresh := self.load()) is not None:
                rows = _in_storage_order(fresh)
            yield widened(rows[start : start + step])


@lru_cache(maxsize=256)
def sample_positions(size: int, count: int = SAMPLE_COUNT) -> Array:
    """Flat positions spread over a tensor, unevenly so as not to follow a column or diagonal."""
    if size <= count:
        positions = np.arange(size)
    else:
        shares = (i + i * _GOLDEN_RATIO % 1 for i in range(count))
        positions = np.array([math.floor(share * size / count) for share in shares])
    positions.flags.writeable = False
    return positions


def _in_storage_order(array: Array) -> Array:
    if array.flags.c_contiguous:
        return array.reshape(-1)
    ordered = array.transpose(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))
    return ordered.reshape(-1) if ordered.flags.c_contiguous else ordered


COMPUTED = " (computed)"
"""It ends the name of a weight that the program derives from those that it stores."""


class Tensor(PartlyCompared, frozen=True):
    """An input, a constant or the result of an op. An unknown dtype or shape is None."""

    NOT_COMPARED = ("values", "float_values")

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
    values: Values | None = None
    float_values: Values | None = None
    """The values of that float tensor, which a converted module keeps outside its graph."""
    dim_order: tuple[int, ...] | None = None
    """Its axes from the outermost in memory, where the program fixes that: (0, 2, 3, 1) is NHWC."""
    starts_unset: bool = False
    """State whose first value the final program does not store."""

    is_bounded: bool = False
    """Its shape varies, and the .pte holds only the largest."""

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

    def load(self) -> Array | None:
        """Its stored values, if they are at hand. They must never be written to."""
        return self.values.load() if self.values else None

    def peek(self) -> Array | None:
        """The values, as from `load`, for a caller who will look at only a few of them."""
        return (self.values.peek or self.values.load)() if self.values else None

    @property
    def nbytes(self) -> int | None:
        count, bits = element_count(self.shape), storage_bits(self.dtype)
        return None if count is None or bits is None else count * bits // 8
