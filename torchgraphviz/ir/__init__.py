"""Frozen data that knows no file format and no torch. Every other folder speaks in these terms.

A `Graph` holds `Op`s and `Tensor`s, and a tensor has its `Encoding`s. Results live here too, so
that writers need not import what computes them: `Finding`, `Difference`, `Measurement`, `Blame` and
`Verification`. `flow.py` and `weights.py` answer questions about a graph; `text.py` words values.
"""
