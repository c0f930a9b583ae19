"""The sheets `Layers` and `Ports`, which gather in one row what lies in several of the others."""

from torchgraphviz.analysis.layers import LayerScales, largest_multiplier, layer_scales
from torchgraphviz.analysis.ports import Port, ports_of
from torchgraphviz.ir import Graph
from torchgraphviz.ir.text import encoding_text, listed, shape_text
from torchgraphviz.view.rows import integer_dtype
from torchgraphviz.write.cells import CellLink
from torchgraphviz.write.columns import (
    Column,
    Row,
    decibel_column,
    in_order,
    path_column,
    scale_column,
)
from torchgraphviz.write.sheets import Book
from torchgraphviz.write.tables import Tables, encoding_cells
from torchgraphviz.write.tensor_facts import DECIBEL_COLUMNS, PLAN_ENTRY, VS_MEDIAN

_LAYER_COLUMNS = (
    Column("id"),
    path_column("module"),
    Column("op", 18),
    Column("bits"),
    scale_column("input_scale"),
    Column("input_zero_point"),
    scale_column("weight_scale_min"),
    scale_column("weight_scale_max"),
    scale_column("output_scale", colour_scale=True),
    Column("output_zero_point"),
    Column("multiplier_max"),
    VS_MEDIAN,
    decibel_column("weight_sqnr_db", is_shaded=True),
    *DECIBEL_COLUMNS,
    PLAN_ENTRY,
    Column("note"),
    Column("graph"),
)
_PORT_COLUMNS = (
    Column("method"),
    Column("role"),
    Column("index"),
    path_column("name"),
    Column("dtype"),
    Column("shape"),
    # An application copies this number, so it shows every digit that a float32 has.
    Column("scale", digits=9),
    Column("zero_point"),
    Column("offset"),
    Column("real_min"),
    Column("real_max"),
    Column("note", 90),
)


def add_layers_sheet(book: Book, tables: Tables) -> None:
    layers = filter(None, (layer_scales(op, tables.graph) for op in tables.graph.ops))
    book.add_table("Layers", _LAYER_COLUMNS, [_layer_row(layer, tables) for layer in layers])


def _layer_row(layer: LayerScales, tables: Tables) -> Row:
    op, facts = layer.op, tables.facts
    encodings = {
        "input": layer.input_encoding,
        "weight": layer.weight_encoding,
        "output": layer.output_encoding,
    }
    link = tables.links.get(layer.output)
    cells: dict[str, object] = {
        "id": CellLink(op.id, link.sheet, link.row) if link else op.id,
        "module": op.module,
        "op": op.title,
        "bits": layer.widths,
        "plan_entry": facts.entries.of_op(op),
        "graph": op.scope,
    }
    notes = []
    for role, encoding in encodings.items():
        if encoding and encoding.summary and not encoding.is_off:
            cells |= {f"{role}_{name}": value for name, value in encoding_cells(encoding).items()}
        # Where a scale is dynamic or unreadable, its empty cell must not read as float.
        if encoding and ("weight_scale_max" if role == "weight" else f"{role}_scale") not in cells:
            notes.append(f"{role}: {encoding_text(encoding)}")
    cells["note"] = "; ".join(notes)
    if op.precision == "quantized":
        cells["multiplier_max"] = largest_multiplier(*encodings.values())
    of_output = facts.cells(layer.output, layer.output_encoding)
    of_weight = facts.cells(layer.weight.tensor, layer.weight_encoding)
    cells |= of_output
    if tables.graph.tensor[layer.weight.tensor].is_weight:
        cells["weight_sqnr_db"] = of_weight.get("local_sqnr_db")
        alone = [figures.get("alone_sqnr_db") for figures in (of_output, of_weight)]
        cells["alone_sqnr_db"] = min((sqnr for sqnr in alone if sqnr is not None), default=None)
        if layer.output_encoding is None:
            cells["vs_median"] = of_weight.get("vs_median")
    return in_order(_LAYER_COLUMNS, cells)


def add_ports_sheet(book: Book, graph: Graph) -> None:
    ports = (port for method in graph.methods for port in ports_of(graph, method))
    book.add_table("Ports", _PORT_COLUMNS, [_port_row(port) for port in ports], frozen_columns=4)


def _port_row(port: Port) -> Row:
    cells = encoding_cells(port.encoding) if port.encoding else {}
    cells |= {"method": port.method, "role": port.role, "index": port.index, "name": port.name}
    cells["note"] = _port_note(port)
    if tensor := port.tensor:
        bound = "up to " if tensor.is_bounded else ""
        shape = bound + shape_text(tensor.shape) if tensor.size is None else tensor.size
        cells |= {"dtype": tensor.dtype, "shape": shape}
    return in_order(_PORT_COLUMNS, cells)


def _port_note(port: Port) -> str:
    encoding = port.encoding
    if encoding and encoding.scheme == "per-tensor":
        if not port.is_float:
            return encoding.note
        return f"stays float here; the model itself rounds it to {integer_dtype(encoding)}"
    if any(encoding.scheme == "unreadable" for encoding in port.encodings) and not port.is_float:
        return "its scale is not stated; pass the program that was lowered as names="
    texts = listed(map(encoding_text, port.encodings))
    return f"stays float here; in the model it is {texts}" if texts and port.is_float else texts
