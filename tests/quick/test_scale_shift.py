"""The one pass over a tensor's scales agrees with sorting them all."""

import numpy as np
import pytest

from torchgraphviz.compare.scale_shift import ScaleShift
from torchgraphviz.ir import Encoding


def encoding(scales, zero_points):
    return Encoding("per-channel", "int8", -128, 127, scales, zero_points, axis=0)


@pytest.mark.parametrize("limit", [1, 32, 5000])
@pytest.mark.parametrize("factors", [2, 100_000])
def test_the_channels_that_moved_most(limit, factors):
    random, count = np.random.default_rng(factors), 200_000
    old = 2.0 ** random.integers(-9, 0, count)
    new = old * random.choice([1, *random.uniform(0.5, 2, factors)], count)
    zeros, shifted = np.zeros(count, np.int8), (random.random(count) < 0.01).astype(np.int8) * -100
    shift = ScaleShift(encoding(old, zeros), encoding(new, shifted), tolerance=0.05)
    sizes = np.maximum(new / old, 1 / (new / old))
    moved = np.flatnonzero((sizes > 1.05) | (shifted != 0))
    expected = sorted(moved, key=lambda channel: -sizes[channel])[:limit]
    assert (shift.count, shift.zero_point_steps) == (len(moved), 100)
    assert [each.channel for each in shift.channels(limit)] == expected
    assert shift.ratio == new[expected[0]] / old[expected[0]]
