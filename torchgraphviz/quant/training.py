"""Sees a convolution and its batch norm in training as the one layer that conversion will make.

`prepare_qat_pt2e` imitates the folding of the norm, with a factor of gamma / sqrt(variance + eps):

    convolution(x, fake_quantize(weight * factor), zeros_like(bias)) / factor + bias → batch_norm

Here the weight and the bias get their folded values, and all but the convolution is hidden.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from torchgraphviz.ir import Argument, Array, Op, Operand, Ref, Tensor, Values, widened
from torchgraphviz.ir.families import CONVOLUTIONS
from torchgraphviz.ir.weights import FoldedNorm, folded_norm
from torchgraphviz.quant.evidence import Conversion, Evidence, Fact, Unpacked, first_argument

BATCH_COUNT = "num_batches_tracked"


class _Scaffolding(NamedTuple):
    convolution: Op
    scaling: Op
    """It multiplies the weight by the factor."""
    after: list[Op]
    """The division by the factor, the addition of any bias, and the batch norm."""
    epsilon: Argument


def folded_norms(evidence: Evidence) -> Iterator[Fact]:
    for op in evidence.graph.ops:
        if op.kind == "batch_norm" and (found := _scaffolding_before(op, evidence)):
            yield from _facts(found, evidence)


def _scaffolding_before(norm: Op, evidence: Evidence) -> _Scaffolding | None:
    def maker(argument: Argument, family: str) -> Op | None:
        op = evidence.producer(argument)
        return op if op and op.family == family else None

    def factor_of(op: Op) -> Op | None:
        return maker(evidence.origin(op.arguments.get("other")), "div")

    adding = maker(first_argument(norm), "add")
    dividing = maker(first_argument(adding or norm), "div")
    factor = factor_of(dividing) if dividing else None
    if not (dividing and factor and first_argument(factor) == norm.arguments.get("weight")):
        return None
    root = maker(factor.arguments.get("other"), "sqrt")
    variance = maker(first_argument(root), "add") if root else None
    convolution = evidence.producer(first_argument(dividing))
    if not (variance and convolution and convolution.family in CONVOLUTIONS):
        return None
    rounding = maker(convolution.argument("weight"), "fake_quantize")
    scaling = maker(first_argument(rounding), "mul") if rounding else None
    weight = evidence.tensor(first_argument(scaling)) if scaling else None
    if not (scaling and weight and weight.is_stored and factor_of(scaling) is factor):
        return None
    if first_argument(variance) != norm.arguments.get("running_var"):
        return None
    after = [op for op in (dividing, adding, norm) if op]
    # A tensor that something else reads too cannot stand for its folded form.
    inner = [weight.id, convolution.id, *(op.id for op in after[:-1])]
    if not all(map(evidence.only_reader, inner)):
        return None
    return _Scaffolding(convolution, scaling, after, variance.arguments.get("other"))


def _facts(found: _Scaffolding, evidence: Evidence) -> Iterator[Fact]:
    convolution, norm = found.convolution, found.after[-1]
    operands = tuple(Operand(name, id) for name, id in norm.references())
    norm = replace(norm, operands=operands, arguments={**norm.arguments, "eps": found.epsilon})

    def folded(tensor: Tensor, fold: Callable[[FoldedNorm, Array], Array | None]) -> Unpacked:
        def load() -> Array | None:
            numbers = folded_norm(norm, evidence.graph)
            values = tensor.load()
            result = None if numbers is None or values is None else fold(numbers, widened(values))
            return None if result is None else result.astype("float32")

        return Unpacked(replace(tensor, values=Values(load)))

    if weight := evidence.tensor(first_argument(found.scaling)):
        yield folded(weight, lambda numbers, values: numbers.weight(values, convolution))
        yield Conversion("same", weight.id, found.scaling.id)
    zeros = evidence.producer(evidence.strip(convolution.argument("bias"), ("fake_quantize",))[0])
    if zeros and zeros.family == "zeros" and (bias := evidence.tensor(first_argument(zeros))):
        yield folded(bias, FoldedNorm.bias)
        yield Conversion("same", bias.id, zeros.id)
    for op in found.after:
        yield Conversion("same", convolution.id, op.id)
    yield from _batch_counter(norm, evidence)


def _batch_counter(norm: Op, evidence: Evidence) -> Iterator[Fact]:
    """Conversion drops the `count += 1` of a BatchNorm2d, unless a quantizer has rewritten it."""
    variance = norm.arguments["running_var"]
    assert isinstance(variance, Ref)
    tensors = evidence.graph.tensor
    if len(tensors[norm.results[0]].shape or ()) != 4:
        return
    name = tensors[variance.id].name.replace("running_var", BATCH_COUNT)
    for count in (id for id in evidence.mutated if tensors[id].name == name):
        for op in evidence.readers(count):
            if op.results and op.arguments.get("other") == 1:
                yield Conversion("same", count, op.id)
