"""Rules about what a backend refuses or misreads, although lowering let it through.

Each was seen on ExecuTorch's runtime. A live program shows the cause, such as a zero point; its
.pte may show only the effect, or nothing.

The faults are those of ExecuTorch 1.5. Versions 1.0 and 1.6 refuse to lower a weight-only linear,
and they lower an unquantized tensor at a delegate's edge correctly. Version 1.0 also lowers a pad
with zeros correctly.
"""

from collections.abc import Iterator

import numpy as np

from torchgraphviz.analysis.cost import has_delegate
from torchgraphviz.checks.context import (
    Answer,
    Context,
    Encoded,
    Fault,
    Layer,
    channels_text,
    for_each,
    have_same_numbers,
    numbers_of,
    output_axis,
    summary_of,
)
from torchgraphviz.checks.delegation import float_bias_for_arm
from torchgraphviz.checks.qualcomm import depthwise_transposed
from torchgraphviz.checks.weights import values_of
from torchgraphviz.dialects.xnnpack import NARROW_SCALES, XNNPACK, lacks_a_conversion
from torchgraphviz.ir import Graph, Op, Severity, Tensor, is_real, widened
from torchgraphviz.ir.dtypes import normal_range, storage_bits
from torchgraphviz.ir.families import LAYERS
from torchgraphviz.ir.flow import own_encoding, read_as
from torchgraphviz.ir.graph import dim_order_text
from torchgraphviz.ir.op import Miswiring
from torchgraphviz.ir.tensor import sample_positions
from torchgraphviz.ir.text import encoding_text, number_text, range_text

_INT8 = XNNPACK.activation_range
_PROBES = 256
_DOES_NOT_LOAD = "XNNPACK does not load that"


def backend_refuses(context: Context) -> Iterator[Answer]:
    for rule in (
        _zero_point_beyond_int8,
        _weight_scale_not_positive,
        _scales_across_outputs,
        _narrow_channel_scales,
        _layout_not_taken,
        _scale_changed_by_move,
        _conversion_aborts,
        _state_in_a_delegate,
        float_bias_for_arm,
        depthwise_transposed,
    ):
        yield from rule(context)


def backend_misreads(context: Context) -> Iterator[Answer]:
    for rule in (_asymmetric_weight, _weight_only, _raw_integers, _range_not_int8):
        yield from rule(context)
    yield from miswired(context)


def _ops(context: Context) -> Iterator[tuple[str, Op]]:
    scopes = context.graph.scope
    return ((op.results[0], op) for op in context.ops if scopes[op.scope].backend == XNNPACK.name)


def _layers(context: Context) -> Iterator[tuple[str, Layer]]:
    scopes = context.graph.scope
    inside = (layer for layer in context.layers if scopes[layer.op.scope].backend == XNNPACK.name)
    return ((layer.weight.tensor, layer) for layer in inside)


def _activations(context: Context) -> Iterator[tuple[str, Encoded]]:
    """The activations with one fixed scale that XNNPACK reads or writes."""
    tensors = context.graph.tensor
    for result, op in _ops(context):
        touched = [(operand.tensor, operand.encoding) for operand in op.operands]
        for id, encoding in [*touched, (result, own_encoding(op, context.graph))]:
            if encoding and encoding.scheme == "per-tensor" and not tensors[id].is_static:
                yield id, Encoded(tensors[id], encoding)


@for_each(_activations)
def _zero_point_beyond_int8(item: Encoded, context: Context) -> Fault | None:
    zero_point = summary_of(item.encoding).zero_point_max
    if zero_point <= _INT8[1] or (item.encoding.dtype == "uint8" and _is_in_blob(item, context)):
        return None
    return Fault(
        "error",
        f"The zero point is {number_text(zero_point)}, and lowering stores the tensor as int8",
        f"{_DOES_NOT_LOAD}; quantize activations to int8, not uint8.",
    )


@for_each(_activations)
def _range_not_int8(item: Encoded, context: Context) -> Fault | None:
    qmin, qmax = item.encoding.qmin, item.encoding.qmax
    if qmin is None or qmax is None or _is_in_blob(item, context):
        return None
    if qmax > _INT8[1] >= summary_of(item.encoding).zero_point_max:
        return Fault(
            "error",
            f"Its range is {range_text(qmin, qmax)}, and lowering stores the tensor as int8",
            "XNNPACK cuts off all above 127; quantize activations to int8, not uint8.",
        )
    # Leaving out -128 changes no value by more than a step.
    if qmin > _INT8[0] + 1 and qmax < _INT8[1]:
        return Fault(
            "warning",
            f"Its range is {range_text(qmin, qmax)}, which XNNPACK does not keep",
            "It saturates only at -128 and 127, so values that the graph clips pass through.",
        )
    return None


def _is_in_blob(item: Encoded, context: Context) -> bool:
    """A blob that says uint8 means it. It is lowering that turns uint8 into int8."""
    ops = (context.graph.producer(item.tensor.id), *context.graph.consumers(item.tensor.id))
    return any(op and op.spec.is_kernel for op in ops)


@for_each(_layers)
def _weight_scale_not_positive(layer: Layer, context: Context) -> Fault | None:
    tiny = normal_range("float32")[0]
    if not layer.encoding.is_static or summary_of(layer.encoding).scale_min >= tiny:
        return None
    scales = numbers_of(layer.encoding)[0]
    if not _runs_on_integers(layer, context) or not (flagged := ~(scales >= tiny)).any():
        return None
    return Fault(
        "error",
        f"The scale is {number_text(float(scales[flagged][0]))}"
        f"{channels_text(flagged, layer.encoding)}",
        f"{_DOES_NOT_LOAD}, even where the values are all 0; make every scale positive.",
    )


@for_each(_layers)
def _scales_across_outputs(layer: Layer, context: Context) -> Fault | None:
    axis = layer.encoding.axis
    if axis is None or not layer.encoding.is_static or layer.is_grouped_transposed:
        return None
    if not _runs_on_integers(layer, context):
        return None
    if axis == (expected := output_axis(layer, context.graph)):
        return None
    return Fault(
        "error",
        f"Scales follow axis {axis}, but the output channels are on axis {expected}",
        f"{_DOES_NOT_LOAD}; give each output channel a scale.",
    )


@for_each(_layers)
def _narrow_channel_scales(layer: Layer, context: Context) -> Fault | None:
    encoding = layer.encoding
    # A 4-bit weight with one scale in each row is lowered as blocks, whose scales may be narrow.
    has_channel_scales = encoding.scheme == "per-channel" and encoding.bits == 8
    is_narrow = has_channel_scales and storage_bits(encoding.scale_dtype) == 16
    if not (is_narrow or encoding.note == NARROW_SCALES) or not _runs_on_integers(layer, context):
        return None
    return Fault(
        "error",
        "Its scales for each channel have 16 bits, and the runtime reads them as float32",
        f"{_DOES_NOT_LOAD}; quantize with weight_scale_dtype=torch.float32.",
    )


def _images(context: Context) -> Iterator[tuple[str, Tensor]]:
    """The inputs of four axes that XNNPACK reads."""
    tensors = context.graph.tensor
    read = {
        operand.tensor: tensors[operand.tensor]
        for _, op in _ops(context)
        for operand in op.operands
    }
    return (
        (id, tensor)
        for id, tensor in read.items()
        if tensor.role == "input" and len(tensor.dim_order or ()) == 4
    )


@for_each(_images)
def _layout_not_taken(tensor: Tensor, context: Context) -> Fault | None:
    order = list(tensor.dim_order or ())
    shape = tensor.shape or ()
    if order == [0, 1, 2, 3]:
        return None
    seen = f"It has {dim_order_text(tensor)}, which is neither contiguous nor channels-last"
    if order == [0, 2, 3, 1]:
        # Lowering takes such an image for a contiguous one, so its channels are moved twice.
        fits_both_layouts = shape[1] == 1 or shape[2:] == (1, 1)
        if not (fits_both_layouts and _is_read_as_an_image(tensor, context)):
            return None
        seen = "It is channels-last, with only one channel or one pixel"
    advice = "XNNPACK fails on the first call; export with an example from torch.empty(shape)."
    return Fault("error", seen, advice)


def _is_read_as_an_image(tensor: Tensor, context: Context) -> bool:
    """Whether its values reach an op for which XNNPACK moves the channels."""
    reached = {tensor.id}
    for _, op in _ops(context):
        if op.operands and op.operands[0].tensor in reached:
            if op.family in XNNPACK.channels_last:
                return True
            reached.update(
                id for id in op.results if len(context.graph.tensor[id].shape or ()) == 4
            )
    return False


@for_each(_ops)
def _scale_changed_by_move(op: Op, context: Context) -> Fault | None:
    after = own_encoding(op, context.graph) if op.family in XNNPACK.keeps_encoding else None
    read = [
        operand.encoding for operand in (op.operands if op.family == "concat" else op.operands[:1])
    ]
    # With a float operand, or a second reader of its result, the op runs in float.
    if after is None or not all(read) or len(context.graph.tensor[op.results[0]].encodings) > 1:
        return None
    for before in read:
        if before and before.scheme == "per-tensor" and not have_same_numbers(before, after):
            return Fault(
                "error",
                f"{op.title} changes {encoding_text(before)} to {encoding_text(after)}",
                f"{_DOES_NOT_LOAD}; share one observer between its input and its result.",
            )
    return None


def _portable_conversions(context: Context) -> Iterator[tuple[str, Op]]:
    """The Q and DQ of a lowered program that no delegate took, each by the tensor it is for."""
    graph = context.graph
    is_partitioned = has_delegate(graph)
    for op in graph.ops:
        if op.family not in ("quantize", "dequantize") or graph.scope[op.scope].backend:
            continue
        is_lowered = is_partitioned or graph.stage != "program"
        if is_lowered and op.target.startswith("quantized_decomposed.") and op.results:
            yield context.graph.shown_source(op.results[0]), op


@for_each(_portable_conversions)
def _conversion_aborts(op: Op, context: Context) -> Fault | None:
    tensors = context.graph.tensor
    dtypes = {name: tensors[id].dtype for name, id in op.references()}
    # Until the program is final, another partitioner or pass may still take the op away.
    severity: Severity = "warning" if context.graph.stage == "program" else "error"
    if op.family == "quantize" and dtypes.get("scales") == "float32":
        return Fault(
            severity,
            "It is quantized at run time with float32 scales for each channel",
            "ExecuTorch's kernel takes only float64 ones, and aborts; convert with "
            "fold_quantize=True.",
        )
    if "bfloat16" in (dtypes.get("input"), tensors[op.results[0]].dtype):
        return Fault(
            severity,
            "It is converted from or to bfloat16 outside any delegate",
            "ExecuTorch's kernel aborts on that; export in float32.",
        )
    return None


@for_each(_layers)
def _asymmetric_weight(layer: Layer, context: Context) -> Fault | None:
    if not layer.encoding.is_static or not _runs_on_integers(layer, context):
        return None
    summary = summary_of(layer.encoding)
    if not (summary.zero_point_min or summary.zero_point_max):
        return None
    effect = _DOES_NOT_LOAD if summary.count == 1 else "XNNPACK drops them, and computes wrongly"
    return Fault(
        "error",
        f"Its zero points are {range_text(summary.zero_point_min, summary.zero_point_max)}",
        f"{effect}; quantize weights symmetrically.",
    )


@for_each(_layers)
def _weight_only(layer: Layer, context: Context) -> Fault | None:
    if _runs_on_integers(layer, context) or layer.op.spec.is_kernel:
        return None
    # A dequantize outside the delegate runs as a kernel of its own, and hands in real values.
    name = layer.op.argument_name("weight")
    makers = (context.graph.producer(id) for key, id in layer.op.references() if key == name)
    if not any(op and context.graph.scope[op.scope].backend for op in makers):
        return None
    return Fault(
        "error",
        f"{layer.op.title} has a quantized weight and a float input",
        "Lowering stores the raw integers as float32 and drops the scales; quantize the "
        "activations too, as Int8DynamicActivationIntxWeightConfig does.",
    )


def _runs_on_integers(layer: Layer, context: Context) -> bool:
    return read_as(layer.input, context.graph) is not None


def _weights_beside_unread_scales(context: Context) -> Iterator[tuple[str, Tensor]]:
    """Float weights in a blob that have as many rows as a constant which nothing reads."""
    tensors = context.graph.tensor
    rows = {
        tensor.shape[0]
        for tensor in tensors.values()
        if tensor.is_unused and tensor.shape and is_real(tensor.dtype)
    }
    if not rows:
        return
    for _, op in _ops(context):
        if op.spec.is_kernel and op.family in LAYERS and (operand := op.operand("weight")):
            weight = tensors[operand.tensor]
            if weight.is_stored and is_real(weight.dtype) and rows.intersection(weight.shape or ()):
                yield weight.id, weight


@for_each(_weights_beside_unread_scales)
def _raw_integers(weight: Tensor, context: Context) -> Fault | None:
    """What `_weight_only` leaves in the file."""
    values = values_of(weight)
    probes = widened(np.asarray(values.flat[sample_positions(values.size, _PROBES)]))
    # Whole numbers that fit a byte, and are more than -1, 0 and 1, are integers that lost a scale.
    if (probes % 1).any() or not 1 < abs(probes).max(initial=0) <= 255:
        return None
    return Fault(
        "error",
        f"It holds raw integers as {weight.dtype}, and their scales are never read",
        "Lowering does that to a weight-only layer; quantize the activations too, as "
        "Int8DynamicActivationIntxWeightConfig does.",
    )


def miswired(context: Context) -> Iterator[Answer]:
    for op in context.graph.ops:
        found = op.results and (op.miswiring or _in_file(op, context.graph))
        if found and found.place != "surplus":
            fault = None if found.place == "unread blob" else _fault(found, op)
            yield Answer(context.graph.shown_source(op.results[0]), fault)


def _state_in_a_delegate(context: Context) -> Iterator[Answer]:
    seen = "The delegate updates state, so its blob has more outputs than its call"
    fault = Fault("error", seen, "The runtime refuses that; keep the update out of the delegate.")
    for op in context.graph.ops:
        if op.results and op.miswiring and op.miswiring.place == "surplus":
            yield Answer(context.graph.shown_source(op.results[0]), fault)


def _in_file(op: Op, graph: Graph) -> Miswiring | None:
    if op.family == "undefined":
        result = graph.tensor[op.results[0]]
        is_read = result.encodings or graph.consumers(result.id) or result.id in graph.returned
        return Miswiring("unwritten") if is_read else None
    is_xnnpack_node = op.spec.is_kernel and graph.scope[op.scope].backend == XNNPACK.name
    if not op.operands or not (is_xnnpack_node or op.family == "reinterpret"):
        return None
    source = graph.tensor[op.references()[0][1]]
    result = graph.tensor[op.results[0]]
    if op.family == "reinterpret":
        return Miswiring("edge", source.dtype, result.dtype)
    is_converted = op.family == "requantize" or source.is_stored
    is_dynamic = any(encoding.scheme == "dynamic" for encoding in source.encodings)
    if not is_converted and lacks_a_conversion(source.dtype, result.dtype, is_dynamic=is_dynamic):
        return Miswiring("node", source.dtype, result.dtype)
    return None


def _fault(found: Miswiring, op: Op) -> Fault:
    place, given, taken = found
    seen = {
        "edge": f"At the delegate's edge, the bytes of {given} are read as {taken}",
        "node": f"In the delegate, {op.title} reads {given} and writes {taken}",
        "unwritten": "The delegate leaves out the node that should write a value which is read",
    }[place]
    if is_real(given) and is_real(taken):
        cure = "Export a statically quantized model in float32."
    else:
        cure = "Quantize an op's input and result to int8 together, or neither of them."
    return Fault("error", seen, f"The file gives garbage, or does not load. {cure}")
