"""What the reader of a backend's blob is given, and what it gives back."""

import struct
from typing import NamedTuple

from torchgraphviz.readers.pte.container import Container
from torchgraphviz.readers.pte.spans import Span
from torchgraphviz.readers.pte.wiring import Namer
from torchgraphviz.readers.raw import RawNode, RawValue

_HEADER = struct.Struct("<4x4s2xIIIQ")


class Blob(NamedTuple):
    span: Span
    argument_count: int
    """Of the call: its inputs, then its outputs."""
    container: Container
    name: Namer


class Opened(NamedTuple):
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
