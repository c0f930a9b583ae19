"""A verdict between two trainings: by labels, or by each side's own float model, or not at all."""

import copy
import functools
import json

import faults as f
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from executorch.exir import to_edge
from models import lower_to_xnnpack
from tiny import Net, qnn_quantizer, quantized
from torch import nn
from torch.export import export
from torchao import quantization as ao

import torchgraphviz as tgv
from torchgraphviz.cli import main
from torchgraphviz.jobs.diff.latency import Latency

X = f.data(200, 16)
Y = X[:, :10].argmax(1)
LABELLED = {"input": X, "labels": Y}


@functools.cache
def trained(steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(X), Y).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


@functools.cache
def static(steps, limit=127):
    options = {"is_per_channel": True, "weight_qmin": -limit, "weight_qmax": limit}
    return quantized(trained(steps), (X,), **options)


@functools.cache
def weights_only(steps, limit=127):
    """It keeps no float weights, so a run without quantization borrows the reference's."""
    model = copy.deepcopy(trained(steps))
    dtype = torch.int8 if limit == 127 else torch.int4
    ao.quantize_(model, ao.IntxWeightOnlyConfig(dtype, ao.PerAxis(0)))
    return export(model, (X,))


def as_file(steps, limit=127):
    path = f"{steps}_{limit}.pte"
    lower_to_xnnpack(copy.deepcopy(static(steps, limit))).to_executorch().save(path)
    return path


def accuracy(program):
    return (program.module()(X).argmax(1) == Y).double().mean().item()


def sqnr(program, model):
    noise = model(X) - program.module()(X).detach()
    return float(10 * torch.log10(model(X).square().sum() / noise.square().sum()))


def figures(difference, name):
    (metric,) = [each for each in difference.verdict.metrics if each.known.name == name]
    return [side and side.value for side in metric.sides]


@pytest.mark.parametrize("form", [static, weights_only, as_file])
@pytest.mark.parametrize("steps", [0, 59])
def test_one_reference_ranks_only_what_was_quantized_from_it(form, steps):
    for reference, stranger in ((steps, "old"), (60, "new")):
        difference = tgv.diff(form(60), form(steps), inputs=(X,), reference=trained(reference))
        assert difference.headline.startswith("Not judged: ")
        assert f"The {stranger} program does not seem to come from its reference" in str(difference)
        assert figures(difference, "sqnr")[stranger == "new"] is None
        assert "ruined-output" not in {each.rule for each in difference.new_findings}
        assert "ruined-output" not in {each.rule for each in difference.fixed_findings}
    coarser = tgv.diff(form(steps), form(steps, 7), inputs=(X,), reference=trained(steps))
    assert coarser.verdict.outcome == "worse"


def test_a_float_side_stands_in_only_for_its_own_quantization():
    floats = export(trained(60), (X,))
    assert tgv.diff(floats, weights_only(60), inputs=(X,)).verdict.outcome == "worse"
    assert tgv.diff(floats, weights_only(59), inputs=(X,)).verdict.outcome == "unknown"


def test_two_references_measure_each_side_and_do_not_rank_a_retraining():
    references = trained(60), trained(0)
    difference = tgv.diff(static(60), static(0), inputs=(X,), reference=references)
    expected = [sqnr(static(steps), trained(steps)) for steps in (60, 0)]
    assert figures(difference, "sqnr") == pytest.approx(expected, abs=0.01)
    assert difference.verdict.outcome == "unknown" and "add the array `labels`" in str(difference)
    # Whatever the training did, four bits lose far more than eight.
    coarser = tgv.diff(static(60), static(0, 7), inputs=(X,), reference=references)
    assert coarser.verdict.outcome == "worse"
    for wrong in (references[::-1], (trained(0), trained(0))):
        mixed_up = tgv.diff(static(60), static(0), inputs=(X,), reference=wrong, metric="sqnr")
        assert mixed_up.verdict.outcome == "unknown"
    with pytest.raises(tgv.TorchGraphvizError, match="one reference for both programs, or two"):
        tgv.diff(static(60), static(0), inputs=(X,), reference=references * 2)


@pytest.mark.parametrize("count", [0, 1, 2])
def test_accuracy_decides_whatever_the_references(count):
    for old, new, word in ((60, 5, "Worse"), (5, 60, "Better")):
        references = [trained(old), trained(new)][2 - count :] or None
        difference = tgv.diff(static(old), static(new), inputs=LABELLED, reference=references)
        expected = accuracy(static(old)), accuracy(static(new))
        assert figures(difference, "accuracy") == pytest.approx(expected)
        assert difference.headline.startswith(
            "{}: accuracy {:.1%} → {:.1%}".format(word, *expected)
        )


def test_training_alone_may_lower_the_sqnr_of_a_better_model():
    better = copy.deepcopy(trained(60))
    better[0].weight[0] *= 30  # One unit has grown large, and the next layer makes up for it.
    better[0].bias[0] *= 30
    better[2].weight[:, 0] /= 30
    old, new = static(0), quantized(better, (X,), is_per_channel=True)
    assert sqnr(new, better) < sqnr(old, trained(0)) - 3 and accuracy(new) > accuracy(old) + 0.3
    options = {"inputs": (X,), "reference": (trained(0), better)}
    assert tgv.diff(old, new, **options).verdict.outcome == "unknown"
    asked = tgv.diff(old, new, metric="sqnr", **options)
    assert asked.verdict.outcome == "worse" and "The two float models differ" in str(asked)


def test_a_file_is_read_for_whether_it_is_the_reference():
    def lowered(activation, config, path):
        model = nn.Sequential(trained(60)[0], activation, trained(60)[2])
        ao.quantize_(model := copy.deepcopy(model), config, lambda _, name: name == "2")
        lower_to_xnnpack(export(model, (X,))).to_executorch().save(path)
        return path

    # XNNPACK rounds the scales of groups to bfloat16.
    config = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32))
    for activation, outcome in ((nn.ReLU(), "worse"), (nn.LeakyReLU(), "unknown")):
        new = lowered(activation, config, "new.pte")
        difference = tgv.diff(as_file(60), new, inputs=(X,), reference=trained(60))
        assert difference.verdict.outcome == outcome


def test_a_scalar_is_not_taken_for_the_rounding_of_a_larger_one():
    scaled = Net(lambda m, x: x * m.gain, gain=nn.Parameter(torch.tensor(3.0)))
    model = Net(lambda m, x: m.fc(m.scaled(x)) * 0.25 + 1.0, fc=trained(60), scaled=scaled)
    program = quantized(model, (X,), qnn_quantizer())
    assert tgv.diff(program, program, inputs=(X,), reference=model).verdict.outcome == "same"
    scalars = [t for t in tgv.read(program).tensors if t.encodings and t.shape == ()]
    assert len(scalars) == 3 and [tensor.name for tensor in scalars].count("scaled.gain") == 1


def test_one_model_named_twice_is_taken_on_trust_and_the_verdict_says_so():
    difference = tgv.diff(static(60), static(50), inputs=(X,), reference=[trained(60)] * 2)
    assert difference.verdict.outcome == "worse"
    assert "The new program is more than its reference, quantized" in str(difference)


def test_labels_that_tell_little_do_not_decide():
    wrong = (static(60).module()(X).argmax(1) != static(5).module()(X).argmax(1)).nonzero()
    one = torch.full_like(Y, -100).index_copy(0, wrong[0], Y[wrong[0]])
    difference = tgv.diff(static(60), static(5), inputs={"input": X, "labels": one})
    assert figures(difference, "accuracy") == [1, 0] and difference.verdict.outcome == "unknown"
    assert "may be chance" in str(difference)


def test_one_methods_labels_do_not_speak_for_another():
    def methods(limit):
        return to_edge({"a": copy.deepcopy(static(60)), "b": copy.deepcopy(static(60, limit))})

    floats = to_edge({name: export(trained(60), (X,)) for name in "ab"})
    inputs = {"a": [LABELLED], "b": [(X,)]}
    difference = tgv.diff(methods(127), methods(7), inputs=inputs, reference=floats)
    assert difference.verdict.outcome == "worse"


def test_another_metric_can_be_asked_to_decide():
    options = {"inputs": LABELLED, "reference": trained(60)}
    old, new = weights_only(60), static(60)
    assert abs(accuracy(old) - accuracy(new)) <= 0.01
    difference = tgv.diff(old, new, **options)
    assert difference.verdict.outcome == "same"
    assert difference.headline.startswith("About the same by accuracy, worse by SQNR: ")
    assert tgv.diff(old, new, metric="sqnr", **options).verdict.outcome == "worse"


@pytest.mark.parametrize(
    ("run", "shape"),
    [
        (lambda x: x, (4, 3)),
        (lambda x: x.softmax(-1), (4, 3)),
        (lambda x: x.argmax(-1), (4, 3)),
        (lambda x: x.movedim(-1, 1), (4, 3)),
        (lambda x: (x.sum(), x.flatten(0, 1)), (12, 1)),
        (lambda x: (torch.cat([-x, -x], -1), x), (4, 3)),
    ],
    ids=["tokens", "probabilities", "classes", "pixels", "second output", "after features"],
)
def test_labels_fit_each_form_of_prediction(run, shape):
    x = f.data(4, 3, 5)
    labels = x.argmax(-1)
    labels[0], labels[1, 0] = -100, (labels[1, 0] + 1) % 5
    program = export(Net(lambda m, x: run(x * 2)), (x,))
    batch = {"inputs_0": x, "labels": labels.reshape(shape)}
    assert figures(tgv.diff(program, program, inputs=batch), "accuracy") == [8 / 9] * 2


@pytest.mark.parametrize(
    ("labels", "reason"),
    [
        (Y[:7], r"it has the shape \[7\], and the outputs have \[200, 10\]"),
        (Y + 1, "it holds 10, and the classes run from 0 to 9"),
        (Y / 4, "it holds fractions"),
        (Y * 0 - 100, "a batch has none but -100"),
        (["cat"] * 200, "it holds no numbers"),
    ],
)
def test_labels_that_do_not_fit_give_no_figure_and_say_why(labels, reason):
    batches = [LABELLED, {"input": X, "labels": labels}]
    difference = tgv.diff(static(60), static(5), inputs=batches)
    assert difference.verdict.outcome == "unknown" and "accuracy" not in difference.headline
    assert "`labels` gave no accuracy" in str(difference)
    with pytest.raises(tgv.TorchGraphvizError, match=reason):
        tgv.diff(static(60), static(5), inputs=batches, metric="accuracy")


def test_a_language_models_unshifted_labels_are_not_taken_at_their_word():
    ids = torch.arange(8).view(2, 4)
    program = export(nn.Embedding(8, 8), (ids,))
    difference = tgv.diff(program, program, inputs={"input": ids, "labels": ids})
    assert "it repeats the input `input`" in str(difference)


def diff(*arguments):
    return CliRunner().invoke(main, ["diff", *arguments])


def test_the_gate():
    for steps in (5, 60):
        torch.export.save(static(steps), f"{steps}.pt2")
        torch.export.save(export(trained(steps), (X,)), f"float{steps}.pt2")
    np.savez("plain.npz", X)
    np.savez("labelled.npz", X, labels=Y)
    np.savez("stacked.npz", x=np.stack([X, X]), labels=np.stack([Y, Y]))
    gate = "--fail-on", "worse"
    for old, new, status in ((60, 5, 1), (5, 60, 0), (5, 5, 0)):
        references = "--reference", f"float{old}.pt2", "--reference", f"float{new}.pt2"
        arguments = f"{old}.pt2", f"{new}.pt2", *references, "--inputs"
        assert diff(*arguments, "labelled.npz", *gate).exit_code == status
        assert diff(*arguments, "labelled.npz").exit_code == (old != new)
    for inputs in ([], ["--inputs", "plain.npz"]):
        result = diff("60.pt2", "5.pt2", *inputs, *gate)
        assert result.exit_code == 2 and "cannot tell" in result.stderr
    printed = diff(as_file(60), as_file(5), "--inputs", "stacked.npz", "--json", *gate)
    (metric,) = json.loads(printed.stdout)["verdict"]["metrics"]
    assert (printed.exit_code, metric["name"]) == (1, "accuracy")
    assert metric["new"] == pytest.approx(accuracy(static(5)), abs=0.011)
    torch.export.save(f.exported(f.xnnpack(f.one(f.dense()))), "sound.pt2")
    torch.export.save(f.exported(f.with_unequal_pair(scale=2)), "faulty.pt2")
    assert diff("sound.pt2", "faulty.pt2", *gate).exit_code == 1


def test_the_labels_of_stacked_batches_may_run_on_and_never_keep_them_from_running():
    torch.export.save(static(5), "model.pt2")
    np.savez("flat.npz", np.stack([X, X]), labels=np.concatenate([Y, Y]))
    np.savez("other.npz", np.stack([X, X]), labels=Y[:7])
    figure = f"accuracy {accuracy(static(5)):.1%}"
    assert figure in diff("model.pt2", "model.pt2", "--inputs", "flat.npz").stdout
    assert "gave no accuracy" in diff("model.pt2", "model.pt2", "--inputs", "other.npz").stdout
    assert (
        CliRunner().invoke(main, ["measure", "model.pt2", "--inputs", "other.npz"]).exit_code == 0
    )


def test_a_layer_that_leaves_its_delegate_is_counted():
    def lowered(between):
        model = Net(lambda m, x: m.b(between(m.a(x))), a=f.dense(), b=f.dense())
        return lower_to_xnnpack(f.exported(model))

    difference = tgv.diff(lowered(torch.relu), lowered(torch.erf))
    assert difference.costs == (
        "It now has 2 delegates (was 1), and 1 compute op outside any delegate (was 0).",
    )


def test_times_that_overlap_but_lie_far_apart_are_too_noisy_to_tell():
    calm, busy = (4.0, 4.1, 4.0, 4.2, 4.1), (4.0, 13.2, 4.1, 20.0, 15.0)
    assert str(Latency(calm, busy)).endswith("4.1 ms → 13.2 ms (too noisy to tell)")
    assert str(Latency(calm, calm[::-1])).endswith("(the same within the noise)")
