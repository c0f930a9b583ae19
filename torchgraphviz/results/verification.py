"""Whether a shipped file is the program that it came from."""

from dataclasses import dataclass, field

from torchgraphviz.ir import Finding
from torchgraphviz.ir.text import counted, number_text
from torchgraphviz.results import Printed, Section
from torchgraphviz.results.measurement import decibels_text


@dataclass(frozen=True)
class OutputDistance:
    """An output of the real runtime, against the program's. The SQNR is infinite if they agree."""

    name: str
    sqnr_db: float
    max_abs_error: float
    needed_db: float
    """The least SQNR that rounding explains."""


@dataclass
class Tally:
    """What the comparisons have found so far."""

    findings: list[Finding] = field(default_factory=list)
    outputs: list[OutputDistance] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    encodings_compared: int = 0
    weights_compared: int = 0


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

    @property
    def failed(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    @property
    def passed(self) -> bool:
        """No error was found, and something was checked."""
        return not self.failed and bool(
            self.outputs or self.encodings_compared or self.weights_compared
        )

    @property
    def headline(self) -> str:
        verdict = "passed" if self.passed else "failed" if self.failed else "nothing was checked"
        encodings = counted(self.encodings_compared, "encoding")
        return f"{verdict} · compared {encodings} and {counted(self.weights_compared, 'weight')}"

    def contents(self, most: int | None) -> list[Section]:
        lines = [line for finding in self.findings[:most] for line in str(finding).split("\n")]
        if most is not None and len(self.findings) > most:
            lines.append(f"… and {len(self.findings) - most:,} more findings.")
        rows = [
            (
                o.name,
                decibels_text(o.sqnr_db),
                decibels_text(o.needed_db),
                number_text(o.max_abs_error),
            )
            for o in self.outputs
        ]
        table = [("on the runtime", "SQNR", "needed", "largest error"), *rows] if rows else []
        return [
            Section(lines),
            Section(table=table),
            Section([*(f"not checked: {each}" for each in self.not_checked), self.headline]),
        ]
