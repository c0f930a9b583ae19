"""Holds the values of a run against those that the user expects, such as a device's."""

import math
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct

from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Array, Encoding, id_order
from torchgraphviz.ir.text import shape_text
from torchgraphviz.jobs.run.values import named_ids, output_names
from torchgraphviz.run.engine.grids import as_tensor, grid_of
from torchgraphviz.run.inputs.arrays import as_array, by_position, is_raw, raw_values, read_arrays
from torchgraphviz.run.runtime.file_model import Runnable

DEFAULT_ATOL = 1e-5
_ONE_STEP = 1.001


class Expectation(Struct, frozen=True):
    """`output` is set if the key names one. `id` is None for an output that is a literal."""

    key: str
    id: str | None
    output: str | None
    values: Array


def expectations(path: Path, model: Runnable) -> list[Expectation]:
    """The arrays in the file, each with the tensor that it is for, in graph order."""
    outputs = dict(zip(output_names(model), model.outputs, strict=True))
    found = []
    for key, values in by_position(read_arrays(path), list(outputs)).items():
        if values.dtype.kind not in "biufc":
            raise OptionError(f"{key!r} in {path} holds {values.dtype}. Save numbers only.")
        if key in outputs:
            id = outputs[key].tensor
            found.append(Expectation(key, id, key, _typed(values, id, path, model)))
            continue
        try:
            ids = list(named_ids(model, [key]).values())
        except OptionError as error:
            raise OptionError(f"In {path}: {error} Outputs are {', '.join(outputs)}.") from None
        if len(ids) != 1:
            raise OptionError(f"In {path}: {key!r} has several results. Name one, as in {ids[0]}.")
        found.append(Expectation(key, ids[0], None, _typed(values, ids[0], path, model)))
    if not found:
        raise OptionError(f"{path} holds no arrays, so there is nothing to compare with.")
    return sorted(
        found, key=lambda expectation: id_order(expectation.id) if expectation.id else (math.inf,)
    )


def _typed(values: Array, id: str | None, path: Path, model: Runnable) -> Array:
    if not is_raw(path) or id is None:
        return values
    try:
        return raw_values(values.tobytes(), model.graph.tensor[id])
    except ValueError:
        raise OptionError(
            f"A file of {path} has {values.size:,} bytes, which do not make "
            f"{model.tensor_text(id)}. Write its values in its own dtype, or as float32."
        ) from None


def departure(
    expected: Expectation, value: Any, model: Runnable, rtol: float, atol: float | None
) -> str | None:
    """How the value departs from what was expected, if it does."""
    if value is None:
        return "it has no value in this run"
    computed = as_tensor(as_array(value))
    golden = as_tensor(expected.values)
    is_flat = golden.ndim <= 1 and golden.numel() == computed.numel()
    if golden.shape != computed.shape and not is_flat:
        return f"its shape is {shape_text(computed.shape)}, not {shape_text(golden.shape)}"
    golden = golden.reshape(computed.shape)
    wide = torch.complex128 if computed.is_complex() or golden.is_complex() else torch.float64
    # Each way to read the golden values: what they are compared with, they, and the leeway.
    readings: list[tuple[torch.Tensor, torch.Tensor, Any]] = []
    if computed.is_floating_point():
        for encoding in _encodings(expected, model):
            if grid := grid_of(encoding, computed):
                steps = grid.scale.abs().expand(grid.blocks).reshape(grid.shape)
                is_stored = not golden.is_floating_point()
                real = (
                    grid.real(grid.split(golden.float())).reshape(grid.shape)
                    if is_stored
                    else golden
                )
                is_on_steps = encoding.qmax is not None and "float" not in str(encoding.dtype)
                leeway = steps * (_ONE_STEP if is_on_steps else 0)
                readings.append(
                    (grid.nearest(computed.float()), real, leeway if atol is None else atol)
                )
    if golden.is_floating_point() or not readings:
        readings.append((computed, golden, DEFAULT_ATOL if atol is None else atol))
    is_exact = not (computed.is_floating_point() or computed.is_complex())
    verdicts = [
        _beyond(a.to(wide), b.to(wide), leeway, 0 if is_exact else rtol)
        for a, b, leeway in readings
    ]
    return min(verdicts)[1]


def _encodings(expected: Expectation, model: Runnable) -> tuple[Encoding, ...]:
    if expected.output is None:
        return model.graph.tensor[expected.id or ""].encodings
    operand = model.outputs[output_names(model).index(expected.output)].operand
    return (operand.encoding,) if operand and operand.encoding else ()


def _beyond(
    computed: torch.Tensor, golden: torch.Tensor, atol: Any, rtol: float
) -> tuple[int, str | None]:
    gap = (computed - golden).abs()
    is_same = (computed == golden) | (computed.isnan() & golden.isnan())
    departs = ~(is_same | (gap.isfinite() & (gap <= atol + rtol * golden.abs())))
    if not (count := int(departs.sum())):
        return 0, None
    worst = torch.where(departs, gap.nan_to_num(math.inf), -1).argmax()
    place = (
        [int(index) for index in torch.unravel_index(worst, computed.shape)]
        if computed.ndim
        else []
    )
    got, wanted = (f"{side.flatten()[worst].item():.7g}" for side in (computed, golden))
    return count, (
        f"{count:,} of {computed.numel():,} values differ, most at {shape_text(place)}: "
        f"{got}, expected {wanted}"
    )
