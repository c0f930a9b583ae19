"""Whether the verdicts of `verify` and `diff` can gate a release. Files run on the real runtime."""

import copy
import json
import resource
import subprocess
import sys

import mutants
import numpy as np
import pte_recipes as r
import pytest
import stacks
import torch
from click.testing import CliRunner
from executorch import exir
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs
from tiny import Net, quantized
from torch import nn
from torch.export import Dim, export
from torch.export.pt2_archive._package import package_pt2
from torch.nn import functional as F

import torchgraphviz as tgv
from torchgraphviz.cli import main
from torchgraphviz.errors import OptionError
from torchgraphviz.run.runtime.process import _lack

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def lowered(program, partitioners=None, config=None):
    return r.shipped(program, (), partitioners, config).save()


def errors(result):
    return [(f.rule, f.module) for f in result.findings if f.severity == "error"]


def swapped(program, old, new, index=0):
    program = copy.deepcopy(program)
    program.graph.find_nodes(op="call_function", target=old)[index].target = new
    program.graph_module.recompile()
    return program


def command(line):
    return CliRunner().invoke(main, line.split())


@pytest.mark.parametrize("seeds", [(2, 3, 6, 7), (8, 13, 14, 17)], ids=str)
def test_every_mutant_fails_and_every_twin_passes(seeds):
    counts = mutants.trial(map(mutants.healthy, seeds))

    def total(mark, kinds, is_run=True):
        return sum(counts[kind, is_run, mark] for kind in kinds)

    assert total("passed", ["twin"]) == total("inconclusive", ["twin"], is_run=False) >= 3
    assert (
        total("passed", mutants.KINDS, False) == total("missed by diff", mutants.KINDS, False) == 0
    )
    assert total("failed", ["twin"]) == total("inconclusive", ["twin"]) == 0
    assert total("passed", mutants.KINDS) == total("inconclusive", mutants.KINDS) == 0
    assert all(total("failed", [kind]) for kind in set(mutants.KINDS) - {"constant"})
    assert total("named", mutants.KINDS) >= 9 * total("not named", mutants.KINDS)


class Cnn(nn.Module):
    def __init__(self, eps=1e-5, top=6.0, pool=nn.MaxPool2d, act=nn.ReLU, skips=True, **window):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.act = nn.Conv2d(3, 8, 3, **window), act()
        self.body, self.norm = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8, eps)
        self.clamp, self.pool, self.skips = nn.Hardtanh(0, top), pool(2), skips

    def forward(self, x):
        x = self.act(self.stem(x))
        y = self.clamp(self.norm(self.body(x)))
        return self.pool(y + x if self.skips else y).mean((2, 3))


IMAGE = (torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(0)),)


@pytest.mark.parametrize(
    ("change", "module"),
    [
        ({"stride": 2}, "stem"),
        ({"padding": 1}, "stem"),
        ({"dilation": 2}, "stem"),
        ({"eps": 0.01}, "body"),
        ({"top": 0.5}, "clamp"),
        ({"pool": nn.AvgPool2d}, "pool"),
        ({"act": nn.GELU}, "act"),
        ({"skips": False}, "pool"),
    ],
    ids=str,
)
def test_a_cnn_with_one_change_fails_and_is_not_ranked(change, module):
    program, other = (export(Cnn(**each).eval(), IMAGE) for each in ({}, change))
    result = tgv.verify(lowered(program), other)
    assert result.outcome == "failed"
    assert module in [module for _, module in errors(result)]

    def rounding(options, scale):
        return export(Net(lambda m, x: r.rounded(m.a(x), scale), a=Cnn(**options).eval()), IMAGE)

    # The finer scale alone is better, so only the change stands in the way of that verdict.
    assert tgv.diff(rounding({}, 0.1), rounding({}, 0.02), inputs=IMAGE).verdict.outcome == "better"
    verdict = tgv.diff(rounding({}, 0.1), rounding(change, 0.02), inputs=IMAGE).verdict
    assert (verdict.outcome, "different functions" in verdict.obstacle) == ("unknown", True)


class NoisyBlock(nn.Module):
    """An outlier channel leaves few steps for the others, so rounding soon piles up."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.up.weight.data[0] *= 28
        self.down.weight.data[:, 0] = 0
        self.down.weight.data *= 4

    def forward(self, x):
        return self.norm(x + self.down(F.gelu(self.up(x))))


def test_a_deep_noisy_model_passes_and_a_change_is_placed():
    inputs = (torch.randn(64, 32),)
    program = quantized(nn.Sequential(*(NoisyBlock() for _ in range(6))), inputs)
    subject = mutants.Subject("", program, [inputs], lowered(program))
    assert mutants.runtime_sqnr(subject) < 30
    result = tgv.verify(subject.path, program, inputs)
    assert (result.outcome, result.not_checked) == ("passed", ())
    assert result.outputs[0].sqnr_db > result.outputs[0].needed_db == 30
    result = tgv.verify(
        subject.path, swapped(program, aten.gelu.default, aten.relu.default, 3), inputs
    )
    assert errors(result) == [("runtime-differs", "3")]
    assert "first of" not in result.findings[0].message


def test_rounding_that_piles_up_inside_one_delegate_is_not_blamed_on_the_file():
    blocks = (NoisyBlock() for _ in range(8))
    model = nn.Sequential(
        *(m for b in blocks for m in (b.up, nn.ReLU(), b.down, nn.Linear(32, 32)))
    )
    for layer in model[3::4]:
        nn.init.orthogonal_(layer.weight, 1.2)
    inputs = (torch.randn(64, 32),)
    program = quantized(model, inputs)
    subject = mutants.Subject("", program, [inputs], lowered(program))
    assert mutants.runtime_sqnr(subject) < 25
    result = tgv.verify(subject.path, program, inputs)
    assert (result.outcome, result.outputs[0].needed_db) == ("passed", 30)
    assert "with biases rounded as in the file" in result.text()
    # Dynamic scales are the backend's own, so no second try removes their noise.
    program = quantized(model, inputs, is_dynamic=True, is_per_channel=True)
    result = tgv.verify(lowered(program), program, inputs)
    assert (result.outcome, result.outputs[0].reason[:10]) == ("passed", "not judged")
    assert "cannot judge 1 place" in result.not_checked[0]


def test_a_file_of_zeros_fails():
    inputs = (torch.randn(32, 16) * 0.05,)
    layers = {name: nn.Linear(16, 16, bias=False) for name in "ab"}
    program = quantized(Net(lambda m, x: m.b(F.gelu(m.a(x))), **layers), inputs)
    result = tgv.verify(
        lowered(swapped(program, aten.gelu.default, aten.round.default)), program, inputs
    )
    assert [rule for rule, _ in errors(result)] == ["runtime-differs"]
    assert "has round where the program has gelu" in result.findings[0].message


def test_a_file_without_a_layer_fails():
    layers, inputs = {name: nn.Linear(8, 8) for name in "abc"}, (torch.randn(4, 8),)
    path = lowered(export(Net(lambda m, x: m.c(m.a(x)), **layers), inputs))
    program = export(Net(lambda m, x: m.c(m.b(m.a(x))), **layers), inputs)
    assert errors(tgv.verify(path, program)) == [("other-program", "b")]


def test_a_weight_that_only_the_file_quantizes_fails():
    table, ids = nn.Embedding(16, 8), (torch.arange(4),)
    scales = table.weight.detach().abs().amax(1) / 127
    stored = (table.weight.detach() / scales[:, None]).round().to(torch.int8)
    model = Net(lambda m, i: r.qd.embedding_byte(m.w, m.s, None, -127, 127, i), w=stored, s=scales)
    path = lowered(program := export(model, ids), [])
    assert tgv.verify(path, program, ids).passed
    assert [rule for rule, _ in errors(tgv.verify(path, export(table, ids)))] == ["scale-differs"]


@pytest.mark.parametrize("partitioners", [None, []], ids=["xnnpack", "portable"])
@pytest.mark.parametrize("has_another_reader", [False, True])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, :4]], ids=["direct", "sliced"])
def test_a_rounding_before_the_last_one_counts(view, has_another_reader, partitioners):
    def program(rounds_twice):
        def run(m, x):
            clipped = r.rounded(values := x.tanh(), 0.002)
            result = r.rounded(view(clipped if rounds_twice else values), 0.01).sin()
            return (result, clipped.cos()) if has_another_reader else result

        return export(Net(run), (torch.randn(4, 8),))

    once, twice = program(False), program(True)
    for own, other in ((once, twice), (twice, once)):
        path = lowered(own, partitioners)
        assert tgv.verify(path, own).passed
        assert [rule for rule, _ in errors(tgv.verify(path, other))] == ["scale-differs"]
        snapshot = tgv.draw_graph(own, "own.json").files["json"]
        assert tgv.diff(snapshot, other) and not tgv.diff(snapshot, own)


def test_the_order_of_roundings_counts():
    inputs = (torch.randn(4, 8),)

    def program(first, second):
        def run(m, x):
            return r.rounded(r.rounded(r.rounded(x.tanh(), first), second), 0.01).sin()

        return export(Net(run), inputs)

    own, other = program(0.3, 0.11), program(0.11, 0.3)
    assert not torch.equal(own.module()(*inputs), other.module()(*inputs))
    assert tgv.verify(path := lowered(own, []), own).passed
    assert [rule for rule, _ in errors(tgv.verify(path, other))] == ["scale-differs"]
    assert tgv.diff(own, other)


def test_each_batch_is_judged_alone():
    """The two differ only above 50, which one batch of many reaches."""
    batches = [(torch.randn(4, 8),) for _ in range(6)]
    batches[4][0][0, 0] = 55
    path = lowered(export(Net(lambda m, x: x.clamp(max=50)), batches[0]))
    result = tgv.verify(path, export(Net(lambda m, x: x.clamp(max=60)), batches[0]), iter(batches))
    assert result.findings[-1].message.startswith("On batch 4, ")


def test_labels_are_judged_by_agreement_with_ties():
    def run(m, x):
        scores = m.b(m.a(x).relu())
        return scores.argmax(-1), scores.round().topk(3).indices, scores > 0

    batches = [(torch.randn(128, 16),) for _ in range(2)]
    model = Net(run, a=nn.Linear(16, 16), b=nn.Linear(16, 10))
    program = quantized(model, batches[0], is_dynamic=True, is_per_channel=True)
    result = tgv.verify(lowered(program), program, batches)
    assert (result.outcome, [each.agreement for each in result.outputs]) == ("passed", [1, 1, 1])
    result = tgv.verify(
        "model.pte", swapped(program, aten.argmax.default, aten.argmin.default), batches
    )
    assert "only 0.0% of the runtime's values" in result.text()


def test_what_lowering_splits_up_needs_a_run_that_could_have_told():
    def program(eps):
        return export(Net(lambda m, x: F.instance_norm(x, eps=eps)), inputs)

    inputs = (torch.randn(2, 3, 8),)
    path = lowered(program(1e-5), [])
    for eps in (1e-5, 0.05):
        unrun = tgv.verify(path, program(eps), run=False)
        assert (unrun.outcome, unrun.passed, unrun.failed) == ("inconclusive", False, False)
        assert "only a run can pass it" in unrun.doubts[-1]
        assert tgv.verify(path, program(eps), (torch.zeros(2, 3, 8),)).outcome == "inconclusive"
    result = tgv.verify(path, program(1e-5), inputs)
    assert (result.outcome, result.only_ran) == ("passed", ("1 instance_norm",))
    assert tgv.verify(path, program(0.05), inputs).outcome == "failed"


def test_a_compiled_delegate_that_cannot_run_is_inconclusive():
    shipped = r.opaque()
    for batches in (None, shipped.inputs):
        assert tgv.verify(shipped.save(), shipped.program, batches).outcome == "inconclusive"
    graph = tgv.read("model.pte")
    assert _lack(graph, "forward", [], []) == "CompiledBackend cannot run on this computer"
    # Where the runtime does have the backend, a failure to load is the file's.
    assert _lack(graph, "forward", ["CompiledBackend"], []) == ""


def test_a_dynamic_file_runs_at_its_largest_size_and_shows_its_bound():
    def program(top, **options):
        model = Net(lambda m, x: x * torch.arange(x.shape[0]).clamp(max=top)[:, None])
        return export(model, inputs, **options)

    inputs, varying = (torch.randn(3, 8),), {"dynamic_shapes": (({0: Dim("n", max=20)},),)}
    assert errors(tgv.verify(lowered(program(9)), program(9, **varying)))[0][0] == "other-program"
    path = lowered(program(9, **varying))
    assert tgv.verify(path, program(9, **varying), inputs).passed
    result = tgv.verify(path, program(12, **varying), inputs)
    assert "On batch 0 repeated to the largest size" in result.findings[-1].message
    assert "up to [20, 8]" in str(tgv.read(path))
    assert tgv.read(path, sizes={"input": (1, 8)}).tensors[0].shape == (1, 8)
    with pytest.raises(OptionError, match=r"takes up to \[20, 8\]"):
        tgv.read(path, sizes={"input": (21, 8)})


def test_an_input_is_fed_as_it_lies_in_memory():
    model, image = nn.Conv2d(3, 4, 3), torch.rand(8, 8, 3).permute(2, 0, 1)[None]
    path = lowered(program := export(model, (image.contiguous(),)))
    (finding,) = tgv.verify(path, program, (image,)).findings
    assert "is channels-last in memory, and the file reads it as contiguous" in finding.message
    assert tgv.verify(path, program, (torch.rand(1, 3, 8, 16)[..., ::2],)).passed
    # An array has no layout of its own, so it gets the file's.
    path = lowered(program := export(model, (image.clone(memory_format=torch.channels_last),)))
    assert tgv.verify(path, program, (image.numpy(),)).passed
    assert tgv.verify(path, program, (image.contiguous(),)).failed


@pytest.mark.parametrize("change", [QuantizeInputs, QuantizeOutputs])
def test_quantized_inputs_and_outputs(change):
    inputs = (torch.randn(2, 16),)
    program = quantized(nn.Sequential(nn.Linear(16, 8)), inputs)
    edge = exir.to_edge(copy.deepcopy(program))
    path = r.Shipped(program, edge.transform([change(edge, [0])]).to_executorch(), inputs).save()
    result = tgv.verify(path, program, inputs)
    assert (result.outcome, result.outputs[0].sqnr_db > 40) == ("passed", True)


def test_the_file_is_run_without_inputs():
    program = export(Net(lambda m, x: x.sort(-1).values), (torch.randn(2, 8),))
    (finding,) = tgv.verify(lowered(program), program).findings
    assert (finding.rule, "aten::sort" in finding.message) == ("runtime-failed", True)
    ignored = tgv.verify("model.pte", program, ignore=["runtime-failed"])
    assert (ignored.findings, ignored.outcome) == ((), "inconclusive")


def test_a_limit_of_the_python_runtime_is_not_the_files_fault():
    x = torch.randn(2, 16)
    program = export(Net(lambda m, x, mode: x.sin()), (x, "fast"))
    with_text = tgv.verify(lowered(program), program, (x, "fast"))
    program = export(Net(lambda m, x: m.total.add_(x) * x, total=torch.zeros(2, 16)), (x,))
    planning = exir.passes.MemoryPlanningPass(alloc_mutable_buffers=False)
    config = exir.ExecutorchBackendConfig(
        memory_planning_pass=planning, emit_mutable_buffer_names=True
    )
    with_state = tgv.verify(lowered(program, [], config), program, (x,))
    for result in (with_text, with_state):
        assert (result.outcome, result.findings) == ("inconclusive", ())
        assert result.doubts[0].startswith("It was not run: ")


def test_a_failure_of_ours_is_inconclusive(monkeypatch):
    inputs = (torch.randn(600, 600),)
    path = lowered(program := export(Net(lambda m, x: x @ x @ x), inputs), [])
    slow = tgv.verify(path, program, inputs, timeout=0.001)
    monkeypatch.setattr(sys, "executable", "/bin/false")
    for result, said in ((slow, "raise timeout"), (tgv.verify(path, program), "did not start")):
        assert (result.outcome, result.findings) == ("inconclusive", ())
        assert said in result.doubts[0]


def test_a_full_disk_gives_one_line_and_status_2():
    program = export(Net(lambda m, x: x.sin().repeat(40000, 1)), (torch.randn(1, 2),))
    torch.export.save(program, "model.pt2")
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "torchgraphviz",
            "verify",
            lowered(program),
            "model.pt2",
            "--random",
        ],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (2, "")
    # With torch 2.15, triton reports its leaks as Python exits.
    ours = done.stderr.partition("nanobind: leaked")[0]
    assert "in the temporary folder" in ours.splitlines()[-1] and "Traceback" not in done.stderr


def test_the_callers_autocast_plays_no_part():
    inputs = (torch.randn(4, 8),)
    path = lowered(program := export(nn.Linear(8, 8), inputs), [])
    with torch.autocast("cpu"):
        assert tgv.verify(path, program, inputs).outputs[0].sqnr_db > 120


def test_findings_can_be_ignored_by_rule_and_place():
    model = Net(lambda m, x: m.cache.add_(x) * x, cache=torch.ones(4))
    torch.export.save(program := export(model, (torch.randn(4),)), "model.pt2")
    lowered(program, [])
    line = "verify model.pte model.pt2 --json --ignore runtime-differs --ignore "
    outcomes = [command(line + rule) for rule in ("unset-state:*cache*", "unset-state:other")]
    assert [(each.exit_code, json.loads(each.stdout)["outcome"]) for each in outcomes] == [
        (0, "passed"),
        (1, "failed"),
    ]
    with pytest.raises(OptionError, match="Did you mean unset-state"):
        tgv.verify("model.pte", program, ignore=["unset-stat"])


def two_methods(scale=0.05, bias=0.0):
    encode = Net(lambda m, x: r.rounded(x.sin(), 0.05))
    decode = Net(lambda m, y: r.rounded(y.cos() + bias, scale))
    return {
        "encode": export(encode, (torch.ones(64),)),
        "decode": export(decode, (torch.ones(8, 8),)),
    }


def test_several_methods_get_one_verdict():
    programs = two_methods()
    path = lowered(programs, [])
    package_pt2("model.pt2", exported_programs=programs)
    package_pt2("other.pt2", exported_programs=two_methods(bias=0.5))
    package_pt2("coarse.pt2", exported_programs=two_methods(scale=0.2))
    np.savez("x.npz", torch.randn(64))
    np.savez("y.npz", torch.randn(8, 8))
    for inputs in ("--inputs encode=x.npz --inputs decode=y.npz", "--random"):
        result = command(f"verify model.pte model.pt2 --json {inputs}")
        names = {each["name"] for each in json.loads(result.stdout)["outputs"]}
        assert (result.exit_code, names) == (0, {"encode output", "decode output"})
        result = command(f"verify model.pte other.pt2 {inputs}")
        assert (result.exit_code, "On batch 0 of decode" in result.stdout) == (1, True)
        lines = command(f"diff model.pt2 coarse.pt2 {inputs}").stdout.splitlines()
        rows = {line.partition(":")[0]: line.split(": ")[1] for line in lines[1:3]}
        assert (lines[0][:5], rows) == ("Worse", {"encode": "About the same", "decode": "Worse"})

    decode, batch = programs["decode"], (torch.randn(8, 8),)
    assert tgv.verify(path, decode, {"decode": batch}).passed
    assert tgv.verify(path, decode, method="decode").passed
    assert tgv.verify(path, decode, method="encode").failed
    (doubt,) = tgv.verify(path, decode).doubts
    assert "does not stand for the file's encode" in doubt
    assert tgv.verify(lowered(decode, []), "model.pt2").failed


def test_diff_does_not_call_a_ruined_model_better():
    inputs = (torch.randn(32, 16),)
    old = quantized(nn.Sequential(nn.Linear(16, 10)), inputs, is_dynamic=True, is_per_channel=True)
    new = copy.deepcopy(old)
    new.state_dict["0.bias"].data.add_(torch.arange(10.0) * 5)
    difference = tgv.diff(old, new, inputs=inputs)
    assert difference.headline.startswith("Not judged")
    assert [(change.aspect, change.name) for change in difference.changed] == [("values", "0.bias")]


def test_diff_counts_integer_outputs_and_does_not_judge_nan():
    def program(scale):
        return export(Net(lambda m, x: (x.sin(), (r.rounded(x, scale) * 2).long() % 3)), inputs)

    inputs = (torch.randn(400),)
    verdict = tgv.diff(program(0.03), program(0.3), inputs=inputs).verdict
    (labels,) = (each for each in verdict.metrics if each.known.name == "agreement")
    kept = ((r.rounded(inputs[0], 0.3) * 2).long() % 3 == (inputs[0] * 2).long() % 3).sum()
    assert (verdict.outcome, labels.new.value) == ("worse", pytest.approx(int(kept) / 400))
    verdict = tgv.diff(program(0.03), program(0.03), inputs=(inputs[0] * torch.nan,)).verdict
    assert (verdict.outcome, "NaN" in verdict.obstacle) == ("unknown", True)


def both(in_file, in_program, inputs, **parts):
    return (
        export(Net(run, **copy.deepcopy(parts)).eval(), copy.deepcopy(inputs))
        for run in (in_file, in_program)
    )


def writes_its_state(m, x, rows=slice(None)):
    y = x + m.w
    m.w[rows].copy_(x[0, rows])
    return y


SQUARE = (torch.randn(4, 4, generator=torch.Generator().manual_seed(0)),)
LOOKALIKES = {
    "rows of a softmax": (
        lambda m, x: x.view(2, 8).softmax(-1).flatten(),
        lambda m, x: x.view(8, 2).softmax(-1).flatten(),
    ),
    "axis of a broadcast": (lambda m, x: x * m.w[:, None], lambda m, x: x * m.w),
    "indexed axis": (lambda m, x: x[m.order], lambda m, x: x[:, m.order]),
    "dtype of an output": (lambda m, x: x.argmax(1).float(), lambda m, x: x.argmax(1)),
    "cast that wraps": (
        lambda m, x: (x.abs() * 200).to(torch.uint8).to(torch.int8).float(),
        lambda m, x: (x.abs() * 200).to(torch.uint8).float(),
    ),
    "large integer": (
        lambda m, x: (x * 9).long() * 1000000007 % 97,
        lambda m, x: (x * 9).long() * 1000000009 % 97,
    ),
    "written input": (lambda m, x: x.add(1) * 2, lambda m, x: x.add_(1) * 2),
    "state written in part": (writes_its_state, lambda m, x: writes_its_state(m, x, slice(2))),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_the_same_ops_may_still_compute_something_else(name):
    parts = {"w": torch.zeros(4) if "state" in name else torch.randn(4)}
    shipped, program = both(*LOOKALIKES[name], SQUARE, order=torch.tensor([2, 0, 1, 3]), **parts)
    path = lowered(shipped, [])
    assert not tgv.verify(path, program).passed
    assert tgv.verify(path, program, [SQUARE, SQUARE]).failed


@pytest.mark.parametrize("large", [-1e4, 3e4], ids=["mask", "outlier"])
def test_a_few_large_values_hide_no_error(large):
    inputs, added = (torch.randn(2, 4, 64),), torch.zeros(2, 4, 64)
    added[0, 0, 0] = large
    shipped, program = both(
        lambda m, x: F.instance_norm(x) + m.k,
        lambda m, x: F.instance_norm(x, eps=0.1) + m.k,
        inputs,
        k=added,
    )
    path = lowered(shipped)
    assert (tgv.verify(path, shipped, inputs).passed, tgv.verify(path, program, inputs).failed) == (
        True,
        True,
    )


def assigns_a_row(m, x):
    y = x.clone()
    y[0] = y[1]
    return y * 2


UNUSUAL = {
    "row assignment": assigns_a_row,
    "written input": lambda m, x: m.linear(x.div_(255)),
    "two clamps": lambda m, x: F.relu6(m.conv(x[None]).relu()),
    "uneven padding": lambda m, x: F.conv2d(x[None], m.conv.weight, padding="same"),
    "values that cancel": lambda m, x: F.layer_norm(m.linear(x), (8,)).mean(-1),
    "linear as a batched product": lambda m, x: F.linear(x.transpose(1, 2), m.linear.weight),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_but_healthy_file_passes(name):
    inputs = (torch.randn(3, 8, 8),)
    model = Net(UNUSUAL[name], linear=nn.Linear(8, 8), conv=nn.Conv2d(3, 4, 2)).requires_grad_(
        False
    )
    program = export(model, copy.deepcopy(inputs))
    for partitioners in (None, []):
        path = lowered(program, partitioners)
        assert not tgv.verify(path, program).failed
        assert tgv.verify(path, program, inputs).passed


def test_an_argument_that_the_backend_drops_is_told():
    program = export(nn.GELU("tanh"), SQUARE)
    path = lowered(program)
    if stacks.EXECUTORCH < (1, 6):
        (finding,) = tgv.verify(path, program).findings
        assert (finding.rule, "`approximate`" in finding.message) == ("known-rounding", True)
    else:
        # XNNPACK's backend has gained a kernel for this form.
        assert tgv.verify(path, program).passed and not tgv.verify(path, program).findings
        assert "approximate=tanh" in tgv.verify(path, export(nn.GELU(), SQUARE)).findings[0].message
