"""A snapshot that a release wrote does not differ from its model, built afresh."""

import committed
import faults
import pte_recipes
import pytest
import recipes
import torch

import torchgraphviz as tgv

# Calibration rounds differently from one CPU to the next, and a histogram's edge may then move by
# a bin. The archives that tests/quick/test_baselines.py compares leave no such room.
TOLERANCE = 0.01
# These snapshots show the arithmetic with which training imitates a folded batch norm as ops.
WITH_SCAFFOLDING = ("pt2e_qat_prepared_gm", "pt2e_qat_prepared_ep")
UNSEEDED = ("group_and_token_ep", "cond_qdq_inside_ep")


def assert_unchanged(name, program):
    versions = [version for version, named in committed.BY_VERSION.items() if name in named]
    assert versions
    for version in versions:
        difference = tgv.diff(committed.snapshot(name, version), program, tolerance=TOLERANCE)
        if name in WITH_SCAFFOLDING:
            assert (
                "11 ops removed" in difference.headline and "new scales" not in difference.headline
            )
        else:
            assert not difference, f"version {version}: {difference}"


@pytest.mark.parametrize("recipe", [n for n in committed.SNAPSHOTS if n in recipes.RECIPES])
def test_recipes(recipe):
    torch.manual_seed(0)
    program = recipes.RECIPES[recipe]() if recipe in UNSEEDED else recipes.built(recipe)
    assert_unchanged(recipe, program)


@pytest.mark.xdist_group("pte")
@pytest.mark.parametrize("name", ["xnnpack_cnn", "xnnpack_blocks", "portable_cnn", "dynamic_batch"])
def test_files(name):
    assert_unchanged(f"pte_{name}", pte_recipes.RECIPES[name]().save())


def test_a_mismatch():
    assert_unchanged("unequal_pair", faults.with_unequal_pair(scale=2.0))


def test_every_snapshot_has_its_model():
    assert set(committed.SNAPSHOTS) <= {*recipes.RECIPES, *committed.ARCHIVES, "unequal_pair"}
