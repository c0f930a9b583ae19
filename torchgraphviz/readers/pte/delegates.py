"""A call of a delegate: its blob opened if we know the backend, and joined to what is around it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchgraphviz.ir.op import Ref
from torchgraphviz.readers.limits import DamageError
from torchgraphviz.readers.pte.blob import Blob, Opened
from torchgraphviz.readers.pte.container import Claim, Container
from torchgraphviz.readers.pte.flatbuffer import Table, item
from torchgraphviz.readers.pte.tosa import read_tosa
from torchgraphviz.readers.pte.vulkan import read_vulkan
from torchgraphviz.readers.pte.wiring import Wiring
from torchgraphviz.readers.pte.xnnpack import read_xnnpack
from torchgraphviz.readers.raw import RawGraph, RawNode, RawOutput, RawValue

READERS: Mapping[str, Callable[[Blob], Opened | None]] = {
    "XnnpackBackend": read_xnnpack,
    "VulkanBackend": read_vulkan,
    "TOSABackend": read_tosa,
}
"""Each gives None for a blob of a version that it does not know."""
_CALL = "higher_order.executorch_call_delegate"
_LONGEST_SPEC = 200


class Delegates:
    def __init__(self, tables: Sequence[Table], wiring: Wiring, container: Container) -> None:
        self._tables, self._wiring, self._container = tables, wiring, container
        self.inner_keys: dict[str, str] = {}
        """For each result of an opened delegate, the key that it has inside."""

    def call(self, index: int, arguments: Sequence[int]) -> None:
        table, wiring = item(self._tables, index, "delegate"), self._wiring
        backend, span = table["id"] or "unnamed backend", self._container.blob(table)
        if not all(wiring.values.members(each) == (each,) for each in arguments):
            raise DamageError("a delegate is passed a list")
        reader = READERS.get(backend)
        opened = (
            reader(Blob(span, len(arguments), self._container, wiring.name)) if reader else None
        )
        self._container.claims.append(Claim(span, "graph" if opened else "delegate", backend))
        count = len(arguments) - len(opened.outputs) if opened else self._input_count(arguments)
        operands = [wiring.read(each, "delegate") for each in arguments[:count]]
        graph = RawGraph([], [])
        if opened:
            operands = [item(operands, place, "a delegate's input") for place, _ in opened.inputs]
            graph = self._joined(opened, arguments[:count], arguments[count:])
        specs = tuple(_compile_spec(spec) for spec in table["compile_specs"])
        graph = replace(graph, backend=backend, size=span.length, compile_specs=specs)
        given = {str(place): value for place, value in enumerate([graph, *operands])}
        node = wiring.add_op(_CALL, given, arguments[count:])
        for result, output in zip(node.results, graph.outputs, strict=False):
            self.inner_keys[result.key] = output.value.id

    def _input_count(self, arguments: Sequence[int]) -> int:
        """Where the outputs start, which only the blob states.

        They are the last arguments, new, and numbered in a row. A view is new too: it is told by
        lying on a tensor of another shape that nothing else has read.
        """
        wiring, count = self._wiring, len(arguments)
        while count and not wiring.is_defined(index := arguments[count - 1]):
            if count < len(arguments):
                tensor = wiring.values[index]
                base = wiring.lifetimes.base_of(tensor)
                is_view = base is not None and not wiring.lifetimes.was_read(base)
                if is_view or index + 1 != arguments[count]:
                    break
            count -= 1
        return count

    def _joined(self, opened: Opened, inputs: Sequence[int], outputs: Sequence[int]) -> RawGraph:
        described, nodes, results = self._wiring.values.described, [], []
        for place, inner in opened.inputs:
            outer = described(inputs[place])
            bridge = self._bridge(outer, inner, opened.converts)
            name = self._wiring.name("argument")
            nodes += [RawNode(name, name, [outer if bridge else inner], "input"), *bridge]
        nodes += opened.nodes
        for index, inner in zip(outputs, opened.outputs, strict=True):
            outer = described(index)
            nodes += (bridge := self._bridge(inner, outer, opened.converts))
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


def _compile_spec(table: Table) -> tuple[str, str]:
    """Values are bytes, and backends put text, numbers or whole flatbuffers in them."""
    value = table.small_bytes("value")
    text = value.decode(errors="replace")
    if len(value) <= _LONGEST_SPEC and text.isprintable() and "\ufffd" not in text:
        return table["key"], text
    return table["key"], f"0x{value.hex()}" if len(value) <= 8 else f"{len(value):,} bytes"
