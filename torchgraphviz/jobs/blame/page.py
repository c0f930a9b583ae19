"""A ranking as the page's script, `write/page/blame.js`, reads it."""

from dataclasses import asdict

from torchgraphviz.ir.text import printable
from torchgraphviz.jobs.blame.result import Blame, BlamedTensor
from torchgraphviz.write.page.records import Record, present


def blame_record(blame: Blame) -> Record:
    entries = [_blamed_record(entry, rank) for rank, entry in enumerate(blame.tensors, 1)]
    return {
        "departure": printable(str(blame.departure or "")),
        "opening": [*map(printable, blame.opening())],
        "closing": [*map(printable, blame.closing())],
        "entries": entries + [_blamed_record(entry, None) for entry in blame.others],
    }


def _blamed_record(entry: BlamedTensor, rank: int | None) -> Record:
    histogram = entry.histogram
    return present(
        {
            "rank": rank,
            "id": entry.id,
            "ids": entry.ids,
            "name": printable(entry.name),
            "names": [*map(printable, entry.names)],
            "module": printable(entry.module),
            "encoding": printable(entry.encoding),
            "alone": printable(entry.alone_text),
            "estimate": entry.estimate_text,
            "cause": printable(entry.cause),
            "cause_kind": entry.cause_kind,
            "histogram": {**asdict(histogram), "caption": histogram.caption} if histogram else None,
        }
    )
