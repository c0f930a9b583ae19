"""Where the time of a .pte goes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torchgraphviz.ir.op import enclosing_paths
from torchgraphviz.ir.printing import Printed, Section
from torchgraphviz.ir.text import counted, ms_text
from torchgraphviz.write.overlay import Drawable, Overlay

HERE = "this computer, which is not the device"


@dataclass(frozen=True)
class TimedOp:
    """A portable op, or a delegate as a whole."""

    id: str
    name: str
    module: str
    """A delegate has the innermost module that holds all its ops."""
    backend: str
    """Empty for a portable op."""
    ms: float
    share: float
    source: str = ""
    inner: tuple[str, ...] = ()
    """The ids of the ops that compute in a delegate."""

    @property
    def figures(self) -> str:
        return f"{ms_text(self.ms)}, {self.share:.0%} of the call"


@dataclass(frozen=True)
class TimedStep:
    """An op inside a delegate, as its backend names and times it."""

    delegate: str
    """The id of the delegate's call."""
    name: str
    module: str
    amount: float
    unit: Literal["ms", "cycles"]
    share: float
    """Its share of all the steps of its delegate."""

    @property
    def amount_text(self) -> str:
        return f"{self.amount:,.0f} cycles" if self.unit == "cycles" else f"{self.amount:.3f} ms"


@dataclass(frozen=True, repr=False)
class Timing(Printed, Drawable):
    """`print` gives the slowest ops and modules. Each time is the median over the calls."""

    total_ms: float
    ops: tuple[TimedOp, ...]
    """Slowest first."""
    calls: int
    method: str
    place: str
    """Where the times were taken."""
    steps: tuple[TimedStep, ...] = ()
    """Slowest first, for the delegates that time their ops."""

    @property
    def headline(self) -> str:
        return f"{ms_text(self.total_ms)} a call on {self.place}"

    @property
    def ms_by_id(self) -> dict[str, float]:
        """An op inside a delegate has a time only if nothing else computes there."""
        alone = {op.inner[0]: op.ms for op in self.ops if len(op.inner) == 1}
        return {op.id: op.ms for op in self.ops} | alone

    def overlay(self) -> Overlay:
        from torchgraphviz.jobs.profile.overlay import TimeOverlay

        return TimeOverlay(self)

    def contents(self, most: int | None) -> Iterator[Section]:
        portable = sum(op.share for op in self.ops if not op.backend)
        remark = f"Medians of {counted(self.calls, 'call')}. Portable ops take {portable:.0%}."
        yield Section([f"{self.headline}.", remark])
        rows = [
            (*self._cells(op.ms), op.id, op.name, op.backend or "portable", op.module, op.source)
            for op in self.ops[:most]
        ]
        yield Section(table=[(*_FIGURES, "id", "op", "runs on", "module", "source"), *rows])
        if steps := self.steps[:most]:
            heading = f"{'in a delegate':>16}", "of it", "delegate", "op", "module"
            cells = (
                (
                    f"{step.amount_text:>16}",
                    f"{step.share:5.0%}",
                    step.delegate,
                    step.name,
                    step.module,
                )
                for step in steps
            )
            yield Section(table=[heading, *cells])
        modules: Counter[str] = Counter()
        for op in self.ops:
            modules.update(dict.fromkeys(enclosing_paths(op.module) if op.module else (), op.ms))
        # A module that has only one timed part would say the same again.
        inner = {ms: path for path, ms in modules.most_common()}
        if by_module := [(*self._cells(ms), path) for ms, path in list(inner.items())[:most]]:
            yield Section(table=[(*_FIGURES, "module"), *by_module])

    def _cells(self, ms: float) -> tuple[str, str]:
        return f"{ms:9.3f}", f"{ms / (self.total_ms or 1):6.1%}"


_FIGURES = f"{'ms':>9}", f"{'share':>6}"
