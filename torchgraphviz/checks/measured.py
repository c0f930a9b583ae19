"""Rules about what a run on data showed: a ruined output, and values that were clipped."""

import math
from collections.abc import Iterator

from torchgraphviz.checks.context import Answer, Context, Fault
from torchgraphviz.ir import Graph, Severity, id_order
from torchgraphviz.ir.finding import place_text
from torchgraphviz.ir.measured import (
    Figures,
    TensorError,
    clipping_advice,
    decibels_text,
    share_text,
)
from torchgraphviz.ir.text import number_text, range_text

RUINED_DB, POOR_DB = 3.0, 6.0
"""At 3 dB the noise has half the signal's energy. A usable 4-bit language model has about 8 dB."""
STILL_AGREES, RARELY_AGREES = 0.9, 0.5
_FEWEST_PREDICTIONS = 16
_SOUND_DB = 20.0
HARMLESS_CLIPPING_DB = 30.0
"""About what clipping one in two hundred values leaves of a bell-shaped tensor."""
_HALF_THE_ERROR_DB = 3.01


def ruined_output(context: Context) -> Iterator[Answer]:
    if (measurement := context.measurement) is None:
        return
    agreements = {metric.output: metric for metric in measurement.metrics if metric.name == "top1"}
    sqnrs = {metric.output: metric for metric in measurement.metrics if metric.name == "sqnr"}
    ids = {
        out.name: out.operand.tensor
        for out in context.graph.outputs
        if out.operand and out.scope == measurement.method
    }
    for output in {**sqnrs, **agreements}:
        sqnr, agreement = sqnrs.get(output), agreements.get(output)
        share = agreement.value if agreement else None
        # A few predictions that agree may do so by chance.
        still_agrees = agreement and agreement.count >= _FEWEST_PREDICTIONS
        still_agrees = still_agrees and (share or 0) >= STILL_AGREES
        severity: Severity
        # A softmax ignores an offset in the scores, which SQNR counts.
        if sqnr and sqnr.value < RUINED_DB and not still_agrees:
            severity = "error"
        elif (sqnr and sqnr.value < POOR_DB) or (share is not None and share < RARELY_AGREES):
            severity = "warning"
        else:
            continue
        figures = ", ".join(str(metric) for metric in (sqnr, agreement) if metric)
        name = output if output.startswith("output") else f"output {output}"
        seen = f"The {name} has {figures} against {measurement.baseline_text}"
        if measurement.is_random:
            severity = "warning" if severity == "error" else "info"
            fault = Fault(severity, f"{seen}, on random data", "Measure real inputs to be sure.")
        else:
            fault = Fault(
                severity, seen, _first_loss(measurement, context.graph) + "`blame` names the cause."
            )
        yield Answer(ids.get(output, ""), fault)


def _first_loss(measurement: Figures, graph: Graph) -> str:
    lost = [
        error
        for error in measurement.tensors
        if error.total_sqnr_db is not None
        and error.total_sqnr_db < POOR_DB
        and not graph.tensor[error.id].is_weight
    ]
    if not lost:
        return ""
    first = min(lost, key=lambda error: id_order(error.id))
    text = (
        f"The first tensor below {POOR_DB:g} dB is {place_text(first.id, first.name, first.module)}"
    )
    if first.local_sqnr_db is not None and first.local_sqnr_db > _SOUND_DB:
        text += f", whose own rounding is sound ({decibels_text(first.local_sqnr_db)})"
    return f"{text}. "


def clipping(context: Context) -> Iterator[Answer]:
    """A count would miss one huge value, and blame many that lie just outside."""
    if (measurement := context.measurement) is None:
        return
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
            fault = Fault("warning", text, _advice_on_clipped_data(seen, context))
        yield Answer(seen.id, fault)


def _advice_on_clipped_data(seen: TensorError, context: Context) -> str:
    ends = context.observed_range(seen.id)
    reach = f"The data spans {range_text(*ends)}. " if ends else ""
    if seen.range_cut_by or context.graph.tensor[seen.id].role == "input":
        return reach + clipping_advice(seen.range_cut_by)
    # Calibration ran in float, but these values come from the quantized layers before it.
    return (
        f"{reach}The error of earlier tensors may have pushed it that far, which `blame` can tell. "
        "If not, calibrate on these inputs with a MinMaxObserver, as others cut the range."
    )


def float16_overflow(context: Context) -> Iterator[Answer]:
    measurement = context.measurement
    if not measurement:
        return
    for id, kind, value in measurement.float16_faults:
        size = number_text(value)
        seen = {
            "overflow": f"It reaches {size}, and float16 ends at 65,504",
            "squares": f"Inside it, squares come to {size}, and float16 ends at 65,504",
            "vanishes": f"It divides by values as small as {size}, which float16 blurs or drops",
        }[kind]
        if value == math.inf:
            seen = "It gives infinity from finite values, as float16 ends at 65,504"
        cure = "raise eps or scale the values up" if kind == "vanishes" else "scale the values down"
        is_certain = kind == "overflow" and not (measurement and measurement.is_random)
        advice = f"Keep this op in float32, or {cure} before it."
        yield Answer(id, Fault("error" if is_certain else "warning", seen, advice))
