"""What recognisers report."""

from dataclasses import dataclass
from typing import Literal

from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.tensor import Tensor


@dataclass(frozen=True)
class Conversion:
    """`result` is `source` in another form. A fake quantize goes there and back in one step."""

    direction: Literal["quantize", "dequantize", "fake_quantize", "same"]
    source: str
    result: str
    encoding: Encoding | None = None
    unread: tuple[str, ...] = ()
    """Ids of parameters without known values, which a Q and its DQ must share."""
    through: tuple[str, ...] = ()
    """Ids of the views that lie between the two."""


@dataclass(frozen=True)
class Stated:
    """`tensor` is read under `encoding`: by the op with the name `consumer`, or else by all."""

    tensor: str
    encoding: Encoding
    consumer: str | None = None


@dataclass(frozen=True)
class Unpacked:
    """A stored tensor is really `tensor`, with another dtype, shape or name than it reports."""

    tensor: Tensor


Fact = Conversion | Stated | Unpacked
