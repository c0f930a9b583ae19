"""From a row of the workbook to a plan that changes that row's op, and no other."""

import copy
import json
from collections import OrderedDict

import architectures
import entries
import pytest
import torch
from evidence import sheets
from models import lower_to_xnnpack
from tiny import Net, edge, qnn_quantizer, xnnpack_quantizer
from torch import nn
from torch.export import export
from torch.nn import functional as F
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import torchgraphviz as tgv

X = (torch.randn(1, 8, 16, generator=torch.Generator().manual_seed(0)),)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x, mask):
        return (self.q(x) @ self.k(x).transpose(1, 2) + mask).softmax(-1) @ self.v(x)


class Block(nn.Module):
    """Its first add is the mask's, in another module. Another is dead, and another constant."""

    def __init__(self):
        super().__init__()
        self.attention, self.fc, self.act = Attention(), nn.Linear(16, 16), nn.ReLU()
        self.first, self.second = nn.Parameter(torch.randn(16)), nn.Parameter(torch.randn(16))

    def forward(self, x, mask):
        x + 1
        x = x + self.attention(x, mask)
        x = self.act(self.fc(F.gelu(self.act(self.fc(x))))) + x
        return F.gelu(self.fc(x)) + (self.first + self.second)


def blocks():
    torch.manual_seed(0)
    mask = torch.triu(torch.full((8, 8), -8.0), 1)
    layer = nn.ModuleList([Block(), Block()])
    return Net(lambda m, x: m.layer[1](m.layer[0](x, m.mask), m.mask), layer=layer, mask=mask)


def book_of(program, **options):
    return sheets(tgv.draw_graph(program, "model.xlsx", **options).files["xlsx"])


def filled(book):
    return [row for sheet in ("Layers", "Activations") for row in book[sheet] if row["plan_entry"]]


@pytest.mark.parametrize("action", ["float", "int16"])
def test_dead_constant_and_repeated_ops_do_not_shift_an_entry(action):
    model = blocks()
    quantizer = qnn_quantizer if action == "int16" else lambda: xnnpack_quantizer(model)
    book, _ = entries.try_every_entry(model, X, quantizer, action)
    adds = [row for row in book["Activations"] if row["op"] == "aten.add.Tensor"]
    assert len(adds) == 8 and all(row["plan_entry"] for row in adds)
    calls = [
        json.loads(row["plan_entry"]) for row in book["Layers"] if row["module"] == "layer.1.fc"
    ]
    assert calls == [{"module": "layer.1.fc", "op": "linear", "call": n} for n in range(3)]
    # XNNPACK's quantizer passes over a GELU, although its neighbours round on both sides of it.
    gelus = [row["plan_entry"] for row in book["Activations"] if "gelu" in row["name"]]
    assert [bool(entry) for entry in gelus] == [action == "int16"] * 4


@pytest.mark.parametrize("name", ["llama", "mamba", "resnet"])
def test_architectures_under_qualcomms_quantizer(name):
    book, _ = entries.try_every_entry(*architectures.built(name), qnn_quantizer, "int16")
    assert all(row["plan_entry"] for row in book["Layers"] if row["bits"] != "float")


def test_a_model_of_torchs_own_modules_has_no_source_lines_to_go_by():
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16), nn.ReLU())
    book, _ = entries.try_every_entry(model, X, lambda: xnnpack_quantizer(model), "float")
    assert [row["module"] for row in book["Activations"] if row["plan_entry"]] == ["0", "2", "3"]


def test_the_loop_from_a_row_to_a_diff():
    model = blocks()
    old = entries.converted(model, X, qnn_quantizer())
    rows = [row for row in book_of(old)["Layers"] if row["module"].endswith("attention.k")]
    plan = tgv.Plan([json.loads(row["plan_entry"]) | {"action": "int16"} for row in rows])
    new = entries.converted(model, X, plan.apply(qnn_quantizer()))
    wide = [row["module"] for row in book_of(new)["Layers"] if row["bits"] == "W8A16"]
    assert wide == ["layer.0.attention.k", "layer.1.attention.k"]
    difference = tgv.diff(old, new)
    assert difference.costs[0] == "2 layers went from W8A8 to W8A16: `layer.*.attention.k`."
    # Of a block's 14,336 multiply-adds, each of six linears has 2,048 and two products the rest.
    assert "14% in W8A16 (was 0%)" in difference.costs[1]
    # The input is now rounded in two ways, and was in one of them before.
    changed = sheets(tgv.write_diff(difference, "diff.xlsx")["xlsx"])["Encodings"]
    (row,) = [row for row in changed if row["name"] == "inputs_0"]
    quantize = next(node for node in old.graph.nodes if ".quantize_per" in str(node.target))
    assert next(iter(row)) == "module" and row["change"] == "uint8 → both uint8 and uint16"
    assert (row["old_dtype"], row["old_scale"]) == ("uint8", quantize.args[1])


def test_no_plan_can_name_the_ops_of_a_lowered_program():
    model = blocks()
    program = entries.converted(model, X, xnnpack_quantizer(model))
    again = export(program.module(), X)
    expected = [row["plan_entry"] for row in filled(book_of(program))]
    assert [row["plan_entry"] for row in filled(book_of(again))] == expected != []
    lowered = edge(copy.deepcopy(program))
    assert not filled(book_of(program.run_decompositions())) and not filled(book_of(lowered))
    layer = nn.Linear(16, 16)
    program = entries.converted(layer, X, xnnpack_quantizer(layer, is_per_channel=True))
    lower_to_xnnpack(copy.deepcopy(program)).to_executorch().save("model.pte")
    assert filled(book_of(program)) and not filled(book_of("model.pte", names=program))


def test_an_entry_of_quantize_changes_its_layer():
    config = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerAxis(0))

    def layers(config, **options):
        model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
        ao.quantize_(model, config, **options)
        return book_of(export(model, X))["Layers"]

    plan = tgv.Plan([json.loads(layers(config)[1]["plan_entry"]) | {"action": "int8"}])
    assert [row["bits"] for row in layers(plan.apply(config), filter_fn=None)] == ["W4A8", "W8A8"]


def test_an_entry_leaves_a_convolution_with_its_batch_norm_in_float_during_training():
    x = (torch.randn(2, 3, 8, 8),)

    def layers(changes):
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3))
        quantizer = tgv.Plan(changes).apply(xnnpack_quantizer(is_per_channel=True, is_qat=True))
        prepared = prepare_qat_pt2e(export(model, x).module(), quantizer)
        prepared(*x)
        return book_of(convert_pt2e(prepared))["Layers"]

    entry = json.loads(layers([])[0]["plan_entry"])
    assert [row["bits"] for row in layers([entry | {"action": "float"}])] == ["float", "W8A8"]


def test_a_name_that_a_plan_would_read_as_a_pattern_has_no_entry():
    model = nn.Sequential(OrderedDict({name: nn.Linear(16, 16) for name in ("a*", "ab")}))
    rows = book_of(entries.converted(model, X, xnnpack_quantizer(model)))["Layers"]
    assert [bool(row["plan_entry"]) for row in rows] == [False, True]


def test_blame_gives_the_entries_and_the_name_that_the_quantizer_saw():
    model = blocks()
    program = entries.converted(model, X, qnn_quantizer())
    found = tgv.blame(program, [X], reference=model, top=100)
    book = book_of(program, measurement=found)
    by_id = {row["id"]: row["plan_entry"] for row in book["Activations"] + book["Weights"]}
    assert [row["plan_entry"] for row in book["Blame"]] == [by_id[r["id"]] for r in book["Blame"]]
    printed = found.text().splitlines()
    for entry in filter(lambda each: each.plan_entry, found.tensors):
        assert f"      plan entry: {entry.plan_entry}" in printed
    # The dead add takes the name `add` in the float model, and is gone after conversion.
    (masked,) = [e for e in found.tensors if e.name == "add" and e.module == "layer.0.attention"]
    assert masked.converted_name == "add_1" and "add (add_1 before export)" in found.text()
    assert [json.loads(entry)["op"] for entry in masked.reader_entries] == ["softmax"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([{"module": "fc"}], r"missing required field `action`.*changes\[0\]"),
        ([{"module": "fc", "action": "int61"}], "Unknown action 'int61'"),
        ([{"module": "fc", "action": "float", "indx": 0}], "Did you mean index"),
        (['{"module": "fc"}'], r"got `str`.*json.loads"),
        ({"module": "fc", "action": "float"}, "not made from a dict.*a list of dicts"),
        ("plan.json", "Plan.read opens a file"),
    ],
)
def test_a_plan_from_python_is_checked_as_a_file_is(changes, message):
    with pytest.raises(tgv.TorchGraphvizError, match=message):
        tgv.Plan(changes)


def test_a_plan_from_python_equals_its_file():
    plan = tgv.Plan({"module": name, "action": "range", "output": (-1, 2)} for name in "ab")
    plan.save("plan.json")
    assert tgv.Plan.read("plan.json") == plan and "output -1…2" in repr(plan)
