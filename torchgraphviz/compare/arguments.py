"""An op's literal arguments, spelled so that two forms of one op can be compared."""

from torchgraphviz.ir import Argument, Graph, Op
from torchgraphviz.ir.families import ACTIVATIONS, CONVOLUTIONS
from torchgraphviz.ir.flow import permutation, result_bounds
from torchgraphviz.ir.op import refs_in

_CONVOLUTION_DEFAULTS: dict[str, Argument] = {
    "stride": 1,
    "padding": 0,
    "dilation": 1,
    "groups": 1,
    "output_padding": 0,
    "transposed": False,
}
_SHOWN_BY_THE_RESULT = ("dtype", "layout", "device", "pin_memory", "half_to_float", "cudnn_enable")


def literals(op: Op) -> dict[str, Argument]:
    """A size given as an argument is left out with the tensors; it shows in the shape."""
    return {name: value for name, value in op.arguments.items() if not any(refs_in(value))}


def settings(op: Op, graph: Graph) -> dict[str, Argument]:
    """Equal for `transpose(1, 2)` and `permute([0, 2, 1])`, and for `stride=2` and `[2, 2]`."""
    ids = [*(operand.tensor for operand in op.operands[:1]), *op.results[:1]]
    rank = max((len(graph.tensor[id].shape or ()) for id in ids), default=0)
    if op.family == "transpose" and (order := permutation(op, rank)):
        return {"axes": order}
    if op.family in ACTIVATIONS:
        return {"bounds": result_bounds(op)}
    if op.family in ("reshape", "expand", "copy", "cast", "dropout"):
        return {}  # The result's shape and dtype say it all.
    found: dict[str, Argument] = {}
    for name, value in literals(op).items():
        if value in (None, ()) or name in _SHOWN_BY_THE_RESULT:
            continue
        items = value if isinstance(value, tuple) else (value,)
        if name == "dim" and rank:
            items = tuple(sorted(axis % rank for axis in items if isinstance(axis, int))) or items
        found[name] = items[0] if len(set(items)) == 1 and name != "pad" else items
    if op.family in CONVOLUTIONS and not op.spec.is_kernel:
        return _CONVOLUTION_DEFAULTS | found | {"transposed": op.family != "convolution"}
    return found


def unequal_settings(old: dict[str, Argument], new: dict[str, Argument]) -> list[str]:
    """Of those that both have in one form. `padding="same"` cannot be compared with a number."""
    return [
        name
        for name, value in old.items()
        if name in new
        and isinstance(value, str) == isinstance(new[name], str)
        and value != new[name]
        and repr(value) != repr(new[name])  # NaN
    ]
