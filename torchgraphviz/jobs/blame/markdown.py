"""The section that a ranking adds to a model's Markdown."""

import math

from torchgraphviz.ir.text import (
    BAR_CHARACTERS,
    number_text,
)
from torchgraphviz.jobs.blame.result import Blame, BlamedTensor, Histogram
from torchgraphviz.write.markdown_parts import (
    code,
    place,
    prose,
    table,
    text,
)

_BINS_A_BAR = 2
_LEGEND = "In a histogram, `[` and `]` mark the quantized range, and heights are logarithmic."


def blame_blocks(blame: Blame) -> list[str]:
    rows = (
        [
            str(rank),
            place(entry.id, entry.name, entry.module),
            text(entry.alone_text),
            _cause(entry),
        ]
        for rank, entry in enumerate(blame.tensors, 1)
    )
    headers = "Rank", "Tensor", "Output, with it alone quantized", "Cause, and its values"
    legend = [_LEGEND] if any(entry.histogram for entry in blame.tensors) else []
    return [
        "### What hurts the output",
        f"**{text(str(blame.departure), 700)}**" if blame.departure else "",
        " ".join(map(prose, blame.opening())),
        table(headers, rows, len(blame.tensors), 6_500, 20) if blame.tensors else "",
        " ".join([*map(prose, blame.closing()), *legend]),
    ]


def _cause(entry: BlamedTensor) -> str:
    if (histogram := entry.histogram) is None:
        return prose(entry.cause)
    line = f"{number_text(histogram.low)} {_sparkline(histogram)} {number_text(histogram.high)}"
    return f"{prose(entry.cause)}<br>{code(line)}" + (" steps" if histogram.unit == "step" else "")


def _sparkline(histogram: Histogram) -> str:
    """Such as `[▂▆█▃]···▁`. An end of the range that lies beyond the bins has no bracket."""
    starts = range(0, len(histogram.counts), _BINS_A_BAR)
    counts = [sum(histogram.counts[start : start + _BINS_A_BAR]) for start in starts]
    tallest = math.log(max(counts) + 1)
    bars = [
        BAR_CHARACTERS[int(len(BAR_CHARACTERS) * math.log(n) / tallest)] if n else "·"
        for n in counts
    ]
    for bracket, end in (("]", histogram.range_high), ("[", histogram.range_low)):
        if histogram.low <= end <= histogram.high:
            share = (end - histogram.low) / (histogram.high - histogram.low)
            bars.insert(round(share * len(counts)), bracket)
    return "".join(bars)
