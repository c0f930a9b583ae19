"""The vocabulary of torch's export schema, which tests hold against torch's own."""

from collections.abc import Mapping
from typing import Any, TypeVar

_T = TypeVar("_T")

STRIDED = 7
DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    9: "complex32",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}
LAYOUTS = {
    1: "sparse_coo",
    2: "sparse_csr",
    3: "sparse_csc",
    4: "sparse_bsr",
    5: "sparse_bsc",
    6: "_mkldnn",
    STRIDED: "strided",
}
MEMORY_FORMATS = {
    1: "contiguous_format",
    2: "channels_last",
    3: "channels_last_3d",
    4: "preserve_format",
}


class UnknownSchemaError(Exception):
    """The archive uses something from a later schema, which the message names."""


def named(names: Mapping[Any, _T], code: object, what: str) -> _T:
    if code not in names:
        raise UnknownSchemaError(f"the {what} {str(code)[:40]!r}")
    return names[code]


def exactly(kind: type[_T], value: object) -> _T:
    """Keeps a value of the wrong type from travelling on into the graph."""
    if type(value) is not kind:
        raise TypeError(f"{str(value)[:40]!r} is not {kind.__name__}")
    return value
