"""Which op of one graph is which op of another.

In: two graphs. Out: a frozen `Correspondence`, in which one op may stand for several.
`steps.py` gathers the pieces of an op that was lowered, and `pairing.py` pairs the steps.
There are two policies. `match_changes` keeps every pair, so that a diff can say what changed in
it. `match_values` keeps only the tensors that hold equal values, for measuring error.
"""

from torchgraphviz.compare.correspondence import Correspondence, Link, Side
from torchgraphviz.compare.pairing import match_changes
from torchgraphviz.compare.steps import Step
from torchgraphviz.compare.values import match_values

__all__ = ["Correspondence", "Link", "Side", "Step", "match_changes", "match_values"]
