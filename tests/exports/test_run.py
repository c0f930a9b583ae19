"""The commands that run a model."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import interpreted
import ml_dtypes
import models
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from interpreted import IMAGES, float_cnn, quantized_cnn
from openpyxl import load_workbook
from recipes import Fn, built
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim, export

import torchgraphviz as tgv
from torchgraphviz.cli import main
from torchgraphviz.run.engine.model import open_program

(IMAGE,) = IMAGES[0]


def command(line, status=0):
    result = CliRunner().invoke(main, line.split())
    assert result.exit_code == status, result.output
    return result.stderr if status == 2 else result.stdout


@pytest.fixture
def cnn():
    torch.export.save(quantized_cnn(), "m.pt2")
    np.savez("x.npz", image=IMAGE)
    return interpreted.values(quantized_cnn(), IMAGE)


@pytest.fixture
def mixed():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(50, 2), nn.Embedding(7, 2)

        def forward(self, ids, places, mask, level, pixels):
            x = self.words(ids.reshape(-1)) + self.places((places + 2).flatten())
            return {"sum": x * mask.reshape(-1, 1), "rest": level + pixels.sum()}

    whole = [torch.zeros(2, 100, dtype=dtype) for dtype in (torch.long, torch.int32, torch.bool)]
    inputs = (*whole, torch.ones(500).bfloat16(), torch.zeros(900, dtype=torch.uint8))
    rows = {0: Dim("rows", max=9)}
    torch.export.save(export(Model(), inputs, dynamic_shapes=(*[rows] * 3, None, None)), "m.pt2")


@pytest.mark.parametrize("name", ["extract", "run", "measure", "blame"])
def test_help_says_that_running_trusts_the_file(name):
    assert "running a model file trusts it" in " ".join(command(f"{name} --help").split())


@pytest.mark.parametrize(
    "name",
    [
        *("pt2e_per_channel_ep", "ao_8da4w_ep", "cond_ep", "while_loop_ep", "scan_ep", "map_ep"),
        *("autocast_no_grad_ep", "kv_cache_functional_ep", "data_dependent_ep", "constants_ep"),
    ],
)
def test_a_file_runs_under_the_ids_that_it_shows_and_gives_torchs_outputs(name):
    program = built(name)
    torch.export.save(program, "m.pt2")
    assert str(open_program("m.pt2").graph) == str(tgv.read("m.pt2"))
    np.savez("x.npz", *program.example_inputs[0])
    command("run m.pt2 --inputs x.npz -o out.npz")
    results = torch.export.load("m.pt2").module()(*program.example_inputs[0])
    expected = [each for each in torch.utils._pytree.tree_leaves(results) if each is not None]
    for found, value in zip(np.load("out.npz").values(), expected, strict=True):
        assert np.array_equal(found, torch.as_tensor(value).detach().float())


def test_values_are_printed_and_saved(cnn):
    id = tgv.read("m.pt2").find_id("add")
    printed = command(f"run m.pt2 --inputs x.npz --node relu --node {id} -o out/v.npz")
    saved = np.load("out/v.npz")
    for key, name in {"relu": "relu", id: "add", "output": "softmax"}.items():
        assert np.array_equal(saved[key], cnn[name])
    assert f"{cnn['add'].max():.4g}" in printed and "random" not in printed


def test_expect_names_the_first_tensor_in_graph_order(cnn):
    command("run m.pt2 --inputs x.npz --node all -o all.npz")
    assert "As expected" in command("run m.pt2 --inputs x.npz --expect all.npz")
    wrong = cnn["add"].clone()
    wrong[0, 1, 2, 3] += 1
    np.savez("g.npz", output=cnn["softmax"] * 2, add=wrong, relu=cnn["relu"])
    printed, graph = command("run m.pt2 --inputs x.npz --expect g.npz", 1), tgv.read("m.pt2")
    assert f"First to depart: {graph.find_id('add')} add in block: 1 of 4,096" in printed
    assert "most at [0, 1, 2, 3]" in printed and "2 of 3 depart" in printed
    assert f"last to agree before it: {graph.find_id('relu')}" in printed
    command("run m.pt2 --inputs x.npz --expect g.npz --atol 2")


def test_a_devices_integers_may_be_one_step_off(cnn):
    (writer,) = next(n for n in quantized_cnn().graph.nodes if n.name == "relu").users
    stored = cnn[writer.name].int().flatten()
    for golden, status in [(stored + 1, 0), (stored + 2, 1), (cnn["relu"] * np.nan, 1)]:
        np.savez("g.npz", relu=golden)
        command("run m.pt2 --inputs x.npz --expect g.npz", status)
    np.savez("g.npz", relu=cnn["relu"][0])
    assert "its shape is" in command("run m.pt2 --inputs x.npz --expect g.npz", 1)


def test_profile_lists_every_op_and_module(cnn):
    *_, ops, modules = command("run m.pt2 --inputs x.npz --profile").split("\n\n")
    rows = [line.split() for line in ops.splitlines()[1:]]
    assert {row[2] for row in rows} == {op.id for op in tgv.read("m.pt2").ops}
    times = {line.split()[2]: float(line.split()[0]) for line in modules.splitlines()[1:]}
    inside = sum(float(row[0]) for row in rows if row[-1].startswith("block"))
    assert times["block"] == pytest.approx(inside, abs=0.01) and "block.conv1" in times


def test_random_inputs_fit_the_model(mixed):
    def drawn(options=""):
        nodes = "--node ids --node places --node mask --node level --node pixels"
        assert "random inputs" in command(f"run m.pt2 --random {nodes} -o v.npz {options}")
        return dict(np.load("v.npz"))

    def ends(array):
        return array.min(), array.max()

    found = drawn("--set ids_dim0=9")
    assert found["ids"].shape == found["mask"].shape == (9, 100) and found["mask"].all()
    assert [ends(found[key]) for key in ("ids", "places")] == [(0, 49), (0, 4)]
    assert found["pixels"].max() > 250 and found["places"].dtype == np.int32
    assert {"sum", "rest"} < found.keys()
    found = drawn("--range ids=3..5 --range level=-2..-1 --range mask=0..1 --shape mask=1,100")
    assert ends(found["ids"]) == (3, 5) and found["ids"].shape == (1, 100)
    assert -2 <= found["level"].min() < found["level"].max() <= -1 and not found["mask"].all()
    first, again, other = (drawn(f"--seed {seed}")["ids"] for seed in (1, 1, 2))
    assert first.shape == (2, 100) and (first == again).all() and (first != other).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "either --inputs X.npz or --random"),
        ("--random --range ids=5", "such as x=-1..1"),
        ("--random --range idz=0..1", "Did you mean ids"),
        ("--random --range pixels=0..300", "within 0..255"),
        ("--random --range ids=0..99", "embedding in words failed"),
        ("--random --set ids_dim0=10", "out of range"),
        ("--random --method decode", "no method 'decode'"),
        ("--random --node 999", "Ids run from %0"),
        ("--random --expect x.npz", "In x.npz: No node is called 'nothing'"),
        ("--inputs x.npz", "No input is called 'nothing'"),
        ("--inputs absent.npz", "There is no file absent.npz"),
        ("--inputs text.npz", "Cannot read text.npz"),
        ("--inputs objects.npz", "holds more than numbers"),
    ],
)
def test_mistakes_end_with_status_2(mixed, options, message):
    np.savez("x.npz", nothing=[1])
    np.savez("objects.npz", ids=np.array([None]))
    Path("text.npz").write_text("1, 2")
    assert message in command(f"run m.pt2 {options}", 2)


def test_extract_saves_a_part(cnn):
    printed = command("extract m.pt2 add --from conv2d_2 --from relu -o out/part.pt2")
    assert "conv2d_2: float32 [1, 16, 16, 16]" in printed
    part = torch.export.load("out/part.pt2").module()
    assert torch.equal(part(cnn["conv2d_2"], cnn["relu"]), cnn["add"])
    assert "is an input of this job" in command("extract m.pt2 add -o m.pt2", 2)


def test_extract_binds_sizes(mixed):
    assert "-> (float32 [300, 2])" in command("extract m.pt2 embedding --set ids_dim0=3 -o p.pt2")


def test_measure_prints_valid_json_and_writes_files(cnn):
    torch.export.save(float_cnn(), "float.pt2")
    np.savez("rest.npz", np.stack([x.double() for (x,) in IMAGES[1:]]))
    line = "measure m.pt2 --inputs x.npz --inputs rest.npz --reference float.pt2"
    found = json.loads(command(f"{line} --json -o out/e"), parse_constant=pytest.fail)
    expected = tgv.measure(quantized_cnn(), IMAGES, reference=float_cnn()).tensors
    assert [(t["id"], t["local_sqnr_db"], t["total_sqnr_db"]) for t in found["tensors"]] == [
        (t.id, min(t.local_sqnr_db, 999), t.total_sqnr_db) for t in expected
    ]
    assert found["batches"] == 3 and not found["is_random"]
    assert "Error" in load_workbook("out/e.xlsx").sheetnames and Path("out/e.svg").exists()
    assert command(line).splitlines()[3].startswith(expected[0].id)


def test_measure_gives_several_models_a_row_each(cnn):
    programs = {
        "m.pt2": quantized_cnn(),
        "coarse.pt2": models.quantize_pt2e(*interpreted.cnn(), is_per_channel=False),
        "float.pt2": float_cnn(),
    }
    for path, program in programs.items():
        torch.export.save(program, path)
    truth = float_cnn().module()(IMAGE)
    line = "measure m.pt2 coarse.pt2 --inputs x.npz --reference float.pt2"
    found = {row["model"]: row for row in json.loads(command(f"{line} --json"))["models"]}
    printed = {row.split()[0]: row for row in command(line).splitlines()[3:]}
    for path in ("m.pt2", "coarse.pt2"):
        expected = interpreted.sqnr(truth, programs[path].module()(IMAGE))
        assert found[path]["metrics"][0]["value"] == pytest.approx(expected, abs=0.01)
        assert f"{expected:.1f} dB" in printed[path]
    # A scale for each of 16 + 16 + 16 + 10 channels, in place of one for each of four layers.
    assert found["m.pt2"]["packed_bytes"] - found["coarse.pt2"]["packed_bytes"] == 4 * (58 - 4)
    assert "Give --reference" in command("measure m.pt2 coarse.pt2 --random", 2)


def test_measuring_on_random_data_says_so(cnn):
    assert "2 batches of random data" in command("measure m.pt2 --random --batches 2 -o e.xlsx")
    assert "random data" in str(list(load_workbook("e.xlsx")["Error"].values))
    assert json.loads(command("measure m.pt2 --random --json"))["is_random"]


def test_a_fresh_process_imports_the_op_libraries(cnn):
    line = [
        sys.executable,
        "-m",
        "torchgraphviz",
        "run",
        "m.pt2",
        "--inputs",
        "x.npz",
        "-o",
        "v.npz",
    ]
    subprocess.run(line, check=True)
    assert np.array_equal(np.load("v.npz")["output"], cnn["softmax"])


def test_a_missing_op_library_is_named():
    with torch.library._scoped_library("vendor", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
        program = export(Fn(lambda m, x: torch.ops.vendor.twice(x)), (torch.ones(2),))
        torch.export.save(program, "m.pt2")
    assert "no loaded library defines: vendor.twice" in command("run m.pt2 --random", 2)


# ---------------------------------------------------------------- Files

LEFT, RIGHT = torch.arange(6.0).reshape(2, 3), torch.tensor([[8, 5, 7], [1, 1, 4]]).int()


@pytest.fixture
def difference():
    class Model(nn.Module):
        def forward(self, left, right):
            return interpreted.requantized(left - 2 * right, 0.5)

    torch.export.save(export(Model(), (LEFT, RIGHT)), "m.pt2")
    Path("data").mkdir()
    LEFT.numpy().tofile("data/a.raw"), RIGHT.numpy().tofile("data/b.bin")
    return LEFT - 2 * RIGHT


def listing(text):
    return lambda path: Path(path).write_bytes(text.encode())


@pytest.mark.parametrize(
    ("path", "write"),
    [
        ("x.pt", lambda path: torch.save((LEFT, RIGHT), path)),
        ("x.pt", lambda path: torch.save({"right": RIGHT, "left": LEFT.bfloat16()}, path)),
        ("x.safetensors", lambda path: save_file({"right": RIGHT, "left": LEFT}, path)),
        ("data/x.txt", listing("a.raw b.bin\n")),
        ("x.txt", listing("\ufeff#output\r\n\r\nright:=data/b.bin\tleft:=data/a.raw \r\n")),
    ],
)
def test_inputs_as_people_have_them(difference, path, write):
    write(path)
    command(f"run m.pt2 --inputs {path} -o y.npy")
    assert np.array_equal(np.load("y.npy"), difference)


def test_one_array_as_a_bfloat16_npy_or_a_raw_file():
    torch.export.save(export(Fn(lambda m, x: x * 2), (LEFT,)), "m.pt2")
    np.save("x.npy", LEFT.numpy().astype(ml_dtypes.bfloat16))
    LEFT.numpy().tofile("x.raw")
    for path in ("x.npy", "x.raw"):
        command(f"run m.pt2 --inputs {path} -o y.npy")
        assert np.array_equal(np.load("y.npy"), LEFT * 2)


@pytest.mark.parametrize("path", ["y.pt", "y.safetensors", "y.npy", "y.raw", "y.txt"])
def test_golden_values_as_people_have_them(difference, path):
    np.savez("x.npz", LEFT, RIGHT)
    Path("y.txt").write_text("output:=y.raw")
    for golden, status in ((difference, 0), (difference.flip(0), 1)):
        torch.save(golden, "y.pt"), save_file({"output": golden}, "y.safetensors")
        np.save("y.npy", golden), golden.numpy().tofile("y.raw")
        command(f"run m.pt2 --inputs x.npz --expect {path}", status)


def test_each_line_of_an_input_list_is_a_batch(difference):
    Path("data/x.txt").write_text("a.raw b.bin\n" * 3)
    assert "on 3 batches" in command("measure m.pt2 --inputs data/x.txt")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.raw b.bin\na.raw c.raw", "Line 2 of data/x.txt names 'c.raw'"),
        ("a.raw x.txt", "bytes of data/x.txt do not make input right"),
        ("left:=a.raw left:=a.raw", "names 'left' twice"),
        ("a.raw b.bin a.raw b.bin", "has 4 files"),
        ("a.raw", "Input right is missing"),
        ("", "is empty"),
    ],
)
def test_a_bad_input_list_is_explained(difference, text, message):
    Path("data/x.txt").write_text(text)
    assert message in command("run m.pt2 --inputs data/x.txt", 2)


def test_a_pt_file_may_hold_only_tensors(difference):
    torch.save(nn.Linear(2, 2), "x.pt")
    assert "Save plain tensors" in command("run m.pt2 --inputs x.pt", 2)


@pytest.mark.parametrize(
    "line",
    [
        "run m.pt2 --random -o m.pt2",
        "run m.pt2 --random -o data/../link.npz",
        "run m.pt2 --inputs x.npz -o x.npz",
        "run m.pt2 --random --expect x.npz -o x.npz",
        "run m.pt2 --inputs x.txt -o data/b.bin",
        "extract m.pt2 sub -o link.npz",
        "measure m.pt2 --inputs x.txt -o a -f md",
        "measure m.pt2 --random --reference a.md -o a.md",
        "blame m.pt2 --inputs x.txt -o a.md",
        "blame a.md --random -o a -f svg,md",
        "draw a.md -o a -f md",
        "draw m.pt2 --names a.md -o a.md",
        "diff m.pt2 a.md -o a",
        "diff m.pt2 m.pt2 --inputs x.txt -o a",
        "verify m.pte m.pt2 --inputs x.txt -o data/b.bin",
    ],
)
def test_no_command_writes_over_an_input(difference, line):
    np.savez("x.npz", LEFT, RIGHT), LEFT.numpy().tofile("a.md")
    Path("x.txt").write_text("a.md data/b.bin")
    Path("link.npz").hardlink_to("m.pt2")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert "is an input of this job" in command(line, 2)
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_an_output_holds_what_its_name_says(difference):
    assert "can hold one array" in command("run m.pt2 --random --node sub -o y.npy", 2)
    assert "not as .pt" in command("run m.pt2 --random -o y.pt", 2)
    assert not list(Path().glob("y.*"))


def test_a_repacked_archive_runs(cnn):
    """As `zip -r` leaves it: compressed, in another order, and with entries for its folders."""
    with zipfile.ZipFile("m.pt2") as archive:
        archive.extractall("unpacked")
    with zipfile.ZipFile("repacked.pt2", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(Path("unpacked").rglob("*")):
            archive.write(path, path.relative_to("unpacked"))
    command("run repacked.pt2 --inputs x.npz -o y.npy")
    assert np.array_equal(np.load("y.npy"), cnn["softmax"])


def test_input_files_as_users_save_them():
    from collections import UserDict

    from click.testing import CliRunner

    from torchgraphviz.cli import main

    def measured(name):
        return CliRunner().invoke(main, ["measure", "m.pt2", "--inputs", name])

    x = torch.randn(4, 8)
    torch.export.save(torch.export.export(torch.nn.Linear(8, 8), (x,)), "m.pt2")
    np.savez("labels.npz", input=x, labels=np.arange(4))
    np.savez("stacked.npz", input=torch.stack([x] * 3), labels=np.zeros((3, 4)))
    np.save("long.npy", x.numpy().astype(np.longdouble))
    torch.save([{"input": x, "labels": x}, (x,)], "list.pt")
    for name, count in {"labels.npz": 1, "stacked.npz": 3, "long.npy": 1, "list.pt": 2}.items():
        assert f"on {count} batch" in measured(name).stdout
    for held in (UserDict(input=x), {"input": x.numpy()}):
        torch.save(held, "objects.pt")
        assert "it holds an object of" in measured("objects.pt").stderr


@pytest.mark.parametrize("values", [np.random.default_rng(0).normal(size=(3, 8)), np.ones((3, 8))])
def test_a_raw_file_of_doubles_is_not_taken_for_a_larger_batch(values):
    shapes = ({0: Dim("batch", max=64)},)
    torch.export.save(export(nn.Linear(8, 8), (torch.ones(2, 8),), dynamic_shapes=shapes), "m.pt2")
    values.tofile("doubles.raw")
    assert "seems to hold float64" in command("run m.pt2 --inputs doubles.raw", 2)
    values.astype(np.float32).tofile("floats.raw")
    assert "[3, 8]" in command("run m.pt2 --inputs floats.raw")
