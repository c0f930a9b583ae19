"""The sections that a measurement adds to a model's Markdown."""

from collections import defaultdict

from torchgraphviz.analysis.coverage import packed_size
from torchgraphviz.ir import Graph
from torchgraphviz.ir.measured import share_text
from torchgraphviz.ir.text import (
    bytes_text,
    counted,
)
from torchgraphviz.jobs.measure.result import LOCAL_ERROR_NOTE, Measurement
from torchgraphviz.write.markdown_parts import (
    code,
    decibels_cell,
    folded,
    place,
    prose,
    table,
    text,
)

_MOST_OUTPUTS = 3


def quality_blocks(graph: Graph, measurement: Measurement) -> list[str]:
    """What a reviewer weighs: how good the output is against how large the model is."""
    by_output: dict[str, list[str]] = defaultdict(list)
    for metric in measurement.metrics:
        by_output[metric.output].append(text(str(metric), 80))
    parts = [
        f"{code(output, 40) if output and len(by_output) > 1 else 'Output'}: {', '.join(figures)}"
        for output, figures in list(by_output.items())[:_MOST_OUTPUTS]
    ]
    remark = f"Measured on {measurement.data_text}"
    remark += f", against {measurement.baseline_text}." if parts else "."
    if measurement.is_random:
        remark += " **Real inputs will give other figures.**"
    if len(by_output) > _MOST_OUTPUTS:
        remark += f" `measure` gives all {len(by_output):,} outputs."
    remark = " ".join([remark, *map(prose, measurement.notes)])
    size = packed_size(graph)
    packed = "packed size unknown" if size is None else f"{bytes_text(size)} packed"
    return [f"**{' · '.join(parts) or 'Output not measured'} · {packed}**", remark]


def worst_tensor_blocks(measurement: Measurement) -> list[str]:
    rows = (
        [
            place(seen.id, seen.name, seen.module),
            decibels_cell(seen.local_sqnr_db),
            decibels_cell(seen.total_sqnr_db),
            "" if seen.clipped_share is None else text(share_text(seen.clipped_share)),
        ]
        for seen in measurement.tensors
    )
    remark = LOCAL_ERROR_NOTE
    if measurement.unmatched:
        remark += f" {counted(len(measurement.unmatched), 'tensor')} had no match in the reference."
    if count := measurement.weights_not_measured:
        remark += f" {counted(count, 'weight')} had no float values to be compared with."
    headers = "Tensor", "Local SQNR (dB)", "Total SQNR (dB)", "Clipped"
    body = table(headers, rows, len(measurement.tensors), 3_000, 10)
    return [folded("Worst tensors", None, remark, body)] if measurement.tensors else []
