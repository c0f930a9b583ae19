import collections
import copy
import gc
import math
import re

import find_lost_accuracy
import interpreted
import models
import pytest
import recipes
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from interpreted import IMAGES, float_cnn, quantized_cnn, requantized, sqnr
from openpyxl import load_workbook
from recipes import Fn, built, roundtrip
from torch import nn
from torch.export import Dim, export

import torchgraphviz as tgv


def by_name(measurement):
    return {each.name: each for each in measurement.tensors}


def by_place(measurement):
    """Total SQNR by a weight's name or an activation's module and turn, which lowering keeps."""
    turns, found = collections.Counter(), {}
    for each in sorted(measurement.tensors, key=lambda each: int(each.id[1:].partition(".")[0])):
        place = each.name if each.name.endswith(".weight") else each.module
        turns[place] += 1
        found[place, turns[place]] = each.total_sqnr_db
    return found


def measure_function(function, x, reference=None, **parts):
    reference = reference and export(Fn(reference, **parts), (x,))
    return tgv.measure(export(Fn(function, **parts), (x,)), (x,), reference=reference)


def test_local_figures_equal_those_from_the_programs_own_nodes():
    program, batches = quantized_cnn(), [(2 * x,) for (x,) in IMAGES]
    runs = [interpreted.values(program, *batch) for batch in batches]
    measurement = tgv.measure(program, iter(batches))
    writers = [n for n in program.graph.nodes if n.name.startswith("quantize_per_tensor")]
    assert len(writers) > 6 and measurement.batches == 3
    for writer in writers:
        source, scale, zero_point, low, high, _ = writer.args
        nodes = (source, writer, next(iter(writer.users)))
        x, stored, restored = (torch.cat([run[node.name] for run in runs]) for node in nodes)
        found, steps = by_name(measurement)[source.name], x / scale + zero_point
        assert found.local_sqnr_db == pytest.approx(sqnr(x, restored), abs=1e-3)
        rmse = (x - restored).square().mean().sqrt().item()
        assert found.rmse_over_scale == pytest.approx(rmse / scale, abs=1e-4)
        outside = (steps < low - 0.5) | (steps > high + 0.5)
        assert found.clipped_share == pytest.approx(outside.float().mean().item(), abs=1e-4)
        assert found.levels_used == len(stored.unique())
        assert (found.observed_min, found.observed_max) == (x.min().item(), x.max().item())
    sqnrs = [each.local_sqnr_db for each in measurement.tensors]
    assert sqnrs == sorted(sqnrs) and by_name(measurement)["image"].clipped_share > 0.01


def test_uniform_data_shows_pure_rounding():
    x = torch.linspace(-12.8, 12.7, 100_000)
    (found,) = measure_function(lambda m, x: requantized(x, 0.1), x).tensors
    assert found.rmse_over_scale == pytest.approx(12**-0.5, abs=1e-3)
    assert found.local_sqnr_db == pytest.approx(20 * math.log10(255), abs=0.01)
    assert (found.levels_used, found.clipped_share) == (256, 0)


def test_accumulated_error_agrees_with_torchaos_debugger():
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    model, inputs = interpreted.cnn()
    original = export(model, inputs).module()
    prepared = prepare_pt2e(copy.deepcopy(original), recipes.xnn_quantizer(is_per_channel=True))
    prepared(*inputs)
    converted = convert_pt2e(prepared)
    logged = [pt2e.prepare_for_propagation_comparison(each) for each in (original, converted)]
    for module in logged:
        module(*inputs)
    results = pt2e.compare_results(*map(pt2e.extract_results_from_loggers, logged))
    compared = {each.ref_node_name: each.results[0] for each in results.values()}
    theirs = {name: float(result.sqnr) for name, result in compared.items()}
    ours = by_name(tgv.measure(converted, inputs, reference=float_cnn()))
    shared = theirs.keys() & ours.keys() - {"conv2d_2"}
    assert len(shared) >= 6
    for name in shared:
        # The debugger takes the quantized values as the signal, where we take the reference's.
        swapped = sqnr(compared[name].ref, compared[name].actual)
        assert ours[name].total_sqnr_db == pytest.approx(swapped, abs=1e-3), name
        assert ours[name].total_sqnr_db == pytest.approx(theirs[name], abs=0.05), name
    # There the debugger compares a convolution with its folded batch norm against one without.
    assert theirs["conv2d_2"] < 5 and ours["conv2d_2"].total_sqnr_db > 35


@pytest.mark.parametrize("form", ["files", "decomposed", "decomposed reference", "lowered"])
def test_matching_survives_other_forms(form):
    program, reference = quantized_cnn(), float_cnn()
    if form == "files":
        torch.export.save(program, "int8.pt2")
        torch.export.save(reference, "float.pt2")
    other = {
        "files": lambda: ("int8.pt2", "float.pt2"),
        "decomposed": lambda: (roundtrip(program.run_decompositions()), reference),
        "decomposed reference": lambda: (program, reference.run_decompositions()),
        "lowered": lambda: (models.lower_to_xnnpack(program), roundtrip(reference)),
    }[form]()
    found = tgv.measure(other[0], IMAGES, reference=other[1])
    expected = tgv.measure(program, IMAGES, reference=reference)
    assert found.unmatched == expected.unmatched == ()
    totals = [by_place(each) for each in (found, expected)]
    assert totals[0] == pytest.approx(totals[1], abs=0.05) and min(totals[0].values()) > 30
    outputs = [torch.cat([p.module()(*x) for x in IMAGES]) for p in (reference, program)]
    assert found.outputs[0].total_sqnr_db == pytest.approx(sqnr(*outputs), abs=0.05)


@pytest.mark.parametrize("decompose", [False, True])
def test_matching_in_a_transformer(decompose):
    model, inputs = models.llama(1)
    reference = export(model, inputs)
    program = models.quantize_pt2e(model, inputs, linears_only=True)
    found = tgv.measure(
        program.run_decompositions() if decompose else program, inputs, reference=reference
    )
    assert len(found.tensors) > 20 and found.unmatched == ()
    assert min(each.total_sqnr_db for each in found.tensors) > 25


def test_unmatched_tensors_are_listed_and_none_matching_is_an_error():
    x = torch.randn(4, 4)

    def quantized(m, x):
        return requantized(requantized(x.sin(), 0.01).cos(), 0.01)

    found = measure_function(quantized, x, reference=lambda m, x: x.sin())
    assert found.unmatched == (by_name(found)["cos"].id,)
    assert by_name(found)["cos"].total_sqnr_db is None
    with pytest.raises(tgv.TorchGraphvizError, match="has a counterpart in the reference"):
        tgv.measure(export(Fn(quantized), (x,)), (x,), reference=nn.Linear(4, 4))
    with pytest.raises(tgv.TorchGraphvizError, match="The reference takes other inputs"):
        reference = export(interpreted.cnn()[0], (models.images(2, 32),))
        tgv.measure(quantized_cnn(), IMAGES, reference=reference)


@pytest.mark.parametrize("transposed", [False, True])
def test_weight_error_with_batch_norm_folded(transposed):
    torch.manual_seed(0)
    conv = (nn.ConvTranspose2d if transposed else nn.Conv2d)(4, 6, 3, bias=False)
    model, inputs = nn.Sequential(conv, nn.BatchNorm2d(6)).eval(), (torch.randn(1, 4, 5, 5),)
    for tensor in list(model[1].state_dict().values())[:4]:
        nn.init.uniform_(tensor, 0.2, 3)
    fused = nn.utils.fuse_conv_bn_eval(*model, transpose=transposed).weight
    reference = export(copy.deepcopy(model), inputs)
    program = models.quantize_pt2e(model, inputs)
    values = interpreted.values(program, *inputs)
    expected = pytest.approx(sqnr(fused, values["dequantize_per_channel"]), abs=0.01)
    assert by_name(tgv.measure(program, inputs))["0.weight"].local_sqnr_db == expected
    # Extracting drops the float original, which leaves only the reference to supply it.
    bare = tgv.extract(program, tgv.read(program).outputs[0].tensor)
    assert by_name(tgv.measure(bare, inputs))["0.weight"].local_sqnr_db is None
    found = by_name(tgv.measure(bare, inputs, reference=reference))["0.weight"]
    assert found.local_sqnr_db == expected and found.total_sqnr_db == expected


@pytest.mark.parametrize(
    "name",
    ["ao_8da4w_ep", "ao_int8_weight_only_ep", "ao_float8_weight_only_ep", "ao_int4_weight_only_ep"],
)
def test_weights_of_tensor_subclasses(name):
    model, inputs = recipes.linear()
    found = by_name(tgv.measure(built(name), inputs, reference=export(model, inputs)))["0.weight"]
    restored = built(name).state_dict["0.weight"].dequantize()
    assert found.local_sqnr_db == pytest.approx(sqnr(model[0].weight, restored), abs=0.01)
    assert found.clipped_share == 0


def test_a_tied_weight_is_compared_with_its_float_twin():
    found = by_name(tgv.measure(built("tied_weights_quantized_ep"), recipes.tied()[1]))
    assert found["1.weight"].local_sqnr_db > 40


@pytest.mark.parametrize(
    ("name", "restored"),
    [
        ("pt2e_dynamic_ep", "dequantize_per_tensor"),
        ("ao_8da4w_ep", "dequantize_affine"),
        ("group_and_token_ep", "dequantize_per_token"),
    ],
)
def test_dynamic_scales_are_taken_from_each_run(name, restored):
    batches = [(torch.randn(2, 64) * torch.tensor([[size], [1]]),) for size in (1.0, 30.0)]
    results = [interpreted.values(built(name), *batch)[restored] for batch in batches]
    found = next(t for t in tgv.measure(built(name), batches).tensors if t.name in ("input", "x"))
    expected = sqnr(torch.cat([x for (x,) in batches]), torch.cat(results))
    assert found.local_sqnr_db == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("marked", "converted", "case"),
    [
        ("pt2e_prepared_gm", "pt2e_per_channel_ep", recipes.convnet),
        ("qnn_8a8w_annotated_ep", "qnn_8a8w_ep", recipes.two_branch),
    ],
)
def test_observers_and_annotations_give_the_figures_of_the_converted_model(marked, converted, case):
    found, expected = (
        [
            t.total_sqnr_db
            for t in tgv.measure(built(name), case()[1], reference=export(*case())).tensors
        ]
        for name in (marked, converted)
    )
    assert found == pytest.approx(expected, abs=0.05) and min(found) < 45


def test_a_dequantize_that_disagrees_with_its_quantize_is_the_worst():
    def mismatched(m, x):
        ops, rest = torch.ops.quantized_decomposed, (0, -128, 127, torch.int8)
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, 0.05, *rest), 0.1, *rest)

    requantized(x := torch.randn(500), 0.05)
    worst = measure_function(mismatched, x).tensors[0]
    assert worst.local_sqnr_db == pytest.approx(sqnr(x, mismatched(None, x)), abs=1e-3)


def test_what_an_activation_removes_is_not_clipped():
    x = torch.linspace(-10, 10, 2001)

    def figures(after):
        (found,) = measure_function(lambda m, x: after(requantized(x, 6 / 255, -128)), x).tensors
        return round(found.clipped_share, 2), found.local_sqnr_db > 50

    assert figures(torch.sin) == (0.7, False)
    assert figures(torch.relu) == (0.2, False)
    assert figures(nn.functional.relu6) == figures(lambda x: x.clamp(0, 5)) == (0, True)


@pytest.mark.parametrize("mask", [-1e4, torch.finfo(torch.float32).min, -math.inf])
def test_masked_entries_are_left_out(mask):
    x, keep = torch.randn(32, 32), torch.ones(32, 32).tril().bool()

    def attend(scale):
        def masked(m, x):
            return x.masked_fill(~m.keep, mask)

        return measure_function(
            lambda m, x: requantized(masked(m, x), scale).softmax(-1), x, masked, keep=keep
        ).tensors[0]

    found, expected = (
        attend(0.05),
        pytest.approx(sqnr(x[keep], requantized(x[keep], 0.05)), abs=1e-3),
    )
    assert found.local_sqnr_db == expected and found.total_sqnr_db == expected
    assert (found.clipped_share, found.observed_min) == (0, x[keep].min().item())
    # Counting the mask as signal would hide that a scale stretched to it loses every score.
    assert attend(1e36).local_sqnr_db == pytest.approx(0)


def test_a_huge_value_that_is_no_mask_counts():
    x = torch.tensor([-1e30, 1.0])
    (found,) = measure_function(lambda m, x: requantized(x, 0.1), x).tensors
    assert found.clipped_share == 0.5 and found.local_sqnr_db == pytest.approx(0)


def test_exact_and_not_finite_values():
    program = export(Fn(lambda m, x: requantized(x, 0.5)), (torch.ones(2),))
    good, bad = torch.tensor([1.0, -2.5]), torch.tensor([1.0, math.nan])
    assert tgv.measure(program, (good,)).tensors[0].local_sqnr_db == math.inf
    found = tgv.measure(program, [good, bad, good]).tensors[0]
    assert found.local_sqnr_db == -math.inf and math.isnan(found.observed_max)


def test_inside_branches_and_loops():
    def branch(m, x):
        return torch.cond(
            x.sum() > 0,
            lambda t: requantized(t.sin(), 0.1),
            lambda t: requantized(t.cos(), 0.1),
            (x,),
        )

    def loop(m, x):
        step = lambda i, t: (i + 1, requantized(t.sin(), 0.1))  # noqa: E731
        return torch.while_loop(lambda i, t: i < 2, step, (torch.tensor(0), x))[1]

    requantized(x := torch.rand(50), 0.1)
    found, first = by_name(measure_function(branch, x)), requantized(x.sin(), 0.1)
    assert found["sin"].local_sqnr_db == pytest.approx(sqnr(x.sin(), first), abs=1e-3)
    assert found["cos"].local_sqnr_db is None
    turns = torch.cat([x.sin(), first.sin()])
    (found,) = measure_function(loop, x).tensors
    assert found.local_sqnr_db == pytest.approx(sqnr(turns, requantized(turns, 0.1)), abs=1e-3)


@settings(max_examples=8)
@given(st.data())
def test_a_spoiled_scale_shows_the_largest_loss(data):
    program = interpreted.quantized_decoder()
    inputs = program.example_inputs[0]
    healthy, spoiled = by_name(tgv.measure(program, inputs)), program.module()
    writers = [n for n in spoiled.graph.nodes if n.name.startswith("quantize_per_tensor")]
    writer, factor = data.draw(st.sampled_from(writers)), data.draw(st.sampled_from([1 / 8, 8]))
    for node in (writer, *writer.users):
        node.update_arg(1, node.args[1] * factor)
    found = tgv.measure(spoiled, inputs).tensors
    loser = max(found, key=lambda each: healthy[each.name].local_sqnr_db - each.local_sqnr_db)
    assert loser.name == found[0].name == writer.args[0].name


def test_memory_does_not_grow_with_batches():
    def live_bytes():
        gc.collect()
        return sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor)

    def stream():
        for index in range(30):
            if index in (3, 29):
                held.append(live_bytes())
            yield (models.images(1, 32, index),)

    held = []
    assert tgv.measure(quantized_cnn(), stream(), reference=float_cnn()).batches == 30
    assert held[1] <= held[0]


@pytest.mark.parametrize(
    "name", ["kv_cache_ep", "pt2e_prepared_gm", "pt2e_qat_prepared_gm", "pt2e_qat_prepared_ep"]
)
def test_the_callers_state_is_left_alone(name):
    program = built(name)
    state = program.state_dict() if callable(program.state_dict) else program.state_dict
    before = copy.deepcopy(state)
    x = torch.ones(1, 4) if name == "kv_cache_ep" else 9 * recipes.convnet()[1][0]
    tgv.measure(program, [x, x], reference=program)
    assert all(torch.equal(state[key], before[key]) for key in before)


def test_inputs_and_the_random_state_are_left_alone():
    program = export(Fn(lambda m, x: requantized(x.add_(torch.rand(3)), 0.1)), (torch.ones(3),))
    x, before = torch.ones(3), torch.get_rng_state()
    tgv.measure(program, (x,))
    tgv.extract(program, "add_", inputs="rand")
    assert x.tolist() == [1, 1, 1] and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("decompose", [False, True])
def test_state_carries_over_between_batches(decompose):
    def count(m, x):
        return requantized(m.total.add_(x) * 2, 0.5)

    program = export(Fn(count, total=torch.zeros(1)), (torch.ones(1),))
    program = program.run_decompositions() if decompose else program
    (found,) = tgv.measure(program, [torch.ones(1)] * 3).tensors
    assert (found.observed_min, found.observed_max) == (2, 6)


class Pair(nn.Module):
    def forward(self, x, *, y):
        return requantized(x + y, 0.1)


@pytest.fixture(scope="module")
def pair():
    rows = {0: Dim("rows", min=2, max=8)}
    return export(Pair(), (torch.ones(3, 4),), {"y": torch.ones(3, 4)}, dynamic_shapes=(rows, rows))


def test_every_form_of_batches(pair, capsys):
    x, y = torch.randn(5, 4), torch.randn(5, 4)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 5)
    forms = [{"y": y, "x": x}, [(x, y)], iter([{"x": x, "y": y}]), loader, (x.numpy(), y.numpy())]
    assert all(tgv.measure(pair, each) == tgv.measure(pair, (x, y)) for each in forms)
    assert not capsys.readouterr().err
    assert tgv.measure(pair, [(x[:1], y[:1]), (x, y)], progress=True).batches == 2
    assert "0/2" in capsys.readouterr().err


ONES = torch.ones(3, 4)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ((ONES, torch.ones(5, 4)), r"y=\[5, 4\] \(axis 0\) makes rows 5, but x=.* makes rows 3"),
        ((ONES, torch.ones(3, 5)), r"y=\[3, 5\] \(axis 1\).*fixed at 4"),
        ((torch.ones(9, 4),) * 2, r"x=\[9, 4\] \(axis 0\) is out of range"),
        ((ONES, torch.ones(4)), r"Input y has shape \[rows, 4\]"),
        ((ONES, ONES.long()), r"Input y must be float32 \[rows, 4\], not int64"),
        ([(ONES, ONES), (ONES,)], "Batch 1: Input y is missing"),
        ((ONES, ONES, ONES), "Got 3 arguments"),
        ({"x": ONES, "yy": ONES}, "No input is called 'yy'"),
        ([], "no batches"),
        (3, "not int"),
    ],
)
def test_inputs_are_checked_first(pair, batches, message):
    with pytest.raises(tgv.TorchGraphvizError, match=message):
        tgv.measure(pair, batches)


def test_a_failing_op_is_named():
    with pytest.raises(tgv.TorchGraphvizError, match=r"%\d+ embedding in embedding failed: Index"):
        tgv.measure(interpreted.quantized_decoder(), (torch.full((2, 5), 99),))


def test_one_method_of_several():
    program, inputs = built("multi_method_manager"), recipes.convnet()[1]
    assert "conv.weight" in by_name(tgv.measure(program, inputs, method="prefill"))
    report = tgv.draw_graph(program, "g.md", inputs=inputs, method="prefill")
    assert "conv.weight" in by_name(report.measurement)
    with pytest.raises(tgv.TorchGraphvizError, match="one of decode, prefill"):
        tgv.measure(program, inputs)


def test_the_picture_workbook_and_markdown_show_the_error():
    batches = [(3 * x,) for (x,) in IMAGES]
    report = tgv.draw_graph(
        quantized_cnn(), formats="svg,xlsx,md", inputs=batches, reference=float_cnn()
    )
    measurement = report.measurement
    worst = measurement.tensors[0]
    sheet = load_workbook(report.files["xlsx"])["Error"]
    header, *cells = sheet.values
    rows = {row[1]: dict(zip(header, row, strict=True)) for row in cells}
    assert rows.keys() == by_name(measurement).keys() and len(sheet._charts) == 2
    assert rows[worst.name]["rank"] == 1 and rows["flatten"]["local_sqnr_db"] == "inf"
    assert rows["flatten"]["chart_local"] is None
    assert rows[worst.name]["chart_local"] == pytest.approx(worst.local_sqnr_db)
    assert rows[worst.name]["total_sqnr_db"] == pytest.approx(worst.total_sqnr_db)
    assert f"SQNR {worst.local_sqnr_db:.1f} dB" in report.files["svg"].read_text("utf-8")
    markdown = report.files["md"].read_text("utf-8")
    assert worst.id in markdown
    assert f"Output: SQNR {measurement.outputs[0].total_sqnr_db:.1f} dB" in markdown
    assert "image" in [each.name for each in report.findings if each.rule == "clipping"]
    heats = [mark.heat for mark in measurement.overlay().marks(report.graph, [])]
    assert heats == sorted(heats, reverse=True) and 1 >= heats[0] > 0.8 and heats[-1] == 0


def test_the_example_finds_the_tensor_and_recovers(capsys):
    find_lost_accuracy.main()
    printed = capsys.readouterr().out
    original, broken, fixed = map(float, re.findall(r"([\d.]+)% right", printed))
    assert broken < original - 20 and fixed > original - 2
    assert "worst:  add, from find_lost_accuracy.py" in printed and "A mask stretches" in printed
