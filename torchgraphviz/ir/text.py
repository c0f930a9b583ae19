"""The short texts for numbers, shapes and encodings that every output shares."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from torchgraphviz.ir.dtypes import is_float, storage_bits
from torchgraphviz.ir.encoding import Encoding
from torchgraphviz.ir.op import Argument, Ref
from torchgraphviz.ir.sizes import Size
from torchgraphviz.ir.tensor import Tensor

BAR_CHARACTERS = "▁▂▃▄▅▆▇█"
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Spell out the characters that XML, cells and terminals cannot hold."""
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def shortened(text: str, limit: int) -> str:
    """Cut in the middle, since both ends of a path or a name tell something."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}…{text[len(text) - (limit - 1) // 2 :]}"


def counted(count: int, noun: str) -> str:
    """Such as `1 op` or `2 biases`."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}es" if noun.endswith(("s", "ch")) else f"{count:,} {noun}s"


def bytes_text(count: int) -> str:
    """Such as `812 B` or `11.7 MB`."""
    rounded = float(f"{count:.3g}")
    power = min(int(math.log10(max(rounded, 1))) // 3, 4)
    return f"{rounded / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def json_number(number: float | None) -> float | str | None:
    """JSON has no infinity or NaN, and those are the scales that matter most."""
    return number if number is None or math.isfinite(number) else str(number)


def number_text(number: float) -> str:
    """Whole numbers in full, others to four significant digits."""
    if not math.isfinite(number):
        return str(number)
    if number == int(number) and abs(number) < 1e10:
        return str(int(number))
    if 1e-3 <= abs(number) < 1e4:
        return f"{number:.4g}"
    digits, exponent = f"{number:.3e}".split("e")
    return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"


def range_text(low: float, high: float) -> str:
    first, last = number_text(low), number_text(high)
    return first if first == last else f"{first}…{last}"


def shape_text(shape: Iterable[Size] | None) -> str:
    return "" if shape is None else f"[{', '.join(map(str, shape))}]"


def dtype_text(encoding: Encoding) -> str:
    """`int4` for a four-bit range, whatever it is stored in."""
    bits, qmin = encoding.bits, encoding.qmin
    if bits is None and encoding.is_static:
        return f"{encoding.dtype} or narrower"
    if bits is None or qmin is None or is_float(encoding.dtype):
        return encoding.dtype or "?"
    if bits == storage_bits(encoding.dtype):
        return encoding.dtype or "?"
    return f"{'int' if qmin < 0 else 'uint'}{bits}"


def scheme_text(encoding: Encoding) -> str:
    if encoding.scheme == "per-channel":
        return f"per-channel({encoding.axis})"
    if encoding.scheme == "per-block":
        return f"per-block({'×'.join(map(str, encoding.block or ()))})"
    return "observer saw no data" if encoding.saw_no_data else encoding.scheme


def parameters_text(encoding: Encoding) -> str:
    """Such as `s 0.02  zp -14`, or `per-channel(0)  s 0.001…0.003` when all zero points are 0."""
    summary = encoding.without_nan.summary
    single = encoding.scheme == "per-tensor"
    parts = [] if single else [scheme_text(encoding)]
    if summary:
        nan = "" if encoding.without_nan is encoding else " and nan"
        parts.append(f"s {range_text(summary.scale_min, summary.scale_max)}{nan}")
        if single or summary.zero_point_min or summary.zero_point_max:
            parts.append(f"zp {range_text(summary.zero_point_min, summary.zero_point_max)}")
    return "  ".join([*parts, "switched off"] if encoding.is_off else parts)


def encoding_text(encoding: Encoding) -> str:
    return f"{dtype_text(encoding)}  {parameters_text(encoding)}"


def type_text(tensor: Tensor, encoding: Encoding | None = None) -> str:
    """Such as `int8 [1, 64]`."""
    if tensor.size is not None:
        return f"{tensor.dtype} {tensor.size}"
    dtype = dtype_text(encoding) if encoding else tensor.dtype
    shape = f"up to {shape_text(tensor.shape)}" if tensor.is_bounded else shape_text(tensor.shape)
    return f"{dtype or ''} {shape}".strip() or "unknown type"


def samples_text(tensor: Tensor) -> str:
    return ", ".join(map(number_text, tensor.stats.samples)) if tensor.stats else ""


def argument_text(argument: Argument, tensors: Mapping[str, Tensor]) -> str:
    if isinstance(argument, Ref):
        size = tensors[argument.id].size
        return argument.id if size is None else str(size)
    if isinstance(argument, tuple):
        return f"[{', '.join(argument_text(item, tensors) for item in argument)}]"
    return str(argument)


def arguments_text(arguments: Mapping[str, Argument], tensors: Mapping[str, Tensor]) -> str:
    return ", ".join(
        ("" if name.isdigit() else f"{name}=") + argument_text(value, tensors)
        for name, value in arguments.items()
    )


def listed(names: Iterable[str], most: int = 4) -> str:
    """Such as `a, b, c, d, …`."""
    first = list(islice(names, most + 1))
    return ", ".join(first if len(first) <= most else [*first[:most], "…"])


def joined(parts: Sequence[str]) -> str:
    """Such as `a, b and c`."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def layout_text(order: Sequence[int]) -> str:
    if list(order) == sorted(order):
        return "contiguous"
    return (
        "channels-last"
        if tuple(order) == (0, *range(2, len(order)), 1)
        else f"dim order {list(order)}"
    )


def ms_text(ms: float) -> str:
    return f"{ms:,.0f} ms" if ms >= 100 else f"{ms:.3g} ms"


_WIDEST_ALIGNED = 44


def near_matches(text: str, names: Iterable[str]) -> str:
    """A sentence to end an error message with, or nothing if no name is close."""
    close = difflib.get_close_matches(text, sorted(set(names)), n=4, cutoff=0.55)
    return f" Did you mean {', '.join(close)}?" if close else ""


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Columns padded to a common width, which one very long cell does not get to set."""
    widths = [
        max((len(cell) for cell in column if len(cell) <= _WIDEST_ALIGNED), default=0)
        for column in zip(*rows, strict=True)
    ]
    return "\n".join(printable("  ".join(map(str.ljust, row, widths)).rstrip()) for row in rows)
