"""A sentence or two for each kind of change, and the changes that do not fit it."""

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from torchgraphviz.compare.change import SECTIONS, Change
from torchgraphviz.compare.scale_shift import distance
from torchgraphviz.compare.steps import grouped
from torchgraphviz.ir import Graph
from torchgraphviz.ir.sharing import SharedScales
from torchgraphviz.ir.text import counted, dtype_text, listed
from torchgraphviz.jobs.diff.modules import modules_text
from torchgraphviz.jobs.diff.result import ChangeGroup

_FEW = 3
_LEAST_OUTLIER = math.log(1.1)
"""An exception lies this far from the typical change, and five times as far as most do."""
_VERBS = {
    "op": "took another form",
    "inputs": "got other inputs",
    "shape": "changed shape",
    "values": "got other values",
    "added": "{was} added",
    "removed": "{was} removed",
}
_LEAST_OFFSET, _LEAST_RANGE_CHANGE = 0.01, 1e-4
"""Smaller moves of a range's centre and of its width are not worth a sentence."""
_MOST_AS_A_PERCENTAGE = 0.25
"""A larger change reads better as a factor."""


def change_groups(changes: Iterable[Change], graph: Graph) -> tuple[ChangeGroup, ...]:
    """`graph` is the new one. The most telling kinds come first, and biases after the rest."""
    found = grouped(((_noun(change, graph), _kind(change)), change) for change in changes)
    groups = [_group(members, graph) for members in found.values()]

    def place(group: ChangeGroup) -> tuple[int, bool, int]:
        first = group.changes[0]
        return SECTIONS.index(first.section), _noun(first, graph) == "bias", -len(group.changes)

    return tuple(sorted(groups, key=place))


def _kind(change: Change) -> Hashable:
    if change.aspect in _VERBS:
        return change.aspect
    if any(change.encodings):
        return change.aspect, change.group_text
    return change.aspect, change.old, change.new


def _noun(change: Change, graph: Graph) -> str:
    if not any(change.encodings) and (change.aspect != "values" or change.kind == "op"):
        return "method" if change.aspect == "values" else change.kind
    tensor = graph.tensor[change.new_id]
    biases = (op.operand("bias") for op in graph.consumers(tensor.id))
    if any(bias and bias.tensor == tensor.id for bias in biases):
        return "bias"
    if not tensor.encodings and not any(change.encodings) and tensor.role != "parameter":
        return tensor.role
    return "weight" if tensor.is_weight and tensor.role != "state" else "activation"


def _group(changes: Sequence[Change], graph: Graph) -> ChangeGroup:
    first = changes[0]
    noun = _noun(changes[0], graph)
    if any(first.encodings):
        return _encoding_group(changes, noun, graph)
    detail = ""
    if first.aspect in _VERBS:
        verb = _VERBS[first.aspect].format(was="was" if len(changes) == 1 else "were")
    elif first.aspect == "precision":
        verb = "fell back to float" if first.is_fallback else "became quantized"
    elif first.is_fallback:
        verb = f"left {first.old}"
    elif first.aspect == "backend":
        verb = f"moved into {first.new}"
    else:
        verb, detail = "changed", f": {first.old} → {first.new}"
    subject = counted(len(changes), noun)
    if group_texts := Counter(
        change.group_text for change in changes if change.group_text
    ).most_common():
        named = [
            group_text if n == len(changes) or n == 1 else f"{n} {group_text}"
            for group_text, n in group_texts
        ]
        subject += f" ({listed(named)})"
    text = f"{subject} {verb}{_where(changes, graph)}{detail}."
    # A line about rewiring or shapes says too little by itself.
    is_listed = len(changes) <= _FEW or first.aspect in ("inputs", "shape")
    return ChangeGroup(text, tuple(changes), tuple(changes) if is_listed else ())


def _encoding_group(changes: Sequence[Change], noun: str, graph: Graph) -> ChangeGroup:
    first = changes[0]
    distinct = list(changes)
    if noun == "activation" and all(first.encodings):
        # A view repeats the scale of what it reads. Each scale is counted and listed once.
        shared = SharedScales(graph)
        keys = (
            (change.encodings[0], shared.first(change.new_id, change.encodings[1]))
            for change in changes
        )
        distinct = [same[0] for same in grouped(zip(keys, changes, strict=True)).values()]
    # A bias's scale is derived from others, and only repeats their exceptions.
    usual, exceptions = _split(distinct, finds_exceptions=noun != "bias" and len(distinct) > _FEW)
    where = _where(distinct, graph)
    if first.aspect == "scale":
        subject = f"The scale{'s' if _has_several_scales(distinct) else ''} of"
        verb = _spread(usual, len(exceptions)) if usual else "changed"
        text = f"{subject} {counted(len(distinct), noun)}{where} {verb}."
        if first.group_text:
            text += f" Their dtype changed too: {first.group_text}."
        if steps := max(
            (change.shift.zero_point_steps for change in usual if change.shift), default=0
        ):
            text += f" Zero points moved by up to {steps:.5g}."
    else:
        text = f"{counted(len(changes), noun)} changed{where}: {first.group_text}."
        dtypes = {dtype_text(encoding) for encoding in first.encodings if encoding}
        if usual and (exceptions or len(dtypes) > 1) and len(changes) > 1:
            text += f" The widths of their real ranges {_spread(usual, len(exceptions))}."
            if (offset := max(map(_offset, usual))) > _LEAST_OFFSET:
                text += f" Their centres moved by up to {_percent(offset)} of the width."
    notable = distinct if len(distinct) <= _FEW else exceptions
    return ChangeGroup(text, tuple(changes), tuple(notable))


def _log_ratio(change: Change) -> float | None:
    """The logarithm of the change in scale, or else in real range.

    Infinite to or from an invalid one.
    """
    ratio = change.ratio if change.shift else change.range_ratio
    if ratio is None:
        return None
    return math.log(ratio) if math.isfinite(distance(ratio)) else math.inf


def _offset(change: Change) -> float:
    """How far the zero point moved, as a share of the range."""
    if change.shift:
        return change.shift.zero_point_steps / max(change.shift.steps, 1)
    if change.real_ranges is None or any(low == high for low, high in change.real_ranges):
        return 0.0
    old, new = (low / (high - low) for low, high in change.real_ranges)
    return abs(new - old)


def _split(changes: Sequence[Change], finds_exceptions: bool) -> tuple[list[Change], list[Change]]:
    """The usual changes of known size, and the exceptions with the largest first."""
    sizes = {change: size for change in changes if (size := _log_ratio(change)) is not None}
    if not (finite := [size for size in sizes.values() if math.isfinite(size)]):
        return [], list(sizes)
    # The smaller half decides what is typical, so that of two changes the larger stands out.
    middle = statistics.median_low(sorted(finite, key=abs)[: len(finite) // 2 + 1])
    gaps = {change: max(abs(size - middle), _offset(change)) for change, size in sizes.items()}
    limit = max(_LEAST_OUTLIER, 5 * statistics.median_low(gaps.values()))
    limit = limit if finds_exceptions else math.inf
    usual = [change for change, gap in gaps.items() if gap <= limit and math.isfinite(gap)]
    exceptions = sorted(gaps.keys() - set(usual), key=lambda change: (-gaps[change], change.new_id))
    return usual, exceptions


def _has_several_scales(changes: Sequence[Change]) -> bool:
    encoding = changes[0].encodings[1]
    return len(changes) > 1 or encoding is None or encoding.scheme != "per-tensor"


def _spread(usual: Sequence[Change], exceptions: int) -> str:
    """The end of a sentence about scales or ranges, such as `changed by at most 1.3%`."""
    sizes = [_log_ratio(change) or 0 for change in usual]
    furthest = math.expm1(max(map(abs, sizes)))
    if furthest == 0 or (furthest < _LEAST_RANGE_CHANGE and usual[0].aspect != "scale"):
        text = "stayed as they were" if _has_several_scales(usual) else "stayed as it was"
    elif furthest < _MOST_AS_A_PERCENTAGE:
        text = f"changed by at most {_percent(furthest)}"
    else:
        low, high = (f"{math.exp(size):.3g}" for size in (min(sizes), max(sizes)))
        text = (
            f"changed by {f'a factor of {low}' if low == high else f'factors of {low} to {high}'}"
        )
        if any(change.shift and change.shift.new.scheme != "per-tensor" for change in usual):
            text += " in the channels that moved most"
    if exceptions:
        text += f", apart from {exceptions:,} that {'stands' if exceptions == 1 else 'stand'} out"
    return text


def _percent(share: float) -> str:
    """Rounded up to two digits, since it is given as a bound."""
    if not share:
        return "0%"
    unit = 10 ** (math.floor(math.log10(100 * share)) - 1)
    return f"{math.ceil(100 * share / unit - 1e-6) * unit:.2g}%"


def _where(changes: Sequence[Change], graph: Graph) -> str:
    modules = modules_text((change.module for change in changes), graph)
    return f" in {modules}" if modules else ""
