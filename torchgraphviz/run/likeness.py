"""Whether a program is its reference, quantized, and so can be ranked by its closeness to it."""

import math
from dataclasses import replace
from functools import partial

from torchgraphviz.compare import correspond, ledger_of
from torchgraphviz.compare.verdict import SLIGHT_ROUNDING_DB, computes_in_half, distance_text
from torchgraphviz.ir import Graph, Values
from torchgraphviz.ir.weights import is_quantized_from
from torchgraphviz.readers.fx_types import array_of
from torchgraphviz.results.difference import DEFAULT_TOLERANCE
from torchgraphviz.results.verdict import FLOAT_ROUNDING_DB
from torchgraphviz.run.file_model import Runnable
from torchgraphviz.run.measuring import Side

_MARGIN_DB, _LEAST_DB = 15.0, 40.0
"""A difference this far below a program's own noise moves its SQNR by less than counts."""
_ANY_ROUNDING_DB = 3.0


def doubt_about(
    model: Runnable, reference: Runnable, side: Side, references_db: float | None
) -> str:
    """Half a sentence, or nothing if it is that function.

    Where the caller gave each side its own reference, `references_db` is how close those two are.
    """
    if model is reference:
        return ""
    # GPTQ and training for quantization move weights on purpose. Naming one float model for each
    # side says that both are meant to match it, which is believed of a side that comes near it.
    is_named_twice = references_db is not None and references_db >= FLOAT_ROUNDING_DB
    if is_named_twice and _output_db(side, default=-math.inf) >= _ANY_ROUNDING_DB:
        return ""
    if side.likeness_db is None:
        return _doubt_about_a_file(model.graph, reference.graph, is_own=references_db is not None)
    # With quantization off these were replaced by the reference's, so the run says nothing of them.
    for weight, floats in side.borrowed_weights:
        original = replace(weight, values=Values(partial(array_of, floats)))
        if is_quantized_from(weight, original) is False:
            return f"its {weight.name} holds other values"
    if side.likeness_db < _needed_db(model.graph, side):
        return distance_text(side.likeness_db)
    return ""


def _needed_db(graph: Graph, side: Side) -> float:
    measurement = side.measurement
    if measurement.weights_not_measured:
        # These stay quantized in the run. Where the reference has the others, those vouch for it.
        return _ANY_ROUNDING_DB if side.borrowed_weights else SLIGHT_ROUNDING_DB
    if computes_in_half(graph):
        return SLIGHT_ROUNDING_DB
    if not measurement.tensors:
        return FLOAT_ROUNDING_DB
    return min(max(_output_db(side, default=math.inf) + _MARGIN_DB, _LEAST_DB), FLOAT_ROUNDING_DB)


def _output_db(side: Side, default: float) -> float:
    """The SQNR of its worst output, as it is quantized."""
    sqnrs = (metric.goodness for metric in side.measurement.metrics if metric.name == "sqnr")
    return min(sqnrs, default=default)


def _doubt_about_a_file(file: Graph, reference: Graph, is_own: bool) -> str:
    """A quantized file cannot be run with quantization off, so its weights are read."""
    ledger = ledger_of(correspond(reference, file), DEFAULT_TOLERANCE)
    values = [entry for entry in ledger.entries if entry.subject == "value"]
    for entry in values:
        if entry.change and entry.change.aspect == "values":
            return f"its {reference.tensor[entry.change.old_id].name} holds other values"
    if not is_own and not any(entry.state == "equal" for entry in values):
        return "none of its weights can be compared with the reference's"
    return ""
