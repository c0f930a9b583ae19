"""ExecuTorch's export of a language model under `record --programs`, and its kernels."""

import json
import subprocess
import sys
from pathlib import Path

import pte_recipes as r
import pytest
import torch
from evidence import svg_text
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
from tiny import Net
from torch.export import export

import torchgraphviz as tgv

pytestmark = pytest.mark.xdist_group("llm")
SCRIPT = Path(__file__).parents[1] / "scripts" / "export_two_llms.py"
PROGRAMS = {"float_cache": "stages/program.pt2", "int8_cache": "stages/program-2.pt2"}
STEPS = [
    (torch.tensor([tokens]), {"input_pos": torch.tensor([start])})
    for start, tokens in ((0, [1]), (1, [7, 20, 5]), (4, [9]), (5, [33]))
]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llm")
    line = [sys.executable, "-m", "torchgraphviz", "record", "--programs", "--json", "-o", "stages"]
    done = subprocess.run([*line, SCRIPT], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder, json.loads(done.stdout.splitlines()[-1])


def alarms(findings):
    return [(f.rule, f.name) for f in findings if f.severity != "info"]


def test_two_exports_are_two_lowerings_with_a_program_each(recorded):
    _, summary = recorded
    assert (summary["programs"], summary["warnings"]) == (["program.pt2", "program-2.pt2"], [])
    assert len({each["model"] for each in summary["lowerings"]}) == len(summary["lowerings"]) == 2
    assert [each["first_finding"] for each in summary["lowerings"]] == [None, None]


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_file_passes_with_no_alarm(recorded, name):
    path, program = recorded[0] / f"{name}.pte", recorded[0] / PROGRAMS[name]
    for batches in (None, STEPS):
        result = tgv.verify(path, program, batches)
        assert (result.outcome, alarms(result.findings)) == ("passed", [])
    (note,) = result.not_checked
    assert "constant methods" in note and "get_max_seq_len" in note
    assert alarms(tgv.check(path)) == alarms(tgv.check(program)) == []


def test_the_etrecord_is_read_and_cannot_be_run(recorded):
    result = tgv.verify(recorded[0] / "float_cache.pte", recorded[0] / "etrecord.bin")
    assert (result.outcome, alarms(result.findings)) == ("inconclusive", [])
    assert "is an ETRecord" in result.doubts[-1] and result.weights_compared > 5


def test_another_rope_fails_at_both_tables_and_at_the_first_step_that_shows_it(recorded):
    program = torch.export.load(recorded[0] / PROGRAMS["float_cache"])
    for name, table in (program.state_dict | program.constants).items():
        if "freqs" in name:
            table.data[1:] = table.data[1:].roll(1, 1)
    result = tgv.verify(recorded[0] / "float_cache.pte", program, STEPS)
    assert alarms(result.findings)[:2] == [
        ("weight-differs", "rope.freqs_cos"),
        ("weight-differs", "rope.freqs_sin"),
    ]
    departure = result.findings[2]
    assert (departure.message[:10], departure.module[:23]) == (
        "On batch 1",
        "layers.0.attention.rope",
    )


def test_another_kind_of_cache_is_another_program(recorded):
    result = tgv.verify(recorded[0] / "int8_cache.pte", recorded[0] / PROGRAMS["float_cache"])
    assert ("other-program", "") in alarms(result.findings)


def test_caches_have_their_names_and_scales_and_have_not_fallen_back(recorded):
    path, names = recorded[0] / "int8_cache.pte", recorded[0] / PROGRAMS["int8_cache"]
    graph = tgv.read(path, names=names, sizes={"tokens": (1, 1)})
    states = {t.name.rpartition(".")[2]: t for t in graph.tensors if t.role == "state"}
    assert {t.module for t in states.values()} == {"layers.0.attention.SDPA.kv_cache"}
    for name in ("k_cache", "v_cache"):
        assert [(e.scheme, e.dtype) for e in states[name].encodings] == [("dynamic", "int8")]
    (attention,) = (op for op in graph.ops if op.family == "attention")
    assert attention.precision == "quantized"
    text = svg_text(
        tgv.draw_graph(path, "model.svg", names=names, focus="tok_embeddings").files["svg"]
    )
    assert any(line.startswith("embedding_byte 96 → 64") for line in text)
    # Its kernel is meant to run there, so it is not in the orange of a slow fallback.
    assert "not delegated" in text and "#bc4c00" not in Path("model.svg").read_text("utf-8")


def test_attention_that_reads_its_cache_before_the_update_fails():
    def program(is_late):
        def run(m, x):
            if not is_late:
                torch.ops.llama.update_cache(x, m.cache, 0)
            y = torch.ops.llama.custom_sdpa(x, m.cache, m.cache, 0, None, 0.0, True)
            if is_late:
                torch.ops.llama.update_cache(x, m.cache, 0)
            return y

        return export(Net(run, cache=torch.zeros(1, 4, 2, 8)), (torch.randn(1, 1, 2, 8),))

    path = r.shipped(program(False), (), []).save()
    for form in (lambda each: each, lambda each: each.run_decompositions({})):
        assert tgv.verify(path, form(program(False))).passed
        assert "after 1 update" in tgv.verify(path, form(program(True))).findings[0].message


def test_quantized_attention_has_its_scales():
    def run(m, q):
        numbers = (m.z, m.s) * 3
        return torch.ops.llama.custom_quantized_sdpa(q, m.k, m.k, 0, None, 0, True, None, *numbers)

    keys = torch.ones(1, 16, 2, 8, dtype=torch.int8)
    model = Net(run, k=keys, z=keys[..., :1] * 0, s=torch.full((1, 16, 2, 1), torch.nan))
    program = export(model, (keys.clone(),))
    assert ("invalid-scale", "k") in alarms(tgv.check(program))
    assert [op.precision for op in tgv.read(program).ops] == ["quantized"]


@pytest.mark.parametrize(
    "name", ["_embedding_4bit", "_embedding_3bit", "_linear_8bit_act_4bit_weight"]
)
def test_torchaos_low_bit_kernels_are_layers_with_one_unreadable_weight(name):
    """The Linux wheel lacks these kernels, so their schemas are declared here."""
    library = torch.library.Library("torchao", "FRAGMENT")
    if is_linear := "linear" in name:
        library.define(f"{name}(Tensor x, Tensor packed_weights, int g, int n, int k) -> Tensor")
    else:
        library.define(
            f"{name}(Tensor packed_weight_qvals, int num_embeddings, int embedding_dim, "
            "Tensor weight_scales, Tensor weight_zeros, Tensor indices) -> Tensor"
        )
    library.impl(name, lambda *_: torch.empty(3, 32, device="meta"), "Meta")
    op, packed = getattr(torch.ops.torchao, name), torch.ones(192, dtype=torch.int8)
    if is_linear:
        program = export(Net(lambda m, x: op(x, m.w, 32, 32, 32), w=packed), (torch.ones(3, 32),))
    else:
        parts = {"w": packed, "s": torch.ones(8, 1), "z": torch.zeros(8, 1, dtype=torch.int8)}
        program = export(Net(lambda m, i: op(m.w, 8, 32, m.s, m.z, i), **parts), (torch.arange(3),))
    assert [op.precision for op in tgv.read(program).ops] == ["quantized"]
    assert alarms(tgv.check(program)) == [("unreadable", "w")]
