"""An opened model: one method, read once, to be run any number of times."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule

from torchgraphviz.errors import OptionError
from torchgraphviz.loading import collector_paused
from torchgraphviz.run.execution import Changes, Run, State, Visitor, described
from torchgraphviz.run.flattening import Flattened
from torchgraphviz.run.schedule import Schedule
from torchgraphviz.run.signature import Signature
from torchgraphviz.run.sources import Opened, opened, without_data


class Model:
    """A run leaves no trace in it. State carries over only where the caller passes it on."""

    def __init__(self, source: Opened, method: str | None = None) -> None:
        self.method = _chosen(method, list(source.methods))
        self.graph, self.assembly, self.facts = source.graph, source.assembly, source.facts
        self.program = source.methods[self.method]
        self.flat = Flattened(self.program, source.assembly)
        self._require_weights()
        self.signature = Signature(self.program, self.graph, self.method, self.flat.examples)
        self.schedule = Schedule(self.flat, self.graph)
        self.outputs = [
            out for out in self.graph.outputs if out.role == "output" and out.scope == self.method
        ]

    def fresh_state(self) -> State:
        """The attributes, with a copy of each that running could change."""
        state, copies = dict(self.flat.attributes), dict[int, Any]()
        for target in self.schedule.written_attributes:
            value = state[target]
            is_computed = isinstance(value, torch.Tensor) and not value.is_leaf
            state[target] = value.detach().clone() if is_computed else copy.deepcopy(value, copies)
        return state

    def start(
        self,
        inputs: Mapping[str, Any],
        *,
        state: State | None = None,
        changes: Changes | None = None,
        visit: Visitor | None = None,
    ) -> Run:
        """A run that has yet to take its first step, on inputs that `signature` has checked."""
        state = self.fresh_state() if state is None else state
        return Run(self.schedule, inputs, state, changes or Changes(self.schedule, {}), visit)

    def run(self, inputs: Mapping[str, Any], **options: Any) -> list[Any]:
        """The outputs. The options are those of `start`."""
        return self.start(inputs, **options).finish()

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
        if (method := self.graph.method_of(op or self.graph.tensor[id])) != self.method:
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
        return described(id, self.graph)

    def _require_weights(self) -> None:
        empty = [
            name
            for name, value in self.flat.attributes.items()
            if isinstance(value, torch.Tensor) and (value.is_meta or is_fake(value))
        ]
        held = (self.graph.tensor[id] for id, n in self.flat.nodes.items() if n.op == "placeholder")
        empty += [tensor.name for tensor in held if tensor.is_stored]
        if empty:
            raise without_data(empty[0])


@collector_paused()
def opened_model(program: object, method: str | None = None) -> Model:
    """The commands open their models first, to learn what inputs to read or draw."""
    return program if isinstance(program, Model) else Model(opened(program), method)


def _chosen(method: str | None, names: list[str]) -> str:
    if method is None and (len(names) == 1 or "forward" in names):
        return names[0] if len(names) == 1 else "forward"
    if method is None or method not in names:
        problem = f"no method {method!r}" if method else "several methods"
        raise OptionError(f"The program has {problem}. Set method to one of {', '.join(names)}.")
    return method
