"""The card of a unit, of a folded group, or of a tensor beyond the part that is drawn."""

from collections import Counter
from collections.abc import Sequence

from torchgraphviz.ir import Graph, Op, Output
from torchgraphviz.ir.families import PRODUCTS
from torchgraphviz.ir.graph import dim_order_text
from torchgraphviz.ir.text import arguments_text, counted, encoding_text, shortened, type_text
from torchgraphviz.view import rows as words
from torchgraphviz.view.grid import is_layer_weight
from torchgraphviz.view.picture import Card, CardKind
from torchgraphviz.view.rows import Row
from torchgraphviz.view.units import Group, Unit, joined_titles

_MOST_ROWS = 14
_LONGEST_TITLE = 34
_MOST_RESULTS = 3
_MOST_EXITS = 8


def unit_card(unit: Unit, graph: Graph, is_raw: bool, inside: str) -> Card:
    """`inside` is the module path that a frame around the card already shows."""
    if unit.output:
        return _output_card(unit.key, unit.output, graph)
    if tensor := unit.tensor:
        rows = [("in" if tensor.role == "input" else "holds", type_text(tensor))]
        rows += [("as", encoding_text(e)) for e in tensor.encodings if not is_raw]
        rows += [("", order)] if (order := dim_order_text(tensor)) else []
        rows += words.value_rows(tensor) if is_raw else []
        return Card(
            unit.key,
            kind="port" if tensor.role == "input" else "state",
            title=tensor.role,
            subtitle=f"{tensor.id}  {shortened(tensor.name, 44)}",
            rows=_capped(rows),
            ids=(tensor.id,),
            gist=_gist(rows),
        )
    ops = unit.ops
    path = unit.modules[-1].path if unit.modules else ""
    module = "" if path == inside else relative_path(path, inside)
    ids = " ".join(unit.ids) if len(ops) <= 3 else f"{ops[0].id}…{ops[-1].id}"
    results: list[Row] = []
    if is_raw:
        rows = list(words.raw_rows(ops[0], graph))
    elif ops[0].role == "mismatch":
        rows = list(words.mismatch_rows(ops[0], graph))
    else:
        rows, results = list(words.operand_rows(ops, graph)), list(words.result_rows(ops, graph))
    return Card(
        unit.key,
        kind=_kind(ops),
        title=_title(ops),
        subtitle=f"{ids}  {shortened(module, 30)}".strip(),
        rows=_capped(rows + results),
        ids=tuple(unit.ids),
        tooltip="\n".join(_tooltip(op, graph) for op in ops[:6]),
        gist=_gist(results) + (("precision unknown",) if _kind(ops) == "unknown" else ()),
        weight_bits=_weight_bits(ops, graph),
    )


def group_card(group: Group, graph: Graph, inside: str, leaving: Sequence[str]) -> Card:
    """`leaving` has the ids of the results that something outside the group reads."""
    ops = [op for unit in group.units for op in unit.ops]
    made = [graph.tensor[id] for op in ops for id in op.results]
    made += [unit.tensor for unit in group.units if unit.tensor]
    read = (graph.tensor[operand.tensor] for op in ops for operand in op.operands)
    weights = {tensor.id: tensor for tensor in read if tensor.is_weight}.values()
    shown = leaving[-_MOST_RESULTS:]
    results = [
        row
        for id in shown
        for row in words.tensor_rows(f"out {id}" if len(leaving) > 1 else "out", graph.tensor[id])
    ]
    if len(leaving) > len(shown):
        results.append(("", f"and {counted(len(leaving) - len(shown), 'more result')}"))
    # A scale that the card gives in full is not given again as part of a range.
    given = {encoding for id in shown for encoding in graph.tensor[id].encodings}
    inner = (e for t in made if not t.is_weight for e in t.encodings if e not in given)
    holds = [("holds", _inventory(ops))] if ops else []
    rows = [
        *holds,
        *words.range_rows("weights", (e for tensor in weights for e in tensor.encodings)),
        *words.range_rows("activations", inner),
        *results,
    ]
    return Card(
        group.key,
        kind=_kind(ops) if ops else "port",
        title=shortened(group.title, _LONGEST_TITLE),
        subtitle=shortened(relative_path(group.place, inside), 40),
        rows=_capped(rows),
        ids=tuple(id for unit in group.units for id in unit.ids),
        is_folded=True,
        tooltip=group.place,
        focus=group.focus or group.place,
        gist=_gist(holds + results),
        weight_bits=_weight_bits(ops, graph),
    )


def entry_card(id: str, graph: Graph) -> Card:
    """A stand-in for where a tensor comes from, beyond the part that is drawn."""
    tensor, producer = graph.tensor[id], graph.producer(id)
    maker = producer.title if producer else "input"
    return Card(
        f"from {id}",
        kind="outside",
        title=f"from {'a cast' if maker == 'to' else maker}",
        subtitle=f"{id}  {shortened(tensor.module or tensor.name, 36)}",
        rows=_capped(list(words.tensor_rows("", tensor))),
        about=id,
        is_entry=True,
    )


def exit_card(id: str, readers: Sequence[Op]) -> Card:
    """A stand-in for the ops that read a tensor, beyond the part that is drawn."""
    rows = [(op.id, shortened(f"{op.title}  {op.module}", 50)) for op in readers[:_MOST_EXITS]]
    title = f"to {counted(len(readers), 'op')}"
    return Card(f"to {id}", kind="outside", title=title, subtitle="", rows=tuple(rows), about=id)


def reasons_text(ops: Sequence[Op]) -> str:
    """Why no delegate took these ops. Each reason names its ops, unless it holds for all."""
    titles: dict[str, dict[str, None]] = {}
    for op in ops:
        titles.setdefault(op.fallback_reason, {})[op.title] = None
    if len(titles) == 1:
        return next(iter(titles))
    # The text may be cut short, so what a backend said comes before its silence.
    reasons = sorted(filter(None, titles), key=lambda reason: ":" not in reason)
    return " · ".join(f"{', '.join(titles[reason])} – {reason}" for reason in reasons)


def relative_path(path: str, inside: str) -> str:
    """The path below `inside`, except that a bare index keeps the name of its list."""
    rest = path.removeprefix(f"{inside}.")
    return f"{inside.rpartition('.')[2]}.{rest}" if rest != path and rest[:1].isdigit() else rest


def _kind(ops: Sequence[Op]) -> CardKind:
    if any(op.role == "mismatch" for op in ops):
        return "mismatch"
    deciding = [op for op in ops if op.role == "compute" and op.precision != "integer"] or ops[-1:]
    precisions = {op.precision or "integer" for op in deciding}
    if len(precisions) == 1:
        return precisions.pop()
    return "mixed" if "quantized" in precisions else "unknown"


def _title(ops: Sequence[Op]) -> str:
    whole = joined_titles(ops)
    if len(ops) == 1 or len(whole) <= _LONGEST_TITLE:
        return shortened(whole, 2 * _LONGEST_TITLE)
    main = [op for op in ops if op.role == "compute"] or ops
    names = list(dict.fromkeys(op.title for op in main))
    while len(names) > 1 and len(", ".join(names)) > _LONGEST_TITLE - 8:
        del names[0]
    return f"{shortened(', '.join(names), _LONGEST_TITLE)} ({len(ops)} ops)"


def _output_card(key: str, output: Output, graph: Graph) -> Card:
    operand = output.operand
    tensor = graph.tensor[output.tensor] if output.tensor else None
    rows = [("out", type_text(tensor) if tensor else shortened(output.literal, 60))]
    if operand and operand.encoding:
        rows.append(("from", words.which_encoding(operand.encoding, graph.tensor[operand.tensor])))
    name = "" if output.name == "output" else shortened(output.name, 44)
    if output.role == "state":
        return Card(key, "state", "state update", name, tuple(rows), gist=_gist(rows[:1]))
    return Card(key, "port", "output", name, tuple(rows), gist=_gist(rows[:1]))


def _inventory(ops: Sequence[Op]) -> str:
    heavy = Counter(op.title for op in ops if op.family in PRODUCTS)
    compute = [op for op in ops if op.role == "compute" and op.precision != "integer"]
    counts = Counter(op.precision for op in compute)
    parts = [counted(len(ops), "op"), *(f"{n} {title}" for title, n in heavy.most_common(2))]
    kinds = [f"{counts[kind]} {kind}" for kind in ("quantized", "unknown") if counts[kind]]
    return "; ".join([", ".join(parts), *kinds])


def _weight_bits(ops: Sequence[Op], graph: Graph) -> tuple[int, ...]:
    weights = (o for op in ops for o in op.operands if is_layer_weight(graph.tensor[o.tensor]))
    found = {each.encoding.bits for each in weights if each.encoding and not each.encoding.is_off}
    return tuple(sorted(filter(None, found)))


def _gist(rows: Sequence[Row]) -> tuple[str, ...]:
    return tuple(text for _, text in rows[:2])


def _tooltip(op: Op, graph: Graph) -> str:
    call = f"{op.id} {op.name} = {op.target}({arguments_text(op.arguments, graph.tensor)})"
    lines = shortened(call, 300), shortened(str(op.source or ""), 200), op.fallback_reason
    return "\n".join(filter(None, lines))


def _capped(rows: Sequence[Row]) -> tuple[Row, ...]:
    if len(rows) > _MOST_ROWS:
        rows = [
            *rows[: _MOST_ROWS - 2],
            ("", f"{len(rows) - _MOST_ROWS + 1} more rows in the workbook"),
            rows[-1],
        ]
    return tuple((label, shortened(text, 110)) for label, text in rows)
