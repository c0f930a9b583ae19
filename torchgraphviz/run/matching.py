"""Pairs the tensors of a quantized method with those of its float original.

Nothing that export makes up is used, neither node names nor provenance, so that the two may come
from separate exports and files. Ops pair by module and order, or else by what they read.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from torchgraphviz.ir import kinds
from torchgraphviz.ir.dtypes import is_float
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Op
from torchgraphviz.ir.sizes import element_count

_KEEP_ORDER = kinds.COPIES | kinds.CASTS | kinds.RESHAPES | {"dropout", "expand"}
_FAMILIES = {
    **dict.fromkeys(kinds.CONVOLUTIONS, "convolution"),
    **dict.fromkeys(kinds.LINEARS | kinds.MATMULS, "product"),
    **dict.fromkeys(kinds.BATCH_NORMS | {"native_batch_norm_legit_functional"}, "batch_norm"),
    **dict.fromkeys(kinds.SOFTMAXES, "softmax"),
    **dict.fromkeys(kinds.TRANSPOSES, "transpose"),
    **dict.fromkeys(("split", "split_with_sizes", "chunk"), "split"),
    **dict.fromkeys(("cat", "concat", "concatenate"), "cat"),
    "native_layer_norm": "layer_norm",
    "native_group_norm": "group_norm",
    "max_pool2d_with_indices": "max_pool2d",
    "adaptive_avg_pool2d": "mean",
    "relu6": "hardtanh",
}


class _Side:
    """One method, in which a reshaped or copied tensor counts as the tensor that it came from."""

    def __init__(self, graph: Graph, method: str) -> None:
        self.graph = graph
        self.tensors = [t for t in graph.tensors if t.scope.partition("/")[0] == method]
        self.origins: dict[str, str] = {}
        self.ops: list[Op] = []
        self.readers: dict[str, list[Op]] = defaultdict(list)
        self.groups: dict[object, list[Op]] = defaultdict(list)
        self.calls: dict[object, list[Op]] = defaultdict(list)
        for op in graph.ops:
            if not (op.is_shown and op.results and op.scope.partition("/")[0] == method):
                continue
            if op.role == "mismatch" or self._keeps_order(op):
                self.origins[op.results[0]] = self.origin(op.operands[0].tensor)
            elif not graph.tensor[op.results[0]].is_static or op.kind not in kinds.LAYOUT:
                self._add(op)

    def _add(self, op: Op) -> None:
        self.ops.append(op)
        for id in dict.fromkeys(self.sources(op)):
            self.readers[id].append(op)
        if op.role == "compute":
            self.groups[op.module, family(op)].append(op)
        self.calls[op.modules[-1:]].append(op)

    def origin(self, id: str) -> str:
        return self.origins.get(id, id)

    def sources(self, op: Op) -> list[str]:
        """What it reads, other than weights."""
        tensors = (self.graph.tensor[self.origin(operand.tensor)] for operand in op.operands)
        return [tensor.id for tensor in tensors if not tensor.is_static]

    def count(self, id: str) -> int | None:
        return element_count(self.graph.tensor[id].shape)

    def _keeps_order(self, op: Op) -> bool:
        if op.kind not in _KEEP_ORDER or not op.operands:
            return False
        source, result = (self.graph.tensor[id] for id in (op.operands[0].tensor, op.results[0]))
        is_same_size = op.kind != "expand" or source.shape == result.shape
        return is_same_size and (op.kind not in kinds.CASTS or is_float(result.dtype))


@dataclass
class Matches:
    tensors: dict[str, str] = field(default_factory=dict)
    """The id in the reference, for each id. The two have equal elements, but maybe not shapes."""
    ops: dict[str, Op] = field(default_factory=dict)
    folded_norms: dict[str, Op] = field(default_factory=dict)
    """For an op that has absorbed a batch norm, that op of the reference."""


def family(op: Op) -> str:
    return _FAMILIES.get(op.kind, op.kind)


def matched(
    graph: Graph, method: str, reference: Graph, reference_method: str, inputs: dict[str, str]
) -> Matches:
    ours, theirs = _Side(graph, method), _Side(reference, reference_method)
    matches = Matches(dict(inputs))
    by_place = _by_place(ours, theirs)
    taken = {op.id for op in by_place.values() if op}
    for op in ours.ops:
        other = (
            by_place[op.id] if op.id in by_place else _by_sources(op, ours, theirs, matches, taken)
        )
        if other is None or not _is_same_size(ours, op.results[0], theirs, other.results[0]):
            continue
        matches.ops[op.id] = other
        taken.add(other.id)
        if norm := _folded_norm(op, other, ours, theirs):
            matches.folded_norms[op.id] = other = norm
        matches.tensors.update(zip(op.results, other.results, strict=False))
        if op.kind in kinds.PRODUCTS:
            _match_backwards(
                ours.sources(op), theirs.sources(matches.ops[op.id]), ours, theirs, matches
            )
    for id, origin in ours.origins.items():
        if origin in matches.tensors:
            matches.tensors[id] = matches.tensors[origin]
    return matches


def _by_place(ours: _Side, theirs: _Side) -> dict[str, Op | None]:
    """None for an op that is only a step of one in the reference."""
    found: dict[str, Op | None] = {}
    for key, group in ours.groups.items():
        # With unequal counts, one op too many would shift all that follow.
        if len(group) == len(theirs.groups.get(key, ())):
            found.update(zip((op.id for op in group), theirs.groups[key], strict=True))
    parents = {call.path for op in theirs.ops for call in op.modules[:-1]}
    for key, steps in ours.calls.items():
        whole = theirs.calls.get(key, [])
        is_leaf = steps[0].modules and steps[0].module not in parents
        is_layer = len(whole) == 1 and is_leaf and whole[0].kind not in kinds.BATCH_NORMS
        if is_layer and len(steps) > 1 and not any(family(op) == "convolution" for op in steps):
            found.update({op.id: None for op in steps} | {steps[-1].id: whole[0]})
    return found


def _by_sources(op: Op, ours: _Side, theirs: _Side, matches: Matches, taken: set[str]) -> Op | None:
    sources = [matches.tensors.get(id) for id in ours.sources(op)]
    readers = theirs.readers.get(sources[0] or "", []) if sources else []
    candidates = (
        other
        for other in readers
        if other.id not in taken
        and family(other) == family(op)
        and theirs.sources(other) == sources
        and _is_same_size(ours, op.results[0], theirs, other.results[0])
        and _settings(op, ours) == _settings(other, theirs)
        and (op.module.endswith(other.module) or other.module.endswith(op.module))
    )
    return next(candidates, None)


def _match_backwards(
    ids: list[str], others: list[str], ours: _Side, theirs: _Side, matches: Matches
) -> None:
    """What paired layers read is the same, as after an attention that only one side decomposed.

    Not if different kinds of op made it: a quantizer may have rescaled it to suit the layer.
    """
    if len(ids) == len(others) == 1 and _is_same_size(ours, ids[0], theirs, others[0]):
        op, other = ours.graph.producer(ids[0]), theirs.graph.producer(others[0])
        if op and other and family(op) == family(other) == "transpose":
            matches.tensors.setdefault(ids[0], others[0])


def _settings(op: Op, side: _Side) -> object:
    """What tells apart the ops of one family that read the same tensor."""
    if op.kind in kinds.TRANSPOSES:
        shape = side.graph.tensor[op.operands[0].tensor].shape or ()
        return kinds.permutation(op, len(shape))
    if op.kind in ("select", "slice"):
        return [op.arguments.get(name) or 0 for name in ("dim", "index", "start")]
    return None


def _is_same_size(ours: _Side, id: str, theirs: _Side, other: str) -> bool:
    counts = ours.count(id), theirs.count(other)
    return None in counts or counts[0] == counts[1]


def _folded_norm(op: Op, other: Op, ours: _Side, theirs: _Side) -> Op | None:
    readers = theirs.graph.consumers(other.results[0])
    if op.kind not in kinds.PRODUCTS or [family(each) for each in readers] != ["batch_norm"]:
        return None
    norm = readers[0]
    is_layer = bool(norm.modules) and "Norm" in norm.modules[-1].type
    steps = ours.calls.get(norm.modules[-1:], []) if is_layer else []
    remains = any(family(each) == "batch_norm" for each in ours.readers.get(op.results[0], ()))
    return None if remains or any(each.kind not in kinds.PRODUCTS for each in steps) else norm
