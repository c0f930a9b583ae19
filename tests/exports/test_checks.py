import functools
import json
import math
import re
import tracemalloc
from pathlib import Path

import faults as f
import numpy as np
import pytest
import recipes
import tiny
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from recipes import Fn
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import torchgraphviz as tgv
from torchgraphviz import draw_graph, read
from torchgraphviz.checks import RULES, run_checks
from torchgraphviz.checks import weights as usage
from torchgraphviz.cli import main
from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Encoding, Tensor, Values
from torchgraphviz.jobs.check import check
from torchgraphviz.jobs.measure import measure

INF, NAN = float("inf"), float("nan")
FLOAT_MIN = torch.finfo(torch.float32).min


def fault(severity, build, says="", name=None):
    return severity, functools.cache(build), says, name


def quiet(build):
    return fault(None, build)


CASES = {
    "invalid-scale": {
        "infinite weight": fault(
            "error", lambda: f.xnnpack(f.one(f.dense(weight=INF, rows=[3])), is_dynamic=True), "(3)"
        ),
        "nan": fault("error", lambda: f.stored(f.scales_with(NAN)), "nan in 1 of 8 channels (3)"),
        "zero": fault("error", lambda: f.stored(f.scales_with(0)), "is 0 in 1 of 8"),
        "subnormal half": fault(
            "info", lambda: f.stored(f.scales_with(1e-5, dtype=torch.half)), "subnormal in float16"
        ),
        "subnormal": fault("error", lambda: f.stored(f.scales_with(1e-40)), "subnormal in float32"),
        "zero on zeros": fault(
            "warning", lambda: f.without_eps(f.dense(weight=0, rows=[2])), "(2)", "fc.weight"
        ),
        "negative": fault("warning", lambda: f.stored(f.scales_with(-0.01)), "negative"),
        "negative block": fault(
            "info", lambda: f.stored(f.scales_with(-0.01, 5, (8, 2)), group=4), "16 blocks (5)"
        ),
        "small but normal": quiet(lambda: f.stored(f.scales_with(1e-5))),
        "zeros with eps": quiet(lambda: f.xnnpack(f.one(f.dense(weight=0, rows=[2])))),
    },
    "inconsistent-encoding": {
        "dq scale": fault("error", lambda: f.with_unequal_pair(1.5), "but dequantized", "linear"),
        "dq zero point": fault("error", lambda: f.with_unequal_pair(1, 1), "but dequantized"),
        "zero point": fault("error", lambda: f.pair(zero_point=128), "128 is outside -128…127"),
        "empty range": fault("error", lambda: f.pair(qmin=5, qmax=5), "is empty"),
        "wide range": fault("error", lambda: f.pair(qmin=0, qmax=255), "does not fit int8"),
        "count": fault("error", f.with_too_few_scales, "5 scales for 8 channels"),
        "integers": fault("error", f.quantizing_integers, "reads int64"),
        "rounding": quiet(lambda: f.with_unequal_pair(1 + 5e-7)),
        "reduced range": quiet(lambda: f.pair(qmin=-64, qmax=63, zero_point=63)),
        "float offsets": quiet(lambda: f.stored(f.scales_with(0.02), torch.full((8,), 300.5))),
    },
    "uncalibrated": {
        "no calibration": fault(
            "error",
            lambda: f.xnnpack(f.three_layers(), calibrate=False, is_per_channel=False),
            "4 of 4 activations",
        ),
        "one tensor": fault("warning", f.partly_calibrated, "Scale 1", "linear_2"),
        "pixels": fault("info", f.pixels, "pixels", "x"),
        "whole numbers": quiet(lambda: f.exported(Fn(lambda m, x: f.round_trip(x.floor(), 1.0)))),
        "calibrated": quiet(lambda: f.xnnpack(f.three_layers())),
    },
    "left-in-float": {
        "skipped layer": fault(
            "warning", lambda: f.xnnpack(f.three_layers(), only="ac"), "float weight", "linear_1"
        ),
        "matmul": fault("warning", f.one_product_skipped, "no quantized", "matmul_1"),
        "no product of activations is covered": quiet(lambda: f.xnnpack(f.attention())),
        "island": fault(
            "info", lambda: f.xnnpack(f.three_layers(lambda x: x.exp().sin())), "(exp, sin)"
        ),
        "all float": fault("info", lambda: f.exported(f.three_layers()), "0 of 3 ops", ""),
        "dynamic": quiet(lambda: f.xnnpack(f.attention(), is_dynamic=True)),
        "fused relu": quiet(lambda: f.xnnpack(f.three_layers(torch.relu))),
    },
    "range-blown": {
        "float min": fault("error", lambda: f.masked_softmax(FLOAT_MIN), "-3.403e38", "add"),
        "large mask": fault("warning", lambda: f.masked_softmax(-1000), "steps of 3.9", "add"),
        "small mask": quiet(lambda: f.masked_softmax(-100)),
    },
    "concat-drowned": {
        "pixels": fault("error", lambda: f.xnnpack(f.detection_head(200)), "sigmoid", "cat"),
        "tens": fault("warning", lambda: f.xnnpack(f.detection_head(20)), "sigmoid"),
        "scale upstream": fault(
            "error",
            lambda: f.joined(0.01, 2.0),
            "gets 1.3 levels",
        ),
        "alike": quiet(lambda: f.joined(0.2, 2.0)),
    },
    "bias-overflow": {
        "positive": fault(
            "error", lambda: f.qnn(f.dead_channel(50)), "in 1 of 8 channels (2)", "fc.bias"
        ),
        "negative": fault("error", lambda: f.qnn(f.dead_channel(-50)), "overflows"),
        "positive, relu": fault("error", lambda: f.qnn(f.dead_channel(50, True)), "overflows"),
        "negative, relu": fault("warning", lambda: f.qnn(f.dead_channel(-50, True)), "ReLU"),
        "still float": fault("warning", lambda: f.xnnpack(f.dead_channel(1e5)), "overflows"),
        "delegated": fault(
            "error", lambda: recipes.lower_xnnpack(f.exported(f.xnnpack(f.dead_channel(1e5))))
        ),
        "half": fault("warning", lambda: f.xnnpack(f.dead_channel(1e4)), "over half"),
        "fits": quiet(lambda: f.qnn(f.dead_channel(1e-3))),
        "dynamic": quiet(lambda: f.xnnpack(f.dead_channel(1e5), is_dynamic=True)),
    },
    "bias-scale": {
        "shared": fault("error", lambda: f.shared_bias(4), "times input scale"),
        "slightly off": fault("warning", lambda: f.shared_bias(1.01), "times input scale"),
        "shared alike": quiet(lambda: f.shared_bias(1.0001)),
        "per tensor": quiet(lambda: f.qnn(f.one(f.dense()), per_channel=False)),
        "large per tensor": quiet(lambda: f.qnn(f.one(f.dense(bias=5e3)), per_channel=False)),
    },
    "moved-encoding": {
        "slice": fault("info", lambda: f.qnn(f.sliced()), "slice changes"),
        "transpose": fault(
            "warning",
            lambda: f.exported(Fn(lambda m, x: f.round_trip(f.round_trip(x, 0.1).t(), 0.2))),
            "t changes",
        ),
        "requantize": fault(
            "info",
            lambda: f.exported(Fn(lambda m, x: f.round_trip(f.round_trip(x, 0.1), 0.2))),
            "s 0.1",
        ),
        "shared": quiet(lambda: f.xnnpack(f.three_layers(lambda x: x.view(2, 8, 8)))),
    },
    "scale-floor": {
        "tiny weights": fault(
            "warning",
            lambda: f.xnnpack(f.one(f.dense(weight=1e-3, rows=[1, 4]))),
            "2 of 8 channels (1, 4)",
            "fc.weight",
        ),
        "wide layer": quiet(lambda: f.xnnpack(f.one(f.dense(4096)), f.data(2, 4096))),
        "pruned": quiet(lambda: f.exported(f.xnnpack(f.one(f.dense(weight=0, rows=[1, 4]))))),
    },
    "bounded-range": {
        "shared": fault("warning", lambda: f.xnnpack(f.detection_head(20)), "0…1", "sigmoid"),
        "symmetric": quiet(lambda: f.exported(Fn(lambda m, x: f.round_trip(x.sigmoid(), 1 / 127)))),
        "fixed": quiet(lambda: f.qnn(Fn(lambda m, x: m.fc(x).sigmoid().tanh(), fc=f.dense()))),
    },
    "channel-axis": {
        "inputs": fault(
            "warning", lambda: f.xnnpack(f.one(f.dense()), weight={"ch_axis": 1}), "ch_axis=0"
        ),
        "behind a permute": fault(
            "warning",
            lambda: f.exported(
                f.xnnpack(f.one(f.dense()), weight={"ch_axis": 1})
            ).run_decompositions(),
            "ch_axis=0",
        ),
        "transposed": fault("warning", lambda: f.transposed_conv(0), "ch_axis=1"),
        "grouped": fault("info", lambda: f.transposed_conv(1, groups=2), "grouped"),
        "transposed right": quiet(lambda: f.transposed_conv(1)),
        "permuted right": quiet(
            lambda: f.exported(f.xnnpack(f.one(f.dense()))).run_decompositions()
        ),
    },
    "multiplier": {
        "silent": fault("warning", lambda: f.silent_layer(10), "XNNPACK refuses", "linear"),
        "delegated": fault("error", lambda: recipes.lower_xnnpack(f.exported(f.silent_layer(10)))),
        "above one": quiet(lambda: f.silent_layer(1)),
    },
    "starved-channels": {
        "outlier": fault(
            "info",
            lambda: f.xnnpack(f.one(f.dense(weight=100, rows=[0])), is_per_channel=False),
            "7 of 8 channels (1, 2, 3, 4, …)",
        ),
        "mild": quiet(lambda: f.xnnpack(f.one(f.dense(weight=8, rows=[0])), is_per_channel=False)),
    },
    "duplicate-weight": {
        "tied": fault("info", f.tied, "Also used in float"),
        "untied": quiet(lambda: f.tied(False)),
    },
    "unreadable": {
        "meta": fault("warning", lambda: recipes.built("meta_device_ep"), "no data", "0.weight"),
        "dynamic": quiet(lambda: f.xnnpack(f.one(f.dense()), is_dynamic=True)),
    },
}


def program(rule, case):
    return CASES[rule][case][1]()


def snapshot_of(program):
    return draw_graph(program, "snapshot.json").files["json"]


def of_rule(rule, findings):
    return [finding for finding in findings if finding.rule == rule]


@pytest.mark.parametrize(("rule", "case"), [(r, case) for r in CASES for case in CASES[r]])
def test_rule_on_a_model_and_on_its_snapshot(rule, case):
    severity, build, says, name = CASES[rule][case]
    graph = read(build())
    findings = check(graph)
    found = of_rule(rule, findings)
    if severity is None:
        assert not found
        assert not [x for x in of_rule("not-checked", findings) if rule in x.message]
    else:
        assert found[0].severity == severity
        assert any(says in x.message and name in (None, x.name) for x in found), found
        assert len({x.id for x in found}) == len(found)
    assert check(snapshot_of(graph)) == findings


def test_every_rule_is_tested_and_documented():
    tests = "".join(
        path.read_text("utf-8") for path in Path(__file__).parents[1].glob("*/test_*.py")
    )
    assert not [rule for rule in RULES if f'"{rule}"' not in tests]
    page = (Path(__file__).parents[2] / "docs" / "checks.md").read_text(encoding="utf-8")
    items = " ".join(re.findall(r"^- (`.*?`)\. ", page, re.MULTILINE))
    assert sorted(re.findall(r"[a-z0-9-]+", items)) == sorted(RULES)


EXPECTED_ON_RECIPES = {
    "executorch_manager": {"not-delegated"},  # it is quantized, and has met no partitioner
    "pt2e_prepared_uncalibrated_gm": {"uncalibrated"},
    "cond_qdq_inside_ep": {"channel-axis"},  # it multiplies by the weight without transposing it
}


@pytest.mark.parametrize("recipe", recipes.RECIPES)
def test_healthy_recipes_raise_no_alarm(recipe):
    graph = read(recipes.built(recipe))
    findings = check(graph)
    alarms = {x.rule for x in findings if x.severity != "info"} - {"unreadable"}
    assert alarms == EXPECTED_ON_RECIPES.get(recipe, set())
    assert check(snapshot_of(graph)) == findings


def test_summarised_scales_give_the_findings_of_the_model():
    graph = read(f.stored(f.scales_with(0, 777, (5000, 2)), group=4))
    snapshot = read(snapshot_of(graph))
    assert any(e.scales is None for tensor in snapshot.tensors for e in tensor.encodings)
    assert "(777)" in of_rule("invalid-scale", check(snapshot))[0].message
    assert check(snapshot) == check(graph) == check(snapshot_of(snapshot))


def test_tensors_that_share_an_observer_give_one_finding():
    model = Fn(lambda m, x: m.b((m.a(x) + m.big).view(2, 8, 8).permute(1, 0, 2)), a=f.dense())
    model.b, model.big = f.dense(), torch.nn.Parameter(torch.full((8,), 1e9))
    names = [x.name for x in of_rule("range-blown", check(f.xnnpack(model)))]
    assert "add" in names and not {"view", "permute"} & set(names)


def test_a_finding_names_the_module_and_source_line():
    (found,) = of_rule("left-in-float", check(program("left-in-float", "skipped layer")))
    assert found.module == "b"
    assert re.fullmatch(r"recipes\.py:\d+: return self\.fn\(self, x\)", found.source)


def test_what_cannot_run_is_said():
    text = " ".join(x.message for x in of_rule("not-checked", check(program("unreadable", "meta"))))
    assert all(word in text for word in ("invalid-scale", "bias-overflow", "0.weight"))


def test_an_opaque_delegate_is_not_called_float_or_fine(monkeypatch):
    lowered = program("multiplier", "delegated").exported_program()
    delegate = lowered.graph_module.lowered_module_0
    monkeypatch.setattr(delegate, "_original_exported_program", None)
    (found,) = check(lowered)
    assert found.rule == "not-checked" and "inside 1 delegate" in found.message


def measured(program, x):
    return run_checks(read(program), (), measure(program, (x,)))


def test_clipping_needs_data_outside_the_range():
    x = f.data(256, 8)
    quantized = f.exported(f.xnnpack(f.one(f.dense()), x), x)
    assert not of_rule("clipping", measured(quantized, x))
    share = ((3 * x < x.min()) | (3 * x > x.max())).float().mean()
    found = next(x for x in of_rule("clipping", measured(quantized, 3 * x)) if x.name == "x")
    assert found.severity == "warning" and "earlier tensors" not in found.message
    assert float(found.message.split()[1].rstrip("%")) == pytest.approx(100 * share, abs=2)


def nearly_cancelling():
    """The sum is a 200th of x, which is less than the rounding error of its two terms."""
    turn, back = f.dense(bias=0), f.dense(bias=0)
    turn.weight.data = torch.linalg.qr(turn.weight.data).Q.contiguous()
    back.weight.data = -0.995 * turn.weight.data.T.contiguous()
    return Fn(lambda m, x: m.back(m.turn(x)) + x, turn=turn, back=back)


def test_clipping_by_an_earlier_error_is_not_put_down_to_the_observer():
    x = 100 * f.data(256, 8)
    # A MinMaxObserver has seen this very batch, and so has cut nothing.
    quantized = f.exported(f.xnnpack(nearly_cancelling(), x), x)
    (found,) = of_rule("clipping", measured(quantized, x))
    assert found.name == "add" and "error of earlier tensors" in found.message


def test_an_observer_is_named_only_for_the_range_that_it_is_seen_to_cut():
    x = 100 * f.data(256, 8)
    batches = [(x,), (2 * x,)]
    prepared = recipes.prepare(tiny.qnn_quantizer(), lambda: (nearly_cancelling(), batches[0]))
    prepared(*batches[1])
    findings = check(f.exported(convert_pt2e(prepared), x), inputs=batches)
    messages = {finding.name: finding.message for finding in of_rule("clipping", findings)}
    assert "moving average observer cut the range" in messages["x"]
    assert "error of earlier tensors" in messages["add"]


def test_data_shows_what_a_shared_observer_hides():
    quantized = f.exported(f.xnnpack(f.detection_head(2000, lambda x: x)))
    assert "concat-drowned" in of_rule("not-checked", check(quantized))[0].message
    assert of_rule("concat-drowned", measured(quantized, f.data(16, 8)))[0].severity == "error"


def test_data_shows_an_activation_lost_under_the_floor():
    x = f.data(16, 8) * 1e-4
    quantized = f.exported(f.xnnpack(f.one(f.dense()), x))
    assert not of_rule("scale-floor", check(quantized))
    assert [x.name for x in of_rule("scale-floor", measured(quantized, x))] == ["x"]


@pytest.mark.parametrize("glob", ["", ":fc.weight", ":fc", ":*.weight", ":f?"])
def test_ignoring_by_rule_and_glob(glob):
    faulty = program("scale-floor", "tiny weights")
    assert not check(faulty, ignore=[f"scale-floor{glob}"])
    assert check(faulty, ignore=["scale-floor:other*", "multiplier"]) == check(faulty)
    assert not check(faulty, ignore=f"scale-floor:{check(faulty)[0].id}")


def test_ignoring_a_rule_silences_its_not_checked_too():
    meta = program("unreadable", "meta")
    assert "multiplier" not in str(check(meta, ignore=["multiplier"]))
    assert not check(meta, ignore=["not-checked", "unreadable"])


def test_an_unknown_rule_is_refused():
    with pytest.raises(OptionError, match="Did you mean range-blown"):
        check(program("unreadable", "meta"), ignore=["range_blown"])


@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3)), min_size=1, max_size=3),
    st.integers(1, 40),
)
def test_extremes_do_not_depend_on_the_chunks(axes, chunk):
    counts, block = zip(*axes, strict=True)
    array = np.random.default_rng(0).integers(-99, 99, np.multiply(counts, block), np.int8)
    tensor = Tensor("%0", "w", "w", "buffer", "int8", array.shape, "", values=Values(lambda: array))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(usage, "_CHUNK_ELEMENTS", chunk)
        low, high = usage.extremes(tensor, Encoding("per-block", "int8", block=block))
    parts = [
        array[tuple(slice(i * size, (i + 1) * size) for i, size in zip(index, block, strict=True))]
        for index in np.ndindex(*counts)
    ]
    assert list(zip(low, high, strict=True)) == [(part.min(), part.max()) for part in parts]


def test_a_large_weight_is_not_copied():
    graph = read(f.xnnpack(f.one(f.dense(4096, 2048)), f.data(1, 4096), is_per_channel=False))
    tracemalloc.start()
    check(graph)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 * 2048 / 4


@pytest.mark.parametrize(
    ("case", "options", "status"),
    [
        ("float min", [], 1),
        ("float min", ["--fail-on", "never"], 0),
        ("float min", ["--ignore", "range-blown"], 0),
        ("large mask", [], 0),
        ("large mask", ["--fail-on", "warning"], 1),
        ("large mask", ["--ignore", "nonsense"], 2),
    ],
)
def test_exit_status(case, options, status):
    path = snapshot_of(program("range-blown", case))
    assert CliRunner().invoke(main, ["check", str(path), *options]).exit_code == status


def test_terminal_and_json_output():
    torch.export.save(f.exported(program("range-blown", "float min")), "model.pt2")
    text = CliRunner().invoke(main, ["check", "model.pt2"]).stdout
    assert re.match(r"error: range-blown: %\d+ add: The range is .*\n    recipes.py:\d+: ", text)
    first = json.loads(CliRunner().invoke(main, ["check", "model.pt2", "--json"]).stdout)
    assert first["findings"][0].keys() >= {"rule", "severity", "id", "name", "module", "message"}


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bias_that_is_not_finite_is_an_error(value):
    program = tiny.quantized(nn.Sequential(nn.Linear(64, 8)))
    assert not tgv.check(program)
    program.state_dict["0.bias"].data[3] = value
    assert ("invalid-value", "0.bias") in [
        (f.rule, f.name) for f in tgv.check(program) if f.severity == "error"
    ]


def test_a_float_lstm_among_quantized_layers_is_a_warning():
    layers = {"lstm": nn.LSTM(8, 8), "head": nn.Linear(8, 256)}
    model = tiny.Net(lambda m, x: m.head(m.lstm(x)[0][-1]), **layers)
    findings = tgv.check(tiny.quantized(model, (torch.randn(100, 1, 8),)))
    assert [(f.rule, f.module) for f in findings if f.severity == "warning"] == [
        ("left-in-float", "lstm")
    ]
