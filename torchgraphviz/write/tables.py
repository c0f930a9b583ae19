"""The workbook's plain tables. What a reviewer needs comes first, within 1,280 pixels."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torchgraphviz.analysis.cost import op_costs
from torchgraphviz.ir import Argument, Encoding, Finding, Graph, Op, Ref, Tensor
from torchgraphviz.ir.graph import backend_of, dim_order_text
from torchgraphviz.ir.text import arguments_text, samples_text, shape_text
from torchgraphviz.ir.weights import packed_bytes
from torchgraphviz.view.rows import integer_dtype
from torchgraphviz.write.sheets import MAX_ROWS, SCALE_FORMAT, CellLink, Column, Shaded

_COUNT_FORMAT = "#,##0"
_ID = Column("id", 7)
_SCALE = Column("scale", 13, SCALE_FORMAT, colour_scale=True)
_SCALE_RANGE = (Column("scale_min", 13, SCALE_FORMAT), Column("scale_max", 13, SCALE_FORMAT))
_DTYPE, _BITS, _SCHEME = Column("dtype", 9), Column("bits", 6), Column("scheme", 12)
_OFFSET, _FINDINGS = Column("offset", 8), Column("findings", 18)
_DETAILS = (
    Column("shape", 20),
    Column("zero_point"),
    Column("real_min", 12),
    Column("real_max", 12),
    Column("qmin", 8),
    Column("qmax", 8),
    Column("count", 8),
    Column("axis", 6),
    Column("block", 9),
    Column("stored_dtype"),
    Column("dim_order", 12),
    Column("op", 26),
    Column("graph", 16),
    Column("role", 11),
)
_RANGE = Column("range", 12, "0.000E+00", colour_scale=True)
_NOTE = Column("note", 40)

ACTIVATION_COLUMNS = (
    *(_ID, Column("name", 24), Column("module", 40), _DTYPE, _SCALE, _OFFSET, _FINDINGS),
    *(_RANGE, _BITS, _SCHEME, *_DETAILS, *_SCALE_RANGE, _NOTE),
)
WEIGHT_COLUMNS = (
    *(_ID, Column("name", 38), Column("module", 22), _DTYPE, _BITS, _SCALE, *_SCALE_RANGE),
    *(_OFFSET, _FINDINGS, Column("spread", 10, "0.00", colour_scale=True), _RANGE, _SCHEME),
    *(Column("packed_bytes", 12, _COUNT_FORMAT), *_DETAILS, _NOTE),
    Column("min"),
    Column("max"),
    Column("samples", 50),
    Column("bytes", 12, _COUNT_FORMAT),
    Column("node", 26),
)
CHANNEL_COLUMNS = (
    Column("id", 8),
    Column("name", 44),
    Column("index", 8),
    Column("scale", 14, SCALE_FORMAT, colour_scale=True),
    Column("zero_point"),
    Column("offset", 8),
)
OP_COLUMNS = (
    Column("id", 8),
    Column("name", 28),
    Column("op", 36),
    Column("module", 34),
    Column("precision"),
    Column("backend", 18),
    Column("role", 9),
    Column("inputs", 16),
    Column("macs", 14, _COUNT_FORMAT),
    Column("parameter_bytes", 14, _COUNT_FORMAT),
    Column("ms", 10, "0.000", colour_scale=True),
    Column("graph", 16),
    Column("arguments", 60),
    Column("source", 70),
)
FINDING_COLUMNS = (
    Column("severity"),
    Column("rule", 22),
    Column("id", 8),
    Column("name", 30),
    Column("message", 110),
    Column("module", 30),
    Column("source", 70),
)
CHANNEL_ROW_LIMIT = 100_000
ROWS_PER_SHEET = MAX_ROWS - 1
_FINDING_COLOURS = {"error": "FFC7CE", "warning": "FFF1CC"}


@dataclass(frozen=True)
class TensorRow:
    """A row of Activations or Weights."""

    tensor: Tensor
    encoding: Encoding | None

    @property
    def channel_count(self) -> int:
        """How many rows it has on Channels, given room."""
        if not self.encoding or not self.encoding.summary or self.encoding.scheme == "per-tensor":
            return 0
        return self.encoding.summary.count


def channel_sheet(position: int) -> tuple[str, int]:
    """The sheet and row of a channel, counting all listed channels from 0."""
    page, row = divmod(position, ROWS_PER_SHEET)
    return f"Channels {page + 1}" if page else "Channels", row + 2


class Tables:
    """Works out first where every row goes, since sheets link to each other and are write-only."""

    def __init__(
        self,
        graph: Graph,
        findings: Sequence[Finding],
        selected: Collection[str] | None = None,
        all_channels: bool = False,
    ) -> None:
        self.graph, self.findings = graph, findings
        # Weights go where they are first used, so that a layer's weight and bias are together.
        operands = (operand.tensor for op in graph.ops for operand in op.operands)
        first_use = {id: place for place, id in enumerate(dict.fromkeys(operands))}
        shown = sorted(
            (tensor for tensor in graph.tensors if not tensor.is_folded),
            key=lambda t: first_use.get(t.id, len(first_use)) if t.is_weight else -1,
        )
        entries = [TensorRow(t, encoding) for t in shown for encoding in t.encodings or (None,)]
        self.weights = [entry for entry in entries if entry.tensor.is_weight]
        self.activations = [entry for entry in entries if not entry.tensor.is_weight]
        self._finding_rows: dict[str, dict[int, Finding]] = defaultdict(dict)
        for row, finding in enumerate(findings, 2):
            self._finding_rows[finding.id][row] = finding
        self._roles = {out.operand.tensor: out.role for out in graph.outputs if out.operand}
        self.listed: dict[tuple[str, Encoding | None], int] = {}
        """Where on Channels each entry starts."""
        self.left_out: list[TensorRow] = []
        self._channel_entries: list[TensorRow] = []
        self.channel_total = 0
        urgent = {finding.id for finding in findings if finding.severity != "info"}
        wanted = selected or ()

        def priority(entry: TensorRow) -> tuple[bool, ...]:
            id = entry.tensor.id
            return id not in wanted, id not in urgent, id not in self._finding_rows

        for entry in sorted((e for e in entries if e.channel_count), key=priority):
            fits = all_channels or self.channel_total + entry.channel_count <= CHANNEL_ROW_LIMIT
            if fits and entry.encoding and entry.encoding.scales is not None:
                self.listed[entry.tensor.id, entry.encoding] = self.channel_total
                self._channel_entries.append(entry)
                self.channel_total += entry.channel_count
            else:
                self.left_out.append(entry)

    def activation_rows(self) -> Iterator[list[object]]:
        return (self._row(entry, ACTIVATION_COLUMNS, {}) for entry in self.activations)

    def weight_rows(self) -> Iterator[list[object]]:
        for entry in self.weights:
            tensor, stats = entry.tensor, entry.tensor.stats
            more: dict[str, object] = {"bytes": tensor.nbytes, "node": tensor.node}
            if not tensor.encodings or entry.encoding is tensor.encodings[0]:
                more["packed_bytes"] = packed_bytes(tensor)
            if stats:
                more |= {"min": stats.low, "max": stats.high, "samples": samples_text(tensor)}
            yield self._row(entry, WEIGHT_COLUMNS, more)

    def channel_rows(self) -> Iterator[tuple[object, ...]]:
        for entry in self._channel_entries:
            tensor, encoding = entry.tensor, entry.encoding
            if encoding and encoding.scales is not None and encoding.zero_points is not None:
                zero_points = encoding.zero_points.tolist()
                for index, scale in enumerate(encoding.scales.tolist()):
                    zero = _whole(zero_points[index]) if index < len(zero_points) else None
                    yield tensor.id, tensor.name, index, scale, zero, zero and -zero

    def op_rows(self, ms: Mapping[str, float]) -> Iterator[list[object]]:
        """Q, DQ and assertions have rows only if they were timed."""
        costs = op_costs(self.graph)
        for op in self.graph.ops:
            if op.is_shown or op.role == "call" or op.id in ms:
                cost = costs.get(op.id)
                inputs = " ".join(operand.tensor for operand in op.operands)
                macs = cost and ("?" if cost.uncounted else cost.macs)
                spent = [macs, (cost and sum(cost.parameter_bytes.values())) or None, ms.get(op.id)]
                arguments = arguments_text(_listed_arguments(op, self.graph), self.graph.tensor)
                named = [op.id, op.name, op.target, op.module, op.precision]
                backend = backend_of(op, self.graph)
                yield [*named, backend, op.role, inputs, *spent, op.scope, arguments, op.source]

    @cached_property
    def links(self) -> dict[str, CellLink]:
        """To the first row of each tensor, by its id."""
        return {
            entry.tensor.id: CellLink(entry.tensor.id, sheet, row)
            for sheet, entries in (("Activations", self.activations), ("Weights", self.weights))
            for row, entry in reversed(list(enumerate(entries, 2)))
        }

    def finding_rows(self) -> Iterator[list[object]]:
        for f in self.findings:
            severity, id = _by_severity(f.severity, f.severity), self.links.get(f.id, f.id)
            yield [severity, f.rule, id, f.name, f.message, f.module, f.source]

    def _findings_cell(self, id: str) -> object:
        """Findings are sorted, so the first is the most severe."""
        if not (found := self._finding_rows.get(id)):
            return None
        row, first = next(iter(found.items()))
        rules = ", ".join(finding.rule for finding in found.values())
        return _by_severity(CellLink(rules, "Findings", row), first.severity)

    def _row(
        self, entry: TensorRow, columns: Sequence[Column], more: Mapping[str, object]
    ) -> list[object]:
        tensor, encoding = entry.tensor, entry.encoding
        op = self.graph.producer(tensor.id) or next(iter(self.graph.consumers(tensor.id)), None)
        cells: dict[str, object] = {
            "id": tensor.id,
            "name": tensor.name,
            "module": tensor.module,
            "op": op.target if op and tensor.role != "input" else None,
            "graph": tensor.scope,
            "role": self._role(tensor),
            "shape": shape_text(tensor.shape) if tensor.size is None else tensor.size,
            "dtype": (encoding and integer_dtype(encoding)) or tensor.dtype,
            "stored_dtype": (encoding and encoding.dtype) or tensor.dtype,
            "dim_order": dim_order_text(tensor) and shape_text(tensor.dim_order),
            "scheme": encoding.scheme if encoding else "none",
            "findings": self._findings_cell(tensor.id),
            **more,
        }
        if encoding:
            cells |= _encoding_cells(encoding)
            if (start := self.listed.get((tensor.id, encoding))) is not None:
                cells["count"] = CellLink(entry.channel_count, *channel_sheet(start))
            elif entry.channel_count:
                cells["note"] = f"not on Channels; see Summary. {cells['note']}".strip()
        return [cells.get(column.name) for column in columns]

    def _role(self, tensor: Tensor) -> str:
        leaves_as = self._roles.get(tensor.id)
        if tensor.is_unused or leaves_as is None:
            return "unused" if tensor.is_unused else tensor.role
        leaving = "output" if leaves_as == "output" else "state update"
        return leaving if tensor.role == "activation" else f"{tensor.role}, {leaving}"


def _by_severity(value: object, severity: str) -> object:
    return Shaded(value, _FINDING_COLOURS[severity]) if severity in _FINDING_COLOURS else value


def _listed_arguments(op: Op, graph: Graph) -> dict[str, Argument]:
    """With the tensors that have rows in place of the results of Q and DQ, which have none."""

    def listed(argument: Argument, operands: Iterator[str]) -> Argument:
        if isinstance(argument, tuple):
            return tuple(listed(item, operands) for item in argument)
        if not isinstance(argument, Ref) or graph.tensor[argument.id].size is not None:
            return argument
        id = next(operands, argument.id)
        return "(part of an encoding)" if graph.tensor[id].is_folded else Ref(id)

    tensors = [each for each in op.operands if graph.tensor[each.tensor].size is None]
    return {
        name: listed(value, (each.tensor for each in tensors if each.name == name))
        for name, value in op.arguments.items()
    }


def _encoding_cells(encoding: Encoding) -> dict[str, object]:
    cells: dict[str, object] = {
        name: getattr(encoding, name) for name in ("bits", "axis", "qmin", "qmax", "note")
    }
    if encoding.is_off:
        cells["note"] = f"switched off: values pass as they are. {encoding.note}".strip()
    cells["block"] = shape_text(encoding.block)
    if summary := encoding.summary:
        for name in ("count", "scale_min", "scale_max", "real_min", "real_max"):
            cells[name] = getattr(summary, name)
        if summary.real_min is not None and summary.real_max is not None:
            cells["range"] = summary.real_max - summary.real_min
        if summary.scale_min > 0:
            cells["spread"] = summary.scale_max / summary.scale_min
        if summary.count == 1:
            cells["scale"] = summary.scale_min
        if summary.zero_point_min == summary.zero_point_max or summary.count == 1:
            zero = _whole(summary.zero_point_min)
            cells |= {"zero_point": zero, "offset": zero and -zero}
    return cells


def _whole(number: float) -> float:
    return int(number) if float(number).is_integer() else number
