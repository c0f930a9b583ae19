"""Saves programs, alters the files, and runs the command line in a process of its own."""

import json
import os
import subprocess
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from torchgraphviz.checks import record_checks
from torchgraphviz.ir import Encoding, Values
from torchgraphviz.snapshot.writing import snapshot_text


def archive(program, path="model.pt2"):
    """`program` may be the name of a recipe."""
    import recipes  # here, so that the quick tests can use the rest without torch
    import torch

    torch.export.save(recipes.built(program) if isinstance(program, str) else program, path)
    return Path(path)


def snapshot(graph, path="model.json"):
    Path(path).write_bytes(snapshot_text(graph, record_checks(graph)).encode())
    return Path(path)


def members(path):
    with zipfile.ZipFile(path) as opened:
        return {name.partition("/")[2]: opened.read(name) for name in opened.namelist()}


def zipped(contents, path="altered.pt2", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as opened:
        for name, data in contents.items():
            opened.writestr(f"model/{name}", data)
    return Path(path)


def edited(path, edit, member="models/model.json"):
    """A copy of the archive, after `edit` has changed the parsed JSON of one member."""
    contents = members(path)
    edit(document := json.loads(contents[member]))
    return zipped({**contents, member: json.dumps(document)})


_OF_A_SNAPSHOT = "record", "unstated", "constant_methods", "float_values"


def every_field(value):
    """Plain data that also holds what `==` on a graph passes over, such as notes and stats."""
    if isinstance(value, Values):
        return every_field(value.stats)
    if isinstance(value, Encoding):
        return every_field({**asdict(value), "summary": value.summary})
    if isinstance(value, Struct):
        fields = asdict(value).items()
        return {name: every_field(each) for name, each in fields if name not in _OF_A_SNAPSHOT}
    if isinstance(value, Mapping):
        return [(name, every_field(item)) for name, item in value.items()]
    if isinstance(value, tuple | np.ndarray):
        return [
            every_field(item) for item in (value if isinstance(value, tuple) else value.tolist())
        ]
    return "nan" if value != value else value


def command_line(*arguments, prelude="", env=(), **options):
    """`prelude` is code to run before the command."""
    blocked = {name: None for name, module in sys.modules.items() if module is None}
    prelude = f"import sys; sys.modules.update({blocked})\n{prelude}"
    code = f"{prelude}\nimport runpy; runpy.run_module('torchgraphviz', run_name='__main__')"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8", **options}
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8", **dict(env)}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=environment, check=False, **options)
