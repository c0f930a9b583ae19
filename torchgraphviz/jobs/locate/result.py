"""Which ops a backend computes differently from their program."""

import importlib
import io
import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from torchgraphviz.ir.finding import place_text
from torchgraphviz.ir.measured import decibels_text
from torchgraphviz.ir.printing import Printed, Section
from torchgraphviz.ir.text import counted, listed
from torchgraphviz.write.overlay import Drawable, Overlay

Outcome = Literal["agrees", "differs", "fails", "inconclusive"]
MOST_NAMED = 8


@dataclass(frozen=True)
class JudgedOp:
    """An op, with what is fused with it, on exact inputs. The figures are of its worst batch."""

    id: str
    name: str
    module: str
    source: str
    sqnr_db: float
    steps: float | None
    """The largest error, in steps of its result's scale. None if that is not quantized."""
    differs: bool

    @property
    def figures(self) -> str:
        is_shown = self.steps and math.isfinite(self.steps)
        steps = f", up to {counted(round(self.steps or 0), 'step')} off" if is_shown else ""
        return decibels_text(self.sqnr_db) + steps


@dataclass(frozen=True, repr=False)
class Localization(Printed, Drawable):
    """`print` gives the outcome, the worst ops, and what the reproducer is."""

    outcome: Outcome
    ops: tuple[JudgedOp, ...] = ()
    """Those that differ first, and then the worst."""
    error: str = ""
    """The backend's own words, if it fails to lower, load or run."""
    reproducer: Any = field(default=None, compare=False)
    """The smallest ExportedProgram found that still differs or fails. It holds weights."""
    reproducer_ops: tuple[JudgedOp, ...] = ()
    """The ops that are left in it. They have no figures of their own."""
    notes: tuple[str, ...] = ()

    @property
    def headline(self) -> str:
        wrong = sum(op.differs for op in self.ops)
        if self.outcome == "differs" and wrong:
            ops = counted(len(self.ops), "op")
            return f"differs: the backend computes {wrong:,} of {ops} differently"
        if self.outcome == "differs" and not self.ops:
            return "differs: the whole program does, and its ops were not run alone"
        return {
            "agrees": "agrees: the backend computes what the program does",
            "differs": "differs: the whole program does, although no op does alone",
            "fails": f"fails: {self.error}",
            "inconclusive": "inconclusive",
        }[self.outcome]

    def overlay(self) -> Overlay:
        from torchgraphviz.jobs.locate.overlay import BackendOverlay

        return BackendOverlay(self)

    def contents(self, most: int | None) -> list[Section]:
        rows = [
            (
                place_text(op.id, op.name, op.module),
                op.figures,
                "differs" if op.differs else "agrees",
                op.source,
            )
            for op in self.ops[:most]
        ]
        lines = list(self.notes)
        if self.reproducer is not None:
            places = [place_text(op.id, op.name, op.module) for op in self.reproducer_ops]
            lines.append(
                f"`reproducer` has {counted(len(places), 'op')}: {listed(places, MOST_NAMED)}. It "
                "holds their weights and real inputs, so share it only where the model may go."
            )
        table = [("op", "on exact inputs", "", "source"), *rows] if rows else []
        return [Section([self.headline]), Section(table=table), Section(lines)]

    def __reduce__(self) -> tuple[Any, ...]:
        """An ExportedProgram does not pickle, so it goes as the bytes of its .pt2."""
        values = {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}
        if self.reproducer is not None:
            file = io.BytesIO()
            importlib.import_module("torch.export").save(self.reproducer, file)
            values["reproducer"] = file.getvalue()
        return _unpickled, (values,)


def _unpickled(values: dict[str, Any]) -> Localization:
    if saved := values["reproducer"]:
        values["reproducer"] = importlib.import_module("torch.export").load(io.BytesIO(saved))
    return Localization(**values)
