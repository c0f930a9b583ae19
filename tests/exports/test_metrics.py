import copy
import math
import pickle

import interpreted
import models
import pytest
import torch
from interpreted import IMAGES, float_cnn, quantized_cnn, requantized, sqnr
from recipes import Fn
from torch import nn
from torch.export import Dim, export

import torchgraphviz as tgv
from torchgraphviz.jobs.measure import measure_each


def outputs_of(program, batches):
    module = program.module() if hasattr(program, "module") else program
    with torch.no_grad():
        return torch.cat([module(*batch) for batch in batches])


def values_of(measurement):
    return {each.name: each.value for each in measurement.metrics}


def coarse_head():
    torch.manual_seed(0)
    head, batches = nn.Linear(8, 5), [(torch.randn(n, 8),) for n in (40, 3, 17)]
    model = Fn(lambda m, x: m.head(requantized(x, 1.5)), head=head)
    shapes = torch.export.ShapesCollection()
    shapes[batches[0][0]] = {0: Dim("rows")}
    return (
        export(model, batches[0], dynamic_shapes=shapes),
        Fn(lambda m, x: m.head(x), head=head),
        batches,
    )


def test_each_metric_equals_its_definition_over_uneven_batches():
    program, original, batches = coarse_head()
    truth, found = outputs_of(original, batches).double(), outputs_of(program, batches).double()
    kl = nn.functional.kl_div(found.log_softmax(-1), truth.softmax(-1), reduction="batchmean")
    agreeing = int((found.argmax(-1) == truth.argmax(-1)).sum())
    measurement = tgv.measure(program, iter(batches), reference=original, metric="top1")
    expected = {"sqnr": sqnr(truth, found), "kl": kl.item(), "top1": agreeing / 60}
    assert values_of(measurement) == pytest.approx(expected, rel=1e-4) and agreeing < 55
    assert str(measurement.score) == f"top-1 agreement {agreeing} of 60"


def test_probabilities_and_masked_logits():
    x = torch.tensor([[2.0, 0.3, -math.inf], [0.1, 0.4, -math.inf]])
    expected = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=each[:, :2]) for each in (x, 3 * x))
    )
    for last in (lambda y: y, lambda y: y.softmax(-1), lambda y: y.log_softmax(-1)):
        program, reference = (
            export(Fn(lambda m, x, k=k, last=last: last(x.clamp(max=9) * k)), (x,)) for k in (3, 1)
        )
        found = tgv.measure(program, (x,), reference=reference, metric="kl")
        assert found.score.value == pytest.approx(expected.mean().item(), rel=1e-4)


def test_a_function_gets_the_outputs_as_the_model_returns_them():
    def closeness(outputs, reference_outputs):
        return -(outputs["sine"].sub_(reference_outputs["sine"])).abs().max()

    x = torch.randn(9)
    program = export(Fn(lambda m, x: {"sine": requantized(x.sin(), 0.1)}), (x,))
    found = tgv.measure(
        program, (x,), reference=Fn(lambda m, x: {"sine": x.sin()}), metric=closeness
    )
    restored = requantized(x.sin(), 0.1)
    assert values_of(found) == pytest.approx(
        {"closeness()": -(restored - x.sin()).abs().max().item(), "sqnr": sqnr(x.sin(), restored)}
    )
    assert found.score.name == "closeness()" and pickle.loads(pickle.dumps(found)) == found


@pytest.mark.parametrize(
    ("metric", "message"),
    [("top-1", "Did you mean top1"), (lambda a, b: a - b, "must return one number")],
)
def test_a_bad_metric_is_refused(metric, message):
    with pytest.raises(tgv.TorchGraphvizError, match=message):
        tgv.measure(quantized_cnn(), IMAGES, reference=float_cnn(), metric=metric)


def test_a_module_serves_as_the_reference_and_is_left_alone():
    model = interpreted.cnn()[0]
    before = copy.deepcopy(model.state_dict())
    found = tgv.measure(quantized_cnn(), IMAGES, reference=model)
    assert found == tgv.measure(quantized_cnn(), IMAGES, reference=float_cnn())
    with pytest.warns(tgv.TorchGraphvizWarning, match="training mode"):
        tgv.measure(quantized_cnn(), IMAGES, reference=model.train())
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    with pytest.raises(tgv.TorchGraphvizError, match="cannot be exported"):
        tgv.measure(quantized_cnn(), IMAGES, reference=nn.Linear(3, 3))


def test_several_programs_share_one_pass_over_the_batches():
    programs = quantized_cnn(), models.quantize_pt2e(*interpreted.cnn(), is_per_channel=False)
    found = measure_each(programs, iter(IMAGES), reference=float_cnn())
    truth = outputs_of(float_cnn(), IMAGES)
    expected = [sqnr(truth, outputs_of(program, IMAGES)) for program in programs]
    assert [each.score.value for each in found] == pytest.approx(expected, abs=0.01)


def test_a_measurement_prints_briefly_and_as_a_table():
    found = tgv.measure(quantized_cnn(), IMAGES, reference=float_cnn())
    lines = repr(found).splitlines()
    assert len(lines) < 20 and str(found.score) in lines[-1] and "`blame`" in lines[-2]
    assert found._repr_html_().count("<tr>") == 11
