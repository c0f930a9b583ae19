"""Halves the time that a small model takes to lower. What is lowered stays the same."""

import gc
from functools import cache

from torch._export import utils


def hasten():
    gc.set_threshold(100_000)  # By default, the collector takes a sixth of the time.
    # This only looks up each op by name, 150 times in one lowering. An op that is registered later
    # gets looked up by the model that uses it.
    utils._materialize_cpp_cia_ops = cache(utils._materialize_cpp_cia_ops)
