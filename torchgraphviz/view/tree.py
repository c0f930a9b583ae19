"""Nests units by method, delegate, branch and module, for the pictures that show every op."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal

from msgspec import Struct, field

from torchgraphviz.ir import Graph, Scope
from torchgraphviz.ir.op import ModuleCall
from torchgraphviz.view.units import Calls, Unit, common_calls

_SMALL_PICTURE = 40
GroupKind = Literal["module", "method", "delegate", "subgraph", "repeat", "run"]


class Group(Struct, eq=False, dict=True):
    """`title` is the class, backend or branch; `place` is the module path or the ids."""

    kind: GroupKind
    title: str
    place: str
    children: list["Group | Unit"] = field(default_factory=list)

    @cached_property
    def units(self) -> list[Unit]:
        return [unit for child in self.children for unit in units_in(child)]

    @property
    def key(self) -> str:
        return f"{self.kind} {self.place} {self.units[0].key} {self.units[-1].key}"


Item = Group | Unit


def units_in(item: Item) -> list[Unit]:
    return item.units if isinstance(item, Group) else [item]


def groups_in(group: Group) -> Iterator[Group]:
    for child in group.children:
        if isinstance(child, Group):
            yield child
            yield from groups_in(child)


def build_tree(graph: Graph, units: Sequence[Unit], frame_delegates: bool = True) -> Group:
    """Delegates cut across modules, so a folded view of many leaves their frames out."""
    has_methods = len(graph.methods) > 1
    chains = {scope.name: scope_chain(scope, graph) for scope in graph.scopes}
    for name, chain in chains.items():
        skipped = ([] if frame_delegates else ["delegate"]) + ([] if has_methods else ["method"])
        chains[name] = [scope for scope in chain if scope.kind not in skipped]
    around: dict[str, Calls] = {}
    for unit in units:
        for scope in chains[unit.scope]:
            known = around.get(scope.name, unit.modules)
            around[scope.name] = () if scope.kind == "method" else common_calls(known, unit.modules)
    root = Group("method", graph.name, "")
    groups: dict[tuple[Group, ModuleCall | Scope], Group] = {}
    for unit in units:
        steps: list[ModuleCall | Scope] = []
        depth = 0
        for scope in chains[unit.scope]:
            steps += [*around[scope.name][depth:], scope]
            depth = max(depth, len(around[scope.name]))
        parent = root
        for step in (*steps, *unit.modules[depth:]):
            if (parent, step) not in groups:
                groups[parent, step] = _group_for(step)
                parent.children.append(groups[parent, step])
            parent = groups[parent, step]
        parent.children.append(unit)
    _drop_needless_frames(root)
    while wrapper := _wrapper_in(root, len(units)):
        place = root.children.index(wrapper)
        root.children[place : place + 1] = wrapper.children
        root.place = wrapper.place
    return root


def _wrapper_in(root: Group, total: int) -> Group | None:
    """A frame around nearly all of a large picture tells nothing, and takes room."""
    for child in root.children:
        is_most = total > _SMALL_PICTURE and len(units_in(child)) > 0.9 * total
        if isinstance(child, Group) and child.kind == "module" and is_most:
            return child
    return None


def scope_chain(scope: Scope, graph: Graph) -> list[Scope]:
    """The scope and those around it, outermost first."""
    return [*(scope_chain(graph.scope[scope.parent], graph) if scope.parent else ()), scope]


def _group_for(step: ModuleCall | Scope) -> Group:
    if isinstance(step, ModuleCall):
        return Group("module", step.type, step.path)
    kind: GroupKind = step.kind if step.kind in ("method", "delegate") else "subgraph"
    return Group(kind, step.label, step.caller or "")


def _drop_needless_frames(group: Group) -> None:
    """A module that holds one thing, unless that is many merged ops, which its name explains."""
    for index, child in enumerate(group.children):
        if isinstance(child, Group):
            _drop_needless_frames(child)
            only = child.children[0]
            is_merged = isinstance(only, Unit) and sum(op.role == "compute" for op in only.ops) > 2
            if child.kind == "module" and len(child.children) == 1 and not is_merged:
                group.children[index] = only
