"""The workbook's plain tables. What a reviewer needs comes first, within 1,280 pixels."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from operator import neg

from msgspec import Struct

from torchgraphviz.analysis.cost import op_costs
from torchgraphviz.analysis.coverage import used_weights
from torchgraphviz.ir import Argument, Encoding, Finding, Graph, Op, Ref, Tensor
from torchgraphviz.ir.graph import backend_of, dim_order_text
from torchgraphviz.ir.text import arguments_text, samples_text, shape_text
from torchgraphviz.ir.weights import packed_bytes
from torchgraphviz.view.rows import integer_dtype
from torchgraphviz.write.cells import COUNT, CellLink, Shaded
from torchgraphviz.write.columns import Column, Row, in_order, path_column, scale_column
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.sheets import MAX_ROWS
from torchgraphviz.write.table_rows import ROWS_AT_ONCE, Batch
from torchgraphviz.write.tensor_facts import DECIBEL_COLUMNS, PLAN_ENTRY, VS_MEDIAN, TensorFacts

NO_ENCODING = "none"
"""The `scheme` of a tensor that is not quantized."""
_SCALE = scale_column("scale", colour_scale=True)
_ZERO_POINT = Column("zero_point"), Column("offset")
_RANGE = Column("range", colour_scale=True)
_ENDS = Column("real_min"), Column("real_max")
_DETAILS = (
    Column("scheme"),
    Column("shape", 24),
    Column("qmin"),
    Column("qmax"),
    Column("count"),
    Column("axis"),
    Column("block"),
    Column("stored_dtype"),
    Column("dim_order"),
    Column("op"),
    Column("graph"),
    Column("role"),
    Column("note", 60),
)
ACTIVATION_COLUMNS = (
    Column("id"),
    path_column("name", 20),
    path_column("module"),
    Column("dtype"),
    _SCALE,
    *_ZERO_POINT,
    _RANGE,
    VS_MEDIAN,
    Column("findings", 17),
    *DECIBEL_COLUMNS,
    *_ENDS,
    PLAN_ENTRY,
    Column("converted_name"),
    Column("bits"),
    scale_column("scale_min"),
    scale_column("scale_max"),
    *_DETAILS,
)
WEIGHT_COLUMNS = (
    Column("id"),
    path_column("name", 38),
    path_column("module", 18),
    Column("dtype"),
    Column("bits"),
    _SCALE,
    scale_column("scale_min"),
    scale_column("scale_max"),
    *_ZERO_POINT,
    _RANGE,
    Column("findings", 17),
    Column("spread", digits=3, colour_scale=True),
    VS_MEDIAN,
    *DECIBEL_COLUMNS,
    *_ENDS,
    Column("packed_bytes", fixed_format=COUNT),
    PLAN_ENTRY,
    *_DETAILS,
    Column("min"),
    Column("max"),
    Column("samples", 60),
    Column("bytes", fixed_format=COUNT),
    Column("node"),
)
CHANNEL_COLUMNS = Column("id"), path_column("name", 70), Column("index"), _SCALE, *_ZERO_POINT
OP_COLUMNS = (
    Column("id"),
    Column("name", 28),
    Column("op"),
    path_column("module"),
    Column("precision"),
    Column("backend"),
    Column("role"),
    Column("inputs", 20),
    Column("macs", fixed_format=COUNT),
    Column("parameter_bytes", fixed_format=COUNT),
    Column("ms", digits=3, colour_scale=True),
    Column("graph"),
    Column("arguments", 60),
    Column("source", 90),
)
FINDING_COLUMNS = (
    Column("severity"),
    Column("rule"),
    Column("id"),
    path_column("module"),
    path_column("name", 24),
    Column("message", 72, wraps=True),
    Column("source", 90),
)
CHANNEL_ROW_LIMIT = 100_000
ROWS_PER_SHEET = MAX_ROWS - 1
_FINDING_COLOURS = {"error": "FFC7CE", "warning": "FFF1CC"}


class TensorRow(Struct, frozen=True):
    """A row of Activations or Weights."""

    tensor: Tensor
    encoding: Encoding | None

    @property
    def channel_count(self) -> int:
        """How many rows it has on Channels, given room."""
        if not self.encoding or not self.encoding.summary or self.encoding.scheme == "per-tensor":
            return 0
        return self.encoding.summary.count

    def channels(self, indices: range) -> Batch:
        """Some of its rows on Channels."""
        encoding = self.encoding
        count = len(indices)
        assert encoding and encoding.scales is not None and encoding.zero_points is not None
        scales = encoding.scales[indices.start : indices.stop].tolist()
        zeros = encoding.zero_points[indices.start : indices.stop].tolist()
        if encoding.zero_points.dtype.kind not in "iu":
            zeros = list(map(_whole, zeros))
        offsets = list(map(neg, zeros))
        # A faulty encoding has fewer zero points than scales.
        missing = [None] * (count - len(zeros))
        names = [self.tensor.id] * count, [self.tensor.name] * count
        return *names, indices, scales, zeros + missing, offsets + missing


def filter_of(entries: Sequence[TensorRow]) -> tuple[str, str] | None:
    """The rows to open a sheet without. Those of a float model all stay."""
    return ("scheme", NO_ENCODING) if any(entry.encoding for entry in entries) else None


def channel_sheet(position: int) -> tuple[str, int]:
    """The sheet and row of a channel, counting all listed channels from 0."""
    page, row = divmod(position, ROWS_PER_SHEET)
    return f"Channels {page + 1}" if page else "Channels", row + 2


class Tables:
    """Works out first where every row goes, since sheets link to each other and are write-only."""

    def __init__(self, contents: Contents) -> None:
        graph, findings = self.graph, self.findings = contents.graph, contents.findings
        self.facts = TensorFacts(contents)
        self._ms = contents.overlay.ms_by_id
        # Q, DQ and assertions have rows only if they were timed.
        self._ops = [
            op for op in graph.ops if op.is_shown or op.role == "call" or op.id in self._ms
        ]
        # Weights go where they are first used, so that a layer's weight and bias are together.
        operands = (operand.tensor for op in graph.ops for operand in op.operands)
        first_use = {id: place for place, id in enumerate(dict.fromkeys(operands))}
        shown = sorted(
            (tensor for tensor in graph.tensors if not tensor.is_folded),
            key=lambda tensor: first_use.get(tensor.id, len(first_use)) if tensor.is_weight else -1,
        )
        entries = [
            TensorRow(tensor, encoding)
            for tensor in shown
            for encoding in tensor.encodings or (None,)
        ]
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
        wanted = contents.selected or ()

        def priority(entry: TensorRow) -> tuple[bool, ...]:
            id = entry.tensor.id
            return id not in wanted, id not in urgent, id not in self._finding_rows

        for entry in sorted((e for e in entries if e.channel_count), key=priority):
            fits = self.channel_total + entry.channel_count <= CHANNEL_ROW_LIMIT
            fits |= contents.all_channels
            if fits and entry.encoding and entry.encoding.scales is not None:
                self.listed[entry.tensor.id, entry.encoding] = self.channel_total
                self._channel_entries.append(entry)
                self.channel_total += entry.channel_count
            else:
                self.left_out.append(entry)

    def activation_rows(self) -> list[Row]:
        rows: list[Row] = []
        for entry in self.activations:
            more = {"converted_name": self.facts.entries.converted_name(entry.tensor)}
            rows.append(self._row(entry, ACTIVATION_COLUMNS, more))
        return rows

    def weight_rows(self) -> list[Row]:
        """Only the weights that count towards the packed size have one, so the column adds up."""
        counted = {weight.id for weight in used_weights(self.graph)}
        rows: list[Row] = []
        for entry in self.weights:
            tensor, stats = entry.tensor, entry.tensor.stats
            more: dict[str, object] = {"bytes": tensor.nbytes, "node": tensor.node}
            is_first_row = not tensor.encodings or entry.encoding is tensor.encodings[0]
            if is_first_row and tensor.id in counted:
                more["packed_bytes"] = packed_bytes(tensor)
            if stats:
                more |= {"min": stats.low, "max": stats.high, "samples": samples_text(tensor)}
            rows.append(self._row(entry, WEIGHT_COLUMNS, more))
        return rows

    def activation_ranges(self) -> list[tuple[Tensor, float, float]]:
        """Each activation that has a real range, with the ends of that range."""
        ranges = []
        for entry in self.activations:
            summary = entry.encoding.summary if entry.encoding else None
            low, high = (summary.real_min, summary.real_max) if summary else (None, None)
            if low is not None and high is not None and 0 < high - low < math.inf:
                ranges.append((entry.tensor, low, high))
        return ranges

    def channel_sheets(self) -> Iterator[tuple[str, Iterator[Batch]]]:
        """The name and the rows of each."""
        for start in range(0, self.channel_total, ROWS_PER_SHEET):
            yield channel_sheet(start)[0], self._channel_batches(start, start + ROWS_PER_SHEET)

    def _channel_batches(self, start: int, stop: int) -> Iterator[Batch]:
        """The rows of the listed channels between two positions, which count from 0."""
        for entry in self._channel_entries:
            first = self.listed[entry.tensor.id, entry.encoding]
            indices = range(max(start - first, 0), min(stop - first, entry.channel_count))
            for at in range(0, len(indices), ROWS_AT_ONCE):
                yield entry.channels(indices[at : at + ROWS_AT_ONCE])

    def op_rows(self) -> Iterator[Row]:
        costs = op_costs(self.graph)
        for op in self._ops:
            cells: dict[str, object] = {
                "id": op.id,
                "name": op.name,
                "op": op.target,
                "module": op.module,
                "precision": op.precision,
                "backend": backend_of(op, self.graph),
                "role": op.role,
                "inputs": " ".join(operand.tensor for operand in op.operands),
                "ms": self._ms.get(op.id),
                "graph": op.scope,
                "arguments": arguments_text(_listed_arguments(op, self.graph), self.graph.tensor),
                "source": op.source,
            }
            if cost := costs.get(op.id):
                cells["macs"] = "?" if cost.uncounted else cost.macs
                cells["parameter_bytes"] = sum(cost.parameter_bytes.values()) or None
            yield in_order(OP_COLUMNS, cells)

    @cached_property
    def links(self) -> dict[str, CellLink]:
        """A link to each tensor's first row, by its id.

        If the filter hides that, to the row of its op.
        """
        op_rows = {op.id: row for row, op in enumerate(self._ops, 2)}
        links: dict[str, CellLink] = {}
        for sheet, entries in (("Activations", self.activations), ("Weights", self.weights)):
            is_filtered = filter_of(entries) is not None
            for row, entry in enumerate(entries, 2):
                id = entry.tensor.id
                op = self._op_of(entry.tensor)
                if entry.encoding or not is_filtered:
                    links.setdefault(id, CellLink(id, sheet, row))
                elif op and op.id in op_rows:
                    links[id] = CellLink(id, "Ops", op_rows[op.id])
        return links

    def finding_rows(self) -> Iterator[Row]:
        for f in self.findings:
            severity = _by_severity(f.severity, f.severity)
            id = self.links.get(f.id, f.id)
            yield [severity, f.rule, id, f.module, f.name, f.message, f.source]

    def _op_of(self, tensor: Tensor) -> Op | None:
        """The op that makes it, or else the first that reads it."""
        return self.graph.producer(tensor.id) or next(iter(self.graph.consumers(tensor.id)), None)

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
        op = self._op_of(tensor)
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
            "scheme": encoding.scheme if encoding else NO_ENCODING,
            "findings": self._findings_cell(tensor.id),
            "plan_entry": self.facts.entries.of_tensor(tensor),
            **self.facts.cells(tensor.id, encoding),
            **more,
        }
        if encoding:
            cells |= encoding_cells(encoding)
            if (start := self.listed.get((tensor.id, encoding))) is not None:
                cells["count"] = CellLink(entry.channel_count, *channel_sheet(start))
            elif entry.channel_count:
                cells["note"] = f"not on Channels; see Summary. {cells['note']}".strip()
        return in_order(columns, cells)

    def _role(self, tensor: Tensor) -> str:
        leaves_as = self._roles.get(tensor.id)
        if tensor.is_unused or leaves_as is None:
            return "unused" if tensor.is_unused else tensor.role
        leaving = "output" if leaves_as == "output" else "state update"
        return leaving if tensor.role == "activation" else f"{tensor.role}, {leaving}"


def _by_severity(value: object, severity: str) -> object:
    return Shaded(value, _FINDING_COLOURS[severity]) if severity in _FINDING_COLOURS else value


def _listed_arguments(op: Op, graph: Graph) -> dict[str, Argument]:
    """The arguments, with the tensors that have rows in place of the results of Q and DQ."""
    tensors = [operand for operand in op.operands if graph.tensor[operand.tensor].size is None]
    return {
        name: _listed(value, (operand.tensor for operand in tensors if operand.name == name), graph)
        for name, value in op.arguments.items()
    }


def _listed(argument: Argument, operands: Iterator[str], graph: Graph) -> Argument:
    if isinstance(argument, tuple):
        return tuple(_listed(item, operands, graph) for item in argument)
    if not isinstance(argument, Ref) or graph.tensor[argument.id].size is not None:
        return argument
    id = next(operands, argument.id)
    return "(part of an encoding)" if graph.tensor[id].is_folded else Ref(id)


def encoding_cells(encoding: Encoding) -> dict[str, object]:
    """The cells that describe an encoding, by the names of their columns."""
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
    return number if number % 1 else int(number)
