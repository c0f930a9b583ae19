"""Which quantization decisions hurt the output, and why."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torchgraphviz.ir.finding import place_text
from torchgraphviz.ir.measured import OutputMetric, data_text, decibels_text
from torchgraphviz.ir.printing import BRIEF, Printed, Section
from torchgraphviz.ir.text import counted, listed, number_text, range_text
from torchgraphviz.write.overlay import Drawable, Overlay

CauseKind = Literal[
    "invalid", "mismatch", "mask", "clipping", "shared", "range", "outliers", "group", "bits",
    "unknown",
]  # fmt: skip
_IDS_PRINTED, _NAMES_PRINTED, _READERS_PRINTED = 8, 3, 4


@dataclass(frozen=True)
class Histogram:
    """A tensor's values before rounding, in equal bins from `low` to `high`."""

    unit: Literal["value", "step"]
    """With several scales there is no one range, so each value is in steps of its own scale."""
    low: float
    high: float
    counts: tuple[int, ...]
    clipped: tuple[int, ...]
    """How many of each bin's values lie outside the quantized range."""
    range_low: float
    range_high: float
    """The ends of the quantized range, in the same unit. They may lie far outside the bins."""
    step: float | None
    """The distance between neighbouring levels. None for a float dtype, whose steps differ."""
    masked: int = 0
    """How many values were a mask's, and are left out."""

    @property
    def caption(self) -> str:
        text = f"Range {range_text(self.range_low, self.range_high)}"
        if self.unit == "step":
            text += ", each value in steps of its own scale"
        elif self.step is not None:
            text += f", step {number_text(self.step)}"
        text += f"; {sum(self.clipped):,} of {counted(sum(self.counts), 'value')} clipped"
        return text + (f"; {self.masked:,} masked ones left out." if self.masked else ".")


@dataclass(frozen=True)
class BlamedTensor:
    """One quantization decision, under the id, name and module of the first tensor that has it."""

    id: str
    name: str
    module: str
    names: tuple[str, ...]
    """Every tensor that shares the decision."""
    ids: tuple[str, ...]
    kind: Literal["activation", "weight"]
    encoding: str
    alone_sqnr_db: float | None = None
    """Measured: the output's SQNR with only this decision applied, against that with none."""
    alone: OutputMetric | None = None
    """The chosen metric, from the same run."""
    estimated_sqnr_db: float | None = None
    estimated_kl: float | None = None
    """The estimates are taken from gradients, and not measured.

    Only the one that guided the search is given.
    """
    local_sqnr_db: float | None = None
    cause: str = ""
    """What was seen, and what the run that tested it gave."""
    cause_kind: CauseKind | None = None
    histogram: Histogram | None = None
    encoding_index: int = 0
    """Its position in the `encodings` of the tensor `id`."""
    plan_entry: str = ""
    """JSON that names, in a plan, the op that makes it or the layer whose weight it is."""
    reader_entries: tuple[str, ...] = ()
    """Likewise, the other quantized ops that read it. Each rounds it for as long as it is so."""
    converted_name: str = ""
    """Its node's name in the converted model, where exporting that again changed the name."""
    output: str = ""
    """The output that it hurts most and is ranked by, if the model has several."""

    @property
    def place(self) -> str:
        return place_text(self.id, self.name, self.module)

    @property
    def printed_names(self) -> tuple[str, ...]:
        if not self.converted_name:
            return self.names
        return f"{self.name} ({self.converted_name} before export)", *self.names[1:]

    def entry_lines(self) -> Iterator[str]:
        if self.plan_entry:
            yield f"plan entry: {self.plan_entry}"
        yield from (f"read by:    {entry}" for entry in self.reader_entries[:_READERS_PRINTED])
        if rest := self.reader_entries[_READERS_PRINTED:]:
            yield f"… and {counted(len(rest), 'more reader')}, in `reader_entries`."

    @property
    def alone_text(self) -> str:
        """Such as `8.4 dB`, `KL 0.12, 8.4 dB` or `8.4 dB at output 1`."""
        if self.alone_sqnr_db is None or self.alone is None:
            return _at(str(self.alone or ""), self.output)
        sqnr = decibels_text(self.alone_sqnr_db)
        if self.alone.name == "sqnr":
            return _at(sqnr, self.output)
        return f"{_at(str(self.alone), self.output)}, {sqnr}"

    @property
    def estimate_text(self) -> str:
        if self.estimated_kl is not None:
            return f"estimated KL {self.estimated_kl:.2g}"
        return (
            "" if self.estimated_sqnr_db is None else f"estimated {self.estimated_sqnr_db:.0f} dB"
        )


def _at(figure: str, output: str) -> str:
    if not output:
        return figure
    return f"{figure} at {output if output.startswith('output') else f'output {output}'}"


@dataclass(frozen=True)
class Departure:
    """The model differs from its reference even with no quantization applied."""

    output: OutputMetric
    id: str = ""
    """The result of the first op that departs. Empty if no tensor could be compared."""
    name: str = ""
    module: str = ""
    sqnr_db: float | None = None
    source: str = ""
    is_still_quantized: bool = False
    """The op reads a tensor that could not be switched off, which may be all that differs."""
    has_lost_write: bool = False
    """The graph shows an in-place write that has no effect."""

    def __str__(self) -> str:
        text = "With no quantization applied, the model still differs from its reference: "
        text += f"{self.output}."
        if self.has_lost_write:
            return f"{text} No scale will mend that: an in-place write has no effect."
        if self.id and self.sqnr_db is not None:
            place = place_text(self.id, self.name, self.module)
            text += f" The first op to depart is {place}, at {decibels_text(self.sqnr_db)}"
            text += f" ({self.source})." if self.source else "."
        if self.is_still_quantized:
            return f"{text} It reads a tensor that could not be switched off."
        return f"{text} No scale will mend that. Check the reference, and what was folded."


@dataclass(frozen=True, repr=False)
class Blame(Printed, Drawable):
    """All figures compare the program with itself unquantized, other than `against_reference`."""

    tensors: tuple[BlamedTensor, ...]
    """The worst decisions, worst first. Each was measured, and its cause tested."""
    others: tuple[BlamedTensor, ...] = ()
    """The rest, with no cause: those that were measured, then those that were only estimated."""
    not_switched: tuple[str, ...] = ()
    """Ids of tensors that stayed quantized on both sides, for lack of their float values."""
    whole: OutputMetric | None = None
    """The output's figure with every decision applied."""
    without_listed: OutputMetric | None = None
    """The output's figure with every decision applied but those in `tensors`."""
    explained_share: float | None = None
    """How much of the whole loss goes when those are switched off, from 0 to 1."""
    against_reference: OutputMetric | None = None
    departure: Departure | None = None
    batches: int = 0
    is_random: bool = False
    is_complete: bool = True
    """False after an interruption, when figures may be missing or cover fewer batches."""
    output_count: int = 1
    notes: tuple[str, ...] = ()
    """Sentences on what the figures leave out."""

    @property
    def data_text(self) -> str:
        return data_text(self.batches, self.is_random)

    def opening(self) -> Iterator[str]:
        """What to say before the ranking, and after any `departure`."""
        if not self.is_complete:
            yield "Interrupted: this is what was known so far."
        if self.is_complete and not self.tensors and not self.others:
            yield "No quantized tensor can be switched off, so there is nothing to rank."
        if self.whole:
            is_one_of_several = self.output_count > 1 and self.whole.output
            subject = f"worst of {self.output_count} outputs" if is_one_of_several else "output"
            text = f"The {subject} as it is, on {self.data_text}: {self._named(self.whole)}"
            if self.against_reference and str(self.against_reference) != str(self.whole):
                text += f", and {self.against_reference.value_text} against the reference"
            yield f"{text}."
            if is_one_of_several and self.whole.name == "sqnr":
                yield (
                    "Each tensor is ranked by the output that it hurts most. To rank for the class "
                    "scores alone, use the metric kl."
                )
        if self.is_random:
            yield "Real data may give a very different ranking."
        yield from self.notes

    def _named(self, metric: OutputMetric) -> str:
        return _at(str(metric), metric.output if self.output_count > 1 else "")

    def closing(self) -> Iterator[str]:
        """What to say after it."""
        if self.without_listed and self.tensors:
            which = f"these {len(self.tensors)}" if len(self.tensors) > 1 else "this one"
            share = self.explained_share
            yield f"With {which} in float: {self._named(self.without_listed)}." + (
                "" if share is None else f" That explains {share:.0%} of the loss."
            )
        if self.others and self.batches:
            measured = sum(entry.alone is not None for entry in self.others)
            yield (
                f"Of the other {len(self.others):,}, {measured:,} were measured and "
                f"{len(self.others) - measured:,} only estimated."
            )
        if ids := self.not_switched:
            advice = " For weights, give the float model as the reference."
            yield (
                f"Not ranked: {counted(len(ids), 'tensor')} that stayed quantized throughout "
                f"({listed(ids, _IDS_PRINTED)})."
            ) + ("" if self.against_reference else advice)

    def overlay(self) -> Overlay:
        from torchgraphviz.jobs.blame.overlay import BlameOverlay

        return BlameOverlay(self)

    def contents(self, most: int | None) -> Iterator[Section]:
        """`top` has chosen the entries. Estimates stand in for what an interruption left out."""
        estimated = (
            [] if self.is_complete else [entry for entry in self.others if entry.estimate_text]
        )
        rows = [
            [
                entry.id,
                entry.alone_text or entry.estimate_text,
                listed(entry.printed_names, _NAMES_PRINTED),
                "" if entry.name.startswith(f"{entry.module}.") else entry.module,
                "\n".join(filter(None, [entry.cause, *entry.entry_lines()])),
            ]
            for entry in (*self.tensors, *estimated[: max(BRIEF - len(self.tensors), 0)])
        ]
        yield Section([*map(str, filter(None, [self.departure])), *self.opening()])
        if rows:
            heading = ["id", "output with only this quantized", "tensors", "module", "cause"]
            yield Section(table=[heading, *rows], has_remarks=True)
        yield Section([*self.closing()])
