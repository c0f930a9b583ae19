"""The float model that a quantized one is compared with, and the float values of its weights."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from torchgraphviz.compare.equal_values import match_values
from torchgraphviz.compare.pairing import Correspondence
from torchgraphviz.errors import OptionError, TorchGraphvizWarning, first_line
from torchgraphviz.ir import Graph, Op, Tensor, is_real
from torchgraphviz.ir.dtypes import is_short_integer
from torchgraphviz.ir.families import REARRANGING, SELECTIONS
from torchgraphviz.ir.weights import FloatOriginals, folded_norm
from torchgraphviz.loading import collector_paused
from torchgraphviz.readers.fx_types import array_of
from torchgraphviz.run.engine.cutting import dynamic_axes
from torchgraphviz.run.engine.flattening import ID
from torchgraphviz.run.engine.grids import as_tensor
from torchgraphviz.run.engine.isolation import export_quietly
from torchgraphviz.run.engine.model import Model, open_program
from torchgraphviz.run.inputs.random_batches import example_inputs
from torchgraphviz.run.inputs.signature import Inputs
from torchgraphviz.run.runtime.file_model import Runnable
from torchgraphviz.run.scoring.tallies import widen

_DIFFER_IN_TRAINING = (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._BatchNorm)


class FloatWeights:
    """The tensors that it gives may be the caller's own, and must never be written to."""

    def __init__(
        self, model: Model, reference: Model | None, matches: Correspondence | None
    ) -> None:
        self._model, self._reference, self._matches = model, reference, matches
        # Conversion leaves them behind unused, and a tied weight may live on under its other name.
        plain = [
            tensor
            for tensor in model.graph.tensors
            if not tensor.encodings and not tensor.is_folded
        ]
        own = (
            tensor
            for tensor in plain + model.assembly.spare_weights
            if model.graph.method_of(tensor) == model.method
        )
        self._own = FloatOriginals(own)
        others = reference.graph.tensors if reference else ()
        self._named = {tensor.name: tensor for tensor in others if tensor.is_stored}
        self._found: dict[str, torch.Tensor | None] = {}
        self.borrowed: list[tuple[Tensor, torch.Tensor]] = []
        """The weights for which `of` has given the reference's values, each with those."""

    def of(self, weight: Tensor) -> torch.Tensor | None:
        """The program's own comes first, since that is what the quantizer saw."""
        if weight.id not in self._found:
            own = _floats(self._own.of(weight), self._model)
            self._found[weight.id] = self.in_reference(weight) if own is None else own
            if own is None and (values := self._found[weight.id]) is not None:
                self.borrowed.append((weight, values))
        return self._found[weight.id]

    def in_reference(self, weight: Tensor) -> torch.Tensor | None:
        if self._reference is None or self._matches is None:
            return None
        partner = self._reference.graph.tensor.get(self._matches.new.partner.get(weight.id, ""))
        fitting = (
            tensor
            for tensor in (self._named.get(weight.name), partner)
            if tensor and tensor.shape == weight.shape
        )
        values = _floats(next(fitting, None), self._reference)
        for op in self._model.graph.consumers(weight.id)[:1]:
            link = self._matches.new.link.get(op.id)
            if link and link.norm:
                return _folded(values, weight, link.old.op, link.norm, self._reference.graph)
            if values is None and link and weight.shape == ():
                return _literal(weight, op, link.old.op)
        return values


def _literal(weight: Tensor, op: Op, original: Op) -> torch.Tensor | None:
    """A quantizer turns the number in `x * 0.125` into a tensor, in order to quantize it."""
    name = next((operand.name for operand in op.operands if operand.tensor == weight.id), "")
    number = original.arguments.get(name) if original.family == op.family else None
    return torch.tensor(float(number)) if isinstance(number, int | float) else None


def _floats(tensor: Tensor | None, model: Model) -> torch.Tensor | None:
    if tensor is None or not is_real(tensor.dtype) or (tensor.values and tensor.values.subclass):
        return None
    node = model.flat.nodes.get(tensor.id)
    if node is not None and (tensor.is_stored or tensor.is_static):
        values = _computed(node, model, {})
        return values.detach() if isinstance(values, torch.Tensor) else None
    array = tensor.load()
    return None if array is None else as_tensor(array)


def _computed(node: Node, model: Model, known: dict[Node, Any]) -> Any:
    """A stored tensor, or a constant made from some, which converting folds into one weight.

    Attention splits its packed projection so, and an encoder looks up its position embeddings.
    """
    if node.op == "get_attr":
        return model.flat.attributes[str(node.target)]
    if node.op != "call_function" or not _is_pure(node, model):
        return None
    for source in node.all_input_nodes:
        if source not in known:
            known[source] = _computed(source, model, known)
        if known[source] is None:
            return None
    function: Any = node.target
    args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
    with torch.no_grad():
        return function(*args, **kwargs)


def _is_pure(node: Node, model: Model) -> bool:
    """Whether it can be run on the caller's own tensors, and gives what it would in a run."""
    op = model.graph.producer(node.meta.get(ID, ""))
    schedule = model.schedule
    is_written = not schedule.volatile.isdisjoint([node, *node.all_input_nodes])
    is_view = op is not None and op.family in REARRANGING | SELECTIONS
    return is_view or not (is_written or node in schedule.drawing)


def _folded(
    values: torch.Tensor | None, weight: Tensor, layer: Op, norm: Op, graph: Graph
) -> torch.Tensor | None:
    """The reference's weight or bias, with the batch norm after it folded in."""
    if (folded := folded_norm(norm, graph)) is None:
        return None
    array = None if values is None else array_of(widen(values))
    if weight.shape == folded.factors.shape:
        array = folded.bias(array)
    elif array is not None:
        array = folded.weight(array, layer)
    return None if array is None else as_tensor(array).float()


def open_reference(reference: object, model: Runnable) -> Model | None:
    """An `nn.Module` is exported first, with the inputs and dynamic sizes of `model`."""
    if isinstance(reference, torch.nn.Module) and not isinstance(reference, torch.fx.GraphModule):
        reference = _exported(reference, model)
    if reference is None:
        return None
    if not isinstance(reference, Model):
        with collector_paused():
            source = open_program(reference)
            reference = Model(source, model.method if model.method in source.methods else None)
    return reference


def paired_inputs(model: Runnable, other: Runnable, role: str) -> Callable[[Inputs], Inputs]:
    """A function from the inputs of `model` to those of `other`, which messages call `role`."""
    names = _input_names(model, other, role)

    def converted(value: Any, name: str) -> Any:
        """A half model can be held against its float32 original."""
        example = other.signature.examples[name]
        are_floats = all(
            isinstance(x, torch.Tensor) and x.is_floating_point() for x in (value, example)
        )
        return value.to(example.dtype) if are_floats else value

    def renamed(inputs: Inputs) -> Inputs:
        try:
            return other.signature.checked({b: converted(inputs[a], b) for a, b in names.items()})
        except OptionError as error:
            raise OptionError(f"{role.capitalize()} takes other inputs. {error}") from None

    return renamed


@collector_paused()
def match_reference(
    model: Model, reference: Model | None, may_be_other: bool = False
) -> tuple[Mapping[str, str], FloatWeights]:
    """For each id, that of the same values in the reference; and the weights' float values.

    Unless `may_be_other`, a reference that has nothing in common with the model is refused.
    """
    if reference is None:
        return {}, FloatWeights(model, None, None)
    model_inputs, reference_inputs = model.signature.inputs, reference.signature.inputs
    names = _input_names(model, reference, "the reference")
    inputs = {reference_inputs[other].id: model_inputs[name].id for name, other in names.items()}
    methods = reference.method, model.method
    matches = match_values(reference.graph, model.graph, methods=methods, inputs=inputs)
    floats = FloatWeights(model, reference, matches)
    weights = (
        floats.in_reference(tensor)
        for tensor in model.graph.tensors
        if tensor.is_stored and tensor.encodings
    )
    # Without parameters nothing shows another model, since a quantizer may split up every op.
    tensors = (*model.graph.tensors, *reference.graph.tensors)
    can_tell = not may_be_other and any(tensor.role == "parameter" for tensor in tensors)
    if can_tell and not matches.links and all(weight is None for weight in weights):
        raise OptionError(
            "No op or weight of the program has a counterpart in the reference. Pass the "
            "float program that this one was quantized from, exported with the same inputs."
        )
    return matches.new.partner, floats


def _input_names(model: Runnable, other: Runnable, role: str) -> dict[str, str]:
    first, second = model.signature, other.signature
    if first.inputs.keys() == second.inputs.keys():
        return {name: name for name in first.inputs}
    if len(first.inputs) == len(second.inputs) and None in (model.program, other.program):
        return dict(zip(first.inputs, second.inputs, strict=True))  # A file takes constants too.
    free = [
        [name for name in signature.inputs if name not in signature.fixed]
        for signature in (first, second)
    ]
    if len(free[0]) != len(free[1]):
        raise OptionError(
            f"The program takes {first}, but {role} takes {second}. Pass one that was exported "
            "from the same model."
        )
    return dict(zip(*free, strict=True))


def _exported(module: torch.nn.Module, model: Runnable) -> ExportedProgram:
    if any(
        submodule.training and isinstance(submodule, _DIFFER_IN_TRAINING)
        for submodule in module.modules()
    ):
        warnings.warn(
            "The reference is in training mode, where dropout and batch norm give other values. "
            "Call its eval() first.",
            TorchGraphvizWarning,
            stacklevel=2,
        )
    inputs = example_inputs(model)
    for name, tensor in model.signature.inputs.items():
        # A file may take stored integers where the model that it came from takes floats.
        has_scale = any(encoding.is_static for encoding in tensor.encodings)
        if model.program is None and has_scale and is_short_integer(tensor.dtype):
            inputs[name] = inputs[name].float()
    axes = (
        dict(dynamic_axes(model, tensor, use_names=False))
        for tensor in model.signature.inputs.values()
    )
    args, kwargs = model.signature.as_arguments(inputs.values())
    try:
        return export_quietly(module, args, kwargs, zip(inputs.values(), axes, strict=True))
    except Exception as error:  # tracing runs the module's own code
        raise OptionError(
            f"The reference cannot be exported with the program's inputs ({model.signature}): "
            f"{first_line(error)}. Export it yourself, and pass the ExportedProgram."
        ) from error
