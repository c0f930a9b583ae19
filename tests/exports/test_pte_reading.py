"""Our reading of a .pte, against ExecuTorch's schemas, its deserializer and the live program."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import openpyxl
import pte_recipes as r
import pytest
import torch
import yaml
from evidence import sheets
from pte_evidence import PACKAGE, compare_xnnpack_scales, deserialized

import torchgraphviz as tgv
from torchgraphviz.readers.pte.flatbuffer import schemas
from torchgraphviz.readers.pte.values import argument_names

pytestmark = pytest.mark.xdist_group("pte")
FILES = Path(__file__).parents[1] / "files" / "pte"
SCHEMAS = {
    "program": ["schema/scalar_type.fbs", "schema/program.fbs"],
    "data": ["schema/scalar_type.fbs", "extension/flat_tensor/serialize/flat_tensor.fbs"],
    "xnnpack": ["backends/xnnpack/serialization/schema.fbs"],
    "vulkan": ["backends/vulkan/serialization/schema.fbs"],
    "etdump": ["devtools/etdump/scalar_type.fbs", "devtools/etdump/etdump_schema_flatcc.fbs"],
    "qnn": ["backends/qualcomm/serialization/qc_compiler_spec.fbs"],
    "tosa": ["backends/arm/tosa/schemas/tosa_1.1.fbs"],
}
SCALARS = {"byte": "i8", "ubyte": "u8", "uint8": "u8", "short": "i16", "ushort": "u16"}
SCALARS |= {"int": "i32", "int32": "i32", "uint": "u32", "uint32": "u32", "long": "i64"}
SCALARS |= {"int64": "i64", "ulong": "u64", "uint64": "u64", "float": "f32", "double": "f64"}


@pytest.mark.parametrize("name", SCHEMAS)
def test_our_field_table_is_executorchs(name):
    text = re.sub("//.*", "", "".join((PACKAGE / file).read_text() for file in SCHEMAS[name]))
    found = re.findall(r"(table|enum|union)\s+(\w+)\s*(?::\s*(\w+))?\s*\{(.*?)\}", text, re.DOTALL)
    theirs, ours = {each[1]: each for each in found}, schemas()[name]
    for union, members in ours.unions.items():
        given = re.findall(r"(\w+)(?:\s*:\s*(\w+))?", theirs[union][3])
        # Each version only adds members at the end, and our table has those of the newest.
        assert members[: len(given)] == [(member, table or member) for member, table in given]
        for _, table in members[: len(given)]:
            assert table in ours.tables or not theirs[table][3].strip()
    for enum, (stored, members) in ours.enums.items():
        number, numbered = -1, {}
        for member, value in re.findall(r"(\w+)\s*(?:=\s*(\d+))?", theirs[enum][3]):
            number = int(value) if value else number + 1
            numbered[number] = member
        assert stored == SCALARS[theirs[enum][2]]
        assert numbered.items() <= members.items()
    for table, fields in ours.tables.items():
        if "Target" in table and table not in theirs:
            continue  # ExecuTorch 1.6 is the first to compile for several chips.
        slot, slots = -1, {}
        pattern = r"(\w+)\s*:\s*(\[?)(?:\w+\.)?(\w+)(\]?)\s*(?:=\s*([\w-]+))?[^;]*;"
        for field, opening, type, closing, default in re.findall(pattern, theirs[table][3]):
            slot += 2 if theirs.get(type, [""])[0] == "union" else 1
            slots[field] = slot, opening + SCALARS.get(type, type) + closing, default
        known = {key: f for key, f in fields.items() if key != "target_options" or key in slots}
        assert known.items() <= slots.items(), table


@pytest.mark.parametrize("library", ["portable/functions.yaml", "quantized/quantized.yaml"])
def test_every_kernel_has_its_argument_names(library):
    for entry in yaml.safe_load((PACKAGE / "kernels" / library).read_text()):
        if "func" in entry:
            schema = torch._C.parse_schema(entry["func"])
        else:
            name, _, overload = entry["op"].partition(".")
            schema = getattr(getattr(torch.ops.aten, name), overload or "default")._schema
        if not schema.name.startswith("et_copy"):  # these only move a tensor between devices
            names = [argument.name for argument in schema.arguments if not argument.is_out]
            op = schema.name.replace("::", ".") if "::" in schema.name else f"aten.{schema.name}"
            target = f"{op}.{schema.overload_name or 'default'}"
            assert list(argument_names(target, len(names))) == names


@pytest.mark.parametrize("name", ["xnnpack_cnn", "xnnpack_blocks"])
def test_xnnpacks_scales_are_those_that_flatc_finds(name):
    path = r.RECIPES[name]().save()
    assert compare_xnnpack_scales(path, tgv.read(path)) > 40


@pytest.mark.parametrize("name", ["portable_cnn", "cortex_m_cnn", "initial_state", "wasteful"])
def test_the_memory_plan_is_the_deserializers(name):
    (plan,) = deserialized(FILES / f"{name}.pte").program.execution_plan
    graph = tgv.read(FILES / f"{name}.pte")
    assert [arena.bytes for arena in graph.memory.arenas] == plan.non_const_buffer_sizes[1:]
    slots = {(slot.first, slot.address): slot for slot in graph.memory.slots}
    for position, instruction in enumerate(plan.chains[0].instructions):
        for tensor in (plan.values[index].val for index in instruction.instr_args.args):
            if place := getattr(tensor, "allocation_info", None):
                here = [s for s in slots.values() if s.address == place.memory_offset]
                (slot,) = (s for s in here if s.first <= position <= s.last)
                ours = graph.tensor[slot.tensor]
                assert np.prod(ours.shape) == np.prod(tensor.sizes)
                assert (slot.arena, slot.bytes) == (place.memory_id, ours.nbytes)


def test_a_portable_file_reads_as_its_live_program_does():
    shipped = r.portable_cnn()

    def described(graph):
        return [
            (
                op.kind,
                [each.encoding for each in op.operands],
                tensor.shape,
                tensor.encodings,
            )
            for op in graph.ops
            if op.is_shown and (tensor := graph.tensor[op.results[0]])
        ]

    assert described(tgv.read(shipped.save())) == described(tgv.read(shipped.manager))


@pytest.mark.parametrize("source", ["etrecord", "pt2", "live"])
def test_names_come_back(source):
    shipped = r.xnnpack_cnn()
    shipped.manager.get_etrecord().save("model.etrecord")
    torch.export.save(shipped.program, "model.pt2")
    names = shipped.program if source == "live" else f"model.{source}"
    graph = tgv.read(shipped.save(), names=names)
    ops = [op for op in graph.ops if op.role == "compute"]
    assert [(op.title, op.module) for op in ops] == [
        ("Conv2d", "block.conv"),
        ("DepthwiseConv2d", "block.depthwise"),
        ("Add", "block"),
        ("MaxPooling2d", "pool"),
        ("FullyConnected", "head"),
    ]
    assert ops[2].source.code == "return self.depthwise(y) + y"
    for op in (ops[0], ops[1], ops[4]):
        for role in ("weight", "bias"):
            assert graph.tensor[op.operand(role).tensor].name == f"{op.module}.{role}"


def test_the_names_that_we_make_up_pair_nothing():
    """Lowering drops the unused sum, so the file's `add_1` is the program's `add_2`."""

    def run(m, x):
        _ = x + 1
        for norm in m.norms:
            x = norm(x + x.sin())
        return x

    norms = torch.nn.ModuleList(torch.nn.LayerNorm(8) for _ in range(3))
    for norm in norms:
        norm.weight.data.normal_()
    inputs = (torch.randn(2, 8),)
    model = torch.nn.Sequential(r.Net(run, norms=norms))
    shipped = r.shipped(torch.export.export(model, inputs), inputs, [])
    graph = tgv.read(shipped.save(), names=shipped.program)
    modules = [op.module for op in graph.ops if op.family == "layer_norm"]
    assert modules == ["0.norms.0", "0.norms.1", "0.norms.2"]
    assert tgv.verify("model.pte", shipped.program).passed


def test_sizes_hold_the_bytes_of_each_weight():
    shipped = r.xnnpack_blocks()
    tgv.draw_graph(shipped.save(), "model.xlsx", names=shipped.program)
    header, *rows = openpyxl.load_workbook("model.xlsx")["Sizes"].values
    sizes = Counter()
    for row in (dict(zip(header, row, strict=False)) for row in rows):
        sizes[row["kind"], row["module"]] += row["bytes"]
    assert sum(sizes.values()) == len(shipped.manager.buffer)
    # Half a byte for each value, a float32 bias, and a bfloat16 scale for each 32 values.
    assert sizes["weights", "up"] == 32 * 64 // 2 + 32 * 4
    assert sizes["scales", "up"] == 32 * 64 // 32 * 2


def test_a_live_program_lists_its_fallbacks():
    tgv.draw_graph(r.xnnpack_float().manager, "model.xlsx")
    book = sheets("model.xlsx")
    (row,) = book["Fallbacks"]
    assert {"id", "op", "module", "reason", "source"} <= row.keys()
    assert (row["op"], row["reason"]) == ("cumsum", "none was recorded")
    assert "pte_recipes.py" in row["source"] and "Sizes" not in book


def test_the_listing_has_each_lines_method_and_the_constant_ones():
    from executorch.exir import to_edge

    modules = {"first": torch.nn.ReLU(), "second": torch.nn.Tanh()}
    programs = {name: torch.export.export(m, (torch.ones(2),)) for name, m in modules.items()}
    to_edge(programs, constant_methods={"get_size": 64}).to_executorch().save("two.pte")
    *rows, note = (line.split() for line in str(tgv.read("two.pte")).splitlines())
    assert {row[1]: row[-1] for row in rows[2::2]} == {"relu": "first", "tanh": "second"}
    assert note == ["get_size()", "returns", "64"]
