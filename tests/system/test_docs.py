"""Every example, and every code sample in the README and the reference, runs."""

import copy
import inspect
import re
import runpy
import sys
from pathlib import Path

import click
import models
import numpy as np
import pytest
import torch
from evidence import svg_text
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

import torchgraphviz as tgv
from torchgraphviz.cli import main

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "docs"))

import samples  # noqa: E402

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = sorted({*ROOT.glob("*.md"), *MANUAL})
REFERENCE = [page for page in PAGES if page.parent.name != "guides"]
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


def links(page):
    return re.findall(r'(?:\]\(|src=")(?!http)([^)"#]*)#?([^)"]*)', page.read_text("utf-8"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for name, anchor in links(page):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{name}#{anchor}"


@pytest.mark.parametrize("page", REFERENCE, ids=lambda page: page.name)
def test_samples_run_and_print_what_is_shown(page, subject):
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
    pairs = samples.run(page, subject | {"model": copy.deepcopy(subject["model"])})
    # Times may be anything.
    samples.assert_printed(pairs, tolerance=1 if page.name == "time.md" else 0.1)


def test_the_manual_keeps_to_its_length():
    assert sum(len(page.read_text("utf-8").split()) for page in MANUAL) <= 18_000


def test_every_page_and_picture_is_linked():
    linked = {(page.parent / name).resolve() for page in MANUAL for name, _ in links(page)}
    assert {*ROOT.glob("docs/**/*.md"), *ROOT.glob("docs/**/*.png")} <= linked


def test_the_readme_shows_the_three_outputs_before_any_list():
    top = re.split(r"(?m)^(?:[-|]|1\.) ", (ROOT / "README.md").read_text("utf-8"))[0]
    assert re.findall(r"(\w+)\.png[\")]", top)[-2:] == ["workbook", "comment"]
    assert "docs/smollm2.png" in top and "make demo" in top and "make test" in top


def test_every_public_name_argument_and_option_is_in_the_manual():
    text = " ".join(page.read_text("utf-8") for page in MANUAL)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    functions = filter(inspect.isfunction, (getattr(tgv, name) for name in tgv.__all__))
    names = {*tgv.__all__, *(name for f in functions for name in inspect.signature(f).parameters)}
    context = click.Context(main)
    for name in main.list_commands(context):
        options = main.get_command(context, name).params
        # Either spelling of an option will do.
        spellings = ([*o.opts, *o.secondary_opts] for o in options if isinstance(o, click.Option))
        names |= {name, *("|".join(each) for each in spellings)}
    assert not {name for name in names if not re.search(rf"(?<![\w-])({name})(?![\w-])", code)}


@pytest.mark.parametrize(
    ("shown", "printed", "expected"),
    [
        ("%7 SQNR 4.3 dB  1,024 B", "%7 SQNR 4.4 dB 1,030 B", True),
        ("SQNR -0.0 dB", "SQNR 0.0 dB", True),
        ("Better: 4.3 dB […]", "Better: 4.4 dB, 2 warnings", True),
        ("Better: 4.3 dB", "Better: 4.3 dB, 2 warnings", False),
        ("Better: 4.3 dB […]", "Worse: 4.3 dB", False),
        ("SQNR 4.3 dB", "SQNR 14.3 dB", False),
        ("KL 0.001", "KL 0.002", False),
        ("%7 int8", "%7 int4", False),
    ],
)
def test_shown_output_may_differ_only_in_its_last_digits(shown, printed, expected):
    assert samples.is_like(shown, printed, 0.1) is expected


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
