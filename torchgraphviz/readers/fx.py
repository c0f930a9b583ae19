"""Reads a live fx graph, with what its observers and its backends' notes say. Changes nothing."""

import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
from msgspec.structs import replace
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from torchgraphviz.dialects import metadata_fields
from torchgraphviz.dialects.tosa import ARM_MARK
from torchgraphviz.ir import Ref
from torchgraphviz.ir.op import Annotation, ModuleCall, Parameters
from torchgraphviz.ir.tensor import TensorRole
from torchgraphviz.readers.fx_scales import backend_annotations, is_observer, observer_parameters
from torchgraphviz.readers.fx_types import (
    TypeFinder,
    dim_order,
    is_sequence,
    raw_value,
    symbol_facts,
    torch_name,
    values_of,
)
from torchgraphviz.readers.raw import (
    Nesting,
    RawGraph,
    RawNode,
    RawOutput,
    RawValue,
    module_calls,
    named_outputs,
    source_line,
    with_roles,
)

_INPUT: TensorRole = "input"
_ROLES: dict[str, TensorRole] = {
    "PARAMETER": "parameter",
    "BUFFER": "buffer",
    "CONSTANT_TENSOR": "constant",
    "CUSTOM_OBJ": "constant",
    "TOKEN": "constant",
}
_ROLES_BY_DESCRIPTION: dict[str, TensorRole] = {
    "ParamAOTInput": "parameter",
    "BufferAOTInput": "buffer",
}
_ROLES_BY_PREFIX: dict[str, TensorRole] = {"p_": "parameter", "b_": "buffer", "c_": "constant"}


def read_exported(program: Any) -> RawGraph:
    signature = program.graph_signature
    weights = {**program.constants, **program.state_dict}
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = {spec.arg.name: spec for spec in signature.input_specs}
    stored = {
        node: (_ROLES[spec.kind.name], spec.target or node.name, weights.get(spec.target))
        for node in placeholders
        if (spec := specs.get(node.name)) and spec.kind.name in _ROLES
    }
    raw = _FxReader(program.graph_module, stored, distrust_metadata=False).read()
    specified = [(spec.kind.name, spec.target or "") for spec in signature.output_specs]
    outputs = with_roles(raw, specified)
    updated = {name for kind, name in specified if "MUTATION" in kind}
    for node in raw.nodes:
        # Memory planning leaves `spec`, and only a buffer that asks for it gets its first value.
        meta = node.handle.meta if isinstance(node.handle, Node) else {}
        is_updated = node.role == "buffer" and node.target in updated
        node.starts_unset = is_updated and "spec" in meta and not meta.get("et_init_buffer")
    calls = program.module_call_graph
    tree = calls[0].signature.out_spec if calls and calls[0].signature else None
    outputs = named_outputs(outputs, None if tree is None else _nesting(tree))
    ranges, names = symbol_facts(program.graph, program.range_constraints)
    return replace(raw, outputs=outputs, ranges=ranges, symbol_names=names)


def read_module(module: GraphModule) -> RawGraph:
    # The module of an exported program has placeholders for weights that it does not hold.
    stored = {}
    is_lifted = not hasattr(module.graph._codegen, "pytree_info")
    for node in module.graph.find_nodes(op="placeholder"):
        if role := _ROLES_BY_DESCRIPTION.get(type(node.meta.get("desc")).__name__):
            stored[node] = role, node.meta["desc"].target, None
        elif is_lifted and "val" in node.meta and (role := _ROLES_BY_PREFIX.get(node.name[:2])):
            stored[node] = role, node.name[2:], None
        else:
            is_lifted = False  # Weights come before the first input.
    raw = _FxReader(module, stored, distrust_metadata=True).read()
    used = {node.target for node in raw.nodes}
    spare = [
        RawNode(name, name, [raw_value(name, weight)], "parameter", values=values_of(weight))
        for name, weight in (*module.named_parameters(), *module.named_buffers())
        if name not in used
    ]
    ranges, names = symbol_facts(module.graph, {})
    return replace(raw, ranges=ranges, symbol_names=names, spare_weights=spare)


class _FxReader:
    def __init__(
        self,
        module: GraphModule,
        stored: Mapping[Node, tuple[TensorRole, str, object]],
        distrust_metadata: bool,
    ) -> None:
        self._module, self._stored = module, stored
        self._types = TypeFinder(distrust_metadata)
        self._nodes: dict[str, RawNode] = {}
        self._meanings: dict[Node, Any] = {}
        self._stacks: dict[tuple[Any, ...], tuple[ModuleCall, ...]] = {}
        self._signatures: dict[object, tuple[str, list[str]]] = {}

    def read(self) -> RawGraph:
        outputs = []
        # Backends add placeholders among the ops; an archive lists them first, and ids must agree.
        for node in sorted(self._module.graph.nodes, key=lambda node: node.op != "placeholder"):
            if node.op == "output":
                outputs = [RawOutput(value) for value in _leaves(self._argument(node.args))]
            elif node.op == "placeholder":
                role, name, weight = self._stored.get(node, (_INPUT, node.name, None))
                self._add_source(node, role, name, weight)
            elif node.op == "get_attr":
                self._add_attribute(node)
            elif not self._select_result(node):
                self._add_op(node)
        return RawGraph(list(self._nodes.values()), outputs)

    def _add_source(self, node: Node, role: TensorRole, name: str, weight: object) -> None:
        values = None
        if isinstance(weight, torch.Tensor):
            values = values_of(weight)
            self._types.note(node, weight)
        value = self._types.value(node)
        result = raw_value(node.name, value)
        if role == "input":
            # A final program states the order that its file will, which strides may leave open.
            planned = getattr(node.meta.get("spec"), "dim_order", None)
            result = replace(result, dim_order=tuple(planned) if planned else dim_order(value))
        raw = RawNode(node.name, name, [result], role)
        raw.values, raw.handle, raw.annotations = values, node, backend_annotations(node, ())
        self._nodes[node.name], self._meanings[node] = raw, Ref(node.name)

    def _add_attribute(self, node: Node) -> None:
        *path, name = str(node.target).split(".")
        owner = reduce(getattr, path, self._module)
        value = getattr(owner, name)
        if isinstance(value, GraphModule):
            self._meanings[node] = _FxReader(value, {}, distrust_metadata=False).read()
        elif hasattr(value, "backend_id"):
            original = getattr(value, "original_module", None)
            inner = RawGraph([], []) if original is None else read_exported(original)
            blob = getattr(value, "processed_bytes", b"")
            # Most programs have no delegate, and need not wait for this import.
            from torchgraphviz.readers.pte import as_delegate

            self._meanings[node] = as_delegate(inner, value.backend_id, blob)
        else:
            self._add_source(node, _role_of(owner, name), str(node.target), value)

    def _select_result(self, node: Node) -> bool:
        """Treat `getitem` on an op with many results as a name for one of them."""
        if node.target is not operator.getitem or not isinstance(node.args[0], Node):
            return False
        whole = self._nodes.get(node.args[0].name)
        index = node.args[1]
        if not (whole and whole.returns_many and isinstance(index, int)):
            return False
        index = index + len(whole.results) if index < 0 else index
        whole.results += [
            RawValue(f"{whole.name}.{i}") for i in range(len(whole.results), index + 1)
        ]
        key = whole.results[index].key
        value = self._types.value(node)
        if whole.results[index].dtype is None:
            whole.results[index] = raw_value(key, value)
        whole.annotations += [replace(a, index=index) for a in backend_annotations(node, ())]
        self._meanings[node] = Ref(key)
        return True

    def _add_op(self, node: Node) -> None:
        if node.target not in self._signatures:
            self._signatures[node.target] = _signature(node)
        target, names = self._signatures[node.target]
        positions = [*names[: len(node.args)], *map(str, range(len(names), len(node.args)))]
        given = dict(zip(positions, node.args, strict=True)) | dict(node.kwargs)
        order = [name for name in names if name in given] + [n for n in given if n not in names]
        raw = RawNode(node.name, target, [], handle=node, modules=self._module_calls(node))
        raw.arguments = {name: self._argument(given[name]) for name in order}
        raw.source = source_line(node.meta.get("stack_trace"))
        raw.lineage, raw.debug_handle = lineage_of(node), node.meta.get("debug_handle")
        raw.annotations = backend_annotations(node, positions)
        raw.is_for_arm = ARM_MARK in (node.meta.get("custom") or ())
        if node.op == "call_module":
            self._describe_module(node, raw)
        value = self._types.value(node)
        if value is None and (out := node.kwargs.get("out")):
            # An out variant with a list of results returns nothing, and fills what it is given.
            value = map_arg(out, self._types.value)
        if is_sequence(value) or (value is None and _is_unpacked_call(node, raw)):
            raw.returns_many = True
            raw.results = [raw_value(f"{node.name}.{i}", v) for i, v in enumerate(value or ())]
            self._meanings[node] = tuple(Ref(result.key) for result in raw.results)
            if not node.meta.keys().isdisjoint(metadata_fields()):
                raw.annotations = []  # They stand again on each result that they apply to.
        elif value is not None or node.users:
            raw.results, self._meanings[node] = [raw_value(node.name, value)], Ref(node.name)
        self._nodes[node.name] = raw

    def _describe_module(self, node: Node, raw: RawNode) -> None:
        path = str(node.target)
        module = self._module.get_submodule(path)
        raw.target = f"nn.{type(module).__name__}"
        if is_observer(module):
            self._types.copy(node, node.all_input_nodes[0])
            raw.target = f"observer.{type(module).__name__}"
            if parameters := observer_parameters(module):
                raw.annotations = [Annotation(parameters)]
            return
        if type(module).__module__.startswith("torch.ao.nn") and "quantized" in str(type(module)):
            reason = "eager quantized modules are not read"
            raw.annotations = [Annotation(Parameters(unreadable=reason))]
        raw.modules = raw.modules or (ModuleCall(path, type(module).__name__),)
        for name, weight in (*module.named_parameters(), *module.named_buffers()):
            key = f"{path}.{name}"
            role: TensorRole = "parameter" if isinstance(weight, torch.nn.Parameter) else "buffer"
            stored = RawNode(key, key, [raw_value(key, weight)], role, values=values_of(weight))
            self._nodes.setdefault(key, stored)
            raw.arguments[name] = Ref(key)

    def _module_calls(self, node: Node) -> tuple[ModuleCall, ...]:
        stack = tuple((node.meta.get("nn_module_stack") or {}).items())
        if stack not in self._stacks:
            self._stacks[stack] = module_calls(
                (key, path, getattr(kind, "__name__", str(kind))) for key, (path, kind) in stack
            )
        return self._stacks[stack]

    def _argument(self, value: Any) -> Any:
        if value is None or type(value) in (int, float, bool, str):
            return value
        if isinstance(value, Node):
            return self._meanings[value]
        if isinstance(value, list | tuple | dict):
            return tuple(map(self._argument, value.values() if isinstance(value, dict) else value))
        if isinstance(value, slice):
            return ("slice", *self._argument((value.start, value.stop, value.step)))
        if isinstance(value, torch._ops.OperatorBase):
            return _operator_name(value)
        # The text of an arbitrary object may hold its address, which would differ between runs.
        has_own_text = " at 0x" not in str(value) and not callable(value)
        return torch_name(value) if has_own_text else getattr(value, "__name__", "object")


def _is_unpacked_call(node: Node, raw: RawNode) -> bool:
    """Whether it calls a subgraph, and all that read it pick one of its results."""
    calls_subgraph = any(isinstance(item, RawGraph) for item in raw.arguments.values())
    is_unpacked = bool(node.users) and all(u.target is operator.getitem for u in node.users)
    return calls_subgraph and is_unpacked


def lineage_of(node: Node) -> tuple[str, ...]:
    names = []
    sources = node.meta.get("from_node")
    while sources:
        names.append(sources[0].name)
        sources = sources[0].from_node
    return tuple(dict.fromkeys(reversed(names)))[::-1]


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if type(value) is tuple else [value]


def _role_of(owner: torch.nn.Module, name: str) -> TensorRole:
    if name in getattr(owner, "_parameters", ()):
        return "parameter"
    return "buffer" if name in getattr(owner, "_buffers", ()) else "constant"


def _operator_name(target: Any) -> str:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return str(target)


def _signature(node: Node) -> tuple[str, list[str]]:
    """The op's name, and the names of its arguments if it has a schema."""
    target: Any = node.target
    if isinstance(target, str):
        return f"method.{target}", []
    if type(target).__name__ in ("EdgeOpOverload", "BackendOpOverload"):
        target = target._op
    overload = target
    if isinstance(target, torch._ops.OpOverloadPacket):
        overloads = target.overloads()
        overload = getattr(target, "default" if "default" in overloads else overloads[0])
    if isinstance(overload, torch._ops.OpOverload):
        return str(target), [argument.name for argument in overload._schema.arguments]
    if isinstance(target, torch._ops.HigherOrderOperator):
        return _operator_name(target), []
    package = (getattr(target, "__module__", None) or "torch").lstrip("_")
    namespace = "memory" if package.endswith("exir.memory") else package.partition(".")[0]
    return f"{namespace}.{getattr(target, '__name__', type(target).__name__)}", []


def _nesting(tree: Any) -> Nesting:
    return Nesting(tree.context, None if tree.is_leaf() else list(map(_nesting, children_of(tree))))


def children_of(tree: Any) -> list[Any]:
    """The children of a TreeSpec.

    torch 2.9 has only `children_specs`, which later versions warn about.
    """
    return list(tree.children() if hasattr(tree, "children") else tree.children_specs)
