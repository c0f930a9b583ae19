"""Turns the JSON of an exported program into the nodes that the live reader would report."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeVar

from msgspec.structs import replace

from torchgraphviz.dialects.tosa import ARM_MARK
from torchgraphviz.errors import ReadError
from torchgraphviz.ir import Ref, Size, Values
from torchgraphviz.ir.op import ModuleCall
from torchgraphviz.ir.tensor import TensorRole
from torchgraphviz.readers.assemble import MAX_SUBGRAPH_DEPTH
from torchgraphviz.readers.limits import MAX_ARGUMENT_DEPTH, DamageError
from torchgraphviz.readers.pt2 import schema
from torchgraphviz.readers.pt2.schema import DTYPES, LAYOUTS, MEMORY_FORMATS, chosen, named
from torchgraphviz.readers.raw import (
    Nesting,
    RawGraph,
    RawNode,
    RawOutput,
    RawValue,
    dim_order_of,
    edge_arguments,
    module_calls,
    named_outputs,
    source_line,
    with_roles,
)

_T = TypeVar("_T")
ValuesOf = Callable[[str], Values | None]
"""Gives the data of a stored tensor by its name."""
OpenDelegate = Callable[[str], RawGraph]
"""Reads a delegate from the text that ExecuTorch saves it as."""

_STORED: dict[str, TensorRole] = {
    "parameter": "parameter",
    "buffer": "buffer",
    "tensor_constant": "constant",
    "custom_obj": "constant",
}
_SCALAR_TYPES = {"int": "SymInt", "float": "SymFloat", "bool": "SymBool"}
_LIST_ITEMS = {
    f"as_{kind}s": f"as_{kind}"
    for kind in ("tensor", "int", "float", "bool", "string", "sym_int", "sym_float", "sym_bool")
} | {
    "as_optional_tensors": "as_optional_tensor",
    "as_nested_tensors": "as_tensors",
    "as_int_lists": "as_ints",
    "as_float_lists": "as_floats",
}
_WRAPPERS = ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor")
_LEAVES: dict[str, Callable[[Any], Any]] = {
    "as_tensor": lambda value: Ref(value.name),
    "as_custom_obj": lambda value: Ref(value.name),
    "as_name": Ref,
    "as_none": lambda _: None,
    "as_int": lambda value: value,
    "as_bool": bool,
    "as_string": str,
    "as_float": float,  # infinities and NaN are saved as text
    "as_complex": lambda value: str(complex(float(value.real), float(value.imag))),
    "as_scalar_type": lambda code: named(DTYPES, code, "dtype"),
    "as_layout": lambda code: named(LAYOUTS, code, "layout"),
    "as_memory_format": lambda code: named(MEMORY_FORMATS, code, "memory format"),
    "as_device": lambda value: f"{value.type}:{value.index}".removesuffix(":None"),
    "as_operator": lambda value: _target(value)[0],  # type: ignore[has-type]
}
_OPERATOR = re.compile(r"(?:torch\.ops|executorch\.exir\.dialects\.\w+\._?ops)\.(.+)|#\w+:(.+)")
_OUTER_COMMA = re.compile(r",(?![^()]*\))")


def read_program(
    program: schema.Program, values_of: ValuesOf, open_delegate: OpenDelegate, depth: int = 0
) -> RawGraph:
    module, signature = program.graph_module, program.graph_module.signature
    raw = _GraphReader(module.graph, open_delegate, depth).read()
    if len(signature.input_specs) != len(module.graph.inputs):
        raise DamageError("its signature and its graph differ in their inputs")
    for node, spec in zip(raw.nodes, signature.input_specs, strict=False):
        kind, fields = chosen(spec)
        if kind in _STORED:
            node.role, node.target = _STORED[kind], _name(fields, f"{kind}_name")
            node.values = values_of(node.target)
        elif kind == "constant_input":
            node.name = node.target = _name(fields, "name")
        elif kind == "token":
            node.role = "constant"
        if node.role != "input":
            node.results = [replace(node.results[0], dim_order=None)]
    specified = []
    for kind, fields in map(chosen, signature.output_specs):
        is_update = kind.endswith("_mutation")
        target = _name(fields, kind.replace("_mutation", "_name")) if is_update else ""
        specified.append((kind.upper(), target))
    outputs = with_roles(raw, specified)
    ranges = {
        symbol: (_bound(extent.min_val), _bound(extent.max_val))
        for symbol, extent in program.range_constraints.items()
    }
    return replace(raw, outputs=named_outputs(outputs, _output_nesting(module)), ranges=ranges)


class _GraphReader:
    def __init__(self, graph: schema.SavedGraph, open_delegate: OpenDelegate, depth: int) -> None:
        if depth > MAX_SUBGRAPH_DEPTH:
            raise ReadError(f"Subgraphs are nested more than {MAX_SUBGRAPH_DEPTH} deep.")
        self._graph, self._open_delegate, self._depth = graph, open_delegate, depth

    def read(self) -> RawGraph:
        nodes = []
        for index, given in enumerate(self._graph.inputs):
            value = self._value(given, f"input {index}")
            if "as_tensor" in given:
                meta = _entry(self._graph.tensor_values, given["as_tensor"].name)
                value = replace(value, dim_order=_dim_order(meta))
            nodes.append(RawNode(value.key, value.key, [value], "input"))
        for node in self._graph.nodes:
            nodes += self._ops(node)
        outputs = _leaves(tuple([self._argument(output) for output in self._graph.outputs]))
        return RawGraph(nodes, [RawOutput(value) for value in outputs])

    def _ops(self, node: schema.Node) -> Iterator[RawNode]:
        """The node, then a `getitem` for each tensor taken out of a list among its results."""
        target, has_schema = _target(node.target)
        outputs = node.outputs
        is_list = len(outputs) == 1 and "as_tensors" in outputs[0]
        if is_list:
            outputs = [{"as_tensor": tensor} for tensor in outputs[0]["as_tensors"]]
        name = node.name or target  # older archives name only results
        results = [self._value(output, f"{name}.{i}") for i, output in enumerate(outputs)]
        raw = RawNode(name, target, results, arguments=self._arguments(node, target, has_schema))
        if is_list or len(results) != 1:
            raw.returns_many = bool(results)
        elif "as_none" in outputs[0]:
            raw.results = []
        elif node.name:
            raw.returns_many = results[0].key != name  # it is then named after its getitem
        else:
            raw.name, raw.returns_many = results[0].key, target.startswith("higher_order.")
            raw.returns_many &= not node.is_hop_single_tensor_return
        raw.modules = _module_calls(node.metadata.nn_module_stack)
        raw.source = source_line(node.metadata.stack_trace)
        raw.lineage = _lineage(node.metadata.from_node)
        raw.is_for_arm = ARM_MARK in node.metadata.custom
        if node.metadata.debug_handle.isdecimal():
            raw.debug_handle = int(node.metadata.debug_handle)
        yield raw
        for result, output in zip(results, outputs, strict=True):
            for index, tensor in enumerate(output.get("as_tensors", ())):
                if not tensor.name.startswith(f"{name}_unused_"):
                    part = self._tensor(tensor.name)
                    item = RawNode(part.key, "operator.getitem", [part], source=raw.source)
                    yield replace(
                        item, modules=raw.modules, arguments={"0": Ref(result.key), "1": index}
                    )

    def _arguments(self, node: schema.Node, target: str, has_schema: bool) -> dict[str, Any]:
        found = {}
        order: tuple[str, ...] = ()
        for index, given in enumerate(node.inputs):
            # An ETRecord does not say which arguments are keywords. A wrapped op's all are.
            is_keyword = given.kind == schema.KEYWORD or "auto_functionalized" in target
            name = given.name if has_schema or is_keyword else ""
            if not name:
                order = edge_arguments().get(target, ()) if has_schema else ()
                name = order[index] if index < len(order) else str(index)
            is_subgraph = "as_graph" in given.arg
            found[name] = self._subgraph(given.arg) if is_subgraph else self._argument(given.arg)
        # ExecuTorch saves as text the two kinds of argument that the schema has no place for.
        first = found.get("0")
        if target == "higher_order.executorch_call_delegate" and isinstance(first, str):
            found["0"] = self._open_delegate(first)
        elif target == "memory.alloc":
            requests = tuple(map(_allocation, found.values()))
            found = {"0": requests[0] if len(requests) == 1 else requests}
        return {name: found[name] for name in order if name in found} | found if order else found

    def _subgraph(self, union: schema.Argument) -> RawGraph:
        return _GraphReader(union["as_graph"].graph, self._open_delegate, self._depth + 1).read()

    def _argument(self, union: Mapping[str, object], depth: int = 0) -> Any:
        kind, value = chosen(union)
        if kind in _LEAVES:
            return _LEAVES[kind](value)
        if depth > MAX_ARGUMENT_DEPTH:
            raise DamageError(f"an argument is nested more than {MAX_ARGUMENT_DEPTH} deep")
        if kind in _WRAPPERS:
            return self._argument(value, depth + 1)
        if kind == "as_graph":
            raise DamageError("it has a subgraph that is no argument of an op")
        if kind == "as_string_to_argument":
            return tuple([self._argument(item, depth + 1) for item in value.values()])
        return tuple([self._argument({_LIST_ITEMS[kind]: item}, depth + 1) for item in value])

    def _value(self, union: schema.Argument, fallback_key: str) -> RawValue:
        kind, value = chosen(union)
        if kind == "as_tensor":
            return self._tensor(value.name)
        if kind == "as_custom_obj":
            return RawValue(value.name)
        scalar = kind.rpartition("_")[2]
        if kind.startswith("as_sym_") and "as_name" in value:
            key = value["as_name"]
            size = _size(_entry(self._graph.sym_int_values, key)) if scalar == "int" else None
            return RawValue(key, _SCALAR_TYPES.get(scalar), size=size)
        size = int(value) if kind == "as_int" else None
        return RawValue(fallback_key, _SCALAR_TYPES.get(scalar), size=size)

    def _tensor(self, name: str) -> RawValue:
        meta = _entry(self._graph.tensor_values, name)
        shape = tuple([_size(size) for size in meta.sizes])
        return RawValue(name, named(DTYPES, meta.dtype, "dtype"), shape)


def _entry(table: Mapping[str, _T], name: str) -> _T:
    if name not in table:
        raise DamageError(f"it does not describe {name[:40]!r}")
    return table[name]


def _name(fields: Mapping[str, object], field: str) -> str:
    if not isinstance(name := fields.get(field), str):
        raise DamageError(f"its signature lacks a {field[:40]!r}")
    return name


def _size(size: schema.SymInt) -> Size:
    if size.as_int is not None:
        return size.as_int
    if size.as_expr is None:
        raise schema.UnknownSchemaError("a kind of size")
    return size.as_expr.expr_str


def _dim_order(meta: schema.TensorMeta) -> tuple[int, ...] | None:
    sizes, strides = (_examples(numbers) for numbers in (meta.sizes, meta.strides))
    is_known = len(sizes) == len(strides) == len(meta.sizes) and meta.layout == schema.STRIDED
    return dim_order_of(sizes, strides) if is_known else None


def _examples(sizes: list[schema.SymInt]) -> list[int]:
    """A symbolic size gives its value in the example input. One that had none is left out."""
    hints = ((size.as_expr and size.as_expr.hint) or size for size in sizes)
    return [hint.as_int for hint in hints if hint.as_int is not None]


def _lineage(from_node: str) -> tuple[str, ...]:
    origins = schema.decoded(from_node, list[schema.Origin]) if from_node[:1] == "[" else None
    names = []
    while origins:
        names.append(origins[0].name)
        origins = origins[0].from_node
    return tuple(dict.fromkeys(reversed(names)))[::-1]


def _bound(end: int | str | None) -> int | None:
    return end if isinstance(end, int) and abs(end) < 2**62 else None


def _allocation(text: object) -> object:
    """The shape and dtype in text such as `(2, 16);7`. One with symbolic sizes stays text."""
    if found := re.fullmatch(r"\(((?:\d{1,18}\b,? ?)*)\);(\d\d?)", str(text)):
        shape = tuple(map(int, re.findall(r"\d+", found[1])))
        return shape, named(DTYPES, int(found[2]), "dtype")
    return text


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if type(value) is tuple else [value]


@lru_cache(maxsize=1024)
def _target(saved: str) -> tuple[str, bool]:
    """The op's name as the live reader spells it, and whether its arguments go by name."""
    if found := _OPERATOR.fullmatch(saved):
        name = found[1] or found[2]
        return name, not name.startswith("higher_order.")
    package, _, name = saved.removeprefix("executorch.exir.").rpartition(".")
    return f"{package.lstrip('_').partition('.')[0]}.{name}", False


@lru_cache(maxsize=4096)
def _module_calls(stack: str) -> tuple[ModuleCall, ...]:
    # A path can hold commas of its own, as in `layers.slice(None, 2, None)`.
    entries = (_OUTER_COMMA.split(entry) for entry in stack.split(";"))
    return module_calls((e[0], ",".join(e[1:-1]), e[-1]) for e in entries if len(e) >= 3)


def _output_nesting(module: schema.GraphModule) -> Nesting | None:
    calls = module.module_call_graph
    return Nesting.from_json(calls[0].signature.out_spec) if calls and calls[0].signature else None
