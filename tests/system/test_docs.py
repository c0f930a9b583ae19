"""Every example, and every code sample in the README and docs, runs."""

import copy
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
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

import torchgraphviz as tgv
from torchgraphviz.cli import main

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
TUTORIAL = ROOT / "docs" / "tutorial.md"
pytestmark = pytest.mark.xdist_group("docs")


@pytest.fixture(scope="module")
def subject():
    """What the samples assume: a quantized model with a batch size that can vary."""

    class Model(models.Classifier):
        def forward(self, x):
            return super().forward(x)

    torch.manual_seed(0)
    model, inputs = Model().eval(), (models.images(2, 224),)
    shapes = ({0: torch.export.Dim("batch", min=1, max=8)},)
    program = models.quantize_pt2e(model, inputs, dynamic_shapes=shapes)
    float_program = torch.export.export(model, inputs, dynamic_shapes=shapes)
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    names = {"program": program, "old": float_program, "new": program, "tgv": tgv, "torch": torch}
    names |= {"model": model, "quantizer": xnnpack.XNNPACKQuantizer().set_global(config)}
    return names | {"float_program": float_program, "inputs": inputs, "batches": [inputs]}


def run_samples(page, names):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    for language, code in blocks:
        if language == "python":
            exec(code, names)
        for command in re.findall(r"^(?:\$ )?torchgraphviz ([^|\n]*)", code, re.MULTILINE):
            result = CliRunner().invoke(main, shlex.split(command, comments=True))
            assert result.exit_code == 0, f"{command}\n{result.output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r'(?:\]\(|src=")(?!http)([^)"#]*)#?([^)"]*)', page.read_text("utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{name}#{anchor}"


@pytest.mark.parametrize("page", [p for p in PAGES if p != TUTORIAL], ids=lambda page: page.name)
def test_samples_run(page, subject):
    for name, key in (("model", "program"), ("new", "program"), ("float", "float_program")):
        torch.export.save(subject[key], f"{name}.pt2")
    tgv.draw_graph(subject["program"], "baseline.json")
    np.savez("x.npz", x=subject["inputs"][0].numpy())
    np.savez("device.npz", subject["program"].module()(*subject["inputs"]).detach().numpy())
    if page.name in ("pte.md", "time.md"):
        lowered = models.lower_to_xnnpack(copy.deepcopy(subject["program"]), generate_etrecord=True)
        final = lowered.to_executorch()
        final.save("model.pte")
        final.get_etrecord().save("model.etrecord")
    # A sample may quantize the model in place.
    run_samples(page, subject | {"model": copy.deepcopy(subject["model"])})


def test_the_tutorial_goes_as_it_says():
    names = {}
    run_samples(TUTORIAL, names)
    assert names["report"].findings[0].rule == "range-blown"
    assert names["found"].tensors[0].cause_kind == "mask"
    assert names["plan"].reached
    assert names["verified"].passed and names["verified"].outputs
    assert "Better" in Path("out/pr.md").read_text("utf-8")
    with torch.no_grad():
        expected, broken, fixed = (
            names[key].module()(*names["batches"][-1])
            for key in ("float_program", "broken", "fixed")
        )
    assert torch.cosine_similarity(broken, expected).mean() < 0.8
    assert torch.cosine_similarity(fixed, expected).mean() > 0.95


@pytest.mark.parametrize(
    ("script", "picture", "expected"),
    [
        ("demo.py", "demo.svg", "stem"),
        ("resnet18.py", "resnet18.svg", "Residual × 8"),
        ("xnnpack_lowering.py", "edge_000.svg", "stem"),
        ("qnn_wrappers.py", "qnn.svg", "aten_linear_default"),
    ],
)
def test_examples(script, picture, expected):
    runpy.run_path(str(ROOT / "examples" / script))
    assert expected in svg_text(Path("out", picture))
