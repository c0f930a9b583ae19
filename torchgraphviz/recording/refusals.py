"""Why the backends left ops out, in their own words."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torchgraphviz.ir.graph import Graph

_BACKENDS = {"xnnpack": "XNNPACK", "arm": "Arm", "vulkan": "Vulkan", "qualcomm": "QNN"}
"""By package, those whose way of giving reasons is in the table of hooks."""


def backend_in(module: str) -> str | None:
    return _BACKENDS.get(module.removeprefix("executorch.backends.").partition(".")[0])


@dataclass
class Refusals:
    """Those of one method. They hold no node, since a node keeps its whole program alive."""

    asked: dict[str, bool] = field(default_factory=dict)
    """The backends that partitioned it, and for each whether we would have heard a reason."""
    reasons: list[tuple[Hashable, str, str]] = field(default_factory=list)
    """The key of a node, a backend and its words."""

    def add(self, node: Any, backend: str, reason: str) -> None:
        self.reasons.append((_node_key(node), backend, _tidied(reason)))

    def add_before_decomposing(self, node: Any, backend: str, reason: str) -> None:
        """An op that no backend wants whole is split up, and its pieces share only their call."""
        if call := _call_key(node):
            self.reasons.append((call, backend, f"{node.target} was split up: {_tidied(reason)}"))

    def __or__(self, later: "Refusals") -> "Refusals":
        return Refusals(self.asked | later.asked, self.reasons + later.reasons)


def with_reasons(
    graph: Graph, nodes: Mapping[str, object], refusals: Mapping[str, Refusals]
) -> Graph:
    """`nodes` has the fx node of each id, and `refusals` is by method."""
    said: dict[Hashable, dict[str, None]] = {}
    for method, each in refusals.items():
        for key, backend, reason in each.reasons:
            said.setdefault((method, key, backend), {})[reason] = None
    ops = []
    for op in graph.ops:
        scope, sentences = graph.scope[op.scope], []
        if op.is_shown and not scope.backend and op.family != "delegate":
            keys = _node_key(nodes[op.id]), _call_key(nodes[op.id])
            for backend, is_heard in refusals[scope.method].asked.items():
                found = (said.get((scope.method, key, backend)) for key in keys)
                if reasons := next(filter(None, found), None):
                    sentences.append(f"{backend}: {'; '.join(reasons)}")
                elif is_heard:
                    sentences.append(f"{backend} gave no reason")
                else:
                    sentences.append(f"the reasons of {backend} could not be recorded")
        ops.append(replace(op, fallback_reason=". ".join(sentences)) if sentences else op)
    return replace(graph, ops=tuple(ops))


def _node_key(node: Any) -> Hashable:
    """Names repeat in the branches of a `cond`, and the handle tells those apart."""
    return node.name, node.meta.get("debug_handle")


def _call_key(node: Any) -> Hashable:
    call = node.meta.get("torch_fn")
    return call and (*call, node.meta.get("stack_trace"), *node.meta.get("nn_module_stack", ()))


def _tidied(reason: object) -> str:
    return " ".join(str(reason).split()).rstrip(".")
