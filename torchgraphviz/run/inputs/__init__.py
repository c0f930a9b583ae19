"""The batches that a model is run on.

`signature.py` says what a method takes, `arrays.py` reads batches from files, and
`random_batches.py` draws them. This file shares them out among methods, and needs no torch.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from msgspec import Struct

from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Graph
from torchgraphviz.ir.text import listed

if TYPE_CHECKING:
    from torchgraphviz.run.runtime.file_model import Runnable


class BatchSource(Struct, frozen=True):
    """Batches that can only be read or drawn once the model is open, as a command's are."""

    make: Callable[["Runnable"], object]
    suits_every_method: bool = False


def batches_of(given: object, model: "Runnable") -> object:
    return given.make(model) if isinstance(given, BatchSource) else given


def batches_by_method(
    batches: object, method: str | None, *graphs: Graph
) -> dict[str | None, object]:
    """A dict holds either one batch by input name, or batches by method. None is for no name."""
    methods = {name for graph in graphs for name in graph.methods}
    inputs = {tensor.name for graph in graphs for tensor in graph.tensors if tensor.role == "input"}
    if not isinstance(batches, Mapping):
        return {method: batches}
    has_sources = any(isinstance(given, BatchSource) for given in batches.values())
    if not has_sources and (methods - inputs).isdisjoint(batches):
        return {method: batches}
    if method is not None:
        raise OptionError("The inputs name their methods already. Leave method out.")
    if unknown := [name for name in batches if name not in methods]:
        raise OptionError(
            f"There is no method {unknown[0]!r}. There are {listed(sorted(methods), 12)}."
        )
    return dict(batches)
