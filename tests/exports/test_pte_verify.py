"""`check` and `verify` on files that ExecuTorch wrote, held against its real runtime."""

import copy
import faulthandler
import json
import multiprocessing
import pickle
from pathlib import Path

import numpy as np
import pte_recipes as r
import pytest
import random_models
import stacks
import torch
from click.testing import CliRunner
from executorch import exir
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from torch import nn
from torchao import quantization as ao

import torchgraphviz as tgv
from torchgraphviz.cli import main
from torchgraphviz.errors import OptionError

# The recipes are built once, so these tests share a process.
pytestmark = pytest.mark.xdist_group("pte")
FAR_DB = 20
# For each: the rule on the live program, that on the file alone, and that of `verify`.
BROKEN = {
    "weight_only": ("backend-misreads", "backend-misreads", "weight-differs"),
    "uint8_activations": ("backend-refuses", "backend-refuses", "backend-refuses"),
    "uint8_with_low_zero_point": ("backend-misreads", "backend-misreads", "scale-differs"),
    "scales_across_outputs": ("backend-refuses", "backend-refuses", "backend-refuses"),
    "unquantized_edge": ("backend-misreads", "backend-misreads", "backend-misreads"),
    "unquantized_before_relu": ("backend-misreads", "backend-misreads", "backend-misreads"),
    "forgotten_output": ("backend-misreads", "backend-misreads", "backend-misreads"),
    "undequantized_view": ("backend-misreads", "backend-misreads", "backend-misreads"),
    "padded": ("backend-misreads", "backend-misreads", "backend-misreads"),
    "half_precision": ("backend-misreads", "backend-misreads", "backend-misreads"),
    "pool_scales": ("backend-refuses", "backend-refuses", "backend-refuses"),
    "asymmetric_blocks": ("backend-misreads", None, "scale-differs"),
    "asymmetric_channels": ("backend-misreads", None, "scale-differs"),
    "zero_block_scale": ("backend-refuses", "backend-refuses", "backend-refuses"),
    "negative_block_scale": ("backend-refuses", "backend-refuses", "backend-refuses"),
    "initial_state": ("unset-state", None, "unset-state"),
    "bias_overflow": ("bias-overflow", "bias-overflow", "weight-differs"),
}
UNQUANTIZED = {
    "unquantized_edge",
    "unquantized_before_relu",
    "forgotten_output",
    "undequantized_view",
}
# Other versions of ExecuTorch lower these correctly, and then they must pass.
HEALTHY_HERE = {(1, 0): UNQUANTIZED | {"padded"}, (1, 6): UNQUANTIZED}.get(stacks.EXECUTORCH, ())


def errors(findings):
    return {finding.rule for finding in findings if finding.severity == "error"}


def runtime_sqnr(shipped):
    """None if the runtime refuses the file or crashes. Some files write past their buffers."""
    path = shipped.save("oracle.pte")
    wanted = copy.deepcopy(shipped.program).module()(*shipped.inputs).detach().double()
    forking = multiprocessing.get_context("fork")
    sqnr = forking.Value("d")

    def run():
        faulthandler.disable()
        program = Runtime.get().load_program(path)
        method = program.load_method("forward")
        (found,) = method.execute(shipped.inputs)
        sqnr.value = 10 * torch.log10(wanted.square().sum() / (wanted - found).square().sum())

    child = forking.Process(target=run)
    child.start()
    child.join()
    return None if child.exitcode else sqnr.value


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_fails_and_its_twin_passes(name):
    on_live, on_file, on_verify = BROKEN[name]
    broken, twin = r.RECIPES[name](True), r.RECIPES[name](False)
    sqnr = runtime_sqnr(broken)
    if name in HEALTHY_HERE:
        assert sqnr > 35
        assert not errors(tgv.check(broken.manager)) | errors(tgv.check(broken.save()))
        assert tgv.verify("model.pte", broken.program).passed
        return
    assert sqnr is None or not sqnr > FAR_DB
    assert on_live in errors(tgv.check(broken.manager))
    in_file = errors(tgv.check(broken.save()))
    assert on_file in in_file if on_file else not in_file
    found = tgv.verify("model.pte", broken.program)
    assert not found.passed
    assert on_verify in errors(found.findings)

    assert runtime_sqnr(twin) > 35
    assert not errors(tgv.check(twin.manager)) | errors(tgv.check(twin.save()))
    assert tgv.verify("model.pte", twin.program).passed


@pytest.mark.parametrize(
    ("name", "op", "said"),
    [
        ("padded", "constant_pad_nd", "reads float32 and writes int8"),
        ("half_precision", "convolution", "float32 are read as float16"),
    ],
)
def test_a_lost_conversion_is_found_before_the_file_is_written(name, op, said):
    partitioned = r.partitioned(r.RECIPES[name](True).program)
    tgv.draw_graph(partitioned, "lowered.json")
    exir.save(partitioned.exported_program(), "lowered.pt2")
    for source in (partitioned, "lowered.json", "lowered.pt2"):
        finding = next((each for each in tgv.check(source) if each.severity == "error"), None)
        if name in HEALTHY_HERE:
            assert finding is None
            continue
        assert (tgv.read(source).producer(finding.id).kind, said in finding.message) == (op, True)
        assert ("model in float32" in finding.message) == (name == "half_precision")


@pytest.mark.parametrize("change", [lambda b: b.replace(b"XN01", b"XN09"), lambda b: b[:60]])
def test_a_live_blob_that_cannot_be_read_is_not_checked(change):
    partitioned = r.partitioned(r.xnnpack_cnn().program)
    assert "backend-misreads" not in str(tgv.check(partitioned))
    delegate = partitioned.exported_program().graph_module.lowered_module_0
    delegate._processed_bytes = change(delegate.processed_bytes)
    (note,) = (each for each in tgv.check(partitioned) if each.rule == "not-checked")
    assert "backend-misreads could not run" in note.message


def test_rounded_block_scales_are_reported_and_pass():
    shipped = r.xnnpack_blocks()
    found = tgv.verify(shipped.save(), shipped.program)
    scales = torch.cat(
        [shipped.program.state_dict[f"{n}.weight"].scale.flatten() for n in ("up", "down")]
    )
    moved = (scales.bfloat16().float() / scales - 1).abs().max()
    assert found.passed
    assert f"rounded to bfloat16, by up to {moved:.2%}" in found.findings[0].message
    assert any("weight" in change.name for change in tgv.diff(shipped.program, "model.pte").changed)


@pytest.mark.parametrize(
    "name", ["xnnpack_cnn", "xnnpack_float", "portable_cnn", "xnnpack_layouts"]
)
def test_one_changed_value_of_any_weight_fails(name):
    shipped = r.RECIPES[name]()
    path = shipped.save()
    found = tgv.verify(path, shipped.program)
    assert found.passed
    assert (stacks.not_checked(found), found.ran_on) == ((), "the example inputs")
    read = {node.name for node in shipped.program.graph.nodes if node.users}
    specs = shipped.program.graph_signature.input_specs
    names = [spec.target for spec in specs if spec.target and spec.arg.name in read]
    assert len(names) >= 6
    for name in names:
        values = shipped.program.state_dict[name].data.view(-1)
        place, before = len(values) // 2, values.clone()
        values[place] += 1 if not values.is_floating_point() else 0.01
        try:
            changed = tgv.verify(path, shipped.program, run=False)
        finally:
            values.copy_(before)
        assert errors(changed.findings) & {"weight-differs", "scale-differs"}, name


def test_a_changed_byte_in_the_file_names_its_weight():
    shipped = r.xnnpack_cnn()
    data = bytearray(shipped.manager.buffer)
    head = next(
        t for t in shipped.program.state_dict.values() if t.dtype == torch.int8 and t.dim() == 2
    )
    data[data.index(head.numpy().tobytes()) + 100] ^= 1
    Path("model.pte").write_bytes(data)
    (finding,) = tgv.verify("model.pte", shipped.program).findings
    assert (finding.rule, finding.name) == ("weight-differs", "head.weight")
    assert "in 1 of 360 values" in finding.message


def test_another_calibration_and_another_model_fail():
    shipped, (model, (x,)) = r.xnnpack_cnn(), r.cnn()
    other = r.quantized(model, (2 * x,), r.xnnpack(is_per_channel=True))
    assert "scale-differs" in errors(tgv.verify(shipped.save(), other).findings)
    assert "other-program" in errors(tgv.verify("model.pte", r.xnnpack_blocks().program).findings)


@pytest.mark.parametrize(
    ("run", "said"),
    [
        (lambda m, x: (m.a(m.b(x)), m.c(x)), "is fed by other layers"),
        (lambda m, x: (m.c(x), m.b(m.a(x))), "output 0 comes from other layers"),
    ],
)
def test_equal_layers_in_other_places_fail(run, said):
    shipped = r.two_heads()
    assert tgv.verify(shipped.save(), shipped.program).passed
    found = tgv.verify("model.pte", r.three_layers(run)[0])
    assert found.failed
    assert said in found.text()


def test_equal_scales_that_are_used_otherwise_do_not_pass_in_silence():
    path = r.scales_across_outputs(False).save()
    assert "Other values share a scale" in tgv.verify(path, r.square(axis=1)[0]).text()
    narrow = tgv.verify(path, r.square(ends=(-8, 7))[0])
    assert [(f.rule, f.severity) for f in narrow.findings] == [("scale-differs", "error")] * 2


def test_a_quantize_that_only_one_side_has_fails():
    shipped = r.xnnpack_float()
    model = r.Net(lambda m, x: r.rounded(m.inner(x), 0.1), inner=shipped.program.module())
    found = tgv.verify(shipped.save(), torch.export.export(model, shipped.inputs))
    assert found.failed
    assert "The file does not quantize it" in found.text()
    # The weights and their scales are equal, and only the file quantizes its input as it runs.
    found = tgv.verify(r.weight_only(False).save(), r.weight_only(True).program)
    assert [(f.rule, "dynamic" in f.message) for f in found.findings if f.id] == [
        ("scale-differs", True)
    ]


def test_scales_for_each_token_are_reported_and_pass():
    shipped = r.xnnpack_dynamic()
    found = tgv.verify(shipped.save(), shipped.program)
    assert (found.passed, stacks.not_checked(found)) == (True, ())
    assert "one for each token" in found.findings[0].message


def test_the_runtime_is_compared_from_the_command_line():
    shipped = r.xnnpack_external()
    Path("data").mkdir()
    shipped.save("data/model.pte").rename("model.pte")
    torch.export.save(shipped.program, "model.pt2")
    np.savez("x.npz", shipped.inputs[0].numpy())
    line = "verify model.pte model.pt2 --inputs x.npz --weights data/xnnpack_external.ptd --json"
    result = CliRunner().invoke(main, [*line.split(), "-o", "out.json"])
    found = json.loads(result.stdout)
    assert (result.exit_code, found["passed"], found["not_checked"]) == (0, True, [])
    assert found["outputs"][0]["sqnr_db"] > 35
    assert json.loads(Path("out.json").read_text()) == found


def test_a_far_output_is_a_finding_with_the_runtimes_own_figure():
    shipped = r.asymmetric_channels(True)
    found = tgv.verify(shipped.save(), shipped.program, shipped.inputs)
    assert "runtime-differs" in errors(found.findings)
    assert found.outputs[0].sqnr_db == pytest.approx(runtime_sqnr(shipped), abs=0.01)
    assert pickle.loads(pickle.dumps(found)) == found
    assert "failed" in repr(found)
    assert "<table" in found._repr_html_()


def test_a_file_that_does_not_load_gives_the_runtimes_reason():
    shipped = r.pool_scales(True)
    found = tgv.verify(shipped.save(), shipped.program, shipped.inputs)
    (finding,) = (each for each in found.findings if each.rule == "runtime-failed")
    assert "cannot load the file: Failed to create maxpool2d" in finding.message


class Converting(nn.Module):
    """A sigmoid that XNNPACK takes, beside a conversion that is left to the portable kernels."""

    def __init__(self, convert):
        super().__init__()
        self.convert = convert
        self.register_buffer("scales", torch.full((2,), 0.05, dtype=torch.float64))
        self.register_buffer("narrow_scales", self.scales.float())
        self.register_buffer("zeros", torch.zeros(2, dtype=torch.int64))

    def forward(self, x, y):
        return self.convert(self, x).cumsum(1), y.sigmoid()


def per_channel(x, scales, zeros):
    given = (scales, zeros, 0, -128, 127, torch.int8)
    return r.qd.dequantize_per_channel(r.qd.quantize_per_channel(x, *given), *given)


CONVERSIONS = {
    "float32": (lambda m, x: r.rounded(x, 0.05), False),
    "float64 scales": (lambda m, x: per_channel(x, m.scales, m.zeros), False),
    "float32 scales": (lambda m, x: per_channel(x, m.narrow_scales, m.zeros), True),
    "from bfloat16": (lambda m, x: r.rounded(x.bfloat16(), 0.05), True),
    "to bfloat16": (lambda m, x: r.rounded(x, 0.05, out_dtype=torch.bfloat16), True),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_portable_conversion_that_aborts_is_foretold(name):
    def severities(source):
        return {each.severity for each in tgv.check(source) if each.rule == "backend-refuses"}

    convert, aborts = CONVERSIONS[name]
    inputs = torch.randn(2, 8), torch.randn(2, 8)
    program = torch.export.export(Converting(convert), inputs)
    partitioned = r.partitioned(program)
    assert severities(program) == set()
    assert severities(partitioned) == ({"warning"} if aborts else set())
    shipped = r.Shipped(program, partitioned.to_executorch(), inputs)
    for source in (shipped.save(), shipped.manager):
        assert severities(source) == ({"error"} if aborts else set())
    found = tgv.verify("model.pte", program, inputs)
    assert (
        any("it crashed" in f.message for f in found.findings if f.rule == "runtime-failed")
        == aborts
    )


def test_a_backend_that_cannot_run_here_never_passes():
    torch.manual_seed(0)
    model, inputs = r.mlp(bias=False)
    path, program = Path(__file__).parents[1] / "files/pte/vulkan_blocks.pte", r.int4(model, inputs)
    for found in (tgv.verify(path, program), tgv.verify(path, program, inputs)):
        assert (found.outcome, found.weights_compared, found.outputs) == ("inconclusive", 2, ())
        assert found.doubts[0] == "It was not run: VulkanBackend cannot run on this computer."


def test_vulkan_may_clamp_a_mask_to_float16():
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    model = r.Net(lambda m, x: (x + m.mask).softmax(-1), mask=torch.full((4, 4), -1e9).triu(1))
    program = torch.export.export(model, (torch.randn(4, 4),))
    path = r.shipped(program, (), [VulkanPartitioner({"force_fp16": True})]).save()
    found = tgv.verify(path, program)
    assert (found.outcome, [f.rule for f in found.findings]) == ("inconclusive", ["known-rounding"])


def half_precision_scales():
    model, inputs = nn.Sequential(nn.Linear(64, 32)).half(), (torch.randn(2, 64).half(),)
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int8, ao.PerAxis(0)))
    return torch.export.export(model, inputs), inputs


def channels_last(channels, size):
    inputs = (torch.randn(1, channels, size, size).to(memory_format=torch.channels_last),)
    model = nn.Sequential(nn.Conv2d(channels, 4, 1)).to(memory_format=torch.channels_last)
    return r.quantized(model, inputs, r.xnnpack(is_per_channel=True)), inputs


def grey_image():
    return channels_last(channels=1, size=8)


def one_pixel():
    return channels_last(channels=3, size=1)


@pytest.mark.parametrize("build", [half_precision_scales, grey_image, one_pixel])
def test_what_the_runtime_refuses_is_foretold(build):
    shipped = r.shipped(*build())
    assert runtime_sqnr(shipped) is None
    for source in (shipped.manager, shipped.save()):
        assert errors(tgv.check(source)) == {"backend-refuses"}


def test_a_dequantize_that_has_no_kernel_is_foretold():
    model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 32))
    config = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
    ao.quantize_(model, config, lambda module, _: module is model[0])
    edge = r.partitioned(r.int4(model, (torch.tensor([[1, 2, 3]]),)))
    assert [(f.rule, f.name) for f in tgv.check(edge)] == [("stranded-quantize", "0.weight")]
    with pytest.raises(RuntimeError, match="Missing out variants"):
        edge.to_executorch()


def test_when_nothing_can_be_checked_the_status_is_2():
    shipped = r.opaque()
    torch.export.save(shipped.program, "model.pt2")
    result = CliRunner().invoke(main, ["verify", str(shipped.save()), "model.pt2"])
    assert result.exit_code == 2
    assert "inside 1 delegate of CompiledBackend" in result.stdout


def test_bad_arguments_are_refused():
    shipped = r.xnnpack_cnn()
    torch.export.save(shipped.program, "model.pt2")
    with pytest.raises(OptionError, match=r"path of a \.pte first"):
        tgv.verify("model.pt2", shipped.save())
    with pytest.raises(OptionError, match="timeout"):
        tgv.verify("model.pte", shipped.program, timeout=0)
    with pytest.raises(tgv.TorchGraphvizError, match="no graph yet"):
        tgv.verify("model.pte", nn.Linear(2, 2))


def test_an_op_is_not_taken_for_one_that_lowering_dropped():
    """The model's unused add lies nearer to the input than the add that the file has."""
    _, _, inputs, program = random_models.build(337)
    first_value = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["m4"])])
    shipped = r.shipped(program, inputs, config=first_value)
    found = tgv.verify(shipped.save(), program, inputs)
    assert (found.findings, found.passed) == ((), True)
    assert found.outputs[0].sqnr_db > 35


@pytest.mark.parametrize(
    "run",
    [
        lambda add, x, a, b: add(add(x, x, a), x, b),
        lambda add, x, a, b: (add(x, x, a), add(x, x, b)),
        lambda add, x, a, b: (add(x, x, a).sin(), add(x, x, b).cumsum(1)),
    ],
    ids=["in a chain", "as outputs", "before float ops"],
)
def test_two_ops_that_have_swapped_scales_fail(run):
    def program(*scales):
        def add(first, second, scale):
            return r.rounded(first + second, scale)

        model = r.Net(lambda m, x: run(add, r.rounded(x, 0.03), *scales))
        return torch.export.export(model, inputs)

    inputs = (torch.randn(2, 8),)
    path = r.shipped(program(0.06, 0.09), inputs).save()
    assert tgv.verify(path, program(0.06, 0.09)).passed
    assert "scale-differs" in errors(tgv.verify(path, program(0.09, 0.06)).findings)
    changes = tgv.diff(program(0.09, 0.06), path).changed
    ratios = [change.ratio for change in changes if change.aspect == "scale"]
    assert sorted(ratios) == pytest.approx([0.06 / 0.09, 0.09 / 0.06])
