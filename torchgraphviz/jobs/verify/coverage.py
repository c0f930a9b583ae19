"""The ops at which a difference would have shown in the runs so far.

Agreement proves something only where the values could have been others: the inputs varied, so did
the values that were compared, and the noise of rounding did not drown them.
"""

import math
from collections.abc import Container, Iterable, Sequence

from msgspec import Struct
from torch import Tensor

from torchgraphviz.compare.pairing import Correspondence, Side
from torchgraphviz.ir import element_count
from torchgraphviz.ir.flow import writes_in_place
from torchgraphviz.jobs.verify.piecewise import FLOAT_DB, Observation, Piecewise
from torchgraphviz.run.scoring.closeness import Closeness, varies

FEW_INTEGERS = 32
"""Fewer class indices or flags than this may agree by chance."""


class _Spread(Struct):
    """The values of one place, over all calls in which it agreed."""

    is_integer: bool
    count: int = 0
    low: float = math.inf
    high: float = -math.inf

    def add(self, closeness: Closeness) -> None:
        self.count += closeness.value_count
        self.low = min(self.low, closeness.extremes[0])
        self.high = max(self.high, closeness.extremes[1])

    @property
    def is_telling(self) -> bool:
        if self.is_integer:
            return self.low < self.high and self.count >= FEW_INTEGERS
        return self.low < self.high or (self.count == 1 and self.low == self.high != 0)


class RunCoverage:
    """`methods` are the program's and the file's."""

    def __init__(self, pairs: Correspondence, methods: tuple[str, str], run: Piecewise) -> None:
        self._pairs, self._methods, self._run = pairs, methods, run
        self._spreads: dict[tuple[str, str, str], _Spread] = {}
        self._noisy: set[tuple[str, str, str]] = set()
        self._inexact: set[tuple[str, str, str]] = set()
        self.shows_state = False
        """What one call left in the state has shown in the next."""
        self.saw_variety = False
        """Some input or output was not one value throughout."""
        self._has_no_choice = False

    def add(self, inputs: Sequence[Tensor], observations: Iterable[Observation]) -> None:
        inputs_vary = any(map(varies, inputs))
        self._has_no_choice = not any(tensor.numel() for tensor in inputs)
        self.saw_variety |= inputs_vary or self._has_no_choice
        for seen in observations:
            # An output agrees as a matter of course if its tensor was taken over as a place.
            key = seen.id, seen.shipped_id, seen.output
            if max(seen.score, seen.score_with_biases or -math.inf) < FLOAT_DB:
                self._inexact.add(key)
            if seen.outcome == "too noisy":
                self._noisy.add(key)
            elif seen.outcome == "agrees" and seen.closeness:
                self.saw_variety |= seen.closeness.extremes[0] < seen.closeness.extremes[1]
                if inputs_vary:
                    self._spreads.setdefault(key, _Spread(seen.is_integer)).add(seen.closeness)

    @property
    def has_too_few_integers(self) -> bool:
        outputs = (spread for (_, _, output), spread in self._spreads.items() if output)
        return any(spread.is_integer and spread.count < FEW_INTEGERS for spread in outputs)

    def program_ops(self) -> set[str]:
        covered = self._covered(self._pairs.old, 0, self._run.starts)
        # A run takes random numbers over as they come.
        drawing = {op.id for op in self._pairs.old.ops if op.family == "random"}
        return (covered & self._run.ran) - drawing

    def file_ops(self) -> set[str]:
        program, shipped = self._pairs.old, self._pairs.new
        covered = self._covered(shipped, 1, self._run.shipped_starts)
        # Only the program says which branches were taken.
        branched = (op for op in program.ops if program.graph.scope[op.scope].kind == "branch")
        if all(op.id in self._run.ran for op in branched):
            return covered
        return {
            id for id in covered if shipped.graph.scope[shipped.graph.op[id].scope].kind != "branch"
        }

    def inexact_ops(self) -> tuple[set[str], set[str]]:
        """The program's and the file's, in the pieces that were not as close as floats would be."""
        in_program = _ops_before(
            {key[0] for key in self._inexact}, self._pairs.old, self._run.starts
        )
        ends = {key[1] for key in self._inexact}
        return in_program, _ops_before(ends, self._pairs.new, self._run.shipped_starts)

    def _covered(self, side: Side, index: int, starts: Container[str]) -> set[str]:
        """`index` is that of the side in a pair of ids."""
        graph, method = side.graph, self._methods[index]
        keys = {key for key, spread in self._spreads.items() if spread.is_telling}
        telling = {key[index] for key in keys}
        returned = [output.operand for output in graph.outputs_of(method) if output.operand]
        for tensor in (graph.tensor[operand.tensor] for operand in returned):
            # An output that is constant or empty has nothing more to show.
            if tensor.is_static or element_count(tensor.shape) == 0 or self._has_no_choice:
                telling.add(tensor.id)
        covered = _ops_before(telling, side)
        read = {
            side.views.source(operand.tensor) for id in covered for operand in graph.op[id].operands
        }
        read |= {side.views.source(id) for id in telling}
        for op in graph.ops:
            # No edge leads from an op that writes through a view to those that read the tensor.
            if (
                writes_in_place(op)
                and op.operands
                and side.views.owner(op.operands[0].tensor) in read
            ):
                covered |= _ops_before(op.results, side, covered)
        if self.shows_state and covered:
            covered = {op.id for op in graph.ops if graph.method_of(op) == method}
        return covered - _ops_before({key[index] for key in self._noisy - keys}, side, starts)


def _ops_before(ids: Iterable[str], side: Side, starts: Container[str] = ()) -> set[str]:
    """The ops that these tensors follow from, also through sizes, back to those in `starts`."""
    found: set[str] = set()
    pending = list(ids)
    while pending:
        op = side.graph.producer(pending.pop())
        if op and op.id not in found:
            found.add(op.id)
            read = [id for _, id in op.references()] + [operand.tensor for operand in op.operands]
            pending += [id for id in read if id not in starts]
    return found
