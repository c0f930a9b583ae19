"""All that `verify` can tell without running anything."""

import numpy as np

from torchgraphviz.analysis.checks import run_checks
from torchgraphviz.analysis.shipped.edges import edge_differences, paired_methods
from torchgraphviz.analysis.shipped.encodings import compare_encodings
from torchgraphviz.analysis.shipped.names import named_after
from torchgraphviz.analysis.shipped.notes import Notes
from torchgraphviz.analysis.shipped.order import compare_order
from torchgraphviz.analysis.shipped.weights import compare_weights
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.text import counted
from torchgraphviz.ir.verification import Tally
from torchgraphviz.match import match_changes

_ABOUT_THE_RUNTIME = ("backend-refuses", "backend-misreads", "multiplier")
"""The rules whose errors mean that the file does not load, or does not compute its graph."""


def compare_shipped(shipped: Graph, program: Graph) -> Tally:
    found = match_changes(program, shipped)
    named = named_after(found)
    notes = Notes(named)
    for difference in edge_differences(program, shipped):
        notes.error("other-program", "", difference, "Give the program that it was lowered from.")
    compare_order(found, notes)
    with np.errstate(all="ignore"):
        compare_encodings(found, notes)
        compare_weights(found, notes)
    tally = notes.tally()
    errors = (finding for finding in run_checks(named) if finding.severity == "error")
    tally.findings[:0] = [finding for finding in errors if finding.rule in _ABOUT_THE_RUNTIME]
    opaque = [
        s.backend
        for s in shipped.scopes
        if s.kind == "delegate" and shipped.op[s.caller or ""].results
    ]
    for backend in dict.fromkeys(opaque):
        what = counted(opaque.count(backend), "delegate")
        tally.not_checked.insert(0, f"What is inside {what} of {backend} is compiled.")
    methods = paired_methods(program, shipped)
    for graph, noun, paired in ((shipped, "program", methods), (program, "file", methods.values())):
        alone = (s.name for s in graph.scopes if s.kind == "method" and s.name not in paired)
        tally.not_checked += [f"The {noun} has no method {name}." for name in alone]
    return tally
