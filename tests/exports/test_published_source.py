"""Our files get attached to public PRs, so they hold no string or comment of the user's source."""

import base64
import json
import re
import runpy
import zlib
from pathlib import Path

import pytest
import torch
from evidence import sheets

import torchgraphviz as tgv

SCRIPT = """import torch
class Net(torch.nn.Module):
    def forward(self, x):
        {}
program = torch.export.export(Net(), (torch.ones(2),))
"""


def exported(statement):
    Path("script.py").write_text(SCRIPT.format(statement))
    return runpy.run_path(str(Path("script.py").absolute()))["program"]


def everything_written(program):
    files = tgv.draw_graph(program, formats="dot,svg,md,json,xlsx,html").files
    page = files.pop("html").read_text("utf-8")
    packed = re.search(r'<script id="data"[^>]*>([^<]*)', page)[1]
    texts = [zlib.decompress(base64.b64decode(packed)).decode(), str(sheets(files.pop("xlsx")))]
    return "".join([*texts, *(path.read_text("utf-8") for path in files.values())])


@pytest.mark.parametrize(
    ("statement", "kept"),
    [
        ('return x * len("SECRET")  # SECRET', 'return x * len("…")'),
        ("return x * len('#SECRET') + 1  # it's SECRET", 'return x * len("…") + 1'),
        (r'return x * len("a\"SECRET\\") + len("")', 'return x * len("…") + len("…")'),
        ("return x * len(f'{len(\"SECRET\")} SECRET')", 'return x * len(f"…"'),
        ('return x * len("""SECRET " SECRET " """)', "…"),
        ('return len("""one\nSECRET""") + x.sin()', "…"),
        ('return len("one\\\nSECRET") + x.sin()', "…"),
        ('return len("a\\\nSECRET") + x.sin() + len("SECRET\\\n")', "…"),
    ],
)
def test_no_output_has_them(statement, kept):
    program = exported(statement)
    torch.export.save(program, "model.pt2")
    for source in (program, "model.pt2"):
        assert tgv.read(source).ops[0].source.code == kept
        assert "SECRET" not in everything_written(source)


def test_a_baseline_that_has_them_equals_its_model_and_passes_none_on():
    line = 'return x * len("SECRET")  # SECRET'
    program = exported(line)
    snapshot = json.loads(tgv.draw_graph(program, "baseline.json").files["json"].read_bytes())
    snapshot["ops"][0]["source"][2] = line
    finding = {"rule": "invalid-value", "severity": "error", "name": "", "module": ""}
    snapshot["findings"] = [finding | {"message": "Not finite.", "source": f"script.py:4: {line}"}]
    Path("baseline.json").write_text(json.dumps(snapshot))
    assert not tgv.diff("baseline.json", program)
    assert "SECRET" not in everything_written("baseline.json")
