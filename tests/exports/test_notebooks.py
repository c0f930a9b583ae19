"""Every result shows itself as a notebook asks for it, and a picture needs no file."""

import base64
import html
import pickle
import re
from pathlib import Path

import models
import pytest
import torch
from torch import nn

import torchgraphviz as tgv

pytestmark = pytest.mark.xdist_group("notebooks")
X = (torch.randn(4, 16, generator=torch.Generator().manual_seed(0)),)
NAME = "<b>head"


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    layers = nn.Sequential()
    layers.add_module("body", nn.Linear(16, 16))
    layers.add_module(NAME, nn.Linear(16, 4))
    with torch.no_grad():
        layers.body.weight[0] *= 1e4
    return layers.eval()


@pytest.fixture(scope="module")
def program(model):
    return models.quantize_pt2e(model, X, is_per_channel=False)


def pictures_in(result):
    sources = re.findall(
        r'<img [^>]*src="data:image/svg\+xml;base64,([^"]*)"', result._repr_html_()
    )
    return [base64.b64decode(source).decode() for source in sources]


def test_every_result_has_html_and_pickles(model, program):
    models.lower_to_xnnpack(program).to_executorch().save("model.pte")
    results = {
        "body.weight": tgv.read(program),
        "quantized": tgv.draw_graph(program, None),
        "local dB": tgv.measure(program, X),
        "with only this quantized": tgv.blame(program, X),
        "No differences": tgv.diff(program, program),
        "inconclusive": tgv.verify("model.pte", program, run=False),
        "a call on": tgv.profile("model.pte", inputs=X),
        "No findings": tgv.check(models.quantize_pt2e(nn.Linear(16, 4), X)),
        "body": tgv.Plan([{"module": "body", "action": "float"}]),
    }
    for expected, result in results.items():
        shown = result._repr_html_()
        assert expected in shown and NAME not in shown, expected
        assert pickle.loads(pickle.dumps(result))._repr_html_() == shown, expected


def test_findings_are_a_tuple_that_shows_each_message(program):
    findings = tgv.check(program)
    assert isinstance(findings, tuple) and findings == tuple(findings) != ()
    assert findings == tgv.draw_graph(program, None).findings
    for finding in findings:
        assert html.escape(finding.message) in findings._repr_html_()
        assert finding.message in repr(findings)


def test_a_picture_needs_no_file(program):
    report = tgv.draw_graph(program, None, view="full", inputs=X)
    assert not report.files and not list(Path().iterdir())
    written = tgv.draw_graph(program, "model.svg", view="full", inputs=X).files["svg"]
    assert pictures_in(report) == [written.read_text("utf-8")]
    with pytest.raises(tgv.TorchGraphvizError, match="path=None writes none"):
        tgv.draw_graph(program, None, formats="png")


def test_a_diff_shows_the_picture_that_it_would_write(model, program):
    difference = tgv.diff(program, models.quantize_pt2e(model, X))
    shown = pictures_in(difference)
    assert not list(Path().iterdir())
    assert shown == [tgv.write_diff(difference, "diff.svg")["svg"].read_text("utf-8")]


def test_a_tensor_is_found_by_its_name(model, program):
    graph = tgv.read(program)
    assert graph.tensor["body.weight"].shape == tuple(model.body.weight.shape)
    assert graph.op["linear_1"].module == NAME
    with pytest.raises(KeyError, match=r"Did you mean body\.weight"):
        graph.tensor["body.wieght"]
    with pytest.raises(KeyError, match="An id looks like %42"):
        graph.op[3]
    with pytest.raises(KeyError, match=r"body\.weight is the name of %\d+, %\d+"):
        tgv.read({"one": program, "other": program}).tensor["body.weight"]
