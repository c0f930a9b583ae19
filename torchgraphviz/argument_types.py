"""The types of the public functions' arguments.

They go by what an object has and not by its class, since naming the classes would import torch,
ExecuTorch and transformers. A user's type checker may not have those at hand either.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from torchgraphviz.ir import Graph


class FxGraph(Protocol):
    def python_code(self, root_module: str) -> object: ...


class HasGraph(Protocol):
    """An `ExportedProgram`, an fx `GraphModule`, or the `Report` of `draw_graph`."""

    @property
    def graph(self) -> FxGraph | Graph: ...


class ProgramManager(Protocol):
    """What ExecuTorch's `to_edge` and `to_executorch` give."""

    def exported_program(self) -> HasGraph: ...


class ExportedModel(Protocol):
    """What `transformers.exporters` gives."""

    @property
    def components(self) -> Mapping[str, object]: ...


class QnnOpWrapper(Protocol):
    def GetOpWrapper(self) -> object: ...


class Module(Protocol):
    """An `nn.Module`."""

    def named_modules(self) -> object: ...


class HasShape(Protocol):
    """A tensor, or an array of NumPy's."""

    @property
    def shape(self) -> object: ...


Program: TypeAlias = (
    HasGraph
    | Mapping[str, HasGraph]
    | ProgramManager
    | ExportedModel
    | Sequence[QnnOpWrapper]
    | FxGraph
    | Graph
    | str
    | os.PathLike[str]
)
"""A program in memory, a dict of them by method name, a graph from `read`, or a file's path."""
FloatModel: TypeAlias = Program | Module
Batch: TypeAlias = tuple[Any, ...] | Mapping[str, Any] | HasShape
"""The arguments of one call: in order, by name, or the only one."""
Batches: TypeAlias = Batch | Iterable[Batch | list[Any]]
DataFiles: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
