"""Reads our files back, and gets expected values from torch itself.

Only the functions that run a program import torch, so the quick tests can use the rest.
"""

import xml.etree.ElementTree as ET
from collections import defaultdict

import numpy as np
import openpyxl


def sheets(path):
    """Each table as a list of dicts, empty if it is left out, and Summary as a list of tuples."""
    book = openpyxl.load_workbook(path, read_only=True)
    found = defaultdict(list)
    for sheet in book:
        rows = list(sheet.iter_rows(values_only=True))
        assert len(rows) > 1, f"{sheet.title} is empty"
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
    scales = _flat(scales).astype(np.float32)
    zero_points = np.broadcast_to(_flat(0 if zero_points is None else zero_points), len(scales))
    return tuple(scales.tolist()), tuple(zero_points.tolist())


def _flat(numbers):
    return np.array(numbers.tolist() if hasattr(numbers, "tolist") else numbers, float).ravel()


def workbook_parameters(book, key="name"):
    """Pairs of a tensor's name or id and its `parameters`, for every static encoding."""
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
            found.append((row[key], parameters(row["scale"], row["zero_point"])))
        elif row["scheme"] in ("per-channel", "per-block"):
            scales, zero_points = np.array(channels[row["id"]].pop(0)).T
            assert row["count"] == len(scales)
            found.append((row[key], parameters(scales, zero_points)))
    return found


def reaching_dequantize(program, *batches):
    """The `parameters` that dequantize ops get on every one of the batches."""
    import torch

    class Watcher(torch.fx.Interpreter):
        def run_node(self, node):
            name = str(node.target) if node.op == "call_function" else ""
            if "dequantize" in name or "fake_quantize" in name:
                runs[-1].add(self.parameters_of(node))
            return super().run_node(node)

        def parameters_of(self, node):
            schema = getattr(node.target, "_schema", None) or node.target.default._schema
            values, _ = self.fetch_args_kwargs_from_env(node)
            given = dict(zip((a.name for a in schema.arguments), values, strict=False))
            scales = given.get("scale", given.get("scales"))
            return parameters(scales, given.get("zero_point", given.get("zero_points")))

    module = program.module() if isinstance(program, torch.export.ExportedProgram) else program
    runs = []
    for batch in batches:
        runs.append(set())
        with torch.no_grad():
            Watcher(module).run(*batch, enable_io_processing=False)
    return set.intersection(*runs)


def svg_text(path):
    """The lines of text that a reader sees."""
    texts = ET.parse(path).iter("{http://www.w3.org/2000/svg}text")
    return [" ".join("".join(text.itertext()).split()) for text in texts]


def svg_size(path):
    root = ET.parse(path).getroot()
    return tuple(float(root.get(side).removesuffix("pt")) for side in ("width", "height"))
