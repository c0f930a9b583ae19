"""The contents of a constant, loaded only when asked for."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from torchgraphviz.ir.dtypes import Array, widened

SAMPLE_COUNT = 6
_CHUNK_ELEMENTS = 1 << 22
_GOLDEN_RATIO = 0.6180339887


@dataclass(frozen=True)
class Stats:
    """The extremes of a constant, and values from all over it, as stored."""

    low: float
    high: float
    samples: tuple[float, ...]


@dataclass(frozen=True)
class Subclass:
    """A tensor subclass: inner tensors by name, and its plain attributes."""

    name: str
    parts: Mapping[str, "Values"] = field(default_factory=dict)
    attributes: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Values:
    """`load` gives a view of the data, never to be written to, or None if there is no data."""

    load: Callable[[], Array | None] = lambda: None
    subclass: Subclass | None = None
    is_mapped: bool = False
    recorded_stats: Stats | None = None

    @cached_property
    def stats(self) -> Stats | None:
        array = self.load()
        if array is None or array.size == 0 or array.dtype.kind == "c":
            return self.recorded_stats
        samples = widened(np.asarray(array.flat[sample_positions(array.size)]))
        extremes = np.array([(chunk.min(), chunk.max()) for chunk in self._chunks(array)])
        low, high = extremes[:, 0].min(), extremes[:, 1].max()
        return Stats(float(low), float(high), tuple(map(float, samples)))

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle keeps the statistics alone, as a snapshot does, since weights are large."""
        return partial(Values, subclass=self.subclass, recorded_stats=self.stats), ()

    def __deepcopy__(self, _: object) -> "Values":
        return self

    def _chunks(self, array: Array) -> Iterator[Array]:
        rows = _in_storage_order(array)
        step = max(1, _CHUNK_ELEMENTS * len(rows) // rows.size)
        for start in range(0, len(rows), step):
            # Mapping the file afresh gives back the pages already read.
            if start and self.is_mapped and (fresh := self.load()) is not None:
                rows = _in_storage_order(fresh)
            yield widened(rows[start : start + step])


def sample_positions(size: int, count: int = SAMPLE_COUNT) -> list[int]:
    """Flat positions spread over a tensor, unevenly so as not to follow a column or diagonal."""
    if size <= count:
        return list(range(size))
    return [math.floor((i + i * _GOLDEN_RATIO % 1) * size / count) for i in range(count)]


def _in_storage_order(array: Array) -> Array:
    ordered = array.transpose(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))
    return ordered.reshape(-1) if ordered.flags.c_contiguous else ordered
