"""One model as Markdown for a pull request. The budgets of its parts add up to under 60,000."""

from collections import Counter
from collections.abc import Sequence

from torchgraphviz.analysis.coverage import compute_ops, headline
from torchgraphviz.ir.finding import Finding
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.measurement import Measurement
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.text import counted, encoding_text, shape_text
from torchgraphviz.view.marks import finding_marks
from torchgraphviz.write.markdown_parts import (
    code,
    document,
    findings_blocks,
    folded,
    overview_blocks,
    place,
    table,
    text,
)

_MOST_OUTPUTS = 3


def model_markdown(
    graph: Graph, findings: Sequence[Finding], measurement: Measurement | None = None
) -> str:
    encoded = [tensor for tensor in graph.tensors if tensor.encodings]
    return document(
        [
            f"## {text(graph.name, 100)}",
            f"**{text(headline(graph, findings))}**",
            *(findings_blocks("Findings", findings) if findings else ["No findings."]),
            *(_worst_tensors(measurement) if measurement else []),
            *overview_blocks(graph, finding_marks(findings)),
            _ops(graph),
            _encodings("Quantized activations", [t for t in encoded if not t.is_weight]),
            _encodings("Quantized weights", [t for t in encoded if t.is_weight]),
        ]
    )


def _worst_tensors(measurement: Measurement) -> list[str]:
    def decibels(value: float | None) -> str:
        return "" if value is None else f"{value:.1f}"

    rows = (
        [
            place(seen.id, seen.name, seen.module),
            decibels(seen.local_sqnr_db),
            decibels(seen.total_sqnr_db),
            "" if seen.clipped_share is None else f"{seen.clipped_share:.2%}",
        ]
        for seen in measurement.tensors
    )
    batches = f"{measurement.batches:,} batch{'es' * (measurement.batches != 1)}"
    remark = f"Measured on {batches}."
    if measurement.is_random:
        remark = f"Measured on {batches} of **random data**; real inputs will give other figures."
    if measurement.unmatched:
        remark += f" {counted(len(measurement.unmatched), 'tensor')} had no match in the reference."
    for output in measurement.outputs[:_MOST_OUTPUTS]:
        remark += f" SQNR of {code(output.name, 40)}: {decibels(output.total_sqnr_db)} dB."
    if len(measurement.outputs) > _MOST_OUTPUTS:
        remark += f" `measure` gives all {len(measurement.outputs):,} outputs."
    headers = "Tensor", "Local SQNR (dB)", "Total SQNR (dB)", "Clipped"
    return ["### Worst tensors", remark, table(headers, rows, len(measurement.tensors), 3_000, 10)]


def _ops(graph: Graph) -> str:
    ops = compute_ops(graph)
    totals = Counter(op.title for op in ops)
    quantized = Counter(op.title for op in ops if op.precision == "quantized")
    rows = (
        [code(title), f"{quantized[title]:,}", f"{total - quantized[title]:,}"]
        for title, total in totals.most_common()
    )
    body = table(("Op", "Quantized", "Float"), rows, len(totals), 2_000)
    return folded("Compute ops", len(ops), body)


def _encodings(title: str, tensors: Sequence[Tensor]) -> str:
    rows = (
        [
            place(tensor.id, tensor.name, tensor.module),
            code(shape_text(tensor.shape)),
            "<br>".join(code(encoding_text(encoding), 200) for encoding in tensor.encodings),
        ]
        for tensor in tensors
    )
    body = table(("Tensor", "Shape", "Encoding"), rows, len(tensors), 9_000)
    return folded(title, len(tensors), body)
