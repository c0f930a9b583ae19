"""The rule about what a measured model's output is worth."""

from collections.abc import Iterator

from torchgraphviz.analysis.checks.context import Answer, Context, Fault
from torchgraphviz.ir.finding import Severity, place_text
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.measurement import Measurement, decibels_text
from torchgraphviz.ir.op import id_order

RUINED_DB, POOR_DB = 3.0, 6.0
"""At 3 dB the noise has half the signal's energy. A usable 4-bit language model has about 8 dB."""
STILL_AGREES, RARELY_AGREES = 0.9, 0.5
_FEWEST_PREDICTIONS = 16
_SOUND_DB = 20.0


def ruined_output(context: Context) -> Iterator[Answer]:
    if (measurement := context.measurement) is None:
        return
    agreements = {each.output: each for each in measurement.metrics if each.name == "top1"}
    sqnrs = {each.output: each for each in measurement.metrics if each.name == "sqnr"}
    ids = {
        out.name: out.operand.tensor
        for out in context.graph.outputs
        if out.operand and out.scope == measurement.method
    }
    for output in {**sqnrs, **agreements}:
        sqnr, agreement = sqnrs.get(output), agreements.get(output)
        share = agreement.value if agreement and agreement.count >= _FEWEST_PREDICTIONS else None
        severity: Severity
        # A softmax ignores an offset in the scores, which SQNR counts.
        if sqnr and sqnr.value < RUINED_DB and (share is None or share < STILL_AGREES):
            severity = "error"
        elif (sqnr and sqnr.value < POOR_DB) or (share is not None and share < RARELY_AGREES):
            severity = "warning"
        else:
            continue
        figures = ", ".join(str(each) for each in (sqnr, agreement) if each)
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


def _first_loss(measurement: Measurement, graph: Graph) -> str:
    lost = [
        each
        for each in measurement.tensors
        if each.total_sqnr_db is not None
        and each.total_sqnr_db < POOR_DB
        and not graph.tensor[each.id].is_weight
    ]
    if not lost:
        return ""
    first = min(lost, key=lambda each: id_order(each.id))
    text = (
        f"The first tensor below {POOR_DB:g} dB is {place_text(first.id, first.name, first.module)}"
    )
    if first.local_sqnr_db is not None and first.local_sqnr_db > _SOUND_DB:
        text += f", whose own rounding is sound ({decibels_text(first.local_sqnr_db)})"
    return f"{text}. "
