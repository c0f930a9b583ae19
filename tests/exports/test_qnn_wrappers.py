"""QNN's op wrappers, and our DrawGraph held against ExecuTorch's own."""

import ast
import random
from pathlib import Path

import committed
import pytest
import recipes as r
import torch
from evidence import sheets, svg_text
from executorch.backends.qualcomm.debugger.utils import DrawGraph as Original
from executorch.backends.qualcomm.utils.utils import capture_program
from recipes import built
from torch import nn

import torchgraphviz as tgv
from torchgraphviz.qnn import DrawGraph

pytestmark = pytest.mark.xdist_group("recipes")


def float_wrappers(model, x, dump=False):
    program = capture_program(model.eval(), (x,)).exported_program
    return r.qnn_wrappers(program, dump)


def first_two_sheets(path):
    """As a script written for the original reads them."""
    return [
        (title, [(row["name"], *map(ast.literal_eval, list(row.values())[1:])) for row in rows])
        for title, rows in list(sheets(path).items())[:2]
    ]


@pytest.mark.parametrize("name", ["8a8w", "multi_output", "requantize", "block"])
def test_the_first_sheets_are_the_originals(name):
    wrappers = built(f"qnn_{name}_wrappers")
    Original("theirs", ".", wrappers)
    DrawGraph("ours", ".", wrappers)
    expected = first_two_sheets("theirs.xlsx")
    assert all(rows for _, rows in expected)
    assert first_two_sheets("ours.xlsx") == expected


def test_files_and_the_dot_graph():
    drawn = DrawGraph("ours.v2", "new/folder", built("qnn_8a8w_wrappers"), dot_string=True)
    names = sorted(path.name for path in Path("new/folder").iterdir())
    assert names == ["ours.v2.dot", "ours.v2.svg", "ours.v2.xlsx"]
    assert drawn.get_dot_graph() is drawn.dot
    drawn.dot.node("mine", "added by the script")
    again = svg_text(drawn.dot.render("again"))
    assert sorted(again) == sorted([*svg_text("new/folder/ours.v2.svg"), "added by the script"])


def test_a_list_too_long_for_a_cell_points_to_channels():
    DrawGraph("wide", ".", r.qnn_wrappers(r.qnn_edge(lambda: r.linear_x(4, 4096))))
    book = sheets("wide.xlsx")
    weight = book["Parameters"][0]
    assert "Channels" in weight["scale"] and ast.literal_eval(weight["scale"]) == [...]
    assert sum(row["name"] == weight["name"] for row in book["Channels"]) == 4096


@pytest.mark.parametrize("dump", [False, True])
def test_state_and_outputs_whatever_is_dumped(dump):
    def run(m, x):
        m.cache.add_(m.fc(x))
        return m.cache.softmax(-1).relu()

    model = r.Fn(run, fc=nn.Linear(4, 4), cache=torch.zeros(2, 4))
    graph = tgv.read(float_wrappers(model, torch.ones(2, 4), dump))
    ends = {out.role: graph.producer(out.tensor).title for out in graph.outputs}
    assert len(graph.outputs) == 2 and ends == {"state": "ElementWiseAdd", "output": "Relu"}
    roles = {t.role: t.name for t in graph.tensors if t.role in ("input", "state")}
    assert roles == {"input": "input_1_x@0", "state": "input_0_mutbuf_0_b_cache@0"}


def test_a_dilation_is_said_not_to_be_compared():
    def wrappers(dilation):
        torch.manual_seed(0)
        conv = nn.Conv2d(2, 2, 3, padding=dilation, dilation=dilation)
        return float_wrappers(r.Fn(lambda m, x: m.conv(x), conv=conv), torch.ones(1, 2, 8, 8))

    difference = tgv.diff(wrappers(1), wrappers(2))
    assert "dilation" in " ".join(difference.not_compared)
    assert "dilation" in str(difference)


def test_a_transposed_3d_convolution_gets_the_layer_checks():
    def case():
        torch.manual_seed(0)
        layer = nn.ConvTranspose3d(2, 4, 2)
        with torch.no_grad():
            layer.weight[:, 1], layer.bias[1] = 0, 50
        return r.Fn(lambda m, x: m.up(x), up=layer).eval(), (torch.randn(1, 2, 3, 3, 3),)

    def reported(program):
        return [f"{finding.rule} {finding.message}" for finding in tgv.check(program)]

    edge = r.qnn_edge(case)
    assert any(line.startswith("bias-overflow") for line in reported(edge))
    assert any("bias-overflow" in line for line in reported(r.qnn_wrappers(edge)))


@pytest.mark.parametrize("source", ["qnn_8a8w_ep", "qnn_8a8w_annotated_ep"])
def test_the_program_gives_weights_and_modules_their_names(source):
    wrappers = built("qnn_8a8w_wrappers")
    report = DrawGraph("named", ".", wrappers, names=built(source)).report
    convolutions = [op for op in report.graph.ops if op.title == "Conv2d"]
    assert [op.module for op in convolutions] == ["conv1", "conv2"]
    for op in convolutions:
        weight = report.graph.tensor[op.operand("weight").tensor]
        assert weight.name == f"{op.module}.weight"
        # The quantizer gives each channel's largest value the highest integer.
        largest = built("qnn_8a8w_ep").state_dict[weight.name].abs().amax((1, 2, 3))
        assert weight.encodings[0].scales * 127 == pytest.approx(largest.detach().numpy(), rel=1e-5)
    assert {"conv1", "aten_convolution_default"} <= set(svg_text("named.svg"))
    Original("theirs", ".", wrappers)
    assert first_two_sheets("named.xlsx") == first_two_sheets("theirs.xlsx")
    assert not tgv.diff(committed.snapshot("qnn_8a8w_wrappers"), report.graph)


def test_wrappers_may_come_in_any_order():
    wrappers = list(built("qnn_multi_output_wrappers"))
    expected = tgv.read(wrappers)
    for seed in range(5):
        random.Random(seed).shuffle(wrappers)
        assert tgv.read(wrappers) == expected


def test_an_unknown_qnn_tensor_version_is_refused():
    from executorch.backends.qualcomm.python.PyQnnManagerAdaptor import Qnn_TensorVersion_t

    class Outdated:
        """A real op whose config reports an older version, which no current wheel builds."""

        def __init__(self, op):
            self.op, self.config = op, op.GetOpConfig()
            old = type("Tensor", (), {"version": Qnn_TensorVersion_t.QNN_TENSOR_VERSION_1})
            self.config["inputTensors"] = [old]

        def __getattr__(self, name):
            own = {"GetOpWrapper": lambda: self, "GetOpConfig": lambda: self.config}
            return own.get(name) or getattr(self.op, name)

    with pytest.raises(tgv.TorchGraphvizError, match="tensor version 1"):
        DrawGraph("old", ".", [Outdated(built("qnn_8a8w_wrappers")[0].GetOpWrapper())])
    assert not list(Path().iterdir())


def test_the_cards_have_the_names_that_qnns_errors_use():
    wrappers = built("qnn_8a8w_wrappers")
    DrawGraph("mine", ".", wrappers)
    text = svg_text("mine.svg")
    ops = [wrapper.GetOpWrapper() for wrapper in wrappers]
    assert text[0] == "mine"
    assert {op.GetName() for op in ops if op.GetOpType() in ("Conv2d", "Relu")} <= set(text)


def test_blocks_are_found_among_wrappers():
    def run(m, x):
        return m.down(m.up(x).tanh()) + x

    def model():
        blocks = (r.Fn(run, up=nn.Linear(4, 8), down=nn.Linear(8, 4)) for _ in range(6))
        return r.Fn(lambda m, x: m.layers(x), layers=nn.Sequential(*blocks)).eval(), (
            torch.randn(2, 4),
        )

    DrawGraph("deep", ".", r.qnn_wrappers(r.qnn_edge(model)))
    text = svg_text("deep.svg")
    assert {"6 like blocks", "aten_linear_default", "aten_linear_default_1"} <= set(text)
