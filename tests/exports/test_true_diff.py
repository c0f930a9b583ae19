"""A lowering changes no encoding and no finding, and a real change is always seen."""

import copy
import functools

import faults as f
import pytest
import recipes
import torch
from recipes import Fn
from torch import nn
from torch.export import export
from torch.nn import functional as F
from torchao import quantization as ao

import torchgraphviz as tgv
from torchgraphviz.compare import correspond
from torchgraphviz.compare.equal_values import match_values

SEQUENCE = f.data(2, 4, 8)


def edge(program):
    from executorch.exir import EdgeCompileConfig, to_edge

    config = EdgeCompileConfig(_check_ir_validity=False)
    return to_edge(copy.deepcopy(program), compile_config=config)


def plain(run, x=SEQUENCE, **parts):
    return f.exported(Fn(run, **parts), x)


def changes(difference):
    found = (*difference.added, *difference.removed, *difference.changed)
    return [(each.aspect, each.old, each.new) for each in found]


def swiglu(m, x):
    return m.c(F.silu(m.a(x)) * m.b(x))


def unbinding(m, x):
    left, right = m.a(x).unbind(0)
    return m.b(left) * m.c(right)


def unbinding_one(m, x):
    return m.c(m.b(m.a(x).unbind(0)[1]))


def attending(m, x):
    heads = (layer(x).view(2, 4, 2, 4).transpose(1, 2) for layer in (m.a, m.b, m.c))
    return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


@functools.cache
def quantized(run):
    model = Fn(run, **{name: f.dense(seed=seed) for seed, name in enumerate("abc")})
    return f.exported(f.xnnpack(model, SEQUENCE), SEQUENCE)


@functools.cache
def lowered(run):
    return tgv.read(edge(quantized(run)))


@pytest.mark.parametrize("run", [swiglu, unbinding, unbinding_one, attending])
def test_to_edge_changes_only_the_form_of_ops(run):
    for pair in ((quantized(run), lowered(run)), (lowered(run), quantized(run))):
        difference = tgv.diff(*pair, tolerance=0)
        assert {aspect for aspect, *_ in changes(difference)} == {"op"}
        assert not difference.new_findings and not difference.fixed_findings


def test_one_op_stands_for_its_pieces():
    found = correspond(tgv.read(quantized(swiglu)), lowered(swiglu))
    pieces = {link.old.op.name: [op.kind for op in link.new.ops] for link in found.links}
    assert pieces["silu"] == ["sigmoid", "mul"] and pieces["mul"] == ["mul"]
    assert pieces["linear"] == ["view", "addmm", "view"]


@pytest.mark.parametrize("run", [swiglu, unbinding_one])
def test_each_scale_is_followed_through_a_lowering(run):
    """Every Q gets a factor of its own, so a scale that is paired with another shows."""
    module, expected = copy.deepcopy(quantized(run).module()), {}
    for factor, node in enumerate(f.nodes(module, "quantize_per_tensor"), start=2):
        expected[node.args[0].name] = factor
        for each in (node, *node.users):
            each.update_arg(1, each.args[1] * factor)
    module.recompile()
    difference = tgv.diff(quantized(run), edge(f.exported(module, SEQUENCE)))
    old = difference.old.tensor
    found = {old[c.old_id].node: c.ratio for c in difference.changed if c.ratio}
    assert sorted(found.values()) == pytest.approx(sorted(expected.values()))
    assert {n: found[n] for n in expected if "getitem" not in n} == pytest.approx(
        {name: factor for name, factor in expected.items() if "getitem" not in name}
    )


IMAGE = f.data(1, 2, 6, 6)
KERNEL = f.data(2, 2, 3, 3)
ARGUMENTS = {
    "slope": (lambda m, x: F.leaky_relu(x + 1, 0.1), lambda m, x: F.leaky_relu_(x + 1, 0.9)),
    "default": (lambda m, x: F.leaky_relu(x + 1), lambda m, x: F.leaky_relu_(x + 1, 0.9)),
    "bounds": (lambda m, x: F.relu6(x), lambda m, x: F.hardtanh(x, 0, 5)),
    "axes": (lambda m, x: x.transpose(2, 3), lambda m, x: x.permute(0, 1, 2, 3)),
    "softmax": (lambda m, x: x.softmax(-1), lambda m, x: x.softmax(2)),
    "dilation": (
        lambda m, x: F.conv2d(x, m.w, padding=1),
        lambda m, x: F.conv2d(x, m.w, padding=2, dilation=2),
    ),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_changed_argument_is_seen_also_across_a_lowering(name):
    old, new = (plain(run, IMAGE, w=KERNEL) for run in ARGUMENTS[name])
    for other in (new, new.run_decompositions()):
        assert "arguments" in [aspect for aspect, *_ in changes(tgv.diff(old, other))]
    assert {aspect for aspect, *_ in changes(tgv.diff(old, old.run_decompositions()))} <= {"op"}


@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [
        (lambda m, x: x @ m.w, lambda m, x: x @ m.w.t(), True),
        (lambda m, x: x @ m.w, lambda m, x: F.linear(x, m.w), True),
        (lambda m, x: x + m.w, lambda m, x: x + m.w.t(), True),
        (lambda m, x: x @ m.w.t(), lambda m, x: F.linear(x, m.w), False),
        (lambda m, x: x @ m.w, lambda m, x: x @ m.w.t().t(), False),
    ],
)
def test_a_transposed_weight_is_seen(old, new, is_changed):
    x = f.data(8, 8, seed=2)
    programs = [plain(run, x, w=f.data(8, 8)) for run in (old, new)]
    assert torch.allclose(*(each.module()(x) for each in programs), atol=1e-5) != is_changed
    assert ("inputs" in [aspect for aspect, *_ in changes(tgv.diff(*programs))]) == is_changed


def test_a_channels_last_input_is_seen():
    model = nn.Conv2d(2, 4, 3)
    old, new = (export(model, (x,)) for x in (IMAGE, IMAGE.to(memory_format=torch.channels_last)))
    torch.export.save(new, "new.pt2")
    for other in (new, "new.pt2"):
        assert changes(tgv.diff(old, other)) == [("layout", "contiguous", "channels-last")]


@pytest.mark.parametrize(("group", "gist"), [(32, ""), (16, ", groups of 32 → 16")])
def test_converting_in_other_groups_than_were_trained_is_seen(group, gist):
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    model, x = nn.Sequential(nn.Linear(64, 8)), f.data(2, 64)
    activations = IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    weights = IntxFakeQuantizeConfig(torch.int4, group_size=32)
    ao.quantize_(
        model, QATConfig(activation_config=activations, weight_config=weights, step="prepare")
    )
    final = copy.deepcopy(model)
    config = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(group))
    ao.quantize_(final, QATConfig(config, step="convert"))
    difference = tgv.diff(f.exported(model, x), f.exported(final, x))
    (group,) = difference.groups
    assert group.text == f"1 weight changed in `0`: dynamic → static{gist}."


@pytest.mark.parametrize("scheme", ["8a8w", "16a8w"])
def test_a_qnn_graph_equals_its_own_wrappers(scheme):
    program = recipes.qnn_edge(scheme=scheme)
    wrappers = recipes.qnn_wrappers(program)
    difference = tgv.diff(program, wrappers)
    assert not difference, difference.text()


def test_every_tensor_of_a_decomposed_transformer_has_its_float_value():
    torch.manual_seed(0)
    model = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True)
    model = Fn(lambda m, x: m.transformer(x, x), transformer=model).eval()
    reference = f.exported(model, SEQUENCE)
    program = f.exported(f.xnnpack(model, SEQUENCE, linears_only=True), SEQUENCE)
    decomposed = program.run_decompositions()
    whole, pieces = (
        tgv.measure(p, (SEQUENCE,), reference=reference) for p in (program, decomposed)
    )
    assert pieces.unmatched == whole.unmatched == ()
    graphs = tgv.read(program), tgv.read(decomposed)
    totals = [
        {
            graph.tensor[each.id].encodings[each.encoding_index]: each.total_sqnr_db
            for each in found.tensors
        }
        for graph, found in zip(graphs, (whole, pieces), strict=True)
    ]
    assert totals[1] == pytest.approx(totals[0], abs=0.5) and min(totals[1].values()) > 20


class Values(torch.fx.Interpreter):
    def __init__(self, program, x):
        super().__init__(program.module(check_guards=False), garbage_collect_values=False)
        self.run(x)
        self.by_name = {node.name: value for node, value in self.env.items()}


@pytest.mark.parametrize(
    "other",
    [
        swiglu,
        lambda m, x: m.c(F.silu(m.a(x)).transpose(0, 1).reshape(2, 4, 8) * m.b(x)).sum(),
        lambda m, x: m.c(F.gelu(m.a(x))),
    ],
)
def test_values_that_are_paired_within_a_lowering_are_equal(other):
    layers = {name: f.dense(seed=seed) for seed, name in enumerate("abc")}
    programs = [whole := plain(other, **layers), whole.run_decompositions()]
    graphs, values = (
        [tgv.read(p) for p in programs],
        [Values(p, SEQUENCE).by_name for p in programs],
    )
    pairs = [pair for pair in match_values(*graphs).tensors if graphs[0].producer(pair[0])]
    assert graphs[1].outputs[0].tensor in [new for _, new in pairs]
    for pair in pairs:
        old, new = (v[g.tensor[id].node] for v, g, id in zip(values, graphs, pair, strict=True))
        torch.testing.assert_close(old.flatten(), new.flatten())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda m, x: x.softmax(0), lambda m, x: x.softmax(1)),
        (lambda m, x: x[0], lambda m, x: x[1]),
        (lambda m, x: x.sin() - x.cos(), lambda m, x: x.cos() - x.sin()),
    ],
)
def test_a_diff_pairs_changed_ops_and_measuring_does_not(old, new):
    graphs = tgv.read(plain(old)), tgv.read(plain(new))
    result = graphs[1].outputs[0].tensor
    assert result in correspond(*graphs).new.partner
    assert result not in match_values(*graphs).new.partner
