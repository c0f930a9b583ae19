"""A private copy of a method as one fx graph, in which every tensor id has a node of its own.

Delegates and regions are inlined, weights become attributes, and ExecuTorch's ops become torch's
again. Branches and loop bodies stay subgraphs, flattened likewise.
"""

import operator
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import reduce
from typing import Any, cast

import torch
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from torchgraphviz.errors import UnsupportedProgramError
from torchgraphviz.readers.assemble import Assembly
from torchgraphviz.readers.fx_scales import is_observer

ID = "torchgraphviz_id"
"""The key of a node's id in its `meta`."""
ENTER_AUTOCAST: Any = _enter_autocast
EXIT_AUTOCAST: Any = _exit_autocast
_INLINED = ("executorch_call_delegate", "wrap_with_set_grad_enabled", "wrap_with_autocast")
_KEPT_METADATA = ("nn_module_stack", "stack_trace", "custom", "torch_fn")


class Flattened:
    def __init__(self, program: Any, assembly: Assembly) -> None:
        self.graph = Graph()
        self.attributes: dict[str, Any] = {}
        """Weights, modules and subgraphs by target. Weights and modules are the caller's own."""
        self.nodes: dict[str, Node] = {}
        self.calls: dict[str, list[str]] = {}
        """The ids of the results of each inlined call, by its id."""
        self.updates: dict[Node, Node] = {}
        """The node that gives the next value of each state, in a functional program."""
        self.observers: set[str] = set()
        """Ids of the observers, which pass their input on as it is."""
        self.examples: dict[str, Any] = {}
        """What export recorded about each input, by name."""
        self._ops = assembly.graph.op
        self._ids: dict[object, deque[str]] = defaultdict(deque)
        for id, handle in assembly.handles.items():
            self._ids[handle].append(id)
        self.outputs = self._inline(program, self.graph, None)
        self.graph.output(tuple(self.outputs))

    def _inline(self, program: Any, into: Graph, operands: list[Any] | None) -> list[Any]:
        """Copies a program's nodes and gives its results. Without operands it keeps its inputs."""
        module = getattr(program, "graph_module", program)
        signature = None if module is program else program.graph_signature
        specs = signature.input_specs if signature else []
        weights = {**program.constants, **program.state_dict} if signature else {}
        stored = dict(zip(module.graph.find_nodes(op="placeholder"), specs, strict=False))
        passed = iter(operands or ())
        known: dict[Node, Any] = {}
        for node in module.graph.nodes:
            spec = stored.get(node)
            if node.op == "output":
                results = tree_leaves(map_arg(node.args, known.__getitem__))
            elif spec and spec.kind.name != "USER_INPUT":
                value = torch.empty(0) if spec.kind.name == "TOKEN" else weights[spec.target]
                known[node] = self._attribute(node, into, spec.target or node.name, value)
            elif node.op == "placeholder" and operands is not None:
                known[node] = next(passed)
            elif node.op == "placeholder":
                known[node] = self._named(into.placeholder(node.name), self._id(node))
                if into is self.graph:
                    self.examples[node.name] = node.meta.get("val")
            elif node.op == "get_attr":
                value = reduce(getattr, node.target.split("."), module)
                is_body = isinstance(value, GraphModule) or hasattr(value, "backend_id")
                known[node] = value if is_body else self._attribute(node, into, node.target, value)
            else:
                known[node] = self._call(node, module, into, known)
        if signature is None:
            return results
        holders = {spec.target or node.name: known[node] for node, spec in stored.items()}
        outputs = []
        returned = iter(results)
        missing = len(signature.output_specs) - len(results)
        for spec in signature.output_specs:
            if "MUTATION" not in spec.kind.name:
                result = next(returned)
                if spec.kind.name != "TOKEN":
                    outputs.append(result)
            elif missing > 0 and _is_updated_in_place(holders[spec.target]):
                missing -= 1  # The signature still lists an update that is no longer returned.
            else:
                self.updates[holders[spec.target]] = next(returned)
        return [*outputs, *returned]

    def _call(self, node: Node, module: GraphModule, into: Graph, known: dict[Node, Any]) -> Any:
        id = self._id(node)
        args: Any = map_arg(node.args, known.__getitem__)
        kwargs: Any = map_arg(node.kwargs, known.__getitem__)
        target: Any = node.target
        name = getattr(target, "__name__", "")
        if target is operator.getitem and isinstance(args[0], tuple):
            return self._named(args[0][args[1]], id)
        if name in _INLINED:
            return self._inline_call(id, name, args, into)
        if getattr(target, "__module__", "").endswith("exir.memory"):
            if name != "view":
                return None
            target = torch.ops.aten.view_copy.default
        kind = node.op
        if kind == "call_module":
            if target == "_guards_fn":  # inputs are checked beforehand, with better messages
                return None
            called = module.get_submodule(target)
            if is_observer(called) and not hasattr(called, "fake_quant_enabled"):
                # It changes no value, and export cannot trace it.
                kind, target = "call_function", torch.ops.aten.alias.default
                self.observers.add(id)
            else:
                target = self._store(target, called)
        target, kwargs = _torch_operator(node, target, kwargs)
        args = tuple(self._body(a, into) if isinstance(a, GraphModule) else a for a in args)
        copy = self._named(into.create_node(kind, target, args, kwargs, node.name), id)
        copy.meta.update({key: node.meta[key] for key in _KEPT_METADATA if key in node.meta})
        results = self._ops[id].results if id in self._ops else ()
        if not results or results == (id,):
            return copy
        parts = (into.call_function(operator.getitem, (copy, i)) for i in range(len(results)))
        named = tuple(map(self._named, parts, results))
        # An out variant with a list of results returns nothing. Its readers take what it fills.
        filled = node.kwargs.get("out")
        if isinstance(filled, Node):
            known[filled] = named
        elif isinstance(filled, list | tuple):
            known.update(zip(cast(Sequence[Node], filled), named, strict=False))
        return named

    def _inline_call(self, id: str, name: str, args: tuple[Any, ...], into: Graph) -> Any:
        place = next(i for i, value in enumerate(args) if isinstance(value, torch.nn.Module))
        body = args[place]
        if hasattr(body, "backend_id") and (body := getattr(body, "original_module", None)) is None:
            raise UnsupportedProgramError(
                f"The delegate {id} kept no copy of its graph, so only its device can run it. "
                "Pass the program from before lowering."
            )
        is_autocast = name == "wrap_with_autocast"
        entered = into.call_function(ENTER_AUTOCAST, args[:place]) if is_autocast else None
        results = self._inline(body, into, list(args[place + 1 :]))
        if entered:
            into.call_function(EXIT_AUTOCAST, (entered,))
        self.calls[id] = [node.meta[ID] for node in results if isinstance(node, Node)]
        return tuple(results)

    def _body(self, module: GraphModule, into: Graph) -> Node:
        graph = Graph()
        results = self._inline(module, graph, None)
        is_bare = isinstance(module.graph.output_node().args[0], Node)
        graph.output(results[0] if is_bare else tuple(results))
        return into.get_attr(self._store("body", GraphModule(self.used_by(graph), graph)))

    def used_by(self, graph: Graph) -> dict[str, Any]:
        targets = (
            str(node.target) for node in graph.nodes if node.op in ("get_attr", "call_module")
        )
        return {target: self.attributes[target] for target in targets}

    def _attribute(self, node: Node, into: Graph, name: str, value: object) -> Any:
        return self._named(into.get_attr(self._store(name, value)), self._id(node))

    def _store(self, name: str, value: object) -> str:
        """Delegates number their constants apart, so one name can stand for several."""
        target = name
        if self.attributes.get(name, value) is not value:
            target = f"{name}_{len(self.attributes)}"
        self.attributes[target] = value
        return target

    def _id(self, node: Node) -> str:
        """A subgraph that is called twice has ids for each call, in the order met here."""
        return self._ids[node].popleft() if self._ids.get(node) else ""

    def _named(self, node: Any, id: str) -> Any:
        if id and isinstance(node, Node):
            node.meta.setdefault(ID, id)
            self.nodes[id] = node
        return node


def _is_updated_in_place(holder: Node) -> bool:
    writers = (user for user in holder.users if isinstance(user.target, torch._ops.OpOverload))
    return any(user.target._schema.is_mutable and user.args[0] is holder for user in writers)  # type: ignore[union-attr]


def _torch_operator(node: Node, target: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Edge ops cannot be saved, and out variants write to memory that a runtime plans."""
    if type(target).__name__ in ("EdgeOpOverload", "BackendOpOverload"):
        target = target._op
    arguments = target._schema.arguments if isinstance(target, torch._ops.OpOverload) else []
    if not any(a.is_out and not any(tree_leaves(kwargs.get(a.name))) for a in arguments):
        return target, kwargs
    wanted = [(a.name, str(a.type)) for a in arguments if not a.is_out]
    kwargs = {name: kwargs[name] for name, _ in wanted if name in kwargs}
    for name in target.overloadpacket.overloads():
        overload = getattr(target.overloadpacket, name)
        taken = {(a.name, str(a.type)): a.kwarg_only for a in overload._schema.arguments}
        shared = [
            argument
            for argument, is_keyword in taken.items()
            if argument in wanted or not is_keyword
        ]
        if shared == wanted and not overload._schema.is_mutable:
            # An out variant learns its dtype from the memory that it is given.
            if any(name == "dtype" for name, _ in set(taken) - set(wanted)):
                kwargs["dtype"] = node.meta["val"].dtype
            return overload, kwargs
    raise UnsupportedProgramError(
        f"{target} runs only in ExecuTorch's runtime. Pass the program from before to_executorch."
    )
