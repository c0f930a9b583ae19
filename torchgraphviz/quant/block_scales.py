"""Qualcomm's HTP keeps a block's scale as 1 to 16 times a step for its channel.

ExecuTorch rounds the scales to that as it builds a delegate, and leaves the stored integers as they
are. The program inside the delegate still has the old scales, which are not the ones that run.
"""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from torchgraphviz.dialects import backend_named
from torchgraphviz.dialects.qnn import QNN, may_be_qualcomms
from torchgraphviz.ir import Encoding, Graph, Op, Operand
from torchgraphviz.ir.encoding import frozen_numbers
from torchgraphviz.ir.families import PRODUCTS
from torchgraphviz.ir.flow import read_as
from torchgraphviz.ir.text import counted
from torchgraphviz.quant.evidence import Conversion, Evidence, Fact, Stated
from torchgraphviz.quant.parameters import Shape

STEPS = 16
ROUNDED = f"rounded by Qualcomm's builder to {STEPS} steps for each channel"


def rounded(encoding: Encoding, shape: Shape, layer: Op) -> Encoding:
    """The encoding of the layer's weight as it is compiled. Any other than of blocks stays."""
    counts = encoding.block_counts(shape or ()) if encoding.scheme == "per-block" else None
    if not counts or encoding.scales is None or encoding.zero_points is None:
        return encoding
    if len(encoding.scales) != np.prod(counts) or encoding.note == ROUNDED:
        return encoding
    channel_axis = 1 if layer.family == "transposed_convolution" else 0
    within_a_channel = tuple(axis for axis in range(len(counts)) if axis != channel_axis)
    scales = encoding.scales.astype(np.float32).reshape(counts)
    step = scales.max(within_a_channel, keepdims=True) / STEPS
    with np.errstate(all="ignore"):
        compiled = np.round(scales / step).clip(1, STEPS) * step
    return replace(
        encoding,
        scales=frozen_numbers(compiled, encoding.zero_points[:1])[0],
        unrounded_scales=encoding.scales,
        scale_dtype="float32",
        note=ROUNDED,
    )


def in_layout_of_qnn(encoding: Encoding, shape: Shape, layer: Op, wanted: Shape) -> Encoding | None:
    """Blocks of the layer's weight, for the shape that it has in QNN. None if they do not fit."""
    counts = encoding.block_counts(shape or ())
    if not (shape and counts and encoding.block) or encoding.scales is None:
        return None
    # A convolution's weight has its input channels and then its output channels last there.
    order = (*range(2, len(shape)), *((1, 0) if layer.family == "convolution" else (0, 1)))
    if tuple(shape[axis] for axis in order) != wanted or len(encoding.scales) != np.prod(counts):
        return None
    # The builder takes every zero point to be 0.
    numbers = frozen_numbers(encoding.scales.reshape(counts).transpose(order), np.zeros(1, np.int8))
    block = tuple(encoding.block[axis] for axis in order)
    return replace(
        encoding, scales=numbers[0], zero_points=numbers[1], block=block, unrounded_scales=None
    )


def as_compiled(fact: Fact, evidence: Evidence) -> Fact:
    """The fact with rounded scales, if it is about a layer's blocks in a delegate of Qualcomm's."""
    if not isinstance(fact, Conversion | Stated) or not fact.encoding or not fact.encoding.block:
        return fact
    graph = evidence.graph
    tensor = graph.tensor[fact.result if isinstance(fact, Conversion) else fact.tensor]
    if backend_named(graph.scope[tensor.scope].backend) is not QNN:
        return fact
    readers = evidence.readers(tensor.id)
    while readers and readers[0].family in ("quantize", "dequantize"):
        readers = evidence.readers(readers[0].results[0])
    if not readers or readers[0].family not in PRODUCTS:
        return fact
    return replace(fact, encoding=rounded(fact.encoding, tensor.shape, readers[0]))


def awaiting_rounding(graph: Graph) -> Iterator[tuple[Op, Operand]]:
    """The layers, each with its weight, whose block scales Qualcomm's builder has yet to round."""
    if graph.stage != "program":
        return
    for op in graph.ops:
        weight, input = (op.operand("weight"), op.operand("input")) if op.is_shown else (None, None)
        if op.family not in PRODUCTS or graph.scope[op.scope].backend or not (weight and input):
            continue
        has_blocks = weight.encoding and weight.encoding.scheme == "per-block"
        if has_blocks and may_be_qualcomms(read_as(input, graph)):
            yield op, weight


def unapplied_rounding(graph: Graph) -> list[str]:
    """What a run of the program must say about its figures, if anything."""
    if not (weights := {weight.tensor for _, weight in awaiting_rounding(graph)}):
        return []
    return [
        f"Not applied: Qualcomm's builder will round the block scales of "
        f"{counted(len(weights), 'weight')}, so these figures may be too good for QNN. To "
        "apply the rounding, measure the lowered program."
    ]
