"""How a card speaks for all its blocks: a bar for each, and words for those that stand out."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from statistics import median
from typing import NamedTuple, TypeGuard

from msgspec import Struct
from msgspec.structs import replace

from torchgraphviz.analysis.layers import widths_text
from torchgraphviz.ir import Graph
from torchgraphviz.ir.text import dtype_text, listed
from torchgraphviz.view.layers import largest_scale
from torchgraphviz.view.picture import CHANGES, NOTABLE_HEAT, Bar, Mark, Tint, pressing_first
from torchgraphviz.view.rows import fused_clamp_rows
from torchgraphviz.view.units import Unit

UNUSUAL = 10
"""A scale stands out at this many times the median."""
_FEWEST_FOR_A_MEDIAN = 3
_MEDIAN_HEIGHT, _HEIGHT_OF_A_DECADE = 0.3, 0.27
"""The same on every card, so that equal bars mean equal ratios, and 400 times fills the row."""
_NOTABLY_HOTTER = 0.2
_MOST_BARS = 160
_OTHER_WIDTHS: tuple[Tint, ...] = ("width 1", "width 2", "width 3")


class Member(Struct, frozen=True):
    """One block's share of a card, or one layer of a closed card."""

    name: str
    """Such as `layer 11`."""
    units: Sequence[Unit]

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(id for unit in self.units for id in unit.ids)


class MedianRatio(NamedTuple):
    value: float
    is_telling: bool
    """Whether enough scales went into the median."""


def over_median(
    kinds: Sequence[Hashable], scales: Sequence[float | None]
) -> list[MedianRatio | None]:
    """Each scale over the median of those of its kind. None for a missing or invalid one."""
    alike = defaultdict(list)
    for kind, scale in zip(kinds, scales, strict=True):
        if _is_usable(scale):
            alike[kind].append(scale)
    medians = {kind: median(found) for kind, found in alike.items()}
    return [
        MedianRatio(scale / medians[kind], len(alike[kind]) >= _FEWEST_FOR_A_MEDIAN)
        if _is_usable(scale)
        else None
        for kind, scale in zip(kinds, scales, strict=True)
    ]


class Series:
    """The figures of one card's members. `marks` goes by the id of the op that holds them."""

    def __init__(
        self, members: Sequence[Member], graph: Graph, marks: Mapping[str, Sequence[Mark]]
    ) -> None:
        self.members = members
        self.marks = [
            sorted(
                {mark: mark for id in member.ids for mark in marks.get(id, ())}, key=pressing_first
            )
            for member in members
        ]
        self._widths = [unit_widths(member.units, graph) for member in members]
        has_layers = [any(unit.is_layer for unit in member.units) for member in members]
        if any(has_layers):
            # In a closed card, a block may have only the ops between the layers.
            self._widths = [
                w if has else "" for w, has in zip(self._widths, has_layers, strict=True)
            ]
        self._scales = [_result_scale(member.units, graph) for member in members]
        if all(scale is None for scale in self._scales):
            self._scales = [_weight_scale(member.units) for member in members]
        # Sixteen bits have far smaller scales than eight, so each is held against its own kind.
        self._relative = over_median(self._widths, self._scales)
        self.ratios = [
            ratio.value if ratio and ratio.is_telling else 1.0 for ratio in self._relative
        ]
        """Each member's scale over the median, or 1 where that tells nothing."""

    def bars(self, shown: int | None, shows_heat: bool) -> tuple[Bar, ...]:
        if len(self.members) < 2:
            return ()
        tints = self._width_tints()
        bars = []
        # What every block has tells none of them apart.
        all_warn = all(any(mark.tone == "warning" for mark in marks) for marks in self.marks)
        for number, member in enumerate(self.members):
            value, height = self._heat(number) if shows_heat else self._scale(number)
            telling = [mark.tone for mark in self.marks[number] if mark.tone != "info"]
            stands_out = height >= NOTABLE_HEAT if shows_heat else self.ratios[number] >= UNUSUAL
            if all_warn or not CHANGES.isdisjoint(telling):
                telling = [tone for tone in telling if tone != "warning"]
            tint = tints[self._widths[number]] if member.units else "usual"
            if telling and (telling[0] != "warning" or not stands_out):
                tint = telling[0]
            elif stands_out:
                tint = "unusual"
            elif number == shown and tint == "usual":
                tint = "shown"
            bars.append(Bar(member.name, member.ids, value, height, tint))
        if all(bar.value is None for bar in bars):
            return ()
        # Past this, bars would be too thin to see, so each stands for a few and is their tallest.
        step = math.ceil(len(bars) / _MOST_BARS)
        runs = (bars[start : start + step] for start in range(0, len(bars), step))
        merged = []
        for run in runs:
            tallest = max(run, key=lambda bar: bar.height)
            merged.append(replace(tallest, ids=tuple(id for bar in run for id in bar.ids)))
        return tuple(merged)

    def _scale(self, number: int) -> tuple[float | None, float]:
        relative = self._relative[number]
        if relative is None:
            return self._scales[number], 0
        height = _MEDIAN_HEIGHT + _HEIGHT_OF_A_DECADE * math.log10(relative.value)
        return self._scales[number], min(max(height, 0), 1)

    def _heat(self, number: int) -> tuple[float | None, float]:
        heat = max(
            (mark.heat for mark in self.marks[number] if mark.heat is not None), default=None
        )
        return heat, heat or 0

    def _width_tints(self) -> dict[str, Tint]:
        counts = Counter(filter(None, self._widths))
        others = [widths for widths, _ in counts.most_common()[1:] if widths != "float"]
        tints: dict[str, Tint] = dict.fromkeys(self._widths, "usual")
        tints |= {widths: _OTHER_WIDTHS[min(rank, 2)] for rank, widths in enumerate(others)}
        return tints | {"float": "float"}

    def notes(self, shown: int | None, shows_heat: bool) -> Iterator[tuple[Tint, str]]:
        """The widths where they differ, and the scale that stands out most."""
        present = defaultdict(list)
        for number, widths in enumerate(self._widths):
            if widths:
                present[widths].append(number)
        if len(present) > 1:
            tints = self._width_tints()
            usual, *others = sorted(present, key=lambda widths: -len(present[widths]))
            for widths in others:
                yield tints[widths], f"{widths} in {self.named(present[widths])}"
            if shown not in present[usual]:
                yield tints[usual], f"{usual} in the rest"
        ratio = max(self.ratios)
        if ratio >= UNUSUAL and not shows_heat:
            name = self.members[self.ratios.index(ratio)].name
            yield "unusual", f"{ratio:,.0f}× the median in {name}"

    def other_ops(self, shown: int) -> Iterator[tuple[Tint, str]]:
        """Which blocks have an op more or less than the one shown, such as an activation."""
        titles = {
            number: _further_ops(member.units)
            for number, member in enumerate(self.members)
            if member.units
        }
        differing = defaultdict(list)
        for number, own in titles.items():
            more = [title for title in own if title not in titles[shown]]
            fewer = [title for title in titles[shown] if title not in own]
            if more or fewer:
                differing[f"+ {listed(more, 2)}" if more else f"no {listed(fewer, 2)}"].append(
                    number
                )
        for text, numbers in islice(differing.items(), 2):
            yield "float", f"{text} in {self.named(numbers)}"

    def remarks(self, shown: int | None) -> Iterator[Mark]:
        """One mark of each tone and rule, which names the other members that have such a mark."""
        kinds: dict[tuple[str, str], dict[int, list[Mark]]] = defaultdict(lambda: defaultdict(list))
        for number, marks in enumerate(self.marks):
            for mark in marks:
                # Mere information is for the workbook. A figure has a heat.
                if mark.text and (mark.tone != "info" or mark.heat is not None):
                    kinds[mark.tone, mark.rule][number].append(mark)
        for (tone, _), marked in kinds.items():
            worst = min(marked, key=lambda number: pressing_first(marked[number][0]))
            first = shown if shown is not None and shown in marked else worst
            mark = marked[first][0]
            others = [number for number in marked if number != first]
            text = self._placed(mark.text, first, shown)
            if tone == "info":
                yield replace(mark, text=text)
                top = marked[worst][0]
                if (top.heat or 0) - (mark.heat or 0) >= _NOTABLY_HOTTER:
                    yield replace(top, text=self._placed(top.text, worst, shown))
                continue
            if more := len({mark.text for mark in marked[first]}) - 1:
                text += f" (+{more} more)"
            is_everywhere = len(marked) == len(self.members) > 1
            if others and tone == "changed":
                # The others changed too, though not in the same way.
                text += (
                    f"; all {len(marked)} changed"
                    if is_everywhere
                    else f"; {self.named(others)} changed too"
                )
            elif is_everywhere:
                text += f"; in all {len(marked)}"
            elif others:
                text += f"; also {self.named(others)}"
            yield replace(mark, text=text)

    def _placed(self, text: str, number: int, shown: int | None) -> str:
        is_clear = number == shown or len(self.members) == 1
        return text if is_clear else f"{self.members[number].name}: {text}"

    def named(self, numbers: Sequence[int]) -> str:
        """Such as `layers 0, 3–7`."""
        names = [self.members[number].name for number in numbers]
        noun = names[0].partition(" ")[0]
        if len(names) == 1:
            return names[0]
        if not all(re.fullmatch(r"(layer|block) \d+", name) for name in names):
            return listed(names, 2) + (f" ({len(names)})" if len(names) > 2 else "")
        spans = []
        labels = sorted(int(name.removeprefix(f"{noun} ")) for name in names)
        for _, pairs in groupby(enumerate(labels), lambda pair: pair[1] - pair[0]):
            run = [str(label) for _, label in pairs]
            spans += [f"{run[0]}–{run[-1]}"] if len(run) > 2 else run
        return f"{noun}s {listed(spans, 6)}"


def _further_ops(units: Sequence[Unit]) -> list[str]:
    """The titles of all but the layers, with the clamp that a kernel may have built in."""
    titles = []
    for unit in units:
        titles += [op.title for op in (unit.ops[1:] if unit.is_layer else unit.ops)]
        titles += [label for op in unit.ops for label, _ in fused_clamp_rows(op)]
    return list(dict.fromkeys(titles))


def _is_usable(scale: float | None) -> TypeGuard[float]:
    return scale is not None and 0 < scale < math.inf


def _result_scale(units: Sequence[Unit], graph: Graph) -> float | None:
    return largest_scale([encoding for unit in units for encoding in unit.scales(graph)])


def _weight_scale(units: Sequence[Unit]) -> float | None:
    return largest_scale(
        [unit.weight.encoding for unit in units if unit.weight and unit.weight.encoding]
    )


def unit_widths(units: Sequence[Unit], graph: Graph) -> str:
    """Such as `W4A8` for layers, and for anything else its result's dtype."""
    texts = [widths_text(unit.ops[0], unit.weight, graph) for unit in units if unit.weight]
    if units and not texts:
        texts = [dtype_text(encoding) for encoding in units[-1].scales(graph)[:1]] or ["float"]
    return ", ".join(dict.fromkeys(texts))
