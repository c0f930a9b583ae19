"""Each backend's program is read after its own passes, with the scales that its quantizer chose."""

import copy
import functools
import typing
from unittest.mock import patch

import numpy as np
import pytest
import torch
import typing_extensions
from tiny import ROW, Net, alarms, edge, precisions, quantized
from torch import nn
from torch.export import export

import torchgraphviz as tgv
from torchgraphviz.dialects import spec_of

IMAGE = (torch.randn(1, 4, 6, 6, generator=torch.Generator().manual_seed(0)),)


def block(multiplier=1):
    def run(m, x):
        y = m.conv(x).relu()
        return m.depthwise(y) + y if multiplier == 1 else m.depthwise(y)

    torch.manual_seed(0)
    depthwise = nn.Conv2d(8, 8 * multiplier, 3, padding=1, groups=8)
    return Net(run, conv=nn.Conv2d(4, 8, 3, padding=1), depthwise=depthwise).eval()


@functools.cache
def for_xnnpack():
    return quantized(block(), IMAGE, is_per_channel=True)


def chosen(program):
    """For each convolution, the scales of its input, weight and result, from its own DQs."""

    def scales(node):
        given = node.args[1]
        if isinstance(given, float):
            return [given]
        return program.state_dict[program.graph_signature.inputs_to_buffers[given.name]].tolist()

    found = []
    for node in program.graph.nodes:
        if "conv2d" in str(node.target):
            after = node
            while "quantize" not in str(after.target):
                after = next(iter(after.users))
            found.append((scales(node.args[0]), scales(node.args[1]), scales(after)))
    return found


def read(graph):
    """The same, from our graph."""
    found = []
    for op in graph.ops:
        if op.family == "convolution":
            result = graph.tensor[op.results[0]]
            while not result.encodings or result.dtype == "int32":
                result = graph.tensor[graph.consumers(result.id)[0].results[0]]
            encodings = op.operand("input").encoding, op.operand("weight").encoding
            found.append(tuple(e.scales.tolist() for e in (*encodings, result.encodings[0])))
    return found


def assert_all_quantized(graph):
    assert {precision for _, precision in precisions(graph)} == {"quantized"}
    assert not alarms(graph)


@pytest.mark.parametrize("multiplier", [1, 2])
def test_arm(multiplier):
    from executorch.backends.arm._passes import ArmPassManager
    from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_quantization_config
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
    from executorch.exir import to_edge_transform_and_lower

    spec, passes = TosaCompileSpec("TOSA-1.0+INT"), ArmPassManager.transform_to_backend_pipeline
    config = get_symmetric_quantization_config(is_per_channel=True)
    program = quantized(block(multiplier), IMAGE, TOSAQuantizer(spec).set_global(config))
    expected, last = chosen(program), program.graph.output_node().args[0][0].args[1:3]
    with patch.object(ArmPassManager, passes.__name__, autospec=True, side_effect=passes) as spy:
        to_edge_transform_and_lower(program, partitioner=[TOSAPartitioner(spec)])
    graph = tgv.read((*spy.call_args.args, *spy.call_args.kwargs.values())[1])
    assert read(graph) == expected
    convolutions = [op for op in graph.ops if op.family == "convolution"]
    for op, (input, weight, _) in zip(convolutions, expected, strict=True):
        (accumulator,) = graph.tensor[op.results[0]].encodings
        assert accumulator.dtype == "int32"
        np.testing.assert_allclose(accumulator.scales, np.multiply(input, weight), rtol=1e-6)
    names = [graph.tensor[op.operand("weight").tensor].name for op in convolutions]
    assert names == ["conv.weight", "depthwise.weight"]
    output = graph.outputs[0].operand.encoding
    assert (*output.scales.tolist(), *output.zero_points.tolist()) == last
    assert_all_quantized(graph)


def test_samsung():
    from executorch.backends.samsung._passes.annotate_qparams import AnnotateQparamsPass
    from executorch.backends.samsung._passes.fold_qdq import FoldQDQPass

    program = edge(for_xnnpack()).exported_program()
    AnnotateQparamsPass(program)(program.graph_module)
    FoldQDQPass()(program.graph_module)
    graph = tgv.read(program)
    assert read(graph) == chosen(for_xnnpack())
    assert_all_quantized(graph)


def after_vulkan(exported, **config):
    from executorch.backends.vulkan import _passes as passes
    from executorch.backends.vulkan.vulkan_preprocess import apply_passes

    steps = passes.FusePatternsPass(), passes.FuseQuantizedOpsTransform(), passes.FoldQDQPass()
    return tgv.read(apply_passes(edge(exported, **config).exported_program(), steps))


def test_vulkan():
    graph = after_vulkan(copy.deepcopy(for_xnnpack()))
    assert read(graph) == chosen(for_xnnpack())
    assert_all_quantized(graph)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_vulkan_packs_and_transposes_four_bit_weights(is_dynamic):
    from torchao import quantization as ao

    model = nn.Sequential(nn.Linear(64, 8, bias=False))
    config = ao.Int8DynamicActivationIntxWeightConfig if is_dynamic else ao.IntxWeightOnlyConfig
    ao.quantize_(model, config(torch.int4, ao.PerGroup(32)))
    stored, scales = model[0].weight.qdata.tolist(), model[0].weight.scale.flatten().tolist()
    graph = after_vulkan(export(model, ROW))
    (op,) = [op for op in graph.ops if op.family == "linear"]
    weight = graph.tensor[op.operand("weight").tensor]
    assert op.target.startswith("et_vk.") and weight.values.load().tolist() == stored
    assert (weight.encodings[0].block, weight.encodings[0].scales.tolist()) == ((1, 32), scales)
    assert not alarms(graph)


def test_cadence_live_and_saved(monkeypatch):
    monkeypatch.setattr(typing, "override", typing_extensions.override, raising=False)
    from executorch.backends.cadence.aot.compiler import quantize_and_export_to_cadence

    program = quantize_and_export_to_cadence(block(), IMAGE).exported_program()
    torch.export.save(program, "cadence.pt2")
    nodes = [node for node in program.graph.nodes if "quantized_conv" in str(node.target)]
    assert len(nodes) == 2
    for graph in (tgv.read(program), tgv.read("cadence.pt2")):
        for node in nodes:
            op = graph.op[graph.find_id(node.name)]
            (result,) = graph.tensor[op.results[0]].encodings
            assert op.operand("bias").encoding.scales.tolist() == [node.args[9]]
            assert (*result.scales.tolist(), *result.zero_points.tolist()) == node.args[10:12]
            assert op.operand("weight").encoding.scheme == "unreadable"
        assert precisions(graph)[-1] == ("add", "float")


def after_cortex_m(model, inputs):
    from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
    from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer

    program = quantized(model, inputs, CortexMQuantizer())
    expected = chosen(program)
    manager = edge(program, preserve_ops=[torch.ops.aten.linear.default])
    return tgv.read(CortexMPassManager(manager.exported_program()).transform()), expected


def test_cortex_m():
    graph, expected = after_cortex_m(block(), (IMAGE[0].to(memory_format=torch.channels_last),))
    assert read(graph) == expected
    assert_all_quantized(graph)


def test_cortex_m_leaves_a_multiplication_in_float():
    def run(m, x):
        return m.out((torch.bmm(x, x.transpose(1, 2)) * 0.3).softmax(-1))

    graph, _ = after_cortex_m(Net(run, out=nn.Linear(4, 4)), (torch.randn(1, 4, 16),))
    assert [kind for kind, precision in precisions(graph) if precision != "quantized"] == ["mul"]
    assert not alarms(graph)


def test_the_tables_name_arguments_as_the_real_ops_do(monkeypatch):
    monkeypatch.setattr(typing, "override", typing_extensions.override, raising=False)
    import executorch.backends.arm.tosa.dialect
    import executorch.backends.cadence.aot.ops_registrations
    import executorch.backends.cortex_m.passes.cortex_m_pass_manager
    import executorch.backends.vulkan.custom_ops_lib  # noqa: F401

    compared = 0
    for schema in torch._C._jit_get_all_schemas():
        spec = spec_of(schema.name.replace("::", "."))
        if spec.arguments and not any(argument.is_out for argument in schema.arguments):
            names = [argument.name for argument in schema.arguments]
            pairs = list(zip(names, spec.arguments, strict=False))
            assert [(a, b) for a, b in pairs if a != b and b != "offset"] == [], schema.name
            compared += 1
    assert compared > 80
