"""Names for the arguments of a kernel, which a .pte keeps by position only."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from torchgraphviz.dialects import spec_of
from torchgraphviz.ir.op import Ref
from torchgraphviz.readers.edge_arguments import edge_arguments
from torchgraphviz.readers.limits import DamageError

_DTYPES = {
    "BYTE": "uint8",
    "CHAR": "int8",
    "SHORT": "int16",
    "INT": "int32",
    "LONG": "int64",
    "HALF": "float16",
    "FLOAT": "float32",
    "DOUBLE": "float64",
}
_KINDS_OF_ARGUMENT: dict[str, tuple[type, ...]] = {
    r"(\w+_)?dtype": (str,),
    r"axis|groups|group_size": (int,),
    r"(\w+_)?quant_m(in|ax)": (int, Ref),
    r"(\w+_)?(scales?|zero_points?|zp)": (int, float, Ref),
    r"block_size": (tuple,),
}
"""Those that recognising quantization relies on. Any may also be None."""


def check_arguments(arguments: Mapping[str, object]) -> None:
    for name, value in arguments.items():
        if value is not None and not isinstance(value, _kinds_of(name)):
            raise DamageError(f"an op has the wrong kind of value for its {name}")


@cache
def _kinds_of(name: str) -> tuple[type, ...]:
    found = (kinds for pattern, kinds in _KINDS_OF_ARGUMENT.items() if re.fullmatch(pattern, name))
    return next(found, (object,))


def dtype_named(scalar_type: str) -> str | None:
    """torch's name for a member of ExecuTorch's `ScalarType`."""
    if scalar_type.startswith("unknown"):
        return None
    return _DTYPES.get(scalar_type) or scalar_type.lower().replace("float8", "float8_")


@cache
def argument_names(target: str, count: int) -> Sequence[str]:
    """Numbers where the names are unknown. `count` leaves out the `out` arguments.

    An out variant takes the arguments of a functional overload: `add.Scalar_out` those of
    `add.Scalar`, and `mean.out` those of whichever `mean` has as many.
    """
    op, _, overload = target.rpartition(".")
    plain = {name: [n for n in names if n != "out"] for name, names in _overloads()[op].items()}
    fitting = {name: names for name, names in plain.items() if len(names) == count}
    for name in (overload, overload.removesuffix("_out"), "default", "Tensor", *fitting):
        if name in fitting:
            return fitting[name]
    known = spec_of(target).arguments[:count]
    return (*known, *map(str, range(len(known), count)))


@cache
def _overloads() -> dict[str, dict[str, Sequence[str]]]:
    found: dict[str, dict[str, Sequence[str]]] = defaultdict(dict)
    for target, names in edge_arguments().items():
        op, _, overload = target.rpartition(".")
        found[op][overload] = names
    return found
