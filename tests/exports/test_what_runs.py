"""We show the numbers and the ops that run, where the graph as it stands says otherwise."""

import copy
import dataclasses
from pathlib import Path

import models
import numpy as np
import openpyxl
import pytest
import qnn_blocks
import recipes
import torch
from interpreted import sqnr
from tiny import Net, alarms, named, qnn_quantizer, quantized, xnnpack_quantizer
from torch import nn
from torch.export import export
from torch.nn import functional as F
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import torchgraphviz as tgv
from torchgraphviz.analysis.coverage import coverage_of
from torchgraphviz.dialects import spec_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def of_rule(rule, source):
    return [finding for finding in tgv.check(source) if finding.rule == rule]


def snapshot_of(source):
    return tgv.draw_graph(source, "snapshot.json").files["json"]


def headline(source):
    return tgv.draw_graph(source, "graph.dot").headline


def edge_for_qnn(program):
    from executorch.backends.qualcomm.utils.utils import capture_program

    module = copy.deepcopy(program).module(check_guards=False)
    return capture_program(module, program.example_inputs[0]).exported_program


@pytest.mark.parametrize("build", ["convolution", "linear", "transposed_convolution"])
def test_block_scales_are_those_that_qualcomms_builder_compiles(build):
    from executorch.exir.lowered_backend_module import LoweredBackendModule

    _, program = getattr(qnn_blocks, build)(spread=40)
    delegate = LoweredBackendModule(edge_for_qnn(program), "QnnBackend", b"", [])
    with qnn_blocks.compiled_scales() as compiled:
        wrappers = recipes.qnn_wrappers(edge_for_qnn(program))
    (expected,) = compiled
    in_delegate = named(tgv.read(delegate), "0.weight").encodings[0].scales
    is_transposed = build == "transposed_convolution"
    by_channel = in_delegate.reshape(4, 8).T if is_transposed else in_delegate.reshape(8, 4)
    assert by_channel.tolist() == expected.tolist()
    # A convolution's weight has its output channels last in QNN.
    in_wrappers = named(tgv.read(wrappers, names=program), "0.weight").encodings[0].scales
    by_channel = in_wrappers.reshape(8, 4) if build == "linear" else in_wrappers.reshape(4, 8).T
    assert by_channel.tolist() == expected.tolist()

    stated = named(tgv.read(program), "0.weight").encodings[0].scales
    factor = f"×{(in_delegate / stated).max():.4g} in 24 of 32 blocks"
    assert factor in str(tgv.diff(program, delegate))
    assert factor in str(tgv.diff(program, tgv.read(wrappers, names=program)))
    for source in (program, delegate, snapshot_of(delegate)):
        assert [(f.severity, f.name) for f in of_rule("block-scales", source)] == [
            ("warning", "0.weight")
        ]


def test_like_blocks_are_no_warning_and_a_run_says_what_it_leaves_out():
    model, program = qnn_blocks.linear(spread=1)
    assert [finding.severity for finding in of_rule("block-scales", program)] == ["info"]
    inputs = program.example_inputs[0]
    for result in (tgv.measure(program, inputs), tgv.blame(program, inputs, reference=model)):
        assert "Not applied: Qualcomm's builder will round the block scales" in str(result)
    files = tgv.draw_graph(program, formats="md,xlsx", inputs=inputs).files
    summary = str(list(openpyxl.load_workbook(files["xlsx"])["Summary"].values))
    verdict = str(tgv.diff(program, program, inputs=inputs, reference=model))
    assert all("Not applied" in text for text in (files["md"].read_text(), summary, verdict))
    for_xnnpack = models.quantize_8da4w(model, inputs)
    assert not of_rule("block-scales", for_xnnpack) and not tgv.measure(for_xnnpack, inputs).notes


def test_a_block_of_zeros_loses_nothing_by_a_larger_scale():
    layer = nn.Linear(128, 8, bias=False)
    layer.weight.data[:, 32:64] = 0
    _, program = qnn_blocks.with_blocks(layer, (torch.randn(4, 128),), (1, 32), spread=1)
    assert not alarms(program)


def in_training(model, x, quantizer):
    trained = prepare_qat_pt2e(export(model, (x,)).module(), quantizer)
    for _ in range(3):
        trained(x)
    return trained


def test_a_conversion_that_changes_the_trained_scales_is_a_change():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    model, x = nn.Sequential(nn.Linear(32, 8)), torch.randn(64, 32)
    config = xnnpack.get_symmetric_quantization_config(
        is_qat=True, is_per_channel=True, weight_qmin=-8, weight_qmax=7
    )
    observer = pt2e.MovingAveragePerChannelMinMaxObserver
    fused = pt2e.FusedMovingAvgObsFakeQuantize.with_args(observer=observer)
    weight = dataclasses.replace(config.weight, observer_or_fake_quant_ctr=fused)
    quantizer = xnnpack_quantizer(model).set_global(dataclasses.replace(config, weight=weight))
    trained = in_training(model, x, quantizer)
    (fake,) = (each for each in trained.children() if len(getattr(each, "scale", ())) > 1)
    assert named(tgv.read(trained), "0.weight").encodings[0].scales.tolist() == fake.scale.tolist()
    difference = tgv.diff(trained, convert_pt2e(copy.deepcopy(trained)))
    assert [(each.aspect, each.name) for each in difference.changed] == [("scale", "0.weight")]

    assert not of_rule("fake-quant-off", trained)
    trained.apply(pt2e.disable_fake_quant)
    (finding,) = of_rule("fake-quant-off", trained)
    assert "switched off for 3 tensors" in finding.message


@pytest.mark.parametrize(
    ("layer", "bias"), [(nn.Conv2d, False), (nn.Conv2d, True), (nn.ConvTranspose2d, True)]
)
def test_the_batch_norm_of_training_is_part_of_its_convolution(layer, bias):
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(QuantDtype.use_8a8w, is_qat=True)
    model, x = nn.Sequential(layer(2, 4, 3, bias=bias), nn.BatchNorm2d(4)), torch.randn(2, 2, 6, 6)
    model[1].weight.data, model[1].bias.data = torch.rand(4) + 0.5, torch.randn(4)
    trained = in_training(model, x, quantizer)
    folded = torch.nn.utils.fuse_conv_bn_eval(
        *copy.deepcopy(model).eval(), transpose=layer is nn.ConvTranspose2d
    )
    graph = tgv.read(trained)
    # This quantizer keeps the count of batches, through conversion too.
    assert [op.precision for op in graph.ops if op.is_shown] == ["integer", "quantized"]
    assert not alarms(graph)
    for name, expected in folded.named_parameters():
        if bias or name == "weight":
            found = named(graph, f"0.{name}").load()
            np.testing.assert_allclose(found, expected.detach(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("backend", ["qnn", "xnnpack"])
@pytest.mark.parametrize("rank", [1, 2])
def test_converting_a_trained_batch_norm_adds_and_removes_no_op(backend, rank):
    layers = (nn.Conv1d, nn.BatchNorm1d) if rank == 1 else (nn.Conv2d, nn.BatchNorm2d)
    model, x = nn.Sequential(layers[0](2, 4, 3), layers[1](4)), torch.randn(4, 2, *[6] * rank)
    model[1].bias.data = torch.randn(4)
    quantizer = xnnpack_quantizer(is_qat=True)
    if backend == "qnn":
        from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

        quantizer = QnnQuantizer()
        quantizer.set_default_quant_config(QuantDtype.use_8a8w, is_qat=True)
    trained = in_training(model, x, quantizer)
    difference = tgv.diff(trained, convert_pt2e(copy.deepcopy(trained)))
    assert not difference.added and not difference.removed
    if (backend, rank) == ("xnnpack", 2):  # Only here does conversion drop the count of batches.
        assert not [tensor for tensor in tgv.read(trained).tensors if tensor.role == "state"]
    trained.apply(pt2e.disable_observer)
    pt2e.move_exported_model_to_eval(trained)
    for row in tgv.measure(trained, (x,), reference=model.eval()).tensors:
        assert row.total_sqnr_db is None or row.total_sqnr_db > 10, row.name


def test_reading_leaves_an_observers_own_lists_alone():
    class Collects(pt2e.MinMaxObserver):
        def forward(self, x):
            self.seen = [x.max()]
            return super().forward(x)

        def calculate_qparams(self):
            self.max_val = self.seen.pop()
            return super().calculate_qparams()

    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(2, 8)
    prepared = prepare_pt2e(export(model, (x,)).module(), xnnpack_quantizer(model))
    prepared.activation_post_process_0 = observer = Collects()
    prepared(x)
    scales = next(t.encodings[0].scales for t in tgv.read(prepared).tensors if t.role == "input")
    assert scales.tolist() == observer.calculate_qparams()[0].tolist()


def test_a_quantized_embedding_counts_as_in_its_file():
    from executorch.exir import ExecutorchBackendConfig
    from torchao import quantization as ao

    model = nn.Sequential(nn.Embedding(32, 64), nn.Linear(64, 64))
    ao.quantize_(model, ao.IntxWeightOnlyConfig(), lambda layer, _: layer is model[0])
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)))
    program = export(model, (torch.randint(32, (2, 4)),))
    fusing = ExecutorchBackendConfig(do_quant_fusion_and_const_prop=True)
    Path("model.pte").write_bytes(models.lower_to_xnnpack(program).to_executorch(fusing).buffer)
    assert coverage_of(tgv.read(program)).ops == coverage_of(tgv.read("model.pte")).ops == (2, 2)


def test_blocks_after_a_signed_activation_are_not_said_to_be_qualcomms():
    from torchao import quantization as ao

    model = nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 8))
    ao.quantize_(model[1], ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)))
    quantizer = xnnpack_quantizer(model).set_filter_function(lambda node: node.name != "linear_1")
    x = torch.randn(2, 64)
    prepared = prepare_pt2e(export(model, (x,)).run_decompositions({}).module(), quantizer)
    prepared(x)
    converted = convert_pt2e(prepared)
    assert not of_rule("block-scales", converted) and not tgv.measure(converted, (x,)).notes


def test_a_method_that_no_delegate_took_is_named_beside_one_that_was_taken():
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    methods = {name: quantized(nn.Sequential(nn.Linear(64, 8))) for name in ("taken", "left")}
    partitioners = {"taken": [XnnpackPartitioner()], "left": []}
    final = to_edge_transform_and_lower(methods, partitioner=partitioners).to_executorch()
    (finding,) = of_rule("not-delegated", final)
    assert "any op of left, so 1 quantized layer" in finding.message
    assert "Arm" not in finding.message


def test_calibration_does_not_change_the_share_that_is_quantized():
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 10))
    quantizer, x = xnnpack_quantizer(model, is_per_channel=True), torch.randn(4, 16)
    prepared = prepare_pt2e(export(model, (x,)).module(), quantizer)
    before = coverage_of(tgv.read(prepared))
    prepared(x)
    # Each weight takes a byte for each value, and four for each channel's scale.
    packed = 16 * 32 + 32 * 10 + 4 * 42
    assert before == coverage_of(tgv.read(prepared))
    assert before.weight_bytes == (packed, packed + 2 * 4 * 32)


def test_the_scale_of_qualcomms_concat_observer_is_read():
    model = Net(lambda m, x: torch.cat([m.a(x), m.b(x)], 1), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    prepared = prepare_pt2e(export(model, (x := torch.randn(2, 8),)).module(), qnn_quantizer())
    prepared(x)
    scales = named(tgv.read(prepared), "cat").encodings[0].scales
    (cat,) = (node for node in convert_pt2e(prepared).graph.nodes if node.name == "cat")
    assert scales.tolist() == [next(iter(cat.users)).args[1]]


def attends(m, x):
    q, k, v = (layer(x).view(1, 64, 2, 8).transpose(1, 2) for layer in m.layers[:3])
    return m.layers[3](F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(1, 64, 16))


def multiplies(m, x):
    return m.scores(m.layers[0](x) @ m.layers[1](x).transpose(1, 2))


@pytest.mark.parametrize(
    ("run", "layers"), [(attends, 4 * 64 * 16 * 16), (multiplies, 2 * 64 * 16 * 16 + 64 * 64 * 4)]
)
def test_a_product_between_its_neighbours_scales_is_float_as_in_the_file(run, layers):
    parts = {"layers": nn.ModuleList(nn.Linear(16, 16) for _ in range(4))}
    model = Net(run, **parts, scores=nn.Linear(64, 4))
    program = quantized(model, (torch.randn(1, 64, 16),), is_per_channel=True)
    Path("model.pte").write_bytes(models.lower_to_xnnpack(program).to_executorch().buffer)
    products = 64 * 64 * 16 * (2 if run is attends else 1)
    for source in (program, "model.pte"):
        assert coverage_of(tgv.read(source)).macs == (layers, layers + products)
        assert not alarms(source)
    assert headline(program).partition("(")[0] == headline("model.pte").partition("(")[0]


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_float_bias_that_arm_refuses_is_named(has_bias):
    from executorch.backends.arm.quantizer import arm_quantizer as arm
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    model = nn.Sequential(nn.Conv2d(4, 8, 3, bias=has_bias), nn.BatchNorm2d(8), nn.ReLU())
    x, spec = torch.randn(2, 4, 6, 6), TosaCompileSpec("TOSA-1.0+INT")
    config = arm.get_symmetric_quantization_config(is_qat=True)
    trained = in_training(model, x, arm.TOSAQuantizer(spec).set_global(config))
    program = export(pt2e.move_exported_model_to_eval(convert_pt2e(trained)), (x,))
    torch.export.save(program, "model.pt2")
    edge = to_edge_transform_and_lower(
        copy.deepcopy(program),
        partitioner=[TOSAPartitioner(spec)],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    assert ("executorch_call_delegate" in str(edge.exported_program().graph)) == has_bias
    for source in (program, "model.pt2", snapshot_of(program), edge):
        assert headline(source).startswith("100%" if has_bias else "0%")
        found = [f.message for f in of_rule("backend-refuses", source)]
        assert ["has a float bias" in message for message in found] == [True] * (not has_bias)
    if not has_bias:
        Path("model.pte").write_bytes(edge.to_executorch().buffer)
        (finding,) = of_rule("not-delegated", "model.pte")
        assert "float bias" in finding.message and headline("model.pte").startswith("0%")


def with_large_bias(layer, bias, shape, cure=False):
    """Under Qualcomm's 16a8w. The result is the model, its input and the converted module."""
    model, x = nn.Sequential(layer).eval(), torch.randn(shape)
    layer.bias.data[3] = bias
    prepared = prepare_pt2e(export(model, (x,)).module(), qnn_quantizer("use_16a8w"))
    prepared(x)
    for observer in prepared.modules() if cure else ():
        if isinstance(observer, pt2e.MinMaxObserver) and observer.quant_max == 2**31 - 1:
            observer.quant_min, observer.quant_max = -(2**30), 2**30
    return model, x, convert_pt2e(prepared)


def test_a_bias_that_wrapped_is_an_error_whose_cure_works():
    model, x, converted = with_large_bias(nn.LayerNorm(16), 5.0, (1, 8, 16))
    assert sqnr(model(x), converted(x)) < 0
    program = export(converted, (x,))
    for source in (converted, program, snapshot_of(program)):
        (finding,) = of_rule("value-overflow", source)
        assert (finding.severity, finding.name) == ("error", "0.bias")
        assert "(3): +5 became -5" in finding.message and "quant_max=2**30" in finding.message
    assert "overflowed int32" in tgv.blame(program, (x,)).tensors[0].cause

    model, x, cured = with_large_bias(nn.LayerNorm(16), 5.0, (1, 8, 16), cure=True)
    assert sqnr(model(x), cured(x)) > 60 and not alarms(cured)


def test_the_lowest_int32_is_right_for_a_negative_bias_and_unknown_without_the_original():
    model, x, converted = with_large_bias(nn.LayerNorm(16), -5.0, (1, 8, 16))
    assert min(int(each.min()) for each in converted.buffers()) == -(2**31)
    assert sqnr(model(x), converted(x)) > 60 and not alarms(converted)
    converted.delete_submodule("0")
    assert any("value-overflow" in f.message for f in of_rule("not-checked", converted))


def test_a_constant_that_saturates_its_pinned_range_is_a_warning():
    gain = nn.Parameter(torch.linspace(-0.5, 3, 64))
    model = nn.Sequential(Net(lambda m, x: x * m.gain, gain=gain))
    plan = tgv.Plan([{"module": "", "op": "mul", "action": "range", "input": [-1, 1]}])
    assert not alarms(quantized(model))
    (finding,) = of_rule("value-overflow", quantized(model, quantizer=plan.apply(qnn_quantizer())))
    assert finding.severity == "warning" and ": 3 became " in finding.message


def through_a_slice(m, x):
    y = m.first(x)
    y[:, :2] = y[:, :2].sigmoid()
    return m.last(y)


def into_a_view(m, x):
    y = m.first(x)
    y[:, :2].relu_()
    return m.last(y)


def whose_result_is_read_too(m, x):
    y = m.first(x)
    part = y[:, :4].mul_(5)
    return m.last(y) + part.sum()


def into_state(m, x):
    m.kept[:, :4] = m.first(x)[:, :4]
    return m.last(m.kept)


def into_the_whole(m, x):
    y = m.first(x)
    y += x
    return m.last(y.relu_())


def into_a_part_that_is_read_alone(m, x):
    y = m.first(x)
    return m.last(torch.cat([y[:, :4].sigmoid_(), y[:, 4:]], 1))


def over_the_state(m, x):
    m.kept.copy_(m.first(x))
    return m.last(m.kept)


def into_a_reshape(m, x):
    y = m.first(x)
    y.reshape(2, 2, 4)[:, 0].mul_(5)
    return m.last(y)


def into_a_reshape_that_copies(m, x):
    y = m.first(x)
    return m.last(y.t().reshape(2, 8).relu_()) + y


def whose_shape_alone_is_read(m, x):
    y = m.first(x)
    return m.last(y.view(16).relu_().view_as(y).type_as(y)) + torch.ones_like(y)


def that_changes_no_value(m, x):
    y = m.first(x)
    part = F.dropout(y[:, :4].unsqueeze_(0), training=False, inplace=True)
    return m.last(y) + part.sum()


@pytest.mark.parametrize("backend", ["qnn", "xnnpack"])
@pytest.mark.parametrize(
    "run",
    [
        through_a_slice,
        into_a_view,
        whose_result_is_read_too,
        into_state,
        into_the_whole,
        into_a_part_that_is_read_alone,
        over_the_state,
        into_a_reshape,
        into_a_reshape_that_copies,
        whose_shape_alone_is_read,
        that_changes_no_value,
    ],
)
def test_a_write_is_called_lost_just_where_the_output_shows_it(run, backend):
    model = Net(run, first=nn.Linear(8, 8), last=nn.Linear(8, 8), kept=torch.zeros(2, 8))
    x, quantizer = torch.randn(2, 8), qnn_quantizer() if backend == "qnn" else None
    with torch.no_grad():
        program = quantized(model, (x,), quantizer)
        is_ruined = sqnr(copy.deepcopy(model)(x), copy.deepcopy(program).module()(x)) < 25
    assert bool(of_rule("lost-write", program)) == is_ruined


def test_blame_names_a_lost_write_and_its_cure_works():
    model, x = Net(through_a_slice, first=nn.Linear(8, 8), last=nn.Linear(8, 8)), torch.randn(4, 8)
    program = quantized(model, (x,), qnn_quantizer())
    for reference in (None, model):
        said = " ".join(str(tgv.blame(program, (x,), reference=reference)).split())
        assert "What copy_ writes to linear is lost" in said and "what was folded" not in said
    functional = export(model, (x,)).run_decompositions({}).module()
    prepared = prepare_pt2e(functional, qnn_quantizer())
    prepared(x)
    cured = convert_pt2e(prepared)
    assert sqnr(model(x), cured(x)) > 30 and not alarms(cured)


def test_every_forward_op_of_core_aten_is_known():
    names = {name.partition("::")[2].partition(".")[0] for name in _aten_names()}
    packets = (getattr(torch.ops.aten, name) for name in names if "backward" not in name)
    overloads = (getattr(packet, name) for packet in packets for name in packet.overloads())
    core = [str(overload) for overload in overloads if torch.Tag.core in overload.tags]
    assert len(core) > 150
    assert not [name for name in core if spec_of(name).family == "unknown"]


def _aten_names():
    return [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]


def test_a_constant_of_zeros_is_not_said_to_lose_small_values():
    model = Net(lambda m, x: m.fc(x + torch.zeros_like(m.queries)), fc=nn.Linear(64, 8))
    model.register_buffer("queries", torch.randn(2, 64))
    assert not alarms(quantized(model, is_per_channel=True))
