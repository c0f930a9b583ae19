"""Finds the nodes that a change names, and names a node, in the graph that a quantizer sees."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from torchgraphviz.dialects import kind_of, spec_of
from torchgraphviz.ir.graph import near_matches
from torchgraphviz.ir.text import counted
from torchgraphviz.plans.changes import PlanChange, pattern_for
from torchgraphviz.readers.raw import module_calls

_WHOLE_MODEL = ("", 0)


class Names:
    """The ops of a model, its loop bodies included, by the module calls that they run in."""

    def __init__(self, model: GraphModule) -> None:
        self._inside: dict[str, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
        for node in _float_ops(model):
            for path, call in _calls(node):
                self._inside[path][call].append(node)

    def nodes(self, change: PlanChange, position: int) -> list[Node]:
        """Raises unless there are some for each module that the change spells out."""
        found = []
        for paths in change.paths(position, self._inside, "module with float ops"):
            calls = [
                nodes
                for path in paths
                for call, nodes in self._inside[path].items()
                if change.call in (None, call)
            ]
            alike = [[node for node in nodes if _is(node, change.op)] for nodes in calls]
            alike = [nodes for nodes in alike if len(nodes) > (change.index or 0)]
            if not alike:
                problem = _near_misses(change, paths[0], self._inside[paths[0]])
                raise change.error(position, f"matches nothing: {problem}")
            for nodes in alike:
                if change.of not in (None, len(nodes)):
                    raise change.error(
                        position,
                        f"expects {counted(change.of, f'{change.op} op')} but finds {len(nodes)}, "
                        "so the model has changed. Check `index` and correct `of`.",
                    )
                found += nodes if change.index is None else [nodes[change.index]]
        return list(dict.fromkeys(found))

    def address(self, node: Node) -> dict[str, Any]:
        """The fields of a change that names this node alone."""
        (path, call), family = _calls(node)[-1], family_of(node)
        calls = self._inside[path]
        fields: dict[str, Any] = {"module": pattern_for(path), "op": family}
        if len(calls) > 1:
            fields["call"] = call
        if len(calls[call]) > 1:
            alike = [each for each in calls[call] if _is(each, family)]
            fields |= {"index": alike.index(node), "of": len(alike)}
        return fields

    def __iter__(self) -> Iterator[Node]:
        return iter(self._inside[""][0])


def family_of(node: Node) -> str:
    """An op that we don't know goes by its own name."""
    family = spec_of(_target(node)).family
    return kind_of(_target(node)) if family == "unknown" else family


def holds_integers(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and not value.is_floating_point()


def _target(node: Node) -> str:
    is_operator = getattr(node.target, "__module__", "") == "_operator"
    return f"operator.{node.target.__name__}" if is_operator else str(node.target)  # type: ignore[union-attr]


def _is(node: Node, op: str | None) -> bool:
    return op is None or op in (family_of(node), kind_of(_target(node)))


def _float_ops(model: GraphModule) -> Iterator[Node]:
    """Arithmetic on indices and sizes comes and goes with the input's shape, so is not counted."""
    for graph_module in model.modules():
        for node in graph_module.graph.nodes if isinstance(graph_module, GraphModule) else ():
            is_op = node.op == "call_function" and family_of(node) not in ("size", "noise")
            is_tensor = isinstance(node.meta.get("val"), Tensor | tuple | list | None)
            if is_op and is_tensor and not holds_integers(node):
                yield node


def _calls(node: Node) -> list[tuple[str, int]]:
    """The path and call of each module around the node, from the outside in."""
    stack = (node.meta.get("nn_module_stack") or {}).items()
    calls = module_calls((key, path, str(kind)) for key, (path, kind) in stack)
    return list(dict.fromkeys([_WHOLE_MODEL, *((c.path, c.call) for c in calls if c.path)]))


def _near_misses(change: PlanChange, path: str, calls: dict[int, list[Node]]) -> str:
    module = path or "the model"
    if change.call is not None and change.call not in calls:
        return f"{module} has {counted(len(calls), 'call')}, and `call` counts from 0."
    nodes = calls[min(calls) if change.call is None else change.call]
    if count := sum(_is(node, change.op) for node in nodes):
        return f"{module} has {counted(count, f'{change.op} op')}, and `index` counts from 0."
    families = sorted(set(map(family_of, nodes)))
    return f"{module} has only {', '.join(families)}." + near_matches(change.op or "", families)
