"""Small .pte files from pte_recipes.py, read with torch blocked: whole, cut and fuzzed."""

import os
import random
import re
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

import openpyxl
import pytest
from click.testing import CliRunner

import torchgraphviz as tgv
from torchgraphviz.cli import main
from torchgraphviz.errors import OptionError, ReadError

FILES = Path(__file__).parents[1] / "files" / "pte"
EVERY_FILE = sorted(FILES.glob("*.pt[ed]"))
each_file = pytest.mark.parametrize("path", EVERY_FILE, ids=lambda path: path.name)


def read(name, **options):
    return tgv.read(FILES / f"{name}.pte", **options)


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def layers(graph):
    return [op for op in graph.ops if op.family in ("convolution", "linear", "matmul")]


@each_file
def test_each_file_draws_and_its_parts_add_up(path):
    report = tgv.draw_graph(path, "model", formats=["svg", "xlsx", "json"])
    header, *rows = openpyxl.load_workbook("model.xlsx")["Sizes"].values
    own = [row for row in rows if row[header.index("file")] == path.name]
    assert sum(row[header.index("bytes")] for row in own) == path.stat().st_size
    assert not [finding for finding in report.findings if finding.severity == "error"]
    again = tgv.read("model.json")
    assert (again.parts, again.memory) == (report.graph.parts, report.graph.memory)
    assert not tgv.diff("model.json", path)


@pytest.mark.parametrize("name", ["xnnpack_cnn", "portable_cnn", "vulkan_cnn"])
def test_every_backend_has_the_programs_scales(name):
    """All three were lowered from the program of the snapshot."""
    program, graph = tgv.read(FILES / "xnnpack_cnn.json"), read(name)
    for theirs, ours in zip(layers(program), layers(graph), strict=True):
        for role in ("input", "weight"):
            wanted, found = theirs.operand(role).encoding, ours.operand(role).encoding
            assert found.summary.digest == wanted.summary.digest
    # A snapshot has no weights, so it can fail a file but never pass one.
    result = tgv.verify(FILES / f"{name}.pte", program)
    assert (result.outcome, result.findings) == ("inconclusive", ())
    assert "Give the program itself" in result.doubts[-1]


@pytest.mark.parametrize("name", ["tosa_cnn", "cortex_m_cnn"])
def test_scales_that_are_not_in_the_file_are_unreadable(name):
    graph = read(name)
    assert [op.operand("weight").encoding.scheme for op in layers(graph)] == ["unreadable"] * 3
    assert graph.tensors[0].encodings[0].scheme == "per-tensor"
    assert [f.severity for f in tgv.check(graph) if f.rule == "unreadable"] == ["info"]


def test_layouts_are_each_backends_own():
    assert read("cortex_m_cnn").tensors[0].dim_order == (0, 2, 3, 1)
    graph = read("xnnpack_cnn")
    first = layers(graph)[0]
    assert graph.tensor[first.results[0]].shape == (1, 6, 6, 8)
    assert graph.tensor[first.operand("weight").tensor].shape == (8, 3, 3, 4)
    assert (first.arguments["min"], first.arguments["max"]) == (0, float("inf"))


def test_a_fused_relu_is_on_its_card():
    tgv.draw_graph(FILES / "xnnpack_cnn.pte", "model.dot")
    assert Path("model.dot").read_text("utf-8").count("0…inf") == 1


@pytest.mark.parametrize("name", ["vulkan_cnn", "tosa_cnn", "cortex_m_cnn"])
def test_every_backends_layers_get_their_names(name):
    """TOSA runs the head as a convolution."""
    graph = read(name, names=FILES / "xnnpack_cnn.json")
    assert [op.module for op in layers(graph)] == ["block.conv", "block.depthwise", "head"]


def test_branches_and_loops_come_back_from_their_jumps():
    graph = read("portable_control_flow")
    computing = (op for op in graph.ops if op.family in ("sin", "cos", "tanh"))
    places = {op.family: graph.scope[op.scope].label for op in computing}
    assert places == {"sin": "cond true", "cos": "cond false", "tanh": "loop body"}


def test_an_unknown_backend_is_one_card():
    graph = read("opaque")
    (scope,) = (scope for scope in graph.scopes if scope.backend)
    assert (scope.backend, scope.size) == ("CompiledBackend", 200)
    assert scope.compile_specs == (("target", "npu-2"), ("level", "0x03000000"))
    call = graph.op[scope.caller]
    assert [graph.tensor[each.tensor].shape for each in call.operands] == [(3, 2)]
    assert [graph.tensor[id].shape for id in call.results] == [(3, 2), (2,)]


def test_waste_is_flagged():
    found = {finding.rule: finding.message for finding in tgv.check(FILES / "wasteful.pte")}
    assert f"The same {64 * 64 * 4:,} bytes are stored again" in found["stored-twice"]
    assert f"{64 * 64:,} bytes for {64 * 64 // 2:,}" in found["stored-wide"]
    for name in ("xnnpack_blocks", "portable_embedding", "portable_cnn"):
        assert not [f for f in tgv.check(FILES / f"{name}.pte") if f.rule.startswith("stored")]


def test_the_memory_plan_is_dumped_and_charted():
    printed = run("dump", FILES / "xnnpack_cnn.pte", "--memory").stdout
    # Only the float32 input [1, 4, 6, 6] and output [1, 5] are planned.
    assert f"At most {4 * 36 * 4 + 5 * 4} are alive" in printed
    assert "A delegate's own memory is not in the plan" in printed
    assert "only a .pte has one" in run("dump", FILES / "xnnpack_cnn.json", "--memory").stderr
    tgv.draw_graph(FILES / "portable_cnn.pte", "model.xlsx")
    book = openpyxl.load_workbook("model.xlsx")
    header = next(book["Memory"].values)
    assert header[:8] == ("id", "name", "graph", "arena", "address", "bytes", "first", "last")
    assert [len(book[name]._charts) for name in ("Sizes", "Memory")] == [2, 1]


def test_names_from_another_model_are_refused():
    assert "block.conv.weight" in str(read("xnnpack_cnn", names=FILES / "xnnpack_cnn.json"))
    for other in ("xnnpack_blocks", "portable_embedding", "opaque"):
        with pytest.raises(OptionError, match="names are from another model"):
            read(other, names=FILES / "xnnpack_cnn.json")


def test_a_ptd_is_found_by_its_keys():
    shutil.copy(FILES / "portable_external.pte", "model.pte")
    with pytest.raises(ReadError, match=r"data of 'up\.weight' in a \.ptd.*--weights"):
        tgv.read("model.pte")
    assert run("dump", "model.pte", "--weights", FILES / "portable_external.ptd").exit_code == 0
    data = (FILES / "portable_external.ptd").read_bytes()
    Path("any.ptd").write_bytes(data[:-1])
    with pytest.raises(ReadError, match=r"any\.ptd is damaged or cut short"):
        tgv.read("model.pte")
    Path("any.ptd").write_bytes(data)
    shutil.copy(FILES / "xnnpack_external.ptd", "another.ptd")
    assert {part.file for part in tgv.read("model.pte").parts} == {"model.pte", "any.ptd"}
    Path("retrained.ptd").write_bytes(data)
    with pytest.raises(ReadError, match=r"any\.ptd and retrained\.ptd both hold"):
        tgv.read("model.pte")
    with pytest.raises(ReadError, match=r"model\.pte is not a \.ptd"):
        tgv.read("model.pte", weights="model.pte")


@pytest.mark.parametrize("output", ["xnnpack_external.pte", "xnnpack_external.ptd", "names.json"])
def test_verify_writes_over_no_input(output):
    for path in FILES.glob("xnnpack_external.*"):
        shutil.copy(path, path.name)
    shutil.copy(FILES / "xnnpack_cnn.json", "names.json")
    before = Path(output).read_bytes()
    result = run("verify", "xnnpack_external.pte", "names.json", "-o", output)
    assert (result.exit_code, Path(output).read_bytes()) == (2, before)
    assert "is an input of this job" in result.stderr


def test_a_file_that_changes_leaves_its_weights_unread():
    shutil.copy(FILES / "xnnpack_cnn.pte", "model.pte")
    graph = tgv.read("model.pte")
    Path("model.pte").write_bytes(b"")
    with pytest.warns(tgv.TorchGraphvizWarning, match="has changed"):
        assert graph.tensor[layers(graph)[0].operand("weight").tensor].values.load() is None


@each_file
def test_a_cut_file_gets_one_line(path):
    data = path.read_bytes()
    shutil.copy(FILES / "portable_external.ptd", "beside.ptd")
    for length in (8, 20, 50, len(data) // 2, len(data) - 8):
        Path(path.name).write_bytes(data[:length])
        result = run("check", path.name)
        assert result.exit_code == 2
        assert re.fullmatch(
            rf"error: {path.name} is .*Copy or download it again.*\n", result.stderr
        )


def test_a_small_file_cannot_ask_for_endless_work():
    """A method has 20,000 values, which are all one list of 20,000 numbers."""
    count = 20_000

    def table(*offsets):
        """A vtable, and the start of its table."""
        size = 4 + 2 * len(offsets)
        return struct.pack(f"<{2 + len(offsets)}Hi", size, 12, *offsets, size)

    program = table(0, 4) + struct.pack("<3I", 4, 1, 4 + 12)
    plan = table(0, 0, 4, 0) + struct.pack("<2I", 4, count)
    values = b"".join(struct.pack("<I", 4 * (count - index) + 8) for index in range(count))
    int_list = 7
    value = table(4, 8) + struct.pack("<2I", int_list, 4 + 8)
    items = table(4, 0) + struct.pack("<2I", 4, count) + bytes(8 * count)
    head = struct.pack("<I4s", 8 + 8, b"ET12")
    Path("model.pte").write_bytes(head + program + plan + values + value + items)
    with pytest.raises(ReadError, match="more items than it has bytes"):
        tgv.read("model.pte")


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 1, 2, 8])):
        # Most of a flatbuffer is small numbers, so the bytes after zeros are the telling ones.
        place = chance.randrange(8, len(data) - 4)
        while chance.random() < 0.9 and data[place + 1 : place + 3] != b"\0\0":
            place = chance.randrange(8, len(data) - 4)
        if chance.random() < 0.6:
            data[place] = (data[place] + chance.choice([-8, -4, -1, 1, 2, 4, 8, 128])) % 256
        else:
            number = chance.choice([0, 1, 2, 64, 2**16, 2**31 - 1, 2**31, 2**32 - 1])
            struct.pack_into("<I", data, place & ~3, number)
    return data


def fuzz(seed, seconds):
    """Only a ReadError is a pass, or else a graph that can be checked, listed and verified."""
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    for path in FILES.glob("*.ptd"):
        shutil.copy(path, path.name)
    originals = {path: tgv.read(path) for path in EVERY_FILE}
    deadline, case = time.process_time() + seconds, seed
    while time.process_time() < deadline:
        chance = random.Random(case := case + 1)
        path = chance.choice(EVERY_FILE)
        Path("damaged").write_bytes(damaged(path.read_bytes(), chance))
        print(case, path.name, flush=True)
        try:
            graph = tgv.read("damaged")
        except ReadError as error:
            assert "\n" not in str(error)
            continue
        own = (part for part in graph.parts if part.file == "damaged")
        assert sum(part.bytes for part in own) == path.stat().st_size
        tgv.check(graph), str(graph), [tensor.stats for tensor in graph.tensors]
        if path.suffix == ".pte":
            tgv.verify("damaged", originals[path], run=False)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
def test_fuzzing_under_a_memory_cap():
    seconds = float(os.environ.get("FUZZ_SECONDS", "6"))
    code = f"import runpy; runpy.run_path({__file__!r})['fuzz'](0, {seconds})"
    result = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        timeout=20 * seconds,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
    )
    assert result.returncode == 0, f"{result.stdout.splitlines()[-1:]}\n{result.stderr}"
    assert len(result.stdout.splitlines()) > 50
