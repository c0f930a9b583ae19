"""Ranges of bytes in a file, checked when they are made and read only when asked for."""

import math
import mmap
import os
import warnings
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from torchgraphviz.errors import ReadError, TorchGraphvizWarning
from torchgraphviz.ir import Array, Values
from torchgraphviz.ir.dtypes import numpy_dtype, storage_bits
from torchgraphviz.readers.limits import MAX_RANK, DamageError

CURE = "Copy or download it again, or write it again with ExecuTorch."
_SMALLEST_MAPPED = 1 << 20
_MOST_ELEMENTS = 1 << 48


class Span(Struct, frozen=True):
    """Holds no file open, so a graph neither locks its file nor uses up descriptors."""

    path: str
    stamp: tuple[int, int, int]
    """Tells whether the file is still the one that was read."""
    start: int
    length: int
    data: bytes | None = None
    """Stands for the file, where a live program holds the bytes."""

    @property
    def end(self) -> int:
        return self.start + self.length

    def part(self, offset: int, length: int, what: str) -> "Span":
        if offset < 0 or length < 0 or offset + length > self.length:
            raise DamageError(f"{what} lies past the end, as when a file is cut short")
        return Span(self.path, self.stamp, self.start + offset, length, self.data)

    def view(self) -> bytes | memoryview:
        """The bytes. Many are mapped, for as long as the result is kept."""
        if self.data is not None:
            return memoryview(self.data)[self.start : self.end]
        try:
            with open(self.path, "rb") as file:
                if _stamp(os.fstat(file.fileno())) != self.stamp:
                    raise ReadError(f"{self.path} has changed since it was read. Read it again.")
                if self.length < _SMALLEST_MAPPED:
                    file.seek(self.start)
                    return file.read(self.length)
                lead = self.start % mmap.ALLOCATIONGRANULARITY
                size = lead + self.length
                offset = self.start - lead
                mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=offset)
                return memoryview(mapped)[lead:]
        except OSError as error:
            raise ReadError(
                f"Cannot read {self.path}: {error.strerror}. Keep it in place for as long as its "
                "graph is in use."
            ) from error

    def head(self, length: int) -> bytes:
        """The first bytes, padded with zeros so that a header can always be unpacked."""
        return bytes(self.part(0, min(length, self.length), "").view()).ljust(length, b"\0")

    def holding(self, dtype: str | None, shape: Sequence[int]) -> "Span":
        """The bytes at the start that a tensor takes up."""
        return self.part(0, byte_count(dtype, shape), "a tensor's data")


def whole_file(path: str) -> Span:
    status = os.stat(path)
    return Span(os.path.abspath(path), _stamp(status), 0, status.st_size)


def in_memory(data: bytes) -> Span:
    return Span(path="", stamp=(0, 0, 0), start=0, length=len(data), data=data)


def checked_shape(sizes: Sequence[int]) -> tuple[int, ...]:
    is_possible = len(sizes) <= MAX_RANK and min(sizes, default=0) >= 0
    if not is_possible or math.prod(size or 1 for size in sizes) > _MOST_ELEMENTS:
        raise DamageError("a tensor has an impossible shape")
    return tuple(sizes)


def byte_count(dtype: str | None, shape: Sequence[int]) -> int:
    """Rows of int4 values are padded to whole bytes."""
    if dtype == "int4" and shape:
        return math.prod(shape[:-1]) * -(-shape[-1] // 2)
    return math.prod(shape) * (storage_bits(dtype) or 8) // 8


def stored_values(
    span: Span, dtype: str | None, shape: tuple[int, ...], dim_order: Sequence[int] | None = None
) -> Values:
    """`span` has just the tensor's bytes. int4 is XNNPACK's: offset by 8, the low half first."""
    stored_dtype = numpy_dtype("uint8" if dtype == "int4" and shape else dtype or "")
    if stored_dtype is None:
        return Values()
    order = dim_order or range(len(shape))

    def load() -> Array | None:
        try:
            flat = np.frombuffer(span.view(), stored_dtype)
        except ReadError as error:
            warnings.warn(f"Weights are left unread. {error}", TorchGraphvizWarning, stacklevel=2)
            return None
        if dtype == "int4":
            rows = flat.reshape(*shape[:-1], -(-shape[-1] // 2))
            return _unpacked(rows)[..., : shape[-1]]
        return flat.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))

    return Values(load, is_mapped=span.length >= _SMALLEST_MAPPED and dtype != "int4")


def _unpacked(rows: Array) -> Array:
    halves = np.empty((*rows.shape[:-1], 2 * rows.shape[-1]), np.uint8)
    np.bitwise_and(rows, 15, out=halves[..., 0::2])
    np.right_shift(rows, 4, out=halves[..., 1::2])
    halves -= 8
    return halves.view(np.int8)


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino
