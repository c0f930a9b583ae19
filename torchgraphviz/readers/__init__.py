"""One reader for each source. They report what is there, and interpret nothing.

In: a live object (`live.py`) or a path (`files.py`). Each reader gives a `RawGraph` for a method,
whose nodes refer to each other by name. Out: an `Assembly` from `assemble.py`, one graph in which
`x = placeholder(); relu(x)` has become the tensor `%0` and the op `%1`. Q and DQ are still ops.
"""
