"""The chain of nodes behind each encoding: float values, stored numbers, and restored values.

Folding hides these nodes, and a run needs them back, to watch or to switch off a rounding.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from torchgraphviz.ir import Encoding, Graph, is_real
from torchgraphviz.quant.evidence import Conversion, Fact, Stated


class Rounding(Struct, eq=False):
    """One tensor under one encoding. All ids but `tensor` may be those of folded nodes."""

    tensor: str
    written: Encoding
    read: Encoding
    """Differs from `written` where a DQ disagrees with its Q."""
    source: str | None
    """The float values. None for a weight that is stored quantized."""
    stored: list[str] = field(default_factory=list)
    """Where the stored numbers are, in the source's order."""
    restored: list[str] = field(default_factory=list)
    """Where they are dequantized, in the source's order."""
    parameters: tuple[str, ...] = ()
    """The scale and zero point, if a run computes them."""
    is_simulated: bool = False
    """The graph only observes or marks the tensor, so we round it as converting would."""


def roundings_in(graph: Graph, facts: Sequence[Fact]) -> Iterator[Rounding]:
    """`graph` is the folded one, and `facts` are those that it was folded by."""
    roots: dict[str, str] = {}
    unpacked: dict[str, list[str]] = defaultdict(list)
    writers: dict[str, Rounding] = {}
    known_roundings: dict[object, Rounding] = {}

    def known(rounding: Rounding) -> Rounding:
        key = rounding.tensor, rounding.written, rounding.read, rounding.source, rounding.parameters
        return known_roundings.setdefault(key, rounding)

    for fact in facts:
        if isinstance(fact, Stated):
            stated = Rounding(fact.tensor, fact.encoding, fact.encoding, source=fact.tensor)
            if fact.consumer is None:
                yield replace(stated, restored=[fact.tensor], is_simulated=True)
            else:
                known(stated)
        if not isinstance(fact, Conversion):
            continue
        root = roots[fact.result] = roots.get(fact.source, fact.source)
        op = graph.producer(fact.result)
        encoding = fact.encoding
        is_in_order = all(graph.op[id].family != "transpose" for id in fact.through)
        result = [fact.result] if is_in_order else []
        if encoding is None:
            if op and op.family == "unpack":
                unpacked[root].append(fact.result)
        elif fact.direction == "quantize":
            writer = known(Rounding(root, encoding, encoding, fact.source, parameters=fact.unread))
            writer.stored += result
            writers[fact.result] = writer
        elif fact.direction == "fake_quantize":
            fake = known(Rounding(root, encoding, encoding, fact.source, parameters=fact.unread))
            fake.restored += result
        elif fact.source in writers:
            writer = writers[fact.source]
            read = encoding if encoding.is_static else writer.read
            reader = known(replace(writer, read=read, restored=[]))
            if fact.source in writer.stored:
                reader.restored += result
        elif _is_stored_quantized(root, graph):
            known(Rounding(root, encoding, encoding, source=None)).restored.extend(result)
    for tensor in graph.tensors:
        if _is_stored_quantized(tensor.id, graph):
            for encoding in tensor.encodings:
                weight = known(Rounding(tensor.id, encoding, encoding, source=None))
                weight.stored = unpacked.get(tensor.id, [tensor.id])
    yield from known_roundings.values()


def _is_stored_quantized(id: str, graph: Graph) -> bool:
    tensor = graph.tensor[id]
    is_fixed = tensor.is_stored and tensor.role != "state"
    is_subclass = tensor.values is not None and tensor.values.subclass is not None
    return is_fixed and (is_subclass or not is_real(tensor.dtype))
