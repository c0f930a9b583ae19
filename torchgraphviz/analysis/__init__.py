"""What follows from a graph and its encodings, without running anything.

`coverage.py` and `cost.py` count, `layers.py` and `ports.py` gather the scales of layers and of
inputs and outputs, `plan_entries.py` names ops for a plan, and `bind.py` fills in sizes.
"""
