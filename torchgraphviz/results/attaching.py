"""Whether, and as what, the result of a run can be drawn with a program."""

import dataclasses
from typing import Any

from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Graph
from torchgraphviz.results.blame import Blame
from torchgraphviz.results.localization import Localization
from torchgraphviz.results.measurement import Measurement, Metric, metric_name
from torchgraphviz.results.timing import Timing

_KEYWORDS = {Measurement: "measurement", Blame: "blame", Localization: "located", Timing: "timing"}


def by_keyword(result: object) -> dict[str, Any]:
    """The result under the name that `write_report` has for its kind."""
    return {name: result for kind, name in _KEYWORDS.items() if isinstance(result, kind)}


def require_result_of(graph: Graph, measurement: object) -> None:
    """Errors are placed by id, so those of another program would land on the wrong tensors."""
    if isinstance(measurement, Localization):
        ops = (*measurement.ops, *measurement.reproducer_ops)
        if any(op.id not in graph.op or graph.op[op.id].name != op.name for op in ops):
            raise OptionError("That result is of another program. Pass the one given to locate.")
        return
    if isinstance(measurement, Timing):
        calls = {each.op for each in graph.instructions}
        if any(
            op.id not in calls or not (op.backend or graph.op[op.id].title == op.name)
            for op in measurement.ops
        ):
            raise OptionError("Those times are of another file. Pass the one given to profile.")
        return
    if not isinstance(measurement, Measurement | Blame):
        given = type(measurement).__name__
        raise OptionError(
            f"measurement= takes the result of measure, blame, locate or profile, not a {given}."
        )
    for error in measurement.tensors:
        tensor = graph.tensor.get(error.id)
        index = getattr(error, "encoding_index", 0)
        if not tensor or tensor.name != error.name or index >= len(tensor.encodings):
            raise OptionError(
                f"The measurement is of another program: this one has no quantized tensor "
                f"{error.id} {error.name}. Measure this one, or pass inputs=."
            )


def led_by(metric: Metric, measurement: object) -> Measurement:
    if not isinstance(measurement, Measurement):
        raise OptionError("The ranking has its metric already. Pass metric= to blame() instead.")
    name = metric_name(metric)
    chosen = [each for each in measurement.metrics if each.name == name]
    if not chosen:
        raise OptionError(f"The measurement has no {name}. Pass metric= to measure() as well.")
    chosen.sort(key=lambda each: each.goodness)
    others = (each for each in measurement.metrics if each.name != name)
    return dataclasses.replace(measurement, metrics=(*chosen, *others))
