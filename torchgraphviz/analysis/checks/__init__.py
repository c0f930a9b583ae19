"""The quantization checks."""

from collections.abc import Sequence

from torchgraphviz.ir.finding import CheckRecord, Finding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.measurement import Measurement


def run_checks(
    graph: Graph, ignore: Sequence[str] = (), measurement: Measurement | None = None
) -> tuple[Finding, ...]:
    return ()


def record_checks(graph: Graph) -> CheckRecord:
    return CheckRecord((), ())
