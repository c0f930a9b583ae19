"""What makes an op a layer, and the widths and scales that it computes with."""

from collections import Counter

from msgspec import Struct

from torchgraphviz.analysis.cost import macs_of, may_multiply
from torchgraphviz.ir import Encoding, Graph, Op, Operand, Tensor, is_float
from torchgraphviz.ir.families import PRODUCTS
from torchgraphviz.ir.flow import last_fused, own_encoding, read_as
from torchgraphviz.ir.tensor import COMPUTED
from torchgraphviz.ir.weight_kinds import weight_of


def layer_path(weight: Tensor, op: Op) -> str:
    """The weight's own name tells apart the layers that one module runs, as in attention."""
    if op.family == "recurrent":
        return op.module
    name = weight.name.removesuffix(COMPUTED)
    return name.removesuffix(".weight") if name.startswith(f"{op.module}.") else op.module


def widths_text(op: Op, weight: Operand, graph: Graph) -> str:
    """Such as `W4A8`, `W8` if the layer's input stays float, or `float`."""
    input = _input_of(op, weight, graph)
    input_width = width_text(read_as(input, graph)) if input else ""
    if weight_width := width_text(weight.encoding):
        return f"W{weight_width}A{input_width}" if input_width else f"W{weight_width}"
    return "float" if is_float(graph.tensor[weight.tensor].dtype) else "?"


def _input_of(layer: Op, weight: Operand, graph: Graph) -> Operand | None:
    inputs = [operand for operand in layer.operands if not graph.tensor[operand.tensor].is_weight]
    # A layer's input may be a constant too, as a detector's queries are.
    inputs = inputs or [operand for operand in layer.factors[:1] if operand != weight]
    return inputs[0] if inputs else None


def width_text(encoding: Encoding | None) -> str:
    """`8`, `f8` for float8, `?` if the program does not say, and nothing if it is not quantized."""
    if encoding is None or encoding.is_off:
        return ""
    return f"{'f' if is_float(encoding.dtype) else ''}{encoding.bits or '?'}"


class LayerScales(Struct, frozen=True):
    """The encodings around a layer, or around a product of two activations."""

    op: Op
    widths: str
    """As `widths_text` gives them, or such as `A8A8` for a product of two activations."""
    weight: Operand
    """For a product of two activations, this is the second."""
    output: str
    """The id of its result, after any activation that runs as one with it."""
    input_encoding: Encoding | None
    weight_encoding: Encoding | None
    output_encoding: Encoding | None


def layer_scales(op: Op, graph: Graph) -> LayerScales | None:
    """None for any other op, and for a recurrent layer, which has several weights."""
    if not op.is_shown or not op.results or op.family == "recurrent":
        return None
    weight = weight_of(op, graph)
    is_product = op.family in PRODUCTS and len(op.factors) == 2
    if not weight and (not is_product or graph.tensor[op.results[0]].is_static):
        return None
    last = last_fused(op, graph)
    output = last.results[0]
    written = own_encoding(last, graph)
    if weight:
        input = _input_of(op, weight, graph)
        read = read_as(input, graph) if input else None
        widths = widths_text(op, weight, graph)
        return LayerScales(op, widths, weight, output, read, weight.encoding, written)
    first, second = op.factors
    encodings = read_as(first, graph), read_as(second, graph)
    return LayerScales(op, _product_widths(op, graph), second, output, *encodings, written)


def _product_widths(op: Op, graph: Graph) -> str:
    """The widths of an op that multiplies activations with each other."""
    if op.precision != "quantized":
        return "?" if op.precision == "unknown" else str(op.precision)
    factors = op.factors or op.operands[:2]
    return "".join(f"A{width_text(read_as(operand, graph)) or '?'}" for operand in factors)


def largest_multiplier(
    input: Encoding | None, weight: Encoding | None, output: Encoding | None
) -> float | None:
    """Input scale × weight scale / output scale, in the channel where that is largest.

    It is None unless the layer sums integers that have one fixed scale for each channel.
    """
    if not (input and weight and output and input.summary and weight.summary and output.summary):
        return None
    if input.is_off or weight.is_off or output.is_off or is_float(weight.dtype):
        return None
    is_per_tensor = input.scheme == output.scheme == "per-tensor"
    if not is_per_tensor or weight.scheme == "per-block" or not output.summary.scale_max:
        return None
    return input.summary.scale_max * weight.summary.scale_max / output.summary.scale_max


def macs_by_widths(graph: Graph) -> Counter[str] | None:
    """The multiply-adds at each pair of widths. None if the work of some op is not known."""
    totals: Counter[str] = Counter()
    for op in graph.ops:
        if op.role != "compute" or op.precision == "integer" or not may_multiply(op):
            continue
        macs = macs_of(op, graph)
        if not isinstance(macs, int) or op.precision == "unknown":
            return None
        weight = weight_of(op, graph)
        totals[widths_text(op, weight, graph) if weight else _product_widths(op, graph)] += macs
    return totals
