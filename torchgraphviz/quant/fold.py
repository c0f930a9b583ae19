"""Folds Q, DQ and their scales into the tensors that they describe.

Before: `%3 = dequantize(%0, scales=%1)` and `%4 = linear(%2, %3)`. After: `%0` has the encoding,
`%4` has the operands `%2` and `%0`, and `%1` and `%3` are folded. No op or id is lost.
"""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from torchgraphviz.ir import Encoding, Graph, Op, Operand, Ref, Tensor
from torchgraphviz.ir.dtypes import SCALAR_TYPES
from torchgraphviz.ir.families import LAYERS, REARRANGING
from torchgraphviz.ir.op import OpRole
from torchgraphviz.quant.evidence import Conversion, Evidence, Fact, Stated, Unpacked, ids_in
from torchgraphviz.quant.parameters import stated_encoding, with_stored_values
from torchgraphviz.quant.precision import shown_role
from torchgraphviz.quant.training import BATCH_COUNT

_NEVER_HIDDEN = LAYERS | {"attention", "control", "delegate", "unknown"}


class _Reading(Struct, frozen=True):
    """What a tensor of the program is, in terms of the tensors that remain."""

    tensor: str
    encoding: Encoding | None = None
    is_integer: bool = False
    unread: tuple[str, ...] = ()
    through: tuple[str, ...] = ()
    mismatch: str | None = None
    earlier: tuple[Encoding, ...] = ()

    def roundings_before(self, encoding: Encoding) -> tuple[Encoding, ...]:
        if self.encoding is None or self.encoding == encoding:
            return self.earlier
        return (*self.earlier, self.encoding)


def fold(evidence: Evidence, facts: Sequence[Fact]) -> Graph:
    folder = _Folder(evidence, [fact.tensor for fact in facts if isinstance(fact, Unpacked)])
    for fact in facts:
        if isinstance(fact, Stated):
            folder.state(fact)
        elif isinstance(fact, Conversion):
            folder.convert(fact)
    return folder.finish()


class _Folder:
    def __init__(self, evidence: Evidence, unpacked: Sequence[Tensor]) -> None:
        self._evidence, self._graph = evidence, evidence.graph
        self._tensors = {**self._graph.tensor, **{tensor.id: tensor for tensor in unpacked}}
        self._readings: dict[str, _Reading] = {}
        self._encodings: dict[str, list[Encoding]] = defaultdict(list)
        self._for_consumer: dict[tuple[str, str], Encoding] = {}
        self._copies: dict[str, str] = {}
        self._mismatches: dict[str, Operand] = {}
        self._converted: set[str] = set()
        self._sources: set[str] = set()
        """The tensors that are converted, which run-time scales are computed from too."""

    def state(self, fact: Stated) -> None:
        if fact.consumer is None:
            encoding = self._attach(fact.tensor, fact.encoding)
            self._readings.setdefault(fact.tensor, _Reading(fact.tensor, encoding))
        else:
            self._for_consumer[fact.tensor, fact.consumer] = fact.encoding
        if fact.encoding.scheme == "dynamic":
            self._sources.add(fact.tensor)

    def convert(self, fact: Conversion) -> None:
        self._converted.add(fact.result)
        self._sources.update((fact.source, *ids_in(self._evidence.origin(Ref(fact.source)))))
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
        through = fact.through if fact.direction == "dequantize" else ()
        earlier = source.earlier if is_pair else source.roundings_before(encoding)
        self._readings[fact.result] = _Reading(
            source.tensor, encoding, is_integer, fact.unread, through, mismatch, earlier
        )

    def finish(self) -> Graph:
        for tensor in self._graph.tensors:
            is_open = tensor.values and tensor.id not in self._encodings
            if is_open and (encoding := stated_encoding(tensor, self._evidence)):
                self.state(Stated(tensor.id, encoding))
        operands = {op.id: self._visit(op) for op in self._graph.ops}
        outputs = tuple(
            replace(out, operand=self._operand(out.name, out.tensor)) if out.tensor else out
            for out in self._graph.outputs
        )
        needed = {out.operand.tensor for out in outputs if out.operand} | set(self._encodings)
        ops = self._with_roles(operands, needed)
        tensors = tuple(self._finished(tensor, ops, needed) for tensor in self._tensors.values())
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
        encoding, earlier = reading.encoding, reading.earlier
        if (stated := self._for_consumer.get((id, consumer))) and not _agree(stated, encoding):
            encoding = self._attach(reading.tensor, stated)
            earlier = reading.roundings_before(encoding)
        return Operand(name, reading.tensor, encoding, reading.through, reading.mismatch, earlier)

    def _visit(self, op: Op) -> tuple[Operand, ...]:
        """The op's operands. A view of a weight has none: its readers get the weight."""
        if op.id in self._mismatches:
            return (self._mismatches[op.id],)
        if op.family == "noise" or (op.results and op.results[0] in self._converted):
            return ()
        scales = (name for place in op.spec.scales for name in (place.scale, place.zero_point))
        skipped = {*op.spec.helpers, *scales}
        references = [
            (name, id)
            for name, id in self._evidence.references[op.id]
            if name not in skipped and not self._is_allocation(id)
        ]
        if references and op.family in REARRANGING and op.id in op.results:
            reading = self._reading(references[0][1])
            tensor = self._tensors[reading.tensor]
            is_weight = tensor.is_stored and tensor.id not in self._evidence.mutated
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
        may_feed_scales = self._scale_arithmetic()
        for op in reversed(self._in_dataflow_order()):
            role = self._role(op, needed, ops, op.id in may_feed_scales)
            kept = operands[op.id] if role in ("compute", "layout", "mismatch") else ()
            needed.update(operand.tensor for operand in kept)
            kept = tuple(operand for operand in kept if not self._is_size(operand.tensor))
            ops[op.id] = replace(op, role=role, operands=kept)
        return ops

    def _scale_arithmetic(self) -> set[str]:
        """The ops that can be part of a Q: they read only constants and the tensor it quantizes."""
        known = self._sources | self._evidence.static
        found = set()
        for op in self._graph.ops:
            read = (id for _, id in self._evidence.references[op.id])
            is_simple = op.family not in _NEVER_HIDDEN
            if is_simple and all(id in known or self._is_size(id) for id in read):
                found.add(op.id)
                known.update(op.results)
        return found

    def _in_dataflow_order(self) -> list[Op]:
        """A branching or looping op has its id before its body's, but reads the body's results."""
        scopes = self._graph.scope
        ordered = []
        waiting = list[Op]()
        callers = {scope.caller for scope in scopes.values()}
        for op in self._graph.ops:
            while waiting and not op.scope.startswith(f"{waiting[-1].scope}/"):
                ordered.append(waiting.pop())
            (waiting if op.id in callers else ordered).append(op)
        return ordered + waiting[::-1]

    def _role(self, op: Op, needed: set[str], ops: dict[str, Op], may_feed_scales: bool) -> OpRole:
        if op.role == "call":
            return "call"
        if op.id in self._mismatches:
            return "mismatch"
        if op.family == "noise":
            return "noise"
        if op.results and op.results[0] in self._converted:
            return "folded"
        if op.results and self._is_size(op.results[0]):
            return "compute" if op.results[0] in self._evidence.returned else "size"
        users = [user for id in op.results for user in self._evidence.users[id]]
        if users and not any(id in needed for id in op.results):
            roles = {ops[user.id].role for user in users}
            if roles == {"noise"} and op.family not in _NEVER_HIDDEN:
                return "noise"
            if may_feed_scales and not roles <= {"noise", "size"}:
                return "folded"
        return shown_role(op)

    def _is_size(self, id: str) -> bool:
        """A number that follows from shapes, as opposed to one taken out of a tensor."""
        op = self._graph.producer(id)
        is_scalar = self._tensors[id].dtype in SCALAR_TYPES
        is_python = op is not None and op.target.startswith(
            ("operator.", "torch.sym", "math.", "executorch_prim.")
        )
        return op is not None and (op.family == "size" or (is_scalar and is_python))

    def _finished(self, tensor: Tensor, ops: dict[str, Op], needed: set[str]) -> Tensor:
        evidence, id = self._evidence, tensor.id
        is_unused = tensor.is_stored and not evidence.users[id] and id not in needed
        if tensor.role == "activation":
            maker = ops[tensor.op_id]
            is_token = maker.target.endswith("with_effects") and id == maker.results[0]
            is_folded = is_token or maker.role not in ("compute", "layout")
        else:
            is_folded = tensor.is_stored and not is_unused and id not in needed
        # The count of a batch norm that training has folded is no state of the model.
        is_state = id in evidence.mutated and not (is_folded and tensor.name.endswith(BATCH_COUNT))
        return replace(
            with_stored_values(tensor),
            role="state" if is_state else tensor.role,
            encodings=tuple(self._encodings.get(id, ())),
            is_folded=is_folded and id not in self._encodings,
            is_static=id in evidence.static,
            is_unused=is_unused and id not in evidence.mutated,
        )


def _agree(stated: Encoding, known: Encoding | None) -> bool:
    """A kernel repeats the scale of its input, but not always the range."""
    return known is not None and replace(stated, qmin=known.qmin, qmax=known.qmax) == known
