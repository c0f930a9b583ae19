"""Whether a shipped file is the program that it came from."""

from dataclasses import dataclass
from typing import Literal

from torchgraphviz.ir import Finding
from torchgraphviz.ir.text import counted, number_text
from torchgraphviz.results import Printed, Section
from torchgraphviz.results.measurement import decibels_text


@dataclass(frozen=True)
class OutputDistance:
    """The worst piece on the way to an output, in any batch. An infinite SQNR means no error."""

    name: str
    sqnr_db: float
    max_abs_error: float
    needed_db: float
    agreement: float | None = None
    """For integers and booleans, which are judged by this share of equal or tied values."""

    @property
    def cells(self) -> tuple[str, ...]:
        figures = decibels_text(self.sqnr_db), decibels_text(self.needed_db)
        if self.agreement is not None:
            figures = f"{self.agreement:.1%} equal", "all"
        return self.name, *figures, number_text(self.max_abs_error)


@dataclass(frozen=True, repr=False)
class Verification(Printed):
    """`print` gives the verdict, the findings, and what could not be checked."""

    findings: tuple[Finding, ...]
    """Errors first. Their ids are those of the file's graph."""
    outputs: tuple[OutputDistance, ...]
    """Empty unless the file was run."""
    not_checked: tuple[str, ...]
    """A sentence for each thing that could not be checked."""
    encodings_compared: int
    weights_compared: int
    doubts: tuple[str, ...] = ()
    """Those of `not_checked` that keep it from passing, with what would settle them."""

    @property
    def outcome(self) -> Literal["passed", "failed", "inconclusive"]:
        if any(finding.severity == "error" for finding in self.findings):
            return "failed"
        return "inconclusive" if self.doubts else "passed"

    @property
    def failed(self) -> bool:
        return self.outcome == "failed"

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def headline(self) -> str:
        encodings = counted(self.encodings_compared, "encoding")
        return (
            f"{self.outcome} · compared {encodings} and {counted(self.weights_compared, 'weight')}"
        )

    def contents(self, most: int | None) -> list[Section]:
        lines = [line for finding in self.findings[:most] for line in str(finding).split("\n")]
        if most is not None and len(self.findings) > most:
            lines.append(f"… and {len(self.findings) - most:,} more findings.")
        heading = "output", "lowest SQNR on the way", "needed", "largest error"
        table = [heading, *(output.cells for output in self.outputs)] if self.outputs else []
        left_out = (
            f"{'cannot tell' if each in self.doubts else 'not checked'}: {each}"
            for each in self.not_checked
        )
        return [Section(lines), Section(table=table), Section([*left_out, self.headline])]
