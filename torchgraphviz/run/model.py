"""Runs one method op by op, on private copies of its state."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from torchgraphviz.errors import OptionError, TorchGraphvizError, UnsupportedProgramError
from torchgraphviz.run.control_flow import CONTROL_FLOW
from torchgraphviz.run.flattening import ENTER_AUTOCAST, EXIT_AUTOCAST, ID, Flattened
from torchgraphviz.run.signature import Signature
from torchgraphviz.run.sources import Opened, opened

Visitor = Callable[[str, Any], Any]
"""Gets each id and its value, and gives the value to go on with."""


class Model:
    """State carries over from one run to the next, as it does between calls of the program."""

    def __init__(self, source: Opened, method: str | None = None) -> None:
        self.method = _chosen(method, list(source.methods))
        self.graph, self.assembly = source.graph, source.assembly
        program = self.program = source.methods[self.method]
        self.flat = Flattened(program, source.assembly)
        self._require_weights()
        self.signature = Signature(program, self.graph, self.method, self.flat.examples)
        self.outputs = [
            out for out in self.graph.outputs if out.role == "output" and out.scope == self.method
        ]
        self.seconds: dict[str, float] = {}
        """The time that each op took in the last run."""
        self._plans: dict[Graph, list[tuple[Node, list[Node]]]] = {}
        self.state = self.fresh_state()

    def fresh_state(self) -> dict[str, Any]:
        """The attributes, with a copy of each that running could change.

        That includes plain buffers, since batch norm and observers write to theirs unannounced.
        """
        state, copies = dict(self.flat.attributes), dict[int, Any]()
        is_read_only: dict[object, bool] = {}
        for id, node in self.flat.nodes.items():
            if node.op == "get_attr":
                tensor, value = self.graph.tensor[id], state[str(node.target)]
                is_weight = isinstance(value, torch.nn.Parameter) or bool(tensor.encodings)
                is_fixed = (is_weight or tensor.is_unused) and tensor.role != "state"
                is_read_only[node.target] = is_read_only.get(node.target, True) and is_fixed
        for target, value in state.items():
            if not is_read_only.get(target) and not isinstance(value, GraphModule):
                is_computed = isinstance(value, torch.Tensor) and not value.is_leaf
                state[target] = (
                    value.detach().clone() if is_computed else copy.deepcopy(value, copies)
                )
        return state

    def run(self, inputs: Mapping[str, Any], visit: Visitor = lambda _, value: value) -> list[Any]:
        """The outputs, for inputs that `signature` has checked."""
        arguments = [snapshot(inputs[name]) for name in self.flat.examples]
        self.seconds = defaultdict(float)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return list(self._execute(self.flat.graph, visit, *arguments))

    def returned(self, outputs: list[Any]) -> Any:
        """The outputs of `run`, nested as the program returns them."""
        if isinstance(self.program, GraphModule):
            info = getattr(self.program.graph._codegen, "pytree_info", None)
            tree = info.out_spec if info else None
        else:
            tree = self.program.call_spec.out_spec
        if tree is not None and tree.num_leaves == len(outputs):
            return tree.unflatten(outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def tensor_ids(self, key: str | int) -> list[str]:
        """The tensors that an id or name stands for: several, for an op with several results."""
        id = self.graph.find_id(key)
        op = self.graph.op.get(id)
        ids = self.flat.calls.get(id, list(op.results) if op else [id])
        scope = op.scope if op else self.graph.tensor[id].scope
        if (method := scope.partition("/")[0]) != self.method:
            raise OptionError(
                f"{id} is in the method {method}, not in {self.method}. Take one method at a time."
            )
        if not ids:
            raise OptionError(f"{self.described(id)} has no result. Choose an op that has one.")
        if any(each not in self.flat.nodes for each in ids):
            raise OptionError(
                f"{self.described(id)} has no node to compute it, as with the weights inside a "
                "module. Pass the ExportedProgram from torch.export.export."
            )
        return ids

    def enclosing(self, id: str, kinds: Sequence[str]) -> list[str]:
        """The scopes of these kinds around a tensor, from the inside out."""
        scope, found = self.graph.scope[self.graph.tensor[id].scope], []
        while scope.parent:
            found += [scope.name] * (scope.kind in kinds)
            scope = self.graph.scope[scope.parent]
        return found

    def described(self, id: str) -> str:
        named = self.graph.tensor.get(id) or self.graph.op[id]
        return f"{id} {named.name}" + (f" in {named.module}" if named.module else "")

    def _execute(self, graph: Graph, visit: Visitor, *arguments: Any) -> Any:
        values: dict[Node, Any] = {}
        given, autocasts = iter(arguments), []
        try:
            for node, spent in self._plan(graph):
                if node.op == "placeholder":
                    value = next(given)
                elif node.op == "get_attr":
                    value = self.state[str(node.target)]
                elif node.op == "output":
                    return self._finish(node, values)
                else:
                    value = self._call(node, values, visit)
                if node.target is ENTER_AUTOCAST:
                    autocasts.append(value)
                elif node.target is EXIT_AUTOCAST:
                    autocasts.pop()
                values[node] = visit(node.meta[ID], value) if ID in node.meta else value
                for each in spent:
                    del values[each]
        finally:
            for autocast in reversed(autocasts):
                EXIT_AUTOCAST(autocast)

    def _finish(self, output: Node, values: dict[Node, Any]) -> Any:
        results = map_arg(output.args[0], values.__getitem__)
        if output.graph is not self.flat.graph:
            return results
        for holder, update in self.flat.updates.items():
            if holder.op == "get_attr":
                self.state[str(holder.target)] = values[update].clone()
        return results

    def _call(self, node: Node, values: dict[Node, Any], visit: Visitor) -> Any:
        args: Any = map_arg(node.args, values.__getitem__)
        kwargs: Any = map_arg(node.kwargs, values.__getitem__)
        function: Any = node.target
        if node.op == "call_module":
            function = self.state[function]
        elif node.op == "call_method":
            function, args = getattr(args[0], function), args[1:]
        elif (
            isinstance(function, torch._ops.HigherOrderOperator) and function.name() in CONTROL_FLOW
        ):
            function = CONTROL_FLOW[function.name()]
            args = [
                partial(self._execute, a.graph, visit) if isinstance(a, GraphModule) else a
                for a in args
            ]
        start = time.perf_counter()
        try:
            result = function(*args, **kwargs)
        except TorchGraphvizError:
            raise
        except Exception as error:  # any op's own code runs here
            raise self._failure(node, error) from error
        self.seconds[node.meta.get(ID, "")] += time.perf_counter() - start
        return result

    def _failure(self, node: Node, error: Exception) -> TorchGraphvizError:
        op = self.graph.producer(node.meta.get(ID, ""))
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return TorchGraphvizError(
            f"{self.described(op.id) if op else node.name} failed: {type(error).__name__}: "
            f"{cause}. Check that the inputs hold values that the model accepts."
            + (f"\n    {op.source}" if op and op.source else "")
        )

    def _plan(self, graph: Graph) -> list[tuple[Node, list[Node]]]:
        """Each node, with the values that nothing needs after it."""
        if graph not in self._plans:
            last = {used: node for node in graph.nodes for used in (node, *node.all_input_nodes)}
            spent: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
            for used in last.keys() - self.flat.updates.values():
                spent[last[used]].append(used)
            self._plans[graph] = list(spent.items())
        return self._plans[graph]

    def _require_weights(self) -> None:
        empty = [
            name
            for name, value in self.flat.attributes.items()
            if isinstance(value, torch.Tensor) and (value.is_meta or is_fake(value))
        ]
        held = (self.graph.tensor[id] for id, n in self.flat.nodes.items() if n.op == "placeholder")
        empty += [tensor.name for tensor in held if tensor.is_stored]
        if empty:
            raise UnsupportedProgramError(
                f"The program cannot run, because {empty[0]} has no data. Pass an ExportedProgram "
                "whose weights are neither meta nor fake tensors."
            )


def opened_model(program: object, method: str | None = None) -> Model:
    """The commands open their models first, to learn what inputs to read or draw."""
    return program if isinstance(program, Model) else Model(opened(program), method)


def snapshot(value: Any) -> Any:
    """The value as it is now, whatever later ops do to it in place."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _chosen(method: str | None, names: list[str]) -> str:
    if method is None and (len(names) == 1 or "forward" in names):
        return names[0] if len(names) == 1 else "forward"
    if method is None or method not in names:
        problem = f"no method {method!r}" if method else "several methods"
        raise OptionError(f"The program has {problem}. Set method to one of {', '.join(names)}.")
    return method
