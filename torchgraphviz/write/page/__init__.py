"""One offline HTML file to explore a model.

A graph, its findings and its measurement come in. The Python files turn them into one JSON record
and have Graphviz place the cards. The scripts show that record: `route.js` reads the address,
`main.js` shows the tab that it names, and each other script does the one job in its first line.
They end up in one scope, so their top-level names must differ.
"""

import base64
import hashlib
import html
import re
import zlib
from graphlib import TopologicalSorter
from importlib.resources import files

import msgspec

from torchgraphviz.ir.text import printable
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.page.drawings import drawing_records
from torchgraphviz.write.page.nodes import node_records
from torchgraphviz.write.page.records import grid_records

_STYLES = ("page", "graph", "panel", "lists")
_RECORDS_OF_JOBS = ("timed", "measured", "blame")
"""The script shows each of these unless it is null."""
_IMPORTS_AND_EXPORTS = re.compile(r"^import [^;]+;\n|^export ", re.MULTILINE)
_IMPORTED = re.compile(r'"\./(\w+\.js)";$', re.MULTILINE)


def page_text(contents: Contents) -> str:
    """Apart from the title, the program's text is in the page only as compressed data."""
    graph, findings, overlay = contents.graph, contents.findings, contents.overlay
    model = {
        "name": printable(graph.name),
        "headline": printable(contents.headline),
        "findings": [
            {name: printable(text) for name, text in vars(finding).items()} for finding in findings
        ],
        **node_records(graph, findings, overlay.figures, overlay.ms_by_id),
        **dict.fromkeys(_RECORDS_OF_JOBS),
        **overlay.page_records(),
        **grid_records(graph, overlay.figures),
        **drawing_records(graph, contents.timeout),
    }
    packed = zlib.compress(msgspec.json.encode(model))
    script = _script()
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


def _script() -> str:
    """A page opened from disk cannot import modules, so they are joined, each after its imports."""
    names = sorted(asset.name for asset in files(__name__).iterdir() if asset.name.endswith(".js"))
    sources = {name: _asset(name) for name in names}
    imports = {name: _IMPORTED.findall(source) for name, source in sources.items()}
    ordered = (sources[name] for name in TopologicalSorter(imports).static_order())
    return _IMPORTS_AND_EXPORTS.sub("", "\n".join(ordered))


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
