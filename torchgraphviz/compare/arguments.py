"""Compares the literal arguments of two ops, by name and with each op's own defaults."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchgraphviz.compare.views import fill_value, literals
from torchgraphviz.dialects import backend_defining, defaults_of, unwrapped
from torchgraphviz.dialects.rows import ANY_VALUE, restated
from torchgraphviz.ir import Argument, Graph, Op, Ref
from torchgraphviz.ir.families import ACTIVATIONS, CONVOLUTIONS, FILLS
from torchgraphviz.ir.flow import permutation, result_bounds
from torchgraphviz.ir.op import UNREAD
from torchgraphviz.ir.text import argument_text

Settings = dict[str, Argument]
UNBOUNDED = (-math.inf, math.inf)
PLACEMENT = re.compile("dtype|layout|device|pin_memory|memory_format|dim_order|copy|cudnn_enabled?")
"""These say where and how a result is made, which another form of the op shows in the result."""


class ArgumentComparison(NamedTuple):
    """The two ops' settings, and the names of those that are not known to be equal."""

    old: Settings
    new: Settings
    changed: list[str]
    unmatched: list[str]
    """These cannot be read, or the other op has nothing to hold them against."""
    dropped: list[str]
    """The backend's op is the same, whatever their value."""

    def texts(self, names: list[str]) -> tuple[str, str]:
        return _text(self.old, names), _text(self.new, names)


def compare_arguments(
    old: Op, new: Op, before: Settings, after: Settings, adds_an_axis: bool, is_exact: bool
) -> ArgumentComparison:
    """`before` and `after` are their `settings`. The last two are as for `is_same_setting`."""
    result = ArgumentComparison(before, after, [], [], [])
    is_one_target = old.target == new.target and are_named_alike(old, new)
    for name in before | after:
        values = [side[name] for side in (before, after) if name in side]
        if UNREAD in values:
            result.unmatched.append(name)
        elif len(values) == 1:
            if is_one_target:
                result.changed.append(name)
            elif not _needs_no_counterpart(name, values[0], old if name in before else new):
                result.unmatched.append(name)
        elif ANY_VALUE in values:
            if values[0] != values[1] and defaults_of(old).get(name) not in values:
                result.dropped.append(name)
        elif not is_same_setting(values[0], values[1], name, adds_an_axis, is_exact):
            # Another op may take a number where this one takes `padding="same"`.
            is_alike = isinstance(values[0], str) == isinstance(values[1], str)
            (result.changed if is_alike or is_one_target else result.unmatched).append(name)
    return result


def are_named_alike(old: Op, new: Op) -> bool:
    """A .pte numbers the arguments of an op whose schema we do not know."""
    return any(map(str.isdigit, old.arguments)) == any(map(str.isdigit, new.arguments))


def _needs_no_counterpart(name: str, value: Argument, op: Op) -> bool:
    if op.spec.is_kernel:
        # A row states the arguments of every op that its kernel can stand for.
        return backend_defining(op).is_fully_described
    if PLACEMENT.fullmatch(name):
        return True
    return name in defaults_of(op) and is_same_setting(value, defaults_of(op)[name])


def in_aten_terms(op: Op) -> Op:
    """The op with ATen's arguments where its row translates them, and without its encodings."""
    op = without_scales(unwrapped(op))
    if not op.spec.is_kernel:
        return op
    op = restated(op, "", *op.spec.helpers)
    translate = backend_defining(op).as_aten
    return translate(op) if translate else op


def without_scales(op: Op) -> Op:
    """These arguments are compared as encodings."""
    names = [
        name
        for place in op.spec.scales
        for name in (place.scale, place.zero_point or "", place.quant_min, place.quant_max)
    ]
    return restated(op, "", *names) if names else op


def numbers_in(op: Op) -> dict[str, float]:
    """The arguments that could as well be tensors, as in `x * 0.5`. They count as operands."""
    if op.spec.operands or op.arguments.keys().isdisjoint(["other", "exponent"]):
        return {}
    given = ((name, op.arguments.get(name)) for name in ("self", "input", "other", "exponent"))
    return {name: value for name, value in given if isinstance(value, int | float)}


def settings(op: Op, graph: Graph, channels_moved: int = 0) -> Settings:
    """An op's literal arguments and defaults, spelled so that its forms can be compared.

    They are equal for `transpose(1, 2)` and `permute([0, 2, 1])`, and for `stride=2` and `[2, 2]`.
    Axes are numbered as before `with_channels_moved` was applied with `channels_moved`.
    """
    op = in_aten_terms(op)
    ids = [*(operand.tensor for operand in op.operands[:1]), *op.results[:1]]
    rank = max((len(graph.tensor[id].shape or ()) for id in ids), default=0)
    if op.family == "transpose" and (order := permutation(op, rank)):
        return {"axes": order}
    if op.family in ACTIVATIONS:
        return {"bounds": result_bounds(op)}
    if op.family in ("reshape", "expand"):
        return {}  # The result's shape and dtype say it all.
    if op.family in FILLS:
        return {} if isinstance(fill_value(op), Ref) else {"fill_value": fill_value(op)}
    numbers = numbers_in(op)
    passed = dict(op.references())
    given: dict[str, Any] = {n: value for n, value in defaults_of(op).items() if n not in passed}
    for name, value in literals(op).items():
        if value not in (None, ()) and name not in numbers:
            given[name] = value
    _add_what_is_implied(given, op)
    _number_axes(given, rank, channels_moved)
    for name, value in given.items():
        is_window = name in ("kernel_size", "stride", "padding", "dilation", "output_padding")
        if isinstance(value, tuple) and (len(value) == 1 or (is_window and len(set(value)) == 1)):
            given[name] = value[0]
    return given


def _add_what_is_implied(given: dict[str, Any], op: Op) -> None:
    if op.spec.is_kernel and {"min", "max"} & given.keys():
        given["bounds"] = given.pop("min", -math.inf), given.pop("max", math.inf)
    if op.family in CONVOLUTIONS:
        given.pop("transposed", None)  # Its family says so.
        if op.family == "convolution":
            given.pop("output_padding", None)
    elif op.family == "upsample" and not op.spec.is_kernel:
        given["mode"] = re.sub(r"^upsample_|\dd$", "", op.kind)
    elif op.family == "pad" and not op.spec.is_kernel:
        given.setdefault("mode", op.kind.partition("_pad")[0].replace("reflection", "reflect"))
        given["mode"] = given["mode"].replace("replication", "replicate")
        given.setdefault("value", 0)
    elif op.family in ("max_pool", "average") and "kernel_size" in given:
        given.setdefault("stride", given["kernel_size"])
        if not any(_as_tuple(given.get("padding"))):
            given.pop("count_include_pad", None)


def _number_axes(given: dict[str, Any], rank: int, channels_moved: int) -> None:
    axes = list(range(rank))
    if channels_moved > 0 and rank > 2:
        axes.append(axes.pop(1))
    elif channels_moved < 0 and rank > 2:
        axes.insert(1, axes.pop())
    dims = _as_tuple(given.get("dim"))
    if rank and all(isinstance(axis, int) for axis in dims):
        given["dim"] = tuple(axes[axis % rank] for axis in dims)
        # The order means something to a few ops, such as a matrix norm, but not to a reduction.
        if "keepdim" in given and "ord" not in given:
            given["dim"] = tuple(sorted(given["dim"]))
    if isinstance(pad := given.get("pad"), tuple):
        # The list starts with the last axis, and may leave out the first ones.
        sides = dict(zip(axes[::-1], zip(pad[::2], pad[1::2], strict=False), strict=False))
        given["pad"] = sum((sides.get(axis, (0, 0)) for axis in reversed(range(rank))), ())


def is_same_setting(
    old: Argument, new: Argument, name: str = "", adds_an_axis: bool = False, is_exact: bool = False
) -> bool:
    """With `adds_an_axis`, a window such as 3 equals (3, 1): a backend has only 2-D ops.

    Unless `is_exact`, numbers are equal if they are as float32, in which a backend keeps them.
    """
    if isinstance(old, tuple) and isinstance(new, tuple):
        pairs = zip(old, new, strict=False)
        is_alike = all(is_same_setting(a, b, is_exact=is_exact) for a, b in pairs)
        return len(old) == len(new) and is_alike
    if adds_an_axis and isinstance(old, tuple) != isinstance(new, tuple):
        idle = 0 if name.endswith("padding") else 1
        pair, single = (old, new) if isinstance(old, tuple) else (new, old)
        return pair in ((single, idle), (idle, single))
    has_float = float in (type(old), type(new))
    if has_float and isinstance(old, float | int) and isinstance(new, float | int):
        is_close = math.isclose(old, new, rel_tol=0 if is_exact else 2**-23)
        return is_close or (math.isnan(old) and math.isnan(new))
    return old == new


def _text(values: Mapping[str, Argument], names: list[str]) -> str:
    texts = {name: argument_text(value, {}) for name, value in values.items()}
    return ", ".join(f"{name}={texts.get(name, '(not given)')}" for name in names)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
