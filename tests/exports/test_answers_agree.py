"""Our answers agree with each other, and name no cause that is not there."""

import copy

import openpyxl
import pte_recipes
import pytest
import saved
import torch
from executorch.backends.transforms.addmm_mm_to_linear import AddmmToLinearTransform
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge
from executorch.exir.backend.backend_api import to_backend
from invariants import sqnr
from pte_recipes import partitioned, shipped
from tiny import Net, precisions, program, quantized, rounded, xnnpack_quantizer
from torch import nn
from torch.export import export
from torch.nn import functional as F
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import torchgraphviz as tgv
from torchgraphviz.analysis.cost import op_costs, total_cost
from torchgraphviz.analysis.coverage import coverage_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def linears(run, width=8):
    return Net(run, **{name: nn.Linear(width, width) for name in "abc"})


def test_measure_and_blame_leave_out_the_same_mask():
    x, mask = torch.randn(4, 16, 16), torch.full((16, 16), -100.0).triu(1)
    masked = program(lambda m, x: rounded(x + m.mask, 105 / 255, 115).softmax(-1), (x,), mask=mask)
    kept = x[:, mask == 0]
    expected = 10 * torch.log10(
        kept.square().sum() / (rounded(kept, 105 / 255, 115) - kept).square().sum()
    )
    for job in (tgv.measure, tgv.blame):
        assert job(masked, (x,)).tensors[0].local_sqnr_db == pytest.approx(
            float(expected), abs=0.01
        )


def test_check_and_blame_take_one_scale_for_one_decision():
    def run(m, x):
        return rounded(F.interpolate(rounded(rounded(x, 1e7).relu(), 1e7), scale_factor=2), 1e7)

    x = torch.randn(1, 2, 4, 4)
    blown = program(run, (x,))
    (decision,) = tgv.blame(blown, (x,)).tensors
    assert len(decision.ids) == 3
    assert [f.id for f in tgv.check(blown) if f.severity == "error"] == [decision.id]


def test_low_scores_are_no_mask():
    x, keys = torch.randn(1, 32, 16).abs() + 0.5, torch.randn(1, 16, 32) * 10
    keys[..., 8:] = -torch.rand(1, 16, 24) * 9000 - 1000
    model = Net(
        lambda m, x: (m.q(x) @ m.keys * 0.125).softmax(-1), q=nn.Linear(16, 16, False), keys=keys
    )
    model.q.weight.data = torch.eye(16)
    scores = quantized(model, (x,), is_per_channel=True)
    warnings = [f.message for f in tgv.check(scores) if f.rule == "range-blown"]
    assert warnings
    assert "mask" not in f"{warnings} {tgv.blame(scores, (x,), top=2)}"


def test_an_out_argument_does_not_make_a_program_lowered():
    model = linears(lambda m, x: torch.sin(m.b(m.a(x).relu()), out=torch.empty(2, 8)))
    graph = tgv.read(quantized(model.requires_grad_(False), (torch.randn(2, 8),)))
    assert [each for kind, each in precisions(graph) if kind == "linear"] == ["quantized"] * 2


@pytest.mark.parametrize(
    ("family", "model", "shape"),
    [
        (
            "matmul",
            lambda: linears(lambda m, x: (m.a(x) @ m.b(x).transpose(1, 2)).softmax(-1)),
            (1, 4, 8),
        ),
        ("matmul", lambda: linears(lambda m, x: m.c(torch.bmm(m.a(x), m.b(x)))), (1, 8, 8)),
        (
            "average",
            lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.AvgPool2d(2), nn.Conv2d(4, 4, 1)),
            (1, 4, 8, 8),
        ),
        ("elu", lambda: nn.Sequential(nn.Linear(8, 8), nn.ELU(), nn.Linear(8, 8)), (2, 8)),
    ],
)
def test_an_op_has_the_precision_that_its_file_computes_in(family, model, shape):
    from executorch.backends.xnnpack.partition.config import (
        ALL_PARTITIONER_CONFIGS,
        generic_node_configs,
    )

    inputs = (torch.randn(shape),)
    configs = {
        *ALL_PARTITIONER_CONFIGS,
        getattr(generic_node_configs, "EluConfig", ALL_PARTITIONER_CONFIGS[0]),
    }
    partitioner = XnnpackPartitioner(
        configs=sorted(configs, key=lambda each: each not in ALL_PARTITIONER_CONFIGS)
        if family == "elu"
        else None
    )
    lowered = shipped(quantized(model(), inputs, is_per_channel=True), inputs, [partitioner])
    file = tgv.read(lowered.save())
    (op,) = (op for op in file.ops if op.family == family)
    truth = "quantized" if file.tensor[op.results[0]].dtype == "int8" else "float"
    for graph in (file, tgv.read(lowered.manager)):
        assert [op.precision for op in graph.ops if op.family == family] == [truth]


def test_a_weight_that_two_methods_share_counts_once():
    ids, table = (torch.tensor([[1, 2]]),), nn.Embedding(128, 128)
    models = {name: nn.Sequential(table, nn.Linear(128, 256, bias=False)) for name in "ab"}
    lowered = shipped(
        {n: quantized(m, ids, is_per_channel=True, is_dynamic=True) for n, m in models.items()}, ids
    )
    # One float table of 65,536 bytes, and two int8 weights of 32,768 with 256 scales each.
    for source in (lowered.save(), lowered.manager):
        assert "51% of weight bytes" in tgv.draw_graph(source, "g.md").headline


def three_times(m, ids):
    x = m.table(ids + m.offsets)
    for _ in range(3):
        # XNNPACK has no cumsum, so each use of the layer is in a delegate of its own.
        x = m.shared(x).cumsum(1)
    return m.last(x)


def test_a_weight_that_several_delegates_share_counts_once():
    layers = {name: nn.Linear(64, 64, bias=False) for name in ("shared", "last")}
    model = Net(three_times, table=nn.Embedding(32, 64), **layers)
    model.register_buffer("offsets", torch.zeros(1, 512, dtype=torch.int64))
    ids = (torch.randint(32, (1, 512)),)
    exported = quantized(model, ids, is_per_channel=True)
    lowered = shipped(exported, ids)
    assert len(lowered.manager.executorch_program.execution_plan[0].delegates) >= 3
    integers, scales, table = 2 * 64 * 64, 2 * 64 * 4, 32 * 64 * 4
    for source in (exported, partitioned(exported), lowered.manager, lowered.save()):
        files = tgv.draw_graph(source, "g", formats=["xlsx", "json"]).files
        for graph in (tgv.read(source), tgv.read(files["json"])):
            assert coverage_of(graph).weight_bytes == (integers + scales, integers + scales + table)
            assert total_cost(op_costs(graph).values()).parameter_bytes["int8"] == integers
        summary = openpyxl.load_workbook(files["xlsx"])["Summary"]
        rows = {row[0]: row[1:3] for row in summary.values}
        assert rows["int8"] == (2, integers)
        assert rows["weights in use"][0] == integers + scales + table


def test_two_delegates_with_other_weights_under_one_name_count_both():
    x = (torch.randn(2, 8),)
    edges = (to_edge(export(nn.Linear(8, 8, bias=False), x)) for _ in range(2))
    first, second = (to_backend("XnnpackBackend", e.exported_program(), []) for e in edges)
    both = export(Net(lambda m, x: m.second(m.first(x)), first=first, second=second), x)
    assert coverage_of(tgv.read(both)).weight_bytes == (0, 2 * 8 * 8 * 4)


def test_the_norm_whose_eps_was_reset_is_the_first_to_depart():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 1), nn.ReLU(), nn.BatchNorm2d(8, eps=1e-2), nn.Conv2d(8, 4, 1)
    )
    model[2].running_var.fill_(1e-3)
    inputs = (torch.randn(2, 3, 4, 4),)
    training = export(copy.deepcopy(model).train(), inputs).module()
    prepared = move_exported_model_to_eval(prepare_pt2e(training, pte_recipes.xnnpack()))
    prepared(*inputs)
    converted, reference = export(convert_pt2e(prepared), inputs), export(model.eval(), inputs)
    departure = tgv.blame(converted, inputs, reference=reference).departure
    assert tgv.read(converted).producer(departure.id).family == "batch_norm"


def test_a_dynamic_recipe_that_never_ran_is_called_uncalibrated():
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    model, inputs = nn.Sequential(nn.Linear(8, 10)).eval(), (torch.randn(32, 8),)
    config = x86.get_default_x86_inductor_quantization_config(is_dynamic=True)
    prepared = prepare_pt2e(
        export(model, inputs).module(), x86.X86InductorQuantizer().set_global(config)
    )
    never_run = export(convert_pt2e(prepared), inputs)
    assert [(f.rule, f.name) for f in tgv.check(never_run) if f.severity == "error"] == [
        ("uncalibrated", "0.weight")
    ]
    worst = tgv.blame(never_run, inputs, reference=model).tensors[0]
    assert (worst.name, worst.cause_kind) == ("0.weight", "invalid")
    assert "without data" in worst.cause


def test_a_nan_scale_is_the_cause_that_blame_gives():
    model, inputs = linears(lambda m, x: m.b(m.a(x))), (torch.randn(4, 8),)
    broken = quantized(model, inputs, is_per_channel=True, is_dynamic=True)
    name = next(name for name in broken.state_dict if "scale" in name)
    broken.state_dict[name][3] = torch.nan
    worst = tgv.blame(broken, inputs, reference=model).tensors[0]
    assert (worst.name, worst.cause_kind) == ("a.weight", "invalid")
    assert worst.cause.startswith("A scale is nan")


def test_a_diff_of_two_files_lists_only_what_changed():
    def run(m, x):
        value = m.encode(x)
        return m.attend(query := value + 1, query, value, need_weights=False)[0]

    model = Net(
        run, encode=nn.Linear(16, 16), attend=nn.MultiheadAttention(16, 4, batch_first=True)
    )
    exported = export(model.eval(), inputs := (torch.randn(1, 10, 16),))
    slow = shipped(exported, inputs).save("slow.pte")
    fast = shipped(exported, inputs, transform_passes=[AddmmToLinearTransform()]).save("fast.pte")
    difference = tgv.diff(slow, fast)
    assert not difference.added and not difference.removed, difference
    assert [(c.aspect, c.old, c.new) for c in difference.changed] == [("op", "addmm", "linear")] * 3


def test_a_diff_of_a_program_and_a_file_tells_right_from_wrong():
    def built(activation, factor):
        torch.manual_seed(0)
        model = linears(lambda m, x: m.b(activation(m.a(x)) * factor))
        return quantized(model, inputs, is_per_channel=True, is_dynamic=True)

    inputs = (torch.randn(4, 8),)
    good = built(F.relu, 2.0)
    right = tgv.diff(good, shipped(good, inputs).save())
    assert not right.added and not right.removed
    assert not [c for c in right.changed if c.aspect in ("arguments", "values", "inputs")]
    wrong = tgv.diff(good, shipped(built(F.relu, -5.0), inputs).save())
    assert [(c.old, c.new) for c in wrong.changed if c.aspect == "arguments"] == [
        ("other=2", "other=-5")
    ]
    other = tgv.diff(good, shipped(built(F.gelu, 2.0), inputs).save())
    # Reading cannot know that lowering does not respell the one as the other.
    (unknown,) = other.not_compared
    assert ("relu" in unknown, "gelu" in unknown, right.not_compared) == (True, True, ())


def test_a_measurement_is_drawn_with_the_function_that_it_used():
    inputs = (torch.randn(4, 8),)
    model, metric = (
        quantized(linears(lambda m, x: m.a(x)), inputs),
        lambda a, b: -(a - b).abs().max(),
    )
    measurement = tgv.measure(model, inputs, metric=metric)
    report = tgv.draw_graph(model, "g.md", measurement=measurement, metric=metric)
    assert report.measurement.score == measurement.score


@pytest.mark.xdist_group("pte")
def test_an_int8_file_is_compared_without_ml_dtypes():
    lowered = pte_recipes.xnnpack_cnn()
    files = lowered.save(), saved.archive(lowered.program)
    for command in (
        ["verify", *files],
        ["dump", files[0], "--names", files[1]],
        ["diff", files[0], files[0]],
    ):
        done = saved.command_line(*command, prelude="sys.modules['ml_dtypes'] = None")
        assert (done.returncode, done.stderr) == (0, ""), command


@pytest.mark.xdist_group("pte")
def test_a_pool_that_changes_its_scale_is_one_finding():
    findings = tgv.check(pte_recipes.pool_scales(True).manager)
    assert [f.rule for f in findings if " changes " in f.message] == ["backend-refuses"]


def test_a_final_program_with_a_portable_split_is_measured():
    inputs = (torch.randn(4, 8),)
    model = Net(
        lambda m, x: m.b(m.a(x).split(4, -1)[1].cumsum(1)), a=nn.Linear(8, 8), b=nn.Linear(4, 4)
    )
    converted = quantized(model, inputs)
    final = partitioned(converted).to_executorch()
    expected = sqnr(model(*inputs), converted.module()(*inputs))
    assert tgv.measure(final, inputs, reference=model).score.value == pytest.approx(
        expected, abs=0.01
    )


def test_a_bug_of_ours_during_suggest_surfaces(monkeypatch):
    from torchgraphviz.jobs.suggest.annotations import Annotations

    model = linears(lambda m, x: m.b(F.gelu(m.a(x))), 16)
    model.a.weight.data[0] *= 300
    model.b.weight.data[:, 0] = 0
    batches = [(torch.randn(32, 16),) for _ in range(3)]
    # Without this method, our own code raises as soon as a plan changes an op.
    monkeypatch.delattr(Annotations, "_edited")
    with pytest.raises(AttributeError, match="_edited"):
        tgv.suggest(model, xnnpack_quantizer(model), batches, target_db=45, allow=["float"])
