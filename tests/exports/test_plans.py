"""Plans, applied with the real quantizers and judged by running what they convert to."""

import copy
import json
import math
import pickle
from pathlib import Path

import models
import pytest
import recipes
import stacks
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from pte_recipes import Net
from torch import nn
from torch.export import export
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import torchgraphviz as tgv
from torchgraphviz import Plan, suggest
from torchgraphviz.errors import OptionError


class Block(nn.Module):
    """One channel of `down` is far larger than the rest, and the norm's weight then drops it."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(16, 32), nn.Linear(32, 16), nn.LayerNorm(16)
        self.down.bias.data[3], self.norm.weight.data[:] = 300, 100
        self.norm.weight.data[3], self.norm.bias.data[:] = 0, 26
        self.norm.bias.data[3] = 0

    def forward(self, x):
        return self.norm(x + self.down(self.up(x).relu()).view(x.shape))


class Outliers(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(16, 8)

    def forward(self, x):
        return self.head(self.blocks(x))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.score, self.head = nn.Linear(16, 16), nn.Linear(16, 8, bias=False)

    def forward(self, x):
        mask = torch.where(x > 1, -1e4, 0.0)
        return self.head((self.score(x) + mask).softmax(-1))


def batches_of(count, rows=32, seed=0, width=16):
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(rows, width, generator=generator),) for _ in range(count)]


def xnn(**options):
    config = xnnpack.get_symmetric_quantization_config(**{"is_per_channel": True, **options})
    return xnnpack.XNNPACKQuantizer().set_global(config)


def qnn(scheme):
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(QuantDtype[f"use_{scheme}"], is_linear_per_channel=True)
    return quantizer


def qnn_wrappers(program):
    from executorch.backends.qualcomm.utils.utils import capture_program

    # It fails on an input that is called `input`, as that of a Sequential is.
    module = Net(lambda m, x: m.inner(x), inner=program.module(False))
    edge = capture_program(module, program.example_inputs[0]).exported_program
    return recipes.qnn_wrappers(edge)


def arm(profile="TOSA-1.0+INT"):
    """The quantizer, and a function that lowers."""
    from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_quantization_config
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
    from executorch.exir import to_edge_transform_and_lower

    specification = TosaCompileSpec(profile)
    quantizer = TOSAQuantizer(specification)
    quantizer.set_global(get_symmetric_quantization_config(is_per_channel=True))
    partitioners = [TOSAPartitioner(specification)]
    return quantizer, lambda ep: to_edge_transform_and_lower(ep, partitioner=partitioners)


def written(*changes):
    Path("plan.json").write_text(json.dumps({"version": 1, "changes": changes}))
    return Plan.read("plan.json")


@torch.no_grad()
def converted(model, quantizer, batches):
    prepared = prepare_pt2e(export(copy.deepcopy(model), batches[0]).module(False), quantizer)
    for batch in batches:
        prepared(*batch)
    return convert_pt2e(prepared)


@torch.no_grad()
def sqnr(quantized, model, batches):
    found, expected = (torch.cat([each(*b) for b in batches]) for each in (quantized, model))
    return 10 * math.log10(expected.square().sum() / (found - expected).square().sum())


def conversion(node):
    """What a Q or DQ node says: `float` for any other, `dynamic`, or its number of steps."""
    if not str(node.target).startswith("quantized_decomposed"):
        return "float"
    if str(node.target).endswith(".tensor"):
        return "dynamic"
    low, high = node.args[4:6] if "per_channel" in str(node.target) else node.args[3:5]
    return round(math.log2(high - low))


def signatures(module):
    """For each op by name, the bits of its inputs and then of its result."""
    return {
        node.name: (*map(conversion, node.all_input_nodes), conversion(next(iter(node.users))))
        for node in module.graph.nodes
        if str(node.target).startswith("aten.") and node.users
    }


def verified(module, batches):
    program = export(module, batches[0])
    lowered = models.lower_to_xnnpack(copy.deepcopy(program)).to_executorch()
    Path("model.pte").write_bytes(lowered.buffer)
    return tgv.verify("model.pte", program, batches)


# Applying a plan


def test_an_op_changes_whole_with_its_activation_and_its_reshape():
    plan = written(
        {"module": "blocks.0.up", "action": "float"},
        {"module": "blocks.{0,1}.down", "action": "dynamic"},
        {"module": "blocks.*", "op": "add", "action": "float"},
    )
    module = converted(Outliers(), plan.apply(xnn(is_per_channel=False)), batches_of(2))
    found = signatures(module)
    assert found["linear"] == ("float", "float", "float", "float")
    assert found["relu"] == ("float", "dynamic")
    assert found["linear_1"] == found["linear_3"] == ("dynamic", 8, "float", "float")
    assert found["view"] == ("float", "float")
    assert found["add_1"] == ("float", "float", "float")
    assert found["linear_4"] == (8, 8, "float", 8)
    result = verified(module, batches_of(1, seed=1))
    assert result.passed and result.outputs, result


def test_ops_that_shared_with_a_float_one_still_share_and_run():
    torch.manual_seed(0)

    def run(m, x):
        pooled = nn.functional.max_pool2d(torch.cat([m.a(x), m.b(x) * 3], 1), 2)
        return m.c(nn.functional.adaptive_avg_pool2d(m.d(pooled), 1))

    sizes = {"a": (3, 4), "b": (3, 4), "d": (8, 8), "c": (8, 2)}
    model = Net(run, **{name: nn.Conv2d(*size, 1) for name, size in sizes.items()})
    batches = [(torch.randn(1, 3, 8, 8),)]
    plan = written({"module": "{a,d}", "action": "float"})
    module = converted(model, plan.apply(xnn()), batches)
    for node in module.graph.nodes:
        if "pool" in node.name or node.name == "cat":
            around = [*node.all_input_nodes, *node.users]
            assert len({each.args[1:] for each in around}) == 1, node
    result = verified(module, batches)
    assert result.passed and result.outputs, result


def test_a_pinned_range_and_an_observer_give_the_scales_that_they_say():
    batches = batches_of(2)
    batches[1][0][0, 0] = 50
    plan = written(
        {"module": "score", "action": "observer", "observer": "minmax"},
        {"module": "head", "action": "range", "input": [0, 1], "output": [-5.1, 20.4]},
    )
    nodes = {n.name: n for n in converted(Masked(), plan.apply(qnn("8a8w")), batches).graph.nodes}
    values = torch.cat([x for (x,) in batches])
    assert nodes["linear"].args[0].args[1] == pytest.approx(float(50 - values.min()) / 255)
    assert nodes["linear_1"].args[0].args[1:3] == (pytest.approx(1 / 255), 0)
    assert next(iter(nodes["linear_1"].users)).args[1:3] == (pytest.approx(0.1), 51)


@pytest.mark.parametrize("backend", ["qnn", "arm"])
def test_sixteen_bits_lower(backend):
    quantizer, lower = (
        (qnn("8a8w"), qnn_wrappers) if backend == "qnn" else arm("TOSA-1.0+INT+int16")
    )
    torch.manual_seed(0)
    layers = nn.Linear(16, 16), nn.Linear(16, 16), nn.Sigmoid(), nn.Linear(16, 4)
    model, batches = nn.Sequential(*layers), batches_of(2)
    plan = written({"module": "{1,2}", "action": "int16"})
    module = converted(model, plan.apply(quantizer), batches)
    found = signatures(module)
    assert [found[name][:2] + found[name][3:] for name in ("linear", "linear_1", "linear_2")] == [
        (8, 8, 8),
        (16, 8, 16),
        (8, 8, 8),
    ]
    assert found["sigmoid"] == (16, 16)
    assert sqnr(module, model, batches) > 30
    graph = tgv.read(lower(export(module, batches[0])))
    assert {8, 16} <= {e.bits for t in graph.tensors if not t.is_weight for e in t.encodings}


def test_a_float_op_loses_its_derived_bias_and_leaves_the_tosa_delegate():
    quantizer, lower = arm()
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 4))
    plan, batches = written({"module": "1", "action": "float"}), batches_of(1)
    module = converted(model, plan.apply(quantizer), batches)
    assert signatures(module)["linear_1"][1:3] == ("float", "float")
    targets = [
        str(n.target) for n in lower(export(module, batches[0])).exported_program().graph.nodes
    ]
    assert sum("call_delegate" in each for each in targets) == 2
    assert sum("addmm" in each or "linear" in each for each in targets) == 1


def test_one_call_of_a_module_and_one_op_of_several():
    model = Net(lambda m, x: m.twice(m.twice(x) + x) + x, twice=nn.Linear(16, 16))
    plan = written(
        {"module": "twice", "call": 1, "action": "dynamic"},
        {"module": "", "op": "add", "index": 1, "of": 2, "action": "float"},
    )
    found = signatures(converted(model, plan.apply(xnn()), batches_of(1)))
    assert (found["linear"][0], found["linear_1"][0]) == (8, "dynamic")
    assert (found["add"][-1], found["add_1"][-1]) == (8, "float")


def test_integer_arithmetic_stays_integer():
    model = Net(lambda m, x: m.a(x)[torch.arange(4) + 0] * 2, a=nn.Linear(16, 4))
    if stacks.EXECUTORCH < (1, 6):
        with pytest.raises(IndexError):
            converted(model, xnn(), batches_of(1))
    assert sqnr(converted(model, Plan().apply(xnn()), batches_of(1)), model, batches_of(1)) > 20


def test_an_op_in_a_loop_body_can_be_named():
    def run(m, x):
        steps = lambda i, y: (i + 1, m.inner(y) * m.inner(y))  # noqa: E731
        return m.outer(torch.while_loop(lambda i, y: i < 2, steps, (torch.tensor(0), x))[1])

    model = Net(run, inner=nn.Linear(16, 16), outer=nn.Linear(16, 4))
    plan = written(
        {"module": "outer", "action": "dynamic"}, {"module": "", "op": "mul", "action": "float"}
    )
    with torch.no_grad():
        prepared = prepare_pt2e(export(model, batches_of(1)[0]).module(False), plan.apply(xnn()))
    body = next(each for name, each in prepared.named_children() if "body" in name)
    (product,) = body.graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor)
    assert [user.op for user in product.users] == ["output"]
    assert any(node.op == "call_module" for node in body.graph.nodes)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"module": "blocks.0.dwon"}, r"Did you mean blocks\.0\.down"),
        ({"module": "down"}, r"Did you mean blocks\.0\.down, blocks\.1\.down"),
        ({"module": "blocks.{0,7}.up"}, r"is 'blocks\.7\.up'"),
        ({"module": "blocks.0", "op": "ad"}, "Did you mean add"),
        ({"module": "blocks.0", "op": "add", "index": 1}, "has 1 add op,"),
        ({"module": "blocks.0", "op": "linear", "index": 0, "of": 3}, "3 linear ops but finds 2"),
        ({"module": "head", "call": 1}, "has 1 call,"),
        ({"module": "blocks.0.norm"}, "no quantized op"),
        (
            {"module": "blocks.0", "op": "add", "action": "dynamic"},
            "no statically quantized linear",
        ),
        ({"module": "head", "action": "int8"}, "only for quantize_"),
    ],
)
def test_an_entry_that_matches_nothing(fields, message):
    plan = written({"module": "head", "action": "float"}, {"action": "float"} | fields)
    with pytest.raises(OptionError, match=rf"changes\[1\].*{message}"):
        converted(Outliers(), plan.apply(xnn()), batches_of(1))


def test_training_never_silently_loses_a_fake_quantizer():
    plan = written({"module": "head", "action": "dynamic"})
    module = export(Outliers(), batches_of(1)[0]).module(False)
    with pytest.raises(OptionError, match="set up for training"):
        prepare_qat_pt2e(module, plan.apply(xnn(is_qat=True)))


# Searching, with a PT2E quantizer


def test_an_op_that_goes_to_float_between_two_scales_is_not_called_free():
    torch.manual_seed(0)
    layers = nn.Conv2d(4, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 4)
    batches = [(torch.randn(4, 4, 16, 16),) for _ in range(3)]
    plan = suggest(nn.Sequential(*layers).eval(), xnn(), batches, target_db=42, allow=["float"])
    assert [(c.op, c.action, c.cost) for c in plan.changes] == [
        ("average", "float", "float arithmetic")
    ]


def test_outliers_are_cured_proved_and_stay_cured_after_retraining():
    model, quantizer, batches = Outliers().eval(), xnn(), batches_of(6)
    program, state = export(model, batches[0]), copy.deepcopy(model.state_dict())
    text, random = str(program), torch.get_rng_state()
    plan = suggest(program, quantizer, iter(batches), target_db=25, lower=models.lower_to_xnnpack)
    assert (plan.reached, plan.proved) == (True, "runtime"), plan
    assert ("blocks.{0,1}.down", "dynamic") in [(c.module, c.action) for c in plan.changes]
    assert all(change.why and change.gain and change.cost for change in plan.changes)
    assert str(program) == text and torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close(program.state_dict, state, rtol=0, atol=0)

    seen, unseen = [batches[i] for i in (0, 1, 3, 4)], batches[2::3]
    before, after = (converted(model, each, seen) for each in (quantizer, plan.apply(quantizer)))
    assert plan.before.value == pytest.approx(sqnr(before, model, unseen), abs=0.01)
    assert plan.after.value == pytest.approx(sqnr(after, model, unseen), abs=0.01)
    assert plan.before.value < 15
    assert all(bits[1] == 8 for name, bits in signatures(after).items() if "linear" in name)

    plan.save("plan.json")
    assert Plan.read("plan.json") == plan == pickle.loads(pickle.dumps(plan))
    retrained, other = Outliers(seed=1), batches_of(2, rows=50, seed=1)
    assert sqnr(converted(retrained, plan.apply(xnn()), other), retrained, other) > 22


def test_a_mask_gets_a_range_before_any_op_goes_to_float():
    plan = suggest(Masked(), xnn(), batches_of(3), target_db=22, lower=models.lower_to_xnnpack)
    assert [(c.op, c.action, c.why) for c in plan.changes] == [("add", "range", "a mask")], plan
    assert (plan.reached, plan.proved) == (True, "runtime"), plan


def clipped():
    """The first batch is small, and a moving average hardly leaves it."""
    torch.manual_seed(0)
    batches = batches_of(3)
    return nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4)), [
        (batches[0][0] / 8,),
        *batches[1:],
    ]


def test_qnn_gets_another_observer_and_its_wrappers_build():
    model, batches = clipped()
    plan = suggest(model, qnn("16a8w"), batches, target_db=20, lower=qnn_wrappers)
    assert [(c.module, c.observer) for c in plan.changes] == [("", "minmax")], plan
    assert (plan.reached, plan.proved) == (True, "lowering")


def test_a_plan_for_arm_lowers_to_tosa():
    quantizer, lower = arm("TOSA-1.0+INT+int16")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 8))
    model[0].bias.data[3], model[1].weight.data[:, 3] = 200, 0
    batches = batches_of(3)
    plan = suggest(model, quantizer, batches, target_db=28, lower=lower)
    assert {change.action for change in plan.changes} == {"int16"}, plan
    assert (plan.reached, plan.proved) == (True, "lowering"), plan
    program = export(converted(model, plan.apply(quantizer), batches), batches[0])
    graph = tgv.read(lower(program))
    assert [scope.backend for scope in graph.scopes if scope.kind == "delegate"] == ["TOSABackend"]


def test_a_goal_out_of_reach_is_said_so_and_a_failed_lowering_too():
    def lower(program):
        raise RuntimeError("no such kernel")

    plan = suggest(Masked(), xnn(), batches_of(1), target_db=90, allow=["range"], lower=lower)
    assert (plan.reached, plan.proved) == (False, "simulation")
    assert {change.action for change in plan.changes} == {"range"}
    assert plan.after.value > plan.before.value + 10
    for text in ("NOT reached", "search used too", "FAILED", "RuntimeError: no such kernel"):
        assert text in str(plan)


def test_max_bytes_keeps_weights_out_of_float():
    model, batches = nn.Sequential(nn.Linear(16, 64, bias=False)), batches_of(1)
    assert suggest(model, xnn(), batches, target_db=90).packed_bytes == 16 * 64 * 4
    plan = suggest(model, xnn(), batches, target_db=90, max_bytes=2000)
    assert (plan.reached, plan.packed_bytes) == (False, 16 * 64 + 64 * 4)
    assert "even before any change" in str(suggest(model, xnn(), batches, max_bytes=100))


def test_a_time_limit_gives_the_plan_so_far():
    plan = suggest(Masked(), xnn(), batches_of(1), target_db=25, time_limit=1e-9)
    assert (plan.changes, plan.reached, plan.after) == ((), False, plan.before)
    assert "time limit" in str(plan)


def test_ctrl_c_gives_the_best_plan_so_far(capsys):
    errors = []

    def closeness(outputs, expected):
        if len(errors) == 2:
            raise KeyboardInterrupt
        errors.append(float((outputs - expected).abs().mean()))
        return -errors[-1]

    plan = suggest(Masked(), xnn(), batches_of(1), metric=closeness, target=0, progress=True)
    assert plan.changes and "Interrupted" in str(plan)
    assert [plan.before.value, plan.after.value] == [-each for each in errors]
    printed = capsys.readouterr()
    assert "Searching" in printed.err and not printed.out


def test_what_cannot_be_searched():
    batches = batches_of(1)
    for arguments, options, message in [
        ((Masked(), object()), {}, "must be a torchao PT2E Quantizer"),
        ((Masked(), xnnpack.XNNPACKQuantizer()), {}, "quantizes nothing"),
        ((Masked(), xnn()), {"allow": ["dinamic"]}, "Did you mean dynamic"),
        ((converted(Masked(), xnn(), batches), xnn()), {}, "quantized already"),
        ((Masked(), ao.Int8WeightOnlyConfig()), {}, "cannot change the bits"),
        ((Masked(), int4()), {}, "score has 16 inputs"),
        ((export(Masked(), batches[0]), int4()), {}, "Pass an nn.Module"),
    ]:
        with pytest.raises(OptionError, match=message):
            suggest(*arguments, batches, target_db=20, **options)


# torchao's quantize_


def int4(group=32):
    return ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(group))


def branches():
    """Four layers of one size, of which `parts.2` matters ten times as much as each other."""
    torch.manual_seed(0)
    parts = nn.ModuleList(nn.Linear(128, 64, bias=False) for _ in range(4))
    parts[2].weight.data *= 10
    return Net(lambda m, x: sum(part(x) for part in m.parts), parts=parts)


def quantized(model, config):
    model = copy.deepcopy(model)
    ao.quantize_(model, config, filter_fn=None)
    return model


def formats(model):
    weights = (part.weight for part in model.parts)
    return [(w.target_dtype, w.block_size[1]) if hasattr(w, "qdata") else None for w in weights]


def test_the_layer_that_matters_gets_the_bytes():
    model, batches = branches(), [batches_of(1, rows, width=128)[0] for rows in (64, 70, 80)]
    small, large = 128 * 64 // 2 + 4 * 64 * 4, 128 * 64 + 64 * 4
    plan = suggest(model, int4(), batches, max_bytes=3 * small + large + 100, metric="kl")
    assert all(type(part.weight) is nn.Parameter for part in model.parts) and model.training
    config = plan.apply(int4())
    assert isinstance(config, ao.FqnToConfig)
    fixed = quantized(model, config)
    assert formats(fixed) == [(torch.int4, 32)] * 2 + [(torch.int8, 128), (torch.int4, 32)]
    assert (plan.reached, plan.packed_bytes) == (True, 3 * small + large)
    logs = [each(*batches[2]).log_softmax(-1) for each in (fixed, model)]
    kl = nn.functional.kl_div(*logs, reduction="batchmean", log_target=True)
    assert plan.after.value == pytest.approx(kl.item(), rel=1e-3)


def test_a_cheap_step_does_not_crowd_out_the_layer_that_matters():
    """The small layer gains more for each byte, but the large one has most of the error."""
    torch.manual_seed(0)
    parts = nn.ModuleList(nn.Linear(128, rows, bias=False) for rows in (16, 640))
    parts[0].weight.data *= 3
    model = Net(lambda m, x: torch.cat([part(x) for part in m.parts], -1), parts=parts)
    size = 16 * (128 // 2 + 4 * 4) + 640 * (128 + 4)
    plan = suggest(model, int4(), batches_of(3, width=128), max_bytes=size, allow=["int8"])
    assert formats(quantized(model, plan.apply(int4()))) == [(torch.int4, 32), (torch.int8, 128)]
    assert plan.packed_bytes == size


def test_a_target_takes_no_more_than_it_needs():
    model, batches = branches(), batches_of(3, width=128)
    config = ao.IntxWeightOnlyConfig(torch.int4, ao.PerAxis(0))
    plan = suggest(model, config, batches, target_db=30, lower=lambda program: None)
    assert [(c.module, c.action) for c in plan.changes] == [("parts.2", "int8")], plan
    assert (plan.reached, plan.proved) == (True, "lowering")
    model.parts[2].weight.data[:, :32] *= 10
    grouped = suggest(model, config, batches, max_bytes=4 * 4352 + 800, allow=["group"])
    assert [(c.module, c.group) for c in grouped.changes] == [("parts.2", 32)], grouped


def test_a_written_plan_for_quantize():
    plan = written(
        {"module": "parts", "action": "group", "group": 64},
        {"module": "parts.{1,2}", "action": "int8"},
        {"module": "*.2", "action": "float"},
    )
    expected = [(torch.int4, 64), (torch.int8, 128), None, (torch.int4, 64)]
    assert formats(quantized(branches(), plan.apply(int4()))) == expected
    for fields, message in [
        ({"module": "part.1", "action": "int8"}, r"Did you mean parts\.1"),
        ({"module": "parts.1", "action": "group", "group": 48}, "has 128 inputs"),
        ({"module": "parts.1", "action": "dynamic"}, "is for a PT2E quantizer"),
    ]:
        with pytest.raises(OptionError, match=rf"changes\[0\].*{message}"):
            quantized(branches(), written(fields).apply(int4()))


def test_a_plan_for_quantize_proposes_only_what_xnnpack_runs():
    torch.manual_seed(0)
    intx, model = ao.Int8DynamicActivationIntxWeightConfig, nn.Sequential(nn.Linear(256, 64)).eval()
    batches = [(torch.randn(4, 256) * (torch.arange(256) > 0),) for _ in range(3)]
    config = intx(torch.int4, ao.PerGroup(32), weight_scale_dtype=torch.bfloat16)
    plan = tgv.suggest(model, config, batches, target_db=30, lower=models.lower_to_xnnpack)
    assert ([change.action for change in plan.changes], plan.proved) == (["int8"], "runtime")
    model[0].weight.data[:, 0] *= 30
    plan = tgv.suggest(model, intx(torch.int8, ao.PerAxis(0)), batches, target_db=26)
    assert (plan.changes, plan.reached) == ((), False)


def test_a_plan_that_gets_one_layer_at_a_time_says_so():
    from transformers import LlamaForCausalLM, TorchAoConfig

    models.llama(1)[0].model.save_pretrained("llama")
    config = tgv.Plan().apply(ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)))
    # transformers reports what was raised, and then raises an error of its own.
    with pytest.raises((tgv.TorchGraphvizError, RuntimeError), match=r"whole model|conversion"):
        LlamaForCausalLM.from_pretrained("llama", quantization_config=TorchAoConfig(config))


def test_braces_in_a_modules_name():
    from tiny import Net, xnnpack_quantizer

    torch.manual_seed(0)
    first, layers = nn.Linear(16, 16), nn.ModuleDict({"b{1,2}": nn.Linear(16, 16)})
    first.weight.data[0] *= 300
    layers["b{1,2}"].weight.data[:, 0] = 0
    model = Net(lambda m, x: m.d["b{1,2}"](nn.functional.gelu(m.a(x))), a=first, d=layers)
    batches = [(torch.randn(32, 16),) for _ in range(3)]
    plan = tgv.suggest(model, xnnpack_quantizer(model, is_per_channel=True), batches, target_db=25)
    assert any(change.module.startswith("d.b") for change in plan.changes)


def test_many_linears_go_dynamic_at_once_and_stay_quantized():
    from tiny import xnnpack_quantizer

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(24)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    batches = [(torch.randn(32, 32) * size,) for size in (1, 0.01, 5)]
    plan = tgv.suggest(model, xnnpack_quantizer(model, is_per_channel=True), batches, target_db=24)
    assert plan.reached and all(change.gain and change.cost for change in plan.changes)
    assert [change.place_text for change in plan.changes] == ["(whole model): linear"]


def test_the_gain_of_dynamic_linears_is_over_the_static_model():
    from tiny import xnnpack_quantizer

    torch.manual_seed(0)
    blocks = (
        each for _ in range(24) for each in (nn.Linear(32, 32, bias=False), nn.Hardtanh(-9e3, 9e3))
    )
    model = nn.Sequential(*blocks, nn.LayerNorm(32, eps=1e-12))
    for layer in model[:-1:2]:
        nn.init.orthogonal_(layer.weight)
    batches = [(torch.randn(32, 32) * size,) for size in (1000, 1, 10)]
    plan = tgv.suggest(model, xnnpack_quantizer(model, is_per_channel=True), batches, target_db=20)
    (dynamic,) = (change for change in plan.changes if change.action == "dynamic")
    assert dynamic.gain == f"{plan.proof.before.score:.1f} dB → {plan.proof.after.score:.1f} dB"
