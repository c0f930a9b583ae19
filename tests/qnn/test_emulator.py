"""Qualcomm's real compiler and its emulator. `make test-qnn` installs them and runs these."""

import copy
import subprocess
import sys
from pathlib import Path

import models
import pytest
import torch
from evidence import sheets, svg_text
from qualcomm_suite import from_llama_script
from spoiling import spoiling
from tiny import Net, qnn_quantizer
from torch import nn

import torchgraphviz as tgv

SCRIPT = """
import models, torch
from tiny import Net
torch.manual_seed(0)
layers = {"a": torch.nn.Linear(8, 8), "b": torch.nn.Linear(8, 4)}
model = Net(lambda m, x: m.b(m.a(x).relu().erfinv().sigmoid()), **layers)
program = models.quantize_for_qnn(model.eval(), (torch.randn(2, 8) / 9,))
models.lower_to_qnn(program).to_executorch()
"""


def saved(program):
    Path("model.pte").write_bytes(models.lower_to_qnn(program).to_executorch().buffer)
    return "model.pte"


@pytest.fixture(scope="module")
def cnn():
    return models.quantize_for_qnn(*models.small_cnn())


def test_a_file_states_its_chip_and_is_verified_by_a_run(cnn):
    path, inputs = saved(cnn), cnn.example_inputs[0]
    (delegate,) = (scope for scope in tgv.read(path).scopes if scope.backend)
    specs = dict(delegate.compile_specs)
    assert (specs["SoC"], specs["HTP"][:3], specs["precision"]) == ("SM8650", "V75", "quantized")
    assert "SM8650" in svg_text(tgv.draw_graph(path, "model.svg").files["svg"])
    assert tgv.verify(path, cnn, run=False).outcome == "inconclusive"
    assert tgv.verify(path, cnn).outcome == "passed"
    other = copy.deepcopy(cnn)
    other.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)[
        0
    ].target = torch.ops.aten.sub.Tensor
    other.graph_module.recompile()
    assert not tgv.verify(path, other, inputs).passed


@pytest.mark.parametrize("scheme", ["use_8a8w", "use_16a8w"])
def test_locate_agrees_with_a_healthy_model_and_finds_a_spoiled_op(scheme):
    program = models.quantize_for_qnn(*models.small_cnn(), scheme)
    assert tgv.locate(program, models.lower_to_qnn).outcome == "agrees"
    spoiled = spoiling(models.lower_to_qnn, "block.conv2", torch.ops.aten.conv2d.default)
    assert [op.module for op in tgv.locate(program, spoiled).ops if op.differs] == ["block.conv2"]


def test_the_wrappers_that_were_compiled_have_the_programs_scales(cnn, monkeypatch):
    from executorch.backends.qualcomm.qnn_preprocess import QnnBackend

    graphs, build = [], QnnBackend._build_op_wrappers

    def drawing(*arguments, **options):
        wrappers = build(*arguments, **options)
        graphs.append(tgv.draw_graph(wrappers, "wrappers", names=cnn).graph)
        return wrappers

    monkeypatch.setattr(QnnBackend, "_build_op_wrappers", staticmethod(drawing))
    saved(cnn)
    (stem,) = (t for t in graphs[-1].tensors if t.name == "stem.weight")
    (restore,) = (
        node.args[1]
        for node in cnn.graph.nodes
        if "dequantize_per_channel" in str(node.target)
        and node.args[0].meta["val"].shape[1:2] == (3,)
    )
    scales = cnn.state_dict[cnn.graph_signature.inputs_to_buffers[restore.name]]
    assert stem.encodings[0].scales.tolist() == scales.tolist()


def test_record_follows_the_real_flow(monkeypatch):
    root = Path(__file__).parents[2]
    folders = f"{root / 'examples'}:{root / 'tests/support'}"
    monkeypatch.setenv("PYTHONPATH", folders, prepend=":")
    Path("export.py").write_text(SCRIPT)
    line = [sys.executable, "-m", "torchgraphviz", "record", "-o", "stages", "export.py"]
    subprocess.run(line, check=True)
    book = sheets(Path("stages/lowering.xlsx"))
    assert any(row["stage"].endswith("qnn") for row in book["Stages"]) and not book.get("Moves")
    reasons = {row["op"]: row["reason"] for row in book["Fallbacks"]}
    assert reasons["erfinv"].startswith("QNN: ")
    final = tgv.read(next(Path("stages").glob("*final.json")))
    assert "the graph that its compiler was given" in Path("stages/lowering.md").read_text()
    assert any(t.is_weight and t.encodings for t in final.tensors)


def test_suggest_proves_its_plan_on_the_emulator():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.b(m.a(x).relu()), a=nn.Linear(32, 32), b=nn.Linear(32, 8)).eval()
    batches = [(torch.rand(64, 32),) for _ in range(4)]
    plan = tgv.suggest(model, qnn_quantizer(), batches, target_db=37, lower=models.lower_to_qnn)
    assert plan.reached and "passes verify" in str(plan), plan


def with_integer_ports(program, is_port, **options):
    """As Qualcomm's own scripts lower a model whose application converts the values."""
    from executorch.backends.qualcomm._passes import TagQuantIO
    from executorch.backends.qualcomm._passes.build_quant_io import BuildQuantIo
    from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
    from executorch.backends.qualcomm.utils import constants
    from executorch.exir import ExecutorchBackendConfig

    passes = get_qnn_pass_manager_cls().get_capture_program_passes()
    passes[TagQuantIO][constants.QCOM_PASS_ACTIVATE_KEY] = True
    settings = passes[TagQuantIO][constants.QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY]
    settings["get_quant_io_dtype_fn"] = lambda node: torch.uint8 if is_port(node) else None
    lowered = models.lower_to_qnn(program, passes_job=passes, **options)
    lowered.to_executorch(ExecutorchBackendConfig(passes=[BuildQuantIo()])).save("ports.pte")
    return "ports.pte"


def is_input(node):
    return node.op == "placeholder" and "frozen" not in node.name


def is_returned(node):
    return any(user.op == "output" for user in node.users)


def test_integer_ports_take_their_scales_from_the_program():
    torch.manual_seed(0)
    model, inputs = nn.Linear(16, 16), (torch.randn(4, 16),)
    program = models.quantize_for_qnn(model, inputs)
    path = with_integer_ports(program, lambda node: is_input(node) or is_returned(node))
    quantizes = [node for node in program.graph.nodes if ".quantize_per" in str(node.target)]

    def ports(**options):
        rows = sheets(tgv.draw_graph(path, "ports.xlsx", **options).files["xlsx"])["Ports"]
        return [(row["dtype"], row["scale"], row["zero_point"]) for row in rows]

    assert ports() == [("uint8", None, None)] * 2
    assert ports(names=program) == [("uint8", *node.args[1:3]) for node in quantizes]
    with pytest.raises(tgv.TorchGraphvizError, match=r"does not state the scale.*names=program"):
        tgv.measure(path, inputs, reference=torch.export.export(model, inputs))
    on_the_emulator = tgv.measure(tgv.read(path, names=program), inputs, reference=model)
    expected, found = model(*inputs), program.module()(*inputs)
    sqnr = 10 * torch.log10(expected.square().sum() / (expected - found).square().sum())
    assert on_the_emulator.score.value == pytest.approx(sqnr.item(), abs=1)
    assert f"s {quantizes[0].args[1]:.4g}" in str(tgv.verify(path, program, inputs))


def test_the_caches_of_qualcomms_llama_get_the_scales_that_its_script_states():
    from executorch.examples.models.llama.model_args import ModelArgs

    torch.manual_seed(0)
    sizes = {"dim": 32, "n_layers": 2, "n_heads": 2, "vocab_size": 64, "max_seq_len": 12}
    config = ModelArgs(**sizes, max_batch_size=1, max_context_len=12, use_kv_cache=True)
    config.kv_io_bit_width, config.enable_masked_softmax = 8, False
    model = from_llama_script("model.static_llama").LlamaModel(config, ar_len=2).eval()
    tokens, mask, positions, keys, values = model.get_example_inputs()
    inputs = (tokens, *mask, positions, *keys, *values)
    program = models.quantize_for_qnn(model, inputs)
    returned = program.graph.output_node().args[0]
    # The script numbers them as they come in the graph, and not as they are returned.
    caches = [node for node in program.graph.nodes if node in returned[1:]]
    stated = {
        f"get_kv_output_{number}_quant_attr": [*node.args[1:5], str(node.args[5])]
        for number, node in enumerate(caches)
    }
    stated["get_logits_scale"], stated["get_logits_zero_point"] = returned[0].args[1:3]
    path = with_integer_ports(program, is_returned, constant_methods=model.get_metadata() | stated)
    rows = sheets(tgv.draw_graph(path, "ports.xlsx").files["xlsx"])["Ports"]
    found = [(row["scale"], row["zero_point"]) for row in rows if row["role"] == "output"]
    assert found == [node.args[1:3] for node in returned] and len(set(found)) == 5


def test_one_dead_class_of_4096_fails():
    torch.manual_seed(0)
    model, inputs = nn.Linear(64, 4096, bias=False), (torch.randn(1, 8, 64),)
    program = models.quantize_for_qnn(model, inputs, "use_16a8w")
    assert tgv.verify(saved(program), program).passed
    broken = copy.deepcopy(model)
    broken.weight.data[7] = 0
    result = tgv.verify(saved(models.quantize_for_qnn(broken, inputs, "use_16a8w")), program)
    assert (result.outcome, "in channel 7 " in result.findings[0].message) == ("failed", True)


def test_a_figure_below_what_is_needed_has_its_reason():
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 256, bias=False))
    model[1].weight.data[0] *= 40
    program = models.quantize_for_qnn(model, (torch.randn(1, 16, 256),))
    result = tgv.verify(saved(program), program)
    (output,) = result.outputs
    assert (result.outcome, output.sqnr_db < output.needed_db) == ("passed", True)
    assert "half a step" in output.reason and output.reason in result.text()


def test_a_delegate_that_is_too_deep_points_to_locate():
    torch.manual_seed(0)
    model = nn.Sequential(*(m for _ in range(12) for m in (nn.Linear(32, 32), nn.LayerNorm(32))))
    for layer in model[::2]:
        layer.weight.data[0] *= 6
    program = models.quantize_for_qnn(model, (torch.randn(1, 64, 32),))
    result = tgv.verify(saved(program), program)
    assert result.outcome == "inconclusive"
    assert "too deep" in result.doubts[-1] and "`locate`" in result.doubts[-1]


def overwrites(m, x):
    m.kept[:, m.rows] = m.first(x)
    return m.last(m.kept)


def accumulates(m, x):
    return m.last(m.kept.add_(m.first(x)))


@pytest.mark.parametrize("run", [overwrites, accumulates])
def test_state_inside_the_delegate(run):
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import utils

    layers, inputs = {"first": nn.Linear(8, 8), "last": nn.Linear(8, 8)}, (torch.randn(1, 2, 8),)
    model = Net(run, **layers, kept=torch.zeros(1, 2, 8), rows=torch.tensor([1, 0]))
    with torch.no_grad():
        program = torch.export.export(model.eval(), inputs)
    options = utils.generate_htp_compiler_spec(use_fp16=True)
    spec = utils.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, options)
    module = copy.deepcopy(program).module(check_guards=False)
    utils.to_edge_transform_and_lower_to_qnn(module, inputs, spec).to_executorch().save("model.pte")
    result = tgv.verify("model.pte", program)
    # Memory that nothing has set may hold zeros by chance, which must not pass either.
    assert result.passed == (run is overwrites)
    assert ("skip_mutable_buffer=True" in result.text()) == (run is accumulates)
