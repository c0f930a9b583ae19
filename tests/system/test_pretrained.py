"""Pretrained models from the hub: the workbook has exactly the numbers that the program uses."""

from functools import partial

import models
import numpy as np
import pytest
from entries import try_every_entry
from evidence import reaching_dequantize, sheets, svg_size, svg_text, workbook_parameters
from tiny import qnn_quantizer, xnnpack_quantizer

import torchgraphviz as tgv


@pytest.mark.parametrize(
    ("build", "linears_only"), [(models.resnet18, False), (models.distilbert, True)]
)
def test_scales_are_those_that_reach_the_dequantize_ops(build, linears_only):
    model, inputs = build()
    program = models.quantize_pt2e(model, inputs, linears_only=linears_only)
    report = tgv.draw_graph(program)
    found = workbook_parameters(sheets(report.files["xlsx"]))
    assert {each for _, each in found} == reaching_dequantize(program, inputs)
    layers = [name for name, m in model.named_modules() if type(m).__name__ in ("Conv2d", "Linear")]
    assert {name for name, each in found if len(each[0]) > 1} == {f"{n}.weight" for n in layers}
    width, height = svg_size(report.files["svg"])
    assert width <= 700
    assert height <= 1600


def test_smollm2_with_int4_groups_and_dynamic_activations():
    model, inputs = models.smollm2()
    report = tgv.draw_graph(models.quantize_8da4w(model, inputs))
    expected = {name: w for name, w in model.named_parameters() if hasattr(w, "qdata")}
    weights = {t.name: t.encodings for t in report.graph.tensors if t.is_stored and t.encodings}
    assert len(expected) == 30 * 7 + 1
    assert weights.keys() == expected.keys()
    for name, (encoding,) in weights.items():
        assert (encoding.scheme, encoding.bits, encoding.block) == ("per-block", 4, (1, 32))
        np.testing.assert_array_equal(encoding.scales, expected[name].scale.flatten())
        np.testing.assert_array_equal(encoding.zero_points, expected[name].zero_point.flatten())
    linears = [op for op in report.graph.ops if op.kind == "linear"]
    assert {op.operands[0].encoding.scheme for op in linears} == {"dynamic"}
    assert "LlamaDecoderLayer × 30" in svg_text(report.files["svg"])


@pytest.mark.parametrize(
    ("build", "make_quantizer", "action", "layers"),
    [
        # Each of six blocks has six linears.
        (models.minilm, partial(xnnpack_quantizer, is_per_channel=True), "float", 6 * 6),
        # Each of twelve also has attention's two products, after one convolution.
        (models.dinov2, qnn_quantizer, "int16", 12 * 8 + 1),
    ],
    ids=["minilm", "dinov2"],
)
def test_every_plan_entry_changes_its_op_and_selects_no_other(
    build, make_quantizer, action, layers
):
    book, count = try_every_entry(*build(), make_quantizer, action)
    assert sum(bool(row["plan_entry"]) for row in book["Layers"]) == layers < count
