"""Every form of graph gives the schemes, widths and values that its quantizer chose."""

import re
from collections import defaultdict

import pytest
import recipes as r
import stated
import torch
from evidence import (
    parameters,
    reaching_dequantize,
    sheets,
    svg_text,
    tensor_rows,
    workbook_parameters,
)
from qnn_blocks import compiled_scales
from recipes import RECIPES, built

import torchgraphviz as tgv

TENSOR, CHANNEL, BLOCK = "per-tensor", "per-channel", "per-block"
DYNAMIC, UNREADABLE = "dynamic", "unreadable"
ALWAYS_DRAWN = re.compile(
    r"(?i)conv(\dd|olution)|linear|fullyconnected|mm\b|matmul|embedding|relu|batch_norm|cumsum|topk"
    r"|split|\bcat\b|nonzero|index_(copy|put)|elementwise"
)
"""Ops that are never part of a quantize or a dequantize."""


def running(program, case):
    """What reaches the DQ ops whatever the input, which leaves out run-time scales."""

    def expected():
        (x,) = case()[1]
        source = built(program) if isinstance(program, str) else program()
        return reaching_dequantize(source, (x,), (x * 3 + 1 if x.is_floating_point() else x,))

    return expected


def inside_subclass(recipe):
    def expected():
        weight = built(recipe).state_dict["0.weight"]
        for wrapped in ("original_weight_tensor", "tensor_impl"):  # as older torchao nests them
            weight = getattr(weight, wrapped, weight)
        return {parameters(weight.scale, getattr(weight, "zero_point", None))}

    return expected


def from_fake_quantizers():
    modules = built("pt2e_qat_prepared_gm").children()
    return {parameters(m.scale, m.zero_point) for m in modules if hasattr(m, "fake_quant_enabled")}


def as_qualcomm_compiles():
    with compiled_scales() as compiled:
        r.qnn_wrappers(r.qnn_edge(**r.BLOCK))
    blocks = torch.from_numpy(compiled[0].ravel())
    others = {found for found in qnn_block() if len(found[0]) != len(blocks)}
    return others | {parameters(blocks, torch.zeros(len(blocks)))}


def from_buffers():
    state = built("pt2e_qat_prepared_ep").state_dict
    owners = [key.removesuffix(".scale") for key in state if key.endswith(".scale")]
    return {parameters(state[f"{o}.scale"], state[f"{o}.zero_point"]) for o in owners}


def byte_embedding():
    weight = r.ao_export(r.intx_weight_only(torch.int8, 0), r.embedding).state_dict["0.weight"]
    return {parameters(weight.scale, weight.zero_point)}


def single_scales(expected):
    return lambda: {found for found in expected() if len(found[0]) == 1}


def reference_ends():
    gm = r.convert(r.xnn_quantizer(is_per_channel=False), r.linear)
    quantize = torch.ops.quantized_decomposed.quantize_per_tensor.default
    return {
        parameters(*n.args[1:3]) for n in gm.graph.find_nodes(op="call_function", target=quantize)
    }


def qnn(case, **options):
    return running(lambda: r.qnn_converted(case, **options), case)


def qnn_requantize():
    found = set()
    for node in built("qnn_requantize_annotated_ep").graph.nodes:
        stated = [node.meta.get("quant_attrs"), *node.meta.get("requantize", {}).values()]
        found |= {parameters(each["scale"], each["zero_point"]) for each in stated if each}
    return found


def partly_delegated():
    outer = built("partly_delegated_manager").exported_program().graph_module
    found = set()
    for delegate, width in ((outer.lowered_module_0, 64), (outer.lowered_module_1, 8)):
        found |= reaching_dequantize(delegate.original_module, (torch.ones(2, width),))
    return found


def pair():
    return None, (torch.randn(2, 3),)


per_channel = running("pt2e_per_channel_gm", r.convnet)
qnn_block = qnn(r.linear_x, scheme="16a4w_block", blocks={"linear": (1, 32)})
qnn_16a4w = qnn(r.linear_x, scheme="16a4w")
int4_groups = inside_subclass("ao_8da4w_ep")
A8, A16, RUN_TIME = {(TENSOR, 8)}, {(TENSOR, 16)}, {(DYNAMIC, 8)}
CONVNET = {"conv.weight": (CHANNEL, 8), "fc.weight": (CHANNEL, 8)}
CONVNET_PER_TENSOR = dict.fromkeys(CONVNET, (TENSOR, 8))
W8, W4_GROUPS = {"0.weight": (CHANNEL, 8)}, {"0.weight": (BLOCK, 4)}
BRANCHES = {f"conv{n}.{k}": (CHANNEL, b) for n in (1, 2) for k, b in (("weight", 8), ("bias", 32))}
TWO_LAYERS = {f"{m}.{k}": (TENSOR, b) for m in "ab" for k, b in (("weight", 8), ("bias", 32))}
QNN_BLOCK = {"fc.weight": (BLOCK, 4), "fc.bias": (CHANNEL, 32)}


def lowered_from(recipe):
    """Op wrappers hold no module paths, so their names come from the program that they lower."""
    if not recipe.endswith("_wrappers"):
        return None
    return built(recipe.replace("_per_tensor", "").replace("wrappers", "annotated_ep"))


# For each recipe: its quantized weights, the forms of its activations, and where the values are.
FORMS = {
    "pt2e_prepared_uncalibrated_gm": (
        dict.fromkeys(CONVNET, (UNREADABLE, 8)),
        {(UNREADABLE, 8)},
        set,
    ),
    "pt2e_qat_prepared_gm": (CONVNET, A8, from_fake_quantizers),
    "pt2e_qat_prepared_ep": (CONVNET, A8, from_buffers),
    "pt2e_qat_converted_gm": (CONVNET, A8, running("pt2e_qat_converted_gm", r.convnet)),
    "pt2e_per_tensor_gm": (CONVNET_PER_TENSOR, A8, running("pt2e_per_tensor_gm", r.convnet)),
    "pt2e_per_tensor_ep": (CONVNET_PER_TENSOR, A8, running("pt2e_per_tensor_ep", r.convnet)),
    **dict.fromkeys(
        [
            "pt2e_prepared_gm",
            "pt2e_per_channel_gm",
            "pt2e_per_channel_ep",
            "pt2e_unlifted_gm",
            "pt2e_decomposed_ep",
            "pt2e_loaded_ep",
            "edge_manager",
            "xnnpack_manager",
            "executorch_manager",
            "executorch_xnnpack_manager",
            "program_seen_by_pass",
        ],
        (CONVNET, A8, per_channel),
    ),
    "module_seen_by_pass": (
        dict.fromkeys(CONVNET, (UNREADABLE, 8)),
        A8,
        single_scales(per_channel),
    ),
    "pt2e_unfolded_ep": (W8, A8, running("pt2e_unfolded_ep", r.linear)),
    "pt2e_dynamic_ep": (W8, RUN_TIME, running("pt2e_dynamic_ep", r.linear)),
    "pt2e_int4_range_ep": (
        {"0.weight": (CHANNEL, 4)},
        RUN_TIME,
        running("pt2e_int4_range_ep", r.linear),
    ),
    **{
        name: (
            dict.fromkeys(["_frozen_param0", clamped], (UNREADABLE, None)),
            {(TENSOR, 8), (UNREADABLE, None)},
            reference_ends,
        )
        for name, clamped in (("pt2e_reference_gm", "clamp_1"), ("pt2e_reference_ep", "clamp_2"))
    },
    "pt2e_x86_ep": (CONVNET, A8, running("pt2e_x86_ep", r.convnet)),
    **dict.fromkeys(
        ["ao_8da4w_ep", "ao_8da4w_loaded_ep", "xnnpack_8da4w_manager"],
        (W4_GROUPS, RUN_TIME, int4_groups),
    ),
    "ao_8da4w_decomposed_ep": ({"0.weight": (BLOCK, None)}, RUN_TIME, int4_groups),
    **dict.fromkeys(
        ["ao_int4_weight_only_ep", "ao_int4_unwrapped_ep"],
        (W4_GROUPS, set(), inside_subclass("ao_int4_weight_only_ep")),
    ),
    "ao_int8_weight_only_ep": (W8, set(), inside_subclass("ao_int8_weight_only_ep")),
    "ao_int8_weight_only_decomposed_ep": (
        {"0.weight": (CHANNEL, None)},
        set(),
        inside_subclass("ao_int8_weight_only_ep"),
    ),
    "ao_int8_dynamic_ep": (W8, RUN_TIME, inside_subclass("ao_int8_dynamic_ep")),
    # The kernel shifts its input to uint8, whose range the graph does not state.
    "ao_int8_dynamic_vnni_ep": (
        W8,
        {*RUN_TIME, (DYNAMIC, None)},
        inside_subclass("ao_int8_dynamic_ep"),
    ),
    "ao_float8_weight_only_ep": (W8, set(), inside_subclass("ao_float8_weight_only_ep")),
    **dict.fromkeys(
        ["ao_embedding_ep", "embedding_4bit_manager"],
        (W4_GROUPS, set(), inside_subclass("ao_embedding_ep")),
    ),
    "embedding_byte_manager": (W8, set(), byte_embedding),
    "ao_qat_ep": ({"0.weight": (DYNAMIC, 4)}, RUN_TIME, set),
    "group_and_token_ep": ({"w": (BLOCK, 4)}, RUN_TIME, running("group_and_token_ep", r.linear)),
    **dict.fromkeys(
        ["aten_fake_quant_ep", "aten_fake_quant_decomposed_ep"],
        ({}, {(TENSOR, 8), (CHANNEL, 8)}, running("aten_fake_quant_ep", pair)),
    ),
    "multi_method_manager": (
        CONVNET | W8,
        A8 | RUN_TIME,
        lambda: per_channel() | running("pt2e_dynamic_ep", r.linear)(),
    ),
    "partly_delegated_manager": (
        {"a.weight": (CHANNEL, 8), "b.weight": (CHANNEL, 8)},
        A8,
        partly_delegated,
    ),
    "qnn_8a8w_ep": (BRANCHES, A8, running("qnn_8a8w_ep", r.two_branch)),
    "qnn_8a8w_annotated_ep": (BRANCHES, A8, running("qnn_8a8w_ep", r.two_branch)),
    "qnn_8a8w_wrappers": (BRANCHES, A8, running("qnn_8a8w_ep", r.two_branch)),
    "qnn_16a4w_ep": (
        {"0.weight": (CHANNEL, 4), "0.bias": (CHANNEL, 32)},
        A16,
        running("qnn_16a4w_ep", r.linear),
    ),
    "qnn_16a4w_annotated_ep": (
        {"fc.weight": (CHANNEL, 4), "fc.bias": (CHANNEL, 32)},
        A16,
        qnn_16a4w,
    ),
    "qnn_16a4w_wrappers": (
        {"fc.weight": (CHANNEL, None), "fc.bias": (CHANNEL, 32)},
        A16,
        qnn_16a4w,
    ),
    "qnn_16a4w_per_tensor_wrappers": (
        {"fc.weight": (TENSOR, None), "fc.bias": (TENSOR, 32)},
        A16,
        qnn(r.linear_x, scheme="16a4w", per_channel=False),
    ),
    "qnn_block_gm": (QNN_BLOCK, A16, qnn_block),
    "qnn_block_annotated_ep": (QNN_BLOCK, A16, qnn_block),
    "qnn_block_wrappers": (QNN_BLOCK, A16, as_qualcomm_compiles),
    "qnn_multi_output_annotated_ep": (
        {"input_proj.weight": (CHANNEL, 8), "input_proj.bias": (CHANNEL, 32)}
        | dict.fromkeys(["_frozen_param2", "aten_view_copy_default"], (TENSOR, 8)),
        A8,
        qnn(r.split_topk),
    ),
    "qnn_multi_output_wrappers": (
        {"input_proj.weight": (CHANNEL, 8), "input_proj.bias": (CHANNEL, 32)}
        | dict.fromkeys(["_frozen_param2", "aten_view_copy_default@0"], (TENSOR, 8)),
        A8,
        qnn(r.split_topk),
    ),
    "qnn_requantize_annotated_ep": (
        TWO_LAYERS,
        A8 | A16,
        qnn_requantize,
    ),
    "qnn_requantize_wrappers": (TWO_LAYERS, A8 | A16, qnn_requantize),
    "cond_qdq_inside_ep": (
        {"w": (CHANNEL, 8)},
        set(),
        lambda: {parameters(built("cond_qdq_inside_ep").state_dict["s"], None)},
    ),
    "tied_weights_quantized_ep": (
        {"1.weight": (CHANNEL, 8)},
        A8,
        running("tied_weights_quantized_ep", r.tied),
    ),
    "meta_device_ep": (
        {"0.weight": (UNREADABLE, 8)},
        A8,
        single_scales(running("pt2e_unfolded_ep", r.linear)),
    ),
    **dict.fromkeys(
        [
            "float_ep",
            "cond_ep",
            "cond_quantized_ep",
            "while_loop_ep",
            "map_ep",
            "scan_ep",
            "autocast_no_grad_ep",
            "kv_cache_ep",
            "kv_cache_functional_ep",
            "dynamic_shape_ep",
            "data_dependent_ep",
            "symbolic_trace_gm",
            "tied_weights_ep",
            "constants_ep",
            "fake_weights_ep",
        ],
        ({}, set(), set),
    ),
}


def assert_each_tensor_has_its_own(recipe, graph, book):
    """The values are the right ones by now. Here, none may stand in another tensor's row."""
    listed = defaultdict(set)
    for id, found in workbook_parameters(book, key="id"):
        listed[graph.tensor[id].name].add(found)
        listed[graph.tensor[id].node].add(found)
    if "qat_prepared" in recipe:  # It rounds the weight after multiplying the norm into it.
        listed["mul"] = listed["conv.weight"]
    values = set().union(*listed.values())
    pairs = [pair for pair in stated.named_parameters(built(recipe)) if pair[1] in values]
    if "reference" in recipe:  # its scales are spelled as arithmetic, so the plain form names them
        plain = stated.named_parameters(r.convert(r.xnn_quantizer(is_per_channel=False), r.linear))
        (x,) = built(recipe).graph.find_nodes(op="placeholder")[-1:]
        pairs = [(x.name, found) for name, found in plain if name.startswith("input")]
    assert [name for name, found in pairs if found not in listed[name]] == []
    # One value alone cannot be swapped with another.
    assert len(values - {found for _, found in pairs}) <= 1


@pytest.mark.parametrize("recipe", RECIPES)
def test_schemes_bits_and_values(recipe):
    weights, activations, expected = FORMS[recipe]
    report = tgv.draw_graph(tgv.read(built(recipe), names=lowered_from(recipe)))
    book = sheets(report.files["xlsx"])

    def forms(rows):
        return {
            row["name"]: (row["scheme"], row["bits"]) for row in rows if row["scheme"] != "none"
        }

    assert forms(book["Weights"]) == weights
    quantized = [row for row in book["Activations"] if row["scheme"] != "none"]
    assert {(row["scheme"], row["bits"]) for row in quantized} == activations
    assert {found for _, found in workbook_parameters(book)} == expected()
    assert_each_tensor_has_its_own(recipe, report.graph, book)
    assert all(row["note"] for row in tensor_rows(book) if row["scheme"] == UNREADABLE)
    assert "output" in svg_text(report.files["svg"])


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_pictures_draw_the_programs_own_ops(recipe):
    graph, ops = tgv.read(built(recipe)), stated.ops_of(built(recipe))
    ids = defaultdict(set)
    for op in graph.ops:
        ids[op.name].add(op.id)

    def drawn(view):
        text = " ".join(svg_text(tgv.draw_graph(graph, "g.svg", view=view).files["svg"]))
        words = set(re.findall(r"%\d+", text))
        return {name for name, _ in ops if ids[name] and ids[name] <= words}

    assert drawn("raw") == {name for name, _ in ops}
    # In training, a batch norm only imitates its folding into the convolution before it.
    real = [(name, target) for name, target in ops if "qat" not in recipe or "norm" not in target]
    assert drawn("full") >= {name for name, target in real if ALWAYS_DRAWN.search(target)}
