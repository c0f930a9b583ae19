"""What a reader reports: nodes that refer to each other by local keys, before any has an id."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torchgraphviz.dialects.xnnpack import BACKEND as XNNPACK
from torchgraphviz.ir.op import Annotation, Miswiring, ModuleCall, Ref, Source
from torchgraphviz.ir.sizes import Size
from torchgraphviz.ir.tensor import TensorRole
from torchgraphviz.ir.values import Values


class RawValue(NamedTuple):
    """A `Ref` to `key` means this value. Sizes are numbers or sympy's `srepr`."""

    key: str
    dtype: str | None = None
    shape: tuple[Size, ...] | None = None
    size: Size | None = None
    dim_order: tuple[int, ...] | None = None


@dataclass(slots=True)
class RawNode:
    """An op when `role` is activation, otherwise an input or a constant known as `target`."""

    name: str
    target: str
    results: list[RawValue]
    role: TensorRole = "activation"
    returns_many: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)
    """By schema name, or by position without a schema. A subgraph is a RawGraph."""
    modules: tuple[ModuleCall, ...] = ()
    source: Source | None = None
    annotations: list[Annotation] = field(default_factory=list)
    values: Values | None = None
    keys_are_names: bool = False
    """For programs that name tensors apart from ops."""
    handle: object = None
    """The reader's own object for this node."""
    lineage: tuple[str, ...] = ()
    debug_handle: int | None = None
    starts_unset: bool = False
    miswiring: Miswiring | None = None


class RawOutput(NamedTuple):
    """`name` is that of the mutated buffer for state, and may be empty for an output."""

    value: Any
    role: Literal["output", "state"] = "output"
    name: str = ""


@dataclass
class RawGraph:
    nodes: list[RawNode]
    outputs: list[RawOutput]
    backend: str | None = None
    """Set for a delegate, which has no nodes if it cannot be opened."""
    ranges: Mapping[str, tuple[int | None, int | None]] = field(default_factory=dict)
    symbol_names: Mapping[str, str] = field(default_factory=dict)
    spare_weights: list[RawNode] = field(default_factory=list)
    """Weights that the module holds and the graph no longer mentions."""
    size: int | None = None
    compile_specs: tuple[tuple[str, str], ...] = ()


def as_delegate(inner: RawGraph, backend: str, blob: bytes) -> RawGraph:
    """The graph that a backend was given, with what its blob shows to have gone wrong since."""
    inner.backend = backend
    if backend == XNNPACK:
        # Most programs have no delegate, and need not wait for the readers of a .pte to import.
        from torchgraphviz.readers.pte.miswiring import mark_miswirings

        mark_miswirings(inner, blob)
    return inner


def dim_order_of(sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Axes of one element could lie anywhere, so a tensor counts as contiguous where it can."""
    steps = [stride for size, stride in zip(sizes, strides, strict=True) if size > 1 and stride]
    axes = range(len(sizes))
    if steps == sorted(steps, reverse=True):
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: (-strides[axis], axis)))


def with_roles(raw: RawGraph, specified: Sequence[tuple[str, str]]) -> list[RawOutput]:
    """The graph's outputs, given the kind and target that the signature lists for each.

    A pass that makes an update in place stops returning it, though the signature still lists it.
    """
    missing = len(specified) - len(raw.outputs)
    names = {node.results[0].key: node.target for node in raw.nodes if node.role != "activation"}
    in_place = {}
    for node in raw.nodes if missing > 0 else ():
        first = next(iter(node.arguments.values()), None)
        if isinstance(first, Ref) and first.id in names and "_." in node.target and node.results:
            in_place[names[first.id]] = RawOutput(Ref(node.results[0].key))
    outputs, returned = [], iter(raw.outputs)
    for kind, target in specified:
        is_update = "MUTATION" in kind
        output = in_place.get(target) if is_update and missing > 0 else None
        missing -= output is not None
        if (output := output or next(returned, None)) and kind != "TOKEN":
            outputs.append(output._replace(role="state", name=target) if is_update else output)
    return [*outputs, *returned]


def named_outputs(outputs: list[RawOutput], keys: object) -> list[RawOutput]:
    """Name the user's outputs after the keys of a returned dict, if they pair up."""
    count = sum(output.role == "output" for output in outputs)
    if not isinstance(keys, list) or len(keys) != count:
        return outputs
    names = map(str, keys)
    return [out._replace(name=next(names)) if out.role == "output" else out for out in outputs]
