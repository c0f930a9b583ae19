"""How values are written for the page's script to read."""

import base64
import math
from collections.abc import Mapping

import numpy as np

from torchgraphviz.ir.dtypes import Array

Record = dict[str, object]


def number(value: float | None) -> float | str | None:
    """JSON has no NaN or infinity; these are the spellings that JavaScript's `Number` reads."""
    if value is None:
        return None
    if math.isfinite(value):
        return float(value)
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def packed(numbers: Array, dtype: str) -> Record:
    """`dtype` is one of numpy's codes, such as `f4`."""
    with np.errstate(over="ignore"):
        data = numbers.astype(f"<{dtype}").tobytes()
    return {"dtype": dtype, "bytes": base64.b64encode(data).decode()}


def present(record: Mapping[str, object]) -> Record:
    return {name: value for name, value in record.items() if value is not None}
