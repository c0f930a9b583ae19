"""Finds `(x @ q) * s`: a product with an integer weight, whose outputs are scaled afterwards."""

from collections.abc import Iterator
from dataclasses import replace

from torchgraphviz.ir.dtypes import is_narrow
from torchgraphviz.ir.families import CONVOLUTIONS, REARRANGING, axes_of
from torchgraphviz.ir.op import Argument, Op, Ref
from torchgraphviz.ir.sizes import element_count
from torchgraphviz.quant.arithmetic.affine import Affine
from torchgraphviz.quant.arithmetic.quantize import IN_PLACE, SAME_ORDER
from torchgraphviz.quant.constants import sizes_of, tiles_of
from torchgraphviz.quant.evidence import Evidence
from torchgraphviz.quant.facts import Conversion, Fact, Stated
from torchgraphviz.quant.subclasses import whole_of
from torchgraphviz.quant.tiles import Tiles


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
    fact = next((written[t.id] for t in passed if t and t.id in written), None)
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
    return bool(
        tiles.numbers.size == 1 and abs(tiles.numbers.item() / summary.scale_max - 1) < 1e-6
    )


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
    tiles, result = tiles_of(factor, evidence), sizes_of(evidence.graph.tensor[op.results[0]])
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
