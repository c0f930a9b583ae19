"""Regenerates the pictures in this folder: `make pictures`."""

import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "examples"))

import models  # noqa: E402
import openpyxl  # noqa: E402
from openpyxl.worksheet.page import PageMargins  # noqa: E402

import torchgraphviz as tgv  # noqa: E402


def workbook_picture(program):
    """The first columns of the sheet Layers, as LibreOffice prints them."""
    with tempfile.TemporaryDirectory() as folder:
        path = tgv.draw_graph(program, Path(folder, "demo.xlsx")).files["xlsx"]
        book = openpyxl.load_workbook(path)
        for name in set(book.sheetnames) - {"Layers"}:
            del book[name]
        sheet = book["Layers"]
        sheet.print_area, sheet.print_options.gridLines = "A1:K5", True
        sheet.page_margins = PageMargins(0.1, 0.1, 0.1, 0.1, 0, 0)
        book.save(path)
        subprocess.run(["soffice", "--convert-to", "pdf", "--outdir", folder, path], check=True)
        crop = "-png", "-singlefile", "-r", "150", "-H", "152"
        subprocess.run(["pdftoppm", *crop, path.with_suffix(".pdf"), HERE / "workbook"], check=True)


demo = models.quantize_pt2e(*models.small_cnn())
tgv.draw_graph(demo, HERE / "demo.png")
workbook_picture(demo)
tgv.draw_graph(models.smollm2_in_int8(), HERE / "smollm2.png", title="SmolLM2-135M")
