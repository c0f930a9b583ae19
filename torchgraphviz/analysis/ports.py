"""What an application hands to each method and gets back, and the scale of each."""

from typing import Literal

from msgspec import Struct

from torchgraphviz.ir import Encoding, Graph, Tensor, is_real
from torchgraphviz.ir.flow import read_as


class Port(Struct, frozen=True):
    method: str
    role: Literal["input", "output", "state"]
    index: int
    """Among the method's ports of that role."""
    name: str
    tensor: Tensor | None
    """As it crosses the edge of the program. None for an output that is a literal."""
    encodings: tuple[Encoding, ...]
    """Integers have the one that they are stored in, and floats those that they are rounded to.

    Of floats, those that they are rounded to.
    """

    @property
    def is_float(self) -> bool:
        return self.tensor is not None and is_real(self.tensor.dtype)

    @property
    def encoding(self) -> Encoding | None:
        """Its one encoding, if that has scales that are fixed and known."""
        if len(self.encodings) != 1 or self.encodings[0].is_off:
            return None
        return self.encodings[0] if self.encodings[0].is_static else None


def ports_of(graph: Graph, method: str) -> list[Port]:
    ports = [
        Port(method, "input", index, tensor.name, tensor, _held(tensor))
        for index, tensor in enumerate(graph.inputs_of(method))
    ]
    for index, output in enumerate(graph.outputs_of(method)):
        encoding = read_as(output.operand, graph) if output.operand else None
        returned = graph.tensor[output.tensor] if output.tensor else None
        encodings = (encoding,) if encoding else ()
        ports.append(Port(method, "output", index, output.name, returned, encodings))
    states = (
        tensor
        for tensor in graph.tensors
        if tensor.role == "state" and graph.method_of(tensor) == method
    )
    for index, tensor in enumerate(states):
        ports.append(Port(method, "state", index, tensor.name, tensor, _held(tensor)))
    return ports


def _held(tensor: Tensor) -> tuple[Encoding, ...]:
    """Stored integers that are rounded anew have further encodings, which are not the port's."""
    return tensor.encodings if is_real(tensor.dtype) else tensor.encodings[:1]
