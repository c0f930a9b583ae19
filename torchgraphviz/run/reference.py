"""The float model that a quantized one is compared with."""

import warnings
from collections.abc import Callable, Mapping

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from torchgraphviz.errors import OptionError, TorchGraphvizWarning
from torchgraphviz.loading import collector_paused
from torchgraphviz.match import match_values
from torchgraphviz.run.isolation import first_line, quietly_exported
from torchgraphviz.run.model import Model
from torchgraphviz.run.random_inputs import example_inputs
from torchgraphviz.run.signature import Inputs
from torchgraphviz.run.sources import opened
from torchgraphviz.run.weights import FloatWeights

_DIFFER_IN_TRAINING = (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._BatchNorm)


def opened_reference(reference: object, model: Model) -> Model | None:
    """An `nn.Module` is exported first, with the inputs and dynamic sizes of `model`."""
    if reference is None or isinstance(reference, Model):
        return reference
    if isinstance(reference, torch.nn.Module) and not isinstance(reference, torch.fx.GraphModule):
        reference = _exported(reference, model)
    with collector_paused():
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


@collector_paused()
def compared(model: Model, reference: Model | None) -> tuple[Mapping[str, str], FloatWeights]:
    """For each id, that of the same values in the reference; and the weights' float values."""
    if reference is None:
        return {}, FloatWeights(model, None, None)
    ours, theirs = model.signature.inputs, reference.signature.inputs
    names = _input_names(model, reference, "the reference")
    inputs = {theirs[other].id: ours[name].id for name, other in names.items()}
    methods = reference.method, model.method
    matches = match_values(reference.graph, model.graph, methods=methods, inputs=inputs)
    floats = FloatWeights(model, reference, matches)
    weights = (floats.in_reference(t) for t in model.graph.tensors if t.is_stored and t.encodings)
    if not matches.links and all(each is None for each in weights):
        raise OptionError(
            "No op or weight of the program has a counterpart in the reference. Pass the "
            "float program that this one was quantized from, exported with the same inputs."
        )
    return matches.new.partner, floats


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
        return quietly_exported(module, args, kwargs, shapes if len(shapes) else None)
    except Exception as error:  # tracing runs the module's own code
        raise OptionError(
            f"The reference cannot be exported with the program's inputs ({model.signature}): "
            f"{first_line(error)}. Export it yourself, and pass the ExportedProgram."
        ) from error
