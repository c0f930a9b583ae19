"""What outside programs rely on. Names may be added here, and never removed or reordered."""

import inspect

import click
import pytest
import recipes as r
from evidence import sheets
from torch.export import export

import torchgraphviz as tgv
from torchgraphviz.cli import main
from torchgraphviz.qnn import DrawGraph

SIGNATURES = {
    tgv.draw_graph: (
        "program path formats view focus sizes channels ignore timeout inputs reference method"
    ),
    tgv.read: "program sizes",
    tgv.check: "program ignore sizes",
    tgv.diff: "old new tolerance sizes",
    tgv.write_diff: "difference path formats",
    tgv.extract: "program ids inputs",
    tgv.measure: "program batches reference method progress",
    tgv.DrawGraphPass: "path formats options",
    DrawGraph: "filename directory py_op_wrapper_list dot_string",
}
FLAGS = {
    "draw": "-o -f --view --focus --channels --ignore --timeout",
    "dump": "--focus --cost",
    "check": "--json --fail-on --ignore",
    "diff": "--json -o -f --tolerance",
    "extract": "-o",
    "run": "--inputs --random --range --node -o --expect --profile",
    "measure": "--inputs --random --range --reference --json -o",
}
TENSOR_COLUMNS = (
    "id name module op graph role shape dtype bits scheme axis block count scale zero_point offset "
    "scale_min scale_max qmin qmax real_min real_max findings note"
)
COLUMNS = {
    "Activations": TENSOR_COLUMNS,
    "Weights": f"{TENSOR_COLUMNS} min max samples bytes node",
    "Channels": "id name index scale zero_point offset",
    "Ops": "id name op module precision role inputs macs parameter_bytes graph arguments source",
    "Findings": "severity rule id name message module source",
}


def test_exported_names():
    classes = "Difference Finding Graph Measurement Report TorchGraphvizError TorchGraphvizWarning"
    functions = {each.__name__ for each in SIGNATURES} - {"DrawGraph"}
    assert set(tgv.__all__) == {*classes.split(), *functions}


@pytest.mark.parametrize("function", SIGNATURES)
def test_arguments(function):
    assert list(inspect.signature(function).parameters) == SIGNATURES[function].split()


@pytest.mark.parametrize("name", FLAGS)
def test_flags(name):
    command = main.get_command(click.Context(main), name)
    flags = {flag for parameter in command.params for flag in parameter.opts}
    assert {*FLAGS[name].split(), "--set", "--shape"} <= flags


def test_workbook_columns():
    quantized = r.convert_export(r.xnn_quantizer(is_per_channel=True), r.linear)
    book = sheets(tgv.draw_graph(export(*r.linear()), "float.xlsx").files["xlsx"])
    book |= {k: v for k, v in sheets(tgv.draw_graph(quantized).files["xlsx"]).items() if v}
    for sheet, columns in COLUMNS.items():
        assert set(book[sheet][0]) == set(columns.split())


def test_attributes_of_a_graph():
    graph = tgv.read(r.convert_export(r.xnn_quantizer(), r.linear))
    tensor = next(tensor for tensor in graph.tensors if tensor.encodings)
    for holder, names in (
        (graph, "name ops tensors op tensor"),
        (graph.ops[0], "id name target module source arguments results precision"),
        (tensor, "id name module role dtype shape encodings is_folded"),
        (tensor.encodings[0], "scheme dtype bits qmin qmax axis block note scales zero_points"),
    ):
        assert set(names.split()) <= set(dir(holder))
