"""All that `verify` can tell without running anything."""

import numpy as np

from torchgraphviz.checks import run_checks
from torchgraphviz.compare.pairing import match_changes
from torchgraphviz.compare.shipped_edges import edge_differences, paired_methods
from torchgraphviz.compare.shipped_encodings import compare_encodings
from torchgraphviz.compare.shipped_names import named_after
from torchgraphviz.compare.shipped_notes import Notes
from torchgraphviz.compare.shipped_order import compare_order
from torchgraphviz.compare.shipped_weights import compare_weights
from torchgraphviz.ir import Graph
from torchgraphviz.ir.text import counted
from torchgraphviz.results.verification import Tally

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
