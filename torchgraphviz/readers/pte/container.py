"""The outside of a .pte and of its .ptd files: headers, segments, blobs, and whose each byte is.

Both are a flatbuffer, and after it segments that hold the weights and the delegates' blobs.
"""

import os
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from torchgraphviz.errors import ReadError
from torchgraphviz.ir import Array, Values
from torchgraphviz.ir.dtypes import numpy_dtype
from torchgraphviz.ir.graph import Part, PartKind
from torchgraphviz.ir.text import printable, shortened
from torchgraphviz.readers.limits import DamageError, blaming
from torchgraphviz.readers.pte.flatbuffer import Budget, Table, item, root_table
from torchgraphviz.readers.pte.spans import CURE, Span, stored_values, whole_file
from torchgraphviz.readers.raw import Namer, RawNode, RawValue

HASH_KEY = re.compile(r"(?:scale_)?([0-9a-f]{64})")
"""XNNPACK and Vulkan name their data after its SHA-256."""
_MOST_REUSE = 16
_PROGRAM_HEADER = struct.Struct("<4x4s4s4xQQ")
_DATA_HEADER = struct.Struct("<4x4s4s4xQQQ")
_HEADER = struct.Struct("<4x4s2xIIIQ")
_LONGEST_PADDING = 1 << 16


class Claim(NamedTuple):
    """What some bytes are. `key` is that of the value whose data or scales they hold."""

    span: Span
    kind: PartKind
    name: str = ""
    key: str = ""


class DataFile:
    """A .ptd."""

    def __init__(self, path: str) -> None:
        try:
            self.span = span = whole_file(path)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "not a valid path"
            raise ReadError(f"Cannot read {path}: {cause}. Give the path of a .ptd.") from None
        # Opening a pipe would wait for ever.
        head = span.head(_DATA_HEADER.size) if os.path.isfile(path) else bytes(_DATA_HEADER.size)
        version, magic, offset, size, base = _DATA_HEADER.unpack(head)
        if (version, magic) != (b"FT01", b"FH01"):
            raise ReadError(f"{path} is not a .ptd of version FT01. {CURE}")
        with blaming(path, CURE):
            self.index = span.part(0, offset + size, "its index")
            root = root_table(self.index, "data", "FlatTensor", Budget(span.length))
            self.entries: Sequence[Table] = root["named_data"]
            self.named = _by_key(self.entries, _segments(root, span, base))


class Container:
    """A .pte being read. It notes what each range of bytes turns out to be."""

    def __init__(self, path: str, weights: Sequence[str] = ()) -> None:
        self.path = path
        self.span = whole_file(path)
        self.budget = Budget(self.span.length)
        version, magic, size, base = _PROGRAM_HEADER.unpack(self.span.head(_PROGRAM_HEADER.size))
        if version != b"ET12":
            raise ReadError(
                f"{path} has .pte version {version.decode(errors='replace')}, and we read ET12. "
                "Upgrade torchgraphviz, or lower the model with ExecuTorch 1.0 or later."
            )
        if magic != b"eh00":  # a file without segments needs no such header
            size = base = self.span.length
        flatbuffer = self.span.part(0, size, "its program")
        self.program = root_table(flatbuffer, "program", "Program", self.budget)
        self._segments = _segments(self.program, self.span, base)
        self.named = _by_key(self.program["named_data"], self._segments)
        self.claims = [Claim(flatbuffer, "graph", "program")]
        self.data_files: list[DataFile] = []
        """The files that hold something that the program uses."""
        self._given = [DataFile(data_path) for data_path in weights]
        self._keys = count()
        self._unreadable = ""
        self._scale_bytes = 0

    def new_key(self) -> str:
        """A key for a value, which no other in the file has."""
        return str(next(self._keys))

    def weights(
        self,
        span: Span,
        key: str,
        dtype: str | None,
        shape: tuple[int, ...],
        dim_order: Sequence[int] | None = None,
        kind: PartKind = "weights",
    ) -> Values:
        span = span.holding(dtype, shape)
        self.claims.append(Claim(span, kind, key=key))
        return stored_values(span, dtype, shape, dim_order)

    def scales(self, span: Span, key: str, dtype: str, count: int) -> Array:
        """These are read at once, so a file cannot have the same bytes read without end."""
        span = span.holding(dtype, (count,))
        self.claims.append(Claim(span, "scales", key=key))
        self._scale_bytes += span.length
        if self._scale_bytes > _MOST_REUSE * sum(file.length for file in self.files):
            raise DamageError(f"its scales come to over {_MOST_REUSE} times its length")
        return np.frombuffer(span.view(), numpy_dtype(dtype))

    @property
    def files(self) -> list[Span]:
        return [self.span, *(file.span for file in self.data_files)]

    def constant(self, index: int) -> Span:
        """The bytes from where a constant starts, to the end of what holds it."""
        if self._constant_offsets[1]:
            return self._in_segment(*self._constant_offsets, index)
        storage: Span = item(self._inline_constants, index, "constant")["storage"]
        return storage

    def initial_state(self, segment: int, index: int) -> Span:
        return self._in_segment(*item(self._state_offsets, segment, "segment of state"), index)

    def blob(self, delegate: Table) -> Span:
        reference = delegate.required("processed")
        if reference["location"] == "SEGMENT":
            return item(self._segments, reference["index"], "segment")
        data: Span = item(self._inline_blobs, reference["index"], "delegate")["data"]
        return data

    def by_key(self, key: str, size: int) -> Span:
        if key in self.named:
            return self.named[key]
        holders = [file for file in self._given if key in file.named]
        holders = holders or [file for file in self._beside if key in file.named]
        shown = printable(shortened(key, 40))
        if not holders:
            raise ReadError(
                f"{self.path} keeps the data of {shown!r} in a .ptd, and none beside it holds that."
                f"{self._unreadable} Put its .ptd in the same folder, or name it with --weights."
            )
        # Under a weight's name, two files may hold different models or checkpoints.
        if len(holders) > 1 and not HASH_KEY.fullmatch(key):
            names = " and ".join(os.path.basename(file.span.path) for file in holders[:2])
            raise ReadError(
                f"{names} both hold {shown!r}, which {self.path} needs. "
                "Name the right one alone with --weights."
            )
        if (found := holders[0].named[key]).length != size:
            raise ReadError(
                f"{found.path} holds {found.length:,} bytes for {shown!r}, and {self.path} needs "
                f"{size:,}. Use the .ptd that was written with it."
            )
        if holders[0] not in self.data_files:
            self.data_files.append(holders[0])
        return found

    @cached_property
    def _beside(self) -> list[DataFile]:
        folder = os.path.dirname(self.path)
        found = []
        for name in sorted(os.listdir(folder or ".")):
            if name.endswith(".ptd"):
                try:
                    found.append(DataFile(os.path.join(folder, name)))
                except ReadError:  # it matters only if a key is then missing
                    self._unreadable = f" {name} is damaged or cut short."
        return found

    @cached_property
    def _constant_offsets(self) -> tuple[int, Sequence[int]]:
        table = self.program["constant_segment"]
        return (table["segment_index"], table["offsets"]) if table else (0, ())

    @cached_property
    def _state_offsets(self) -> list[tuple[int, Sequence[int]]]:
        return [(t["segment_index"], t["offsets"]) for t in self.program["mutable_data_segments"]]

    @cached_property
    def _inline_constants(self) -> Sequence[Table]:
        return tuple(self.program["constant_buffer"])

    @cached_property
    def _inline_blobs(self) -> Sequence[Table]:
        return tuple(self.program["backend_delegate_data"])

    def _in_segment(self, segment: int, offsets: Sequence[int], index: int) -> Span:
        whole = item(self._segments, segment, "segment")
        offset = item(offsets, index, "constant")
        return whole.part(offset, whole.length - offset, "a constant")


def _segments(root: Table, file: Span, base: int) -> list[Span]:
    extents = [(segment["offset"], segment["size"]) for segment in root["segments"]]
    # An empty segment may be placed after padding that was never written.
    return [file.part(size and base + offset, size, "a segment") for offset, size in extents]


def _by_key(entries: Sequence[Table], segments: Sequence[Span]) -> dict[str, Span]:
    found = {entry["key"]: item(segments, entry["segment_index"], "segment") for entry in entries}
    if len(found) < len(entries):
        raise DamageError("two pieces of data have one key")
    return found


class Blob(NamedTuple):
    span: Span
    argument_count: int
    """How many the call has: its inputs, then its outputs."""
    container: Container
    name: Namer


class BlobGraph(NamedTuple):
    inputs: list[tuple[int, RawValue]]
    """Each with its position among the call's arguments, of which a blob may ignore some."""
    nodes: list[RawNode]
    outputs: list[RawValue]
    """One for each of the call's last arguments."""
    converts: bool = False
    """The backend converts what crosses its edge, so the dtypes on the two sides may differ."""


def split_blob(blob: Span, magic: bytes) -> tuple[Span, Span]:
    """The flatbuffer and the constants of an XNNPACK or Vulkan blob."""
    found, offset, size, start, length = _HEADER.unpack(blob.head(_HEADER.size))
    if found != magic:  # early blobs are a bare flatbuffer
        return blob, blob.part(0, 0, "")
    graph = blob.part(offset, size, "a delegate's graph")
    return graph, blob.part(start, length, "a delegate's data")


def parts_of(file: Span, claims: Sequence[Claim], ids: Mapping[str, str]) -> Iterator[Part]:
    """A byte belongs to the innermost claim on it: a weight, say, in a blob in the flatbuffer.

    Of claims on the very same bytes, the first gives the kind. `ids` gives tensor ids by key.
    """
    same = defaultdict(list)
    for claim in claims:
        if claim.span.path == file.path and claim.span.length:
            same[claim.span.start, claim.span.end].append(claim)
    totals: Counter[Part] = Counter()
    name = os.path.basename(file.path)
    open_parts = [(file.length, Part(name, "padding", 0))]
    position = 0
    for start, end in [*sorted(same, key=lambda ends: (ends[0], -ends[1])), (file.length,) * 2]:
        while position < start:
            stop, part = open_parts[-1]
            step = max(min(stop, start) - position, 0)
            is_gap = part.kind == "padding" and step > _LONGEST_PADDING
            totals[Part(name, "other data", 0, "never referred to") if is_gap else part] += step
            position += step
            if stop <= position and len(open_parts) > 1:
                open_parts.pop()
        if found := same.get((start, end)):
            tensors = tuple(dict.fromkeys(ids[claim.key] for claim in found if claim.key in ids))
            open_parts.append((end, Part(name, found[0].kind, 0, found[0].name, tensors)))
    return (replace(part, bytes=size) for part, size in totals.items() if size)
