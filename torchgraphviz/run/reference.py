"""The float model that a quantized one is compared with."""

import contextlib
import io
import warnings
from collections.abc import Callable

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from torchgraphviz.errors import OptionError, TorchGraphvizWarning
from torchgraphviz.run.matching import Matches, matched
from torchgraphviz.run.model import Model
from torchgraphviz.run.random_inputs import example_inputs
from torchgraphviz.run.signature import Inputs
from torchgraphviz.run.sources import opened

_DIFFER_IN_TRAINING = (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._BatchNorm)


def opened_reference(reference: object, model: Model) -> Model:
    """An `nn.Module` is exported first, with the inputs and dynamic sizes of `model`."""
    if isinstance(reference, Model):
        return reference
    if isinstance(reference, torch.nn.Module) and not isinstance(reference, torch.fx.GraphModule):
        reference = _exported(reference, model)
    source = opened(reference)
    return Model(source, model.method if model.method in source.methods else None)


def paired_inputs(model: Model, other: Model, role: str) -> Callable[[Inputs], Inputs]:
    """A function from the inputs of `model` to those of `other`, which messages call `role`."""
    names = _input_names(model, other, role)

    def renamed(inputs: Inputs) -> Inputs:
        try:
            return other.signature.checked({theirs: inputs[ours] for ours, theirs in names.items()})
        except OptionError as error:
            raise OptionError(f"{role.capitalize()} takes other inputs. {error}") from None

    return renamed


def matches_with(model: Model, reference: Model) -> Matches:
    ours, theirs = model.signature.inputs, reference.signature.inputs
    names = _input_names(model, reference, "the reference")
    inputs = {ours[name].id: theirs[other].id for name, other in names.items()}
    return matched(model.graph, model.method, reference.graph, reference.method, inputs)


def _input_names(model: Model, other: Model, role: str) -> dict[str, str]:
    ours, theirs = model.signature, other.signature
    if ours.inputs.keys() == theirs.inputs.keys():
        return {name: name for name in ours.inputs}
    free = [[name for name in each.inputs if name not in each.fixed] for each in (ours, theirs)]
    if len(free[0]) != len(free[1]):
        raise OptionError(
            f"The program takes {ours}, but {role} takes {theirs}. Pass one that was exported "
            "from the same model."
        )
    return dict(zip(*free, strict=True))


def _exported(module: torch.nn.Module, model: Model) -> ExportedProgram:
    if any(each.training and isinstance(each, _DIFFER_IN_TRAINING) for each in module.modules()):
        warnings.warn(
            "The reference is in training mode, where dropout and batch norm give other values. "
            "Call its eval() first.",
            TorchGraphvizWarning,
            stacklevel=2,
        )
    inputs, shapes = example_inputs(model), ShapesCollection()
    for name, value in inputs.items():
        sizes = enumerate(model.signature.inputs[name].shape or ())
        if axes := {axis: Dim.AUTO for axis, size in sizes if isinstance(size, str)}:
            shapes[value] = axes
    args, kwargs = model.signature.as_arguments(inputs.values())
    try:
        # On failing, export prints the whole graph so far.
        with contextlib.redirect_stderr(io.StringIO()):
            dynamic = shapes if len(shapes) else None
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic)
    except Exception as error:  # tracing runs the module's own code
        cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
        raise OptionError(
            f"The reference cannot be exported with the program's inputs ({model.signature}): "
            f"{cause}. Export it yourself, and pass the ExportedProgram."
        ) from error
