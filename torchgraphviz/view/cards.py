"""The card of a unit, of a folded group, or of a tensor beyond the part that is drawn."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from torchgraphviz.analysis.cost import has_delegate, may_multiply
from torchgraphviz.ir import Graph, Op, Output
from torchgraphviz.ir.families import ACTIVATIONS, LAYERS, NORMS, PRODUCTS, SOFTMAXES
from torchgraphviz.ir.graph import backend_of, dim_order_text, opaque_delegate
from torchgraphviz.ir.op import is_stated_by_a_backend
from torchgraphviz.ir.text import arguments_text, counted, encoding_text, shortened, type_text
from torchgraphviz.ir.weight_kinds import weight_of
from torchgraphviz.view import rows as words
from torchgraphviz.view.layers import layer_text
from torchgraphviz.view.picture import Card, CardKind
from torchgraphviz.view.rows import Row
from torchgraphviz.view.tree import Group
from torchgraphviz.view.units import Unit, joined_titles

_ARITHMETIC = ("add", "sub", "mul", "div")
_MOST_ROWS = 14
_LONGEST_TITLE = 34
_MOST_RESULTS = 3
_MOST_EXITS = 8
_MOST_IDS = 3


def unit_card(unit: Unit, graph: Graph, is_raw: bool, inside: str) -> Card:
    """`inside` is the module path that a frame around the card already shows."""
    if unit.output:
        return output_card(unit.key, unit.output, graph)
    if tensor := unit.tensor:
        rows = [("in" if tensor.role == "input" else "holds", type_text(tensor))]
        rows += [("as", encoding_text(encoding)) for encoding in tensor.encodings if not is_raw]
        if order := dim_order_text(tensor):
            rows.append(("", order))
        if is_raw:
            rows += words.value_rows(tensor)
        return Card(
            unit.key,
            kind="port" if tensor.role == "input" else "state",
            title=tensor.role,
            subtitle=f"{tensor.id}  {shortened(tensor.name, 44)}",
            rows=capped(rows),
            ids=(tensor.id,),
        )
    ops = unit.ops
    is_named = unit.path != inside and ops[0].role == "compute"
    title, what = head_of(ops, relative_path(unit.path, inside) if is_named else "", graph)
    ids = " ".join(unit.ids) if len(ops) <= _MOST_IDS else f"{ops[0].id}…{ops[-1].id}"
    results: list[Row] = []
    if is_raw:
        rows = list(words.raw_rows(ops[0], graph))
    elif ops[0].role == "mismatch":
        rows = list(words.mismatch_rows(ops[0], graph))
    else:
        rows, results = list(words.operand_rows(ops, graph)), list(words.result_rows(ops, graph))
    return Card(
        unit.key,
        kind=kind_of(ops),
        title=title,
        subtitle=f"{what}  {ids}".strip(),
        rows=capped(rows + results),
        ids=tuple(unit.ids),
        tooltip=tooltip_of(ops, graph),
    )


def head_of(ops: Sequence[Op], name: str, graph: Graph) -> tuple[str, str]:
    """A card's title, which is the author's `name` where there is one, and what the ops are."""
    if graph.stage == "wrappers" and not main_op(ops).modules:
        # QNN's errors go by these names, so they are never cut.
        name = main_op(ops).name
    else:
        name = shortened(name, _LONGEST_TITLE + 6)
    if delegate := opaque_delegate(ops[0], graph):
        return delegate.label, name or "delegate"
    if not weight_of(ops[0], graph):
        return (name, _title(ops)) if name else (_title(ops), "")
    if name:
        fused = "".join(f" + {op.title}" for op in ops[1:] if op.family != "add")
        return name, layer_text(ops[0], graph) + fused
    return _title(ops), layer_text(ops[0], graph, with_kind=False)


def main_op(ops: Sequence[Op]) -> Op:
    """The op that says most about what these do together."""
    for families in (LAYERS | {"attention"}, SOFTMAXES | NORMS):
        if found := next((op for op in ops if op.family in families), None):
            return found
    return next((op for op in reversed(ops) if op.family not in ACTIVATIONS), ops[0])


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
    inner = (
        encoding
        for tensor in made
        if not tensor.is_weight
        for encoding in tensor.encodings
        if encoding not in given
    )
    holds = [("holds", _inventory(ops))] if ops else []
    rows = [
        *holds,
        *words.range_rows(
            "weights", (encoding for tensor in weights for encoding in tensor.encodings)
        ),
        *words.range_rows("activations", inner),
        *results,
    ]
    what = shortened(group.title, _LONGEST_TITLE)
    place = shortened(relative_path(group.place, inside), 40)
    return Card(
        group.key,
        kind=kind_of(ops) if ops else "port",
        title=place if group.kind == "module" else what,
        subtitle=what if group.kind == "module" else place,
        rows=capped(rows),
        ids=tuple(id for unit in group.units for id in unit.ids),
        is_folded=True,
        tooltip=group.place,
    )


def entry_card(id: str, graph: Graph) -> Card:
    """A stand-in for where a tensor comes from, beyond the part that is drawn."""
    tensor = graph.tensor[id]
    producer = graph.producer(id)
    maker = producer.title if producer else "input"
    return Card(
        f"from {id}",
        kind="outside",
        title=f"from {'a cast' if maker == 'to' else maker}",
        subtitle=f"{id}  {shortened(tensor.module or tensor.name, 36)}",
        rows=capped(list(words.tensor_rows("", tensor))),
        about=id,
        is_entry=True,
    )


def exit_card(id: str, readers: Sequence[Op]) -> Card:
    """A stand-in for the ops that read a tensor, beyond the part that is drawn."""
    rows = [(op.id, shortened(f"{op.title}  {op.module}", 50)) for op in readers[:_MOST_EXITS]]
    title = f"to {counted(len(readers), 'op')}"
    return Card(f"to {id}", kind="outside", title=title, subtitle="", rows=tuple(rows), about=id)


def _reasons_text(ops: Sequence[Op]) -> str:
    """Why no delegate took these ops. Each reason names its ops, unless it holds for all."""
    titles: dict[str, dict[str, None]] = {}
    for op in ops:
        titles.setdefault(op.fallback_reason, {})[op.title] = None
    if len(titles) == 1:
        return next(iter(titles))
    # The text may be cut short, so what a backend said comes before its silence.
    reasons = sorted(filter(None, titles), key=lambda reason: not is_stated_by_a_backend(reason))
    return " · ".join(f"{', '.join(titles[reason])} – {reason}" for reason in reasons)


def relative_path(path: str, inside: str) -> str:
    """The path below `inside`, except that a bare index keeps the name of its list."""
    rest = path.removeprefix(f"{inside}.")
    return f"{inside.rpartition('.')[2]}.{rest}" if rest != path and rest[:1].isdigit() else rest


def kind_of(ops: Sequence[Op]) -> CardKind:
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
    telling = [op for op in ops if op.family in LAYERS | SOFTMAXES | NORMS | {"attention"}]
    computing = [op for op in ops if op.role == "compute"]
    main = telling or [op for op in computing if op.family not in _ARITHMETIC] or computing or ops
    names = list(dict.fromkeys(op.title for op in main))
    while len(names) > 1 and len(", ".join(names)) > _LONGEST_TITLE - 4:
        del names[0]
    return f"{shortened(', '.join(names), _LONGEST_TITLE)} ({len(ops)} ops)"


def output_card(key: str, output: Output, graph: Graph) -> Card:
    operand = output.operand
    tensor = graph.tensor[output.tensor] if output.tensor else None
    rows = [("out", type_text(tensor) if tensor else shortened(output.literal, 60))]
    if operand and operand.encoding:
        rows.append(("from", words.which_encoding(operand.encoding, graph.tensor[operand.tensor])))
    name = "" if output.name == "output" else shortened(output.name, 44)
    if output.role == "state":
        return Card(key, "state", "state update", name, tuple(rows))
    return Card(key, "port", "output", name, tuple(rows))


def _inventory(ops: Sequence[Op]) -> str:
    heavy = Counter(op.title for op in ops if op.family in PRODUCTS)
    compute = [op for op in ops if op.role == "compute" and op.precision != "integer"]
    counts = Counter(op.precision for op in compute)
    parts = [counted(len(ops), "op"), *(f"{n} {title}" for title, n in heavy.most_common(2))]
    # Views and indices are neither quantized nor float, so a count of all ops would mislead.
    kinds = []
    if compute and counts["quantized"] == len(compute):
        kinds.append("all quantized")
    elif counts["quantized"]:
        kinds.append(f"{counts['quantized']} quantized, {counts['float']} in float")
    if counts["unknown"]:
        kinds.append(f"{counts['unknown']} unknown")
    return "; ".join([", ".join(parts), *kinds])


def tooltip_of(ops: Sequence[Op], graph: Graph) -> str:
    return "\n".join(_tooltip(op, graph) for op in ops[:6])


def _tooltip(op: Op, graph: Graph) -> str:
    call = f"{op.id} {op.name} = {op.target}({arguments_text(op.arguments, graph.tensor)})"
    lines = shortened(call, 300), shortened(str(op.source or ""), 200), op.fallback_reason
    return "\n".join(filter(None, lines))


def capped(rows: Sequence[Row]) -> tuple[Row, ...]:
    if len(rows) > _MOST_ROWS:
        rows = [
            *rows[: _MOST_ROWS - 2],
            ("", f"{len(rows) - _MOST_ROWS + 1} more rows in the workbook"),
            rows[-1],
        ]
    return tuple((label, shortened(text, 110)) for label, text in rows)


def with_backends(card: Card, ops: Sequence[Op], graph: Graph) -> Card:
    """Says who runs the card's ops. Shapes and indices are cheap wherever they are worked out."""
    backends = [backend_of(op, graph) for op in ops]
    left = [op for op in ops if not (backend_of(op, graph) or op.family == "delegate")]
    costly = [op for op in left if op.role == "compute" and op.precision != "integer"]
    costly = [op for op in costly if not op.spec.needs_no_delegate]
    backend = ", ".join(dict.fromkeys(filter(None, backends)))
    if backend and left:
        backend += f": {len(ops) - len(left)} of {len(ops)} ops"
    fallback = "not delegated" if costly or (left and not backend) else ""
    if costly and backend:
        counts = Counter(op.title for op in costly).most_common()
        fallback += ": " + ", ".join(name if n == 1 else f"{n} {name}" for name, n in counts)
    if reasons := _reasons_text(costly):
        fallback += f" ({reasons})"
    is_costly = any(map(may_multiply, costly))
    return replace(card, backend=backend, fallback=fallback, is_costly=is_costly)


def is_lowered(graph: Graph) -> bool:
    """A recorded lowering has reasons even where the backends took nothing."""
    return has_delegate(graph) or any(op.fallback_reason for op in graph.ops)
