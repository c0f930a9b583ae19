"""The shell steps of examples/review-model.yml, in a repository made for the purpose."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import classifier
import faults as f
import numpy as np
import pytest
import torch
import yaml

import torchgraphviz as tgv

ROOT = Path(__file__).parents[2]
WORKFLOW = ROOT / "examples" / "review-model.yml"
LINKS = ("PAGE", "WORKBOOK", "FILES")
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
    env |= {name: f"https://example.invalid/{name.lower()}" for name in LINKS}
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
    assert "3 layers went from W8A8 to W4A8" in Path("comment.md").read_text(encoding="utf-8")
    assert {"model.svg", "diff.xlsx", "baseline.json"} <= set(os.listdir("review"))


def test_its_links_lead_to_single_files_that_a_step_has_uploaded():
    steps = yaml.safe_load(WORKFLOW.read_text(encoding="utf-8"))["jobs"]["review"]["steps"]
    post = next(n for n, step in enumerate(steps) if step.get("name") == "Post the verdict")
    uploads = {
        f"${{{{ steps.{step['id']}.outputs.artifact-url }}}}": step["with"]
        for step in steps[:post]
        if "id" in step
    }
    for name, path in (("PAGE", "review/model.html"), ("WORKBOOK", "review/model.xlsx")):
        assert uploads[steps[post]["env"][name]] == {"path": path, "archive": False}


# The user's package lies under src/, and is found as `pip install -e .` would have it found.
PACKAGE_SCRIPT = """import shutil, sys
from project import VERSION
shutil.copy(f"../models/{VERSION}.pt2", sys.argv[1])
shutil.copy(f"../models/{VERSION}.float.pt2", sys.argv[2])
"""


def test_five_pull_requests(monkeypatch):
    """The one that adds it, a refactor, two retrainings, and a layer that is left in float."""
    accuracies = classifier.save_versions(Path("models"))
    Path("repository/src").mkdir(parents=True)
    monkeypatch.chdir("repository")
    monkeypatch.setenv("PYTHONPATH", str(Path("src").absolute()), prepend=os.pathsep)
    Path(".gitignore").write_text("/runner\n/review\n/*.md\n/requests\n")
    commit()
    Path("export_model.py").write_text(PACKAGE_SCRIPT)
    np.savez("inputs.npz", **classifier.inputs())

    def comment_on(version, failing=None):
        Path("src/project.py").write_text(f"VERSION = {version!r}\n")
        commit()
        for folder in ("runner", "review"):
            shutil.rmtree(folder, ignore_errors=True)
        programs = Path(sys.executable).parent
        assert first_failing_step(programs, skip=["Install"], GATE="true") == failing
        assert version in Path("src/project.py").read_text()
        comment = Path("comment.md").read_text(encoding="utf-8")
        shutil.copy("comment.md", f"../{version}.md")
        in_sight = re.sub("<details>.*?</details>", "", comment, flags=re.DOTALL)
        assert "Classifier" in comment.partition("**")[0] and ".pt2" not in comment
        assert "```mermaid" in in_sight and "![" not in comment
        assert all(f"(https://example.invalid/{name.lower()})" in in_sight for name in LINKS)
        assert {"model.html", "model.xlsx"} <= set(os.listdir("review"))
        return in_sight

    def verdict(word, old, new):
        return f"**{word}: accuracy {accuracies[old]:.1%} → {accuracies[new]:.1%} · "

    assert comment_on("first", failing="Gate").startswith("Nothing to compare with. The base")
    refactored = comment_on("refactored")
    assert verdict("About the same", "first", "refactored") in refactored
    assert "\n- " not in refactored
    assert verdict("Better", "refactored", "better") in comment_on("better")
    left_in_float = comment_on("float_head")
    assert verdict("About the same", "better", "float_head") in left_in_float
    assert "1 layer went from W8A8 to float: `head`." in left_in_float
    # Of 5,440 multiply-adds for an image, the head has 32 × 10.
    assert "94% in W8A8 (was 100%) and 6% in float (was 0%)" in left_in_float
    assert verdict("Worse", "float_head", "worse") in comment_on("worse", failing="Gate")
    assert Path("requests").read_text().splitlines() == [
        "POST repos/team/model/issues/1/comments",
        *["PATCH repos/team/model/issues/comments/7"] * 4,
    ]


def test_inputs_that_do_not_fit_the_base_still_give_a_comment():
    np.savez("inputs.npz", f.data(3, 5).numpy())
    for quantized in (f.xnnpack(f.three_layers()), four_bits()):
        save(quantized)
        commit()
    assert first_failing_step(Path(sys.executable).parent, skip=["Install"]) is None
    comment = Path("comment.md").read_text(encoding="utf-8")
    assert "There is no verdict" in comment and "3 layers went from W8A8 to W4A8" in comment


@pytest.mark.parametrize(("baseline", "failing"), [(None, "Check"), ("{", "Compare")])
def test_an_error_finding_or_a_damaged_baseline_fails_it(baseline, failing):
    save(f.with_unequal_pair(scale=2))
    if baseline:
        Path("baseline.json").write_text(baseline)
    assert first_failing_step(Path(sys.executable).parent, skip=["Install"]) == failing
    if not baseline:
        assert "Nothing to compare with" in Path("summary.md").read_text(encoding="utf-8")
