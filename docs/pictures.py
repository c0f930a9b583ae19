"""Regenerates the pictures in this folder: `make pictures`. Name guides to make only theirs.

It needs what `make test` does, with LibreOffice and Chromium, and also poppler.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "examples"))

import models  # noqa: E402
import numpy as np  # noqa: E402
import openpyxl  # noqa: E402
import samples  # noqa: E402
from markdown_it import MarkdownIt  # noqa: E402
from openpyxl.worksheet.page import PageMargins  # noqa: E402
from playwright.sync_api import sync_playwright  # noqa: E402

import torchgraphviz as tgv  # noqa: E402

COMMENT_STYLE = """<!doctype html><style>
body { font: 14px/1.5 sans-serif; width: 780px; margin: 1px; padding: 0 16px; color: #1f2328;
       border: 1px solid #d1d9e0; border-radius: 6px }
code { background: #eff1f3; border-radius: 4px; padding: 1px 4px; font-size: 12px }
td, th { border: 1px solid #d1d9e0; padding: 4px 10px } table { border-collapse: collapse }
</style>"""


def keep_page(pdf, target):
    """Its first page, without the white at the right and the bottom."""
    render = ["pdftoppm", "-singlefile", "-r", "130"]
    grey = subprocess.check_output([*render, "-gray", pdf])
    width, height = map(int, grey.split(maxsplit=3)[1:3])
    pixels = np.frombuffer(grey[-width * height :], np.uint8).reshape(height, width)
    bottom, right = (str(each.max() + 12) for each in np.nonzero(pixels < 255))
    crop = "-W", right, "-H", bottom
    subprocess.run([*render, "-png", *crop, pdf, target.with_suffix("")], check=True)


def keep_sheet(path, name, target, rows, columns):
    """The first rows of some columns of a sheet, as LibreOffice prints them."""
    book = openpyxl.load_workbook(path)
    for other in set(book.sheetnames) - {name}:
        del book[other]
    sheet = book[name]
    widths = {}
    for each in sheet.column_dimensions.values():
        widths |= dict.fromkeys(range(each.min, each.max + 1), each.width)
    sheet.column_dimensions.clear()
    for cell in sheet[1]:
        dimension = sheet.column_dimensions[cell.column_letter]
        dimension.width, dimension.hidden = widths.get(cell.column, 12), cell.value not in columns
        if cell.value in columns:
            sheet.print_area = f"A1:{cell.column_letter}{rows + 1}"
    sheet._charts.clear()
    for row in range(2, rows + 2):
        sheet.row_dimensions[row].height = 15
    sheet.print_options.gridLines = True
    sheet.page_margins = PageMargins(0.1, 0.1, 0.1, 0.1, 0, 0)
    book.save("sheet.xlsx")
    subprocess.run(["soffice", "--convert-to", "pdf", "sheet.xlsx"], check=True)
    keep_page("sheet.pdf", target)


def keep_comment(path, target):
    """A diff's Markdown down to its picture, as a browser shows it."""
    text = Path(path).read_text("utf-8").partition("![")[0]
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium") or shutil.which("chromium-browser")
        page = playwright.chromium.launch(executable_path=chromium).new_page(
            device_scale_factor=1.25
        )
        page.set_content(COMMENT_STYLE + MarkdownIt().enable("table").render(text))
        page.locator("body").screenshot(path=target)


def readme():
    demo = models.quantize_pt2e(*models.small_cnn())
    files = tgv.draw_graph(demo, formats=["png", "xlsx"]).files
    shutil.copy(files["png"], HERE / "demo.png")
    columns = "id module op bits input_scale input_zero_point weight_scale_min weight_scale_max"
    columns += " output_scale output_zero_point multiplier_max"
    keep_sheet(files["xlsx"], "Layers", HERE / "workbook.png", 4, columns.split())
    tgv.draw_graph(models.smollm2_in_int8(), HERE / "smollm2.png", title="SmolLM2-135M")


def guide(name):
    """A guide shows each PNG that its samples write, under the same name."""
    folder = samples.GUIDES
    samples.run(folder / f"{name}.md", {})
    for path in Path("out").glob("*.png"):
        shutil.copy(path, folder / path.name)
    if name == "review":
        keep_comment("out/pr.md", folder / "comment.png")
    elif name == "qualcomm":
        columns = ["rank", "name", "alone_sqnr_db", "cause_kind", "plan_entry"]
        keep_sheet("out/narrow.xlsx", "Blame", folder / "blame.png", 4, columns)
    elif name == "microcontroller":
        columns = ["method", "role", "index", "name", "dtype", "shape", "scale", "zero_point"]
        keep_sheet("out/small.xlsx", "Ports", folder / "ports.png", 2, columns)


for name in sys.argv[1:] or ["README", *sorted(page.stem for page in samples.GUIDES.glob("*.md"))]:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        readme() if name == "README" else guide(name)
        os.chdir(HERE)
