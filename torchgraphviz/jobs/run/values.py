"""Runs one batch, and keeps the values of the tensors that the user has named."""

from collections.abc import Collection, Sequence
from typing import Any

from torchgraphviz.errors import OptionError
from torchgraphviz.ir import id_order
from torchgraphviz.run.engine.execution import keeping
from torchgraphviz.run.inputs.signature import Inputs
from torchgraphviz.run.runtime.file_model import FileModel, Runnable


def output_names(model: Runnable) -> list[str]:
    return [output.name.replace("output ", "output_") for output in model.outputs]


def named_ids(model: Runnable, keys: Sequence[str]) -> dict[str, str]:
    """A tensor's id for each name that it goes by: the key as given, if that means one tensor."""
    found = {}
    for key in keys:
        if isinstance(model, FileModel):
            raise OptionError("A .pte gives only its outputs. For other tensors, run its .pt2.")
        if key == "all":
            tensors = (
                model.graph.tensor[id]
                for id in sorted(model.flat.nodes.keys() & model.graph.tensor.keys(), key=id_order)
            )
            shown = (
                tensor.id
                for tensor in tensors
                if not (tensor.is_folded or tensor.is_stored or tensor.role == "input")
            )
            found.update({id: id for id in shown if not model.enclosing(id, ("loop",))})
            continue
        ids = model.tensor_ids(key)
        if loops := model.enclosing(ids[0], ("loop",)):
            caller = model.graph.scope[loops[-1]].caller
            raise OptionError(
                f"{model.tensor_text(ids[0])} is inside the loop {caller}, so it has a value for "
                f"each turn. Take {caller} instead, or the tensors that go into it."
            )
        found.update({key: ids[0]} if len(ids) == 1 else {id: id for id in ids})
    return found


def run_keeping(
    model: Runnable, inputs: Inputs, ids: Collection[str]
) -> tuple[Inputs, dict[str, Any]]:
    """The outputs by name, and the values by id. A branch that does not run gives none."""
    values: dict[str, list[Any]] = {}
    outputs = model.run(inputs, visit=keeping(ids, values))
    named = dict(zip(output_names(model), outputs, strict=True))
    return named, {id: turns[-1] for id, turns in values.items()}
