"""Rules about values that do not fit: in an encoding's range, or in a dequantize's dtype."""

import math
from collections.abc import Iterator

from torchgraphviz.analysis.checks.context import Answer, Context, Fault
from torchgraphviz.ir.measurement import clipping_advice, decibels_text, share_text
from torchgraphviz.ir.text import number_text, range_text

HARMLESS_CLIPPING_DB = 30.0
"""About what clipping one in two hundred values leaves of a bell-shaped tensor."""
_HALF_THE_ERROR_DB = 3.01
_FLOAT16_OVERFLOW = 65520


def clipping(context: Context) -> Iterator[Answer]:
    """A count would miss one huge value, and blame many that lie just outside."""
    if (measurement := context.measurement) is None:
        return
    # One observer's fingerprint shows that these are the calibration batches, for every tensor.
    cut_by = next((each.range_cut_by for each in measurement.tensors if each.range_cut_by), None)
    for seen in measurement.tensors:
        left, local = seen.clipping_sqnr_db, seen.local_sqnr_db
        if left is None or local is None or seen.id not in context.graph.tensor:
            continue
        if left >= HARMLESS_CLIPPING_DB or left > local + _HALF_THE_ERROR_DB:
            continue
        share = share_text(seen.clipped_share or 0)
        text = f"Clipping {share} of its values leaves {decibels_text(left)}"
        if context.graph.tensor[seen.id].is_weight:
            fault = Fault("warning", text, "Widen the weight's range.")
        elif measurement.is_random:
            fault = Fault(
                "info", f"{text}, on random data", "Measure real inputs to see if it matters."
            )
        else:
            ends = context.observed_range(seen.id)
            reach = f"The data spans {range_text(*ends)}. " if ends else ""
            fault = Fault("warning", text, reach + clipping_advice(seen.range_cut_by or cut_by))
        yield Answer(seen.id, fault)


def dequantize_overflow(context: Context) -> Iterator[Answer]:
    """With one scale, torch casts the stored numbers to the output's dtype before scaling them."""
    graph = context.graph
    for op in graph.ops:
        if (
            op.family != "dequantize"
            or not op.results
            or graph.tensor[op.results[0]].dtype != "float16"
        ):
            continue
        tensor, highest = (
            graph.tensor[context.shown_source(op.results[0])],
            op.arguments.get("quant_max"),
        )
        casts_first = any(place.per in ("tensor", "block") for place in op.spec.scales)
        if tensor.is_stored and tensor.stats:
            highest = max(tensor.stats.high, -tensor.stats.low)
        if (
            casts_first
            and isinstance(highest, int | float)
            and _FLOAT16_OVERFLOW <= highest < math.inf
        ):
            seen = f"Its dequantize casts numbers up to {number_text(highest)} to float16"
            seen += ", where they become infinite"
            yield Answer(
                tensor.id, Fault("error", seen, "Dequantize to float32, or use a signed range.")
            )
