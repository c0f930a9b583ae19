"""What pip is asked to install, and what a user is told where a compiled package is left out."""

import sys
from pathlib import Path

import committed
import pytest
import saved
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager
from packaging import tags
from packaging.requirements import Requirement

ROOT = str(Path(__file__).parents[2])
COMPILED = {"pygraphviz", "ml-dtypes"}


# The wheels on PyPI decide each answer.
@pytest.mark.parametrize(
    ("system", "machine", "tag", "expected"),
    [
        ("linux", "x86_64", "manylinux_2_28_x86_64", COMPILED),
        ("linux", "aarch64", "manylinux_2_28_aarch64", COMPILED),
        ("linux", "x86_64", "manylinux_2_17_x86_64", set()),
        ("linux", "x86_64", "musllinux_1_2_x86_64", set()),
        ("darwin", "arm64", "macosx_14_0_arm64", COMPILED),
        ("win32", "AMD64", "win_amd64", COMPILED),
        ("win32", "ARM64", "win_arm64", {"ml-dtypes"}),
    ],
)
def test_nothing_is_required_that_needs_a_compiler(system, machine, tag, expected, monkeypatch):
    with monkeypatch.context() as platform:
        platform.setattr(sys, "platform", system)
        platform.setattr(tags, "platform_tags", lambda: [tag])
        required = map(Requirement, ProjectMetadata(ROOT, PluginManager()).core.dependencies)
    place = {"sys_platform": system, "platform_machine": machine}
    names = {each.name for each in required if not each.marker or each.marker.evaluate(place)}
    assert names & COMPILED == expected and "numpy" in names


@pytest.mark.parametrize("version", ["2.9.0", "2.15.0", "3.0"])
def test_the_torch_extra_admits_what_executorch_pins(version):
    (torch,) = ProjectMetadata(ROOT, PluginManager()).core.optional_dependencies["torch"]
    assert version in Requirement(torch).specifier


def without(*packages):
    return f"import sys; sys.modules.update(dict.fromkeys({packages}))"


def test_dot_alone_draws():
    archive = committed.ARCHIVES["pt2e_per_channel_ep"]
    done = saved.command_line("draw", archive, prelude=without("pygraphviz", "ml_dtypes"))
    assert (done.returncode, done.stderr) == (0, "")
    assert "conv2d" in Path("graph.svg").read_text("utf-8")


def test_with_no_graphviz_at_all_the_cure_is_named():
    options = {"prelude": without("pygraphviz"), "env": {"PATH": ""}}
    done = saved.command_line("draw", committed.SMALL_SNAPSHOT, **options)
    assert "Graphviz is missing. Install it" in done.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["graph.dot", "graph.xlsx"]
