"""What the rules look at, and the form of their answers."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from torchgraphviz.ir import kinds
from torchgraphviz.ir.dtypes import Array
from torchgraphviz.ir.encoding import Encoding, ScaleSummary
from torchgraphviz.ir.finding import Severity
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.measurement import Measurement, TensorError
from torchgraphviz.ir.op import Op, Operand
from torchgraphviz.ir.tensor import Tensor

KEEPS_VALUES = kinds.MOVES - kinds.CONCATS | kinds.REARRANGING | {"dropout", "movedim"}
"""Every value of the result is one of the first operand's, or padding."""
_SAME_SCALE = 1e-6
_CHANNELS_NAMED = 4


class CannotCheck(Exception):
    """A rule lacks the numbers that it needs."""


Judgement = tuple[Severity, str]


class Verdict(NamedTuple):
    """`judgement` is None where the rule could not run."""

    id: str
    judgement: Judgement | None


class Encoded(NamedTuple):
    tensor: Tensor
    encoding: Encoding


class Subject:
    def __init__(self, graph: Graph, measurement: Measurement | None) -> None:
        self.graph, self.measurement = graph, measurement
        self.ops = [op for op in graph.ops if op.role in ("compute", "layout") and op.results]

    @cached_property
    def encodings(self) -> list[Encoded]:
        """Each tensor under each encoding. Of those that share an observer, only the first."""
        every = [Encoded(t, encoding) for t in self.graph.tensors for encoding in t.encodings]
        place = {(tensor.id, encoding): i for i, (tensor, encoding) in enumerate(every)}
        leader = list(range(len(every)))

        def first(i: int) -> int:
            while leader[i] != i:
                leader[i] = leader[leader[i]]
                i = leader[i]
            return i

        for op in self.ops:
            if op.kind in KEEPS_VALUES or op.kind in kinds.CONCATS or "pool" in op.kind:
                for source, result in ((o, id) for o in op.operands for id in op.results):
                    if source.encoding and (result, source.encoding) in place:
                        keys = (source.tensor, source.encoding), (result, source.encoding)
                        ends = [first(place[key]) for key in keys if key in place]
                        leader[max(ends)] = min(ends)
        return [encoded for i, encoded in enumerate(every) if leader[i] == i]

    @cached_property
    def has_static_activations(self) -> bool:
        return any(e.scheme != "dynamic" and not t.is_weight for t, e in self.encodings)

    @cached_property
    def _observed(self) -> dict[str, TensorError]:
        is_real = self.measurement and not self.measurement.is_random
        return {t.id: t for t in self.measurement.tensors} if self.measurement and is_real else {}

    def observed_range(self, id: str) -> tuple[float, float] | None:
        """What real data showed. Random data says nothing about a model's ranges."""
        seen = self._observed.get(id)
        if seen is None or seen.observed_min is None or seen.observed_max is None:
            return None
        return seen.observed_min, seen.observed_max

    def upstream(self, operand: Operand, through: frozenset[str]) -> Iterator[Operand]:
        """The operand, then the first operand of each op of these kinds that led to it."""
        yield operand
        while (op := self.graph.producer(operand.tensor)) and op.kind in through and op.operands:
            operand = op.operands[0]
            yield operand

    def read_as(self, operand: Operand) -> Encoding | None:
        """The operand's encoding, also where views lie between its DQ and the op."""
        return next((o.encoding for o in self.upstream(operand, KEEPS_VALUES) if o.encoding), None)

    def written_as(self, id: str, through: frozenset[str]) -> Encoding | None:
        """The encoding of a result, or of the ops of these kinds that are fused with it."""
        while not (encodings := self.graph.tensor[id].encodings):
            after = self.graph.consumers(id)
            if len(after) != 1 or after[0].kind not in through or not after[0].results:
                return None
            id = after[0].results[0]
        return encodings[0]

    def has_values(self, tensor: Tensor) -> bool:
        """For rules that can do without. In a snapshot, their answer with values is preferred."""
        if tensor.values and tensor.values.load() is not None:
            return True
        if self.graph.record and tensor.is_stored:
            raise CannotCheck
        return False


Rule = Callable[[Subject], Iterable[Verdict]]
_Item = TypeVar("_Item")


def for_each(
    items: Callable[[Subject], Iterable[tuple[str, _Item]]],
) -> Callable[[Callable[[_Item, Subject], Judgement | None]], Rule]:
    """Makes a rule of a function that judges one item. `items` gives each its tensor id."""

    def as_rule(judge: Callable[[_Item, Subject], Judgement | None]) -> Rule:
        def rule(subject: Subject) -> Iterator[Verdict]:
            for id, item in items(subject):
                try:
                    if judgement := judge(item, subject):
                        yield Verdict(id, judgement)
                except CannotCheck:
                    yield Verdict(id, None)

        return rule

    return as_rule


def stored_encodings(subject: Subject) -> Iterator[tuple[str, Encoded]]:
    """Those whose scales are fixed, whether or not they could be read."""
    return ((e.tensor.id, e) for e in subject.encodings if e.encoding.scheme != "dynamic")


def ops_of(family: Iterable[str]) -> Callable[[Subject], Iterator[tuple[str, Op]]]:
    wanted = frozenset(family)
    return lambda subject: ((op.results[0], op) for op in subject.ops if op.kind in wanted)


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


def steps_of(encoding: Encoding) -> int:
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
    if summary_of(first).digest == summary_of(second).digest:
        return True
    (scales, zeros), (other_scales, other_zeros) = numbers_of(first), numbers_of(second)
    if scales.shape != other_scales.shape or not np.array_equal(zeros, other_zeros):
        return False
    return bool(np.allclose(scales, other_scales, rtol=_SAME_SCALE, atol=0, equal_nan=True))


def channels_text(flagged: Array, encoding: Encoding | None = None) -> str:
    """Such as ` in 2 of 64 channels (3, 17)`; nothing if there is only one."""
    if flagged.size == 1:
        return ""
    indices = np.flatnonzero(flagged)
    named = ", ".join(map(str, indices[:_CHANNELS_NAMED]))
    more = ", …" if len(indices) > _CHANNELS_NAMED else ""
    noun = "blocks" if encoding and encoding.scheme == "per-block" else "channels"
    return f" in {len(indices):,} of {flagged.size:,} {noun} ({named}{more})"
