"""The Qualcomm guide with its last step, which needs Qualcomm's compiler."""

import sys
from pathlib import Path

import torch
from executorch.runtime import Runtime

sys.path.append(str(Path(__file__).parents[2] / "docs"))

import samples


def test_the_gain_holds_on_the_emulator():
    names = {}
    pairs = samples.run(samples.GUIDES / "qualcomm.md", names, languages=("python", "py"))
    samples.assert_printed(pairs, tolerance=0.2)
    program = Runtime.get().load_program("model.pte")
    (emulated,) = program.load_method("forward").execute(names["unseen"])
    with torch.no_grad():
        expected, narrow = (names[key](*names["unseen"])[0] for key in ("model", "narrow"))
    assert (emulated - expected).norm() < (narrow - expected).norm() / 2
