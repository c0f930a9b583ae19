"""Numbers the nodes that a reader reported, and wires subgraphs to what is around them."""

import keyword
import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from torchgraphviz.dialects import identify, kind_of, named
from torchgraphviz.errors import ReadError
from torchgraphviz.ir import Argument, Graph, Op, Output, Ref, Scope, Size, Tensor
from torchgraphviz.ir.graph import GraphStage, ScopeKind
from torchgraphviz.ir.op import Annotation, refs_in
from torchgraphviz.ir.sizes import Symbol, substitute, symbols_in
from torchgraphviz.readers.raw import RawGraph, RawNode, RawValue

MAX_SUBGRAPH_DEPTH = 32
_SHALLOW = 3
"""A model whose modules nest no deeper than this is its own, and wraps no other."""


class _Calling(Struct, frozen=True):
    """How a higher-order op passes the arguments after its last subgraph to its subgraphs."""

    kind: ScopeKind
    labels: tuple[str, ...] = ()
    changing_groups: int = 0
    """The leading groups of operands that differ on each turn of a loop."""


_CALLING = {
    "cond": _Calling("branch", ("cond true", "cond false")),
    "while_loop": _Calling("loop", ("while_loop condition", "while_loop body"), 1),
    "loop": _Calling("loop", ("loop body",), 1),
    "map_impl": _Calling("loop", ("map body",), 1),
    "scan": _Calling("loop", ("scan body",), 2),
    "wrap_with_set_grad_enabled": _Calling("region", ("grad mode",)),
    "wrap_with_autocast": _Calling("region", ("autocast",)),
    "executorch_call_delegate": _Calling("delegate"),
}


class Assembly(Struct):
    """A graph whose quantization is not recognised yet, with the evidence for doing so."""

    graph: Graph
    annotations: dict[str, list[Annotation]] = field(default_factory=dict)
    spare_weights: list[Tensor] = field(default_factory=list)
    handles: dict[str, object] = field(default_factory=dict)
    """The reader's own node for each id."""


def assemble(methods: Mapping[str, RawGraph], stage: GraphStage = "program") -> Assembly:
    assembler = _Assembler()
    for name, raw in methods.items():
        assembler.add_method(name, raw)
        # Only `to_executorch` gives a program's ops memory of their own.
        if stage == "program" and any(node.target == "memory.alloc" for node in raw.nodes):
            stage = "final"
    return assembler.finish(stage)


class _Assembler:
    def __init__(self) -> None:
        self._ops: list[Op] = []
        self._tensors: list[Tensor] = []
        self._outputs: list[Output] = []
        self._scopes: list[Scope] = []
        self._symbols: dict[str, Symbol] = {}
        self._annotations: dict[str, list[Annotation]] = {}
        self._spare: list[Tensor] = []
        self._handles: dict[str, object] = {}
        self._model_name = ""

    def finish(self, stage: GraphStage) -> Assembly:
        parts = tuple(self._ops), tuple(self._tensors), tuple(self._outputs), tuple(self._scopes)
        name = self._model_name or "model"
        # A thin wrapper written for export says less than the model inside it.
        outermost = {op.modules[0].type for op in self._ops if op.modules}
        if len(outermost) == 1 and any(len(op.modules) > _SHALLOW for op in self._ops):
            name = f"{outermost.pop()} in {name}"
        graph = Graph(name, *parts, tuple(self._symbols.values()), stage=stage)
        return Assembly(graph, self._annotations, self._spare, self._handles)

    def add_method(self, name: str, raw: RawGraph) -> None:
        self._name_size = SizeNamer(name, raw, self._symbols)
        scope = Scope(name, "method", name, backend=raw.backend, method=name)
        self._spare += [
            self._tensor("", node, node.results[0], scope) for node in raw.spare_weights
        ]
        results = self._add_scope(scope, raw, [], 0, 0)
        outputs = [output for output in raw.outputs if output.role == "output"]
        for index, (output, result) in enumerate(zip(outputs, results, strict=True)):
            label = output.name or (f"output {index}" if len(outputs) > 1 else "output")
            tensor, literal = (result.id, "") if isinstance(result, Ref) else (None, str(result))
            self._outputs.append(Output(label, "output", name, tensor, literal, keys=output.keys))

    def _add_scope(
        self, scope: Scope, raw: RawGraph, operands: list[Argument], changing: int, depth: int
    ) -> list[Argument]:
        if depth > MAX_SUBGRAPH_DEPTH:
            raise ReadError(f"Subgraphs are nested more than {MAX_SUBGRAPH_DEPTH} deep.")
        self._scopes.append(scope)
        known: dict[str, Argument] = {}
        position = 0
        for node in raw.nodes:
            if node.role != "input" or scope.kind == "method":
                self._add_node(node, _resolved(node.arguments, known), scope, known, depth)
                continue
            given = {"initial": operands[position]} if position < len(operands) else {}
            if given and position >= changing:
                known[node.results[0].key] = given["initial"]
            else:
                carry = replace(node, role="activation", target="loop.carry")
                self._add_node(carry, given, scope, known, depth)
            position += 1
        results = []
        for output in raw.outputs:
            value = _resolved(output.value, known)
            if output.role == "output":
                results.append(value)
            elif isinstance(value, Ref):
                self._outputs.append(Output(output.name, "state", scope.name, value.id))
        return results

    def _add_node(
        self,
        node: RawNode,
        arguments: dict[str, Any],
        scope: Scope,
        known: dict[str, Argument],
        depth: int,
    ) -> None:
        id = f"%{len(self._handles)}"
        self._handles[id] = node.handle
        if node.annotations:
            self._annotations[id] = node.annotations
        if node.modules and not node.modules[0].path:
            if not self._model_name and scope.kind in ("method", "delegate"):
                self._model_name = node.modules[0].type
            node = replace(node, modules=tuple(call for call in node.modules if call.path))
        inner_results = None
        place = len(self._ops)
        arguments = _with_subgraphs_apart(arguments)
        if RawGraph in map(type, arguments.values()):
            arguments, inner_results = self._add_subgraphs(id, node, arguments, scope, depth)
        if inner_results is not None:
            known.update(zip((value.key for value in node.results), inner_results, strict=False))
            results: tuple[str, ...] = ()
        else:
            count = len(node.results)
            results = (
                tuple(f"{id}.{i}" for i in range(count)) if node.returns_many else (id,) * count
            )
            for result, value in zip(results, node.results, strict=True):
                self._tensors.append(self._tensor(result, node, value, scope))
                known[value.key] = Ref(result)
            # Whoever reads the memory that an out variant has filled reads its results.
            if "out" in node.arguments:
                filled = refs_in(node.arguments["out"])
                known.update((ref.id, Ref(id)) for ref, id in zip(filled, results, strict=False))
        if node.role == "activation":
            kind, spec = identify(node.target, arguments)
            op = Op(
                id=id,
                name=node.name,
                target=node.target,
                kind=kind,
                arguments=named(arguments, spec),
                results=results,
                scope=scope.name,
                modules=node.modules,
                source=node.source,
                role="compute" if inner_results is None else "call",
                spec=spec,
                family=spec.family,
                lineage=node.lineage,
                debug_handle=node.debug_handle,
                miswiring=node.miswiring,
                is_for_arm=node.is_for_arm,
            )
            self._ops.insert(place, op)

    def _add_subgraphs(
        self, id: str, node: RawNode, arguments: dict[str, Any], scope: Scope, depth: int
    ) -> tuple[dict[str, Any], list[Argument] | None]:
        """The arguments left to the op, and the inner results if they are the op's results too."""
        kind = kind_of(node.target)
        bodies = {name: body for name, body in arguments.items() if isinstance(body, RawGraph)}
        calling = _CALLING.get(kind, _Calling("branch"))
        names = list(arguments)
        passed = names[names.index(list(bodies)[-1]) + 1 :] if kind in _CALLING else []
        values = (arguments[name] for name in passed)
        groups = [value if isinstance(value, tuple) else (value,) for value in values]
        operands = [operand for group in groups for operand in group]
        changing = sum(map(len, groups[: calling.changing_groups]))
        kept = {name: value for name, value in arguments.items() if name not in passed}
        for index, (name, body) in enumerate(bodies.items()):
            labels = calling.labels if len(calling.labels) == len(bodies) else ()
            label = body.backend or (labels[index] if labels else f"{kind} {index}")
            if label == "grad mode":
                label = "enable_grad" if arguments.get("0") else "no_grad"
            inner = Scope(
                name=f"{scope.name}/{label} {id}",
                kind=calling.kind,
                label=label,
                parent=scope.name,
                caller=id,
                backend=body.backend or scope.backend,
                size=body.size,
                compile_specs=body.compile_specs,
                scratch=body.scratch,
                method=scope.method,
            )
            results = self._add_scope(inner, body, operands, changing, depth + 1)
            if body.backend and not body.nodes:
                return {**arguments, name: label}, None
            if calling.kind in ("region", "delegate"):
                return {**kept, name: label}, results
            kept[name] = tuple(results)
        return kept, None

    def _tensor(self, id: str, node: RawNode, value: RawValue, scope: Scope) -> Tensor:
        node_name = node.name + id[id.index(".") :] if "." in id else node.name
        if node.role == "activation":
            name = value.key if node.keys_are_names else node_name
            module = node.modules[-1].path if node.modules else ""
        else:
            name = node.target
            module = node.target.rpartition(".")[0]
        return Tensor(
            id=id,
            name=name,
            node=node_name,
            role=node.role,
            dtype=value.dtype,
            shape=None if value.shape is None else tuple(map(self._name_size, value.shape)),
            scope=scope.name,
            module=module,
            size=None if value.size is None else self._name_size(value.size),
            values=node.values,
            dim_order=value.dim_order,
            is_bounded=value.is_bounded,
            starts_unset=node.starts_unset,
        )


def _with_subgraphs_apart(arguments: dict[str, Any]) -> dict[str, Any]:
    """A subgraph inside a tuple, such as the mask of `flex_attention`, becomes an argument."""
    for name, value in list(arguments.items()):
        if type(value) is tuple and RawGraph in map(type, value):
            inner = {f"{name}.{i}": item for i, item in enumerate(value) if type(item) is RawGraph}
            arguments[name] = tuple(None if type(item) is RawGraph else item for item in value)
            arguments.update(inner)
    return arguments


def _resolved(value: Any, known: Mapping[str, Argument]) -> Any:
    """The value with ids in place of the reader's keys."""
    kind = type(value)
    if kind is Ref:
        if value.id not in known:
            raise ReadError(
                f"The graph uses {value.id!r} before defining it. Export the model again."
            )
        return known[value.id]
    if kind is tuple:
        return tuple([_resolved(item, known) for item in value])
    if kind is dict:
        return {name: _resolved(item, known) for name, item in value.items()}
    return value


class SizeNamer:
    """Rewrites the sizes of one method, and adds its symbols to those of the whole program."""

    def __init__(self, method: str, raw: RawGraph, symbols: dict[str, Symbol]) -> None:
        self._method, self._raw, self._symbols = method, raw, symbols
        self._names: dict[str, Size] = {}
        self._rewritten: dict[Size, Size] = {}
        axes = []
        for node in (node for node in raw.nodes if node.role == "input"):
            for value in node.results:
                for axis, size in enumerate(value.shape or ()):
                    axes.append((substitute(size, {}), f"{node.name}_dim{axis}"))
                axes.append((substitute(value.size or 0, {}), node.name))
        # An axis lends its name only to a symbol that is its whole size.
        for size, axis_name in axes:
            if isinstance(size, str) and size.isidentifier():
                self._declare(size, axis_name, is_data_dependent=False)
        for size, axis_name in axes:
            for symbol in symbols_in(size):
                self._declare(symbol, f"{axis_name}_base", is_data_dependent=False)

    def __call__(self, size: Size) -> Size:
        if isinstance(size, int):
            return size
        if size not in self._rewritten:
            for symbol in symbols_in(substitute(size, {})):
                self._declare(symbol, symbol, is_data_dependent=True)
            self._rewritten[size] = substitute(size, self._names)
        return self._rewritten[size]

    def _declare(self, symbol: str, fallback: str, is_data_dependent: bool) -> None:
        if symbol in self._names:
            return
        name = self._raw.symbol_names.get(symbol, fallback)
        if not name.isidentifier() or keyword.iskeyword(name) or name in self._names.values():
            name = symbol
        bounds = self._raw.ranges.get(symbol, (None, None))
        if (taken := self._symbols.get(name)) and (taken.low, taken.high) != bounds:
            name += "_" + re.sub(r"\W", "_", self._method)
        self._names[symbol] = name
        self._symbols[name] = Symbol(name, *bounds, is_data_dependent)
