"""Rules about a lowering in which a backend takes nothing, or refuses a layer for a known cause."""

from collections import Counter
from collections.abc import Iterator

from torchgraphviz.analysis.cost import has_delegate
from torchgraphviz.checks.context import Answer, Context, Fault, Layer, for_each, layers
from torchgraphviz.dialects.qnn import may_be_qualcomms
from torchgraphviz.dialects.tosa import has_float_bias_for_arm
from torchgraphviz.ir import is_real
from torchgraphviz.ir.flow import read_as
from torchgraphviz.ir.text import counted


def not_delegated(context: Context) -> Iterator[Answer]:
    """A program shows that a backend has had its turn only by being final, or by its reasons."""
    graph = context.graph
    computing = [op for op in context.ops if op.role == "compute"]
    if has_delegate(graph) or any(op.spec.is_kernel or op.spec.scales for op in computing):
        return
    if reasons := Counter(op.fallback_reason for op in computing if op.fallback_reason):
        reason = reasons.most_common(1)[0][0].rstrip(".")
        advice = f"The most common reason is: {reason}."
        yield Answer("", Fault("warning", "No delegate took any op", advice))
    elif graph.stage in ("final", "file") and (static := list(_static_layers(context))):
        seen = f"No delegate took any op, so {counted(len(static), 'quantized layer')} will run "
        seen += "in float, between a dequantize and a quantize"
        advice = "Lower it with the partitioner of the backend that it was quantized for."
        if any(_has_float_bias_beside_int8(layer, context) for layer in static):
            advice += " If that was Arm's, note that it refuses a float bias, as there is here."
        advice += " `torchgraphviz record` gives a backend's reasons."
        yield Answer("", Fault("warning", seen, advice))


def _static_layers(context: Context) -> Iterator[Layer]:
    for layer in layers(context):
        if (read := read_as(layer.input, context.graph)) and read.is_static:
            yield layer


def _has_float_bias_beside_int8(layer: Layer, context: Context) -> bool:
    if layer.bias is None or layer.bias.encoding:
        return False
    is_float = is_real(context.graph.tensor[layer.bias.tensor].dtype)
    return is_float and not may_be_qualcomms(read_as(layer.input, context.graph))


@for_each(lambda context: ((layer.op.results[0], layer) for layer in layers(context)))
def float_bias_for_arm(layer: Layer, context: Context) -> Fault | None:
    if not has_float_bias_for_arm(layer.op, context.graph):
        return None
    return Fault(
        "warning",
        f"{layer.op.title} was quantized for Arm, but has a float bias",
        "Arm's partitioner refuses that. If training has folded a batch norm into a convolution "
        "without a bias, build that with bias=True.",
    )
