"""What the picture shows, and how it is laid out."""

import errno
import os
import re
import shutil
import sys
from functools import cache
from pathlib import Path

import models
import pytest
import recipes as r
import torch
import torch.ao.quantization.fx._decomposed
from evidence import sheets, svg_size, svg_text
from recipes import Fn
from torch import nn
from torch.export import export

import torchgraphviz as tgv

qd = torch.ops.quantized_decomposed


@cache
def cnn():
    return models.quantize_pt2e(*models.small_cnn())


@cache
def llama():
    return tgv.read(models.quantize_pt2e(*models.llama(6), linears_only=True))


@cache
def chain(length):
    graph = torch.fx.Graph()
    value = graph.placeholder("x")
    for index in range(length):
        value = graph.call_function((torch.sin, torch.cos, torch.tanh)[index**2 % 7 % 3], (value,))
    graph.output(value)
    return torch.fx.GraphModule(nn.Module(), graph)


class Block(nn.Module):
    def __init__(self, scale, limit=127):
        super().__init__()
        self.fc, self.scale, self.range = nn.Linear(4, 4), scale, (-limit - 1, limit, torch.int8)

    def forward(self, x):
        q = qd.quantize_per_tensor(self.fc(x).sin().cos(), self.scale, 0, *self.range)
        return qd.dequantize_per_tensor(q, self.scale, 0, *self.range).tanh() + x


def blocks(*layers):
    return export(nn.Sequential(*layers), (torch.ones(1, 4),))


def text_of(program, **options):
    return svg_text(tgv.draw_graph(program, "graph.svg", **options).files["svg"])


def fake_dot(script):
    """Puts a `dot` on PATH that misbehaves as the script says, and otherwise runs the real one."""
    real = shutil.which("dot")
    Path("bin").mkdir()
    Path("bin/dot").write_text(
        f"#!{sys.executable}\nimport os, sys, time\nsource = open('graph.dot').read()\n{script}\n"
        f"os.execv({real!r}, [{real!r}, *sys.argv[1:]])\n"
    )
    Path("bin/dot").chmod(0o755)
    return f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}"


def break_the_bundled_library(monkeypatch):
    Path("broken").mkdir()
    Path("broken/pygraphviz.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(Path("broken").absolute()))


def test_cards_hold_weights_and_scales_and_hide_q_dq():
    quantize = next(n for n in cnn().graph.nodes if n.target == qd.quantize_per_tensor.default)
    text = text_of(cnn())
    assert f"int8 s {quantize.args[1]:.4g} zp {quantize.args[2]}" in text
    assert {"stem", "conv1", "Classifier"} <= set(text)
    full = text_of(cnn(), view="full")
    assert any(line.startswith("int8 [16, 3, 3, 3] per-channel(0) s ") for line in full)
    assert {"stem", "add → relu", "block Residual"} <= set(full)
    assert not any("quantize_" in line or "assert" in line for line in text)
    assert "dequantize_per_channel" in text_of(cnn(), view="raw")


def test_float_ops_differ_by_more_than_colour():
    source = tgv.draw_graph(cnn(), "graph.dot").files["dot"].read_text()
    dashed = [line for line in source.splitlines() if 'dashed"' in line]
    assert [re.search(r">\s*(\w+)", line)[1] for line in dashed] == ["softmax"]


def test_the_same_graph_gives_the_same_dot():
    again = models.quantize_pt2e(*models.small_cnn())
    first, second = (
        tgv.draw_graph(p, f"{n}.dot").files["dot"] for n, p in enumerate((cnn(), again))
    )
    assert first.read_bytes() == second.read_bytes()
    assert str(Path(models.__file__).parent) not in first.read_text()


def test_a_module_called_twice_gets_a_frame_for_each_call():
    shared = nn.Sequential(nn.Tanh(), nn.Sigmoid())
    model = Fn(lambda m, x: m.shared(m.shared(x).sin()), shared=shared)
    assert text_of(export(model, (torch.ones(1),)), view="full").count("shared Sequential") == 2


@pytest.mark.parametrize("engine", ["dot", "pygraphviz"])
def test_both_engines_draw_every_format(engine, monkeypatch):
    program = cnn()
    if engine == "pygraphviz":
        monkeypatch.setenv("PATH", "")
    assert bool(shutil.which("dot")) == (engine == "dot")
    files = tgv.draw_graph(program, formats=["svg", "png", "pdf"]).files
    assert "stem" in svg_text(files["svg"])
    assert files["png"].read_bytes().startswith(b"\x89PNG")
    assert files["pdf"].read_bytes().startswith(b"%PDF")
    with pytest.warns(tgv.TorchGraphvizWarning, match="longer than"):
        files = tgv.draw_graph(program, formats=["svg", "png"], timeout=1e-4).files
    assert "coarsest view" in " ".join(svg_text(files["svg"]))
    assert files["png"].read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("script", ["sys.exit('Error: no plugins')", "sys.exit(0)"])
def test_the_bundled_library_draws_if_dot_fails(script, monkeypatch):
    monkeypatch.setenv("PATH", fake_dot(script))
    assert {"conv1", "stem"} <= set(text_of(cnn()))


def test_a_dot_that_hangs_still_ends_in_a_picture(monkeypatch):
    monkeypatch.setenv("PATH", fake_dot("time.sleep(600)"))
    with pytest.warns(tgv.TorchGraphvizWarning, match="coarsest view"):
        assert "output" in text_of(cnn(), timeout=0.5)


def test_a_failed_layout_still_gives_the_workbook_and_the_dot(monkeypatch):
    Path("graph.svg").write_text("earlier")
    break_the_bundled_library(monkeypatch)
    monkeypatch.setenv("PATH", fake_dot("open('graph.svg', 'w'); sys.exit('Error: out of memory')"))
    with pytest.warns(tgv.TorchGraphvizWarning, match=r"out of memory.*graph\.dot"):
        files = tgv.draw_graph(cnn()).files
    assert "conv2d" in files["dot"].read_text()
    assert sheets(files["xlsx"])["Weights"]
    assert "svg" not in files
    assert Path("graph.svg").read_text() == "earlier"


def test_the_workbook_is_written_while_graphviz_runs(monkeypatch):
    """This `dot` ends only once the workbook is there."""
    break_the_bundled_library(monkeypatch)
    workbook = str(Path("graph.xlsx").absolute())
    monkeypatch.setenv("PATH", fake_dot(f"while not os.path.exists({workbook!r}): time.sleep(0.1)"))
    assert "conv1" in svg_text(tgv.draw_graph(cnn()).files["svg"])


def test_a_workbook_that_cannot_be_written_is_not_blamed_on_graphviz(monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shutil, "copyfileobj", full_disk)
    Path("graph.svg").write_text("earlier")
    with pytest.raises(tgv.TorchGraphvizError, match=r"graph\.xlsx.*No space left"):
        tgv.draw_graph(cnn())
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"graph.svg": "earlier"}


def test_trouble_with_clusters_is_retried_without_them(monkeypatch):
    break_the_bundled_library(monkeypatch)
    monkeypatch.setenv("PATH", fake_dot("if 'cluster' in source: sys.exit('trouble in init_rank')"))
    assert "add → relu" in text_of(cnn(), view="full")


def test_a_timeout_falls_back_to_a_folded_view(monkeypatch):
    graph = llama()
    monkeypatch.setenv("PATH", fake_dot("if '× 6' not in source: time.sleep(600)"))
    with pytest.warns(tgv.TorchGraphvizWarning, match="folded view"):
        assert "folded view" in " ".join(text_of(graph, view="full", timeout=5))


def test_a_5000_op_chain():
    report = tgv.draw_graph(chain(5000))
    width, height = svg_size(report.files["svg"])
    assert width <= 700
    assert height <= 2600
    assert len(sheets(report.files["xlsx"])["Ops"]) == 5000


def test_a_long_full_view_is_laid_out_in_parts_with_every_op():
    text = text_of(chain(700), view="full")
    assert {f"%{n}" for n in range(1, 701)} <= set(text)
    assert any(line.startswith("part 2 of") for line in text)


def test_a_shrunk_png_comes_with_a_warning():
    rows = Fn(lambda m, x: [x + n for n in range(220)])
    with pytest.warns(tgv.TorchGraphvizWarning, match="shrunk"):
        tgv.draw_graph(export(rows, (torch.ones(1, 1, 1, 1, 1, 1, 1, 1),)), "wide.png", view="full")


def test_a_language_model_is_one_block_and_focus_opens_any():
    report = tgv.draw_graph(llama())
    assert {"layers.0 … 5", "LlamaDecoderLayer × 6"} <= set(svg_text(report.files["svg"]))
    opened = text_of(llama(), focus="layers.1")
    assert sum(line.startswith("linear ") for line in opened) == 7
    assert "from add" in opened
    assert any(line.startswith("to ") for line in opened)
    assert (
        sum(row["scheme"] == "per-channel" for row in sheets(report.files["xlsx"])["Weights"]) == 43
    )


def test_a_tensor_without_an_arrow_is_named_after_the_op_that_makes_it():
    graph = llama()
    text = text_of(graph, view="full")
    named = {text[n + 1] for n, line in enumerate(text) if line == "also reads"}
    pairs = {pair for line in named for pair in re.findall(r"(%\d+) ([a-z_]+)", line)}
    assert {name for _, name in pairs} >= {"rotary_emb", "expand"}
    for id, name in pairs:
        assert name in (graph.op[id].title, graph.op[id].module.rpartition(".")[2])


@pytest.mark.parametrize("has_modules", [True, False])
def test_a_block_with_another_width_is_named(has_modules):
    program = blocks(*(Block(0.01 * (n + 1), 7 if n == 30 else 127) for n in range(60)))
    for node in () if has_modules else program.graph.nodes:
        node.meta.pop("nn_module_stack", None)
    assert "int4 in block 30" in text_of(program)


@pytest.mark.parametrize(
    ("focus", "expected"),
    [
        ("layers.3.mlp", "silu"),
        ("layers.*.q_proj", "linear"),
        ("rotary", "cos"),
        ("apply_rotary_pos_emb", "mul"),
        ("embedding", "embedding"),
        ("model.lm_head.weight", "linear"),
    ],
)
def test_focus_finds_by_path_glob_type_name_and_source(focus, expected):
    text = text_of(llama(), focus=focus)
    words = " ".join(text).split()
    assert expected in words
    assert "scaled_dot_product_attention" not in words or focus == "apply_rotary_pos_emb"


def test_focus_takes_an_id_in_any_spelling_and_suggests_near_matches():
    op = next(op for op in llama().ops if op.name == "silu_2")
    first, *others = (text_of(llama(), focus=key)[3:] for key in (op.id, op.id[1:], int(op.id[1:])))
    assert "act_fn" in first
    assert all(set(first) - set(other) <= set(first[:3]) for other in others)
    with pytest.raises(tgv.TorchGraphvizError, match=r"Did you mean.*self_attn"):
        text_of(llama(), focus="self_atn")
    with pytest.raises(tgv.TorchGraphvizError, match="Ids run from %0"):
        text_of(llama(), focus="%99999")


def test_a_report_shows_itself_in_a_notebook():
    page = tgv.draw_graph(export(*r.linear()))._repr_html_()
    assert "0 of 1 compute op quantized" in page
    assert "max-width:100%" in page
    assert "data:image/svg+xml" in page


def test_a_layer_with_a_float_weight_is_float_even_between_q_and_dq():
    def run(m, x):
        for layer in (lambda same: same, m.fc):
            q = qd.quantize_per_tensor(layer(x), 0.5, 0, -128, 127, torch.int8)
            x = qd.dequantize_per_tensor(q, 0.5, 0, -128, 127, torch.int8)
        return x

    report = tgv.draw_graph(export(Fn(run, fc=nn.Linear(2, 2)), (torch.ones(1, 2),)), formats=[])
    assert report.headline == "0 of 1 compute op quantized · 1 warning"
