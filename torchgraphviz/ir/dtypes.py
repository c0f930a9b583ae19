"""Facts about dtypes, which are named as in torch, without the prefix."""

import re
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchgraphviz.errors import TorchGraphvizError

Array = NDArray[Any]

SCALAR_TYPES = frozenset({"SymInt", "SymFloat", "SymBool"})
_FLOAT8_LIMITS = {
    "float8_e4m3fn": 448,
    "float8_e4m3fnuz": 240,
    "float8_e5m2": 57344,
    "float8_e5m2fnuz": 57344,
}
_NORMAL_RANGES = {
    "float16": (2.0**-14, 65504.0),
    "float32": (2.0**-126, 3.4028235e38),
    "float64": (2.0**-1022, 1.7976931348623157e308),
}


@cache
def storage_bits(dtype: str | None) -> int | None:
    """Bits that one element occupies."""
    if dtype == "bool":
        return 8
    found = re.match(r"(?:q?u?int|b?float|complex)(\d{1,3})", dtype or "")
    return int(found[1]) if found else None


@cache
def is_float(dtype: str | None) -> bool:
    return dtype is not None and dtype.startswith(("float", "bfloat", "complex"))


@cache
def is_real(dtype: str | None) -> bool:
    """Whether values of this dtype mean what they say. Those in float8 need a scale."""
    return is_float(dtype) and not is_narrow(dtype)


def normal_range(dtype: str) -> tuple[float, float]:
    """The least and greatest positive number that a scale of this dtype holds at full precision."""
    return _NORMAL_RANGES.get(dtype, _NORMAL_RANGES["float32"])


@cache
def is_narrow(dtype: str | None) -> bool:
    """Whether the dtype is one that quantized values are stored in, and little else."""
    return dtype != "bool" and (storage_bits(dtype) or 64) <= 8


def is_short_integer(dtype: str | None) -> bool:
    """Whether a backend may take or give quantized values in it. Indices are wider."""
    return dtype in ("int8", "uint8", "int16", "uint16")


@cache
def full_range(dtype: str | None) -> tuple[int, int] | None:
    """The lowest and highest value of an integer or float8 dtype."""
    if dtype in _FLOAT8_LIMITS:
        return -_FLOAT8_LIMITS[dtype], _FLOAT8_LIMITS[dtype]
    bits = storage_bits(dtype)
    if dtype is None or not bits or "int" not in dtype:
        return None
    return (0, 2**bits - 1) if "uint" in dtype else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


@cache
def numpy_dtype(dtype: str) -> "np.dtype[Any] | None":
    """The numpy dtype with the same bytes, if there is one."""
    if dtype.startswith(("bfloat", "float8")):
        try:
            import ml_dtypes
        except ImportError:
            raise TorchGraphvizError(
                f"Values in {dtype} need ml_dtypes. Install it: pip install ml_dtypes."
            ) from None
        return np.dtype(getattr(ml_dtypes, dtype)) if hasattr(ml_dtypes, dtype) else None
    known = re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)", dtype)
    return np.dtype(dtype) if known else None


def widened(array: Array) -> Array:
    """The same values in a dtype that numpy computes with quickly and exactly."""
    is_small_float = array.dtype.kind not in "biuc" and array.dtype.itemsize < 4
    return array.astype(np.float32) if is_small_float else array


def rounded_to(array: Array, dtype: str) -> Array:
    """The float32 values that a narrower float holds for these. It needs no ml_dtypes."""
    values = np.array(array, np.float32)
    if dtype != "bfloat16":
        return values.astype(np.float16).astype(np.float32) if dtype == "float16" else values
    bits = values.view(np.uint32)
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000, np.uint32).view(np.float32)
