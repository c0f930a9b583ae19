"""What a reader reports: nodes that refer to each other by local keys, before any has an id."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import starmap
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

from torchgraphviz.ir import Ref, Size, Values
from torchgraphviz.ir.op import Annotation, Miswiring, ModuleCall, Source, bare_code
from torchgraphviz.ir.tensor import TensorRole

_FRAME = re.compile(r'File "([^"\n]*)", line (\d{1,9})[^\n]*\n?(?!\s*File ")([^\n]*)')
_LIBRARY_FILE = re.compile(
    r"^<eval_with_key>|-packages/(torch|torchao|executorch/exir)/|/torch/(nn|fx|export|_\w+)/"
)
_FORWARDING = "(*args, **kwargs)"
_TRACING_WRAPPER = re.compile(
    r"^torch\.(export|fx|_)|^torchao.*\.WrapperModule$|_empty_nn_module_stack"
)


class RawValue(Struct, frozen=True):
    """A `Ref` to `key` means this value. Sizes are numbers or sympy's `srepr`."""

    key: str
    dtype: str | None = None
    shape: tuple[Size, ...] | None = None
    size: Size | None = None
    dim_order: tuple[int, ...] | None = None
    is_bounded: bool = False


class RawNode(Struct):
    """An op when `role` is activation, otherwise an input or a constant known as `target`."""

    name: str
    target: str
    results: list[RawValue]
    role: TensorRole = "activation"
    returns_many: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)
    """They go by the schema's names, or by position without a schema. A subgraph is a RawGraph."""
    modules: tuple[ModuleCall, ...] = ()
    source: Source | None = None
    annotations: list[Annotation] = field(default_factory=list)
    values: Values | None = None
    keys_are_names: bool = False
    """It is set for programs that name tensors apart from ops."""
    handle: object = None
    """The reader's own object for this node."""
    lineage: tuple[str, ...] = ()
    debug_handle: int | None = None
    starts_unset: bool = False
    miswiring: Miswiring | None = None
    is_for_arm: bool = False


class RawOutput(NamedTuple):
    """`name` is that of the mutated buffer for state, and may be empty for an output."""

    value: Any
    role: Literal["output", "state"] = "output"
    name: str = ""
    keys: tuple[str, ...] | None = None


class RawGraph(Struct):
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
    scratch: int | None = None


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
    if missing > 0:
        for node in raw.nodes:
            first = next(iter(node.arguments.values()), None)
            if (
                isinstance(first, Ref)
                and first.id in names
                and "_." in node.target
                and node.results
            ):
                in_place[names[first.id]] = RawOutput(Ref(node.results[0].key))
    outputs = []
    returned = iter(raw.outputs)
    for kind, target in specified:
        is_update = "MUTATION" in kind
        output = in_place.get(target) if is_update and missing > 0 else None
        if output is not None:
            missing -= 1
        if (output := output or next(returned, None)) and kind != "TOKEN":
            outputs.append(output._replace(role="state", name=target) if is_update else output)
    return [*outputs, *returned]


class Nesting(NamedTuple):
    """A node of torch's description of how outputs are nested. A leaf has no children."""

    context: object
    """A dict has its keys here."""
    children: "Sequence[Nesting] | None"

    @classmethod
    def from_json(cls, text: str) -> "Nesting | None":
        def parsed(tree: Any) -> Nesting:
            if tree["type"] is None:
                return cls(None, None)
            is_list = isinstance(tree["context"], str) and tree["context"].startswith("[")
            context = json.loads(tree["context"]) if is_list else tree["context"]
            return cls(context, [parsed(child) for child in tree["children_spec"]])

        try:
            return parsed(json.loads(text)[1])
        except (LookupError, RecursionError, TypeError, ValueError):
            return None

    @property
    def keys(self) -> list[str] | None:
        """None unless it is a dict."""
        if not isinstance(self.context, list) or len(self.context) != len(self.children or ()):
            return None
        return [str(key) for key in self.context]

    def paths(self) -> Iterator[tuple[str, ...]]:
        """The keys of the dicts around each leaf."""
        if self.children is None:
            yield ()
        keys = self.keys
        for index, child in enumerate(self.children or ()):
            yield from ((keys[index], *path) if keys else path for path in child.paths())


def named_outputs(outputs: list[RawOutput], nesting: Nesting | None) -> list[RawOutput]:
    """Give the user's outputs their keys. Those of one flat dict are their names too."""
    paths = list(nesting.paths()) if nesting else []
    if nesting is None or len(paths) != sum(output.role == "output" for output in outputs):
        return outputs
    is_flat = len(nesting.keys or ()) == len(paths)
    remaining = iter(paths)
    named = []
    for output in outputs:
        if output.role == "output":
            keys = next(remaining)
            output = output._replace(name=keys[0] if is_flat else output.name, keys=keys)
        named.append(output)
    return named


def module_calls(stack: Iterable[tuple[str, str, str]]) -> tuple[ModuleCall, ...]:
    """The calls, from the key, path and class of each `nn_module_stack` entry.

    The root has an empty path.
    """
    return tuple(filter(None, starmap(_module_call, stack)))


@lru_cache(maxsize=4096)
def _module_call(key: str, path: str, class_name: str) -> ModuleCall | None:
    if _TRACING_WRAPPER.search(class_name):
        return None
    repeat = re.search(r"@(\d{1,9})$", key)
    call = int(repeat[1]) if repeat else 0
    return ModuleCall(_plain_path(path), class_name.rpartition(".")[2], call)


@lru_cache(maxsize=4096)
def source_line(stack_trace: str | None) -> Source | None:
    """The innermost frame that is the model's own code, and not a decorator passing a call on."""
    for file, line, code in reversed(_FRAME.findall(stack_trace or "")):
        path = file.replace("\\", "/")
        if not _LIBRARY_FILE.search(path) and _FORWARDING not in code:
            return Source(path.rpartition("/")[2], int(line), bare_code(code))
    return None


def _plain_path(path: str) -> str:
    """Undo Dynamo's spellings, and the slice that iterating over `layers[:n]` leaves."""
    path = re.sub(r"^L\['self'\]\.?", "", path)
    # A `forward` that was replaced is a bound method, through which Dynamo reaches the module.
    path = re.sub(r"(^|\.)\w+\.__self__(?=\.|$)", "", path)
    return re.sub(r"\.slice\(None, \w+, None\)(\._modules)?", "", path).lstrip(".")


@cache
def edge_arguments() -> Mapping[str, tuple[str, ...]]:
    """The names of each edge op's arguments, by target.

    Both a saved edge program and a .pte leave these names out.
    """
    lines = Path(__file__).with_name("edge_arguments.txt").read_text("ascii").splitlines()
    pairs = (line.split(":") for line in lines if not line.startswith("#"))
    return {op: tuple(names.split()) for ops, names in pairs for op in ops.split()}


class Namer:
    """A .pte names next to nothing, so nodes are numbered as fx would: `add`, `add_1`."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._taken: set[str] = set()

    def __call__(self, word: str) -> str:
        word = re.sub(r"\W", "_", word).strip("_")[:64] or "op"
        name = word
        while name in self._taken:
            self._counts[word] += 1
            name = f"{word}_{self._counts[word]}"
        self._taken.add(name)
        return name

    def op(self, target: str, arguments: dict[str, Any], results: list[RawValue]) -> RawNode:
        title = target.split(".")[1] if "." in target else target
        word = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", title).lower()
        many = len(results) > 1
        return RawNode(self(word), target, results, returns_many=many, arguments=arguments)

    def stored(self, word: str, value: RawValue, name: str = "") -> RawNode:
        """The file does not say which constants were parameters, so that goes by shape and use."""
        is_learnt = word in ("weight", "bias") or len(value.shape or ()) > 1
        node = self(word if word.isidentifier() and word not in _ANY_OPERAND else "constant")
        return RawNode(node, name or node, [value], "parameter" if is_learnt else "constant")


_ANY_OPERAND = ("self", "input", "other", "mat1", "mat2", "tensors", "delegate")
