"""The cards of the default picture, which give names and scales, and no shapes."""

from collections.abc import Sequence

from msgspec.structs import replace

from torchgraphviz.ir import Graph, Op, Operand, Tensor, id_order
from torchgraphviz.ir.families import LAYERS, LAYOUT, NORMS, SOFTMAXES
from torchgraphviz.ir.flow import upstream
from torchgraphviz.ir.text import counted, listed, shortened
from torchgraphviz.view import rows as words
from torchgraphviz.view.cards import (
    capped,
    head_of,
    kind_of,
    main_op,
    tooltip_of,
)
from torchgraphviz.view.layers import layer_text
from torchgraphviz.view.paths import is_within
from torchgraphviz.view.picture import Card
from torchgraphviz.view.rows import Row
from torchgraphviz.view.units import Unit, called_function

_MOST_SCALES = 3
_TELLING = LAYERS | SOFTMAXES | {"attention"}


def earns_a_card(unit: Unit, graph: Graph) -> bool:
    """The rest are pills."""
    op = unit.ops[0]
    is_opaque = op.precision == "unknown" or op.role == "mismatch"
    operands = (operand for op in unit.ops for operand in op.operands)
    constants = (graph.tensor[operand.tensor] for operand in operands if operand.encoding)
    has_weight = unit.is_layer or any(
        tensor.is_stored and tensor.role != "state" for tensor in constants
    )
    return has_weight or is_opaque or unit.has_own_scale(graph)


def brief_card(
    units: Sequence[Unit], name: str, graph: Graph, is_pill: bool, shows_inputs: bool
) -> Card:
    """For one unit, or for a run of them that is closed. `name` is that of their module.

    With `shows_inputs` a layer gives its input's scale too, since no other card will.
    """
    ops = [op for unit in units for op in unit.ops]
    card = Card(units[0].key, kind_of(ops), "", "", (), tooltip=tooltip_of(ops, graph))
    if len(units) > 1 and any(unit.is_layer for unit in units):
        return _closed_card(card, units, name, graph)
    title, what = _head(units, name, graph, is_pill)
    rows = [*_side_rows(units, graph), *(row for op in ops for row in words.op_rows(op, graph))]
    if is_pill:
        return replace(card, title=title, subtitle=what, rows=capped(rows), shape="pill")
    if ops[0].role == "mismatch":
        rows += words.mismatch_rows(ops[0], graph)
    else:
        read = [row for op in ops for row in words.read_rows(op, graph, shows_inputs)]
        rows += dict.fromkeys(row for row in read if len(units) == 1 or row[0] == "W")
        inner = [encoding for unit in units[:-1] for encoding in unit.scales(graph)]
        if len(inner) == 1:
            rows.append(("inside", words.brief_text(inner[0])))
        else:
            rows += words.range_rows("inside", inner)
        rows += scale_rows("out", units[-1:], graph)
    id = ops[0].id if units[0].is_layer else ops[-1].id
    return replace(card, title=title, subtitle=f"{what}  {id}".strip(), rows=capped(rows))


def _closed_card(card: Card, units: Sequence[Unit], name: str, graph: Graph) -> Card:
    layers = [unit.ops[0] for unit in units if unit.is_layer]
    ids = sorted((op.id for unit in units for op in unit.ops), key=id_order)
    weights = [unit.weight for unit in units if unit.weight]
    rows = [
        *words.range_rows("W", (weight.encoding for weight in weights if weight.encoding)),
        *words.range_rows("out", (encoding for unit in units for encoding in unit.scales(graph))),
    ]
    if graph.stage == "wrappers":
        name = " … ".join(dict.fromkeys([layers[0].name, layers[-1].name]))
    title = shortened(name or listed(dict.fromkeys(op.title for op in layers), 2), 60)
    holds = (
        layer_text(layers[0], graph, bool(name)) if len(layers) == 1 else f"{len(layers)} layers"
    )
    subtitle = f"{holds}  {ids[0]}..{ids[-1]}"
    return replace(card, title=title, subtitle=subtitle, rows=capped(rows), is_folded=True)


def _head(units: Sequence[Unit], name: str, graph: Graph, is_pill: bool) -> tuple[str, str]:
    """A few ops say best by their own names what they are. Many need a function's or a class's."""
    ops = [op for unit in units for op in unit.ops]
    is_many = len(ops) > 2 and not units[0].is_layer
    functions = {called_function(op) for op in ops}
    if is_many and len(functions) == 1 and main_op(ops).family not in _TELLING:
        name = functions.pop() or name
    elif is_pill and not is_many and ops[0].family not in NORMS:
        name = ""
    title, what = head_of(ops, name, graph)
    if not (name and is_many) or main_op(ops).family in _TELLING:
        return title, what
    stored = (graph.tensor[operand.tensor] for op in ops for operand in op.operands)
    is_one_module = len({unit.path for unit in units}) == 1 and bool(units[0].modules)
    if is_one_module and any(
        tensor.role == "parameter" and tensor.module == units[0].path for tensor in stored
    ):
        return title, units[-1].modules[-1].type
    return title, counted(len(ops), "op")


def scale_rows(label: str, units: Sequence[Unit], graph: Graph) -> list[Row]:
    scales = list(dict.fromkeys(encoding for unit in units for encoding in unit.scales(graph)))
    if len(scales) > _MOST_SCALES:
        return list(words.range_rows(label, scales))
    return [("as" if n else label, words.brief_text(encoding)) for n, encoding in enumerate(scales)]


def _side_rows(units: Sequence[Unit], graph: Graph) -> list[Row]:
    """Names the masks and tables that are read, where the program has a name for them."""
    names = []
    for unit in units:
        side = {id for op in unit.side_reads for id in op.results}
        read = ((op, operand) for op in unit.ops for operand in op.operands)
        if not unit.is_layer:
            for op, operand in read:
                if operand.tensor in side or _is_table(op, graph.tensor[operand.tensor]):
                    names.append(_side_name(op, operand, graph))
    text = listed(dict.fromkeys(filter(None, names)), 2)
    return [("reads", shortened(text, 36))] if text else []


def _is_table(reader: Op, tensor: Tensor) -> bool:
    """Whether it is a table, and no bias, norm's numbers or constant with a row for its scale."""
    if not tensor.is_stored or tensor.role == "state" or tensor.encodings or reader.family in NORMS:
        return False
    return tensor.role != "parameter" or len(tensor.shape or ()) > 1


def _side_name(reader: Op, operand: Operand, graph: Graph) -> str:
    if "mask" in operand.name:
        return operand.name
    *_, whole = upstream(operand, graph, LAYOUT)
    tensor = graph.tensor[whole.tensor]
    maker = graph.producer(whole.tensor)
    if not tensor.shape or (not reader.modules and graph.is_backend_form):
        return ""
    if not maker:
        return tensor.name.rpartition(".")[2]
    if tensor.module and not is_within(reader.module, tensor.module):
        return tensor.module.rpartition(".")[2]
    return "a mask" if "mask" in called_function(maker) else ""
