"""Models for the tests of the HTML page, and ways to read the page."""

import functools
import shutil
from collections import OrderedDict
from urllib.parse import parse_qsl

import numpy as np
import openpyxl
import recipes
import torch
import torch.ao.quantization.fx._decomposed  # registers the Q and DQ ops
from torch import nn
from torch.export import export

FLAGS = [
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
QUANTIZED = torch.ops.quantized_decomposed


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        widened_marker = self.up(x).relu()
        return x + self.down(widened_marker)


def tower():
    torch.manual_seed(0)
    blocks = nn.Sequential(*(Block() for _ in range(6)))
    model = nn.Sequential(OrderedDict(blocks=blocks, head=nn.Linear(8, 3)))
    return model.eval(), (torch.randn(4, 8),)


@functools.cache
def quantized_tower():
    return recipes.convert_export(recipes.xnn_quantizer(is_per_channel=True), tower)


def weight_scales(program, layer):
    """Those of the program's nth linear, from its own DQ node."""
    linear = [n for n in program.graph.nodes if n.target == torch.ops.aten.linear.default][layer]
    name = program.graph_signature.inputs_to_buffers[linear.args[1].args[1].name]
    return program.state_dict[name].numpy()


def with_scales(scales, zero_points=None):
    """A linear layer whose weight has exactly these scales."""
    count = len(scales)
    zeros = torch.zeros(count, dtype=torch.int64) if zero_points is None else zero_points

    def forward(m, x):
        weight = QUANTIZED.dequantize_per_channel(m.w, m.s, m.z, 0, -127, 127, torch.int8)
        return nn.functional.linear(x, weight)

    weight = torch.full((count, 2), 127, dtype=torch.int8)
    return export(recipes.Fn(forward, w=weight, s=scales, z=zeros), (torch.ones(1, 2),))


def chain(length):
    sines = recipes.Fn(lambda _, x: functools.reduce(lambda y, _: y.sin(), range(length), x))
    return export(sines, (torch.ones(1),))


def launch(playwright):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "These tests need Chromium on PATH."
    return playwright.chromium.launch(executable_path=chromium, args=FLAGS)


def sheet_rows(report, name):
    header, *rows = openpyxl.load_workbook(report.files["xlsx"])[name].values
    return [dict(zip(header, row, strict=True)) for row in rows]


def go_to(page, fragment):
    """Returns once the page has shown it."""
    page.evaluate(
        """fragment => new Promise(done => {
            addEventListener("hashchange", () => done(), {once: true});
            location.hash = fragment;
        })""",
        fragment,
    )


def facts(locator):
    return locator.evaluate(
        """element => Object.fromEntries([...element.querySelectorAll("dt")].map(
            term => [term.textContent, term.nextSibling.textContent]))"""
    )


def tensor_facts(page, id):
    return facts(page.locator(f'#panel .tensor[data-id="{id}"]').first)


def ends(text):
    numbers = [np.float32(number) for number in text.split(" … ")]
    return numbers[0], numbers[-1]


def card(page, text):
    return page.locator(".card", has=page.locator(".head", has_text=text))


def column(page, name):
    """Of the table on screen."""
    table = page.locator("table:visible")
    index = table.locator("th").all_text_contents().index(name)
    return [
        text.strip() for text in table.locator(f"td:nth-child({index + 1})").all_text_contents()
    ]


def seen_text(cell):
    """With `…` for each part of a path that is left out. It must fit its cell."""
    assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    return cell.evaluate(
        """cell => [...cell.childNodes].map(
            node => node.className === "cut" ? "…" : node.textContent).join("")"""
    )


def filtered(page, text, name="name"):
    page.locator("#filter").fill(text)
    return column(page, name)


def status(page):
    return page.locator(".status:visible")


def search(page, text):
    page.locator("#search").fill(text)
    page.keyboard.press("Enter")


def address(page):
    return dict(parse_qsl(page.evaluate("location.hash")[1:]))


def is_inside(inner, outer):
    """Whether one element is wholly within another's box, as opposed to the window's."""
    box, view = inner.bounding_box(), outer.bounding_box()
    return all(
        view[start] - 1 <= box[start] and box[start] + box[size] <= view[start] + view[size] + 1
        for start, size in (("x", "width"), ("y", "height"))
    )


def reading(page, index):
    page.locator("figure input").fill(str(index))
    return page.locator("figure output").text_content()
