"""One offline HTML file to explore a model."""

import base64
import hashlib
import html
import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files

from torchgraphviz.ir.finding import Finding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.measurement import Measurement
from torchgraphviz.ir.text import printable
from torchgraphviz.write.page.drawings import drawing_records
from torchgraphviz.write.page.nodes import node_records

# In the order in which they need each other while loading.
_SCRIPTS = (
    "dom",
    "model",
    "route",
    "colours",
    "viewport",
    "graph",
    "plot",
    "findings",
    "panel",
    "table",
    "search",
    "main",
)
_STYLES = ("page", "graph", "panel")
_IMPORTS_AND_EXPORTS = re.compile(r"^import [^;]+;\n|^export ", re.MULTILINE)


def page_text(
    graph: Graph,
    findings: Sequence[Finding],
    measurement: Measurement | None,
    headline: str,
    timeout: float,
) -> str:
    """Apart from the title, the program's text is in the page only as compressed data."""
    model = {
        "name": printable(graph.name),
        "headline": printable(headline),
        "findings": [asdict(finding) for finding in findings],
        **node_records(graph, findings, measurement),
        **drawing_records(graph, timeout),
    }
    packed = zlib.compress(json.dumps(model, separators=(",", ":"), allow_nan=False).encode())
    # A page opened from disk cannot import modules, so they are joined into one.
    script = _IMPORTS_AND_EXPORTS.sub("", "\n".join(_asset(f"{name}.js") for name in _SCRIPTS))
    style = "\n".join(_asset(f"{name}.css") for name in _STYLES)
    policy = f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}"
    parts = {
        "title": f"<title>{html.escape(printable(graph.name))}</title>",
        "policy": f'<meta http-equiv="Content-Security-Policy" content="{policy}; img-src data:">',
        "style": f"<style>{style}</style>",
        "data": f'<script id="data" type="text/plain">{base64.b64encode(packed).decode()}</script>',
        "script": f'<script type="module">{script}</script>',
    }
    return re.sub(r"<!-- (\w+) -->", lambda slot: parts[slot[1]], _asset("page.html"))


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
