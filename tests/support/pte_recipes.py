"""Small programs lowered all the way to a .pte: healthy ones, and broken ones with healthy twins.

`python tests/support/pte_recipes.py` writes the files in tests/files/pte/ again.
"""

import copy
import functools
import os
import typing
from dataclasses import replace
from pathlib import Path

os.environ.setdefault("QNN_SDK_ROOT", "")

# The first loads the runtime, which the second needs to register the out variants.
import executorch.extension.pybindings.portable_lib
import executorch.kernels.quantized  # noqa: F401
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.exir import (
    EdgeCompileConfig,
    ExecutorchBackendConfig,
    to_edge,
    to_edge_transform_and_lower,
)
from executorch.exir.backend.backend_api import to_backend
from executorch.exir.backend.backend_details import BackendDetails, CompileSpec, PreprocessResult
from torch import nn
from torch.export import Dim, export
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

RECIPES = {}
qd = torch.ops.quantized_decomposed


class Shipped(typing.NamedTuple):
    """`program` is from before lowering, and `manager` is what `to_executorch` gave."""

    program: torch.export.ExportedProgram
    manager: typing.Any
    inputs: tuple

    def save(self, path="model.pte"):
        path = Path(path)
        path.write_bytes(self.manager.buffer)
        self.manager.write_tensor_data_to_file(str(path.parent))
        return path


def recipe(build):
    @functools.cache
    @functools.wraps(build)
    def seeded(*arguments):
        torch.manual_seed(0)
        return build(*arguments)

    RECIPES[build.__name__] = seeded
    return seeded


class Net(nn.Module):
    def __init__(self, run, /, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 8, 3, padding=1)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)

    def forward(self, x):
        y = self.conv(x).relu()
        return self.depthwise(y) + y


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()
        self.pool = nn.MaxPool2d(2)
        self.head = nn.Linear(72, 5)

    def forward(self, x):
        return self.head(self.pool(self.block(x)).flatten(1))


def cnn():
    return Cnn().eval(), (torch.randn(1, 4, 6, 6),)


def mlp(bias=True):
    layers = {"up": nn.Linear(64, 32, bias=bias), "down": nn.Linear(32, 16, bias=bias)}
    return Net(lambda m, x: m.down(m.up(x).relu()), **layers).eval(), (torch.randn(2, 64),)


def xnnpack(**options):
    config = xnnpack_quantizer.get_symmetric_quantization_config(**options)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer()
    # Looking for batch norms, which these models lack, exports twelve patterns each time.
    quantizer.SUPPORTED_PATTERNS = [p for p in quantizer.SUPPORTED_PATTERNS if "_bn" not in p.name]
    return quantizer.set_global(config)


def quantized(model, inputs, quantizer):
    module = export(copy.deepcopy(model).eval(), inputs).module(check_guards=False)
    prepared = prepare_pt2e(module, quantizer)
    with torch.no_grad():
        prepared(*inputs)
    return export(convert_pt2e(prepared), inputs)


def partitioned(program, partitioners=None, **options):
    partitioners = [XnnpackPartitioner()] if partitioners is None else partitioners
    options.setdefault("compile_config", EdgeCompileConfig(_check_ir_validity=False))
    # Lowering writes into the program's metadata, and the tests want it as the user had it.
    return to_edge_transform_and_lower(copy.deepcopy(program), partitioner=partitioners, **options)


def shipped(program, inputs, partitioners=None, config=None, **options):
    edge = partitioned(program, partitioners, **options)
    return Shipped(program, edge.to_executorch(config), inputs)


def int4(model, inputs, **options):
    config = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32), **options)
    ao.quantize_(model, config)
    return export(model, inputs)


def rounded(x, scale, zero_point=0, ends=(-128, 127), dtype=torch.int8, **options):
    given = (scale, zero_point, *ends, dtype)
    return qd.dequantize_per_tensor(qd.quantize_per_tensor(x, *given), *given, **options)


# ---------------------------------------------------------------- Healthy


@recipe
def xnnpack_cnn():
    model, inputs = cnn()
    program = quantized(model, inputs, xnnpack(is_per_channel=True))
    return shipped(program, inputs, generate_etrecord=True)


@recipe
def xnnpack_dynamic():
    model, inputs = mlp()
    return shipped(quantized(model, inputs, xnnpack(is_per_channel=True, is_dynamic=True)), inputs)


def three_layers(run):
    """Layers of one shape, which only their weights tell apart."""
    torch.manual_seed(0)
    layers = {name: nn.Linear(32, 32, bias=False) for name in "abc"}
    inputs = (torch.randn(1, 32),)
    return int4(Net(run, **layers), inputs), inputs


@recipe
def two_heads():
    return shipped(*three_layers(lambda m, x: (m.b(m.a(x)), m.c(x))))


@recipe
def xnnpack_blocks():
    model, inputs = mlp()
    return shipped(int4(model, inputs), inputs)


@recipe
def xnnpack_float():
    """The batch norm is folded into the convolution inside the delegate."""
    layers = {"conv": nn.Conv2d(4, 8, 3), "norm": nn.BatchNorm2d(8), "head": nn.Linear(128, 5)}
    layers["norm"].running_var.uniform_(0.5, 2), layers["norm"].running_mean.normal_()
    model = Net(lambda m, x: m.head(m.norm(m.conv(x)).relu().flatten(1)).cumsum(1), **layers)
    inputs = (torch.randn(1, 4, 6, 6),)
    return shipped(export(model.eval(), inputs), inputs)


@recipe
def xnnpack_layouts():
    """Weights that XNNPACK rearranges, each in another way, with a channels-last input."""

    def run(m, x):
        y = m.prelu(m.up(x)) + m.offset
        return torch.cat([m.line(y.flatten(2)), y.flatten(2), -y.flatten(2)], 1) @ m.right

    parts = {
        "up": nn.ConvTranspose2d(4, 6, 2, groups=2),
        "prelu": nn.PReLU(6),
        "line": nn.Conv1d(6, 3, 3, padding=1),
        "offset": torch.randn(1, 6, 4, 4),
        "right": torch.randn(16, 2),
    }
    parts["prelu"].weight.data.uniform_()
    inputs = (torch.randn(1, 4, 3, 3).to(memory_format=torch.channels_last),)
    return shipped(export(Net(run, **parts), inputs), inputs)


@recipe
def xnnpack_external():
    from executorch.exir.passes.external_constants_pass import (
        delegate_external_constants_pass_unlifted,
    )

    model, inputs = mlp()
    module = quantized(model, inputs, xnnpack(is_per_channel=True)).module()
    delegate_external_constants_pass_unlifted(module, gen_tag_fn=lambda node: "xnnpack_external")
    return shipped(export(module, inputs), inputs)


@recipe
def portable_cnn():
    return shipped(xnnpack_cnn().program, xnnpack_cnn().inputs, [])


@recipe
def portable_external():
    model, inputs = mlp()
    config = ExecutorchBackendConfig(external_constants=lambda node: "portable_external")
    return shipped(export(model, inputs), inputs, [], config)


@recipe
def portable_embedding():
    model = Net(lambda m, x: m.table(x), table=nn.Embedding(10, 64))
    config = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
    ao.quantize_(model, config, lambda module, name: name == "table")
    inputs = (torch.tensor([1, 2, 7]),)
    fusing = ExecutorchBackendConfig(do_quant_fusion_and_const_prop=True)
    return shipped(export(model, inputs), inputs, [], fusing)


@recipe
def portable_control_flow():
    from functorch.experimental import control_flow

    def run(m, x):
        y = torch.cond(x.sum() > 0, lambda x: m.fc(x).sin(), lambda x: x.cos(), (x,))
        return control_flow.map(lambda row: row.tanh(), y)

    inputs = (torch.randn(2, 4),)
    return shipped(export(Net(run, fc=nn.Linear(4, 4)), inputs), inputs, [])


@recipe
def dynamic_batch():
    model = Net(lambda m, x: m.fc(x).cumsum(1).reshape(-1, 2), fc=nn.Linear(8, 4))
    inputs = (torch.randn(3, 8),)
    return shipped(export(model, inputs, dynamic_shapes=({0: Dim("batch", max=16)},)), inputs)


@recipe
def wasteful():
    """A table is a kernel's constant and XNNPACK's weight, and another holds int4 in int8."""

    def run(m, x):
        rows = qd.dequantize_per_channel(m.small, m.scales, None, 0, -8, 7, torch.int8)
        return nn.functional.linear(m.table(x) + rows[x], m.table.weight)

    small = torch.randint(-8, 8, (64, 64), dtype=torch.int8)
    model = Net(run, table=nn.Embedding(64, 64), small=small, scales=torch.rand(64))
    return shipped(export(model, inputs := (torch.tensor([1, 2]),)), inputs)


@typing.final
class CompiledBackend(BackendDetails):
    """Stands for the backends whose blobs we cannot open."""

    @staticmethod
    def preprocess(edge_program, compile_specs):
        return PreprocessResult(processed_bytes=bytes(range(200)))


@recipe
def opaque():
    """The delegate takes a view, and gives two results."""
    inputs = (torch.randn(3, 2),)
    inner = Net(lambda m, x: (x.sin(), x.sum(0)))
    edge = to_edge(export(inner, inputs)).exported_program()
    specs = [CompileSpec("target", b"npu-2"), CompileSpec("level", bytes([3, 0, 0, 0]))]
    lowered = to_backend("CompiledBackend", edge, specs)
    inputs = (torch.randn(6),)
    outer = Net(lambda m, x: m.inner(x.cos().view(3, 2)), inner=lowered)
    manager = to_edge(export(outer, inputs, strict=True)).to_executorch()
    return Shipped(export(Net(outer.run, inner=inner), inputs), manager, inputs)


@recipe
def vulkan_cnn():
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    model, inputs = cnn()
    program = quantized(model, inputs, xnnpack(is_per_channel=True))
    return shipped(program, inputs, [VulkanPartitioner()])


@recipe
def vulkan_blocks():
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    model, inputs = mlp(bias=False)
    return shipped(int4(model, inputs), inputs, [VulkanPartitioner()])


@recipe
def tosa_cnn():
    from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_quantization_config
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

    specification = TosaCompileSpec("TOSA-1.0+INT")
    quantizer = TOSAQuantizer(specification)
    quantizer.set_global(get_symmetric_quantization_config(is_per_channel=True))
    model, inputs = cnn()
    return shipped(quantized(model, inputs, quantizer), inputs, [TOSAPartitioner(specification)])


@recipe
def cortex_m_cnn():
    from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
    from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
    from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer

    model, (x,) = cnn()
    inputs = (x.to(memory_format=torch.channels_last),)
    program = quantized(model, inputs, CortexMQuantizer())
    edge = to_edge(copy.deepcopy(program), compile_config=cortex_m_edge_compile_config())
    edge._edge_programs["forward"] = CortexMPassManager(edge.exported_program()).transform()
    return Shipped(program, edge.to_executorch(), inputs)


# ---------------------------------------------------------------- Broken, or else the healthy twin


@recipe
def weight_only(is_broken=True):
    model, inputs = nn.Sequential(nn.Linear(64, 32, bias=False)), (torch.randn(1, 64),)
    if not is_broken:
        return shipped(int4(model, inputs), inputs)
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)))
    return shipped(export(model, inputs), inputs)


@recipe
def uint8_activations(is_broken=True):
    quantizer = xnnpack(is_per_channel=True)
    config = quantizer.global_config
    spec = replace(config.input_activation, dtype=torch.uint8, quant_min=0, quant_max=255)
    if is_broken:
        quantizer.set_global(replace(config, input_activation=spec, output_activation=spec))
    inputs = (torch.randn(2, 64) - 1,)
    return shipped(quantized(nn.Sequential(nn.Linear(64, 8)), inputs, quantizer), inputs)


def _left_in_float(position, *between, shape=(2, 64)):
    """Two layers, with the Q and DQ at this position taken out again."""
    model = nn.Sequential(nn.Linear(64, 16), *between, nn.Linear(16, 8))
    inputs = (torch.randn(shape),)
    module = quantized(model, inputs, xnnpack(is_per_channel=True)).module()
    found = module.graph.find_nodes(op="call_function", target=qd.quantize_per_tensor.default)
    for quantize in found[position:][:1] if position is not None else ():
        for dequantize in list(quantize.users):
            dequantize.replace_all_uses_with(quantize.args[0])
    module.graph.eliminate_dead_code()
    module.recompile()
    return shipped(export(module, inputs), inputs)


@recipe
def unquantized_edge(is_broken=True):
    """The first layer stays outside the delegate, which takes its float result for int8."""
    return _left_in_float(0 if is_broken else None)


@recipe
def unquantized_before_relu(is_broken=True):
    return _left_in_float(0 if is_broken else None, nn.ReLU())


@recipe
def forgotten_output(is_broken=True):
    """The last layer stays outside the delegate, which never writes what that layer reads."""
    return _left_in_float(-1) if is_broken else unquantized_edge(False)


@recipe
def undequantized_view(is_broken=True):
    """The last layer stays outside the delegate, whose last view goes from int8 to float."""
    return _left_in_float(-1 if is_broken else None, shape=(2, 3, 64))


@recipe
def padded(is_broken=True):
    """XNNPACK's own pass makes a pad write int8, though the dequantize before it has a node."""

    def run(m, x):
        y = nn.functional.pad(m.conv(x), (0, 1, 0, 1))
        return m.pool(y) if is_broken else m.after(y)

    layers = {"conv": nn.Conv2d(4, 4, 3), "pool": nn.MaxPool2d(2), "after": nn.Conv2d(4, 4, 3)}
    inputs = (torch.randn(1, 4, 8, 8),)
    return shipped(quantized(Net(run, **layers), inputs, xnnpack(is_per_channel=True)), inputs)


@recipe
def half_precision(is_broken=True):
    """The dequantize after the transpose that XNNPACK adds gives float32, whatever the model's."""
    dtype = torch.float16 if is_broken else torch.float32
    model, inputs = nn.Sequential(nn.Conv2d(4, 4, 3)), (torch.randn(1, 4, 8, 8, dtype=dtype),)
    return shipped(quantized(model.to(dtype), inputs, xnnpack(is_per_channel=True)), inputs)


@recipe
def pool_scales(is_broken=True):
    def run(m, x):
        return rounded(m.pool(rounded(x, 0.03)), 0.05 if is_broken else 0.03)

    inputs = (torch.randn(1, 4, 6, 6),)
    return shipped(export(Net(run, pool=nn.MaxPool2d(2)), inputs), inputs)


@recipe
def asymmetric_blocks(is_broken=True):
    model, inputs = nn.Sequential(nn.Linear(64, 32, bias=False)), (torch.randn(1, 64),)
    model[0].weight.data += 0.06
    mapping = ao.MappingType.ASYMMETRIC if is_broken else ao.MappingType.SYMMETRIC
    return shipped(int4(model, inputs, weight_mapping_type=mapping), inputs)


@recipe
def asymmetric_channels(is_broken=True):
    def run(m, x):
        weight = qd.dequantize_per_channel(m.w, m.scales, m.zero_points, 0, -127, 127, torch.int8)
        return rounded(nn.functional.linear(rounded(x, 0.03), weight), 0.1)

    parts = {
        "w": torch.randint(-100, 100, (8, 64), dtype=torch.int8),
        "scales": torch.rand(8) / 500 + 0.001,
        "zero_points": torch.full((8,), 40 if is_broken else 0),
    }
    inputs = (torch.randn(2, 64),)
    return shipped(export(Net(run, **parts), inputs), inputs)


def square(axis=0, **activations):
    """A layer whose scales fit either axis of its weight."""

    def run(m, x):
        weight = qd.dequantize_per_channel(m.w, m.scales, m.zeros, axis, -127, 127, torch.int8)
        y = nn.functional.linear(rounded(x, 0.02, **activations), weight)
        return rounded(y, 0.02, **activations)

    torch.manual_seed(0)
    weight = torch.randint(-100, 100, (32, 32), dtype=torch.int8)
    scales, zeros = torch.rand(32) / 200 + 1e-4, torch.zeros(32, dtype=torch.int64)
    model = Net(run, w=weight, scales=scales, zeros=zeros)
    return export(model, inputs := (torch.randn(2, 32),)), inputs


@recipe
def scales_across_outputs(is_broken=True):
    return shipped(*square(axis=1 if is_broken else 0))


@recipe
def uint8_with_low_zero_point(is_broken=True):
    """It loads, since the zero point fits int8."""
    if not is_broken:
        return scales_across_outputs(False)
    return shipped(*square(zero_point=20, ends=(0, 255), dtype=torch.uint8))


def _with_block_scale(factor):
    model, inputs = nn.Sequential(nn.Linear(64, 32, bias=False)), (torch.randn(1, 64),)
    model[0].weight.data[3] = 0
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)))
    model[0].weight.scale[3] *= factor
    return shipped(export(model, inputs), inputs)


@recipe
def zero_block_scale(is_broken=True):
    return _with_block_scale(0 if is_broken else 1)


@recipe
def negative_block_scale(is_broken=True):
    return _with_block_scale(-1) if is_broken else zero_block_scale(False)


@recipe
def initial_state(is_broken=True):
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    def run(m, x):
        m.h.copy_(m.h * 0.5 + x)
        return m.h + 1

    inputs = (torch.randn(2, 64),)
    passes = [] if is_broken else [InitializedMutableBufferPass(["h"])]
    program = export(Net(run, h=torch.full((2, 64), 3.0)), inputs)
    return shipped(program, inputs, config=ExecutorchBackendConfig(passes=passes))


@recipe
def bias_overflow(is_broken=True):
    model, inputs = nn.Sequential(nn.Conv2d(3, 4, 3)), (torch.randn(1, 3, 8, 8) * 1e-3,)
    model[0].weight.data *= 1e-6 if is_broken else 1
    model[0].bias.data.fill_(500 if is_broken else 1e-3)
    return shipped(quantized(model, inputs, xnnpack(is_per_channel=True)), inputs)


COMMITTED = (
    "xnnpack_cnn xnnpack_blocks xnnpack_external portable_cnn portable_external portable_embedding "
    "portable_control_flow dynamic_batch vulkan_cnn vulkan_blocks tosa_cnn cortex_m_cnn "
    "initial_state opaque wasteful"
)

if __name__ == "__main__":
    import torchgraphviz as tgv

    folder = Path(__file__).parents[1] / "files" / "pte"
    folder.mkdir(exist_ok=True)
    for name in COMMITTED.split():
        RECIPES[name]().save(folder / f"{name}.pte")
    tgv.draw_graph(xnnpack_cnn().program, folder / "xnnpack_cnn.json")
