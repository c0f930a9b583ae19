"""Reads the instructions of one method.

They are flat, so `cond` and loops are recovered from their jumps:

    jump-if-false p → A;  true branch;  jump → B;  A: false branch;  B:
    L: body;  jump-if-false done → L
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from torchgraphviz.ir import Ref
from torchgraphviz.ir.graph import Instruction
from torchgraphviz.readers.assemble import MAX_SUBGRAPH_DEPTH
from torchgraphviz.readers.limits import DamageError
from torchgraphviz.readers.pte.compiled import ETHOS_U, compile_specs, vela_stream
from torchgraphviz.readers.pte.container import Blob, BlobGraph, Claim, Container
from torchgraphviz.readers.pte.flatbuffer import Table, item
from torchgraphviz.readers.pte.tosa import read_tosa
from torchgraphviz.readers.pte.values import (
    Indices,
    Lifetimes,
    PlanValues,
    argument_names,
    check_arguments,
    dtype_numbered,
)
from torchgraphviz.readers.pte.vulkan import read_vulkan
from torchgraphviz.readers.pte.wiring import Body, Wiring
from torchgraphviz.readers.pte.xnnpack import read_xnnpack
from torchgraphviz.readers.raw import Nesting, RawGraph, RawNode, RawOutput, RawValue, named_outputs

_WRITES_FIRST_ARGUMENT = "executorch_prim.et_copy_index.tensor"
READERS: Mapping[str, Callable[[Blob], BlobGraph | None]] = {
    "XnnpackBackend": read_xnnpack,
    "VulkanBackend": read_vulkan,
    "TOSABackend": read_tosa,
}
"""Each gives None for a blob of a version that it does not know."""
_LEAF = '"type": null'
"""It marks a tensor in the JSON with which torch describes how outputs are nested."""
_CALL = "higher_order.executorch_call_delegate"


class Method:
    def __init__(self, plan: Table, container: Container) -> None:
        self.name: str = plan["name"]
        self.arenas: tuple[int, ...] = plan["non_const_buffer_sizes"]
        self._plan = plan
        self._values = PlanValues(plan, container)
        self._budget = container.budget
        self.lifetimes = Lifetimes(self._values, self.arenas)
        self._wiring = Wiring(self._values, self.lifetimes, container)
        self._targets = [_target(operator) for operator in plan["operators"]]
        chain = item(plan["chains"], 0, "chain of instructions")
        self._steps = [instruction.required("instr_args") for instruction in chain["instructions"]]
        calls = ((n, step) for n, step in enumerate(self._steps) if "args" in step.field_names)
        last_uses = {index: n for n, step in calls for index in step["args"]}
        last_uses |= dict.fromkeys(plan["outputs"], len(self._steps))
        self.delegates = Delegates(plan["delegates"], self._wiring, container, last_uses)
        self.instructions: list[tuple[Instruction, RawNode]] = []
        """Their results go by key."""
        self._jumps_back = defaultdict(list)
        for position, step in enumerate(self._steps):
            if step.kind == "JumpFalseCall" and step["destination_instruction"] <= position:
                self._jumps_back[step["destination_instruction"]].append(position)

    def read(self) -> RawGraph:
        wiring, inputs = self._wiring, self._plan["inputs"]
        meta = self._plan["container_meta_type"]
        last = max(len(self._steps) - 1, 0)
        keywords = _keywords(meta["encoded_inp_str"]) if meta else []
        names = (["input"] * len(inputs) + keywords)[len(keywords) :]
        wiring.add_sources(inputs, names, last)
        self._walk(0, len(self._steps), 0)
        wiring.position = last
        results = [index for out in self._plan["outputs"] for index in self._values.members(out)]
        outputs = [RawOutput(wiring.read(index)) for index in results]
        outputs = [
            out._replace(value=str(out.value)) if type(out.value) is tuple else out
            for out in outputs
        ]
        # An input that the method writes to is returned too, before the real outputs.
        spec = meta["encoded_out_str"] if meta else ""
        surplus = max(len(outputs) - (spec.count(_LEAF) or len(outputs)), 0)
        # A training program's gradients are not in that description either, but they are no inputs.
        written = surplus if surplus and set(results[:surplus]) <= self._aliases(inputs) else 0
        outputs = named_outputs(outputs[written:], Nesting.from_json(spec))
        return RawGraph(wiring.top.nodes, wiring.state_outputs() + outputs)

    def _aliases(self, inputs: Sequence[int]) -> set[int]:
        """The inputs, and the values of their own that ExecuTorch 1.0 gives to writes to them."""
        aliases = set(inputs)
        for step in self._steps:
            if step.kind == "KernelCall":
                target, given, written = self._split(step)
                if target == "aten.copy_.default" and not aliases.isdisjoint(given[:1]):
                    aliases.update(written)
        return aliases

    def _walk(self, position: int, stop: int, depth: int) -> None:
        if depth > MAX_SUBGRAPH_DEPTH:
            raise DamageError(f"its branches are nested more than {MAX_SUBGRAPH_DEPTH} deep")
        while position < stop:
            self._wiring.position, step = position, self._steps[position]
            if ends := [end for end in self._jumps_back.get(position, ()) if end < stop]:
                position = self._loop(position, ends[-1], depth)
                continue
            if step.kind == "JumpFalseCall":
                position = self._cond(position, stop, depth)
                continue
            if step.kind == "KernelCall":
                self._kernel(step)
            elif step.kind == "DelegateCall":
                node = self.delegates.call(step["delegate_index"], step["args"])
                self._add_instruction(node, step["args"])
            elif step.kind == "MoveCall":
                self._wiring.move(step["move_from"], self._single(step["move_to"]))
            elif step.kind != "FreeCall":
                raise DamageError("an instruction is of a kind that we do not know")
            position += 1

    def _kernel(self, step: Table) -> None:
        target, given, written = self._split(step)
        arguments = {}
        for name, index in zip(argument_names(target, len(given)), given, strict=True):
            value = self._wiring.read(index, name)
            is_dtype = name.endswith("dtype") and type(value) is int
            arguments[name] = dtype_numbered(value) if is_dtype else value
        check_arguments(arguments)
        self._add_instruction(self._wiring.add_op(target, arguments, written), written)

    def _add_instruction(self, node: RawNode, traced: Sequence[int]) -> None:
        tensors = [tensor for index in traced if (tensor := self._values.tensor(index))]
        fixed = sum(tensor.bytes for tensor in tensors if not tensor.is_dynamic)
        bounded = sum(tensor.bytes for tensor in tensors if tensor.is_dynamic)
        keys = tuple(result.key for result in node.results)
        position = self._wiring.position
        instruction = Instruction(self.name, position, keys, len(tensors), fixed, bounded)
        self.instructions.append((instruction, node))

    def _split(self, step: Table) -> tuple[str, list[int], tuple[int, ...]]:
        """A kernel takes its arguments, then its `out` tensors, then these again as its result."""
        target = item(self._targets, step["op_index"], "operator")
        given = list(step["args"])
        if not given:
            raise DamageError("a kernel has no arguments")
        if target == _WRITES_FIRST_ARGUMENT:
            return target, given, (self._single(given[0]),)
        written = self._values.members(given.pop())
        is_in_place = target.rpartition(".")[0].endswith("_")
        if not is_in_place and all(self._values.tensor(index) for index in written):
            outs = set(written)
            while given and outs and outs.issuperset(last := self._values.members(given[-1])):
                if not last:
                    break
                outs.difference_update(last)
                given.pop()
        return target, given, written

    def _cond(self, position: int, stop: int, depth: int) -> int:
        jump = self._steps[position]
        middle = jump["destination_instruction"]
        skip = self._steps[middle - 1] if position + 1 < middle <= stop else jump
        end = skip["destination_instruction"] if skip.kind == "JumpFalseCall" else -1
        if skip is jump or not middle <= end <= stop:
            raise DamageError("its jumps form neither a branch nor a loop")
        predicate = self._wiring.read(jump["cond_value_index"])
        bodies = [self._body(position + 1, middle - 1, depth), self._body(middle, end, depth)]
        # Each branch ends by moving its results into the same values.
        results = [index for index in self._moved_last(middle, end) if index in bodies[0].current]
        # Both branches get the operands of both, so each needs inputs for the other's.
        taken = {index: outer for body in bodies for index, (_, outer) in body.taken.items()}
        branches = [self._wiring.closed(body, list(taken), results) for body in bodies]
        arguments = {"0": predicate, "1": branches[0], "2": branches[1], "3": tuple(taken.values())}
        self._wiring.position = position
        self._wiring.add_op("higher_order.cond", arguments, results)
        return int(end)

    def _loop(self, start: int, end: int, depth: int) -> int:
        self._budget.spend(end - start)
        steps = self._steps[start:end]
        written = {i for step in steps if step.kind == "KernelCall" for i in self._split(step)[2]}
        written |= {step["move_to"] for step in steps if step.kind == "MoveCall"}
        body = self._body(start, end, depth, frozenset(written))
        carried = [index for index in body.taken if index in written]
        fixed = [index for index in body.taken if index not in written]
        for index in body.taken:
            self.lifetimes.extend(index, end)
        arguments = {
            "0": self._wiring.closed(body, carried + fixed, carried),
            "1": tuple(body.taken[index][1] for index in carried),
            "2": tuple(body.taken[index][1] for index in fixed),
        }
        self._wiring.add_op("executorch_prim.loop", arguments, carried)
        return end + 1

    def _body(
        self, start: int, stop: int, depth: int, carried: frozenset[int] = frozenset()
    ) -> Body:
        outer = self._wiring.body
        inner = self._wiring.body = Body(outer, carried)
        self._walk(start, stop, depth + 1)
        self._wiring.body = outer
        return inner

    def _moved_last(self, start: int, stop: int) -> Sequence[int]:
        first = stop
        while first > start and self._steps[first - 1].kind == "MoveCall":
            first -= 1
        return [step["move_to"] for step in self._steps[first:stop]]

    def _single(self, index: int) -> int:
        if isinstance(self._values[index], Indices):
            raise DamageError("an instruction writes to a list")
        return index


def _target(operator: Table) -> str:
    """`aten.add.out` for `aten::add` and `out`."""
    namespace, _, name = operator["name"].rpartition("::")
    return f"{namespace or 'aten'}.{name}.{operator['overload'] or 'default'}"


def _keywords(tree_spec: str) -> list[str]:
    """The names of the inputs that are passed by keyword, unless some of those are nested."""
    nesting = Nesting.from_json(tree_spec)
    if nesting is None or len(parts := nesting.children or ()) != 2:
        return []
    is_flat = all(child.children is None for child in parts[1].children or ())
    return (parts[1].keys or []) if is_flat else []


class Delegates:
    def __init__(
        self,
        tables: Sequence[Table],
        wiring: Wiring,
        container: Container,
        last_uses: Mapping[int, int],
    ) -> None:
        """`last_uses` has, by a value's index, the last instruction that takes it."""
        self._last_uses = last_uses
        self._tables, self._wiring, self._container = tables, wiring, container
        self.inner_keys: dict[str, str] = {}
        """The key that each result of an opened delegate has inside it."""

    def call(self, index: int, arguments: Sequence[int]) -> RawNode:
        table = item(self._tables, index, "delegate")
        wiring = self._wiring
        backend = table["id"] or "unnamed backend"
        span = self._container.blob(table)
        if not all(wiring.values.members(argument) == (argument,) for argument in arguments):
            raise DamageError("a delegate is passed a list")
        reader = READERS.get(backend)
        opened = (
            reader(Blob(span, len(arguments), self._container, wiring.name)) if reader else None
        )
        self._container.claims.append(Claim(span, "graph" if opened else "delegate", backend))
        vela = vela_stream(span) if backend == ETHOS_U else None
        if known := opened or vela:
            count = max(len(arguments) - len(known.outputs), 0)
        else:
            count = self._input_count(arguments)
        operands = [wiring.read(argument, "delegate") for argument in arguments[:count]]
        graph = RawGraph([], [])
        if opened:
            operands = [item(operands, place, "a delegate's input") for place, _ in opened.inputs]
            graph = self._joined(opened, arguments[:count], arguments[count:])
        stated = ((spec["key"], spec.small_bytes("value")) for spec in table["compile_specs"])
        specs = tuple(row for key, value in stated for row in compile_specs(key, value))
        graph = replace(graph, backend=backend, size=span.length, compile_specs=specs)
        graph.scratch = vela.scratch if vela else None
        given = {str(place): value for place, value in enumerate([graph, *operands])}
        node = wiring.add_op(_CALL, given, arguments[count:])
        if vela:
            dtypes = [wiring.values.raw_value(argument).dtype for argument in arguments]
            node.miswiring = vela.miswiring(dtypes[:count], dtypes[count:])
        for result, output in zip(node.results, graph.outputs, strict=False):
            self.inner_keys[result.key] = output.value.id
        return node

    def _input_count(self, arguments: Sequence[int]) -> int:
        """Where the outputs start, which only the blob states.

        They are the last arguments, new, and numbered in a row. A view is new too: it is told by
        lying on a tensor of another shape that is still needed, or by being the only input.
        """
        wiring = self._wiring
        count = len(arguments)
        while count and not wiring.is_defined(index := arguments[count - 1]):
            if count < len(arguments):
                tensor = wiring.values[index]
                base = wiring.lifetimes.base_of(tensor)
                is_view = base is not None and (
                    count == 1
                    or not wiring.lifetimes.was_read(base)
                    or self._last_uses.get(base, 0) >= wiring.position
                )
                if is_view or index + 1 != arguments[count]:
                    break
            count -= 1
        return count

    def _joined(self, opened: BlobGraph, inputs: Sequence[int], outputs: Sequence[int]) -> RawGraph:
        raw_value = self._wiring.values.raw_value
        nodes = []
        results = []
        for place, inner in opened.inputs:
            outer = raw_value(inputs[place])
            bridge = self._bridge(outer, inner, opened.converts)
            name = self._wiring.name("argument")
            nodes += [RawNode(name, name, [outer if bridge else inner], "input"), *bridge]
        if any(raw_value(inputs[place]).is_bounded for place, _ in opened.inputs):
            for node in (inner for inner in opened.nodes if inner.role == "activation"):
                node.results = [replace(result, is_bounded=True) for result in node.results]
        nodes += opened.nodes
        for index, inner in zip(outputs, opened.outputs, strict=True):
            outer = raw_value(index)
            bridge = self._bridge(inner, outer, opened.converts)
            nodes += bridge
            results.append(RawOutput(Ref(outer.key if bridge else inner.key)))
        return RawGraph(nodes, results)

    def _bridge(self, source: RawValue, result: RawValue, converts: bool) -> list[RawNode]:
        """An op for where the two sides of a delegate's edge see the same bytes differently."""
        arguments: dict[str, Any] = {"self": Ref(source.key)}
        if None in (source.dtype, result.dtype, source.shape, result.shape):
            return []
        if source.dtype != result.dtype:
            target = "memory.to" if converts else "memory.reinterpret"
            arguments["dtype"] = result.dtype
        elif (order := _permutation(source, result)) is not None:
            target, arguments["dims"] = "memory.permute", order
        else:
            return []
        return [self._wiring.name.op(target, arguments, [result])]


def _permutation(source: RawValue, result: RawValue) -> tuple[int, ...] | None:
    """Outside, a channels-last tensor has its NCHW shape. Inside, it has the shape in memory."""
    outer, inner = (source, result) if source.dim_order else (result, source)
    order, shape = outer.dim_order or (), outer.shape or ()
    if order == tuple(sorted(order)) or inner.shape != tuple(shape[axis] for axis in order):
        return None
    return order if outer is source else tuple(map(order.index, range(len(order))))
