"""Whether a program is its reference, quantized, and so can be ranked by its closeness to it."""

import math
from functools import partial

from msgspec.structs import replace

from torchgraphviz.compare import correspond, ledger_of
from torchgraphviz.compare.change import DEFAULT_TOLERANCE
from torchgraphviz.compare.pairing import without_constants
from torchgraphviz.ir import Graph, Values
from torchgraphviz.ir.text import listed
from torchgraphviz.ir.weights import is_quantized_from
from torchgraphviz.jobs.diff.deciding import SLIGHT_ROUNDING_DB, distance_text, one_function_db
from torchgraphviz.jobs.measure.measuring import MeasuredSide
from torchgraphviz.readers.fx_types import array_of
from torchgraphviz.run.runtime.file_model import Runnable

_MARGIN_DB, _LEAST_DB = 15.0, 40.0
"""A difference this far below a program's own noise moves its SQNR by less than counts."""
_ANY_ROUNDING_DB = 3.0
_OTHER_FUNCTION = ("added", "removed", "arguments")


def doubt_about(model: Runnable, reference: Runnable, side: MeasuredSide, is_own: bool) -> str:
    """Half a sentence, or nothing if it is that function.

    `is_own` says that the caller gave this reference for this side alone.
    """
    if model is reference:
        return ""
    if side.likeness_db is None:
        return _doubt_about_a_file(model.graph, reference.graph, is_own)
    # With quantization off these were replaced by the reference's, so the run says nothing of them.
    for weight, floats in side.borrowed_weights:
        original = replace(weight, values=Values(partial(array_of, floats)))
        if is_quantized_from(weight, original) is False:
            return f"its {weight.name} holds other values"
    if side.likeness_db < _needed_db(model.graph, side):
        return distance_text(side.likeness_db)
    return ""


def is_near_its_reference(side: MeasuredSide) -> bool:
    """Whether it resembles its reference at all, and is not a wholly other model."""
    return _output_db(side, default=-math.inf) >= _ANY_ROUNDING_DB


def _needed_db(graph: Graph, side: MeasuredSide) -> float:
    measurement = side.measurement
    if measurement.weights_not_measured:
        # These stay quantized in the run. Where the reference has the others, those vouch for it.
        return _ANY_ROUNDING_DB if side.borrowed_weights else SLIGHT_ROUNDING_DB
    if not measurement.tensors:
        return one_function_db(graph)
    beyond_its_noise = max(_output_db(side, default=math.inf) + _MARGIN_DB, _LEAST_DB)
    return min(beyond_its_noise, one_function_db(graph))


def _output_db(side: MeasuredSide, default: float) -> float:
    """The SQNR of its worst output, as it is quantized."""
    sqnrs = (metric.goodness for metric in side.measurement.metrics if metric.name == "sqnr")
    return min(sqnrs, default=default)


def _doubt_about_a_file(file: Graph, reference: Graph, is_own: bool) -> str:
    """A quantized file cannot be run with quantization off, so its ops and weights are read."""
    ledger = ledger_of(correspond(reference, file), DEFAULT_TOLERANCE)
    values = [entry for entry in ledger.entries if entry.subject == "value"]
    for entry in values:
        if entry.change and entry.change.aspect == "values":
            return f"its {reference.tensor[entry.change.old_id].name} holds other values"
    for entry in ledger.entries:
        if (
            entry.change
            and entry.subject in ("op", "value")
            and entry.change.aspect in _OTHER_FUNCTION
        ):
            return f"its ops differ ({entry.change})"
    for island in ledger.pairs.islands:
        varying = without_constants(island, ledger.pairs)
        if not varying.looks_lowered:
            wanted, given = (listed([op.title for op in ops], 3) or "nothing" for ops in varying)
            return f"it has {given} where the reference has {wanted}"
    if not is_own and not any(entry.state == "equal" for entry in values):
        return "none of its weights can be compared with the reference's"
    return ""
