"""Drawing in the middle of an ExecuTorch lowering."""

from pathlib import Path

import pytest
import recipes as r
import torch
from evidence import reaching_dequantize, row_named, sheets, svg_text, workbook_parameters
from executorch.exir import EdgeCompileConfig, to_edge
from recipes import built
from tiny import named
from torch.fx.passes.infra.pass_manager import PassManager

import torchgraphviz as tgv

pytestmark = pytest.mark.xdist_group("recipes")


def book_of(program):
    return sheets(tgv.draw_graph(program, "graph.xlsx").files["xlsx"])


def test_weights_keep_their_names_and_scales_through_every_stage():
    converted = built("pt2e_per_channel_gm")
    expected = {
        name: (tuple(scales.tolist()), (0.0,) * len(scales))
        for name, scales in (("conv.weight", converted._scale_0), ("fc.weight", converted._scale_1))
    }
    stages = ["pt2e_per_channel_gm", "pt2e_per_channel_ep", "edge_manager", "xnnpack_manager"]
    for stage in (*stages, "executorch_xnnpack_manager", "executorch_manager"):
        found = dict(workbook_parameters(book_of(built(stage))))
        assert {name: found[name] for name in expected} == expected, stage


def test_the_pass_sees_real_weights_and_leaves_the_pte_as_it_was():
    def pte(*passes):
        program = built("pt2e_per_channel_ep")
        return r.lower_xnnpack(program, transform_passes=list(passes)).to_executorch().buffer

    draw = tgv.DrawGraphPass("out/edge")
    assert pte(draw, draw) == pte()
    names = sorted(path.name for path in Path("out").iterdir())
    assert names == ["edge_000.svg", "edge_000.xlsx", "edge_001.svg", "edge_001.xlsx"]
    found = {each for _, each in workbook_parameters(sheets("out/edge_001.xlsx"))}
    assert found == reaching_dequantize(built("pt2e_per_channel_gm"), r.convnet()[1])


def test_the_pass_fits_an_fx_pass_manager():
    module = built("pt2e_per_channel_gm")
    result = PassManager([tgv.DrawGraphPass("fx.svg")])(module)
    assert result.graph_module is module
    assert not result.modified
    assert any(" + relu" in line for line in svg_text("fx_000.svg"))


def test_a_failure_in_the_pass_lets_lowering_go_on():
    Path("taken").write_text("a file, not a folder")
    with pytest.warns(tgv.TorchGraphvizWarning, match="drew nothing.*Cannot write"):
        lowered = r.lower_xnnpack(
            built("float_ep"), transform_passes=[tgv.DrawGraphPass("taken/x")]
        )
    assert lowered.to_executorch().buffer


def test_delegates_are_wired_to_their_real_inputs_and_summed_up():
    report = tgv.draw_graph(built("partly_delegated_manager"))
    first, cumsum, second = (op for op in report.graph.ops if op.is_shown)
    assert [op.operands[0].tensor for op in (first, cumsum, second)] == ["%0", first.id, cumsum.id]
    assert any("on XnnpackBackend unless" in line for line in svg_text(report.files["svg"]))
    full = tgv.draw_graph(report.graph, "full.svg", view="full").files["svg"]
    assert sum("XnnpackBackend" in line for line in svg_text(full)) == 2
    book = sheets(report.files["xlsx"])
    summary = [row[:2] for row in book["Summary"]]
    assert summary[summary.index(("Taken by XnnpackBackend", "ops")) + 1] == ("linear", 2)
    assert summary[summary.index(("Not delegated", "ops")) + 1] == ("cumsum", 1)
    assert "XnnpackBackend" in row_named(book, "b.weight")["graph"]


def test_all_methods_are_read():
    book = book_of(built("multi_method_manager"))
    assert row_named(book, "0.weight")["graph"].startswith("decode")
    assert row_named(book, "fc.weight")["graph"].startswith("prefill")


@pytest.mark.parametrize("name", ["kv_cache_ep", "kv_cache_functional_ep"])
def test_mutated_buffers_are_state(name):
    report = tgv.draw_graph(built(name))
    assert row_named(sheets(report.files["xlsx"]), "cache")["role"] == "state"
    assert {"state × 2", "state update × 2", "cache"} <= set(svg_text(report.files["svg"]))


def test_a_packed_embedding_is_shown_unpacked():
    stored = built("ao_embedding_ep").state_dict["0.weight"].qdata
    (table,) = (t for t in tgv.read(built("embedding_4bit_manager")).tensors if t.encodings)
    assert (table.shape, table.nbytes) == ((10, 64), 320)
    assert (table.values.load() == stored.numpy()).all()


def test_stale_shapes_are_repaired():
    module = built("pt2e_qat_prepared_gm")
    assert next(n for n in module.graph.nodes if n.name == "div_1").meta["val"].shape[0] == 1
    assert named(tgv.read(module), "div_1").shape == (2, 4, 2, 2)


def test_an_observer_without_data_is_shown_as_such():
    report = tgv.draw_graph(built("pt2e_prepared_uncalibrated_gm"))
    assert any("observer saw no data" in line for line in svg_text(report.files["svg"]))
    assert row_named(sheets(report.files["xlsx"]), "x")["scale"] is None


def test_arm_folded_parameters():
    from executorch.backends.arm._passes import FoldAndAnnotateQParamsPass
    from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_quantization_config
    from executorch.backends.arm.tosa import TosaSpecification
    from executorch.backends.arm.tosa.specification import TosaLoweringContext

    specification = TosaSpecification.create_from_string("TOSA-1.0+INT")
    quantizer = TOSAQuantizer(specification)
    quantizer.set_global(get_symmetric_quantization_config(is_per_channel=True))
    program = r.convert_export(quantizer, r.two_branch)
    expected = reaching_dequantize(program, r.two_branch()[1])
    edge = to_edge(program, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    with TosaLoweringContext(specification):
        folded = edge.transform([FoldAndAnnotateQParamsPass(edge.exported_program())])
    nodes = folded.exported_program().graph.nodes
    assert sum("dequantize" in str(node.target) for node in nodes) == 1
    found = workbook_parameters(book_of(folded))
    assert {each for _, each in found} == expected
    assert {"conv1.weight", "conv2.bias"} <= dict(found).keys()


def test_arm_delegate():
    from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_quantization_config
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
    from executorch.exir import to_edge_transform_and_lower

    specification = TosaCompileSpec("TOSA-1.0+INT")
    quantizer = TOSAQuantizer(specification)
    quantizer.set_global(get_symmetric_quantization_config(is_per_channel=True))
    program = r.convert_export(quantizer, r.linear_x)
    expected = reaching_dequantize(program, r.linear_x()[1])
    book = book_of(
        to_edge_transform_and_lower(program, partitioner=[TOSAPartitioner(specification)])
    )
    assert {each for _, each in workbook_parameters(book)} == expected
    assert "TOSABackend" in row_named(book, "fc.weight")["graph"]


def test_fused_quantized_addition():
    import executorch.exir.passes._quant_patterns_and_replacements  # noqa: F401

    def run(m, x):
        ends = (-128, 127)
        return torch.ops.quantized_decomposed.add(
            x, 0.5, 1, *ends, m.y, 0.25, 2, *ends, 2.0, 3, *ends
        )

    ones = torch.ones(2, dtype=torch.int8)
    found = dict(workbook_parameters(book_of(torch.export.export(r.Fn(run, y=ones + 1), (ones,)))))
    assert found == {"x": ((0.5,), (1,)), "y": ((0.25,), (2,)), "add": ((2.0,), (3,))}


def test_eager_quantization_is_unreadable_and_not_float():
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    model, inputs = r.linear()
    prepared = quantize_fx.prepare_fx(model, get_default_qconfig_mapping("x86"), inputs)
    prepared(*inputs)
    schemes = [row["scheme"] for row in book_of(quantize_fx.convert_fx(prepared))["Activations"]]
    assert schemes == ["none", "unreadable", "unreadable", "none"]
