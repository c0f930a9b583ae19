"""The words on the card of a unit or of a folded group."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from torchgraphviz.ir import kinds
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.graph import Graph, Output
from torchgraphviz.ir.op import Op, Operand, refs_in
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.text import (
    argument_text,
    arguments_text,
    counted,
    dtype_text,
    encoding_text,
    parameters_text,
    range_text,
    samples_text,
    scheme_text,
    shortened,
    type_text,
)
from torchgraphviz.view.picture import Card, CardKind
from torchgraphviz.view.tree import Group
from torchgraphviz.view.units import Unit

Row = tuple[str, str]
_MOST_ROWS = 14
_LONGEST_TITLE = 34


def unit_card(unit: Unit, graph: Graph, is_raw: bool, inside: str) -> Card:
    """`inside` is the module path that a frame around the card already shows."""
    if unit.output:
        return _output_card(unit.key, unit.output, graph)
    if tensor := unit.tensor:
        rows = [("in" if tensor.role == "input" else "holds", type_text(tensor))]
        rows += [("as", encoding_text(e)) for e in tensor.encodings if not is_raw]
        rows += _value_rows(tensor) if is_raw else []
        kind: CardKind = "port" if tensor.role == "input" else "state"
        subtitle = f"{tensor.id}  {shortened(tensor.name, 44)}"
        return Card(unit.key, kind, tensor.role, subtitle, _capped(rows), (tensor.id,))
    ops = unit.ops
    path = unit.modules[-1].path if unit.modules else ""
    module = "" if path == inside else relative_path(path, inside)
    ids = " ".join(unit.ids) if len(ops) <= 3 else f"{ops[0].id}…{ops[-1].id}"
    rows = list(_raw_rows(ops[0], graph) if is_raw else _op_rows(ops, graph))
    tooltip = "\n".join(_tooltip(op, graph) for op in ops[:6])
    subtitle = f"{ids}  {shortened(module, 30)}".strip()
    return Card(
        unit.key, _kind(ops), _title(ops), subtitle, _capped(rows), (*unit.ids,), tooltip=tooltip
    )


def group_card(group: Group, graph: Graph, inside: str) -> Card:
    ops = [op for unit in group.units for op in unit.ops]
    ids = tuple(id for unit in group.units for id in unit.ids)
    made = [graph.tensor[id] for op in ops for id in op.results]
    made += [unit.tensor for unit in group.units if unit.tensor]
    read = (graph.tensor[operand.tensor] for op in ops for operand in op.operands)
    weights = {tensor.id: tensor for tensor in read if tensor.is_weight}.values()
    rows = [("holds", _inventory(ops))] if ops else []
    rows += _ranges("weights", weights)
    last = max(ops, key=lambda op: int(op.id[1:])).results[:1] if ops else ()
    activations = [tensor for tensor in made if tensor.encodings and not tensor.is_weight]
    if any(tensor.id not in last for tensor in activations):
        rows += _ranges("activations", activations)
    for id in last:
        rows += _tensor_rows("out", graph.tensor[id])
    kind = _kind(ops) if ops else "port"
    place = shortened(relative_path(group.place, inside), 40)
    title = shortened(group.title, _LONGEST_TITLE)
    return Card(
        group.key,
        kind,
        title,
        place,
        _capped(rows),
        ids,
        is_folded=True,
        tooltip=group.place,
        focus=group.focus or group.place,
    )


def outside_card(key: str, title: str, id: str, graph: Graph) -> Card:
    """A stand-in for where a tensor comes from or goes to, beyond the part that is drawn."""
    tensor = graph.tensor.get(id)
    rows = list(_tensor_rows("", tensor)) if tensor else []
    place = tensor and (tensor.module or tensor.name)
    return Card(key, "outside", title, f"{id}  {shortened(place or '', 36)}", _capped(rows))


def relative_path(path: str, inside: str) -> str:
    """The path below `inside`, except that a bare index keeps the name of its list."""
    rest = path.removeprefix(f"{inside}.")
    return f"{inside.rpartition('.')[2]}.{rest}" if rest != path and rest[:1].isdigit() else rest


def _kind(ops: Sequence[Op]) -> CardKind:
    if any(op.role == "mismatch" for op in ops):
        return "mismatch"
    deciding = [op for op in ops if op.role == "compute" and op.precision != "integer"] or ops[-1:]
    precisions = {op.precision or "integer" for op in deciding}
    return precisions.pop() if len(precisions) == 1 else "mixed"


def _title(ops: Sequence[Op]) -> str:
    whole = " → ".join(op.title for op in ops)
    if len(ops) == 1 or len(whole) <= _LONGEST_TITLE:
        return shortened(whole, 2 * _LONGEST_TITLE)
    main = [op for op in ops if op.role == "compute"] or ops
    names = list(dict.fromkeys(op.title for op in main))
    while len(names) > 1 and len(", ".join(names)) > _LONGEST_TITLE - 8:
        del names[0]
    return f"{shortened(', '.join(names), _LONGEST_TITLE)} ({len(ops)} ops)"


def _op_rows(ops: Sequence[Op], graph: Graph) -> Iterator[Row]:
    own = {id for op in ops for id in op.results}
    seen = set()
    for op in ops:
        if op.role == "mismatch":
            yield from _mismatch_rows(op, graph)
            return
        if "equation" in op.arguments:
            yield "equation", shortened(str(op.arguments["equation"]), 50)
        for operand in op.operands:
            tensor = graph.tensor[operand.tensor]
            if (tensor.id, operand.encoding) in seen or tensor.id in own:
                continue
            seen.add((tensor.id, operand.encoding))
            if tensor.is_stored and tensor.role != "state":
                yield from _weight_rows(tensor, operand, op)
            elif operand.encoding and len(tensor.encodings) > 1:
                yield f"in {tensor.id}", encoding_text(operand.encoding)
    results = ops[-1].results
    for index, id in enumerate(results):
        yield from _tensor_rows(f"out.{index}" if len(results) > 1 else "out", graph.tensor[id])


def _mismatch_rows(op: Op, graph: Graph) -> Iterator[Row]:
    written = op.operands[0]
    if written.encoding:
        yield "quantized", encoding_text(written.encoding)
    operands = [o for each in graph.consumers(written.tensor) for o in each.operands]
    operands += [output.operand for output in graph.outputs if output.operand]
    for encoding in dict.fromkeys(o.encoding for o in operands if o.mismatch == op.id):
        if encoding:
            yield "but read as", encoding_text(encoding)


def _weight_rows(tensor: Tensor, operand: Operand, op: Op) -> Iterator[Row]:
    name = tensor.name.removeprefix(f"{op.module}.")
    label = "bias" if name == "weight_bias" else shortened(name, 22)
    yield label, _described(tensor, operand.encoding)
    for other in tensor.encodings:
        if other != operand.encoding:
            yield "also", encoding_text(other)
    if (
        tensor.role != "parameter"
        and operand.name not in ("weight", "bias")
        and op.kind not in kinds.BATCH_NORMS
    ):
        yield from _value_rows(tensor)


def _value_rows(tensor: Tensor) -> list[Row]:
    if not (stats := tensor.stats):
        return []
    extent = range_text(stats.low, stats.high)
    if stats.low == stats.high:
        return [("value", extent)]
    return [("range", extent), ("samples", samples_text(tensor))]


def _tensor_rows(label: str, tensor: Tensor) -> Iterator[Row]:
    """A run-time encoding is applied by the reader, so the result itself is still float."""
    encodings = list(tensor.encodings)
    is_own = bool(encodings) and encodings[0].scheme != "dynamic"
    yield label, _described(tensor, encodings.pop(0) if is_own else None)
    for encoding in encodings:
        yield "as", encoding_text(encoding)


def _described(tensor: Tensor, encoding: Encoding | None) -> str:
    return f"{type_text(tensor, encoding)}  {parameters_text(encoding) if encoding else ''}".strip()


def _raw_rows(op: Op, graph: Graph) -> Iterator[Row]:
    literals = {name: value for name, value in op.arguments.items() if not any(refs_in(value))}
    for name, value in literals.items():
        yield name, shortened(argument_text(value, graph.tensor), 60)
    for id in op.results:
        yield "out", type_text(graph.tensor[id])


def _output_card(key: str, output: Output, graph: Graph) -> Card:
    operand = output.operand
    tensor = graph.tensor[output.tensor] if output.tensor else None
    rows = [("out", type_text(tensor) if tensor else shortened(output.literal, 60))]
    if operand and operand.encoding:
        rows.append(("from", encoding_text(operand.encoding)))
    name = "" if output.name == "output" else shortened(output.name, 44)
    if output.role == "state":
        return Card(key, "state", "state update", name, tuple(rows))
    return Card(key, "port", "output", name, tuple(rows))


def _inventory(ops: Sequence[Op]) -> str:
    heavy = Counter(op.title for op in ops if op.kind in kinds.PRODUCTS)
    compute = [op for op in ops if op.role == "compute" and op.precision != "integer"]
    quantized = sum(op.precision == "quantized" for op in compute)
    parts = [counted(len(ops), "op"), *(f"{n} {title}" for title, n in heavy.most_common(2))]
    return ", ".join(parts) + (f"; {quantized} quantized" if quantized else "")


def _ranges(label: str, tensors: Iterable[Tensor]) -> Iterator[Row]:
    """One row for each dtype and scheme, with the range of its scales."""
    extremes: dict[str, list[float]] = defaultdict(list)
    for encoding in (encoding for tensor in tensors for encoding in tensor.encodings):
        scheme = "" if encoding.scheme == "per-tensor" else scheme_text(encoding)
        summary = encoding.summary
        ends = [summary.scale_min, summary.scale_max] if summary else []
        extremes[f"{dtype_text(encoding)} {scheme}".strip()] += ends
    for form, ends in extremes.items():
        has_nan = any(end != end for end in ends)
        extent = "nan" if has_nan else ends and range_text(min(ends), max(ends))
        yield label, f"{form}  s {extent}" if extent else form


def _tooltip(op: Op, graph: Graph) -> str:
    call = f"{op.id} {op.name} = {op.target}({arguments_text(op.arguments, graph.tensor)})"
    return "\n".join(filter(None, (shortened(call, 300), shortened(str(op.source or ""), 200))))


def _capped(rows: Sequence[Row]) -> tuple[Row, ...]:
    if len(rows) > _MOST_ROWS:
        rows = [
            *rows[: _MOST_ROWS - 2],
            ("", f"{len(rows) - _MOST_ROWS + 1} more rows in the workbook"),
            rows[-1],
        ]
    return tuple((label, shortened(text, 110)) for label, text in rows)
