"""The few tensors that a reviewer should look at first, each with the reason."""

from collections.abc import Iterator
from itertools import islice

from torchgraphviz.ir import Encoding
from torchgraphviz.ir.text import dtype_text, range_text, shortened
from torchgraphviz.view.bars import UNUSUAL, over_median
from torchgraphviz.view.layers import largest_scale
from torchgraphviz.write.cells import CellLink
from torchgraphviz.write.columns import Row
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.tables import Tables

_MOST = 10
_MOST_OF_A_KIND = 3
_Reasons = Iterator[tuple[str, str]]
"""Pairs of a tensor's id and a sentence, the most pressing first."""


def standout_rows(contents: Contents, tables: Tables) -> list[Row]:
    """The module, which links to the tensor's row, then the tensor, and why it is listed."""
    reasons: dict[str, list[str]] = {}
    kinds = [
        _found(contents, "error"),
        iter(contents.overlay.standouts()),
        _unlike_its_blocks(tables),
        _unlike_the_rest(tables),
        _found(contents, "warning"),
    ]
    for kind in kinds:
        known = ((id, reason) for id, reason in kind if id in tables.links)
        for id, reason in islice(known, _MOST_OF_A_KIND):
            reasons.setdefault(id, []).append(reason)
    if not reasons:
        reasons = {id: [reason] for id, reason in _widest(tables)}
    rows: list[Row] = []
    for id, sentences in islice(reasons.items(), _MOST):
        tensor, link = contents.graph.tensor[id], tables.links[id]
        module = CellLink(tensor.module or "(no module)", link.sheet, link.row)
        name = shortened(f"{id} {tensor.name.removeprefix(f'{tensor.module}.')}", 21)
        rows.append([module, name, " ".join(sentences)])
    return rows


def _found(contents: Contents, severity: str) -> _Reasons:
    """Each rule has its turn before any has a second."""
    findings = [finding for finding in contents.findings if finding.severity == severity]
    firsts = {finding.rule: finding for finding in reversed(findings)}
    for finding in sorted(findings, key=lambda finding: finding is not firsts[finding.rule]):
        seen = (finding.summary or finding.message).rstrip(".")
        yield finding.id, f"{severity.capitalize()} {finding.rule}: {seen}."


def _unlike_its_blocks(tables: Tables) -> _Reasons:
    """A view repeats the scale of what it reads, so each scale is listed for its first tensor."""
    firsts: dict[Encoding, tuple[float, str]] = {}
    for (id, encoding), ratio in tables.facts.ratios.items():
        firsts.setdefault(encoding, (ratio, id))
    for ratio, id in sorted(firsts.values(), reverse=True):
        if ratio >= UNUSUAL:
            yield id, f"Its scale is {ratio:,.0f}× the median of this place in all blocks."


def _unlike_the_rest(tables: Tables) -> _Reasons:
    """This finds what all blocks have in common too, and what lies outside any."""
    firsts: dict[Encoding, str] = {}
    for row in tables.activations:
        if row.encoding:
            firsts.setdefault(row.encoding, row.tensor.id)
    dtypes = [dtype_text(encoding) for encoding in firsts]
    ratios = over_median(dtypes, [largest_scale([encoding]) for encoding in firsts])
    found = [
        (ratio.value, id, dtype)
        for id, dtype, ratio in zip(firsts.values(), dtypes, ratios, strict=True)
        if ratio and ratio.is_telling and ratio.value >= UNUSUAL
    ]
    for value, id, dtype in sorted(found, reverse=True):
        yield id, f"Its scale is {value:,.0f}× the median of all {dtype} activations."


def _widest(tables: Tables) -> _Reasons:
    if ranges := tables.activation_ranges():
        tensor, low, high = max(ranges, key=lambda extent: extent[2] - extent[1])
        yield tensor.id, f"Nothing is unusual. This has the widest range, {range_text(low, high)}."
