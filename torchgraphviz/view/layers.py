"""The words that say what kind of layer an op is."""

import math
from collections.abc import Sequence

from torchgraphviz.ir import Encoding, Graph, Op, Ref, Size
from torchgraphviz.ir.families import CONVOLUTIONS, KEEPS_VALUES, OperandRole, axes_of
from torchgraphviz.ir.flow import upstream
from torchgraphviz.ir.weight_kinds import weight_of

_PLAIN_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "convolution")


def layer_text(op: Op, graph: Graph, with_kind: bool = True) -> str:
    """Such as `linear 576 → 192` or `depthwise 3×3, 8 → 8, stride 2`, as far as that is stated."""
    kind = op.title if with_kind else ""
    parts = []
    if window := window_of(op, graph):
        parts.append("×".join(map(str, window)) if len(window) > 1 else f"kernel {window[0]}")
    if sizes := features_of(op, graph):
        parts.append(" → ".join(f"{size:,}" if isinstance(size, int) else size for size in sizes))
    if op.family in CONVOLUTIONS:
        groups = op.arguments.get("groups")
        kind = "conv" if kind in _PLAIN_CONVOLUTIONS else kind
        if op.family == "transposed_convolution" and "transpose" not in op.title.lower():
            kind = f"transposed {kind}".strip()
        if is_depthwise(op, graph):
            if "depthwise" not in op.title.lower():
                kind = f"depthwise {kind}".removesuffix(" conv").strip()
        elif isinstance(groups, int) and groups > 1:
            parts.append(f"{groups} groups")
        if (strides := _strides(op)) and set(strides) != {1}:
            parts.append(
                f"stride {strides[0] if len(set(strides)) == 1 else '×'.join(map(str, strides))}"
            )
    return f"{kind} {', '.join(parts)}".strip()


def features_of(op: Op, graph: Graph) -> tuple[Size, Size] | None:
    """How many features or channels go in and come out. A packed weight's shape cannot tell."""
    given = _shape(op, "input", graph)
    made = graph.tensor[op.results[0]].shape
    weight = _shape(op, "weight", graph)
    if op.family == "matmul" and len(given) > 1 and weight and _has_weight_first(op, graph):
        return given[-1], given[-2]
    if op.family in ("linear", "matmul") and given and made:
        return given[-1], made[-1]
    if op.family == "embedding" and weight and made:
        return weight[0], made[-1]
    if op.family not in CONVOLUTIONS or not (given and made and window_of(op, graph)):
        return None
    # A kernel with torch's layout belongs to tensors with torch's, and any other to channels last.
    is_torch = op.spec.weight_layout in ("OI*", "IO*")
    axis = -len(window_of(op, graph)) - 1 if is_torch else -1
    return (given[axis], made[axis]) if min(len(given), len(made)) >= -axis else None


def _has_weight_first(product: Op, graph: Graph) -> bool:
    weight = weight_of(product, graph)
    return any(operand == weight for operand in upstream(product.factors[0], graph, KEEPS_VALUES))


def window_of(op: Op, graph: Graph) -> tuple[Size, ...]:
    """The sizes of a convolution's kernel, or nothing where its weight's layout hides them."""
    shape = _shape(op, "weight", graph)
    layout = op.spec.weight_layout or "?"
    if op.family not in CONVOLUTIONS or "?" in layout or len(shape) < 3:
        return ()
    return tuple(shape[axis] for axis in axes_of(".", layout, len(shape)))


def is_depthwise(op: Op, graph: Graph) -> bool:
    if "depthwise" in op.title.lower():
        return True
    groups = op.arguments.get("groups")
    features = features_of(op, graph)
    return features is not None and groups == features[0] != 1


def largest_scale(encodings: Sequence[Encoding]) -> float | None:
    """NaN if any is, and None if none has numbers."""
    scales = [
        encoding.summary.scale_max
        for encoding in encodings
        if encoding.summary and not encoding.is_off
    ]
    return max(scales, key=lambda scale: (math.isnan(scale), scale), default=None)


def _shape(op: Op, role: OperandRole, graph: Graph) -> tuple[Size, ...]:
    """The operand's shape as the op computes with it.

    An operand skips the transposes of a weight.
    """
    argument = op.argument(role)
    return (graph.tensor[argument.id].shape or ()) if isinstance(argument, Ref) else ()


def _strides(op: Op) -> tuple[int, ...]:
    given = op.arguments.get("stride")
    if "subsampling_height" in op.arguments:
        given = op.arguments["subsampling_height"], op.arguments["subsampling_width"]
    strides = given if isinstance(given, tuple) else (given,)
    return tuple(stride for stride in strides if isinstance(stride, int))
