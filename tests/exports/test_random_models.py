"""A few seeds of random quantized models. invariants.py says how to run more."""

from collections import Counter

import pytest
from invariants import COUNTS, Case, broken

# An invariant that cannot run on a model is counted, and these are the least that must have run.
SEEDS = {
    (0, 1, 2): {"scales compared": 3, "models blamed": 2},
    (3, 4, 6): {"scales compared": 3, "models blamed": 2, "files held against their programs": 1},
}


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_invariants(seeds, tmp_path):
    before = COUNTS.copy()
    for seed in seeds:
        (folder := tmp_path / str(seed)).mkdir()
        case = Case(seed, folder)
        assert broken(case) == [], case.about
    assert COUNTS - before >= Counter(SEEDS[seeds])
