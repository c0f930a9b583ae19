"""Qualcomm's real compiler and its emulator. `make test-qnn` installs them and runs these."""

import copy
import subprocess
import sys
from pathlib import Path

import models
import pytest
import torch
from evidence import sheets, svg_text
from spoiling import spoiling
from tiny import Net, qnn_quantizer
from torch import nn

import torchgraphviz as tgv

SCRIPT = """
import models, torch
from tiny import Net
torch.manual_seed(0)
layers = {"a": torch.nn.Linear(8, 8), "b": torch.nn.Linear(8, 4)}
model = Net(lambda m, x: m.b(m.a(x).relu().erfinv().sigmoid()), **layers)
program = models.quantize_for_qnn(model.eval(), (torch.randn(2, 8) / 9,))
models.lower_to_qnn(program).to_executorch()
"""


def saved(program):
    Path("model.pte").write_bytes(models.lower_to_qnn(program).to_executorch().buffer)
    return "model.pte"


@pytest.fixture(scope="module")
def cnn():
    return models.quantize_for_qnn(*models.small_cnn())


def test_a_file_states_its_chip_and_is_verified_by_a_run(cnn):
    path, inputs = saved(cnn), cnn.example_inputs[0]
    (delegate,) = (scope for scope in tgv.read(path).scopes if scope.backend)
    specs = dict(delegate.compile_specs)
    assert (specs["SoC"], specs["HTP"][:3], specs["precision"]) == ("SM8650", "V75", "quantized")
    assert "SM8650" in svg_text(tgv.draw_graph(path, "model.svg").files["svg"])
    assert tgv.verify(path, cnn).outcome == "inconclusive"
    assert tgv.verify(path, cnn, inputs).outcome == "passed"
    other = copy.deepcopy(cnn)
    other.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)[
        0
    ].target = torch.ops.aten.sub.Tensor
    other.graph_module.recompile()
    assert not tgv.verify(path, other, inputs).passed


@pytest.mark.parametrize("scheme", ["use_8a8w", "use_16a8w"])
def test_locate_agrees_with_a_healthy_model_and_finds_a_spoiled_op(scheme):
    program = models.quantize_for_qnn(*models.small_cnn(), scheme)
    assert tgv.locate(program, models.lower_to_qnn).outcome == "agrees"
    spoiled = spoiling(models.lower_to_qnn, "block.conv2", torch.ops.aten.conv2d.default)
    assert [op.module for op in tgv.locate(program, spoiled).ops if op.differs] == ["block.conv2"]


def test_the_wrappers_that_were_compiled_have_the_programs_scales(cnn, monkeypatch):
    from executorch.backends.qualcomm.qnn_preprocess import QnnBackend

    graphs, build = [], QnnBackend._build_op_wrappers

    def drawing(*arguments, **options):
        wrappers = build(*arguments, **options)
        graphs.append(tgv.draw_graph(wrappers, "wrappers", names=cnn).graph)
        return wrappers

    monkeypatch.setattr(QnnBackend, "_build_op_wrappers", staticmethod(drawing))
    saved(cnn)
    (stem,) = (t for t in graphs[-1].tensors if t.name == "stem.weight")
    (restore,) = (
        node.args[1]
        for node in cnn.graph.nodes
        if "dequantize_per_channel" in str(node.target)
        and node.args[0].meta["val"].shape[1:2] == (3,)
    )
    scales = cnn.state_dict[cnn.graph_signature.inputs_to_buffers[restore.name]]
    assert stem.encodings[0].scales.tolist() == scales.tolist()


def test_record_follows_the_real_flow(monkeypatch):
    root = Path(__file__).parents[2]
    folders = f"{root / 'examples'}:{root / 'tests/support'}"
    monkeypatch.setenv("PYTHONPATH", folders, prepend=":")
    Path("export.py").write_text(SCRIPT)
    line = [sys.executable, "-m", "torchgraphviz", "record", "-o", "stages", "export.py"]
    subprocess.run(line, check=True)
    book = sheets(Path("stages/lowering.xlsx"))
    assert any(row["stage"].endswith("qnn") for row in book["Stages"]) and not book.get("Moves")
    reasons = {row["op"]: row["reason"] for row in book["Fallbacks"]}
    assert reasons["erfinv"].startswith("QNN: ")
    final = tgv.read(next(Path("stages").glob("*final.json")))
    assert "the graph that its compiler was given" in Path("stages/lowering.md").read_text()
    assert any(t.is_weight and t.encodings for t in final.tensors)


def test_suggest_proves_its_plan_on_the_emulator():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.b(m.a(x).relu()), a=nn.Linear(32, 32), b=nn.Linear(32, 8)).eval()
    batches = [(torch.rand(64, 32),) for _ in range(4)]
    plan = tgv.suggest(model, qnn_quantizer(), batches, target_db=37, lower=models.lower_to_qnn)
    assert plan.reached and "passes verify" in str(plan), plan
