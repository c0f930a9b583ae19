"""The figures that a run gives of outputs and tensors. The checks and several jobs use them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from torchgraphviz.errors import OptionError
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.text import counted, near_matches

METRICS = ("sqnr", "kl", "top1")
Metric: TypeAlias = str | Callable[[Any, Any], Any]
"""One of `METRICS`, or `metric(outputs, reference_outputs)`, which is higher when better."""
ACCURACY, LABELS = "accuracy", "labels"
"""A further metric for `diff`, and the array among the inputs that it is taken against."""
Observer = Literal["moving average"]
Float16Kind = Literal["overflow", "squares", "vanishes"]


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
    """The reference's values are the signal here, unlike in torchao's numeric debugger."""
    rmse_over_scale: float | None = None
    """Plain rounding gives 0.289. Less means that many values were on the grid already."""
    clipped_share: float | None = None
    levels_used: int | None = None
    observed_min: float | None = None
    observed_max: float | None = None
    """A weight without float values has those of its quantized ones."""
    encoding_index: int = 0
    """Its position in `Tensor.encodings`."""
    clipping_sqnr_db: float | None = None
    """The local SQNR, were the clipped values the only ones with an error."""
    range_cut_by: Observer | None = None
    """The observer that gives this very range from these batches, although they reach beyond it."""


class Float16Fault(NamedTuple):
    """A result or an inner square that is too large for float16, or a divisor too small."""

    id: str
    kind: Float16Kind
    value: float


def data_text(batches: int, is_random: bool) -> str:
    """Such as `8 batches of random data`."""
    return counted(batches, "batch") + (" of random data" if is_random else "")


def decibels_text(sqnr: float) -> str:
    # Adding zero takes the sign off a value that rounds to -0.0.
    return "exact" if sqnr == math.inf else f"{round(sqnr, 1) + 0.0:.1f} dB"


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


LEAST_ACCURACY_CHANGE = 0.01


@dataclass(frozen=True, repr=False)
class Figures:
    """All that one pass over the batches showed. `Measurement` adds how that is printed."""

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


def require_quantized_tensor(graph: Graph, id: str, name: str, encoding_index: int) -> None:
    """Raises unless the graph has the tensor that a figure is said to be of."""
    tensor = graph.tensor.get(id)
    if not tensor or tensor.name != name or encoding_index >= len(tensor.encodings):
        raise OptionError(
            f"The measurement is of another program: this one has no quantized tensor "
            f"{id} {name}. Measure this one, or pass inputs=."
        )
