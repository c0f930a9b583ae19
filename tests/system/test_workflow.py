"""The shell steps of examples/review-model.yml, in a repository made for the purpose."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import faults as f
import numpy as np
import pytest
import torch
import yaml

import torchgraphviz as tgv

ROOT = Path(__file__).parents[2]
WORKFLOW = ROOT / "examples" / "review-model.yml"
SHELL = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c"]
# The models are made once, by the test, so the user's script only has to hand them over.
EXPORT_SCRIPT = """import shutil, sys
shutil.copy("saved/model.pt2", sys.argv[1])
shutil.copy("saved/float.pt2", sys.argv[2])
"""
# It lists the id of an earlier comment, if there is one, and notes what would be sent.
GH = """#!/bin/sh
case $2 in
--paginate) if [ -f comment.md ]; then echo 7; fi ;;
*) echo "$3 $4" >> requests; cp "${6#body=@}" comment.md ;;
esac
"""


def commit(folder="."):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "-A"], [*identity, "commit", "-qm", "A commit"]):
        subprocess.run(["git", "-C", folder, *command], check=True)


def first_failing_step(programs, skip=(), **variables):
    """`programs` is the folder that has python and pip. `gh` only notes what it would post."""
    workflow = yaml.safe_load(WORKFLOW.read_text(encoding="utf-8"))
    temporary = Path("runner").absolute()
    temporary.mkdir(exist_ok=True)
    (temporary / "gh").write_text(GH)
    (temporary / "gh").chmod(0o755)
    path = os.pathsep.join([str(temporary), str(programs), os.environ["PATH"]])
    env = os.environ | workflow["env"] | variables | {"PATH": path, "NUMBER": "1"}
    env["GITHUB_REPOSITORY"] = "team/model"
    env |= {"GITHUB_STEP_SUMMARY": "summary.md", "RUNNER_TEMP": str(temporary)}
    for step in workflow["jobs"]["review"]["steps"]:
        is_run = "run" in step and step["name"] not in skip
        if is_run and subprocess.run([*SHELL, step["run"]], env=env).returncode:
            return step["name"]
    return None


def save(quantized):
    Path("saved").mkdir(exist_ok=True)
    Path("export_model.py").write_text(EXPORT_SCRIPT)
    torch.export.save(f.exported(quantized), "saved/model.pt2")
    torch.export.save(f.exported(f.three_layers()), "saved/float.pt2")


def four_bits():
    return f.xnnpack(f.three_layers(), weight_qmin=-7, weight_qmax=7)


def test_it_fits_githubs_schema():
    checker = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "github-workflows"]
    subprocess.run([*checker, str(WORKFLOW)], check=True)


def test_it_installs_from_git_and_compares_with_a_snapshot(monkeypatch):
    shutil.copytree(ROOT / "torchgraphviz", "clone/torchgraphviz")
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "clone")
    commit("clone")
    subprocess.run([sys.executable, "-m", "venv", "fresh"], check=True)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PIP_NO_COMPILE", "0")  # pip's spelling of --no-compile
    Path("requirements.txt").touch()
    tgv.draw_graph(f.xnnpack(f.three_layers()), "baseline.json")
    save(four_bits())
    programs = Path("fresh/bin").absolute()
    assert first_failing_step(programs, URL="") == "Install"
    assert first_failing_step(programs, URL=f"git+{Path('clone').absolute().as_uri()}") is None
    assert (programs / "torchgraphviz").exists()
    assert "3 weights: int8 → int4" in Path("comment.md").read_text(encoding="utf-8")
    assert {"model.svg", "diff.xlsx", "baseline.json"} <= set(os.listdir("review"))


def test_it_posts_the_verdict():
    np.savez("inputs.npz", f.data(16, 8).numpy())
    for quantized in (f.xnnpack(f.three_layers()), four_bits()):
        save(quantized)
        commit()
    assert first_failing_step(Path(sys.executable).parent, skip=["Install"]) is None
    for name in ("comment.md", "summary.md"):
        assert Path(name).read_text(encoding="utf-8").splitlines()[2].startswith("**Worse: ")
    others = ["Install", "Export", "Draw", "Compare", "Check"]
    assert first_failing_step(Path(sys.executable).parent, skip=others) is None
    assert Path("requests").read_text().splitlines() == [
        "POST repos/team/model/issues/1/comments",
        "PATCH repos/team/model/issues/comments/7",
    ]


@pytest.mark.parametrize(("baseline", "failing"), [(None, "Check"), ("{", "Compare")])
def test_an_error_finding_or_a_damaged_baseline_fails_it(baseline, failing):
    save(f.with_unequal_pair(scale=2))
    if baseline:
        Path("baseline.json").write_text(baseline)
    assert first_failing_step(Path(sys.executable).parent, skip=["Install"]) == failing
    if not baseline:
        assert "Nothing to compare with" in Path("summary.md").read_text(encoding="utf-8")
