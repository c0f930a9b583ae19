"""Only a run passes a file, reading fails it only for what it knows, and `diff` compares it all.

Eager torch says which programs differ, and ExecuTorch's runtime which files are healthy.
"""

import copy
import json
from pathlib import Path

import models
import mutants
import pte_recipes as r
import pytest
import stacks
import torch
from click.testing import CliRunner
from executorch import exir
from tiny import Net, quantized, rounded
from torch import nn
from torch.export import Dim, export
from torch.nn import functional as F
from torchao import quantization as ao

import torchgraphviz as tgv
from torchgraphviz.cli import main
from torchgraphviz.errors import OptionError


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


X, Y = drawn(8, 8), drawn(8, 8, seed=1)
HEADS, IMAGE = tuple(drawn(3, 1, 2, 4, 4)), (drawn(1, 4, 6, 6),)
POSITIONS = (torch.arange(3000, 3064).view(8, 8),)
ROWS = (({0: Dim("n", min=3, max=12)},),)
attend = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def program(run, inputs=(X,), shapes=None, **parts):
    model = Net(run, **copy.deepcopy(parts)).eval()
    return export(model, copy.deepcopy(inputs), dynamic_shapes=shapes)


def lowered(exported, is_portable=True, **options):
    edge = exir.to_edge_transform_and_lower(
        copy.deepcopy(exported),
        partitioner=[] if is_portable else [r.XnnpackPartitioner()],
        compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
        **options,
    )
    edge.to_executorch().save("model.pte")
    return Path("model.pte")


def behaviour(exported):
    """What two calls give, and what they leave of their inputs."""
    module, inputs = copy.deepcopy(exported).module(), copy.deepcopy(exported.example_inputs[0])
    return repr([copy.copy(module(*inputs)) for _ in range(2)]), repr(inputs)


def rules(result):
    return [finding.rule for finding in result.findings if finding.severity == "error"]


def per_tensor(m, x):
    numbers = *r.qd.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8), -128, 127, torch.int8
    stored = r.qd.quantize_per_tensor.tensor(x, *numbers)
    return r.qd.dequantize_per_tensor.tensor(stored, *numbers).sin()


def per_token(m, x):
    numbers = *r.qd.choose_qparams_per_token_asymmetric(x, torch.int8), -128, 127, torch.int8
    stored = r.qd.quantize_per_token(x, *numbers)
    return r.qd.dequantize_per_token(stored, *numbers, torch.float32).sin()


def reads_then_writes(m, x, is_in_place=True, reads_first=True):
    y = x.sin()
    row, before = y[0], y.sum(0) if reads_first else None
    row.add_(1) if is_in_place else row.add(1)
    return before if reads_first else y.sum(0)


def around_a_write(x, reads_first):
    y = x.sin()
    diagonal, before = y.diagonal(), y.cos() if reads_first else None
    diagonal.add_(1)
    return before if reads_first else y.cos()


def branching(first, second):
    return lambda m, x: torch.cond(x.sum() > 0, first, second, (x,))


def resized(factor, **options):
    return lambda m, x: F.interpolate(x, scale_factor=factor, mode="bilinear", **options)


def sine(x):
    return x.sin()


def cosine(x):
    return x.cos()


# The two programs, and what they are built with. `reads` marks what reading alone must fail.
PAIRS = {
    "attention's scale": (lambda m, *x: attend(*x), lambda m, *x: attend(*x, scale=1.0), HEADS),
    "a default that we do not know": (
        lambda m, x: F.rms_norm(x / 300, (8,)),
        lambda m, x: F.rms_norm(x / 300, (8,), eps=1e-5),
    ),
    "a norm's axes, reads": (
        lambda m, x: F.layer_norm(x, (8,)),
        lambda m, x: F.layer_norm(x, (8, 8)),
    ),
    "a split norm's axes": (lambda m, x: F.rms_norm(x, (8,)), lambda m, x: F.rms_norm(x, (8, 8))),
    "a factor that rounds to one size": (resized(1.51), resized(1.65), IMAGE),
    "the end of a range": (
        lambda m, x: x + torch.linspace(0, 1, 8),
        lambda m, x: x + torch.linspace(0, 2, 8),
    ),
    "an overload": (lambda m, x: x.var(1, True), lambda m, x: x.var(1, correction=3)),
    "the role of an operand, reads": (
        lambda m, x, y: x.clamp(min=y),
        lambda m, x, y: x.clamp(max=y),
        (X, Y),
    ),
    "the role of a weight, reads": (
        lambda m, x: F.layer_norm(x, (8,), weight=m.row),
        lambda m, x: F.layer_norm(x, (8,), bias=m.row),
    ),
    "a number for a tensor": (lambda m, x: x * 2, lambda m, x: x * x),
    "size arithmetic": (
        lambda m, x: x[x.shape[0] - 1].sin(),
        lambda m, x: x[x.shape[0] - 2].sin(),
        (X,),
        ROWS,
    ),
    "a size beside a number": (
        lambda m, x: x.roll((x.shape[0] - 1, 1), (0, 1)),
        lambda m, x: x.roll((x.shape[0] - 1, 2), (0, 1)),
        (X,),
        ROWS,
    ),
    "a literal output, reads": (lambda m, x: (x.sin(), 3), lambda m, x: (x.sin(), 4)),
    "keys, reads": (
        lambda m, x: {"mean": x.sin(), "var": x.cos()},
        lambda m, x: {"var": x.sin(), "mean": x.cos()},
    ),
    "nested keys, reads": (
        lambda m, x: (x.tan(), {"a": {"b": x.sin()}}),
        lambda m, x: (x.tan(), {"a": {"c": x.sin()}}),
    ),
    "state never written, reads": (lambda m, x: m.h.add_(x) * 2, lambda m, x: (m.h + x) * 2),
    "an input never written, reads": (lambda m, x: x.add_(1) * 2, lambda m, x: x.add(1) * 2),
    "a write through a view": (
        lambda m, x: reads_then_writes(m, x, reads_first=False),
        lambda m, x: reads_then_writes(m, x, is_in_place=False, reads_first=False),
    ),
    "the moment of a write": (
        reads_then_writes,
        lambda m, x: reads_then_writes(m, x, reads_first=False),
    ),
    "the moment of a write to a diagonal": (
        lambda m, x: around_a_write(x, reads_first=True),
        lambda m, x: around_a_write(x, reads_first=False),
    ),
    "a weight through integers": (lambda m, x: x * m.w.int().float(), lambda m, x: x * m.w),
    "a scalar through half": (lambda m, x: x * m.s.half().float() * 99, lambda m, x: x * m.s * 99),
    "the shape of a returned weight, reads": (
        lambda m, x: (x.sin(), m.w.view(4, 16)),
        lambda m, x: (x.sin(), m.w.view(16, 4)),
    ),
    "swapped scalars": (
        lambda m, x, i: x * i[0].item() + i[1].item(),
        lambda m, x, i: x * i[1].item() + i[0].item(),
        (X, torch.tensor([2, 5])),
    ),
    "swapped branches": (branching(sine, cosine), branching(cosine, sine)),
    "a weight through bfloat16, reads": (
        lambda m, x: (x @ m.w * 30).sin(),
        lambda m, x: (x @ m.w.bfloat16().float() * 30).sin(),
    ),
    "a weight that is not rounded, reads": (
        lambda m, x: x @ rounded(m.w, 0.5),
        lambda m, x: x @ m.w,
    ),
    "a table of zeros, reads": (
        lambda m, x: (x + m.w).sin(),
        lambda m, x: (x + torch.zeros(8, 8)).sin(),
    ),
    "a mask that is ignored": (
        lambda m, x, mask: (x * mask).sum(1),
        lambda m, x, mask: (x * torch.ones_like(mask)).sum(1),
        (X, (Y > 0).float()),
    ),
    "a scale for each token, reads": (per_tensor, per_token),
    "positions through half, reads": (
        lambda m, i: i.float().cos(),
        lambda m, i: i.half().float().cos(),
        POSITIONS,
    ),
    "bits for numbers": (
        lambda m, i: i.view(torch.float32).sin(),
        lambda m, i: i.float().sin(),
        (X.view(torch.int32),),
    ),
    "softplus's beta": (lambda m, x: F.softplus(x, 2), lambda m, x: F.softplus(x)),
    "hardswish's bound": (
        lambda m, x: F.hardswish(x),
        lambda m, x: x * (x + 3).clamp(min=0).clamp(max=1) / 6,
    ),
    "the axis of all": (lambda m, x: (x > -1).all(0), lambda m, x: (x > -1).all(1)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_two_functions_differ_and_neither_passes_for_the_other(name):
    first, second, *options = PAIRS[name]
    parts = {"w": Y, "row": Y[0].clone(), "h": torch.zeros(8, 8), "s": torch.tensor(0.1)}
    right, wrong = (program(run, *options, **parts) for run in (first, second))
    assert behaviour(right) != behaviour(wrong)
    assert tgv.diff(right, wrong) and tgv.diff(wrong, right)
    assert tgv.diff(tgv.draw_graph(right, "right.json").files["json"], wrong)
    same = tgv.diff(right, program(first, *options, **parts))
    assert (bool(same), same.not_compared) == (False, ())
    right_path, path = lowered(right).rename("right.pte"), lowered(wrong)
    assert tgv.diff(right_path, path)
    assert tgv.verify(path, right).failed
    assert not tgv.verify(path, wrong, run=False).failed
    unrun = tgv.verify(path, right, run=False).outcome
    assert unrun == "failed" if name.endswith("reads") else unrun != "passed"


def copies_then_adds(m, x, at):
    m.length.copy_(at[0])
    y = x * m.length
    m.length.add_(1)
    return y


def writes_at(m, x, at):
    start = at[0].item()
    torch._check(start >= 0)
    torch._check(start <= 6)
    m.cache.narrow(0, start, 2).copy_(x)
    return m.cache.sum(0)


def appends(m, x):
    m.cache.index_copy_(0, m.at, x)
    m.at.add_(1)
    return m.cache.sum(0)


def in_half(model, *inputs):
    return export(model.half(), tuple(x.half() for x in inputs))


HEALTHY = {
    "a static cache": lambda: program(
        lambda m, k, at: m.cache.index_copy_(2, at, k).sin(),
        (drawn(1, 2, 1, 4), torch.tensor([1])),
        cache=torch.zeros(1, 2, 6, 4),
    ),
    "a copy into state": lambda: program(
        copies_then_adds, (X, torch.tensor([1])), length=torch.tensor(0)
    ),
    "a write at a computed position": lambda: program(
        writes_at, (X[:2], torch.tensor([3])), cache=torch.zeros(8, 8)
    ),
    "state through a view": lambda: program(
        lambda m, x: m.h.view(-1).add_(x.view(-1)).sin(), h=torch.zeros(8, 8)
    ),
    "a cache that is soon full": lambda: program(
        appends, (X[:1],), cache=torch.zeros(2, 8), at=torch.zeros(1, dtype=torch.long)
    ),
    "divided by a size": lambda: program(lambda m, x: x / x.shape[0], (X,), ROWS),
    "a global 1-D pool": lambda: export(nn.AdaptiveAvgPool1d(1), (drawn(2, 4, 8),)),
    "a global 3-D pool": lambda: export(nn.AdaptiveAvgPool3d(1), (drawn(1, 2, 4, 4, 4),)),
    "no batch axis": lambda: export(nn.Conv2d(2, 4, 3), (drawn(2, 4, 8),)),
    "a divisor": lambda: export(nn.AvgPool2d(2, divisor_override=4), IMAGE),
    "hstack": lambda: program(lambda m, x: torch.hstack([x, x.sin()])),
    "seven tensors joined": lambda: program(
        lambda m, x: torch.cat([x * n for n in range(2, 9)], 1)
    ),
    "rsub": lambda: program(lambda m, x: torch.rsub(x, 1, alpha=2)),
    "a biased variance": lambda: program(lambda m, x: x.var(1, unbiased=False)),
    "a dynamic convolution": lambda: quantized(
        nn.Conv2d(4, 4, 3), IMAGE, is_dynamic=True, is_per_channel=True
    ),
    "silu in half": lambda: in_half(nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8)), X),
    "attention in half": lambda: in_half(Net(lambda m, *x: attend(*x)), *HEADS),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_file_passes_by_a_run_alone(name):
    exported = HEALTHY[name]()
    path = lowered(exported, is_portable=False)
    subject = mutants.Subject(name, exported, [exported.example_inputs[0]], path)
    assert mutants.runtime_sqnr(subject) > 40
    assert tgv.verify(path, exported).passed
    unrun = tgv.verify(path, exported, run=False)
    assert (unrun.outcome, unrun.outputs, unrun.ran_on) == ("inconclusive", (), "")


def trained(norm):
    norm.running_mean.uniform_(1, 2)
    norm.weight.data.uniform_(0.5, 3)
    return norm.eval()


BROKEN = {
    "a factor that XNNPACK drops": lambda: program(resized(1.7), IMAGE),
    "a 3-D convolution": lambda: export(nn.Conv3d(2, 2, 3), (drawn(1, 2, 4, 4, 4),)),
    "a norm folded along the wrong axis": lambda: export(
        nn.Sequential(nn.Linear(5, 8), trained(nn.BatchNorm1d(8))), (drawn(2, 8, 5),)
    ),
    "a view of channels last": lambda: program(
        lambda m, x: x.flatten(2).cumsum(1), (IMAGE[0].to(memory_format=torch.channels_last),)
    ),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_file_that_lowering_broke_fails(name):
    exported = BROKEN[name]()
    path = lowered(exported, is_portable=False)
    subject = mutants.Subject(name, exported, [exported.example_inputs[0]], path)
    # Another version of ExecuTorch may lower it rightly.
    is_broken = mutants.runtime_sqnr(subject) < 20
    assert tgv.verify(path, exported).outcome == ("failed" if is_broken else "passed")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_transformers_export_with_a_static_cache_passes(dtype):
    from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM
    from transformers.integrations.executorch import convert_and_export_with_cache

    def exported(theta):
        torch.manual_seed(0)
        sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16}
        config = LlamaConfig(
            **sizes, num_hidden_layers=1, num_attention_heads=2, rms_norm_eps=theta
        )
        model = LlamaForCausalLM(config).to(dtype).eval()
        model.generation_config = GenerationConfig(
            use_cache=True,
            cache_implementation="static",
            max_length=8,
            cache_config={"batch_size": 1, "max_cache_len": 8, "device": "cpu"},
        )
        return convert_and_export_with_cache(model)

    path = lowered(own := exported(1e-6), is_portable=False)
    result = tgv.verify(path, own)
    assert (result.outcome, result.ran_on) == ("passed", "the example inputs and 2 random batches")
    assert tgv.verify(path, exported(1e-3)).failed


@pytest.mark.parametrize(
    "blank",
    [(torch.zeros(8, 8), Y), (X, torch.zeros(8, 8)), (torch.ones(8, 8), torch.zeros(8, 8))],
    ids=["first", "second", "both"],
)
def test_examples_that_cannot_tell_are_followed_by_random_inputs(blank):
    right = program(lambda m, x, y: F.silu(x) + F.silu(y), blank)
    wrong = program(lambda m, x, y: F.silu(x) + F.mish(y), blank)
    assert tgv.verify(lowered(right), right).ran_on == "the example inputs and 2 random batches"
    assert tgv.verify(lowered(wrong), right).failed


@pytest.mark.parametrize("is_portable", [True, False])
def test_a_clamp_that_the_examples_never_reach_counts(is_portable):
    layers = {"a": nn.Linear(8, 8), "b": nn.Linear(8, 8)}
    clamped = program(lambda m, x: m.b(m.a(x).sigmoid().mul(3).clamp(-6, 6).sin()), **layers)
    bare = program(lambda m, x: m.b(m.a(x).sigmoid().mul(3).sin()), **layers)
    for own, other in ((clamped, bare), (bare, clamped)):
        assert tgv.verify(path := lowered(own, is_portable), own).passed
        assert not tgv.verify(path, other).passed


def test_other_random_numbers_do_not_pass():
    own, other = (program(lambda m, x, f=f: x + f(8, 8)) for f in (torch.rand, torch.randn))
    assert not tgv.verify(lowered(own), other).passed


def test_an_example_of_the_largest_size_is_cut():
    rows = (({0: Dim("n", min=2, max=8)},),)
    path = lowered(program(lambda m, x: x.sum(0) / 8, (X,), rows))
    result = tgv.verify(path, program(lambda m, x: x.sum(0) / x.shape[0], (X,), rows))
    assert "cut to a smaller size" in result.findings[0].message


def test_a_mask_of_ones_is_followed_by_one_with_padding():
    inputs = X, torch.ones(8, 8, dtype=torch.long)

    def masking(fill):
        return program(lambda m, x, mask: x.masked_fill(mask == 0, fill).sin(), inputs)

    # The input's name says that it is a mask.
    class Masked(nn.Module):
        def __init__(self, fill):
            super().__init__()
            self.fill = fill

        def forward(self, x, attention_mask):
            return x.masked_fill(attention_mask == 0, self.fill).sin()

    for build in (masking, lambda fill: export(Masked(fill), inputs)):
        assert "On random batch 1" in tgv.verify(lowered(build(1.0)), build(2.0)).text()


def test_inputs_that_are_one_value_earn_nothing():
    exported = program(lambda m, x: x.sin())
    result = tgv.verify(lowered(exported), exported, (torch.zeros(8, 8),))
    assert (result.outcome, "inputs that vary" in result.doubts[0]) == ("inconclusive", True)


def test_a_nan_input_is_named_and_not_blamed_on_the_file():
    exported, x = quantized(nn.Sequential(nn.Linear(8, 8)), (X,)), X.clone()
    x[0, 0] = torch.nan
    result = tgv.verify(lowered(exported, is_portable=False), exported, [(X,), (x,)])
    assert (result.outcome, result.findings) == ("inconclusive", ())
    assert "batch 1, but input input holds NaN" in result.doubts[0]


@pytest.mark.parametrize(("shape", "axis"), [((1, 4096), 1), ((8, 4096), 1), ((1, 4096, 2, 2), 1)])
def test_one_dead_channel_fails(shape, axis):
    """In half precision 30 dB is needed, and the whole tensor has 36."""

    def killing(dead):
        def run(m, x):
            return F.softplus(x).index_fill(axis, m.dead, 0) if dead else F.softplus(x)

        return program(run, (drawn(*shape).half() + 1,), dead=torch.tensor([7]))

    result = tgv.verify(lowered(killing(True)), killing(False))
    assert (rules(result), result.outputs[0].sqnr_db > 30) == (["runtime-differs"], True)
    assert "in channel 7 of axis 1" in result.findings[0].message
    assert "channel 7 of axis 1" in result.outputs[0].reason


def test_an_argument_inside_an_int8_delegate_fails_where_the_run_agrees():
    def model(top):
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(4, 4, 1), nn.Hardtanh(-3, top), nn.Conv2d(4, 4, 1))

    own, other = quantized(model(3.0), IMAGE), quantized(model(2.9), IMAGE)
    result = tgv.verify(lowered(own, is_portable=False), other, IMAGE)
    assert [(f.rule, f.module) for f in result.findings] == [("op-differs", "1")]
    assert result.outputs[0].sqnr_db > 30


@pytest.mark.parametrize(
    ("own", "other"),
    [("gelu", "silu"), ("silu", "hardswish"), ("sigmoid", "tanh"), ("gelu", "alias")],
)
def test_another_activation_inside_an_int8_delegate_fails(own, other):
    """The residual is so large that the whole delegate is within 30 dB either way."""
    layers = {"a": nn.Linear(8, 8), "b": nn.Linear(8, 8)}
    layers["b"].weight.data *= 0.08
    own, other = getattr(torch.ops.aten, own).default, getattr(torch.ops.aten, other).default
    model = Net(lambda m, x: x + m.b(own(m.a(x))), **layers)
    right = models.quantize_pt2e(model, (X,), linears_only=True)
    wrong = copy.deepcopy(right)
    wrong.graph.find_nodes(op="call_function", target=own)[0].target = other
    wrong.graph_module.recompile()
    path = lowered(right, is_portable=False)
    assert tgv.verify(path, right).passed
    result = tgv.verify(path, wrong)
    assert (result.outcome, result.outputs[0].sqnr_db > 30) == ("failed", True)


def test_a_fold_that_loses_its_bias_fails():
    parts = {"conv": nn.Conv2d(4, 4, 3, bias=False), "norm": nn.BatchNorm2d(4, eps=1e-12)}
    parts["norm"].running_mean.fill_(5)
    path = lowered(program(lambda m, x: m.conv(x), IMAGE, **parts), is_portable=False)
    right = program(lambda m, x: m.norm(m.conv(x)), IMAGE, **parts)
    assert rules(tgv.verify(path, right, run=False)) == ["weight-differs"]


@pytest.mark.parametrize("ends", [(-64, 63), (-100, 100)])
def test_a_range_that_the_backend_widens_fails(ends):
    exported = quantized(nn.Sequential(nn.Linear(8, 8)), (X,), act_qmin=ends[0], act_qmax=ends[1])
    path = lowered(exported, is_portable=False)
    assert mutants.runtime_sqnr(mutants.Subject("", exported, [(X * 3,)], path)) < 20
    assert set(rules(tgv.verify(path, exported))) == {"scale-differs"}


def test_only_a_backend_whose_row_allows_it_may_round_a_weight():
    right, wrong = (program(lambda m, x: x @ m.w.float(), w=w) for w in (Y, Y.bfloat16()))
    assert rules(tgv.verify(lowered(wrong), right, run=False)) == ["weight-differs"]


CONSTANTS = {"length": 128, "ends": [2, 3], "table": torch.ones(2), "dtype": torch.int8, "s": 0.5}


@pytest.mark.parametrize(
    "change",
    [{"length": 2048}, {"ends": [2]}, {"table": torch.zeros(2)}, {"dtype": torch.int16}, {"n": 1}],
    ids=str,
)
def test_constant_methods_are_compared(change):
    exported = program(lambda m, x: x.sin())
    right = exir.to_edge(copy.deepcopy(exported), constant_methods=CONSTANTS)
    lowered(exported, constant_methods=CONSTANTS).rename("right.pte")
    assert (result := tgv.verify("right.pte", right)).passed and not stacks.not_checked(result)
    path = lowered(exported, constant_methods=CONSTANTS | change)
    (finding,) = tgv.verify(path, right).findings
    assert (finding.rule, f"{next(iter(change))}()" in finding.message) == ("other-program", True)
    difference = tgv.diff("right.pte", path)
    assert [each.name for each in difference.changed] == [f"{next(iter(change))}()"]
    assert len(tgv.write_diff(difference, "diff")) == 3
    assert "constant methods" in tgv.verify(path, exported).not_checked[0]
    assert "constant methods" in " ".join(tgv.diff(exported, path).not_compared)


def test_what_cannot_be_run_never_passes():
    exported = program(lambda m, x: m.a(m.a(x).relu()), a=nn.Linear(8, 8))
    path = lowered(exported).rename("own.pte")
    for given in (path, tgv.read(exported), tgv.draw_graph(exported, "a.json").files["json"]):
        result = tgv.verify(path, given)
        assert (result.outcome, "It was not run" in result.doubts[-1]) == ("inconclusive", True)
    other = lowered(program(lambda m, x: m.a(m.a(x).tanh()), a=nn.Linear(8, 8)))
    assert tgv.verify(path, other).failed
    with pytest.raises(OptionError, match="run=False"):
        tgv.verify(path, exported, (X,), run=False)


def test_the_command_runs_unless_told_not_to():
    exported = program(lambda m, x: F.silu(m.a(x)), a=nn.Linear(8, 8))
    torch.export.save(exported, "model.pt2")
    line = ["verify", str(lowered(exported)), "model.pt2", "--json"]
    ran, read = (CliRunner().invoke(main, line + more) for more in ([], ["--no-run"]))
    assert (ran.exit_code, read.exit_code) == (0, 2)
    found = json.loads(ran.stdout)
    assert (found["ops_compared"], found["only_ran"]) == (1, ["1 silu"])
    assert json.loads(read.stdout)["only_ran"] == []


@pytest.mark.parametrize(("factor", "tolerance"), [(1, 1e-6), (1.001, 1e-6), (1.001, 0.05), (2, 0)])
def test_other_values_are_listed_whatever_the_scale_did(factor, tolerance):
    def weighted(weight, granularity=ao.PerAxis(0)):  # noqa: B008
        model = nn.Sequential(nn.Linear(32, 8, bias=False))
        model[0].weight.data = weight.clone()
        ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int8, granularity))
        return export(model, (drawn(1, 32),))

    old = weighted(weight := drawn(8, 32))
    changes = tgv.diff(old, weighted(weight.flip(1) * factor), tolerance=tolerance).changed
    assert [each.name for each in changes if each.aspect == "values"] == ["0.weight"]
    regrouped = tgv.diff(old, weighted(weight, ao.PerGroup(16)), tolerance=tolerance)
    assert [each.aspect for each in regrouped.changed] == ["encoding"]


def test_a_removed_norm_hides_no_other_weights():
    conv, norm = nn.Conv2d(4, 4, 3), trained(nn.BatchNorm2d(4))
    old = program(lambda m, x: m.norm(m.conv(x)), IMAGE, conv=conv, norm=norm)
    folded = nn.utils.fuse_conv_bn_eval(conv.eval(), norm)
    for layer, names in (
        (conv, []),
        (folded, []),
        (nn.Conv2d(4, 4, 3), ["conv.weight", "conv.bias"]),
    ):
        difference = tgv.diff(old, program(lambda m, x: m.conv(x), IMAGE, conv=layer))
        assert [each.name for each in difference.removed] == ["batch_norm"]
        assert [each.name for each in difference.changed] == names


def test_swapped_operands_are_one_change():
    old, new = program(lambda m, x, g: x * g, (X, Y)), program(lambda m, x, g: g * x, (X, Y))
    assert [group.text for group in tgv.diff(old, new).groups] == ["1 op (mul) got other inputs."]


def test_inputs_that_changed_places_differ():
    class Old(nn.Module):
        def forward(self, x, y):
            return x - y

    class New(nn.Module):
        def forward(self, y, x):
            return x - y

    (change,) = tgv.diff(export(Old(), (X, Y)), export(New(), (X, Y))).changed
    assert (change.old, change.new) == ("x, y", "y, x")


def test_weights_that_were_not_compared_are_said_to_be():
    model = nn.Linear(8, 8)
    torch.export.save(old := export(model, (X,)), "model.pt2")
    live, saved = tgv.read(old), tgv.read("model.pt2")
    snapshot = tgv.draw_graph(old, "old.json").files["json"]
    assert tgv.diff(snapshot, old).not_compared == ()
    model.weight.data.mul_(3)
    torch.export.save(new := export(model, (X,)), "model.pt2")
    assert "same memory" in tgv.diff(live, new).not_compared[0]
    assert "samples" in tgv.diff(snapshot, new).not_compared[0]
    with pytest.warns(UserWarning, match="has changed since it was read"):
        assert "does not hold the values" in tgv.diff(saved, "model.pt2").not_compared[0]


def test_an_old_baseline_cannot_vouch_for_the_order_of_roundings():
    old = program(lambda m, x: (rounded(x, 0.02).sin(), rounded(x, 0.5).cos()))
    new = program(lambda m, x: (rounded(rounded(x, 0.5), 0.02).sin(), rounded(x, 0.5).cos()))
    snapshot = json.loads(tgv.draw_graph(old, "old.json").files["json"].read_text())
    del snapshot["stage"]
    Path("old.json").write_text(json.dumps(snapshot | {"version": 2}))
    assert "in which order" in tgv.diff("old.json", new).not_compared[0]


def test_two_functions_that_only_the_run_tells_apart_differ():
    """A custom op may hide anything behind one name."""
    factors = []

    @torch.library.custom_op("tests::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        factors.append(len(factors) + 1)
        return x * factors[-1]

    scaled.register_fake(torch.empty_like)
    old, new = (program(lambda m, x: scaled(x).sin()) for _ in range(2))
    assert not tgv.diff(old, new)
    difference = tgv.diff(old, new, inputs=(X,))
    assert (bool(difference), difference.verdict.outcome) == (True, "unknown")


def test_the_command_gives_status_1_for_two_functions():
    for name, shape in (("old.pt2", (8,)), ("new.pt2", (8, 8))):
        torch.export.save(program(lambda m, x, shape=shape: F.layer_norm(x, shape)), name)
    torch.save(X, "x.pt")
    done = CliRunner().invoke(main, ["diff", "old.pt2", "new.pt2", "--inputs", "x.pt"])
    assert (done.exit_code, "different functions" in done.stdout) == (1, True)


def rotated(m, x, position):
    start = position.item()
    torch._check(start >= 0)
    torch._check(start + 8 <= 64)
    cos, sin = m.cos.narrow(0, start, 8), m.sin.narrow(0, start, 8)
    return torch.stack([x * cos - x * sin, x * sin + x * cos])


@pytest.mark.parametrize("is_portable", [True, False])
@pytest.mark.parametrize("name", ["cos", "sin"])
def test_a_table_that_differs_only_in_rows_that_no_run_reads(name, is_portable):
    inputs, tables = (
        (X, torch.tensor(0)),
        {"cos": drawn(64, 8, seed=2), "sin": drawn(64, 8, seed=3)},
    )
    right = program(rotated, inputs, **tables)
    path = lowered(right, is_portable)
    assert tgv.verify(path, right).passed
    tables[name][60:] *= 2
    (finding,) = tgv.verify(path, program(rotated, inputs, **tables)).findings
    assert (finding.rule, finding.name) == ("weight-differs", name)


def test_an_op_whose_arguments_the_file_only_numbers():
    exported = program(lambda m, x, n: x + n.item(), (X, torch.tensor(3)))
    edge = exir.to_edge(exported, compile_config=exir.EdgeCompileConfig(_check_ir_validity=False))
    assert tgv.verify(lowered(exported), edge).passed


def attending():
    """The residual waters down what the attention gives, as in a transformer."""

    def block(m, x):
        heads = (layer(x).view(1, 8, 2, 4).transpose(1, 2) for layer in (m.q, m.k, m.v))
        return x + m.o(attend(*heads).transpose(1, 2).reshape(8, 8)) * 0.02

    torch.manual_seed(0)
    model = Net(block, **{name: nn.Linear(8, 8) for name in "qkvo"}).eval()
    return models.quantize_pt2e(model, (X,), linears_only=True)


@pytest.mark.parametrize("change", [{"scale": 0.4}, {"is_causal": True}], ids=str)
def test_another_attention_inside_an_int8_delegate_fails_within_30_db(change):
    right = attending()
    path, wrong = lowered(right, is_portable=False), copy.deepcopy(right)
    assert tgv.verify(path, right).passed
    # Quantizing it anew would change the scales, which reading finds by itself.
    (node,) = (n for n in wrong.graph.nodes if "scaled_dot" in str(n.target))
    node.kwargs = change
    wrong.graph_module.recompile()
    assert 30 < mutants.runtime_sqnr(mutants.Subject("", wrong, [(X,)], path)) < 100
    assert rules(tgv.verify(path, wrong)) == ["runtime-differs"]


def test_an_eps_with_the_wrong_sign_fails_though_no_example_is_small_enough():
    right, wrong = (
        program(lambda m, x, add=add: add(x.abs() + 1, 1e-6).rsqrt())
        for add in (torch.add, torch.sub)
    )
    assert rules(tgv.verify(lowered(right, is_portable=False), wrong)) == ["runtime-differs"]


def test_a_convolution_that_gets_its_pixels_in_another_order_fails_by_reading():
    def built(axis):
        def run(m, x):
            return m.conv(m.a(x).transpose(axis, 1).reshape(1, 4, 2, 4))

        torch.manual_seed(0)
        return program(run, a=nn.Linear(8, 4), conv=nn.Conv2d(4, 4, 1))

    path = lowered(built(0), is_portable=False)
    assert tgv.verify(path, built(0)).passed
    assert rules(tgv.verify(path, built(1), run=False)) == ["other-program"]


def test_heads_that_are_joined_in_another_order_fail_within_30_db():
    right = attending()
    path, wrong = lowered(right, is_portable=False), copy.deepcopy(right)
    *_, node = wrong.graph.find_nodes(op="call_function", target=torch.ops.aten.transpose.int)
    node.update_arg(2, 1)
    wrong.graph_module.recompile()
    assert 30 < mutants.runtime_sqnr(mutants.Subject("", wrong, [(X,)], path)) < 100
    assert rules(tgv.verify(path, wrong)) == ["runtime-differs"]


MANY_READERS = {
    "numbers": lambda order: lambda m, x: [(x + n).sin() for n in order],
    "slices": lambda order: lambda m, x: [x.flatten()[2 * n : 2 * n + 2].sin() for n in order],
    "twins": lambda order: lambda m, x: [x.sin() * (n + 2) for n in order],
}


@pytest.mark.parametrize("name", MANY_READERS)
def test_each_of_many_readers_of_one_tensor_is_read(name):
    exported = program(MANY_READERS[name](range(20)))
    path = lowered(exported)
    assert tgv.verify(path, exported).outcome == "passed"
    assert not tgv.diff(exported, path).not_compared
    swapped = program(MANY_READERS[name]([*range(18), 19, 18]))
    assert tgv.verify(path, swapped, run=False).outcome == "failed"


def test_an_etrecord_cannot_be_run():
    shipped = r.xnnpack_cnn()
    shipped.manager.get_etrecord().save("model.etrecord")
    result = tgv.verify(shipped.save(), "model.etrecord")
    assert result.outcome == "inconclusive"
    assert "is an ETRecord, which cannot run" in str(result)


@pytest.mark.parametrize("is_portable", [True, False])
def test_another_op_is_named_where_there_is_no_trace(is_portable):
    def with_pool(pool):
        torch.manual_seed(0)
        parts = {"a": nn.Conv2d(4, 4, 1), "pool": pool(2), "b": nn.Conv2d(4, 4, 1)}
        model = Net(lambda m, x: m.b(m.pool(m.a(x))).cumsum(1).sin(), **parts)
        return export(model.half(), (IMAGE[0].half(),))

    result = tgv.verify(lowered(with_pool(nn.MaxPool2d), is_portable), with_pool(nn.AvgPool2d))
    assert "only the outputs were compared" in " ".join(result.not_checked)
    assert (result.outcome, result.findings[0].module) == ("failed", "pool")
