"""What running a program on data showed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchgraphviz.errors import OptionError
from torchgraphviz.ir.measured import (
    Figures,
    Metric,
    OutputMetric,
    TensorError,
    metric_name,
    share_text,
)
from torchgraphviz.ir.printing import Printed, Section
from torchgraphviz.ir.text import counted, range_text
from torchgraphviz.write.overlay import Drawable, Overlay

_OUTPUTS_PRINTED = 6


@dataclass(frozen=True, repr=False)
class Measurement(Figures, Printed, Drawable):
    """`print` gives the output's metrics and the worst tensors."""

    def overlay(self) -> Overlay:
        from torchgraphviz.jobs.measure.overlay import ErrorOverlay

        return ErrorOverlay(self)

    def led_by(self, metric: Metric) -> "Measurement":
        """The same figures, with this metric as the `score`."""
        name = metric_name(metric)
        chosen = [figure for figure in self.metrics if figure.name == name]
        if not chosen:
            raise OptionError(f"The measurement has no {name}. Pass metric= to measure() as well.")
        chosen.sort(key=lambda figure: figure.goodness)
        others = [figure for figure in self.metrics if figure.name != name]
        return replace(self, metrics=(*chosen, *others))

    def contents(self, most: int | None) -> Iterator[Section]:
        head = f"{counted(len(self.tensors), 'quantized tensor')}, on {self.data_text}."
        if self.is_of_a_file:
            head = f"The outputs of ExecuTorch's runtime on this computer, on {self.data_text}."
            if not self.has_reference:
                head += " For their error, give the float reference."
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
        blank = (
            sum(error.local_sqnr_db is None for error in self.tensors) - self.weights_not_measured
        )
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
