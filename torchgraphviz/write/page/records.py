"""Numbers, encodings and grids of blocks, as the page's script reads them."""

import base64
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict

import numpy as np
from msgspec import structs

from torchgraphviz.ir import Array, Encoding, Finding, Graph, Tensor
from torchgraphviz.ir.dtypes import normal_range
from torchgraphviz.ir.encoding import ScaleSummary
from torchgraphviz.ir.measured import Figures
from torchgraphviz.ir.text import dtype_text, printable, shape_text
from torchgraphviz.view.grid import LEGEND, BlockGrid, Cell, block_grids

Record = dict[str, object]
_MOST_SCALES_IN_FULL = 250_000
_MOST_RUNS = 128


def number(value: float | None) -> float | str | None:
    """JSON has no NaN or infinity; these are the spellings that JavaScript's `Number` reads."""
    if value is None:
        return None
    if math.isfinite(value):
        return float(value)
    if math.isnan(value):
        return "NaN"
    return "Infinity" if value > 0 else "-Infinity"


def packed(numbers: Array, dtype: str) -> Record:
    """`dtype` is one of numpy's codes, such as `f4`."""
    with np.errstate(over="ignore"):
        data = numbers.astype(f"<{dtype}").tobytes()
    return {"dtype": dtype, "bytes": base64.b64encode(data).decode()}


def present(record: Mapping[str, object]) -> Record:
    return {name: value for name, value in record.items() if value is not None}


def error_records(measurement: Figures | None) -> dict[str, list[Record]]:
    """The records of each tensor's errors, by its id."""
    errors = defaultdict(list)
    if measurement:
        for error in measurement.tensors:
            numbers = {k: number(v) for k, v in asdict(error).items() if not isinstance(v, str)}
            errors[error.id].append(present(numbers))
    return errors


def grid_records(graph: Graph, measurement: Figures | None) -> Record:
    grids = [_grid_record(grid) for grid in block_grids(graph, measurement)]
    return {"grids": grids, "grid_legend": LEGEND}


def _grid_record(grid: BlockGrid) -> Record:
    rows = [
        {
            "block": printable(row.block),
            "cells": [_cell_record(cell) if cell else None for cell in row.cells],
        }
        for row in grid.rows
    ]
    return {"path": printable(grid.path), "layers": [*map(printable, grid.layers)], "rows": rows}


def _cell_record(cell: Cell) -> Record:
    return present(structs.asdict(cell) | {"sqnr_db": number(cell.sqnr_db)})


def kept_in_full(tensors: Collection[Tensor], findings: Sequence[Finding]) -> set[Encoding]:
    """Tensors with findings first, and then the smallest, while there is room."""
    flagged = {finding.id for finding in findings if finding.severity != "info"}
    candidates = [
        (tensor.id not in flagged, len(encoding.scales), encoding)
        for tensor in tensors
        for encoding in tensor.encodings
        if encoding.scales is not None
    ]
    kept = set()
    room = _MOST_SCALES_IN_FULL
    for _, count, encoding in sorted(candidates, key=lambda candidate: candidate[:2]):
        if count <= room and encoding not in kept:
            kept.add(encoding)
            room -= count
    return kept


def encoding_record(encoding: Encoding, is_whole: bool) -> Record:
    names = ("scheme", "bits", "axis", "qmin", "qmax")
    record: Record = {name: getattr(encoding, name) for name in names}
    record["dtype"] = encoding.dtype and printable(encoding.dtype)
    record["type"] = printable(dtype_text(encoding))
    record["block"] = printable(shape_text(encoding.block)) or None
    record["note"] = printable(encoding.note) or None
    record["is_off"] = encoding.is_off or None
    summary, others = encoding.summary, encoding.without_nan.summary
    if not summary or not others:
        return present(record)
    record |= {
        name: number(value) for name, value in structs.asdict(summary).items() if name != "digest"
    }
    for name in ("scale_min", "scale_max", "real_min", "real_max"):
        record[name] = number(getattr(others, name))
    faults = _faults(encoding, summary)
    is_counted = encoding.scales is not None
    counts = [(name, int(mask.sum()) if is_counted else None) for name, mask in faults.items()]
    record["faults"] = counts or None
    scales, zero_points = encoding.scales, encoding.zero_points
    if scales is not None and zero_points is not None and len(scales) > 1:
        has_own = summary.zero_point_min != summary.zero_point_max
        record |= _plot_record(scales, zero_points if has_own else None, faults, is_whole)
    return present(record)


def _faults(encoding: Encoding, summary: ScaleSummary) -> dict[str, Array]:
    """Which scales the rule `invalid-scale` objects to, by what is wrong with them, worst first."""
    tiny, huge = normal_range(encoding.scale_dtype)
    if tiny <= summary.scale_min and summary.scale_max <= huge:
        return {}
    ends = np.array([summary.scale_min, summary.scale_max])
    scales = ends if encoding.scales is None else encoding.scales.astype(np.float64)
    sizes = abs(scales)
    is_subnormal = (sizes > 0) & (sizes < tiny)
    is_half = encoding.scale_dtype == "float16"
    masks = {
        "nan": np.isnan(scales),
        "inf": np.isinf(scales),
        "zero": scales == 0,
        "subnormal": is_subnormal & (not is_half),
        "too large": (sizes > huge) & np.isfinite(scales),
        "negative": (scales <= -tiny) & (scales >= -huge),
        "subnormal in float16": is_subnormal & is_half,
    }
    return {name: mask for name, mask in masks.items() if mask.any()}


def _plot_record(
    scales: Array, zero_points: Array | None, faults: dict[str, Array], is_whole: bool
) -> Record:
    """`marks` number each scale's fault from 1. With `step`, only `indices` are kept."""
    record: Record = {}
    if is_whole or len(scales) <= _MOST_RUNS:
        kept = np.arange(len(scales))
    else:
        step = -(-len(scales) // _MOST_RUNS)
        kept = _extremes(scales, faults, step)
        record |= {"step": step, "indices": packed(kept, "u4")}
    # In float32, a scale that is too small or too large for it would read 0 or inf.
    record["scales"] = packed(scales[kept], "f8" if faults or _is_wide(scales[kept]) else "f4")
    if zero_points is not None:
        record["zero_points"] = packed(zero_points[kept[kept < len(zero_points)]], "f8")
    if faults:
        marks = np.select([mask[kept] for mask in faults.values()], range(1, len(faults) + 1))
        record["marks"] = packed(marks, "u1")
    return record


def _is_wide(scales: Array) -> bool:
    tiny, huge = normal_range("float32")
    return float(scales.min()) < tiny or float(scales.max()) > huge


def _extremes(scales: Array, faults: dict[str, Array], step: int) -> Array:
    """The indices of each run's lowest and highest scale, and of its first with each fault."""
    nan = faults.get("nan")
    for_lowest = scales if nan is None else np.where(nan, np.inf, scales)
    for_highest = scales if nan is None else np.where(nan, -np.inf, scales)
    whole = len(scales) // step * step
    searches = [(for_lowest, np.argmin), (for_highest, np.argmax)]
    searches += [(mask, np.argmax) for mask in faults.values()]
    found = []
    for values, search in searches:
        found.append(search(values[:whole].reshape(-1, step), axis=1) + np.arange(0, whole, step))
        if whole < len(scales):
            found.append([whole + search(values[whole:])])
    return np.asarray(np.unique(np.concatenate(found)))
