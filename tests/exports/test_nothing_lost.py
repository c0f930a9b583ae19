"""No op is hidden unless it is part of a quantize or dequantize, and no output or edge is lost."""

import pytest
import recipes
import torch
from tiny import QD, ROW, Net, edge, named, program, quantized, rounded, shown
from torch import nn
from torch.export import export
from torch.nn import functional as F

import torchgraphviz as tgv


def parts():
    torch.manual_seed(0)
    return {
        "a": nn.Linear(64, 8),
        "mask": torch.randint(0, 2, (2, 8), dtype=torch.uint8),
        "pruned": torch.randint(0, 2, (4, 64), dtype=torch.uint8),
        "w": torch.randn(4, 64),
        "q": torch.randint(-8, 8, (2, 8), dtype=torch.int8),
        "zero": torch.tensor(0),
    }


NOT_QUANTIZED = {
    "mask": (lambda m, x: (m.mask * m.a(x).relu()).sin(), "linear relu mul sin"),
    "pruning": (lambda m, x: F.linear(x, m.pruned * m.w), "mul linear"),
    "additive mask": (lambda m, x: m.a(x) + (1 - m.mask.float()) * -1e4, "linear rsub mul add"),
    "mask times a number": (lambda m, x: m.a(x) * (m.mask * 2.0), "linear mul mul"),
    "table times an activation": (lambda m, x: m.q * m.a(x).tanh(), "linear tanh mul"),
    "ratio of two activations": (
        lambda m, x: (m.a(x) / m.a(x).exp()).round().clamp(0, 9).to(torch.uint8),
        "linear linear exp div round clamp to",
    ),
}


@pytest.mark.parametrize("case", NOT_QUANTIZED)
def test_what_only_resembles_quantization_stays_in_view(case):
    run, ops = NOT_QUANTIZED[case]
    graph = tgv.read(program(run, **parts()))
    assert shown(graph) == ops.split()
    assert not [tensor.name for tensor in graph.tensors if tensor.encodings]


def by_hand(x, scale):
    return (x / scale).round().clamp(-128, 127).to(torch.int8)


def with_a_learnt_scale(m, x):
    return QD.quantize_per_tensor.tensor(x, m.a(x).amax(), m.zero, -128, 127, torch.int8)


AROUND_A_QUANTIZE = {
    "transpose before": (lambda m, x: by_hand(x.T, 0.1), "numpy_t"),
    "permute before": (lambda m, x: by_hand(x.permute(1, 0), 0.1), "permute"),
    "flatten after": (lambda m, x: by_hand(x, 0.1).flatten(), "flatten"),
    "a factor after": (lambda m, x: (by_hand(x, 0.1).float() * 0.1 * 3).sin(), "mul sin"),
    "a layer that gives the scale": (with_a_learnt_scale, "linear amax"),
}


@pytest.mark.parametrize("case", AROUND_A_QUANTIZE)
def test_ops_beside_a_quantize_stay_in_view(case):
    run, ops = AROUND_A_QUANTIZE[case]
    graph = tgv.read(program(run, **parts()))
    assert shown(graph) == ops.split()
    assert sum(bool(tensor.encodings) for tensor in graph.tensors) >= 1


def test_the_final_stage_keeps_its_output_and_its_update():
    def run(m, x, i):
        m.cache.index_copy_(0, i, m.a(x))
        return m.b(m.cache)

    model = Net(run, a=nn.Linear(8, 8), b=nn.Linear(8, 4), cache=torch.zeros(4, 8))
    exported = export(model.requires_grad_(False), (torch.randn(1, 8), torch.tensor([1])))
    graph = tgv.read(edge(exported).to_executorch())
    found = {out.role: (out.name, graph.tensor[out.tensor].shape) for out in graph.outputs}
    assert found == {"state": ("cache", (4, 8)), "output": ("output", (4, 4))}
    assert named(graph, "cache").starts_unset


@pytest.mark.parametrize("split", [lambda y: y.chunk(2, -1), lambda y: y.view(2, 2, 4).unbind(1)])
def test_the_final_stage_keeps_the_edges_from_a_list_of_results(split):
    model = Net(lambda m, x: torch.mul(*split(m.a(x))), a=nn.Linear(64, 8))
    graph = tgv.read(recipes.lower_xnnpack(quantized(model)).to_executorch())
    (mul,) = [op for op in graph.ops if op.kind == "mul"]
    assert len({operand.tensor for operand in mul.operands}) == 2
    for operand in mul.operands:
        op = graph.producer(operand.tensor)
        while op.kind != "linear":
            op = graph.producer(op.operands[0].tensor)


def test_an_effect_token_is_neither_input_nor_output():
    def run(m, x):
        torch.ops.aten._print("here")
        return x + 1

    graph = tgv.read(program(run).run_decompositions())
    assert [tensor.name for tensor in graph.tensors if tensor.role == "input"] == ["inputs_0"]
    assert [graph.tensor[output.tensor].shape for output in graph.outputs] == [(2, 64)]


def test_a_subgraph_inside_a_tuple():
    from torch.nn.attention.flex_attention import flex_attention

    exported = program(lambda m, x: flex_attention(x, x, x), (torch.randn(1, 1, 8, 16),))
    report = tgv.draw_graph(exported, formats="svg,xlsx,json,md,html")
    assert len(report.graph.scopes) == 3
    assert tgv.read(report.files["json"]) == report.graph


def test_a_requantized_input():
    from executorch.exir.passes.quantize_io_pass import quantize_input

    manager = edge(program(lambda m, x: rounded(x, 0.1, 3).relu()))
    quantize_input(manager.exported_program(), 0, {"scale": 1 / 255, "zp": 0, "dtype": torch.uint8})
    encodings = named(tgv.read(manager), "inputs_0").encodings
    assert [(e.dtype, *e.scales.tolist()) for e in encodings] == [("uint8", 1 / 255), ("int8", 0.1)]


def test_the_module_of_a_program_has_static_scales_that_cannot_be_read():
    exported = quantized(nn.Sequential(nn.Linear(64, 8)), is_per_channel=True)
    graph = tgv.read(exported.graph_module)
    assert [e.scheme for e in named(graph, "0.weight").encodings] == ["unreadable"]
    assert [tensor.shape for tensor in graph.tensors if tensor.role == "input"] == [(2, 64)]


def test_what_holds_a_program_is_read():
    from executorch.devtools.etrecord._etrecord import ETRecord
    from executorch.extension.llm.export.builder import LLMEdgeManager

    exported = recipes.built("pt2e_per_channel_ep")
    delegate = recipes.built("xnnpack_manager").exported_program().graph_module.lowered_module_0
    builder = LLMEdgeManager(nn.Linear(64, 4), "tiny", 8, False, ROW, dynamic_shapes=None)
    with pytest.raises(tgv.TorchGraphvizError, match=r"Call its export\(\)"):
        tgv.read(builder)
    builder.pre_autograd_graph_module = exported.module()
    holders = (
        delegate,
        builder,
        exported.module().graph,
        ETRecord(edge_dialect_program=recipes.built("edge_manager").exported_program()),
        tgv.draw_graph(exported, formats=[]),
    )
    for holder in holders:
        (encoding,) = named(tgv.read(holder), "fc.weight").encodings
        assert encoding.scales.tolist() == exported.state_dict["_scale_1"].tolist()
    assert tgv.read(delegate).scopes[0].backend == "XnnpackBackend"


def test_calibration_goes_on_after_reading():
    quantizer = recipes.xnn_quantizer(is_per_channel=True)
    prepared, twin = (recipes.prepare(quantizer, recipes.linear, calibrate=False) for _ in "12")
    tgv.draw_graph(prepared, formats="xlsx,json")
    prepared(*ROW), twin(*ROW)
    assert not tgv.diff(prepared, twin)
    assert named(tgv.read(prepared), "0.weight").encodings[0].scheme == "per-channel"
