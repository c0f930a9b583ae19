"""A snapshot that the first release wrote does not differ from its model, built afresh."""

import committed
import faults
import pytest
import recipes
import torch

import torchgraphviz as tgv

# Calibration rounds differently from one CPU to the next, and a histogram's edge may then move by
# a bin. The archives that tests/quick/test_baselines.py compares leave no such room.
TOLERANCE = 0.01
UNSEEDED = ("group_and_token_ep", "cond_qdq_inside_ep")


def assert_unchanged(name, program):
    difference = tgv.diff(committed.snapshot(name), program, tolerance=TOLERANCE)
    assert not difference, str(difference)


@pytest.mark.parametrize("recipe", [n for n in committed.SNAPSHOTS if n in recipes.RECIPES])
def test_recipes(recipe):
    torch.manual_seed(0)
    program = recipes.RECIPES[recipe]() if recipe in UNSEEDED else recipes.built(recipe)
    assert_unchanged(recipe, program)


def test_a_mismatch():
    assert_unchanged("unequal_pair", faults.with_unequal_pair(scale=2.0))


def test_every_snapshot_has_its_model():
    assert set(committed.SNAPSHOTS) <= {*recipes.RECIPES, *committed.ARCHIVES, "unequal_pair"}
