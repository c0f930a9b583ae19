"""Every kind of workbook as LibreOffice shows it."""

import copy
import math
import subprocess
from pathlib import Path

import faults as f
import models
import openpyxl
import pytest
import recipes
from lxml import html
from saved import command_line
from tiny import Net, rounded

import torchgraphviz as tgv
from torchgraphviz.qnn import DrawGraph

pytestmark = pytest.mark.xdist_group("libreoffice")
WHOLE_SHEETS = 'pdf:calc_pdf_Export:{"SinglePageSheets":{"type":"boolean","value":"true"}}'
DIGIT, MARGINS = 0.388, 1.3
"""As shares of a line's height: a digit of Calibri, and the indent and the filter's button."""
SCRIPT = """
import faults, models
program = faults.exported(faults.with_unequal_pair(scale=2))
models.lower_to_xnnpack(program).to_executorch()
"""


def rendered(paths):
    """By file and sheet, each word that is drawn, with its top and its width in lines."""
    folder = Path(paths[0]).parent.absolute()
    profile = f"-env:UserInstallation={(folder / 'profile').as_uri()}"
    command = ["soffice", profile, "--headless", "--convert-to", WHOLE_SHEETS, "--outdir", folder]
    subprocess.run([*command, *paths], check=True, capture_output=True)
    found = {}
    for path in map(Path, paths):
        command = ["pdftotext", "-bbox", path.with_suffix(".pdf"), "-"]
        pages = html.fromstring(subprocess.check_output(command)).xpath("//page")
        for sheet, page in zip(openpyxl.load_workbook(path), pages, strict=True):
            found[path.stem, sheet.title] = sheet, [measured(word) for word in page]
    return found


def measured(word):
    """A large sheet is drawn smaller, so sizes go by the height of the line."""
    left, top, right, bottom = (float(word.get(key)) for key in ("xmin", "ymin", "xmax", "ymax"))
    return word.text, top / (bottom - top), (right - left) / (bottom - top)


def clipped_headings(sheet, words):
    """Those that are not drawn whole within their column, beside the filter's button."""
    widths = {text: width for text, top, width in words if top < 0.5}
    clipped = []
    for head in sheet[1]:
        column = sheet.column_dimensions[head.column_letter]
        needed = sum(widths.get(word, math.inf) for word in head.value.split()) + MARGINS
        if not column.hidden and needed > column.width * DIGIT:
            clipped.append(head.value)
    return clipped


def extreme_scales():
    def run(m, x):
        for scale in (26.68 / 255, 0.000603, 3e-31, 2.5e24, 123456.789):
            x = m.fc(rounded(x, scale, -128))
        return x

    return f.exported(Net(run, fc=f.dense()))


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    folder = tmp_path_factory.mktemp("books")
    model, inputs = models.llama(3)
    program = models.quantize_pt2e(model, inputs, linears_only=True)
    coarser = models.quantize_pt2e(model, inputs, linears_only=True, weight_qmin=-7, weight_qmax=7)
    models.lower_to_xnnpack(copy.deepcopy(program)).to_executorch().save(
        pte := str(folder / "m.pte")
    )
    small = f.exported(f.xnnpack(f.three_layers()))
    shown = {
        "extremes": (extreme_scales(), None),
        "measured": (program, tgv.measure(program, inputs, reference=model)),
        "blamed": (program, tgv.blame(program, inputs, metric="kl", top=3)),
        "timed": (pte, tgv.profile(pte, inputs)),
        "located": (small, tgv.locate(small, models.lower_to_xnnpack)),
    }
    for name, (source, measurement) in shown.items():
        tgv.draw_graph(source, folder / f"{name}.xlsx", measurement=measurement)
    tgv.write_diff(tgv.diff(program, coarser, inputs=inputs, reference=model), folder / "bits.xlsx")
    recalibrated = f.exported(f.xnnpack(f.three_layers(), f.data(16, 8) * 1e6, only=("a", "b")))
    tgv.write_diff(tgv.diff(small, recalibrated), folder / "scales.xlsx")
    DrawGraph("wrappers", folder, recipes.built("qnn_8a8w_wrappers"))
    (folder / "script.py").write_text(SCRIPT)
    places = [Path(models.__file__).parent, Path(f.__file__).parent]
    recording = command_line(
        "record", "-o", folder / "recorded", folder / "script.py",
        env={"PYTHONPATH": ":".join(map(str, places))},
    )  # fmt: skip
    assert recording.returncode == 0, recording.stderr
    (folder / "recorded/lowering.xlsx").rename(folder / "lowering.xlsx")
    return rendered(sorted(folder.glob("*.xlsx")))


def test_every_kind_of_sheet_is_there(books):
    names = (
        "Summary Layers Activations Weights Ports Channels Ops Findings Blocks Fallbacks Sizes "
        "Memory Error Blame Histograms Backend Structure Encodings Parameters Scales Stages "
        "Tensors Moves Hooks"
    )
    assert {sheet for _, sheet in books} == set(names.split())


def test_no_number_is_too_wide_for_its_cell(books):
    hashed = [place for place, (_, words) in books.items() if any("##" in w[0] for w in words)]
    assert not hashed


def test_no_heading_is_clipped(books):
    tables = {place: page for place, page in books.items() if page[0].auto_filter.ref}
    assert len(tables) > 60
    assert {place: cut for place, page in tables.items() if (cut := clipped_headings(*page))} == {}


def test_numbers_read_as_people_write_them(books):
    words = {word[0] for word in books["extremes", "Activations"][1]}
    assert {"26.68", "0.000603", "3.0E-31", "2.5E+24", "123457", "-128"} <= words


def test_these_tests_would_notice():
    book = openpyxl.load_workbook(tgv.draw_graph(extreme_scales(), "narrow.xlsx").files["xlsx"])
    sheet = book["Activations"]
    for head in sheet[1]:
        if head.value in ("zero_point", "real_max"):
            sheet.column_dimensions[head.column_letter].width = 5
    book.save("narrow.xlsx")
    page = rendered(["narrow.xlsx"])["narrow", "Activations"]
    assert {"zero_point", "real_max"} <= set(clipped_headings(*page))
    assert any("##" in word[0] for word in page[1])
