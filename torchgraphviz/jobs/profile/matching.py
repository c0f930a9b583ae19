"""Gives the times in an ETDump to the ops of its .pte, if the two belong together."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from torchgraphviz.argument_types import Program
from torchgraphviz.dialects.qnn import QNN
from torchgraphviz.dialects.xnnpack import XNNPACK
from torchgraphviz.errors import OptionError, ReadError
from torchgraphviz.ir import Graph, Op
from torchgraphviz.ir.families import PRODUCTS
from torchgraphviz.ir.graph import Scope
from torchgraphviz.ir.op import enclosing_paths
from torchgraphviz.ir.text import counted, listed
from torchgraphviz.jobs.profile.result import TimedOp, TimedStep, Timing
from torchgraphviz.loading import read
from torchgraphviz.readers.pte.etdump import UNNAMED, TimedCall, read_times

_TICKS_A_MS = 1e6
_QNN_OP = re.compile(r"(?P<node>.+?)[: ]OpId_\d+ \(cycles\)")
_XNNPACK_PRODUCT = re.compile("Fully Connected|[Cc]onvolution|Batch Matrix Multiply")


def timing_in(
    graph: Graph, dump: str, method: str | None, place: str, names: Program | None
) -> Timing:
    if not (calls := read_times(dump)):
        raise ReadError(
            f"{dump} has no times of instructions. Build the runner with "
            "EXECUTORCH_ENABLE_EVENT_TRACER=ON, and run the method at least once."
        )
    inside: dict[str, list[Op]] = defaultdict(list)
    for op in graph.ops:
        if op.role == "compute" and graph.scope[op.scope].backend:
            inside[graph.scope[op.scope].caller or ""].append(op)
    method, calls = _calls_of_one_method(graph, calls, method, dump, inside)
    total = statistics.median(call.total or call.ticks.total() for call in calls) / _TICKS_A_MS
    delegates = {scope.caller: scope for scope in graph.scopes if scope.kind == "delegate"}
    ops = []
    for instruction in graph.instructions:
        ticks = [call.ticks[instruction.index] for call in calls]
        if instruction.method == method and instruction.op and any(ticks):
            ms = statistics.median(ticks) / _TICKS_A_MS
            op = graph.op[instruction.op]
            ops.append(_timed(op, delegates.get(op.id), inside[op.id], ms, ms / (total or 1)))
    steps = sorted(_steps(graph, calls, method, inside, names), key=lambda step: -step.amount)
    ops.sort(key=lambda op: -op.ms)
    return Timing(total, tuple(ops), len(calls), method, place, tuple(steps))


def _steps(
    graph: Graph,
    calls: list[TimedCall],
    method: str,
    inside: Mapping[str, Sequence[Op]],
    names: Program | None,
) -> Iterator[TimedStep]:
    """The ops inside each delegate that times them."""
    delegates = [
        scope for scope in graph.scopes if scope.kind == "delegate" and scope.method == method
    ]
    indices = {
        instruction.op: instruction.index
        for instruction in graph.instructions
        if instruction.method == method
    }
    lowered = None
    for number, delegate in enumerate(delegates):
        id = delegate.caller or ""
        index = indices.get(id, -1)
        ticks = {
            name: statistics.median(call.steps[index][name] for call in calls)
            for name in calls[0].steps[index]
        }
        if delegate.backend == QNN.name:
            # It also reports totals, and times of its own, under names without an op's number.
            found = (match for match in map(_QNN_OP.fullmatch, ticks) if match)
            cycles = Counter[str]()
            for match in found:
                cycles[match["node"]] += round(ticks[match.string])
            if cycles and lowered is None and names is not None:
                lowered = read(names)
            ops = _ops_by_node(lowered, method, number) if lowered else {}
            for node, spent in cycles.items():
                module = ops[node].module if node in ops else ""
                yield TimedStep(id, node, module, spent, "cycles", spent / (cycles.total() or 1))
        elif delegate.backend == XNNPACK.name:
            # `_misfit` has made sure that it times as many layers as the file has.
            layers = iter(op for op in inside.get(id, ()) if op.family in PRODUCTS)
            for name, count in ticks.items():
                layer = next(layers, None) if _XNNPACK_PRODUCT.search(name) else None
                share = count / (sum(ticks.values()) or 1)
                module = layer.module if layer else ""
                yield TimedStep(id, name, module, count / _TICKS_A_MS, "ms", share)


def _ops_by_node(lowered: Graph, method: str, number: int) -> dict[str, Op]:
    """Only in the lowered program do a delegate's ops have the names that QNN was given."""
    scopes = [
        scope.name
        for scope in lowered.scopes
        if scope.kind == "delegate" and scope.method == method
    ]
    return {op.name: op for op in lowered.ops if [op.scope] == scopes[number : number + 1]}


def _timed(op: Op, delegate: Scope | None, inner: Sequence[Op], ms: float, share: float) -> TimedOp:
    if delegate is None:
        return TimedOp(op.id, op.title, op.module, "", ms, share, str(op.source or ""))
    paths = [enclosing_paths(op.module) for op in inner]
    module = max(set(paths[0]).intersection(*paths), key=len, default="") if paths else ""
    name = inner[0].title if len(inner) == 1 else f"delegate of {counted(len(inner), 'op')}"
    source = str(inner[0].source or "") if len(inner) == 1 else ""
    ids = tuple(op.id for op in inner)
    backend = delegate.backend or ""
    return TimedOp(op.id, name if inner else "delegate", module, backend, ms, share, source, ids)


def _calls_of_one_method(
    graph: Graph,
    calls: list[TimedCall],
    method: str | None,
    dump: str,
    inside: Mapping[str, Sequence[Op]],
) -> tuple[str, list[TimedCall]]:
    """A dump names neither its file nor its method, so its instructions must tell."""
    if method is not None and method not in graph.methods:
        raise OptionError(f"The file has no method {method!r}. It has {listed(graph.methods)}.")
    misfits = {m: [_misfit(call, graph, m, inside) for call in calls] for m in graph.methods}
    fitting = [name for name in misfits if not all(misfits[name]) and method in (None, name)]
    of_none = [causes for causes in zip(*misfits.values(), strict=True) if all(causes)]
    if of_none or not fitting:
        cause = of_none[0][0] if of_none else f"no call in it is of {method}"
        raise ReadError(f"{dump} is not of {graph.name}: {cause}. Give the .pte that was run.")
    if len(fitting) > 1:
        raise OptionError(f"{dump} may be of {listed(fitting)}. Set method to one of them.")
    (name,) = fitting
    return name, [call for call, misfit in zip(calls, misfits[name], strict=True) if not misfit]


def _misfit(call: TimedCall, graph: Graph, method: str, inside: Mapping[str, Sequence[Op]]) -> str:
    """Why the call is not one of this method, if it is not."""
    ops = {
        instruction.index: graph.op.get(instruction.op)
        for instruction in graph.instructions
        if instruction.method == method
    }
    backends = {scope.caller: scope.backend for scope in graph.scopes if scope.kind == "delegate"}
    always = {index for index, op in ops.items() if op and op.scope == method}
    if not always <= call.kernels.keys() <= ops.keys():
        return (
            f"it times {counted(len(call.kernels), 'instruction')}, and the file has {len(ops):,}"
        )
    for index, kernel in call.kernels.items():
        if (op := ops[index]) is None:
            continue
        name = kernel.rpartition("::")[2].partition(".")[0] or "a delegate"
        own = "a delegate" if op.id in backends else op.title
        if name != own and not (name == UNNAMED and op.id not in backends):
            return f"its instruction {index} is {name}, and the file's is {own}"
        timed = sum(bool(_XNNPACK_PRODUCT.search(step)) for step in call.steps[index])
        layers = sum(inner.family in PRODUCTS for inner in inside.get(op.id, ()))
        is_described = backends.get(op.id) == XNNPACK.name and call.steps[index]
        if is_described and inside.get(op.id) and timed != layers:
            return f"its delegate {op.id} runs {counted(timed, 'layer')}, and the file's {layers:,}"
    return ""
