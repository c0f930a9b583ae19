"""Small builders, one per form of graph. Each returns the real object."""

import functools
import io
from unittest.mock import patch

import torch
from torch import nn
from torch.export import Dim, export

RECIPES = {}


def recipe(fn):
    RECIPES[fn.__name__] = fn
    return fn


# ---------------------------------------------------------------- models


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.bn = nn.BatchNorm2d(4)
        self.fc = nn.Linear(16, 5)

    def forward(self, x):
        return self.fc(torch.relu(self.bn(self.conv(x))).flatten(1))


class TwoBranch(nn.Module):
    """Two convolutions side by side."""

    def __init__(self, c=32):
        super().__init__()
        self.conv1 = nn.Conv2d(c, c, 3, padding=1)
        self.conv2 = nn.Conv2d(c, c, 3, padding=1)

    def forward(self, x):
        return self.conv1(x).relu() + self.conv2(x).relu()


class Fn(nn.Module):
    """fn(self, *inputs) as a module; keyword arguments become attributes."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for key, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(key, part)
            else:
                setattr(self, key, part)

    def forward(self, x):
        return self.fn(self, x)


def convnet():
    torch.manual_seed(0)
    return ConvNet().eval(), (torch.randn(2, 3, 4, 4),)


def linear(i=64, o=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(i, o)).eval(), (torch.randn(2, i),)


def linear_x(i=64, o=8):
    """Input named x: the QNN flow rejects a graph whose input is named `input`."""
    torch.manual_seed(0)
    return Fn(lambda m, x: m.fc(x), fc=nn.Linear(i, o)).eval(), (torch.randn(2, i),)


def embedding():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(10, 64)).eval(), (torch.tensor([1, 2, 3]),)


def roundtrip(ep):
    buf = io.BytesIO()
    torch.export.save(ep, buf)
    buf.seek(0)
    return torch.export.load(buf)


# ---------------------------------------------------------------- 1. PT2E


def xnn_quantizer(**config):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq

    return xq.XNNPACKQuantizer().set_global(xq.get_symmetric_quantization_config(**config))


def prepare(quantizer, case=convnet, qat=False, calibrate=True):
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e, prepare_qat_pt2e

    model, args = case()
    gm = export(model.train(qat), args).module()
    gm = (prepare_qat_pt2e if qat else prepare_pt2e)(gm, quantizer)
    if calibrate:
        gm(*args)
    return gm


def convert(quantizer, case=convnet, qat=False, **options):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    return convert_pt2e(prepare(quantizer, case, qat), **options)


def convert_export(quantizer, case=convnet, **options):
    return export(convert(quantizer, case, **options), case()[1])


@recipe
def float_ep():
    return export(*convnet())


@recipe
def pt2e_prepared_uncalibrated_gm():
    return prepare(xnn_quantizer(is_per_channel=True), calibrate=False)


@recipe
def pt2e_prepared_gm():
    return prepare(xnn_quantizer(is_per_channel=True))


@recipe
def pt2e_qat_prepared_gm():
    return prepare(xnn_quantizer(is_per_channel=True, is_qat=True), qat=True)


@recipe
def pt2e_qat_prepared_ep():
    return export(pt2e_qat_prepared_gm(), convnet()[1])


@recipe
def pt2e_qat_converted_gm():
    return convert(xnn_quantizer(is_per_channel=True, is_qat=True), qat=True)


@recipe
def pt2e_per_tensor_gm():
    return convert(xnn_quantizer(is_per_channel=False))


@recipe
def pt2e_per_channel_gm():
    return convert(xnn_quantizer(is_per_channel=True))


@recipe
def pt2e_per_tensor_ep():
    return convert_export(xnn_quantizer(is_per_channel=False))


@recipe
def pt2e_per_channel_ep():
    return convert_export(xnn_quantizer(is_per_channel=True))


@recipe
def pt2e_unlifted_gm():
    return pt2e_per_channel_ep().module()


@recipe
def pt2e_decomposed_ep():
    return pt2e_per_channel_ep().run_decompositions()


@recipe
def pt2e_loaded_ep():
    return roundtrip(pt2e_per_channel_ep())


@recipe
def pt2e_unfolded_ep():
    return convert_export(xnn_quantizer(is_per_channel=True), linear, fold_quantize=False)


@recipe
def pt2e_dynamic_ep():
    return convert_export(xnn_quantizer(is_per_channel=True, is_dynamic=True), linear)


@recipe
def pt2e_int4_range_ep():
    q = xnn_quantizer(is_per_channel=True, is_dynamic=True, weight_qmin=-8, weight_qmax=7)
    return convert_export(q, linear)


@recipe
def pt2e_reference_gm():
    return convert(xnn_quantizer(is_per_channel=False), linear, use_reference_representation=True)


@recipe
def pt2e_reference_ep():
    return export(pt2e_reference_gm(), linear()[1])


@recipe
def pt2e_x86_ep():
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    q = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    return convert_export(q)


# ---------------------------------------------------------------- 2. torchao quantize_


def ao_export(config, case=linear):
    from torchao.quantization import quantize_

    model, args = case()
    quantize_(model, config, lambda m, _: isinstance(m, (nn.Linear, nn.Embedding)))
    return export(model, args)


def intx_weight_only(dtype=torch.int4, group=32, **options):
    from torchao.quantization import IntxWeightOnlyConfig, PerAxis, PerGroup

    granularity = PerGroup(group) if group else PerAxis(0)
    return IntxWeightOnlyConfig(weight_dtype=dtype, granularity=granularity, **options)


@recipe
def ao_8da4w_ep():
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig as Config
    from torchao.quantization import PerGroup

    return ao_export(Config(weight_dtype=torch.int4, weight_granularity=PerGroup(32)))


@recipe
def ao_8da4w_decomposed_ep():
    return ao_8da4w_ep().run_decompositions()


@recipe
def ao_8da4w_loaded_ep():
    return roundtrip(ao_8da4w_ep())


@recipe
def ao_int4_weight_only_ep():
    return ao_export(intx_weight_only())


@recipe
def ao_int4_unwrapped_ep():
    from torchao.quantization import quantize_
    from torchao.utils import unwrap_tensor_subclass

    model, args = linear()
    quantize_(model, intx_weight_only())
    return export(unwrap_tensor_subclass(model), args)


@recipe
def ao_int8_weight_only_ep():
    from torchao.quantization import Int8WeightOnlyConfig

    return ao_export(Int8WeightOnlyConfig())


@recipe
def ao_int8_weight_only_decomposed_ep():
    return ao_int8_weight_only_ep().run_decompositions()


@recipe
def ao_int8_dynamic_ep(has_vnni=False):
    """torchao traces other ops on a CPU with VNNI, so its probes are set to get each graph."""
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig

    with patch.multiple(
        "torchao.kernel.intmm",
        create=True,
        _cpu_is_amx_tile_supported=lambda: False,
        _cpu_is_vnni_supported=lambda: has_vnni,
    ):
        return ao_export(Int8DynamicActivationInt8WeightConfig())


@recipe
def ao_int8_dynamic_vnni_ep():
    return ao_int8_dynamic_ep(has_vnni=True)


@recipe
def ao_float8_weight_only_ep():
    from torchao.quantization import Float8WeightOnlyConfig

    return ao_export(Float8WeightOnlyConfig())


@recipe
def ao_embedding_ep():
    return ao_export(intx_weight_only(), embedding)


@recipe
def ao_qat_ep():
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig as Config
    from torchao.quantization import PerGroup
    from torchao.quantization.qat import QATConfig

    base = Config(weight_dtype=torch.int4, weight_granularity=PerGroup(32))
    return ao_export(QATConfig(base, step="prepare"))


def fused_embedding(dtype, group):
    from executorch.exir import ExecutorchBackendConfig, to_edge

    edge = to_edge(ao_export(intx_weight_only(dtype, group), embedding))
    return edge.to_executorch(ExecutorchBackendConfig(do_quant_fusion_and_const_prop=True))


@recipe
def embedding_4bit_manager():
    return fused_embedding(torch.int4, 32)


@recipe
def embedding_byte_manager():
    return fused_embedding(torch.int8, 0)


@recipe
def group_and_token_ep():
    import torch.ao.quantization.fx._decomposed

    qd = torch.ops.quantized_decomposed

    def run(m, x):
        s, z = qd.choose_qparams_per_token_asymmetric(x, torch.int8)
        x = qd.quantize_per_token(x, s, z, -128, 127, torch.int8)
        x = qd.dequantize_per_token(x, s, z, -128, 127, torch.int8, torch.float32)
        w = qd.dequantize_per_channel_group(m.w, m.s, m.z, -8, 7, torch.int8, 32, torch.float32)
        return nn.functional.linear(x, w)

    w = torch.randint(-8, 8, (8, 64), dtype=torch.int8)
    return export(Fn(run, w=w, s=torch.rand(8, 2), z=torch.zeros(8, 2)), linear()[1])


@recipe
def aten_fake_quant_ep():
    def run(m, x):
        x = torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 255)
        x = torch.fake_quantize_per_tensor_affine(x, m.s0, m.z0, 0, 255)
        return torch.fake_quantize_per_channel_affine(x, m.s, m.z, 0, -128, 127)

    parts = {"s0": torch.tensor(0.2), "z0": torch.tensor(1, dtype=torch.int32)}
    parts.update(s=torch.tensor([0.1, 0.2]), z=torch.zeros(2, dtype=torch.int32))
    return export(Fn(run, **parts), (torch.randn(2, 3),))


@recipe
def aten_fake_quant_decomposed_ep():
    return aten_fake_quant_ep().run_decompositions()


# ---------------------------------------------------------------- 3. ExecuTorch


def lower_xnnpack(programs, **options):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    return to_edge_transform_and_lower(programs, partitioner=[XnnpackPartitioner()], **options)


@recipe
def edge_manager():
    from executorch.exir import to_edge

    return to_edge(pt2e_per_channel_ep())


@recipe
def xnnpack_manager():
    return lower_xnnpack(pt2e_per_channel_ep())


@recipe
def xnnpack_8da4w_manager():
    return lower_xnnpack(ao_8da4w_ep())


@recipe
def executorch_manager():
    # The first loads the runtime, which the second needs to register the .out overloads.
    import executorch.extension.pybindings.portable_lib
    import executorch.kernels.quantized  # noqa: F401

    return edge_manager().to_executorch()


@recipe
def executorch_xnnpack_manager():
    return xnnpack_manager().to_executorch()


@recipe
def multi_method_manager():
    programs = {"prefill": pt2e_per_channel_ep(), "decode": pt2e_dynamic_ep()}
    return lower_xnnpack(programs, constant_methods={"max_len": 8})


@recipe
def program_seen_by_pass():
    """The ExportedProgram handed to a pass in transform_passes, weights included."""
    from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult

    seen = []

    class Spy(ExportedProgramPassBase):
        def call(self, program):
            seen.append(program)
            return ExportedProgramPassResult(program, False)

    lower_xnnpack(pt2e_per_channel_ep(), transform_passes=[Spy()])
    return seen[0]


@recipe
def module_seen_by_pass():
    """The GraphModule handed to a plain callable pass: no weights, no signature."""
    from torch.fx.passes.infra.pass_base import PassResult

    seen = []

    def spy(gm):
        seen.append(gm)
        return PassResult(gm, False)

    lower_xnnpack(pt2e_per_channel_ep(), transform_passes=[spy])
    return seen[0]


@recipe
def partly_delegated_manager():
    """Two delegates around an op that XNNPACK does not take."""

    def case():
        torch.manual_seed(0)
        model = Fn(lambda m, x: m.b(m.a(x).cumsum(1)), a=nn.Linear(64, 8), b=nn.Linear(8, 4))
        return model.eval(), linear()[1]

    return lower_xnnpack(convert_export(xnn_quantizer(is_per_channel=True), case))


# ---------------------------------------------------------------- 4. Qualcomm, no SDK


def two_branch():
    torch.manual_seed(0)
    return TwoBranch().eval(), (torch.randn(1, 32, 8, 8),)


def qnn_converted(case=two_branch, scheme="8a8w", blocks=None, per_channel=True):
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

    q = QnnQuantizer()
    q.set_default_quant_config(
        QuantDtype["use_" + scheme],
        is_conv_per_channel=per_channel,
        is_linear_per_channel=per_channel,
    )
    if blocks:
        q.set_block_size_map(blocks)
    return convert(q, case)


def qnn_edge(case=two_branch, **options):
    from executorch.backends.qualcomm.utils.utils import capture_program

    return capture_program(qnn_converted(case, **options), case()[1]).exported_program


def qnn_wrappers(ep, dump=False):
    """The list QnnBackend hands to the SDK. Rewrites ep in place."""
    from executorch.backends.qualcomm.qnn_preprocess import QnnBackend
    from executorch.backends.qualcomm.serialization.qc_schema import (
        QnnExecuTorchBackendType as Kind,
    )

    build = QnnBackend._build_op_wrappers
    # ExecuTorch 1.0 takes only the first three.
    return build(*(ep, dump, [], False, Kind.kHtpBackend)[: build.__code__.co_argcount])


BLOCK = {"case": linear_x, "scheme": "16a4w_block", "blocks": {"linear": (1, 32)}}


def split_topk():
    def run(m, x):
        a, b = torch.split(m.input_proj(x), 4, dim=1)
        values, indices = torch.topk(a * 100 + b * b, 2)
        return values, indices

    torch.manual_seed(0)
    return Fn(run, input_proj=nn.Linear(8, 8)).eval(), (torch.randn(2, 8),)


@recipe
def qnn_8a8w_ep():
    return export(qnn_converted(), two_branch()[1])


@recipe
def qnn_16a4w_ep():
    return export(qnn_converted(linear, "16a4w"), linear()[1])


@recipe
def qnn_block_gm():
    return qnn_converted(**BLOCK)


@recipe
def qnn_8a8w_annotated_ep():
    return qnn_edge()


@recipe
def qnn_16a4w_annotated_ep():
    return qnn_edge(linear_x, scheme="16a4w")


@recipe
def qnn_block_annotated_ep():
    return qnn_edge(**BLOCK)


@recipe
def qnn_multi_output_annotated_ep():
    return qnn_edge(split_topk)


@recipe
def qnn_requantize_annotated_ep():
    """An 8-bit linear feeding a 16-bit one."""
    from executorch.backends.qualcomm.quantizer import quantizer as qq
    from executorch.backends.qualcomm.utils.utils import capture_program

    def case():
        torch.manual_seed(0)
        model = Fn(lambda m, x: m.b(m.a(x)), a=nn.Linear(64, 8), b=nn.Linear(8, 4))
        return model.eval(), linear()[1]

    q = qq.QnnQuantizer()
    q.set_default_quant_config(qq.QuantDtype.use_8a8w)
    q.set_submodule_qconfig_list(
        [(lambda n: n.name == "linear_1", qq.ModuleQConfig(qq.QuantDtype.use_16a8w))]
    )
    return capture_program(convert(q, case), case()[1]).exported_program


@recipe
def qnn_requantize_wrappers():
    return qnn_wrappers(qnn_requantize_annotated_ep())


@recipe
def qnn_8a8w_wrappers():
    return qnn_wrappers(qnn_edge())


@recipe
def qnn_16a4w_wrappers():
    return qnn_wrappers(qnn_edge(linear_x, scheme="16a4w"))


@recipe
def qnn_16a4w_per_tensor_wrappers():
    return qnn_wrappers(qnn_edge(linear_x, scheme="16a4w", per_channel=False))


@recipe
def qnn_block_wrappers():
    return qnn_wrappers(qnn_edge(**BLOCK))


@recipe
def qnn_multi_output_wrappers():
    return qnn_wrappers(qnn_edge(split_topk))


# ---------------------------------------------------------------- 5. odd graphs


def branching():
    def run(m, x):
        return torch.cond(x.sum() > 0, lambda t: m.a(t), lambda t: m.b(t).relu(), (x,))

    torch.manual_seed(0)
    return Fn(run, a=nn.Linear(4, 4), b=nn.Linear(4, 4)).eval(), (torch.ones(2, 4),)


@recipe
def cond_ep():
    return export(*branching())


@recipe
def cond_quantized_ep():
    """XNNPACKQuantizer leaves both branches in float."""
    return convert_export(xnn_quantizer(is_per_channel=True), branching)


@recipe
def cond_qdq_inside_ep():
    """Hand-written: a branch dequantizes with a scale that is a root buffer."""
    import torch.ao.quantization.fx._decomposed

    def run(m, x):
        def quantized(t):
            dq = torch.ops.quantized_decomposed.dequantize_per_channel
            return t @ dq(m.w, m.s, None, 0, -127, 127, torch.int8)

        return torch.cond(x.sum() > 0, quantized, lambda t: t + 1, (x,))

    return export(
        Fn(run, w=torch.ones(4, 4, dtype=torch.int8), s=torch.rand(4)), (torch.ones(2, 4),)
    )


@recipe
def while_loop_ep():
    def run(m, x):
        start = (torch.tensor(0), x)
        return torch.while_loop(lambda i, t: i < 3, lambda i, t: (i + 1, m.fc(t)), start)[1]

    return export(Fn(run, fc=nn.Linear(4, 4)), (torch.ones(2, 4),))


@recipe
def map_ep():
    from torch._higher_order_ops.map import map as map_op

    return export(
        Fn(lambda m, x: map_op(lambda row: m.fc(row), x), fc=nn.Linear(4, 4)), (torch.ones(3, 4),)
    )


@recipe
def scan_ep():
    from torch._higher_order_ops.scan import scan

    def run(m, x):
        return scan(lambda c, row: (c + row, c * row), torch.zeros(4), x)

    return export(Fn(run), (torch.ones(3, 4),))


@recipe
def autocast_no_grad_ep():
    def run(m, x):
        with torch.no_grad():
            y = m.fc(x)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return m.fc(y)

    return export(Fn(run, fc=nn.Linear(4, 4)), (torch.ones(2, 4),))


@recipe
def kv_cache_ep():
    def run(m, x):
        m.cache.index_copy_(0, m.pos, x)
        m.pos.add_(1)
        return m.cache.sum(0)

    model = Fn(run, cache=torch.zeros(8, 4), pos=torch.zeros(1, dtype=torch.long))
    return export(model, (torch.ones(1, 4),))


@recipe
def kv_cache_functional_ep():
    return kv_cache_ep().run_decompositions()


@recipe
def dynamic_shape_ep():
    model = Fn(lambda m, x: torch.cat([x, x]).reshape(x.shape[0], -1))
    return export(model, (torch.ones(3, 4),), dynamic_shapes=({0: Dim("batch", min=2, max=64)},))


@recipe
def data_dependent_ep():
    def run(m, x):
        n = x.sum().long().item()
        torch._check(n >= 0)
        return x.nonzero(), torch.zeros(n), n, None, 7

    return export(Fn(run), (torch.ones(3),))


@recipe
def symbolic_trace_gm():
    return torch.fx.symbolic_trace(convnet()[0])


def tied():
    torch.manual_seed(0)
    emb, head = nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)
    head.weight = emb.weight
    return nn.Sequential(emb, head).eval(), (torch.tensor([1, 2]),)


@recipe
def tied_weights_ep():
    return export(*tied())


@recipe
def tied_weights_quantized_ep():
    return convert_export(xnn_quantizer(is_per_channel=True), tied)


@recipe
def constants_ep():
    model = Fn(lambda m, x: x * m.plain + m.hidden + torch.tensor([1.0, 2.0]))
    model.plain = torch.ones(2)
    model.register_buffer("hidden", torch.ones(2), persistent=False)
    return export(model, (torch.ones(2),))


@recipe
def meta_device_ep():
    gm = convert(xnn_quantizer(is_per_channel=True), linear).to("meta")
    return export(gm, (torch.empty(2, 64, device="meta"),))


@recipe
def fake_weights_ep():
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        model, x = nn.Linear(4, 4), torch.empty(2, 4)
    return export(model, (x,))


@functools.cache
def built(name):
    """A recipe's object, shared between tests, which must not change it."""
    return RECIPES[name]()
