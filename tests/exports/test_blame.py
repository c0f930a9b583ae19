import copy
import gc
import json
import pickle
import re

import interpreted
import models
import numpy as np
import pytest
import recipes
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from interpreted import IMAGES, float_cnn, quantized_cnn, requantized, sqnr
from openpyxl import load_workbook
from recipes import Fn, built
from torch import nn
from torch.export import export
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import torchgraphviz as tgv
from torchgraphviz.cli import main
from torchgraphviz.jobs.blame import trials
from torchgraphviz.run.engine.editing import EditableModel
from torchgraphviz.run.engine.model import open_model
from torchgraphviz.run.engine.reference import match_reference


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def by_name(found):
    return {name: each for each in (*found.tensors, *found.others) for name in each.names}


def blame_function(function, batches, **options):
    batches = batches if isinstance(batches, list) else [batches]
    return tgv.blame(export(Fn(function), (batches[0],)), batches, **options)


def qnn_quantized(model, batches, scheme="use_16a8w", per_channel=True):
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

    quantizer = QnnQuantizer()
    options = {"is_conv_per_channel": per_channel, "is_linear_per_channel": per_channel}
    quantizer.set_default_quant_config(QuantDtype[scheme], **options)
    prepared = prepare_pt2e(export(copy.deepcopy(model).eval(), batches[0]).module(), quantizer)
    for batch in batches:
        prepared(*batch)
    return export(convert_pt2e(prepared), batches[0])


# ---------------------------------------------------------------- The ranking


class Chain(nn.Module):
    """Rounds after each layer, with the scale that is given for it, if any."""

    def __init__(self, seed, depth):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(nn.Linear(24, 24) for _ in range(depth))
        self.gains = (2 ** torch.randn(depth)).tolist()
        self.scales = {}

    def forward(self, x):
        for index, (layer, gain) in enumerate(zip(self.layers, self.gains, strict=True)):
            y = layer(x)
            y = requantized(y, self.scales[index]) if index in self.scales else y
            x = x.clone().add_(y.tanh_(), alpha=gain)
        return x


@settings(max_examples=2)
@given(st.integers(0, 1000))
def test_the_ranking_is_that_of_one_run_for_each_decision(seed):
    model, batches = Chain(seed, 30), [(noise(16, 24, seed=seed + i),) for i in range(2)]
    scales = dict(enumerate((0.05 * 2 ** torch.randn(30)).tolist()))

    def outputs(chosen):
        model.scales = {index: scales[index] for index in chosen}
        return torch.cat([model(*batch) for batch in batches])

    truth = outputs([])
    alone = {f"layers.{index}": sqnr(truth, outputs([index])) for index in scales}
    whole = sqnr(truth, outputs(scales))
    found = tgv.blame(export(model, batches[0]), iter(batches), top=4)
    worst = sorted(alone, key=alone.get)[:4]
    assert [each.module for each in found.tensors] == worst
    for each in (*found.tensors, *found.others):
        if each.alone_sqnr_db is not None:
            assert each.alone_sqnr_db == pytest.approx(alone[each.module], abs=0.01)
        if each.local_sqnr_db > 20:  # a gradient says little about a large error
            assert each.estimated_sqnr_db == pytest.approx(alone[each.module], abs=3)
    assert sum(each.alone_sqnr_db is None for each in found.others) >= 12
    left = sqnr(truth, outputs(i for i in scales if f"layers.{i}" not in worst))
    assert (found.whole.value, found.without_listed.value) == pytest.approx((whole, left), abs=0.01)
    assert found.explained_share == pytest.approx(1 - 10 ** ((whole - left) / 10), abs=0.01)


def test_a_large_local_error_that_does_not_reach_the_output_ranks_last():
    def run(m, x):
        return requantized(x.sin(), 0.05) + requantized(x.cos(), 1.0) / 1000

    program = export(Fn(run), (noise(500),))
    assert [each.name for each in tgv.measure(program, (noise(500),)).tensors] == ["cos", "sin"]
    assert [each.name for each in tgv.blame(program, (noise(500),)).tensors] == ["sin", "cos"]


def test_kl_ignores_an_offset_that_sqnr_counts():
    def run(m, x):
        offset = requantized(x.mean(-1, keepdim=True).exp(), 3.0)
        return requantized(x.sin(), 0.2) + offset

    def closeness(outputs, expected):
        return -(outputs - expected).var(-1).mean()

    x = noise(40, 10)
    metrics = "sqnr", "kl", "top1", closeness
    found = [blame_function(run, x, metric=metric) for metric in metrics]
    assert [each.tensors[0].name for each in found] == ["exp", "sin", "sin", "sin"]
    logs = requantized(x.sin(), 0.2).log_softmax(-1), x.sin().log_softmax(-1)
    expected = nn.functional.kl_div(*logs, reduction="batchmean", log_target=True).item()
    assert found[1].tensors[0].alone.value == pytest.approx(expected, rel=1e-3)
    assert found[1].tensors[0].estimated_kl == pytest.approx(expected, rel=0.3)


def test_tensors_that_share_a_scale_are_one_entry():
    def run(m, x):
        moved = nn.functional.dropout(requantized(x.sin(), 0.1).t(), training=False)
        return requantized(requantized(moved, 0.1).exp(), 0.1)

    x = noise(8, 8)
    found = by_name(blame_function(run, x))
    assert found["sin"].names == ("sin", "dropout") and found["exp"].names == ("exp",)
    expected = sqnr(x.sin().exp(), requantized(x.sin(), 0.1).exp())
    assert found["sin"].alone_sqnr_db == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("form", ["file", "module", "decomposed", "lowered", "prepared"])
def test_every_stage_gives_the_same_weights_the_same_damage(form):
    model, inputs = interpreted.cnn()
    program = quantized_cnn()
    if form == "file":
        torch.export.save(program, program := "m.pt2")
    elif form == "prepared":
        quantizer = recipes.xnn_quantizer(is_per_channel=True)
        program = prepare_pt2e(export(copy.deepcopy(model), inputs).module(), quantizer)
        for batch in IMAGES:
            program(*batch)
    else:
        stages = {"module": program.module, "decomposed": program.run_decompositions}
        program = stages.get(form, lambda: models.lower_to_xnnpack(program))()
    found = tgv.blame(program, IMAGES, reference=model, top=30)
    assert found.not_switched == () and found.departure is None
    truth = torch.cat([model(*batch) for batch in IMAGES])
    for name in ("stem.weight", "head.weight"):
        other = copy.deepcopy(model)
        weight = other.get_parameter(name).data
        scale = weight.flatten(1).abs().amax(1).reshape(-1, *[1] * (weight.ndim - 1)) / 127
        weight.copy_((weight / scale).round() * scale)
        expected = sqnr(truth, torch.cat([other(*batch) for batch in IMAGES]))
        assert by_name(found)[name].alone_sqnr_db == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)),
        ao.Int8WeightOnlyConfig(),
        ao.Int8DynamicActivationInt8WeightConfig(),
        ao.Float8WeightOnlyConfig(),
    ],
    ids=["8da4w", "int8 weights", "int8 dynamic", "float8 weights"],
)
def test_weights_of_quantize_come_from_the_reference(config, decompose):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 16))
    quantized, inputs = copy.deepcopy(model), (noise(24, 64),)
    ao.quantize_(quantized, config)
    program = export(quantized, inputs)
    found = tgv.blame(
        program.run_decompositions() if decompose else program, inputs, reference=model
    )
    assert found.not_switched == () and found.departure is None
    assert found.whole.value == pytest.approx(sqnr(model(*inputs), quantized(*inputs)), abs=0.05)
    for index in (0, 2):
        other = copy.deepcopy(model)
        other[index].weight.data = quantized[index].weight.dequantize()
        expected = sqnr(model(*inputs), other(*inputs))
        assert by_name(found)[f"{index}.weight"].alone_sqnr_db == pytest.approx(expected, abs=0.05)


def test_weights_with_no_float_values_stay_as_they_are_and_are_named():
    program, inputs = built("ao_8da4w_ep"), recipes.linear()[1]
    found = tgv.blame(program, inputs)
    assert found.not_switched == (tgv.read(program).find_id("0.weight"),)
    assert [each.kind for each in found.tensors] == ["activation"] and "Not ranked: 1" in repr(
        found
    )
    assert "Not measured: 1 weight" in repr(tgv.measure(program, inputs))
    with pytest.raises(tgv.TorchGraphvizError, match="Give the float model as the reference"):
        tgv.blame(built("ao_int8_weight_only_ep"), inputs)


def test_constants_that_converting_folds_come_from_the_reference():
    def run(m, x):
        return (x + m.places(torch.arange(6, device=x.device))) * 0.3

    torch.manual_seed(0)
    model, inputs = Fn(run, places=nn.Embedding(10, 8)), (noise(6, 8, seed=1),)
    quantizer = recipes.xnn_quantizer()
    prepared = prepare_pt2e(export(copy.deepcopy(model), inputs).module(), quantizer)
    prepared(*inputs)
    program = export(convert_pt2e(prepared), inputs)
    found = tgv.blame(program, inputs, reference=model)
    assert found.not_switched == () and found.departure is None
    assert sum(each.kind == "weight" for each in (*found.tensors, *found.others)) == 2
    expected = sqnr(model(*inputs), program.module()(*inputs))
    assert found.whole.value == pytest.approx(expected, abs=0.01)


def test_a_clipped_value_that_no_gradient_sees_is_still_measured():
    """The channel is dead in float, and comes alive once its bias saturates."""

    def run(m, x):
        for scale in range(20, 30):
            x = requantized(x.sin(), scale / 2500)
        return nn.functional.gelu(x + requantized(m.bias, 0.01))

    bias = torch.ones(600).index_fill(0, torch.tensor(7), -7)
    found = tgv.blame(export(Fn(run, bias=bias), (x := noise(9, 600),)), (x,), top=1)
    assert (found.tensors[0].name, found.tensors[0].cause_kind) == ("bias", "clipping")


def test_each_trial_has_its_own_state():
    def run(m, x):
        m.total.add_(requantized(x.sin(), 0.2))
        return requantized(m.total * 2, 0.1)

    batches = [noise(50, seed=seed) for seed in range(3)]
    found = by_name(tgv.blame(export(Fn(run, total=torch.zeros(50)), (batches[0],)), batches))
    sines = torch.stack(batches).sin()
    truth = 2 * sines.cumsum(0)
    assert found["sin"].alone_sqnr_db == pytest.approx(
        sqnr(truth, 2 * requantized(sines, 0.2).cumsum(0)), abs=0.01
    )
    assert found["mul"].alone_sqnr_db == pytest.approx(
        sqnr(truth, requantized(truth, 0.1)), abs=0.01
    )


def test_inside_a_loop_and_where_there_is_no_gradient():
    def run(m, x):
        step = lambda i, t: (i + 1, requantized(t.sin(), 0.1))  # noqa: E731
        looped = torch.while_loop(lambda i, t: i < 2, step, (torch.tensor(0), x))[1]
        return looped + (requantized(x.cos(), 0.5) > 0.4)

    x = noise(200)
    found, gate = by_name(blame_function(run, x)), x.cos() > 0.4
    truth, looped = x.sin().sin() + gate, requantized(requantized(x.sin(), 0.1).sin(), 0.1)
    assert found["sin"].alone_sqnr_db == pytest.approx(sqnr(truth, looped + gate), abs=0.01)
    gated = x.sin().sin() + (requantized(x.cos(), 0.5) > 0.4)
    assert found["cos"].alone_sqnr_db == pytest.approx(sqnr(truth, gated), abs=0.01)
    assert found["cos"].estimated_sqnr_db is None


def test_a_decision_can_be_given_another_encoding():
    x = noise(100)
    model = open_model(export(Fn(lambda m, x: requantized(requantized(x, 0.5).sin(), 0.1)), (x,)))
    editable = EditableModel(model, match_reference(model, None)[1])
    first, second = editable.decisions

    def output(edits):
        return model.run(model.signature.checked((x,)), changes=editable.changes(edits))[0]

    finer = second.roundings[0].written
    torch.testing.assert_close(output({first: finer, second: "off"}), requantized(x, 0.1).sin())
    assert torch.equal(output({}), requantized(requantized(x, 0.5).sin(), 0.1))


# ---------------------------------------------------------------- Causes


def worst(function, batches):
    entry = blame_function(function, batches).tensors[0]
    return entry.cause_kind, entry.cause


def test_clipping_is_a_cause():
    x = noise(400, 64)
    x[0, 0] = 200
    kind, cause = worst(lambda m, x: requantized(x, 0.05), x)
    assert (
        kind == "clipping"
        and "1 value" in cause
        and "reaches 200 where its range ends at 6.35" in cause
    )
    unclipped = requantized(x, 0.05).where(x < 200, x)
    assert (
        f"Not clipping gives {sqnr(x, unclipped):.1f} dB" in cause and "If not, calibrate" in cause
    )


def test_an_observer_that_cut_the_range_is_named():
    torch.manual_seed(0)
    batches = [(noise(2, 64),), (3 * noise(2, 64),)]
    program = qnn_quantized(nn.Sequential(nn.Linear(64, 64)), batches)
    said = "The quantizer's moving average observer cut the range"
    assert said in by_name(tgv.blame(program, batches))["input"].cause
    findings = tgv.check(program, inputs=batches)
    assert said in next(f.message for f in findings if f.rule == "clipping")
    louder = [(1.7 * x,) for (x,) in batches]
    assert said not in by_name(tgv.blame(program, louder))["input"].cause


def test_outliers_are_named_by_index():
    x = noise(2, 16, 64)
    x[:, 3, [5, 40]] = 300
    kind, cause = worst(lambda m, x: requantized(x, 300 / 127)[..., 8:32], x)
    assert kind == "outliers" and "channels 5, 40" in cause and "token 3" in cause


def test_outliers_on_a_token_that_lies_elsewhere_in_each_row():
    x = noise(6, 16, 64)
    for row, token in enumerate((9, 9, 9, 4, 4, 12)):
        x[row, token, [5, 40]] = torch.tensor([200.0, 300.0])
    kind, cause = worst(lambda m, x: requantized(x, 300 / 127)[..., 8:32], x)
    assert kind == "outliers"
    assert "channels 40, 5, on 6 of 96 tokens (most often at position 9, 4, 12)" in cause


@pytest.mark.parametrize("mask", [-255, -1e4, torch.finfo(torch.float32).min])
def test_a_mask_that_stretches_the_range(mask):
    def run(m, x):
        masked = x + torch.full((16, 16), mask).triu(1)
        return requantized(masked, -mask / 255, 127).softmax(-1)

    entry = blame_function(run, noise(4, 16, 16)).tensors[0]
    assert entry.cause_kind == "mask" and entry.histogram.masked == 4 * 120
    # The mask that it advises must put the highest score well below the lowest.
    advised = float(entry.cause.rpartition("such as ")[2].rstrip("."))
    assert advised < entry.histogram.low - entry.histogram.high - 5
    assert sum(entry.histogram.counts) == 4 * 136


def test_a_scale_shared_with_a_larger_tensor():
    def run(m, x):
        joined = torch.cat([requantized(x.sin(), 1.0), requantized(x.cos() * 127, 1.0)])
        return requantized(joined, 1.0)[: len(x)]

    kind, cause = worst(run, noise(300))
    assert kind == "shared" and cause.startswith("sin spans") and " mul, " in cause


def test_a_range_that_is_too_wide_and_a_dequantize_that_disagrees():
    def mismatched(m, x):
        ops, rest = torch.ops.quantized_decomposed, (0, -128, 127, torch.int8)
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, 0.01, *rest), 0.02, *rest)

    x = noise(500).sin()
    assert worst(lambda m, x: requantized(x, 0.2), x)[0] == "range"
    assert worst(mismatched, x)[0] == "mismatch"
    assert worst(lambda m, x: requantized(x, 1 / 127), x)[0] == "bits"


@pytest.mark.parametrize(
    ("granularity", "kind"), [(ao.PerAxis(0), "group"), (ao.PerGroup(32), "bits")]
)
def test_too_large_a_group_or_too_few_bits(granularity, kind):
    model = nn.Sequential(nn.Linear(512, 32, bias=False))
    # Each row has large values in a stretch of its own.
    large = torch.eye(16).repeat(2, 1).repeat_interleave(32, 1)
    model[0].weight.data = noise(32, 512) * (1 + 7 * large)
    quantized, inputs = copy.deepcopy(model), (noise(20, 512, seed=1),)
    ao.quantize_(quantized, ao.IntxWeightOnlyConfig(torch.int4, granularity))
    (entry,) = tgv.blame(export(quantized, inputs), inputs, reference=model).tensors
    assert (entry.kind, entry.cause_kind, entry.histogram.unit) == ("weight", kind, "step")


def test_a_histogram_counts_the_values_of_every_batch():
    batches = [noise(300, seed=seed) * (1 + seed) for seed in range(3)]
    found = blame_function(lambda m, x: requantized(x, 0.02, 10), batches).tensors[0].histogram
    counts, edges = np.histogram(torch.cat(batches).numpy(), 64)
    assert found.counts == tuple(counts) and (found.low, found.high) == (edges[0], edges[-1])
    values = torch.cat(batches)
    outside = values[(values < -138.5 * 0.02) | (values > 117.5 * 0.02)]
    assert found.clipped == tuple(np.histogram(outside.numpy(), edges)[0])
    assert (found.range_low, found.range_high) == pytest.approx((-138 * 0.02, 117 * 0.02))


# ---------------------------------------------------------------- A ruined output


def wrongly_folded():
    """The conv's second use gets the first one's batch norm."""
    torch.manual_seed(0)
    first, second = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
    first.running_var.fill_(0.25), second.running_var.fill_(9), second.running_mean.fill_(1)
    model = Fn(
        lambda m, x: m.p(m.c(x)) + m.q(m.c(x.flip(0))), c=nn.Conv2d(3, 4, 3), p=first, q=second
    )
    inputs = (noise(2, 3, 8, 8),)
    return model.eval(), qnn_quantized(model, [inputs], "use_8a8w", per_channel=False), inputs


def test_a_model_that_differs_even_unquantized():
    model, program, inputs = wrongly_folded()
    found = tgv.blame(program, inputs, reference=model)
    assert found.departure.name == "conv2d_1" and found.whole.value > 30
    assert (
        repr(found).startswith("With no quantization applied")
        and "conv2d_1" in repr(found).splitlines()[0]
    )
    expected = sqnr(model(*inputs), program.module()(*inputs))
    assert found.against_reference.value == pytest.approx(expected, abs=0.01)
    (error,) = (
        f for f in tgv.check(program, inputs=inputs, reference=model) if f.severity == "error"
    )
    assert (
        error.rule == "ruined-output"
        and f"{expected:.1f} dB" in error.message
        and "conv2d_1" in error.message
    )


def test_check_needs_no_reference_to_see_that_rounding_ruins_the_output():
    def rules(scale):
        program = export(Fn(lambda m, x: requantized(x, scale).tanh()), (noise(500),))
        return [(f.rule, f.severity) for f in tgv.check(program, inputs=(noise(500),))]

    assert ("ruined-output", "error") in rules(5.0)
    assert not any(rule == "ruined-output" for rule, _ in rules(0.05))


def test_clipping_fires_on_its_error_and_not_on_a_count():
    def messages(x, scale):
        program = export(Fn(lambda m, x: requantized(x, scale)), (x,))
        return [f.message for f in tgv.check(program, inputs=(x,)) if f.rule == "clipping"]

    rare = noise(400, 64)
    rare[0, 0] = 200
    (message,) = messages(rare, 0.05)
    assert f"<0.01% of its values leaves {sqnr(rare, rare.clamp(max=6.35)):.1f} dB" in message
    assert messages(torch.linspace(-1.03, 1.03, 1000), 1 / 127) == []


# ---------------------------------------------------------------- Long runs, the command, the files


def test_memory_does_not_grow_with_batches(monkeypatch):
    def live_bytes(count):
        held = []

        def add(self, outputs, expected):
            if (
                len(held) < 1
                and self.comparison.ratios[0].count >= 10 * (count - 1)
                and calls.pop()
            ):
                gc.collect()
                held.append(sum(t.nbytes for t in gc.get_objects() if type(t) is torch.Tensor))
            original(self, outputs, expected)

        calls = [True]
        monkeypatch.setattr(trials.Trial, "add", add)
        stream = ((models.images(1, 32, seed),) for seed in range(count))
        assert tgv.blame(quantized_cnn(), stream, reference=float_cnn(), top=1).batches == count
        return held[0]

    original = trials.Trial.add
    quantized_cnn(), float_cnn()
    assert live_bytes(12) <= live_bytes(3) + 1000


def command(line, status=0):
    result = CliRunner().invoke(main, line.split())
    assert result.exit_code == status, result.output
    return result


@pytest.fixture
def saved():
    torch.export.save(quantized_cnn(), "m.pt2")
    np.savez("x.npz", np.stack([3 * x for (x,) in IMAGES]))
    return [(3 * x,) for (x,) in IMAGES]


def test_the_command_prints_json_and_writes_every_format(saved):
    line = "blame m.pt2 --inputs x.npz --top 3 --json -o out/b -f svg,xlsx,md,html"
    printed = json.loads(command(line).stdout, parse_constant=pytest.fail)
    found = tgv.blame(quantized_cnn(), saved, top=3)
    assert [(t["id"], t["cause"]) for t in printed["tensors"]] == [
        (t.id, t.cause) for t in found.tensors
    ]
    first = found.tensors[0]
    sheet = load_workbook("out/b.xlsx")["Blame"]
    header, *cells = sheet.values
    rows = [dict(zip(header, row, strict=True)) for row in cells]
    assert (rows[0]["rank"], rows[0]["id"], rows[0]["cause"]) == (1, first.id, first.cause)
    assert rows[0]["chart_damage"] == pytest.approx(10 ** (-first.alone_sqnr_db / 10))
    assert (rows[-1]["rank"], rows[-1]["alone_sqnr_db"]) == (None, None) and rows[-1][
        "estimated_sqnr_db"
    ]
    assert len(rows) == 3 + len(found.others) and len(sheet._charts) == 1
    header, *cells = load_workbook("out/b.xlsx")["Histograms"].values
    bins = [dict(zip(header, row, strict=True)) for row in cells if row[1] == first.id]
    assert [row["clipped"] or 0 for row in bins] == list(first.histogram.clipped)
    assert sum(row["within_range"] or 0 for row in bins) == sum(first.histogram.counts) - sum(
        first.histogram.clipped
    )
    with open("out/b.svg", encoding="utf-8") as svg, open("out/b.md", encoding="utf-8") as markdown:
        assert f"blame #1, clipping: output {first.alone_text}" in svg.read()
        assert f"| 1 | `{first.place}` | {first.alone_text} |" in markdown.read()
    assert pickle.loads(pickle.dumps(found)) == found and found._repr_html_().count("<tr>") == 4


def test_the_markdown_marks_the_range_in_a_histogram():
    x = torch.cat([torch.linspace(-1.28, 1.27, 999), torch.tensor([8.92])])
    program = export(Fn(lambda m, x: requantized(x, 0.01)), (x,))
    tgv.draw_graph(program, "b.md", measurement=tgv.blame(program, (x,)))
    with open("b.md", encoding="utf-8") as file:
        # The range is the first quarter of the values' span, and one value lies at its far end.
        assert re.search(r"`-1.28 \[█{8}\][·▁]·{22}▁ 8.92`", file.read())


def test_a_blame_is_drawn_only_on_its_own_program():
    found = tgv.blame(quantized_cnn(), IMAGES[0], top=1)
    report = tgv.draw_graph(quantized_cnn(), "b.md", measurement=found)
    assert found.tensors[0].id in report.files["md"].read_text("utf-8")
    with pytest.raises(tgv.TorchGraphvizError, match="another program"):
        tgv.draw_graph(interpreted.quantized_decoder(), "b.md", measurement=found)


@pytest.mark.parametrize("runs", [0, 2, 6, 26])
def test_an_interruption_prints_what_is_known(saved, monkeypatch, runs):
    original, left = trials.Trial.add, iter(range(runs))

    def add(self, outputs, expected):
        if next(left, None) is None:
            raise KeyboardInterrupt
        original(self, outputs, expected)

    monkeypatch.setattr(trials.Trial, "add", add)
    printed = command("blame m.pt2 --inputs x.npz --top 3", 130).stdout
    assert printed.startswith("Interrupted") and ("only this quantized" in printed) == (runs > 0)
    assert ("estimated" in printed) == (runs > 0)


def test_progress_shows_each_step(capsys):
    tgv.blame(quantized_cnn(), IMAGES[0], top=1, progress=True)
    shown = capsys.readouterr().err
    assert all(step in shown for step in ("Estimating", "Confirming", "Testing causes"))


def test_what_cannot_be_blamed_gets_a_clear_error():
    tgv.draw_graph(quantized_cnn(), "m.json")
    with open("m.pte", "wb") as file:
        file.write(models.lower_to_xnnpack(quantized_cnn()).to_executorch().buffer)
    cases = {
        "m.json": "is a snapshot",
        "m.pte": "ExecuTorch's runtime",
        float_cnn(): "no quantized tensor",
    }
    for program, message in cases.items():
        with pytest.raises(tgv.TorchGraphvizError, match=message):
            tgv.blame(program, IMAGES)
    with pytest.raises(tgv.TorchGraphvizError, match="top must be"):
        tgv.blame(quantized_cnn(), IMAGES, top=0)
