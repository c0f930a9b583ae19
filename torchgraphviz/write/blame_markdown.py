"""The ranking by damage, as part of a Markdown report. Under 8,000 bytes."""

from torchgraphviz.ir.blame import Blame
from torchgraphviz.write.markdown_parts import place, table, text


def blame_blocks(blame: Blame) -> list[str]:
    rows = (
        [str(rank), place(each.id, each.name, each.module), text(each.alone_text), text(each.cause)]
        for rank, each in enumerate(blame.tensors, 1)
    )
    headers = "Rank", "Tensor", "Output, with it alone quantized", "Cause"
    opening = [text(line, 700) for line in blame.opening()]
    if blame.departure:
        opening[0] = f"**{opening[0]}**"
    return [
        "### What hurts the output",
        " ".join(opening),
        table(headers, rows, len(blame.tensors), 5_500, 20) if blame.tensors else "",
        " ".join(map(text, blame.closing())),
    ]
