"""What running a program on data showed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from torchgraphviz.errors import OptionError
from torchgraphviz.ir.graph import near_matches
from torchgraphviz.ir.text import counted, range_text
from torchgraphviz.results import Printed, Section

METRICS = ("sqnr", "kl", "top1")
Metric: TypeAlias = str | Callable[[Any, Any], Any]
"""One of `METRICS`, or `metric(outputs, reference_outputs)`, which is higher when better."""
ACCURACY, LABELS = "accuracy", "labels"
"""A further metric for `diff`, and the array among the inputs that it is taken against."""
Observer = Literal["moving average"]
Float16Kind = Literal["overflow", "squares", "vanishes"]
_OUTPUTS_PRINTED = 6


@dataclass(frozen=True)
class OutputMetric:
    """How close an output is to the one that it is compared with."""

    name: str
    """One of `METRICS`, `accuracy`, `agreement` for integers, or a function's name and `()`."""
    output: str
    """The output's name. It is empty for a function, which gets all outputs."""
    value: float
    """Decibels, nats for each prediction, a share, or the function's mean over the batches."""
    count: int
    """How many values, predictions or batches it was taken over."""

    @property
    def label(self) -> str:
        return {"sqnr": "SQNR", "kl": "KL", "top1": "top-1 agreement"}.get(self.name, self.name)

    @property
    def value_text(self) -> str:
        """Such as `23.5 dB`, `0.256` or `30 of 32`."""
        if self.name == "sqnr":
            return decibels_text(self.value)
        if self.name == ACCURACY:
            return f"{self.value:.1%}"
        if self.name in ("top1", "agreement"):
            return f"{round(self.value * self.count):,} of {self.count:,}"
        return f"{self.value:.3g}" if self.name == "kl" else f"{self.value:.4g}"

    @property
    def goodness(self) -> float:
        """The value, signed so that higher is better. NaN is the worst of all."""
        if math.isnan(self.value):
            return -math.inf
        return -self.value if self.name == "kl" else self.value

    def __str__(self) -> str:
        return f"{self.label} {self.value_text}"


@dataclass(frozen=True)
class TensorError:
    """One quantized tensor under one encoding. What could not be measured is None.

    An SQNR is infinite where there is no error, and minus infinity where values are not finite.
    """

    id: str
    name: str
    module: str
    local_sqnr_db: float | None
    total_sqnr_db: float | None = None
    rmse_over_scale: float | None = None
    clipped_share: float | None = None
    levels_used: int | None = None
    observed_min: float | None = None
    observed_max: float | None = None
    encoding_index: int = 0
    """Into `Tensor.encodings`."""
    clipping_sqnr_db: float | None = None
    """The local SQNR, were the clipped values the only ones with an error."""
    range_cut_by: Observer | None = None
    """The observer that gives this very range from these batches, although they reach beyond it."""


class Float16Fault(NamedTuple):
    """A result or an inner square that is too large for float16, or a divisor too small."""

    id: str
    kind: Float16Kind
    value: float


@dataclass(frozen=True, repr=False)
class Measurement(Printed):
    """`print` gives the output's metrics and the worst tensors."""

    tensors: tuple[TensorError, ...]
    """Worst local error first."""
    batches: int
    unmatched: tuple[str, ...] = ()
    """Ids of quantized tensors with no counterpart in the reference."""
    is_random: bool = False
    outputs: tuple[TensorError, ...] = ()
    """The accumulated error of each float output, quantized or not, given a reference."""

    metrics: tuple[OutputMetric, ...] = ()
    """The figures of the chosen `metric` come first, the worst output leading."""
    has_reference: bool = False
    """Without one, `metrics` compare the program with itself, its quantization switched off."""
    weights_not_measured: int = 0
    """How many quantized weights had no float values to be compared with."""
    method: str = "forward"
    float16_faults: tuple[Float16Fault, ...] = ()
    """Looked for in a half program, or where that was asked for."""
    is_of_a_file: bool = False
    """ExecuTorch's runtime has run a .pte, of which only the outputs are measured."""
    notes: tuple[str, ...] = ()
    """Sentences on what the figures leave out."""

    @property
    def score(self) -> OutputMetric | None:
        """The one figure to judge the model by: the chosen metric, at the worst output."""
        return self.metrics[0] if self.metrics else None

    @property
    def data_text(self) -> str:
        return data_text(self.batches, self.is_random)

    @property
    def baseline_text(self) -> str:
        """What `metrics` compare the outputs with."""
        if self.has_reference:
            return "the reference"
        if count := self.weights_not_measured:
            return f"the same program unquantized, but for {counted(count, 'weight')}"
        return "the same program unquantized"

    def contents(self, most: int | None) -> Iterator[Section]:
        head = f"{counted(len(self.tensors), 'quantized tensor')}, on {self.data_text}."
        if self.is_of_a_file:
            head = f"The outputs of ExecuTorch's runtime on this computer, on {self.data_text}."
            head += "" if self.has_reference else " For their error, give the float reference."
        if self.is_random:
            head += " Real data may give very different figures."
        yield Section([head])
        if self.tensors:
            yield Section(table=[_HEADER, *map(_cells, self.tensors[:most])])
        yield Section([*self._left_out(most), *self._metric_lines(), *self.notes])

    def _left_out(self, most: int | None) -> Iterator[str]:
        if most is not None and len(self.tensors) > most:
            yield f"… and {len(self.tensors) - most:,} more, in `tensors`."
        if self.tensors:
            yield LOCAL_ERROR_NOTE
        if self.unmatched:
            more = " …" if most is not None and len(self.unmatched) > most else ""
            yield f"Not in the reference: {' '.join(self.unmatched[:most])}{more}"
        if self.weights_not_measured:
            yield (
                f"Not measured: {counted(self.weights_not_measured, 'weight')} with no float "
                "values at hand. Give the float model as the reference."
            )
        blank = sum(each.local_sqnr_db is None for each in self.tensors) - self.weights_not_measured
        if blank > 0:
            yield f"Not measured: {counted(blank, 'tensor')} with no values or scales at hand."

    def _metric_lines(self) -> Iterator[str]:
        by_output: dict[str, list[OutputMetric]] = {}
        for metric in self.metrics:
            by_output.setdefault(metric.output or "outputs", []).append(metric)
        for output, metrics in list(by_output.items())[:_OUTPUTS_PRINTED]:
            yield f"{output}: {', '.join(map(str, metrics))} against {self.baseline_text}"
        if len(by_output) > _OUTPUTS_PRINTED:
            yield f"… and {counted(len(by_output) - _OUTPUTS_PRINTED, 'more output')}"


LOCAL_ERROR_NOTE = (
    "This ranks by local error, which may not reach the output. `blame` ranks by what does."
)
_HEADER = (
    "id",
    "name",
    "local dB",
    "total dB",
    "rmse/scale",
    "clipped",
    "levels",
    "range",
    "module",
)


def data_text(batches: int, is_random: bool) -> str:
    """Such as `8 batches of random data`."""
    return counted(batches, "batch") + (" of random data" if is_random else "")


def decibels_text(sqnr: float) -> str:
    return "exact" if sqnr == math.inf else f"{sqnr:.1f} dB"


def clipping_advice(cut_by: Observer | None) -> str:
    if cut_by:
        return f"The quantizer's {cut_by} observer cut the range; use MinMaxObserver for it."
    return (
        "If calibration saw these inputs, its observer cut the range, as moving averages and "
        "histograms do; use MinMaxObserver. If not, calibrate on them too."
    )


def share_text(share: float) -> str:
    """A percentage that is never 0.00% unless it is nothing."""
    return "<0.01%" if 0 < share < 0.00005 else f"{share:.2%}"


def _cells(error: TensorError) -> list[str]:
    def text(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    low, high = error.observed_min, error.observed_max
    return [
        error.id,
        error.name,
        text(error.local_sqnr_db, "8.1f"),
        text(error.total_sqnr_db, "8.1f"),
        text(error.rmse_over_scale, "10.3f"),
        "" if error.clipped_share is None else share_text(error.clipped_share).rjust(7),
        text(error.levels_used, "6"),
        "" if low is None or high is None else range_text(low, high),
        error.module,
    ]


def metric_name(metric: Metric | None) -> str:
    if callable(metric):
        name = getattr(metric, "__name__", type(metric).__name__)
        return "metric()" if name == "<lambda>" else f"{name}()"
    if metric == ACCURACY:
        raise OptionError(f"Only diff has the metric {ACCURACY}. Choose from {', '.join(METRICS)}.")
    if metric is not None and metric not in METRICS:
        raise OptionError(
            f"Unknown metric {metric!r}. Choose from {', '.join(METRICS)}, or pass a function."
            + near_matches(str(metric), METRICS)
        )
    return metric or "sqnr"


def across_methods(measurements: Sequence[Measurement]) -> Measurement:
    """One measurement of several methods, whose outputs then go by their method too."""
    if len(measurements) == 1:
        return measurements[0]
    metrics = (
        replace(metric, output=f"{each.method} {metric.output}".strip())
        for each in measurements
        for metric in each.metrics
    )
    return replace(
        measurements[0],
        tensors=tuple(tensor for each in measurements for tensor in each.tensors),
        batches=sum(each.batches for each in measurements),
        unmatched=tuple(id for each in measurements for id in each.unmatched),
        outputs=tuple(output for each in measurements for output in each.outputs),
        metrics=tuple(metrics),
        float16_faults=tuple(fault for each in measurements for fault in each.float16_faults),
        weights_not_measured=sum(each.weights_not_measured for each in measurements),
    )
