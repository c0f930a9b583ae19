"""Whether a shipped file is the program that it came from."""

from dataclasses import dataclass
from typing import Literal

from torchgraphviz.ir import Finding
from torchgraphviz.ir.measured import decibels_text
from torchgraphviz.ir.printing import Printed, Section
from torchgraphviz.ir.text import counted, joined, listed, number_text


@dataclass(frozen=True)
class OutputDistance:
    """The worst piece on the way to an output, in any batch. An infinite SQNR means no error."""

    name: str
    sqnr_db: float
    max_abs_error: float
    needed_db: float
    agreement: float | None = None
    """The share of equal or tied values, by which integers and booleans are judged."""
    reason: str = ""
    """Why it is judged otherwise than its SQNR suggests."""

    @property
    def cells(self) -> tuple[str, ...]:
        figures = decibels_text(self.sqnr_db), decibels_text(self.needed_db)
        if self.agreement is not None:
            figures = f"{self.agreement:.1%} equal", "all"
        return self.name, *figures, number_text(self.max_abs_error), self.reason


@dataclass(frozen=True, repr=False)
class Verification(Printed):
    """`print` gives the verdict, the findings, and what could not be checked."""

    outcome: Literal["passed", "failed", "inconclusive"]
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
    ops_compared: int = 0
    """Those of the program that reading compared with the file's, argument by argument."""
    only_ran: tuple[str, ...] = ()
    """Such as `6 silu`, for the ops that reading could not compare and that a run did."""
    ran_on: str = ""
    """Such as `the example inputs`. Empty if the file was not run."""

    @property
    def failed(self) -> bool:
        return self.outcome == "failed"

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def headline(self) -> str:
        counts = (
            counted(self.ops_compared, "op"),
            counted(self.encodings_compared, "encoding"),
            counted(self.weights_compared, "weight"),
        )
        ran = f"ran on {self.ran_on}" if self.ran_on else "not run"
        return f"{self.outcome} · read {joined(counts)} · {ran}"

    def contents(self, most: int | None) -> list[Section]:
        lines = [line for finding in self.findings[:most] for line in str(finding).split("\n")]
        if most is not None and len(self.findings) > most:
            lines.append(f"… and {len(self.findings) - most:,} more findings.")
        heading = "output", "lowest SQNR on the way", "needed", "largest error", "remark"
        columns = len(heading) if any(output.reason for output in self.outputs) else -1
        rows = [heading, *(output.cells for output in self.outputs)] if self.outputs else []
        ending = [
            f"{'cannot tell' if sentence in self.doubts else 'not checked'}: {sentence}"
            for sentence in self.not_checked
        ]
        if self.only_ran:
            ending.append(
                f"only ran, as reading could not compare them: {listed(self.only_ran, 8)}"
            )
        table = [row[:columns] for row in rows]
        return [Section(lines), Section(table=table), Section([*ending, self.headline])]
