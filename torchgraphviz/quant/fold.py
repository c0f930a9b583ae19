"""Folds Q, DQ and their scales into the tensors that they describe."""

from collections import defaultdict
from dataclasses import dataclass, replace

from torchgraphviz.ir import kinds
from torchgraphviz.ir.dtypes import SCALAR_TYPES
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op, Operand, OpRole
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.quant.program import Conversion, Holding, Program
from torchgraphviz.quant.subclasses import as_stored, stated_encoding


@dataclass(frozen=True, slots=True)
class _Reading:
    """What a tensor of the program is, in terms of the tensors that remain."""

    tensor: str
    encoding: Encoding | None = None
    is_integer: bool = False
    unread: tuple[str, ...] = ()
    through: tuple[str, ...] = ()
    mismatch: str | None = None


def fold(program: Program) -> Graph:
    folder = _Folder(program)
    for fact in program.facts:
        if isinstance(fact, Holding):
            folder.hold(fact)
    for fact in program.facts:
        if isinstance(fact, Conversion):
            folder.convert(fact)
    return folder.finish()


class _Folder:
    def __init__(self, program: Program) -> None:
        self._program, self._graph = program, program.graph
        self._readings: dict[str, _Reading] = {}
        self._encodings: dict[str, list[Encoding]] = defaultdict(list)
        self._for_consumer: dict[tuple[str, str], Holding] = {}
        self._copies: dict[str, str] = {}
        self._mismatches: dict[str, Operand] = {}
        self._converted: set[str] = set()

    def hold(self, fact: Holding) -> None:
        if fact.consumer is None:
            encoding = self._attach(fact.tensor, fact.encoding)
            self._readings.setdefault(fact.tensor, _Reading(fact.tensor, encoding))
        else:
            self._for_consumer[fact.tensor, fact.consumer] = fact

    def convert(self, fact: Conversion) -> None:
        self._converted.add(fact.result)
        source = self._reading(fact.source)
        if fact.encoding is None:
            self._copies[fact.result] = self._copies.get(fact.source, fact.source)
            return
        encoding = self._attach(source.tensor, fact.encoding)
        mismatch = source.mismatch
        is_pair = fact.direction == "dequantize" and source.is_integer
        if is_pair and (source.encoding != encoding or source.unread != fact.unread):
            mismatch = fact.result.partition(".")[0]
            self._mismatches[mismatch] = Operand("input", source.tensor, source.encoding)
        is_integer = fact.direction == "quantize"
        reading = _Reading(source.tensor, encoding, is_integer, fact.unread, (), mismatch)
        self._readings[fact.result] = reading

    def finish(self) -> Graph:
        for tensor in self._graph.tensors:
            is_open = tensor.values and tensor.id not in self._encodings
            if is_open and (encoding := stated_encoding(tensor, self._program)):
                self.hold(Holding(tensor.id, encoding))
        operands = {op.id: self._visit(op) for op in self._graph.ops}
        outputs = tuple(
            replace(out, operand=self._operand(out.name, out.tensor)) if out.tensor else out
            for out in self._graph.outputs
        )
        needed = {out.operand.tensor for out in outputs if out.operand} | set(self._encodings)
        ops = self._with_roles(operands, needed)
        tensors = tuple(self._finished(t, ops, needed) for t in self._program.tensors.values())
        return replace(self._graph, ops=tuple(ops.values()), tensors=tensors, outputs=outputs)

    def _attach(self, id: str, encoding: Encoding) -> Encoding:
        known = self._encodings[id]
        if encoding not in known:
            known.append(encoding)
        return known[known.index(encoding)]

    def _reading(self, id: str) -> _Reading:
        id = self._copies.get(id, id)
        return self._readings.get(id) or _Reading(id)

    def _operand(self, name: str, id: str, consumer: str = "") -> Operand:
        reading = self._reading(id)
        encoding = reading.encoding
        if held := self._for_consumer.get((id, consumer)):
            encoding = self._attach(reading.tensor, held.encoding)
        return Operand(name, reading.tensor, encoding, reading.through, reading.mismatch)

    def _visit(self, op: Op) -> tuple[Operand, ...]:
        """The op's operands. A view of a weight has none: its readers get the weight."""
        if op.id in self._mismatches:
            return (self._mismatches[op.id],)
        if op.kind in kinds.NOISE or (op.results and op.results[0] in self._converted):
            return ()
        references = self._program.references[op.id]
        held = (self._for_consumer.get((id, op.name)) for _, id in references)
        skipped = {name for holding in held if holding for name in holding.parameters}
        references = [
            (name, id)
            for name, id in references
            if name not in skipped and not self._is_allocation(id)
        ]
        if references and op.kind in kinds.REARRANGING and op.id in op.results:
            reading = self._reading(references[0][1])
            tensor = self._program.tensors[reading.tensor]
            is_weight = tensor.is_stored and tensor.id not in self._program.mutated
            if is_weight and op.id not in self._encodings:
                self._readings[op.id] = replace(reading, through=(*reading.through, op.id))
                self._converted.add(op.id)
                return ()
        return tuple(self._operand(name, id, op.name) for name, id in references)

    def _is_allocation(self, id: str) -> bool:
        producer = self._graph.producer(id)
        return producer is not None and producer.kind == "alloc"

    def _with_roles(
        self, operands: dict[str, tuple[Operand, ...]], needed: set[str]
    ) -> dict[str, Op]:
        """Backwards, so that what only feeds scales or assertions is left out too."""
        ops = {op.id: op for op in self._graph.ops}
        outputs = {output.tensor for output in self._graph.outputs}
        for op in self._in_reverse_dataflow():
            role = self._role(op, needed, outputs, ops)
            kept = operands[op.id] if role in ("compute", "layout", "mismatch") else ()
            needed.update(operand.tensor for operand in kept)
            kept = tuple(operand for operand in kept if not self._is_size(operand.tensor))
            ops[op.id] = replace(op, role=role, operands=kept)
        return ops

    def _in_reverse_dataflow(self) -> list[Op]:
        """A branching or looping op has its id before its body's, but reads the body's results."""
        place = {op.id: float(index) for index, op in enumerate(self._graph.ops)}
        for scope in reversed(self._graph.scopes):
            if scope.caller and (caller := self._graph.op[scope.caller]).role != "call":
                read = (id.partition(".")[0] for _, id in self._program.references[caller.id])
                place[caller.id] = max(
                    [place[caller.id], *(place.get(id, 0) + 0.01 for id in read)]
                )
        return sorted(self._graph.ops, key=lambda op: -place[op.id])

    def _role(
        self, op: Op, needed: set[str], outputs: set[str | None], ops: dict[str, Op]
    ) -> OpRole:
        if op.role == "call":
            return "call"
        if op.id in self._mismatches:
            return "mismatch"
        if op.kind in kinds.NOISE:
            return "noise"
        if op.results and op.results[0] in self._converted:
            return "folded"
        if op.results and self._is_size(op.results[0]) and op.results[0] not in outputs:
            return "size"
        users = [user for id in op.results for user in self._program.users[id]]
        if users and not any(id in needed for id in op.results):
            roles = {ops[user.id].role for user in users}
            if not roles <= {"noise", "size"}:
                return "folded"
            if "size" not in roles:
                return "noise"
        return "layout" if op.kind in kinds.LAYOUT else "compute"

    def _is_size(self, id: str) -> bool:
        """A number that follows from shapes, as opposed to one taken out of a tensor."""
        op = self._graph.producer(id)
        is_scalar = self._program.tensors[id].dtype in SCALAR_TYPES
        is_python = op is not None and op.target.startswith(("operator.", "torch.sym", "math."))
        return op is not None and (op.kind in kinds.SIZES or (is_scalar and is_python))

    def _finished(self, tensor: Tensor, ops: dict[str, Op], needed: set[str]) -> Tensor:
        program, id = self._program, tensor.id
        is_unused = tensor.is_stored and not program.users[id] and id not in needed
        if tensor.role == "activation":
            is_folded = ops[tensor.op_id].role not in ("compute", "layout")
        else:
            is_folded = tensor.is_stored and not is_unused and id not in needed
        return replace(
            as_stored(tensor),
            role="state" if id in program.mutated else tensor.role,
            encodings=tuple(self._encodings.get(id, ())),
            is_folded=is_folded and id not in self._encodings,
            is_static=id in program.static,
            is_unused=is_unused and id not in program.mutated,
        )
