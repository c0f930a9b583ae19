"""One line for each kind of change, and the changes that do not fit their line."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

from torchgraphviz.compare.steps import grouped
from torchgraphviz.ir import Graph
from torchgraphviz.ir.op import split_at_layer
from torchgraphviz.ir.sharing import SharedScales
from torchgraphviz.ir.text import counted, dtype_text, listed
from torchgraphviz.results.difference import SECTIONS, Change, ChangeGroup
from torchgraphviz.results.scale_shift import distance, ratio_text

_FEW = 3
_MOST_NAMED = 4
_LEAST_OUTLIER = math.log(1.1)
"""An exception lies this far from the typical change, and five times as far as most do."""
_VERBS = {
    "op": "{count} in another form",
    "inputs": "{count} with other inputs",
    "shape": "{count} with another shape",
    "values": "{count} with other values",
    "added": "{count} added",
    "removed": "{count} removed",
}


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
        return change.aspect, change.gist
    return change.aspect, change.old, change.new


def _noun(change: Change, graph: Graph) -> str:
    if not any(change.encodings):
        return change.kind
    tensor = graph.tensor[change.new_id]
    biases = (op.operand("bias") for op in graph.consumers(tensor.id))
    if any(bias and bias.tensor == tensor.id for bias in biases):
        return "bias"
    return "weight" if tensor.is_weight and tensor.role != "state" else "activation"


def _group(changes: Sequence[Change], graph: Graph) -> ChangeGroup:
    first, noun = changes[0], _noun(changes[0], graph)
    if any(first.encodings):
        return _encoding_group(changes, noun, graph)
    count = counted(len(changes), noun)
    if first.aspect in _VERBS:
        text = _VERBS[first.aspect].format(count=count)
    elif first.aspect == "precision":
        text = f"{count} {'now in float' if first.is_fallback else 'newly quantized'}"
    elif first.is_fallback:
        text = f"{count} left {first.old}"
    elif first.aspect == "backend":
        text = f"{count} entered {first.new}"
    else:
        text = f"{count}: {first.old} → {first.new}"
    gists = Counter(change.gist for change in changes if change.gist).most_common()
    if gists:
        named = [gist if n == len(changes) or n == 1 else f"{gist} ×{n}" for gist, n in gists]
        text += f" ({listed(named)})"
    # A line about rewiring or shapes says too little by itself.
    is_listed = len(changes) <= _FEW or first.aspect in ("inputs", "shape")
    return ChangeGroup(
        text + _where(changes, graph), tuple(changes), tuple(changes) if is_listed else ()
    )


def _encoding_group(changes: Sequence[Change], noun: str, graph: Graph) -> ChangeGroup:
    first, distinct = changes[0], list(changes)
    if noun == "activation" and all(first.encodings):
        # A view repeats the scale of what it reads. Each scale is counted and listed once.
        shared = SharedScales(graph)
        keys = ((c.encodings[0], shared.first(c.new_id, c.encodings[1])) for c in changes)
        distinct = [same[0] for same in grouped(zip(keys, changes, strict=True)).values()]
    usual, exceptions = _split(distinct, is_derived=noun == "bias")
    text = f"{counted(len(changes), noun)}: "
    if first.aspect == "scale":
        text += "scales moved"
        if len(distinct) < len(changes):
            text = f"{counted(len(distinct), 'activation scale')} moved"
        text += f" (stored as {first.gist})" if first.gist else ""
        text += f", {_spread(usual, len(exceptions))}" if usual and len(changes) > 1 else ""
    else:
        text += first.gist + _where(changes, graph)
        dtypes = {dtype_text(encoding) for encoding in first.encodings if encoding}
        if usual and (exceptions or len(dtypes) > 1) and len(changes) > 1:
            text += f"; real ranges {_spread(usual, len(exceptions))}"
    notable = distinct if len(distinct) <= _FEW else exceptions
    return ChangeGroup(text, tuple(changes), tuple(notable))


def _log_ratio(change: Change) -> float | None:
    """Of the scale, or else of the real range. Infinite to or from an invalid one."""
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


def _split(changes: Sequence[Change], is_derived: bool) -> tuple[list[Change], list[Change]]:
    """The usual changes of known size, and the exceptions with the largest first.

    A bias's scale is derived from others, and only repeats their exceptions.
    """
    sizes = {change: size for change in changes if (size := _log_ratio(change)) is not None}
    if not (finite := [size for size in sizes.values() if math.isfinite(size)]):
        return [], list(sizes)
    # The smaller half decides what is typical, so that of two changes the larger stands out.
    middle = statistics.median_low(sorted(finite, key=abs)[: len(finite) // 2 + 1])
    gaps = {change: max(abs(size - middle), _offset(change)) for change, size in sizes.items()}
    limit = max(_LEAST_OUTLIER, 5 * statistics.median_low(gaps.values()))
    limit = math.inf if is_derived else limit
    usual = [change for change, gap in gaps.items() if gap <= limit and math.isfinite(gap)]
    exceptions = sorted(gaps.keys() - set(usual), key=lambda c: (-gaps[c], c.new_id))
    return usual, exceptions


def _spread(usual: Sequence[Change], exceptions: int) -> str:
    """Such as `all within 1.3%`, or `all but 2 by ×250…×257`."""
    is_scale = usual[0].aspect == "scale"
    sizes = [_log_ratio(change) or 0 for change in usual]
    low, high, furthest = min(sizes), max(sizes), math.expm1(max(map(abs, sizes)))
    which = f"all but {exceptions:,}" if exceptions else "all"
    if furthest < 1e-4 and not is_scale:
        text = f"{which} unchanged"
    elif furthest < 0.25:
        text = f"{which} within {_percent(furthest)}"
    else:
        ends = dict.fromkeys(ratio_text(math.exp(end)) if end else "×1" for end in (low, high))
        text = f"{which} {'…'.join(ends)}"
    if steps := max(change.shift.zero_point_steps if change.shift else 0 for change in usual):
        text += f"; zero points by up to {steps:.5g}"
    elif not is_scale and (offset := max(map(_offset, usual))) > 0.01:
        text += f", shifted by up to {_percent(offset)}"
    return text


def _percent(share: float) -> str:
    """Rounded up to two digits, since it is given as a bound."""
    if not share:
        return "0%"
    unit = 10 ** (math.floor(math.log10(100 * share)) - 1)
    return f"{math.ceil(100 * share / unit - 1e-6) * unit:.2g}%"


def _where(changes: Sequence[Change], graph: Graph) -> str:
    """Such as `, in layers.{0-2,29}, lm_head`. Empty if that is long, or is in every block."""
    blocks = _blocks(change.module for change in changes)
    if len(changes) <= _FEW or len(blocks) > _MOST_NAMED or blocks.get("") == set():
        return ""
    every = _blocks({op.module for op in graph.ops})
    numbered = [numbers == every.get(name) for name, numbers in blocks.items() if numbers]
    text = ", ".join(name + _numbers(sorted(numbers)) for name, numbers in blocks.items())
    return "" if len(text) > 80 or (numbered and all(numbered)) else f", in {text}"


def _blocks(modules: Iterable[str]) -> dict[str, set[int]]:
    """The first number in each path, by what precedes it. A path without one has no numbers."""
    blocks: dict[str, set[int]] = defaultdict(set)
    for before, number, _ in map(split_at_layer, modules):
        blocks[before].update(() if number is None else [number])
    return blocks


def _numbers(numbers: Sequence[int]) -> str:
    runs = grouped((number - index, number) for index, number in enumerate(numbers)).values()
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{text}}}" if len(numbers) > 1 else text
