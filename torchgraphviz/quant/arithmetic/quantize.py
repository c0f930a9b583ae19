"""Finds `clamp(round(x / s) + zp)`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchgraphviz.ir.dtypes import is_narrow
from torchgraphviz.ir.op import Argument, Op, Ref
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.quant.arithmetic.affine import Affine, whole_bounds
from torchgraphviz.quant.evidence import Evidence, first_argument, ids_in
from torchgraphviz.quant.facts import Conversion, Fact

IN_PLACE = frozenset({"cast", "copy"})
SAME_ORDER = IN_PLACE | {"reshape"}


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
    scale, bounds = _divisor(op, evidence), whole_bounds(clamp)
    scaled, views = evidence.strip(first_argument(op), {"reshape"})
    source, seen = evidence.tensor(scaled), evidence.tensor(first_argument(op))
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
        chain = shifted and replace(shifted, scale=chain.scale)
    elif shift:
        return
    if not chain or not (dtype or _is_undone(results[-1], parameters, evidence)):
        return
    encoding = replace(chain, source=replace(source, dtype=dtype)).encoding(evidence)
    unread = () if encoding.is_static else ids_in(*map(evidence.origin, parameters))
    for step in (last, *tail):
        views += [step] if step.family == "reshape" else []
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
    steps, kept, current = [], 0, op.results[0]
    while (step := evidence.only_reader(current)) and step.family in SAME_ORDER:
        if first_argument(step) != Ref(current) or step.module != op.module:
            break
        steps.append(step)
        current = step.results[0]
        is_in_place = step.family in IN_PLACE and kept == len(steps) - 1
        if is_in_place or evidence.graph.tensor[current].shape == source.shape:
            kept = len(steps)
    return steps[:kept]
