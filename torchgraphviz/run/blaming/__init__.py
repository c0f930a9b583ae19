"""Ranks a model's quantization decisions by what they do to its output, and finds out why.

An opened model and batches come in, and a `Blame` goes out. `estimates.py` gives every decision a
cheap estimate, `search.py` measures the worst by real runs (`trials.py`), and `causes.py` proposes
a remedy for each thing that `evidence.py` saw, which further runs test.
"""
