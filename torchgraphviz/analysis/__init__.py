"""From a graph with its encodings to results, without running anything.

`checks/` gives findings, `diff/` a difference between two graphs, and `shipped/` compares a `.pte`
with its program. `coverage.py`, `cost.py` and `storage.py` count; `bind.py` fills in sizes.
"""
