"""Finds the nodes that a change names, and names a node, in the graph that a quantizer sees."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from torch import Tensor
from torch.fx import GraphModule, Node

from torchgraphviz.analysis.plan_entries import OpsByModule, family_name
from torchgraphviz.ir.op import ModuleCall
from torchgraphviz.ir.text import counted, near_matches
from torchgraphviz.jobs.suggest.changes import PlanChange
from torchgraphviz.readers.raw import module_calls


class Names(OpsByModule[Node]):
    """The ops of a model, its loop bodies included, by the module calls that they run in."""

    def __init__(self, model: GraphModule) -> None:
        super().__init__(_float_ops(model), _modules, _target)
        self._model = model

    def nodes(self, change: PlanChange, position: int) -> list[Node]:
        """Raises unless there are some for each module that the change spells out."""
        found = []
        for paths in change.paths(position, self.inside, "module with float ops"):
            calls = [
                nodes
                for path in paths
                for call, nodes in self.inside[path].items()
                if change.call in (None, call)
            ]
            alike = [[node for node in nodes if self.is_a(node, change.op)] for nodes in calls]
            alike = [nodes for nodes in alike if len(nodes) > (change.index or 0)]
            if not alike:
                problem = self._near_misses(change, paths[0])
                raise change.error(position, f"matches nothing: {problem}")
            for nodes in alike:
                counted_nodes = self._as_counted(nodes, change, position)
                found += counted_nodes if change.index is None else [counted_nodes[change.index]]
        return list(dict.fromkeys(found))

    def __iter__(self) -> Iterator[Node]:
        return iter(self.inside[""][0])

    def _as_counted(self, nodes: list[Node], change: PlanChange, position: int) -> list[Node]:
        """An entry from a converted program has counted only the ops that conversion keeps."""
        if change.of in (None, len(nodes)):
            return nodes
        lasting = [node for node in nodes if node in self._lasting]
        if change.of != len(lasting):
            raise change.error(
                position,
                f"expects {counted(change.of or 0, f'{change.op} op')} but finds {len(nodes)} in "
                "that module and those inside it. Take the entry from the workbook's column "
                "plan_entry again, or correct `index` and `of`.",
            )
        return lasting

    @cached_property
    def _lasting(self) -> set[Node]:
        """The nodes that depend on an input and that something needs, outside loop bodies."""
        nodes: Sequence[Node] = list(self._model.graph.nodes)
        varying, needed = set(), set()
        for node in nodes:
            if node.op == "placeholder" or any(
                source in varying for source in node.all_input_nodes
            ):
                varying.add(node)
        for node in reversed(nodes):
            if node.is_impure() or any(user in needed for user in node.users):
                needed.add(node)
        return varying & needed

    def _near_misses(self, change: PlanChange, path: str) -> str:
        module = path or "the model"
        calls = self.inside[path]
        if change.call is not None and change.call not in calls:
            return f"{module} has {counted(len(calls), 'call')}, and `call` counts from 0."
        nodes = calls[min(calls) if change.call is None else change.call]
        if count := sum(self.is_a(node, change.op) for node in nodes):
            return f"{module} has {counted(count, f'{change.op} op')}, and `index` counts from 0."
        families = sorted(set(map(family_of, nodes)))
        return (
            f"{module} has only {', '.join(families)}.{near_matches(change.op or '', families)} "
            "The workbook's column plan_entry has the entry for each op."
        )


def family_of(node: Node) -> str:
    return family_name(_target(node))


def holds_integers(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and not value.is_floating_point()


def _target(node: Node) -> str:
    is_operator = getattr(node.target, "__module__", "") == "_operator"
    return f"operator.{node.target.__name__}" if is_operator else str(node.target)  # type: ignore[union-attr]


def _float_ops(model: GraphModule) -> Iterator[Node]:
    """Arithmetic on indices and sizes comes and goes with the input's shape, so is not counted."""
    for graph_module in model.modules():
        if not isinstance(graph_module, GraphModule):
            continue
        for node in graph_module.graph.nodes:
            is_op = node.op == "call_function" and family_of(node) not in ("size", "noise")
            is_tensor = isinstance(node.meta.get("val"), Tensor | tuple | list | None)
            if is_op and is_tensor and not holds_integers(node):
                yield node


def _modules(node: Node) -> Sequence[ModuleCall]:
    stack = (node.meta.get("nn_module_stack") or {}).items()
    return module_calls((key, path, str(kind)) for key, (path, kind) in stack)
