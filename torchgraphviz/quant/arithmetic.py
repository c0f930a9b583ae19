"""Quantization that decomposition has dissolved into arithmetic.

Only exact patterns count: `clamp(round(x / s) + zp)`, `(q - zp) * s` and `(x @ q) * s`, where `q`
is a narrow constant or comes out of a clamp. `fold` marks what is left over as unreadable.
"""

from collections.abc import Iterator
from typing import Any

from torchgraphviz.ir import kinds
from torchgraphviz.ir.dtypes import full_range, is_float, is_narrow
from torchgraphviz.ir.op import Argument, Op, Ref
from torchgraphviz.ir.sizes import Size, element_count
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.quant.parameters import encoding_from
from torchgraphviz.quant.program import Conversion, Fact, Holding, Program, first_argument, ids_in
from torchgraphviz.quant.subclasses import stated_range, whole_of

_IN_PLACE = kinds.CASTS | kinds.COPIES
_SAME_ORDER = _IN_PLACE | kinds.RESHAPES
_LOST_RANGE = "the integer range is no longer in the graph"


def quantize(op: Op, program: Program) -> Iterator[Fact]:
    bounds = _bounds(op)
    if bounds is None or not op.results:
        return
    rounded, zero_point = _split(first_argument(op), "add", program)
    rounding = program.producer(program.strip(rounded, _IN_PLACE)[0])
    if rounding is None or rounding.kind != "round":
        return
    scaled, scale = _divided(first_argument(rounding), program)
    source, passed = program.strip(scaled, kinds.RESHAPES | kinds.TRANSPOSES)
    result, tail = _last_of_chain(op, _SAME_ORDER | kinds.TRANSPOSES, program)
    stored = [step for step in tail if is_narrow(program.tensors[step.results[0]].dtype)]
    is_undone = any(user.kind == "sub" for user in program.users[result.id])
    tensor = program.tensor(source)
    if scale is None or tensor is None or not (stored or is_undone):
        return
    given = _placed(scale, zero_point, tensor, passed, program)
    given |= {"quant_min": bounds[0], "quant_max": bounds[1]}
    if stored:
        given["dtype"] = program.tensors[stored[0].results[0]].dtype
    encoding = encoding_from(given, tensor.shape, program)
    unread = () if encoding.is_static else ids_in(*map(program.origin, (scale, zero_point)))
    program.dissolved[op.results[0]] = _parameter_key(scale, zero_point, program), encoding, unread
    for step in (op, *tail):
        yield Conversion("quantize", tensor.id, step.results[0], encoding, unread)


def dequantize(op: Op, program: Program) -> Iterator[Fact]:
    if op.kind != "mul" or not op.results or not is_float(program.tensors[op.results[0]].dtype):
        return
    scale = op.arguments.get("other")
    shifted, zero_point = _split(program.strip(first_argument(op), _IN_PLACE)[0], "sub", program)
    source, passed = program.strip(shifted, kinds.REARRANGING)
    tensor, clamp = program.tensor(source), program.producer(source)
    if tensor is None:
        return
    bounds = _bounds(clamp) if clamp else None
    clamped = program.tensor(first_argument(clamp)) if clamp else None
    if clamp and bounds and clamped and is_narrow(clamped.dtype):
        # The reference representation clamps the stored integers once more.
        source, earlier = program.strip(first_argument(clamp), kinds.REARRANGING)
        if (found := program.tensor(source)) and (found.is_stored or found.id in program.dissolved):
            tensor, passed = found, earlier + passed
    elif tensor.id not in program.dissolved and not _is_narrow_weight(tensor, program):
        return
    result = _last_of_chain(op, _SAME_ORDER, program)[0].id
    key, written, unread = program.dissolved.get(tensor.id, (None, None, ()))
    if key == _parameter_key(scale, zero_point, program):
        yield Conversion("dequantize", tensor.id, result, written, unread)
        return
    given = _placed(scale, zero_point, tensor, passed, program) | _stored_as(
        tensor, bounds, program
    )
    if written:
        given |= {"dtype": written.dtype, "quant_min": written.qmin, "quant_max": written.qmax}
    if not any(step.kind in kinds.TRANSPOSES for step in passed):
        yield Conversion(
            "dequantize", tensor.id, result, encoding_from(given, tensor.shape, program)
        )
        return
    # The product keeps the transposes, so that an op reading it still sees them.
    last = [step for step in passed if step.kind in kinds.TRANSPOSES][-1]
    yield Holding(whole_of(tensor, program).id, encoding_from(given, tensor.shape, program))
    yield Conversion("same", last.results[0], result)


def scaled_product(op: Op, program: Program) -> Iterator[Fact]:
    """A matrix product with an integer weight, whose columns are scaled afterwards."""
    if op.kind not in ("mm", "int_mm", "matmul") or not op.results:
        return
    source, passed = program.strip(list(op.arguments.values())[1], kinds.REARRANGING)
    weight = program.tensor(source)
    if weight is None or not _is_narrow_weight(weight, program) or len(weight.shape or ()) != 2:
        return
    if any(step.kind in kinds.RESHAPES for step in passed):
        return
    axis = (1 + sum(kinds.permutation(step, 2) == (1, 0) for step in passed)) % 2
    current = op.results[0]
    # An integer product first takes off the input's shift and applies its run-time scale.
    allowed = _IN_PLACE | {"mul"} | ({"sub"} if op.kind == "int_mm" else set())
    while len(users := _real_users(current, program)) == 1 and users[0].kind in allowed:
        step, scale = users[0], users[0].arguments.get("other")
        if first_argument(step) != Ref(current) or not step.results:
            return
        if step.kind == "mul" and not (op.kind == "int_mm" and program.varies(scale)):
            factor = program.tensor(scale)
            if (
                factor
                and weight.shape
                and factor.shape in (weight.shape[axis : axis + 1], (1,), ())
            ):
                given = {"scale": scale, "axis": axis if element_count(factor.shape) != 1 else None}
                given |= _stored_as(weight, None, program)
                encoding = encoding_from(given, weight.shape, program)
                yield Holding(whole_of(weight, program).id, encoding)
                yield Conversion("same", current, step.results[0])
            return
        current = step.results[0]


def _is_narrow_weight(tensor: Tensor, program: Program) -> bool:
    is_matrix = len(tensor.shape or ()) >= 2
    return is_matrix and is_narrow(tensor.dtype) and whole_of(tensor, program).is_stored


def _stored_as(tensor: Tensor, bounds: tuple[int, int] | None, program: Program) -> dict[str, Any]:
    extent = bounds or stated_range(whole_of(tensor, program))
    extent = extent or (full_range(tensor.dtype) if is_float(tensor.dtype) else None)
    if extent is None:
        return {"dtype": tensor.dtype, "range_unknown": True, "note": _LOST_RANGE}
    return {"dtype": tensor.dtype, "quant_min": extent[0], "quant_max": extent[1]}


def _bounds(op: Op) -> tuple[int, int] | None:
    if op.kind != "clamp":
        return None
    low, high = op.arguments.get("min"), op.arguments.get("max")
    return (low, high) if type(low) is int and type(high) is int else None


def _split(argument: Argument, kind: str, program: Program) -> tuple[Argument, Argument]:
    """The two operands of an addition or subtraction; without one, the argument and None."""
    op = program.producer(argument)
    if op is None or op.kind != kind or op.arguments.get("alpha", 1) != 1:
        return argument, None
    return first_argument(op), op.arguments.get("other")


def _divided(argument: Argument, program: Program) -> tuple[Argument, Argument]:
    """`x` and `s` from `x / s` or `x * (1.0 / s)`."""
    op = program.producer(argument)
    if op is None or op.kind not in ("div", "mul") or "rounding_mode" in op.arguments:
        return None, None
    other = op.arguments.get("other")
    if op.kind == "div":
        return first_argument(op), other
    inverse = program.producer(other)
    if inverse and inverse.kind == "mul" and inverse.arguments.get("other") == 1:
        inverse = program.producer(first_argument(inverse))
    is_inverse = inverse is not None and inverse.kind == "reciprocal"
    return first_argument(op), first_argument(inverse) if inverse and is_inverse else None


def _real_users(id: str, program: Program) -> list[Op]:
    return [user for user in program.users[id] if user.kind not in kinds.NOISE]


def _last_of_chain(op: Op, allowed: frozenset[str], program: Program) -> tuple[Tensor, list[Op]]:
    """Follow single uses through ops of the given kinds that stay in the same module."""
    current, passed = op.results[0], []
    while len(users := _real_users(current, program)) == 1 and users[0].kind in allowed:
        step = users[0]
        if first_argument(step) != Ref(current) or not step.results or step.module != op.module:
            break
        current = step.results[0]
        passed.append(step)
    return program.tensors[current], passed


def _parameter_key(scale: Argument, zero_point: Argument, program: Program) -> object:
    return program.origin(scale), program.origin(zero_point or 0)


def _placed(
    scale: Argument, zero_point: Argument, tensor: Tensor, passed: list[Op], program: Program
) -> dict[str, Any]:
    """Parameters that broadcast against `tensor` once it has been through the `passed` ops."""
    given: dict[str, Any] = {"scale": scale, "zero_point": zero_point}
    factor, shift = program.tensor(scale), program.tensor(zero_point)
    counts = factor.shape if factor else ()
    seen = program.tensors[passed[-1].results[0]].shape if passed else tensor.shape
    unplaced = given | {"unreadable": "the arithmetic does not show which values share a scale"}
    if shift and element_count(shift.shape) != 1 and shift.shape != counts:
        return unplaced
    if element_count(counts) == 1:
        return given
    if counts is None or seen is None or tensor.shape is None or len(counts) > len(seen):
        return unplaced
    counts = (1,) * (len(seen) - len(counts)) + counts
    varying = [axis for axis, count in enumerate(counts) if count != 1]
    transposes = [step for step in passed if step.kind in kinds.TRANSPOSES]
    if transposes:
        if len(varying) != 1 or any(step.kind in kinds.RESHAPES for step in passed):
            return unplaced
        axis = varying[0]
        for step in reversed(transposes):
            if (order := kinds.permutation(step, len(seen))) is None:
                return unplaced
            axis = order[axis]
        return given | {"axis": axis}
    block = _block(tensor.shape, seen, counts)
    return unplaced if block is None else given | {"block_size": block}


def _block(
    shape: tuple[Size, ...], seen: tuple[Size, ...], counts: tuple[Size, ...]
) -> tuple[Size, ...] | None:
    """The block of a tensor viewed as `seen`, where an axis may be split in groups and members."""
    block: list[Size] = []
    position = 0
    for size in shape:
        if position < len(seen) and seen[position] == size:
            block.append(size if counts[position] == 1 else 1)
            position += 1
            continue
        pair = seen[position : position + 2]
        if len(pair) < 2 or element_count(pair) != size:
            return None
        if counts[position : position + 2] != (pair[0], 1):
            return None
        block.append(pair[1])
        position += 2
    return tuple(block) if position == len(seen) else None
