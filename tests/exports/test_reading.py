"""Reading live programs: names, provenance, odd graphs, and leaving the caller's program alone."""

import copy

import numpy as np
import pytest
import recipes as r
import torch
import torch.ao.quantization.fx._decomposed
from evidence import row_named, sheets, svg_text, tensor_rows, workbook_parameters
from hypothesis import given, settings
from hypothesis import strategies as st
from recipes import Fn
from torch import nn
from torch.export import Dim, export

import torchgraphviz as tgv

qd = torch.ops.quantized_decomposed
INT8 = (-128, 127, torch.int8)


def round_trip(x, scale, zero_point=0):
    q = qd.quantize_per_tensor(x, scale, zero_point, *INT8)
    return qd.dequantize_per_tensor(q, scale, zero_point, *INT8)


def drawn(function, *inputs, view="auto", **parts):
    program = export(Fn(function, **parts), inputs or (torch.ones(2, 4),))
    report = tgv.draw_graph(program, view=view)
    return sheets(report.files["xlsx"]), svg_text(report.files["svg"])


@pytest.mark.parametrize(
    ("wrong", "cure"),
    [
        (nn.Linear(2, 2), r"torch\.export\.export\(model"),
        (None, "Pass an ExportedProgram"),
        ([], "an empty list"),
        ({"weight": torch.ones(1)}, "Each entry must be the ExportedProgram"),
        (torch.ones(1), "Pass an ExportedProgram"),
    ],
)
def test_a_wrong_argument_says_what_to_pass(wrong, cure):
    with pytest.raises(tgv.TorchGraphvizError, match=cure):
        tgv.draw_graph(wrong)


def test_an_op_keeps_its_module_source_and_arguments():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(1, 2, 3, stride=2))

        def forward(self, x):
            return {"features": self.body(x)}

    graph = tgv.read(export(Model(), (torch.ones(1, 1, 8, 8),)))
    (op,) = graph.ops
    assert (graph.name, op.module, op.arguments["stride"]) == ("Model", "body.0", (2, 2))
    assert (op.source.file, op.source.code) == (
        "test_reading.py",
        'return {"…": self.body(x)}',
    )
    assert [output.name for output in graph.outputs] == ["features"]


def test_results_of_one_op_share_its_id():
    def run(m, x):
        values, indices = x.topk(2)
        return round_trip(values, 0.5), indices

    book, _ = drawn(run)
    found = [(row["id"], row["dtype"], row["scale"], row["role"]) for row in book["Activations"]]
    assert found == [
        ("%0", "float32", None, "input"),
        ("%1.0", "int8", 0.5, "output"),
        ("%1.1", "int64", None, "output"),
    ]


def test_einsum_and_custom_ops_draw():
    @torch.library.custom_op("tests::halve", mutates_args=())
    def halve(x: torch.Tensor, mode: str) -> torch.Tensor:
        return x / 2

    halve.register_fake(lambda x, mode: torch.empty_like(x))
    book, text = drawn(lambda m, x: halve(torch.einsum("ij,kj->ik", x, x), "{fast|exact}"))
    assert {"einsum", "ij,kj->ik", "halve"} <= set(text)
    assert book["Ops"][1]["arguments"] == "x=%1, mode={fast|exact}"


def test_an_unequal_pair_is_not_folded():
    def run(m, x):
        return qd.dequantize_per_tensor(
            qd.quantize_per_tensor(x, 0.5, 1, *INT8), 0.25, 1, *INT8
        ).relu()

    book, text = drawn(run)
    assert [row["scale"] for row in book["Activations"] if row["name"] == "x"] == [0.5, 0.25]
    assert {"dequantize_per_tensor", "int8 s 0.5 zp 1", "int8 s 0.25 zp 1"} <= set(text)


def test_a_tensor_read_under_two_encodings_has_two_rows():
    book, text = drawn(lambda m, x: round_trip(x, 0.5).relu() + round_trip(x, 0.125, 3).sin())
    assert workbook_parameters(book) == [("x", ((0.5,), (0,))), ("x", ((0.125,), (3,)))]
    assert not any("quantize_" in line for line in text)


def test_a_scale_that_is_computed_is_unreadable_and_not_guessed():
    def run(m, x):
        return x @ qd.dequantize_per_channel(m.w, m.log_scale.exp(), None, 0, *INT8)

    book, _ = drawn(run, w=torch.ones(4, 4, dtype=torch.int8), log_scale=torch.zeros(4))
    row = row_named(book, "w")
    assert (row["scheme"], row["scale_min"]) == ("unreadable", None)
    assert "exp" in row["note"]


def test_ordinary_arithmetic_is_not_taken_for_quantization():
    def run(m, x):
        return (x / 0.5).round().clamp(0, 9) + m.mask.float() * 0.25 + (x > 0).to(torch.uint8) * 2.0

    book, _ = drawn(run, mask=torch.ones(2, 4, dtype=torch.bool))
    assert {row["scheme"] for row in tensor_rows(book)} == {"none"}


def test_a_frozen_weight_outside_a_standard_layer_gets_its_own_name():
    def case():
        torch.manual_seed(0)
        parts = {name: nn.Parameter(torch.randn(4, 4)) for name in ("first", "second")}
        linear = nn.functional.linear
        inner = Fn(lambda m, x: linear(linear(x, m.second), m.first), **parts)
        return nn.Sequential(inner), (torch.randn(2, 4),)

    converted = r.convert(r.xnn_quantizer(is_per_channel=True), case)
    for program in (converted, export(converted, case()[1])):
        found = dict(workbook_parameters(sheets(tgv.draw_graph(program).files["xlsx"])))
        for name, weight in case()[0].named_parameters():
            assert found[name][0] == pytest.approx((weight.abs().amax(1) / 127).tolist(), rel=1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_constants_are_sampled_all_over(dtype):
    table = torch.outer(torch.arange(64.0), torch.linspace(0.1, 1, 64)).cos().to(dtype)
    book, text = drawn(
        lambda m, x: x @ m.table, torch.ones(2, 64, dtype=dtype), view="full", table=table
    )
    row = row_named(book, "table")
    assert (np.float32(row["min"]), row["max"]) == (table.min().item(), 1)
    assert len(set(row["samples"].split(", "))) > 3
    assert row["samples"] in text


def test_weights_are_not_copied():
    program = export(*r.linear())
    weight = tgv.read(program).tensors[0].values.load()
    assert weight.ctypes.data == program.state_dict["0.weight"].data_ptr()
    assert not weight.flags.writeable


def test_symbolic_sizes_stay_free():
    model, (x,) = r.linear()
    program = export(model, (x,), dynamic_shapes=({0: Dim("batch", max=9)},))
    converted = r.convert(r.xnn_quantizer(), lambda: (model, (x,)))
    (placeholder,) = (
        n for n in program.graph.nodes if n.name == program.graph_signature.user_inputs[0]
    )
    environment = placeholder.meta["val"].fake_mode.shape_env
    before = str(program), list(environment.guards), dict(environment.replacements), converted.code
    for each in (program, program.module(), converted):
        tgv.draw_graph(each, formats="xlsx,svg")
    after = str(program), list(environment.guards), dict(environment.replacements), converted.code
    assert after == before
    assert (
        row_named(sheets(tgv.draw_graph(program.module()).files["xlsx"]), "linear")["shape"]
        == "[batch, 8]"
    )


def test_observers_and_metadata_are_left_alone():
    prepared = r.prepare(r.xnn_quantizer(is_per_channel=True, is_qat=True), r.linear, qat=True)
    state = copy.deepcopy(prepared.state_dict())
    keys = [set(node.meta) for node in prepared.graph.nodes]
    random_state = torch.get_rng_state()
    tgv.draw_graph(prepared)
    torch.testing.assert_close(prepared.state_dict(), state, rtol=0, atol=0)
    assert [set(node.meta) for node in prepared.graph.nodes] == keys
    assert torch.equal(torch.get_rng_state(), random_state)


@settings(max_examples=25)
@given(st.data())
def test_block_scales_survive_any_shape_and_block(data):
    from torchao.quantization.quant_primitives import dequantize_affine

    block = data.draw(st.lists(st.integers(1, 3), min_size=2, max_size=3))
    counts = [data.draw(st.integers(1, 3)) for _ in block]
    torch.manual_seed(data.draw(st.integers(0, 99)))
    scale, zero = torch.rand(counts) + 0.01, torch.randint(-8, 8, counts, dtype=torch.int8)
    q = torch.randint(-8, 8, [b * c for b, c in zip(block, counts, strict=True)], dtype=torch.int8)
    model = Fn(
        lambda m, x: x + dequantize_affine(m.q, block, m.s, m.z, torch.int8, -8, 7),
        q=q,
        s=scale,
        z=zero,
    )
    program = export(model, (torch.zeros(1),))
    # A size of 1 that decomposition views away may leave the block unreadable, but never wrong.
    for each, may_be_unreadable in ((program, False), (program.run_decompositions(), True)):
        (encoding,) = next(t for t in tgv.read(each).tensors if t.name == "q").encodings
        if may_be_unreadable and encoding.scheme == "unreadable":
            continue
        steps = encoding.block or [1 if a == encoding.axis else n for a, n in enumerate(q.shape)]
        grid = [n // step for n, step in zip(q.shape, steps, strict=True)]
        scales, zeros = (
            np.kron(x.reshape(grid), np.ones(steps))
            for x in (encoding.scales, encoding.zero_points)
        )
        np.testing.assert_allclose(scales * (q.numpy() - zeros), model(torch.zeros(1)), rtol=1e-6)


@pytest.mark.parametrize("writer", ["copy", "custom op"])
def test_the_scales_of_a_quantized_cache_are_dynamic_and_not_their_initial_ones(writer):
    @torch.library.custom_op("tests::write_row", mutates_args=("cache",))
    def write_row(row: torch.Tensor, cache: torch.Tensor) -> None:
        cache[:1] = row

    def run(m, x):
        scale = x.abs().amax(1, keepdim=True) / 127
        for row, cache in ((scale, m.scales), ((x / scale).to(torch.int8), m.cache)):
            if writer == "custom op":
                write_row(row, cache)
            else:
                cache[:1].copy_(row)
        return qd.dequantize_per_token(m.cache, m.scales, m.zeros, *INT8, torch.float32)

    parts = {"scales": torch.ones(8, 1), "zeros": torch.zeros(8, 1, dtype=torch.long)}
    book, _ = drawn(run, torch.ones(1, 4), cache=torch.zeros(8, 4, dtype=torch.int8), **parts)
    row = row_named(book, "cache")
    assert (row["role"], row["scheme"], row["scale_min"]) == ("state, output", "dynamic", None)
