"""What the rules look at, and the form of their answers."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from torchgraphviz.ir import Array, Encoding, Graph, Op, Operand, Severity, Tensor
from torchgraphviz.ir.encoding import ScaleSummary, have_same_scales
from torchgraphviz.ir.families import PRODUCTS
from torchgraphviz.ir.measured import Figures, TensorError
from torchgraphviz.ir.sharing import SharedScales, maskable
from torchgraphviz.ir.text import listed
from torchgraphviz.ir.weights import stored_axis

_CHANNELS_NAMED = 4


class CannotCheck(Exception):
    """A rule lacks the numbers that it needs."""


class Fault(NamedTuple):
    """`seen` has no full stop, since a card shows it alone."""

    severity: Severity
    seen: str
    advice: str


class Answer(NamedTuple):
    """`fault` is None where the rule could not run."""

    id: str
    fault: Fault | None


class Encoded(NamedTuple):
    tensor: Tensor
    encoding: Encoding


class Context:
    def __init__(self, graph: Graph, measurement: Figures | None) -> None:
        self.graph, self.measurement = graph, measurement
        self.ops = [op for op in graph.ops if op.role in ("compute", "layout") and op.results]

    @cached_property
    def encodings(self) -> list[Encoded]:
        """Each tensor under each encoding. Of those that share a scale, only the first."""
        shared = SharedScales(self.graph)
        every = (
            Encoded(tensor, encoding)
            for tensor in self.graph.tensors
            for encoding in tensor.encodings
        )
        return [e for e in every if shared.first(e.tensor.id, e.encoding)[0] == e.tensor.id]

    @cached_property
    def layers(self) -> list["Layer"]:
        return list(_layers(self))

    @cached_property
    def maskable(self) -> set[str]:
        return maskable(self.graph)

    @cached_property
    def has_static_activations(self) -> bool:
        return any(
            encoding.scheme != "dynamic" and not tensor.is_weight
            for tensor, encoding in self.encodings
        )

    @cached_property
    def quantizes_activation_products(self) -> bool:
        """Whether some product of two activations is quantized, so that any could be."""
        tensors = self.graph.tensor
        return any(
            op.family in PRODUCTS
            and op.precision == "quantized"
            and not any(tensors[factor.tensor].is_static for factor in op.factors)
            for op in self.ops
        )

    @cached_property
    def is_prepared(self) -> bool:
        """Whether it only observes or imitates quantization, and is yet to be converted."""
        return any(op.family == "fake_quantize" for op in self.graph.ops)

    @cached_property
    def _observed(self) -> dict[str, TensorError]:
        is_real = self.measurement and not self.measurement.is_random
        return (
            {error.id: error for error in self.measurement.tensors}
            if self.measurement and is_real
            else {}
        )

    def observed_range(self, id: str) -> tuple[float, float] | None:
        """What real data showed. Random data says nothing about a model's ranges."""
        seen = self._observed.get(id)
        if seen is None or seen.observed_min is None or seen.observed_max is None:
            return None
        return seen.observed_min, seen.observed_max

    def has_values(self, tensor: Tensor) -> bool:
        """Lets a rule go on without a tensor's values.

        In a snapshot it stops the rule instead, whose answer from the real values was recorded.
        """
        if tensor.peek() is not None:
            return True
        if self.graph.record and tensor.is_stored:
            raise CannotCheck
        return False


Rule = Callable[[Context], Iterable[Answer]]
_Item = TypeVar("_Item")


def for_each(
    items: Callable[[Context], Iterable[tuple[str, _Item]]],
) -> Callable[[Callable[[_Item, Context], Fault | None]], Rule]:
    """Makes a rule of a function that judges one item. `items` gives each its tensor id."""

    def as_rule(judge: Callable[[_Item, Context], Fault | None]) -> Rule:
        def rule(context: Context) -> Iterator[Answer]:
            for id, item in items(context):
                try:
                    if fault := judge(item, context):
                        yield Answer(id, fault)
                except CannotCheck:
                    yield Answer(id, None)

        return rule

    return as_rule


def stored_encodings(context: Context) -> Iterator[tuple[str, Encoded]]:
    """The encodings whose scales are fixed, whether or not they could be read."""
    return ((e.tensor.id, e) for e in context.encodings if e.encoding.scheme != "dynamic")


def ops_of(*families: str) -> Callable[[Context], Iterator[tuple[str, Op]]]:
    return lambda context: ((op.results[0], op) for op in context.ops if op.family in families)


def opaque_results(graph: Graph) -> list[str]:
    """The first result of each delegate that could not be opened."""
    opaque = {scope.caller for scope in graph.scopes if scope.kind == "delegate"}
    return [op.results[0] for op in graph.ops if op.id in opaque and op.results]


def summary_of(encoding: Encoding) -> ScaleSummary:
    if encoding.summary is None:
        raise CannotCheck
    return encoding.summary


def numbers_of(encoding: Encoding) -> tuple[Array, Array]:
    """Scales and zero points."""
    if encoding.scales is None or encoding.zero_points is None:
        raise CannotCheck
    return encoding.scales, encoding.zero_points


def step_count(encoding: Encoding) -> int:
    if encoding.qmin is None or encoding.qmax is None or encoding.qmin >= encoding.qmax:
        raise CannotCheck
    return encoding.qmax - encoding.qmin


def real_range(encoding: Encoding) -> tuple[float, float]:
    summary = summary_of(encoding)
    if summary.real_min is None or summary.real_max is None:
        raise CannotCheck
    return summary.real_min, summary.real_max


def single_scale(encoding: Encoding | None) -> float | None:
    """None unless it is per-tensor, with a scale that `invalid-scale` leaves to other rules."""
    if encoding is None or encoding.scheme not in ("per-tensor", "unreadable"):
        return None
    scale = summary_of(encoding).scale_max
    return scale if 0 < scale < np.inf else None


def have_same_numbers(first: Encoding, second: Encoding) -> bool:
    if (answer := have_same_scales(first, second)) is None:
        raise CannotCheck
    return answer


def channels_text(flagged: Array, encoding: Encoding | None = None) -> str:
    """Such as ` in 2 of 64 channels (3, 17)`; nothing if there is only one."""
    if flagged.size == 1:
        return ""
    indices = np.flatnonzero(flagged)
    named = listed(map(str, indices), _CHANNELS_NAMED)
    noun = "blocks" if encoding and encoding.scheme == "per-block" else "channels"
    return f" in {len(indices):,} of {flagged.size:,} {noun} ({named})"


class Layer(NamedTuple):
    """A product with one quantized weight."""

    op: Op
    input: Operand
    weight: Operand
    encoding: Encoding
    bias: Operand | None

    @property
    def is_grouped_transposed(self) -> bool:
        is_transposed = self.op.family == "transposed_convolution"
        return is_transposed and self.op.arguments.get("groups", 1) != 1


def _layers(context: Context) -> Iterator[Layer]:
    tensors = context.graph.tensor
    for op in context.ops:
        if op.family not in PRODUCTS or len(pair := op.factors) != 2 or op.family == "einsum":
            continue
        is_static = [tensors[operand.tensor].is_static for operand in pair]
        input, weight = pair[::-1] if is_static == [True, False] else pair
        if any(is_static) and weight.encoding and not weight.encoding.is_off:
            bias = op.operand("bias")
            is_fixed = bias and tensors[bias.tensor].is_static
            yield Layer(op, input, weight, weight.encoding, bias if is_fixed else None)


def output_axis(layer: Layer, graph: Graph) -> int:
    axis = stored_axis("O", layer.weight, layer.op, graph)
    if axis is None:
        raise CannotCheck
    return axis
