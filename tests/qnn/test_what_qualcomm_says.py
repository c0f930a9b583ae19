"""The scales that Qualcomm's emulator runs, and the words of its compiler."""

import copy
import subprocess
import sys
from pathlib import Path

import models
import pytest
import qnn_blocks
import qualcomm_suite
import torch
from evidence import sheets
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.runtime import Runtime
from interpreted import sqnr
from tiny import Net, alarms, named, qnn_quantizer, quantized
from torch import nn
from torch.nn import functional as F
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import torchgraphviz as tgv

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def spec(chip="SM8650", float16=False, **options):
    htp = utils.generate_htp_compiler_spec(use_fp16=float16)
    return utils.generate_qnn_executorch_compiler_spec(QcomChipset[chip], htp, **options)


def lowering(**options):
    def lower(program):
        module, inputs = copy.deepcopy(program).module(check_guards=False), program.example_inputs
        return utils.to_edge_transform_and_lower_to_qnn(module, inputs[0], spec(**options))

    return lower


def emulated(final, inputs):
    loaded = Runtime.get().load_program(final.buffer)
    return loaded.load_method("forward").execute(list(inputs))[0].clone()


def image(channels=4):
    return (torch.randn(1, channels, 8, 8),)


def recorded(function, monkeypatch):
    """Runs a function of this file under `record`, and gives its standard error."""
    folders = (ROOT / "examples", ROOT / "tests/support", Path(__file__).parent)
    monkeypatch.setenv("PYTHONPATH", ":".join(map(str, folders)), prepend=":")
    Path("job.py").write_text(f"import {Path(__file__).stem} as tests\ntests.{function.__name__}()")
    line = [sys.executable, "-m", "torchgraphviz", "record", "-o", "stages", "job.py"]
    return subprocess.run(line, capture_output=True, text=True).stderr


def test_a_llama_with_the_scales_of_its_final_stage_is_what_the_emulator_runs():
    _, inputs, program = qualcomm_suite.llama()
    assert not alarms(program)
    final = lowering()(program).to_executorch()
    found = emulated(final, inputs)
    assert sqnr(program.module()(*inputs)[0], found) < 50
    shown = {t.node: t.encodings[0].scales for t in tgv.read(final).tensors if t.encodings}
    buffers = program.graph_signature.inputs_to_buffers
    for node in program.graph.nodes:
        if "dequantize_affine" in str(node.target):
            scales = program.state_dict[buffers[node.args[2].name]]
            scales.copy_(torch.tensor(shown[node.args[0].name]).reshape(scales.shape))
    assert sqnr(program.module()(*inputs)[0], found) > 50


@pytest.mark.parametrize("build", ["convolution", "linear"])
def test_measure_applies_the_rounding_once_lowered_and_locate_names_it(build):
    model, program = getattr(qnn_blocks, build)(spread=40)
    inputs, lowered = program.example_inputs[0], lowering()(program)
    measured = tgv.measure(lowered, inputs, reference=model).score.value
    on_the_emulator = sqnr(model(*inputs), emulated(lowered.to_executorch(), inputs))
    assert measured == pytest.approx(on_the_emulator, abs=1) and on_the_emulator < 10
    assert "rounds its block scales" in tgv.locate(program, lowering()).notes[0]


def lower_blocks_and_an_embedding():
    lowering()(qnn_blocks.convolution(spread=40)[1]).to_executorch()
    parts = {"table": nn.Embedding(32, 16), "fc": nn.Linear(16, 16)}
    model = Net(lambda m, t: m.fc(m.table(t)) * m.gain, **parts, gain=nn.Parameter(torch.rand(16)))
    tokens = (torch.randint(32, (1, 8), dtype=torch.int32),)
    lowering()(quantized(model, tokens, qnn_quantizer("use_16a8w")))


def test_record_reports_the_move_and_keeps_the_names(monkeypatch):
    recorded(lower_blocks_and_an_embedding, monkeypatch)
    with qnn_blocks.compiled_scales() as compiled:
        lowering()(qnn_blocks.convolution(spread=40)[1])
    (final,), (blocks, embedding) = (
        [tgv.read(path) for path in sorted(Path("stages").glob(f"*-{kind}.json"))]
        for kind in ("final", "qnn")
    )
    assert named(final, "0.weight").encodings[0].scales.tolist() == compiled[-1].ravel().tolist()
    assert named(blocks, "0.weight").encodings[0].scales.tolist() == compiled[-1].T.ravel().tolist()
    moves = sheets(Path("stages/lowering.xlsx"))["Moves"]
    assert [(row["stage"][3:], row["name"]) for row in moves] == [
        ("partitioned", "0.weight"),
        ("qnn", "0.weight"),
    ]
    assert [op.module for op in embedding.ops if op.title == "Gather"] == ["table"]
    assert {"table.weight", "gain"} < {tensor.name for tensor in embedding.tensors}


def test_the_wrapped_bias_of_dinov2_is_named_and_its_cure_works_on_the_emulator():
    model, _ = models.dinov2()
    model.model.encoder.layer = model.model.encoder.layer[:3]
    embeddings, inputs = model.model.embeddings, (models.images(1, 112),)
    positions = embeddings.interpolate_pos_encoding(torch.zeros(1, 65, 384), 112, 112)
    embeddings.position_embeddings = nn.Parameter(positions.detach().contiguous())
    embeddings.interpolate_pos_encoding = lambda *_: embeddings.position_embeddings
    figures = []
    for is_cured in (False, True):
        module = torch.export.export(model, inputs).module(check_guards=False)
        prepared = prepare_pt2e(module, qnn_quantizer("use_16a8w"))
        prepared(*inputs)
        for observer in prepared.modules() if is_cured else ():
            if isinstance(observer, pt2e.MinMaxObserver) and observer.quant_max == 2**31 - 1:
                observer.quant_min, observer.quant_max = -(2**30), 2**30
        program = torch.export.export(convert_pt2e(prepared), inputs)
        errors = [(f.rule, f.name) for f in tgv.check(program) if f.severity != "info"]
        assert errors == [("value-overflow", "model.encoder.layer.0.norm2.bias")] * (not is_cured)
        figures.append(sqnr(model(*inputs), emulated(lowering()(program).to_executorch(), inputs)))
    assert figures[1] > figures[0] + 10


def without_qualcomms_passes():
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU()).eval()
    program = torch.export.export(model, (torch.randn(1, 3, 64, 64),))
    return to_edge_transform_and_lower(program, partitioner=[QnnPartitioner(spec(float16=True))])


def scores_at_16_bits():
    parts = {"query": nn.Linear(16, 16), "key": nn.Linear(16, 16)}
    model = Net(lambda m, x: m.query(x) @ m.key(x).transpose(1, 2), **parts)
    return quantized(model, (torch.randn(1, 8, 16),), qnn_quantizer("use_16a8w"))


def lower_what_is_refused():
    def run(m, x):
        windows = m.first(x).view(1, 4, 2, 4, 2, 4).permute(0, 1, 2, 4, 3, 5).reshape(1, 4, 8, 8)
        return m.last(windows[:, :, m.rows, m.columns])

    places = {"rows": torch.tensor([1, 5, 2]), "columns": torch.tensor([0, 3, 7])}
    model = Net(run, first=nn.Conv2d(4, 4, 1), last=nn.Linear(3, 4), **places)
    without_qualcomms_passes()
    lowering()(quantized(model, image(), qnn_quantizer()))
    alone = torch.export.export(nn.Conv2d(3, 16, 3), (torch.randn(1, 3, 8, 8),))
    to_edge_transform_and_lower(alone, partitioner=[QnnPartitioner(spec(float16=True))])
    lowering(chip="SA8295")(scores_at_16_bits())


def test_each_fallback_has_the_compilers_own_line(monkeypatch):
    printed = recorded(lower_what_is_refused, monkeypatch)
    book = sheets(Path("stages/lowering.xlsx"))
    reasons = {row["op"]: row["reason"].removeprefix("QNN: ") for row in book["Fallbacks"]}
    expected = {
        "convolution": "not equal to channel_in",
        "view_copy": "incorrect Rank 6",
        "permute_copy": "incorrect Rank 6",
        "index": "Output[0] has incorrect Rank 3",
        "matmul": "incorrect Value 68, expected >= 73",
    }
    assert reasons.keys() == expected.keys()
    compilers = "\n".join(line for line in printed.splitlines() if line.startswith("[ERROR]"))
    for op, words in expected.items():
        assert words in reasons[op] and reasons[op] in compilers
    (nothing_taken,) = (row for row in book["Findings"] if row["rule"] == "not-delegated")
    assert "not equal to channel_in" in nothing_taken["message"]


def test_convolutions_that_had_no_layout_pass_get_that_cure():
    found = tgv.check(without_qualcomms_passes())
    (advice,) = (finding.message for finding in found if finding.rule == "slow-fallback")
    assert "to_edge_transform_and_lower_to_qnn" in advice


def test_locate_gives_the_compilers_reason_on_an_older_chip():
    found = tgv.locate(scores_at_16_bits(), lowering(chip="SA8295"))
    assert found.outcome == "fails" and "incorrect Value 68, expected >= 73" in found.error


@pytest.mark.parametrize("stride", [1, 2])
def test_a_depthwise_transposed_convolution_warns_just_where_it_fails(stride):
    model = nn.Sequential(nn.ConvTranspose2d(4, 4, 2, stride=stride, groups=4))
    program = quantized(model, image(), qnn_quantizer())
    found = tgv.locate(program, lowering())
    assert (found.outcome == "fails") == bool(alarms(program)) == (stride == 2)
    if stride == 2:
        assert "could not create op" in found.error and "per tensor" in found.notes[0]


def test_locate_gives_the_place_where_the_builder_raised():
    model = Net(lambda m, x: F.pad(m.conv(x), (1, 2, 2, 1), "replicate"), conv=nn.Conv2d(4, 4, 1))
    found = tgv.locate(quantized(model, image(), qnn_quantizer()), lowering())
    assert "op_index.py:" in found.error and str(ROOT) not in found.error


def test_one_linear_in_float_gets_the_compilers_reason_and_a_cure_that_works():
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.Linear(16, 4))
    inputs, quantizer = (torch.randn(4, 16),), qnn_quantizer()
    quantizer.add_discard_nodes(["linear_1"])
    found = tgv.locate(quantized(model, inputs, quantizer), lowering())
    assert "in[1]:QNN_DATATYPE_FLOAT_32" in found.error and "skip_annotation" in found.notes[0]
    module, _ = utils.skip_annotation(
        model, qnn_quantizer(), spec(), inputs, lambda m: m(*inputs), {"linear_1"}
    )
    final = to_edge(torch.export.export(module, inputs)).to_executorch()
    assert sqnr(model(*inputs), emulated(final, inputs)) > 30


@pytest.mark.parametrize("name", ["full", "plane"])
def test_locate_names_a_constant_that_comes_out_as_zero(name):
    def run(m, x):
        plane = torch.full((1, 2, 8, 8), 0.5) if name == "full" else m.plane
        return torch.cat([m.conv(x), plane], 1)

    model = Net(run, conv=nn.Conv2d(4, 4, 1), plane=torch.full((1, 2, 8, 8), 0.5))
    found = tgv.locate(quantized(model, image(), qnn_quantizer()), lowering())
    # Conversion stores a buffer as integers, which cannot be given as an input to test it.
    said = "The fault needs the constant %" if name == "full" else "also has the constant %"
    assert found.outcome == "differs" and said in found.notes[0]


def test_profile_ranks_the_cycles_of_each_op():
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    model, inputs = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Sigmoid(), nn.Conv2d(4, 4, 3)), image()
    final = lowering(profile_level=2)(quantized(model, inputs, qnn_quantizer())).to_executorch()
    final.save("model.pte")
    loaded = Runtime.get().load_program("model.pte", enable_etdump=True, debug_buffer_size=10_000)
    loaded.load_method("forward").execute(list(inputs))
    loaded.write_etdump_result_to_file("run.etdump", "values")
    runs = deserialize_from_etdump_flatcc(Path("run.etdump").read_bytes()).run_data
    events = filter(None, (event.profile_event for run in runs for event in run.events))
    cycles = {
        event.delegate_debug_id_str.partition(":")[0]: event.end_time - event.start_time
        for event in events
        if (event.delegate_debug_id_str or "").startswith("aten")
    }
    steps = tgv.profile("model.pte", etdump="run.etdump", names=final).steps
    assert {step.name: step.amount for step in steps if step.name in cycles} == cycles
    assert [step.amount for step in steps] == sorted(step.amount for step in steps)[::-1]
    assert {step.name: step.module for step in steps}["aten_convolution_default_1"] == "2"
    with pytest.raises(tgv.TorchGraphvizError, match=r"is an ETDump.*--etdump"):
        tgv.read("run.etdump")


@pytest.mark.parametrize(
    "step",
    [lambda x: x.expand(1, -1, -1), torch.clone, lambda x: x.repeat(1, 1, 1)],
    ids=["expand", "clone", "repeat"],
)
@pytest.mark.parametrize("is_constant", [True, False])
def test_a_16_bit_op_after_one_that_changes_nothing_stays_in_the_delegate(step, is_constant):
    def run(m, x):
        return m.fc(torch.cat([step(m.token if is_constant else m.other(x)), m.proj(x)], 1))

    layers = {name: nn.Linear(16, 16) for name in ("proj", "other", "fc")}
    model = Net(run, **layers, token=nn.Parameter(torch.randn(1, 1, 16)))
    plan = tgv.Plan([{"module": "", "op": "concat", "action": "int16"}])
    program = quantized(model, inputs := (torch.randn(1, 16, 16),), plan.apply(qnn_quantizer()))
    final = lowering()(program).to_executorch()
    calls = [n for n in final.exported_program().graph.nodes if n.op == "call_function"]
    assert [node.name for node in calls] == ["executorch_call_delegate", "getitem"]
    assert sqnr(model(*inputs), emulated(final, inputs)) > 30


@pytest.mark.parametrize(
    "name", ["batch_norm", "max_pool2d", "slice_copy", "logical_and", "scatter_reduce_sum"]
)
def test_qualcomms_own_tests_raise_no_alarm(name):
    programs = qualcomm_suite.programs_of(f"test_qnn_backend_{name}")
    assert programs and not [alarm for program in programs for alarm in alarms(program)]


def test_a_delegate_for_several_chips_names_each():
    """ExecuTorch builds these options only with Qualcomm's whole SDK, so they are joined here."""
    from executorch.backends.qualcomm.serialization import qc_schema, qc_schema_serialize

    from torchgraphviz.readers.pte.compiled import compile_specs

    both = [
        qc_schema_serialize.flatbuffer_to_option(spec(c)[0].value) for c in ("SM8650", "SM8750")
    ]
    targets = [qc_schema.QnnExecuTorchTarget(o.soc_info, [o.backend_options]) for o in both]
    both[0].target_options = qc_schema.QnnExecuTorchTargetOptions(targets)
    stated = qc_schema_serialize.option_to_flatbuffer(both[0])
    found = dict(compile_specs("qnn_compile_spec", stated))
    assert (found["SoC"], found["HTP"].count("VTCM")) == ("SM8650, SM8750", 2)


def test_the_swiglu_of_vulkan_is_known():
    """ExecuTorch 1.6 is installed only for these tests."""
    import executorch.backends.vulkan.custom_ops_lib  # noqa: F401

    program = torch.export.export(Net(lambda m, x: torch.ops.et_vk.swiglu(x, x)), image())
    assert [op.family for op in tgv.read(program).ops] == ["swiglu"]
