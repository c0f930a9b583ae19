"""Every example, and every code sample in the README and docs, runs."""

import re
import runpy
import shlex
from pathlib import Path

import models
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from evidence import svg_text

import torchgraphviz as tgv
from torchgraphviz.cli import main

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
pytestmark = pytest.mark.xdist_group("docs")


@pytest.fixture(scope="module")
def subject():
    """What the samples assume: a quantized model with a batch size that can vary."""

    class Model(models.Classifier):
        def forward(self, x):
            return super().forward(x)

    torch.manual_seed(0)
    model, inputs = Model().eval(), (models.images(2, 224),)
    shapes = ({0: torch.export.Dim("batch", min=1, max=64)},)
    program = models.quantize_pt2e(model, inputs, dynamic_shapes=shapes)
    float_program = torch.export.export(model, inputs, dynamic_shapes=shapes)
    names = {"program": program, "old": float_program, "new": program, "tgv": tgv}
    return names | {"float_program": float_program, "inputs": inputs, "batches": [inputs]}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run_and_links_lead_somewhere(page, subject):
    text = page.read_text("utf-8")
    for target in re.findall(r'(?:\]\(|src=")(?!http|#)([^)"#]+)', text):
        assert (page.parent / target).exists(), target
    for name, key in (("model", "program"), ("new", "program"), ("float", "float_program")):
        torch.export.save(subject[key], f"{name}.pt2")
    tgv.draw_graph(subject["program"], "baseline.json")
    np.savez("x.npz", x=subject["inputs"][0].numpy())
    np.savez("device.npz", subject["program"].module()(*subject["inputs"]).detach().numpy())
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(code, dict(subject))
        for command in re.findall(r"^(?:\$ )?torchgraphviz ([^|\n]*)", code, re.MULTILINE):
            result = CliRunner().invoke(main, shlex.split(command, comments=True))
            assert result.exit_code == 0, f"{command}\n{result.output}"


@pytest.mark.parametrize(
    ("script", "picture", "expected"),
    [
        ("demo.py", "demo.svg", "conv2d → relu"),
        ("resnet18.py", "resnet18.svg", "layer4.1 Residual"),
        ("xnnpack_lowering.py", "edge_000.svg", "convolution → relu"),
        ("qnn_wrappers.py", "qnn.svg", "FullyConnected"),
    ],
)
def test_examples(script, picture, expected):
    runpy.run_path(str(ROOT / "examples" / script))
    assert expected in svg_text(Path("out", picture))
