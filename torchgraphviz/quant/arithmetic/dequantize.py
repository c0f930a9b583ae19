"""Finds the chains of arithmetic that turn stored integers into real values."""

from collections.abc import Collection, Iterator
from itertools import takewhile

from torchgraphviz.ir.dtypes import is_narrow, is_real
from torchgraphviz.ir.families import CONVERSIONS, KEEPS_VALUES, LAYERS, PRODUCTS, REARRANGING
from torchgraphviz.ir.op import Argument, Op, Ref
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.quant.arithmetic.affine import ARITHMETIC, Affine, after, whole_bounds
from torchgraphviz.quant.arithmetic.products import scaled_product
from torchgraphviz.quant.arithmetic.quantize import IN_PLACE, steps_after
from torchgraphviz.quant.evidence import Evidence, ids_in
from torchgraphviz.quant.facts import Conversion, Fact
from torchgraphviz.quant.integers import is_mask
from torchgraphviz.quant.subclasses import whole_of

_LEAVES_WHOLE = KEEPS_VALUES | LAYERS | CONVERSIONS | {"concat"}
_WEIGHT_DTYPES = ("int16", "uint16", "int32")


def dequantizes(evidence: Evidence, known: Collection[Fact]) -> Iterator[Fact]:
    """`known` has the quantizes whose results may be what is dequantized."""
    graph = evidence.graph
    written = {
        f.result: f for f in known if isinstance(f, Conversion) and f.direction == "quantize"
    }
    chains, continued = _chains(evidence, written)
    for op in graph.ops if chains else ():
        if op.family in PRODUCTS and op.results:
            yield from scaled_product(op, chains, evidence, written)
        chain = chains.get(op.results[0]) if op.family in ARITHMETIC and op.results else None
        if chain and chain.scale and not _only_continues(op.results[0], continued, evidence):
            yield from _dequantize(op, chain, evidence, written.get(chain.start))


def _chains(
    evidence: Evidence, written: dict[str, Conversion]
) -> tuple[dict[str, Affine], set[str]]:
    """The chain that ends in each tensor, and the ids of the ops that continue one."""
    graph, continued = evidence.graph, set()
    chains = {t.id: Affine(t, t.id) for t in graph.tensors if _is_stored_integers(t, evidence)}
    for id, fact in written.items():
        views = tuple(graph.op[view] for view in fact.through)
        chains[id] = Affine(graph.tensor[fact.source], id, views)
    for op in graph.ops:
        if not op.results or (result := op.results[0]) in chains:
            continue
        for _, id in evidence.references[op.id]:
            chain = chains.get(id)
            # What follows the scale of an activation is the model's own arithmetic.
            if chain is None or (chain.scale and chain.start not in evidence.static):
                continue
            found = after(op, id, chain, evidence)
            if found and all(_is_parameter(p, found, evidence, written) for p in found.parameters):
                chains[result] = found
                continued.add(op.id)
                break
        else:
            # The reference representation clamps the integers that it is about to dequantize.
            tensor = graph.tensor[result]
            if op.family == "clamp" and is_narrow(tensor.dtype) and (bounds := whole_bounds(op)):
                chains[result] = Affine(tensor, result, bounds=bounds)
    return chains, continued


def _is_stored_integers(tensor: Tensor, evidence: Evidence) -> bool:
    if not tensor.shape or not (is_narrow(tensor.dtype) or tensor.dtype in _WEIGHT_DTYPES):
        return False
    return _is_stored(tensor, evidence)


def _is_stored(tensor: Tensor, evidence: Evidence) -> bool:
    """A cache that has just been written to is still the cache."""
    holder = evidence.tensor(evidence.strip(Ref(tensor.id), {"write"})[0]) or tensor
    return whole_of(holder, evidence).is_stored


def _is_parameter(
    argument: Argument, chain: Affine, evidence: Evidence, written: dict[str, Conversion]
) -> bool:
    """A constant; or for integers that change, their own state or what quantized them."""
    tensor = evidence.tensor(evidence.origin(argument))
    if tensor is None or not evidence.varies(argument):
        return True
    if chain.start in written:
        return tensor.id in written[chain.start].unread
    return _is_stored(tensor, evidence) and chain.start not in evidence.static


def _only_continues(id: str, continued: set[str], evidence: Evidence) -> bool:
    """Whether every use of a tensor leads to more arithmetic of a chain."""
    readers = evidence.readers(id)
    if id in evidence.returned or not readers:
        return False
    return all(
        _only_continues(op.results[0], continued, evidence)
        if op.family in REARRANGING and op.results
        else op.id in continued
        for op in readers
    )


def _dequantize(
    op: Op, chain: Affine, evidence: Evidence, written: Conversion | None
) -> Iterator[Fact]:
    is_transposed = any(view.family == "transpose" for view in chain.views)
    tail = steps_after(op, chain.source, evidence)
    if is_transposed:
        tail = list(takewhile(lambda step: step.family in IN_PLACE, tail))
    result = evidence.graph.tensor[(op, *tail)[-1].results[0]]
    is_rearranged = is_transposed or result.shape != chain.source.shape
    is_weight = not written and chain.start in evidence.static
    if not is_real(result.dtype) or (is_rearranged and not is_weight):
        return
    if is_weight and not _is_proved(chain, result, evidence):
        return
    encoding = chain.encoding(evidence, written.encoding if written else None)
    unread = () if encoding.is_static else ids_in(*map(evidence.origin, chain.parameters))
    if written and not encoding.is_static and set(unread) == set(written.unread):
        encoding, unread = written.encoding or encoding, written.unread
    elif written and encoding != written.encoding and not chain.zero_point:
        return  # A lone factor that is not the scale may as well be the model's own.
    through = tuple(view.id for view in chain.views) if is_rearranged else ()
    yield Conversion("dequantize", chain.start, result.id, encoding, unread, through)


def _is_proved(chain: Affine, result: Tensor, evidence: Evidence) -> bool:
    """Whether the chain is all that happens to a weight, and is not that of a mask or an index."""
    readers = evidence.final_readers(result.id)
    if any(op.id in evidence.static and op.family not in _LEAVES_WHOLE for op in readers):
        return False
    if any(op.family in LAYERS for op in readers):
        return True
    has_stored_terms = sum(isinstance(each, Ref) for each in chain.parameters) > 1
    return is_narrow(chain.source.dtype) and (has_stored_terms or not is_mask(chain.source))
