"""Compares two graphs, and accounts for everything in both.

In: two graphs. Out: a `Ledger`, in which every op, stored value, encoding, input, output and method
is equal, explained, hidden or different. Nothing is dropped, so nothing passes by failing to match.

    pairing.py, backend_pairing.py              say which op is which, by structure
    wiring.py, trust.py                         check each pair, and say which can be relied on
    ops.py, ends.py, encodings.py, values.py    settle in the ledger what they have compared
    leftovers.py                                lists the rest, which stays different

The jobs `diff`, `verify` and `record` read the ledger, and `names.py` lends names along the pairs.
Measuring uses the same pairs, through `equal_values.py`.
"""

from collections.abc import Mapping

import numpy as np

from torchgraphviz.compare.backend_pairing import LoweredPairing
from torchgraphviz.compare.encodings import compare_encodings
from torchgraphviz.compare.ledger import Ledger, Subject
from torchgraphviz.compare.leftovers import (
    excuse_unpaired_ops,
    excuse_unpaired_values,
    list_the_rest,
)
from torchgraphviz.compare.ops import compare_ops, note_forms
from torchgraphviz.compare.pairing import Correspondence, Pairing, paired_methods
from torchgraphviz.compare.values import compare_values
from torchgraphviz.ir import Graph


def correspond(old: Graph, new: Graph, methods: Mapping[str, str] | None = None) -> Correspondence:
    """`methods` gives the new method for each old one that is to be compared."""
    methods = paired_methods(old, new) if methods is None else methods
    if old.is_backend_form and not new.is_backend_form:
        turned = {second: first for first, second in methods.items()}
        return correspond(new, old, turned).reversed()
    if new.is_backend_form:
        return LoweredPairing(old, new, methods).result()
    pairing = Pairing(old, new, methods)
    pairing.pair_by_reader()
    return pairing.result()


def ledger_of(pairs: Correspondence, tolerance: float = 0, with_values: bool = True) -> Ledger:
    """`tolerance` is the relative change of a scale that counts as none."""
    # The checks of ops and values follow a lowering in its own direction.
    is_turned = pairs.crosses_backend and pairs.old.graph.is_backend_form
    ledger = Ledger(pairs.reversed() if is_turned else pairs)
    with np.errstate(all="ignore"):
        compare_ops(ledger)
        if with_values:
            compare_values(ledger, tolerance)
        if is_turned:
            ledger = ledger.turned(pairs)
        note_forms(ledger)
        excuse_unpaired_ops(ledger)
        if with_values:
            excuse_unpaired_values(ledger)
        compare_encodings(ledger, tolerance)
    subjects: list[Subject] = ["input", "value", "encoding"]
    if not with_values:
        subjects.remove("value")
    for side in (pairs.old, pairs.new):
        list_the_rest(ledger, side, subjects)
    return ledger
