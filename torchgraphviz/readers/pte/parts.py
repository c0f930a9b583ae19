"""Accounts for every byte of a file, from what the readers found in it."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torchgraphviz.ir.storage import Part
from torchgraphviz.readers.pte.container import Claim
from torchgraphviz.readers.pte.spans import Span

_LONGEST_PADDING = 1 << 16


def parts_of(file: Span, claims: Sequence[Claim], ids: Mapping[str, str]) -> Iterator[Part]:
    """A byte belongs to the innermost claim on it: a weight, say, in a blob in the flatbuffer.

    Of claims on the very same bytes, the first gives the kind. `ids` gives tensor ids by key.
    """
    same = defaultdict(list)
    for claim in claims:
        if claim.span.path == file.path and claim.span.length:
            same[claim.span.start, claim.span.end].append(claim)
    totals: Counter[Part] = Counter()
    name = os.path.basename(file.path)
    open_parts, position = [(file.length, Part(name, "padding", 0))], 0
    for start, end in [*sorted(same, key=lambda ends: (ends[0], -ends[1])), (file.length,) * 2]:
        while position < start:
            stop, part = open_parts[-1]
            step = max(min(stop, start) - position, 0)
            is_gap = part.kind == "padding" and step > _LONGEST_PADDING
            totals[Part(name, "other data", 0, "never referred to") if is_gap else part] += step
            position += step
            if stop <= position and len(open_parts) > 1:
                open_parts.pop()
        if found := same.get((start, end)):
            tensors = tuple(dict.fromkeys(ids[claim.key] for claim in found if claim.key in ids))
            open_parts.append((end, Part(name, found[0].kind, 0, found[0].name, tensors)))
    return (replace(part, bytes=size) for part, size in totals.items() if size)
