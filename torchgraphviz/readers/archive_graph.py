"""Turns the JSON of an exported program into the nodes that the live reader would report."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from torchgraphviz.errors import ReadError
from torchgraphviz.ir.op import ModuleCall, Ref
from torchgraphviz.ir.sizes import Size
from torchgraphviz.ir.tensor import TensorRole
from torchgraphviz.ir.values import Values
from torchgraphviz.readers.archive_schema import DTYPES, LAYOUTS, MEMORY_FORMATS, exactly, named
from torchgraphviz.readers.assemble import MAX_SUBGRAPH_DEPTH
from torchgraphviz.readers.limits import MAX_ARGUMENT_DEPTH, MAX_RANK
from torchgraphviz.readers.provenance import module_calls, source_line
from torchgraphviz.readers.raw import RawGraph, RawNode, RawOutput, RawValue, named_outputs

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
    "as_tensor": lambda value: Ref(exactly(str, value["name"])),
    "as_custom_obj": lambda value: Ref(exactly(str, value["name"])),
    "as_name": lambda value: Ref(exactly(str, value)),
    "as_none": lambda _: None,
    "as_int": lambda value: value if type(value) is bool else exactly(int, value),
    "as_bool": lambda value: exactly(bool, value),
    "as_string": lambda value: exactly(str, value),
    "as_float": float,  # infinities and NaN are saved as text
    "as_complex": lambda value: str(complex(float(value["real"]), float(value["imag"]))),
    "as_scalar_type": lambda code: named(DTYPES, code, "dtype"),
    "as_layout": lambda code: named(LAYOUTS, code, "layout"),
    "as_memory_format": lambda code: named(MEMORY_FORMATS, code, "memory format"),
    "as_device": lambda value: f"{value['type']}:{value['index']}".removesuffix(":None"),
    "as_operator": lambda value: _target(value)[0],  # type: ignore[has-type]
}
_OPERATOR = re.compile(r"(?:torch\.ops|executorch\.exir\.dialects\.\w+\._ops)\.(.+)|#\w+:(.+)")
_OUTER_COMMA = re.compile(r",(?![^()]*\))")


def read_program(program: Any, values_of: Callable[[str], Values | None]) -> RawGraph:
    module = program["graph_module"]
    signature = module["signature"]
    raw = _GraphReader(module["graph"], 0).read()
    for index, spec in enumerate(signature["input_specs"]):
        ((kind, fields),) = spec.items()
        node = raw.nodes[index]
        if node.role != "input":
            raise ValueError("the signature has more inputs than the graph")
        if kind in _STORED:
            node.role, node.target = _STORED[kind], exactly(str, fields[f"{kind}_name"])
            node.values = values_of(node.target)
        elif kind == "constant_input":
            node.name = node.target = exactly(str, fields["name"])
    outputs = []
    for output, spec in zip(raw.outputs, signature["output_specs"], strict=True):
        ((kind, fields),) = spec.items()
        if kind.endswith("_mutation"):
            name = exactly(str, fields[kind.replace("_mutation", "_name")])
            outputs.append(RawOutput(output.value, "state", name))
        else:
            outputs.append(output)
    ranges = {
        symbol: (_bound(extent["min_val"]), _bound(extent["max_val"]))
        for symbol, extent in program["range_constraints"].items()
    }
    return replace(raw, outputs=named_outputs(outputs, _output_keys(module)), ranges=ranges)


class _GraphReader:
    def __init__(self, graph: Any, depth: int) -> None:
        if depth > MAX_SUBGRAPH_DEPTH:
            raise ReadError(f"Subgraphs are nested more than {MAX_SUBGRAPH_DEPTH} deep.")
        self._graph, self._depth = graph, depth

    def read(self) -> RawGraph:
        nodes = []
        for index, given in enumerate(self._graph["inputs"]):
            value = self._value(given, f"input {index}")
            nodes.append(RawNode(value.key, value.key, [value], "input"))
        for node in self._graph["nodes"]:
            nodes += self._ops(node)
        outputs = _leaves(tuple(map(self._argument, self._graph["outputs"])))
        return RawGraph(nodes, [RawOutput(value) for value in outputs])

    def _ops(self, node: Any) -> Iterator[RawNode]:
        """The node, then a `getitem` for each tensor taken out of a list among its results."""
        target, has_schema = _target(node["target"])
        outputs, metadata = node["outputs"], node["metadata"]
        is_list = len(outputs) == 1 and "as_tensors" in outputs[0]
        if is_list:
            outputs = [{"as_tensor": tensor} for tensor in outputs[0]["as_tensors"]]
        name = exactly(str, node.get("name") or target)  # older archives name only results
        results = [self._value(output, f"{name}.{i}") for i, output in enumerate(outputs)]
        raw = RawNode(name, target, results, arguments=self._arguments(node, target, has_schema))
        if is_list or len(results) != 1:
            raw.returns_many = bool(results)
        elif "as_none" in outputs[0]:
            raw.results = []
        elif node.get("name"):
            raw.returns_many = results[0].key != name  # it is then named after its getitem
        else:
            raw.name, raw.returns_many = results[0].key, target.startswith("higher_order.")
            raw.returns_many &= not node.get("is_hop_single_tensor_return")
        raw.modules = _module_calls(metadata.get("nn_module_stack", ""))
        raw.source = source_line(metadata.get("stack_trace"))
        yield raw
        for result, output in zip(results, outputs, strict=True):
            for index, tensor in enumerate(output.get("as_tensors", ())):
                if not tensor["name"].startswith(f"{name}_unused_"):
                    part = self._tensor(tensor["name"])
                    item = RawNode(part.key, "operator.getitem", [part], source=raw.source)
                    yield replace(
                        item, modules=raw.modules, arguments={"0": Ref(result.key), "1": index}
                    )

    def _arguments(self, node: Any, target: str, has_schema: bool) -> dict[str, Any]:
        found, order = {}, ()
        for index, given in enumerate(node["inputs"]):
            name = given["name"] if has_schema or given.get("kind") == 2 else ""
            if not name:
                order = _edge_arguments().get(target, ()) if has_schema else ()
                name = order[index] if index < len(order) else str(index)
            found[exactly(str, name)] = self._argument(given["arg"])
        return {name: found[name] for name in order if name in found} | found if order else found

    def _argument(self, union: Any, depth: int = 0) -> Any:
        ((kind, value),) = union.items()
        if kind in _LEAVES:
            return _LEAVES[kind](value)
        if depth > MAX_ARGUMENT_DEPTH:
            raise ValueError(f"an argument is nested more than {MAX_ARGUMENT_DEPTH} deep")
        if kind in _WRAPPERS:
            return self._argument(value, depth + 1)
        if kind == "as_graph":
            return _GraphReader(value["graph"], self._depth + 1).read()
        if kind == "as_string_to_argument":
            items = tuple([self._argument(item, depth + 1) for item in value.values()])
            if any(isinstance(item, RawGraph) for item in items):
                raise TypeError("a dict holds a subgraph")
            return items
        item_kind = named(_LIST_ITEMS, kind, "kind of argument")
        return tuple([self._argument({item_kind: x}, depth + 1) for x in exactly(list, value)])

    def _value(self, union: Any, fallback_key: str) -> RawValue:
        ((kind, value),) = union.items()
        if kind == "as_tensor":
            return self._tensor(value["name"])
        if kind == "as_custom_obj":
            return RawValue(exactly(str, value["name"]))
        scalar = kind.rpartition("_")[2]
        if kind.startswith("as_sym_") and "as_name" in value:
            key = exactly(str, value["as_name"])
            size = _size(self._graph["sym_int_values"][key]) if scalar == "int" else None
            return RawValue(key, _SCALAR_TYPES[scalar], size=size)
        size = exactly(int, value) if kind == "as_int" else None
        return RawValue(fallback_key, _SCALAR_TYPES.get(scalar), size=size)

    def _tensor(self, name: str) -> RawValue:
        meta = self._graph["tensor_values"][name]
        shape = tuple([_size(size) for size in meta["sizes"]])
        if len(shape) > MAX_RANK:
            raise ValueError(f"{name} has more than {MAX_RANK} axes")
        return RawValue(name, named(DTYPES, meta["dtype"], "dtype"), shape)


def _size(union: Any) -> Size:
    if "as_int" not in union:
        return exactly(str, union["as_expr"]["expr_str"])
    number = union["as_int"]
    if type(number) is not int or abs(number) > 2**63:
        raise ValueError(f"{str(number)[:40]} is not a size")
    return number


def _bound(number: object) -> int | None:
    return None if number is None or abs(found := exactly(int, number)) >= 2**62 else found


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, RawGraph):
        raise TypeError("an output is a subgraph")
    return [leaf for item in value for leaf in _leaves(item)] if type(value) is tuple else [value]


@lru_cache(maxsize=1024)
def _target(saved: str) -> tuple[str, bool]:
    """The op's name as the live reader spells it, and whether its arguments go by name."""
    if found := _OPERATOR.fullmatch(saved):
        name = found[1] or found[2]
        return name, not name.startswith("higher_order.")
    package, _, name = saved.rpartition(".")
    return f"{package.lstrip('_').partition('.')[0]}.{name}", False


@lru_cache(maxsize=4096)
def _module_calls(stack: str) -> tuple[ModuleCall, ...]:
    # A path can hold commas of its own, as in `layers.slice(None, 2, None)`.
    entries = (_OUTER_COMMA.split(entry) for entry in stack.split(";"))
    return module_calls((e[0], ",".join(e[1:-1]), e[-1]) for e in entries if len(e) >= 3)


@cache
def _edge_arguments() -> Mapping[str, Any]:
    lines = Path(__file__).with_name("edge_arguments.txt").read_text("ascii").splitlines()
    pairs = (line.split(":") for line in lines if not line.startswith("#"))
    return {op: tuple(names.split()) for ops, names in pairs for op in ops.split()}


def _output_keys(module: Any) -> object:
    """The keys of the dict that the model returns, if it returns one."""
    try:
        tree = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]
        return json.loads(tree["context"])
    except (LookupError, TypeError, ValueError):
        return None
