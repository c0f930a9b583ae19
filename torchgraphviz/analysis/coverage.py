"""How much of a graph is quantized, and who runs it."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from torchgraphviz.ir.finding import SEVERITIES, Finding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op
from torchgraphviz.ir.text import counted


def compute_ops(graph: Graph) -> list[Op]:
    """Ops that compute with real values, as opposed to moving them or working out indices."""
    return [op for op in graph.ops if op.role == "compute" and op.precision != "integer"]


def ops_by_backend(graph: Graph) -> dict[str | None, Counter[str]]:
    """How often each backend, or None for the fallback, runs each op."""
    found: dict[str | None, Counter[str]] = defaultdict(Counter)
    for op in graph.ops:
        if op.is_shown:
            found[graph.scope[op.scope].backend][op.title] += 1
    return found


def headline(graph: Graph, findings: Sequence[Finding] = ()) -> str:
    ops = compute_ops(graph)
    quantized = sum(op.precision == "quantized" for op in ops)
    parts = [f"{quantized:,} of {counted(len(ops), 'compute op')} quantized"]
    if delegates := sum(scope.kind == "delegate" for scope in graph.scopes):
        taken = sum(graph.scope[op.scope].backend is not None for op in ops)
        parts.append(f"{taken:,} in {counted(delegates, 'delegate')}")
    counts = Counter(finding.severity for finding in findings)
    parts += [counted(counts[level], level) for level in SEVERITIES[:2] if counts[level]]
    parts += [str(symbol) for symbol in graph.symbols if not symbol.is_data_dependent]
    return " · ".join(parts)
