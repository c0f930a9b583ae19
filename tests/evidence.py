"""Reads our files back, and gets expected values from torch itself."""

import xml.etree.ElementTree as ET
from collections import defaultdict

import numpy as np
import openpyxl
import torch


def sheets(path):
    """Each table as a list of dicts, and Summary as a list of tuples."""
    book = openpyxl.load_workbook(path, read_only=True)
    found = {}
    for sheet in book:
        rows = list(sheet.iter_rows(values_only=True))
        padded = (row + (None,) * len(rows[0]) for row in rows[1:])
        is_table = sheet.title != "Summary"
        found[sheet.title] = (
            [dict(zip(rows[0], r, strict=False)) for r in padded] if is_table else rows
        )
    book.close()
    return found


def tensor_rows(book):
    return book["Activations"] + book["Weights"]


def row_named(book, name):
    (row,) = [row for row in tensor_rows(book) if row["name"] == name]
    return row


def parameters(scales, zero_points):
    """Scales as float32 with their zero points, in a form that can be put in a set."""
    scales = torch.as_tensor(scales).detach().float().flatten()
    zero_points = torch.as_tensor(0 if zero_points is None else zero_points).flatten()
    return tuple(scales.tolist()), tuple(zero_points.double().expand(len(scales)).tolist())


def workbook_parameters(book):
    """Pairs of a tensor's name and its `parameters`, for every static encoding."""
    channels = defaultdict(list)
    for row in book["Channels"]:
        assert row["offset"] == -row["zero_point"]
        if row["index"] == 0:
            channels[row["id"]].append([])
        channels[row["id"]][-1].append((row["scale"], row["zero_point"]))
    found = []
    for row in tensor_rows(book):
        if row["scheme"] == "per-tensor":
            assert row["offset"] == -row["zero_point"]
            found.append((row["name"], parameters(row["scale"], row["zero_point"])))
        elif row["scheme"] in ("per-channel", "per-block"):
            scales, zero_points = np.array(channels[row["id"]].pop(0)).T
            assert row["count"] == len(scales)
            found.append((row["name"], parameters(scales, zero_points)))
    return found


class _Watcher(torch.fx.Interpreter):
    def __init__(self, module):
        super().__init__(module)
        self.seen = set()

    def call_function(self, target, args, kwargs):
        if "dequantize" in str(target) or "fake_quantize" in str(target):
            schema = getattr(target, "_schema", None) or target.default._schema
            given = dict(zip((a.name for a in schema.arguments), args, strict=False))
            scales = given.get("scale", given.get("scales"))
            self.seen.add(parameters(scales, given.get("zero_point", given.get("zero_points"))))
        return super().call_function(target, args, kwargs)


def reaching_dequantize(program, *batches):
    """The `parameters` that dequantize ops get on every one of the batches."""
    module = program.module() if isinstance(program, torch.export.ExportedProgram) else program
    runs = []
    for batch in batches:
        watcher = _Watcher(module)
        with torch.no_grad():
            watcher.run(*batch, enable_io_processing=False)
        runs.append(watcher.seen)
    return set.intersection(*runs)


def svg_text(path):
    """The lines of text that a reader sees."""
    texts = ET.parse(path).iter("{http://www.w3.org/2000/svg}text")
    return [" ".join("".join(text.itertext()).split()) for text in texts]


def svg_size(path):
    root = ET.parse(path).getroot()
    return tuple(float(root.get(side).removesuffix("pt")) for side in ("width", "height"))
