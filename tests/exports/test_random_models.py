"""A few seeds of random quantized models. invariants.py says how to run more."""

import pytest
from invariants import COUNTS, Case, broken


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 6])
def test_invariants(seed, tmp_path):
    compared = COUNTS["scales compared"]
    case = Case(seed, tmp_path)
    assert broken(case) == [], case.about
    assert COUNTS["scales compared"] > compared
