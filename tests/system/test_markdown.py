import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import faults as f
import pytest
import recipes
import torch
from hypothesis import given
from hypothesis import strategies as st
from lxml import html
from markdown_it import MarkdownIt
from recipes import Fn
from torch import nn

from torchgraphviz import Finding, draw_graph, read, write_diff
from torchgraphviz.ir.finding import others_text
from torchgraphviz.ir.text import printable
from torchgraphviz.jobs.diff import diff
from torchgraphviz.jobs.diff.markdown import diff_markdown
from torchgraphviz.jobs.measure import measure
from torchgraphviz.write.markdown_parts import code, table, text

AWKWARD_NAMES = [
    'a"b]c[d',
    "<img src=x>|`y`",
    "end",
    "direction TB",
    "%%{init: {}}%% #35; &amp;",
    "x --> y; *z* $$q$$ @team 卷积",
    "```",
]


def rendered(markdown):
    return html.fromstring(f"<div>{MarkdownIt().enable('table').render(markdown)}</div>")


def markdown_of(program, **options):
    return draw_graph(program, "model.md", **options).files["md"].read_text(encoding="utf-8")


def assert_mermaid_accepts(*documents):
    """And that it finds the nodes and edges that we wrote, no more and no fewer."""
    charts = [rendered(d).xpath("//code[@class='language-mermaid']")[0].text for d in documents]
    script = Path(__file__).with_name("parse_mermaid.mjs")
    done = subprocess.run(["node", script], input=json.dumps(charts).encode(), capture_output=True)
    assert done.returncode == 0, f"Run npm ci first.\n{done.stderr.decode()}"
    for chart, parsed in zip(charts, json.loads(done.stdout), strict=True):
        assert "error" not in parsed, (parsed, chart)
        cards = re.findall(r"^(n\d+)[\[(]", chart, re.MULTILINE)
        assert [node for node in parsed["nodes"] if not re.fullmatch(r"f\d+_\d+", node)] == cards
        assert parsed["edges"] == len(re.findall(r"^n\d+ -->.* n\d+$", chart, re.MULTILINE)) <= 500
        assert len(chart) < 50_000


@pytest.mark.xdist_group("recipes")
def test_mermaid_accepts_every_form():
    assert_mermaid_accepts(*(markdown_of(recipes.built(name)) for name in recipes.RECIPES))


def named(names, scale):
    """A module of each name, with two ops so that it gets a frame."""

    class Block(nn.Module):
        def forward(self, x):
            return f.round_trip(f.round_trip(x.exp(), scale).sin(), scale)

    def run(m, x):
        for block in m.blocks.values():
            x = block(x)
        return x

    blocks = nn.ModuleDict({f"b{index}": Block() for index in range(len(names))})
    program = f.exported(Fn(run, blocks=blocks))
    # Export cannot trace through such names, but an archive may hold them.
    for node in program.graph.nodes:
        for key, (path, kind) in node.meta.get("nn_module_stack", {}).items():
            if path.startswith("blocks.b"):
                node.meta["nn_module_stack"][key] = names[int(path[8:])], kind
    return read(program)


def test_awkward_names_stay_text():
    old, new = named(AWKWARD_NAMES, 0.1), named(AWKWARD_NAMES, 1.0)
    documents = markdown_of(new), diff_markdown(diff(old, new))
    assert_mermaid_accepts(*documents)
    for page in map(rendered, documents):
        spans = " ".join(page.xpath("//td/code/text()"))
        assert all(name in spans for name in AWKWARD_NAMES)
        assert not page.xpath("//img | //em | //a")


@given(st.text("a `|\\*_<>[]()&#;@!~$:/\n", max_size=12))
def test_any_text_survives_a_table_cell(plain):
    page = rendered(table("ab", [[f"x{text(plain)}x", code(f"x{plain}x")]], 1, 999))
    cells = [cell.text_content().replace("\u200b", "") for cell in page.xpath("//td")]
    assert cells == [f"x{printable(plain)}x"] * 2


def test_a_large_faulty_model_fits_a_comment_and_says_what_is_left_out():
    names = [f"{'卷' * 150}{index}" for index in range(60)]
    old, new = named(names, 0.1), named(names, 1.0)
    documents = markdown_of(new), diff_markdown(diff(old, new))
    assert_mermaid_accepts(*documents)
    for document in documents:
        assert len(document.encode()) < 60_000
        first, folded = (rendered(document).xpath(f"(//table)[{n}]/tbody/tr") for n in (1, 2))
        assert len(first) == 1 and "The same at 119 more places" in document
        assert f"{119 - len(folded)} of 119 left out" in document
        in_sight = re.sub(
            "<details>.*?</details>|```mermaid.*?\n```", "", document, flags=re.DOTALL
        )
        assert len(in_sight.splitlines()) < 30


def test_a_very_wide_model_is_one_block():
    class Sum(nn.Module):
        def forward(self, parts):
            return [part.exp() for part in parts]

    document = markdown_of(torch.export.export(Sum(), ([torch.ones(1) for _ in range(150)],)))
    assert_mermaid_accepts(document)
    assert "150 like blocks" in document and "output × 150" in document


def test_the_overview_has_the_pictures_block_and_its_bars():
    def run(m, x):
        for number, layer in enumerate(m.layers):
            x = f.round_trip(layer(x), 5.0 if number == 17 else 0.01)
        return x

    layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(30)))
    document = markdown_of(torch.export.export(Fn(run, layers=layers), (torch.ones(2),)))
    assert f"{'▃' * 17}█{'▃' * 12}<br/>500× the median in layer 17" in document
    assert_mermaid_accepts(document)


def test_findings_come_first():
    files = draw_graph(f.masked_softmax(torch.finfo(torch.float32).min), "model.md").files
    page = rendered(files["md"].read_text(encoding="utf-8"))
    assert page.xpath("//h3/text()") == ["Findings"]
    assert page.xpath("//strong/text()")[0].endswith("1 error")
    assert [cell.text_content() for cell in page.xpath("//td")[:2]] == ["error", "range-blown"]


def test_the_worst_tensors_are_listed_when_measured():
    program = f.exported(f.xnnpack(f.three_layers()))
    measurement = measure(program, (f.data(16, 8),))
    worst = measurement.tensors[0]
    document = markdown_of(program, measurement=measurement)
    first = rendered(document).xpath("//td")
    assert worst.name in first[0].text_content() and "random" not in document
    assert float(first[1].text) == pytest.approx(worst.local_sqnr_db, abs=0.05)
    assert "random data" in markdown_of(program, measurement=replace(measurement, is_random=True))


def test_an_empty_diff_is_one_line():
    program = f.exported(f.three_layers())
    assert diff_markdown(diff(program, program)).splitlines()[2:] == [
        "**No differences in structure or encodings**"
    ]


def test_a_worse_output_says_where():
    def program(second):
        return f.exported(Fn(lambda m, x: f.round_trip(f.round_trip(x.sin(), 0.01).cos(), second)))

    document = diff_markdown(diff(program(0.01), program(0.2), inputs=(f.data(16, 8),)))
    assert re.search(r"Rounding error grew most in %\d+ cos, from", document)


def test_a_commands_name_is_shown_as_code():
    old, new = (f.exported(Fn(lambda m, x, s=s: f.round_trip(x.sin(), s))) for s in (0.01, 0.2))
    page = rendered(diff_markdown(diff(old, new, inputs=(f.data(16, 8),))))
    assert "blame" in page.xpath("//p/code/text()") and "`" not in page.xpath("string(//p[2])")


@pytest.mark.parametrize("stem", ["out/model", "out/a (new) <model> é"])
def test_it_shows_the_picture_beside_it_or_else_draws_one(stem):
    old, new = f.exported(f.three_layers()), f.exported(f.xnnpack(f.three_layers()))
    writers = (
        lambda formats: draw_graph(new, stem, formats=formats).files,
        lambda formats: write_diff(diff(old, new), stem, formats=formats),
    )
    for write in writers:
        for picture in ("svg", "png"):
            files = write(["md", picture])
            (source,) = rendered(files["md"].read_text("utf-8")).xpath("./p/img/@src")
            assert files["md"].parent / unquote(source) == files[picture]
        page = rendered(write(["md"])["md"].read_text("utf-8"))
        assert not page.xpath("//img") and page.xpath("./pre/code[@class='language-mermaid']")


def test_findings_without_a_place_have_no_empty_brackets():
    finding = Finding("unreadable", "warning", "", "", "", "It cannot be read.")
    assert others_text([finding] * 3) == "The same at 2 more places."
