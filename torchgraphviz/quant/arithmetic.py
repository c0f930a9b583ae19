"""Quantization that is spelled as arithmetic, by hand or by a decomposition.

Only what is proved counts: `clamp(round(x / s) + zp)`, `(q - zp) * s` in any order, and
`(x @ q) * s`. Other ops stay in view, and the weights that they read are marked as unreadable.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile

from msgspec.structs import replace

from torchgraphviz.ir import Argument, Op, Ref, Tensor, element_count, is_real
from torchgraphviz.ir.dtypes import is_narrow
from torchgraphviz.ir.families import (
    CONVERSIONS,
    CONVOLUTIONS,
    KEEPS_VALUES,
    LAYERS,
    PRODUCTS,
    REARRANGING,
    axes_of,
)
from torchgraphviz.quant.affine import ARITHMETIC, Affine, after, whole_bounds
from torchgraphviz.quant.constants import Tiles, sizes_of, tiles_of
from torchgraphviz.quant.evidence import Conversion, Evidence, Fact, Stated, first_argument, ids_in
from torchgraphviz.quant.integers import is_mask
from torchgraphviz.quant.parameters import whole_of

IN_PLACE = frozenset({"cast", "copy"})
SAME_ORDER = IN_PLACE | {"reshape"}
_LEAVES_WHOLE = KEEPS_VALUES | LAYERS | CONVERSIONS | {"concat"}
_WEIGHT_DTYPES = ("int16", "uint16", "int32")
_SAME_SCALE = 1e-6
"""Two scales within this share of each other differ only by float32's rounding."""


def quantizes(evidence: Evidence) -> Iterator[Fact]:
    for op in evidence.graph.ops:
        if op.family in ("clamp", "round") and op.results:
            yield from _quantize(op, evidence)


def _quantize(last: Op, evidence: Evidence) -> Iterator[Fact]:
    steps: dict[str, Op] = {}
    op: Op | None = last
    while op and op.family in ("clamp", "round", "add") and op.family not in steps:
        steps[op.family] = op
        op = evidence.producer(evidence.strip(first_argument(op), IN_PLACE)[0])
    clamp, shift = steps.get("clamp"), steps.get("add")
    # A zero point that is added after the clamp would move its limits.
    if not (op and clamp and "round" in steps) or list(steps)[1:] == ["add", "clamp"]:
        return
    scale = _divisor(op, evidence)
    bounds = whole_bounds(clamp)
    scaled, views = evidence.strip(first_argument(op), {"reshape"})
    source = evidence.tensor(scaled)
    seen = evidence.tensor(first_argument(op))
    if scale is None or not (bounds and source and seen):
        return
    if len(seen.shape or ()) < len(source.shape or ()):
        source, views = seen, []  # Only a view that splits axes into groups is part of it.
    tail = steps_after(last, source, evidence)
    results = [evidence.graph.tensor[step.results[0]] for step in (last, *tail)]
    dtype = next((result.dtype for result in results if is_narrow(result.dtype)), None)
    parameters = scale, shift.arguments.get("other") if shift else None
    chain = Affine(source, source.id, tuple(views), bounds=bounds).scaled(scale, evidence)
    if chain and shift and shift.arguments.get("alpha", 1) == 1:
        shifted = replace(chain, scale=None).shifted(parameters[1], evidence, times=-1)
        chain = replace(shifted, scale=chain.scale) if shifted else None
    elif shift:
        return
    if not chain or not (dtype or _is_undone(results[-1], parameters, evidence)):
        return
    encoding = replace(chain, source=replace(source, dtype=dtype)).encoding(evidence)
    unread = () if encoding.is_static else ids_in(*map(evidence.origin, parameters))
    for step in (last, *tail):
        if step.family == "reshape":
            views.append(step)
        through = tuple(view.id for view in views)
        yield Conversion("quantize", source.id, step.results[0], encoding, unread, through)


def _divisor(op: Op, evidence: Evidence) -> Argument:
    """`s` from `x / s` or `x * (1.0 / s)`."""
    other = op.arguments.get("other")
    if op.family == "div":
        return None if op.arguments.get("rounding_mode") else other
    if op.family != "mul":
        return None
    if isinstance(other, int | float):
        return 1 / other if other else None
    inverse = evidence.producer(other)
    if inverse and inverse.family == "mul" and inverse.arguments.get("other") == 1:
        inverse = evidence.producer(first_argument(inverse))
    return first_argument(inverse) if inverse and inverse.family == "reciprocal" else None


def _is_undone(result: Tensor, parameters: Sequence[Argument], evidence: Evidence) -> bool:
    """Whether the next step takes the zero point off again, or puts the scale back."""
    scale, zero_point = map(evidence.origin, parameters)
    wanted = ("mul", scale) if zero_point is None else ("sub", zero_point)
    readers = evidence.final_readers(result.id)
    return any((op.family, evidence.origin(op.arguments.get("other"))) == wanted for op in readers)


def steps_after(op: Op, source: Tensor, evidence: Evidence) -> list[Op]:
    """The casts after a conversion, and the views that give it back the shape of its source."""
    steps = []
    kept = 0
    current = op.results[0]
    while (step := evidence.only_reader(current)) and step.family in SAME_ORDER:
        if first_argument(step) != Ref(current) or step.module != op.module:
            break
        steps.append(step)
        current = step.results[0]
        is_in_place = step.family in IN_PLACE and kept == len(steps) - 1
        if is_in_place or evidence.graph.tensor[current].shape == source.shape:
            kept = len(steps)
    return steps[:kept]


def dequantizes(evidence: Evidence, known: Collection[Fact]) -> Iterator[Fact]:
    """`known` has the quantizes whose results may be what is dequantized."""
    graph = evidence.graph
    written = {
        f.result: f for f in known if isinstance(f, Conversion) and f.direction == "quantize"
    }
    chains, continued = _chains(evidence, written)
    if not chains:
        return
    for op in graph.ops:
        if op.family in PRODUCTS and op.results:
            yield from scaled_product(op, chains, evidence, written)
        chain = chains.get(op.results[0]) if op.family in ARITHMETIC and op.results else None
        if chain and chain.scale and not _only_continues(op.results[0], continued, evidence):
            yield from _dequantize(op, chain, evidence, written.get(chain.start))


def _chains(
    evidence: Evidence, written: dict[str, Conversion]
) -> tuple[dict[str, Affine], set[str]]:
    """The chain that ends in each tensor, and the ids of the ops that continue one."""
    graph = evidence.graph
    continued = set()
    chains = {
        tensor.id: Affine(tensor, tensor.id)
        for tensor in graph.tensors
        if _is_stored_integers(tensor, evidence)
    }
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
        encoding = written.encoding or encoding
        unread = written.unread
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
    has_stored_terms = sum(isinstance(parameter, Ref) for parameter in chain.parameters) > 1
    return is_narrow(chain.source.dtype) and (has_stored_terms or not is_mask(chain.source))


def scaled_product(
    op: Op, chains: dict[str, Affine], evidence: Evidence, written: dict[str, Conversion]
) -> Iterator[Fact]:
    weight = op.argument("weight")
    if not isinstance(weight, Ref) or (chain := chains.get(weight.id)) is None:
        return
    # The factor would scale a bias too, and a kernel with scales of its own needs none.
    if chain.scale or chain.start not in evidence.static or op.argument("bias") or op.spec.scales:
        return
    if (found := _scale_after(op, chain, evidence, written)) is None:
        return
    before, step, factor = found
    if (scale := _along_outputs(factor, op, weight, chain, evidence)) is None:
        return
    stored = evidence.tensor(evidence.origin(factor))
    parameters = (*chain.parameters, factor)
    chain = replace(
        chain, scale=scale, scale_dtype=stored.dtype if stored else None, parameters=parameters
    )
    encoding = chain.encoding(evidence)
    if chain.zero_point:
        through = tuple(view.id for view in chain.views)
        yield Conversion("dequantize", chain.start, weight.id, encoding, (), through)
    else:
        yield Stated(whole_of(chain.source, evidence).id, encoding)
    yield Conversion("same", before, step.results[0])


def _scale_after(
    op: Op, chain: Affine, evidence: Evidence, written: dict[str, Conversion]
) -> tuple[str, Op, Argument] | None:
    """The multiplication by the weight's scale, with its two operands."""
    # If the input is integers too, its scale is among the factors, and must be told apart.
    raw, steps = evidence.strip(op.argument("input"), REARRANGING | {"add", "sub"})
    passed = [evidence.tensor(raw), *(evidence.graph.tensor[step.results[0]] for step in steps)]
    owes_input_scale = any(tensor and is_narrow(tensor.dtype) for tensor in passed)
    fact = next((written[tensor.id] for tensor in passed if tensor and tensor.id in written), None)
    current, found = op.results[0], None
    while (found is None or owes_input_scale) and (step := evidence.only_reader(current)):
        others = [value for value in list(step.arguments.values())[:2] if value != Ref(current)]
        if step.family == "mul" and others:
            if owes_input_scale and _is_scale_of(fact, others[0], evidence):
                owes_input_scale = False
            elif found is None and not evidence.varies(others[0]):
                found = current, step, others[0]
            else:
                return None
        elif step.family not in IN_PLACE and not _undoes_shift(step, chain, evidence):
            return None
        current = step.results[0]
    return None if owes_input_scale else found


def _is_scale_of(fact: Conversion | None, factor: Argument, evidence: Evidence) -> bool:
    if evidence.varies(factor):
        return True
    summary = fact.encoding.summary if fact and fact.encoding else None
    tiles = tiles_of(factor, evidence)
    if summary is None or tiles is None or tiles.numbers is None:
        return False
    if tiles.numbers.size != 1:
        return False
    return bool(abs(tiles.numbers.item() / summary.scale_max - 1) < _SAME_SCALE)


def _undoes_shift(step: Op, chain: Affine, evidence: Evidence) -> bool:
    """An integer kernel takes off the input's zero point times the sums of the weight."""
    term = evidence.producer(evidence.strip(step.arguments.get("other"), SAME_ORDER)[0])
    factors = list(term.arguments.values())[:2] if term and term.family == "mul" else []
    summed = (evidence.strip(factor, REARRANGING | {"sum"})[0] for factor in factors)
    return step.family == "sub" and Ref(chain.start) in summed


def _along_outputs(
    factor: Argument, op: Op, weight: Ref, chain: Affine, evidence: Evidence
) -> Tiles | None:
    """A factor on the result as a scale of the stored weight, if it follows only the channels."""
    tiles = tiles_of(factor, evidence)
    result = sizes_of(evidence.graph.tensor[op.results[0]])
    shape = sizes_of(evidence.graph.tensor[weight.id])
    if not (tiles and result and shape) or (tiles := tiles.broadcast(result)) is None:
        return None
    channels = tiles.counts[1 if op.family in CONVOLUTIONS else -1]
    outputs = axes_of("O", op.spec.weight_layout or "", len(shape))
    if element_count(tiles.counts) != channels or not outputs or shape[outputs[0]] % channels:
        return None
    counts = tuple(channels if axis == outputs[0] else 1 for axis in range(len(shape)))
    numbers = None if tiles.numbers is None else tiles.numbers.reshape(counts)
    return chain.as_stored(Tiles(shape, counts, numbers), evidence)
