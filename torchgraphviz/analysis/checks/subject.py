"""To be deleted."""

from torchgraphviz.analysis.checks.context import opaque_results

__all__ = ["opaque_results"]
