"""`record` on real scripts. Each costs a cold import of torch, so one run serves many tests."""

import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import recipes as r
import stacks
from evidence import reaching_dequantize, sheets, svg_text, workbook_parameters
from ml_dtypes import bfloat16

import torchgraphviz as tgv

pytestmark = pytest.mark.xdist_group("record")
SCRIPTS = Path(__file__).parents[1] / "scripts"
RECORD = [sys.executable, "-m", "torchgraphviz", "record", "-o", "stages", "--json"]
PARTS = ["xnnpack", "methods", "blocks", "arm", "qnn", "refusing"]
PT2E = ["exported", "prepared", "converted"]
LOWERED = ["edge", "partitioned", "final"]
LOWERINGS = {
    "xnnpack": [*PT2E, "exported", *LOWERED],
    "method1": [*PT2E, "exported", "edge", "transformed", "partitioned", "final"],
    "method3": [*PT2E, "exported", "edge", "transformed", "partitioned", "final"],
    "blocks": ["exported", *LOWERED],
    "arm": [*PT2E, "exported", "edge", "partitioned", "arm", "arm", "final"],
    "qnn": [*PT2E, "edge", "transformed", "qnn"],
    "refusing": ["exported", "edge", "partitioned", "partitioned", "final"],
}
if stacks.EXECUTORCH == (1, 0):
    # Arm's serializer is not on PyPI, and QNN raises on an op that it does not know.
    for part in ("arm", "refusing"):
        PARTS.remove(part)
        del LOWERINGS[part]
NUMBER = {name: number for number, name in enumerate(LOWERINGS, 1)}


def record(*arguments, folder="."):
    done = subprocess.run([*RECORD, *arguments], cwd=folder, capture_output=True, text=True)
    *printed, last = done.stdout.splitlines()
    stages = Path(folder, "stages")
    return SimpleNamespace(
        **json.loads(last),
        status=done.returncode,
        printed=printed,
        stderr=done.stderr,
        folder=Path(folder),
        file=stages.joinpath,
        book=sheets(stages / "lowering.xlsx"),
        markdown=(stages / "lowering.md").read_text("utf-8"),
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    found = record(
        SCRIPTS / "lower_everything.py", ".", *PARTS, folder=tmp_path_factory.mktemp("r")
    )
    assert found.status == 0, found.stderr
    return found


def rows(run, sheet, lowering):
    return [row for row in run.book[sheet] if row["lowering"] == NUMBER[lowering]]


def stage(run, lowering, kind):
    """The name of the last stage of that kind."""
    return [name for name in run.lowerings[NUMBER[lowering] - 1]["stages"] if kind in name][-1]


def chosen(run, lowering):
    """The quantizer's scales, as the script read them from its observers."""
    return json.loads((run.folder / f"{lowering}.json").read_text())


def test_the_script_prints_and_writes_what_it_does_without_us(run):
    command = [sys.executable, SCRIPTS / "lower_everything.py", ".", *PARTS]
    plain = subprocess.run(command, capture_output=True, text=True, check=True)
    assert run.printed == plain.stdout.splitlines()
    stamp = re.compile(r"^W\d{4} [\d:.]+ \d+ ", re.MULTILINE)  # torch logs the time and process
    assert stamp.sub("", run.stderr.partition("Recorded ")[0]) == stamp.sub("", plain.stderr)
    for name in (part for part in PARTS if part != "qnn"):  # QNN writes no file without its SDK.
        assert (run.folder / f"{name}.pte").read_bytes() == Path(f"{name}.pte").read_bytes(), name


def test_each_model_and_method_has_its_own_stages_and_no_others(run):
    assert run.warnings == []
    assert [[name[3:] for name in e["stages"]] for e in run.lowerings] == list(LOWERINGS.values())
    assert [each["model"] for each in run.lowerings[1:3]] == ["Dense.first", "Dense.second"]
    names = [each["name"] for each in run.stages]
    assert names[:3] == ["01-exported", "02-prepared", "03-converted"]
    # So the exports that the quantizers and passes make for themselves are not among them.
    assert set(names) == {name for each in run.lowerings for name in each["stages"]}
    for name in names:
        assert tgv.read(run.file(f"{name}.json")).ops
        assert name in svg_text(run.file(f"{name}.svg"))[0]


def test_every_hook_is_there_in_the_versions_that_we_pin(run):
    assert {row["state"] for row in run.book["Hooks"]} == {"hooked"}


@pytest.mark.parametrize(
    ("lowering", "last"), [("xnnpack", "final"), ("method1", "final"), ("qnn", "qnn")]
)
def test_the_quantizers_scales_are_followed_to_the_end(run, lowering, last):
    stages = run.lowerings[NUMBER[lowering] - 1]["stages"]
    assert stages[-1].endswith(last)
    for name in ("x", "fc.weight", "linear"):
        scales = chosen(run, lowering)[name]
        found = {
            row["stage"]: (np.float32(row["scale_min"]), np.float32(row["scale_max"]))
            for row in rows(run, "Encodings", lowering)
            if row["name"] == name
        }
        assert found == dict.fromkeys(stages[1:], (min(scales), max(scales))), name
    assert rows(run, "Moves", lowering) == []


def test_arms_own_form_has_the_scales_that_tosa_drops(run):
    first, second = (name for name in run.lowerings[4]["stages"] if name.endswith("arm"))
    found = {(row["name"], row["stage"]): row for row in rows(run, "Encodings", "arm")}
    for name, where in (("conv.weight", first), ("fc.weight", second), ("linear", second)):
        assert np.float32(found[name, where]["scale_max"]) == max(chosen(run, "arm")[name])
    for name in ("conv.weight", "fc.weight"):
        assert found[name, stage(run, "arm", "final")]["scheme"] == "unreadable"
    assert not any("const_shape" in name for name, _ in found)
    assert rows(run, "Moves", "arm") == []
    assert any("cannot be read" in str(row) for row in run.book["Summary"])


def test_the_pass_that_moved_a_scale_is_named(run):
    moved_at = stage(run, "method3", "transformed")
    (move,) = rows(run, "Moves", "method3")
    assert (move["stage"], move["name"], move["change"]) == (moved_at, "fc.weight", "×2")
    (scale,) = chosen(run, "method3")["fc.weight"]
    weights = [row for row in rows(run, "Encodings", "method3") if row["name"] == "fc.weight"]
    assert [np.float32(row["scale_min"]) for row in weights] == [scale] * 4 + [2 * scale] * 3
    first_moved = {row["name"]: row["first_moved"] for row in run.book["Tensors 3"]}
    assert (first_moved["fc.weight"], first_moved["x"]) == (moved_at, None)
    assert f"| A scale moved | {moved_at} | fc.weight: ×2 |" in run.markdown


def test_the_backends_own_rounding_of_scales_is_listed_and_is_no_move(run):
    assert rows(run, "Moves", "blocks") == []
    scales = np.float32(chosen(run, "blocks")["fc.weight"])
    weights = [row for row in rows(run, "Encodings", "blocks") if row["name"] == "fc.weight"]
    expected = [scales.max()] * 3 + [np.float32(scales.astype(bfloat16).max())]
    assert [np.float32(row["scale_max"]) for row in weights] == expected
    notes = {each["name"]: each["note"] for each in run.stages}
    assert notes[stage(run, "blocks", "exported")].startswith("After quantize_ at lower_everything")


def test_a_finding_is_placed_at_the_stage_that_brought_it(run):
    found = [row for row in rows(run, "Findings", "qnn") if row["rule"] == "moved-encoding"]
    # QNN's quantizer splits GLU into two slices, and observes each apart from the whole.
    (row,) = found
    assert (row["name"], row["stage"]) == ("slice_1", stage(run, "qnn", "prepared"))
    assert "as in 1 other place" in row["message"]


SOFTMAX = "XNNPACK: dim must be the last dim, got dim = 0 for tensor of rank 2"
SILENCE = "XNNPACK gave no reason"
POOL = (
    "XNNPACK: aten.max_pool2d.default was split up: "
    "stride ([2, 2]) must be less than or equal to kernel size ([1, 1])"
)


@pytest.mark.parametrize(
    ("lowering", "expected"),
    [
        (
            "xnnpack",
            {
                "_softmax": SOFTMAX,
                "cumsum": SILENCE,
                "max_pool2d_with_indices": POOL,
            },
        ),
        (
            "arm",
            {"topk": "Arm: Not included in BaseTOSASupportList or a registered tosa_support_check"},
        ),
        (
            "refusing",
            {
                "cumsum": "Vulkan: no operator implementation. QNN: Skipped",
                "atan": "Vulkan: no operator implementation. QNN: No node visitor, unsupported",
            },
        ),
    ],
)
def test_fallbacks_have_the_backends_own_reasons(run, lowering, expected):
    listed = rows(run, "Fallbacks", lowering)
    assert {row["op"]: row["reason"] for row in listed} == expected
    assert {row["stage"] for row in listed} == {stage(run, lowering, "partitioned")}
    for kind in ("partitioned", "final"):
        name = stage(run, lowering, kind)
        tgv.draw_graph(run.file(f"{name}.json"), "stage.xlsx")
        on_sheet = {row["op"]: row["reason"] for row in sheets("stage.xlsx")["Fallbacks"]}
        assert on_sheet.items() >= expected.items()
        on_cards = " ".join(svg_text(run.file(f"{name}.svg")))
        assert all(reason in on_cards for reason in expected.values())


def test_a_script_that_raises_midway_leaves_its_stages_and_the_place():
    run = record(SCRIPTS / "stop_midway.py", "raise")
    assert run.status == 1
    assert [each["name"] for each in run.stages] == ["01-exported"]
    assert tgv.read(run.file("01-exported.json")).ops[0].title == "relu"
    assert run.ending.splitlines() == [
        "The script ended with exit status 1 after 01-exported.",
        "It stopped in export, called at stop_midway.py:26: export(Stopping(), INPUTS)",
        "The error was ValueError",
    ]
    assert "The error was ValueError" in run.markdown
    traceback = run.stderr.partition("Recorded ")[0]
    assert traceback.endswith("ValueError: no good\n") and "hooks.py" not in traceback


def test_a_script_that_dies_without_a_word_does_too():
    run = record(SCRIPTS / "stop_midway.py", "die")
    assert run.status == 137
    assert "signal 9" in run.ending and "in export, called at stop_midway.py:26" in run.ending
    assert "relu" in svg_text(run.file("01-exported.svg"))


def test_our_shortfalls_are_warnings_and_sys_exit_is_the_scripts():
    # This stands for a version of ExecuTorch that has renamed one function and moved the rest.
    other = Path("executorch/exir/program")
    other.mkdir(parents=True)
    Path("executorch/__init__.py").touch()
    (other / "_program.py").write_text("def to_edge_v2(): pass")
    Path("job.py").write_text((SCRIPTS / "exit_early.py").read_text())
    run = record("job.py")
    assert (run.status, run.printed) == (3, ["freed"])
    assert [each["name"] for each in run.stages] == ["02-exported", "03-prepared"]
    assert run.stages[1]["note"] == "Read before calibration"
    assert run.lowerings[0]["first_finding"] is None
    for expected in (
        "Could not record 01-exported: WriteError",
        "has no executorch.exir.program._program.to_edge, so the recording may lack the edge stage",
        "has no executorch.exir.backend.utils.WhyNoPartition.__call__",
        "no export followed the quantize_ at job.py",
    ):
        assert any(expected in warning for warning in run.warnings), expected
        assert expected in run.stderr


def test_the_documented_pass_draws_inside_qualcomms_pass_list():
    from executorch.backends.qualcomm.utils.utils import capture_program

    page = (Path(__file__).parents[2] / "docs/lowering.md").read_text("utf-8")
    (sample,) = [c for c in re.findall("```python\n(.*?)```", page, re.DOTALL) if "passes_job" in c]
    exec(sample, names := {"tgv": tgv})
    options = {name: names[name] for name in ("passes_job", "dep_table")}
    module, inputs = r.qnn_converted(), r.two_branch()[1]
    expected = reaching_dequantize(module, inputs)
    drawn = capture_program(module, inputs, **options).exported_program
    assert {each for _, each in workbook_parameters(sheets("out/qnn_000.xlsx"))} == expected
    assert "conv 3×3" in " ".join(svg_text("out/qnn_000.svg"))
    assert str(drawn.graph) == str(capture_program(module, inputs).exported_program.graph)


EXPORTING = """
import os, subprocess, sys, torch
for _ in range(int(sys.argv[1])):
    torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
"""


def test_only_our_own_files_are_replaced_and_only_by_a_recording():
    def listed():
        return {p.name: p.read_bytes() for p in Path("stages").iterdir() if p.is_file()}

    Path("job.py").write_text(EXPORTING)
    record("job.py", "3")
    Path("stages/03-exported.svg").write_text("my own drawing")
    before = listed()
    assert record("-m", "no_such_module").status == 1
    assert listed() == before
    record("job.py", "1")
    first = {"01-exported.json", "01-exported.svg", "lowering.md", "lowering.xlsx"}
    assert listed().keys() == first | {"03-exported.svg", ".torchgraphviz-checksums"}
    before = listed()
    assert "it went into" in record("job.py", "3").stderr
    assert listed() == before
    assert len(list(Path("stages").glob("recording-*/*.svg"))) == 3


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("subprocess.run(['false', *sys.argv, os.getcwd(), 'SECRET'], check=True)", "CalledProc"),
        ("raise OSError(f'Cannot log in with {sys.argv[2]} from {os.getcwd()}')", "OSError"),
        ("raise RuntimeError('cannot reach https://user:SECRET@example.invalid')", "RuntimeError"),
        ("torch.nn.Conv2d(1, 1, 1, padding=sys.argv[2])", "Invalid padding string … should be"),
    ],
)
def test_no_argument_or_folder_reaches_the_reports(ending, said):
    Path("job.py").write_text(EXPORTING + ending)
    run = record("job.py", "1", "--token=SECRET")
    assert said in run.ending
    for text in (run.markdown, str(run.book), run.ending):
        assert "SECRET" not in text and Path.cwd().parent.name not in text
