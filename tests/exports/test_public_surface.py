"""What outside programs rely on. Names may be added here, and never removed or reordered."""

import inspect
import itertools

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
    tgv.measure: "program inputs reference method progress",
    tgv.DrawGraphPass: "path formats options",
    DrawGraph: "filename directory py_op_wrapper_list dot_string",
}
ADDED_ARGUMENTS = {
    tgv.draw_graph: "metric measurement title names weights",
    tgv.read: "names weights",
    tgv.check: "inputs reference method names weights float16",
    tgv.diff: "inputs reference metric method",
    tgv.write_diff: "focus title",
    tgv.measure: "metric",
    DrawGraph: "names",
    tgv.verify: "path program inputs run weights method timeout ignore",
    tgv.locate: "program lower inputs method time_limit progress",
    tgv.profile: "path inputs names etdump method weights",
    tgv.blame: "program inputs reference metric top method progress",
    tgv.suggest: (
        "model quantizer inputs target_db metric target max_bytes allow lower time_limit progress"
    ),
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
ADDED_FLAGS = {
    "draw": "--title --names --weights --etdump",
    "dump": "--memory --names --weights --etdump",
    "check": "--inputs --random --reference --names --weights --float16",
    "run": "--names --weights",
    "diff": "--inputs --random --reference --metric --focus --title",
    "measure": "--metric",
    "verify": "--no-run --inputs --random --weights --json -o --ignore",
    "blame": "--inputs --random --reference --metric --json -o",
    "record": "-o -m --json --programs",
}
TENSOR_COLUMNS = (
    "id name module op graph role shape dtype bits scheme axis block count scale zero_point offset "
    "scale_min scale_max qmin qmax real_min real_max findings note"
)
COLUMNS = {
    "Activations": TENSOR_COLUMNS,
    "Weights": f"{TENSOR_COLUMNS} min max samples bytes node",
    "Layers": "id module op bits input_scale input_zero_point weight_scale_min weight_scale_max "
    "output_scale output_zero_point multiplier_max vs_median plan_entry",
    "Ports": "method role index name dtype shape scale zero_point offset",
    "Channels": "id name index scale zero_point offset",
    "Ops": "id name op module precision role inputs macs parameter_bytes graph arguments source",
    "Findings": "severity rule id name message module source",
}
REVIEW_COLUMNS = "vs_median plan_entry local_sqnr_db total_sqnr_db alone_sqnr_db"
ADDED_COLUMNS = {
    "Activations": f"stored_dtype dim_order range converted_name {REVIEW_COLUMNS}",
    "Weights": f"stored_dtype dim_order packed_bytes range spread {REVIEW_COLUMNS}",
    "Layers": f"weight_sqnr_db note graph {REVIEW_COLUMNS}",
    "Ports": "real_min real_max note",
    "Ops": "backend ms",
}


def test_exported_names():
    classes = "Difference Finding Graph Measurement Report TorchGraphvizError TorchGraphvizWarning"
    classes += " Blame Plan Verification Localization Timing Op Tensor Encoding Program"
    functions = {each.__name__ for each in SIGNATURES | ADDED_ARGUMENTS} - {"DrawGraph"}
    assert set(tgv.__all__) == {*classes.split(), *functions}


@pytest.mark.parametrize("function", SIGNATURES | ADDED_ARGUMENTS)
def test_arguments(function):
    expected = f"{SIGNATURES.get(function, '')} {ADDED_ARGUMENTS.get(function, '')}"
    assert list(inspect.signature(function).parameters) == expected.split()


@pytest.mark.parametrize("name", FLAGS | ADDED_FLAGS)
def test_flags(name):
    command = main.get_command(click.Context(main), name)
    flags = {
        flag
        for parameter in command.params
        for flag in (*parameter.opts, *parameter.secondary_opts)
    }
    assert set(FLAGS.get(name, "").split()) <= flags
    # Every command that reads a model can bind its sizes.
    assert name == "record" or {"--set", "--shape"} <= flags
    assert set(ADDED_FLAGS.get(name, "").split()) <= flags


def test_workbook_columns():
    quantized = r.convert_export(r.xnn_quantizer(is_per_channel=True), r.linear)
    book = sheets(tgv.draw_graph(export(*r.linear()), "float.xlsx").files["xlsx"])
    book |= {k: v for k, v in sheets(tgv.draw_graph(quantized).files["xlsx"]).items() if v}
    for sheet, columns in COLUMNS.items():
        assert set(book[sheet][0]) == {*columns.split(), *ADDED_COLUMNS.get(sheet, "").split()}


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


def test_two_readings_of_a_program_are_equal_and_not_unequal():
    program = r.convert_export(r.xnn_quantizer(is_per_channel=True), r.linear)

    def parts():
        graph = tgv.read(program)
        encodings = [encoding for tensor in graph.tensors for encoding in tensor.encodings]
        operands = [operand for op in graph.ops for operand in op.operands]
        return graph, *graph.ops, *graph.tensors, *graph.outputs, *operands, *encodings

    for first, second in zip(parts(), parts(), strict=True):
        assert (first == second, first != second) == (True, False)
    for first, second in itertools.product(parts(), parts()):
        assert (first == second) is not (first != second)
