"""The commands that run a model."""

import json
import subprocess
import sys
from pathlib import Path

import interpreted
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from interpreted import IMAGES, float_cnn, quantized_cnn
from openpyxl import load_workbook
from recipes import Fn, built
from torch import nn
from torch.export import Dim, export

import torchgraphviz as tgv
from torchgraphviz.cli import main
from torchgraphviz.run.sources import opened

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


@pytest.mark.parametrize("name", ["extract", "run", "measure"])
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
    assert str(opened("m.pt2").graph) == str(tgv.read("m.pt2"))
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
