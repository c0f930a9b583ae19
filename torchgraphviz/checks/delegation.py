"""Rules about a lowering in which a backend takes nothing, or refuses a layer for a known cause."""

from collections import Counter
from collections.abc import Iterator

from torchgraphviz.checks.context import Answer, Context, Fault, Layer, for_each
from torchgraphviz.dialects.qnn import may_be_qualcomms
from torchgraphviz.dialects.tosa import has_float_bias_for_arm
from torchgraphviz.ir import is_real
from torchgraphviz.ir.families import CONVOLUTIONS
from torchgraphviz.ir.flow import read_as
from torchgraphviz.ir.text import counted


def not_delegated(context: Context) -> Iterator[Answer]:
    graph = context.graph
    delegating = {scope.method for scope in graph.scopes if scope.kind == "delegate"}
    for method in graph.methods:
        if method not in delegating:
            of_method = f" of {method}" if len(graph.methods) > 1 else ""
            if fault := _nothing_taken(method, f"No delegate took any op{of_method}", context):
                yield Answer("", fault)


def _nothing_taken(method: str, seen: str, context: Context) -> Fault | None:
    """A program shows that a backend has had its turn only by being final, or by its reasons."""
    graph = context.graph
    computing = [op for op in context.ops if op.role == "compute" and graph.method_of(op) == method]
    if any(op.spec.is_kernel or op.spec.scales for op in computing):
        return None
    if reasons := Counter(op.fallback_reason for op in computing if op.fallback_reason):
        reason = reasons.most_common(1)[0][0].rstrip(".")
        return Fault("warning", seen, f"The most common reason is: {reason}.")
    if graph.stage not in ("final", "file"):
        return None
    if not (static := list(_static_layers(method, context))):
        return None
    seen += f", so {counted(len(static), 'quantized layer')} will run in float, between a "
    seen += "dequantize and a quantize"
    advice = "Lower it with the partitioner of the backend that it was quantized for."
    convolutions = (layer for layer in static if layer.op.family in CONVOLUTIONS)
    if any(_has_float_bias_beside_int8(layer, context) for layer in convolutions):
        advice += " If that was Arm's, note that it refuses a float bias, as there is here."
    return Fault("warning", seen, f"{advice} `torchgraphviz record` gives a backend's reasons.")


def _static_layers(method: str, context: Context) -> Iterator[Layer]:
    for layer in context.layers:
        read = read_as(layer.input, context.graph)
        if read and read.is_static and context.graph.method_of(layer.op) == method:
            yield layer


def _has_float_bias_beside_int8(layer: Layer, context: Context) -> bool:
    if layer.bias is None or layer.bias.encoding:
        return False
    is_float = is_real(context.graph.tensor[layer.bias.tensor].dtype)
    return is_float and not may_be_qualcomms(read_as(layer.input, context.graph))


@for_each(lambda context: ((layer.op.results[0], layer) for layer in context.layers))
def float_bias_for_arm(layer: Layer, context: Context) -> Fault | None:
    if not has_float_bias_for_arm(layer.op, context.graph):
        return None
    return Fault(
        "warning",
        f"{layer.op.title} was quantized for Arm, but has a float bias",
        "Arm's partitioner refuses that. If training has folded a batch norm into a convolution "
        "without a bias, build that with bias=True.",
    )
