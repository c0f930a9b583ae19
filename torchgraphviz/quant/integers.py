"""Gives an encoding to every tensor that holds quantized integers, so that none passes for plain.

It is the exact one where that follows from a neighbour's, and otherwise `unreadable`.
"""

import numpy as np
from msgspec.structs import replace

from torchgraphviz.ir import Encoding, Graph, Op, Operand, Tensor, element_count, is_float, is_real
from torchgraphviz.ir.dtypes import full_range, is_narrow, is_short_integer
from torchgraphviz.ir.encoding import frozen_numbers
from torchgraphviz.ir.families import KEEPS_VALUES, PRODUCTS
from torchgraphviz.ir.flow import same_axis
from torchgraphviz.quant.parameters import unreadable

_KEEPS_SCALE = KEEPS_VALUES | {"clamp", "carry", "write"}
_CLAMPING = frozenset({"clamp", "where", "minimum", "maximum"})
_AFTER_ROUNDING = _CLAMPING | {"add", "sub", "cast", "copy"}
_COMPARING = ("gt", "ge", "lt", "le")
_UNPACKING = ("bitwise_and", "bitwise_right_shift", "and", "rshift")
_NO_SCALE = "it holds quantized values, but the graph does not state their scale"
_KEPT_INSIDE = "a compiled delegate takes or gives it as integers, and keeps any scale to itself"


def is_mask(tensor: Tensor) -> bool:
    stats = tensor.stats
    return stats is not None and stats.low >= 0 and stats.high <= 1 and not is_float(tensor.dtype)


def with_integers_marked(graph: Graph) -> Graph:
    marker = _Marker(graph)
    ops = [op for op in graph.ops if op.role in ("compute", "layout")]
    for op in reversed(ops):
        marker.pass_back(op)
    marker.mark_weights(ops)
    for op in ops:
        marker.mark(op)
    return marker.finish()


class _Marker:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._found = {
            tensor.id: unreadable(tensor.dtype, _NO_SCALE)
            for tensor in graph.tensors
            if not tensor.encodings and (tensor.dtype or "").startswith(("qint", "quint"))
        }
        self._carried: dict[str, Encoding] = {}
        """Accumulators and other wide integers have no encoding, but pass one on."""

    def pass_back(self, op: Op) -> None:
        """Integers that are only moved before their DQ, as into a cache, have its encoding."""
        if op.family not in KEEPS_VALUES | {"write"} or not (op.operands and op.results):
            return
        source, result = (self._graph.tensor[id] for id in (op.operands[0].tensor, op.results[0]))
        is_open = is_narrow(source.dtype) and not self._encoding(source.id) and not source.is_static
        if is_open and (encoding := self._encoding(result.id)) and encoding.dtype == source.dtype:
            self._found[source.id] = _moved(encoding, op, result, source, backwards=True)

    def mark_weights(self, ops: list[Op]) -> None:
        """Stored integers that reach a layer or an unknown op, through whatever arithmetic."""
        tensors = self._graph.tensor
        origins = {
            tensor.id: {tensor.id} for tensor in self._graph.tensors if _may_be_weight(tensor)
        }
        if not origins:
            return
        for op in ops:
            read = [operand for operand in op.operands if operand.tensor in origins]
            if not read or not op.results:
                continue
            for operand in read:
                ids = origins[operand.tensor]
                if tensors[op.results[0]].is_static and self._passes_values(operand, op):
                    for result in op.results:
                        origins.setdefault(result, set()).update(ids)
                reason = f"it reaches {op.title} as integers, and we cannot tell by what scale"
                for weight in (tensors[id] for id in ids):
                    if self._stands_for_reals(weight, operand, op):
                        self._found.setdefault(weight.id, unreadable(weight.dtype, reason))

    def _stands_for_reals(self, stored: Tensor, operand: Operand, op: Op) -> bool:
        """`operand` is what the op reads of the stored integers."""
        is_matrix = len(stored.shape or ()) > 1
        is_static = self._graph.tensor[op.results[0]].is_static
        if op.family == "unknown":
            return is_narrow(stored.dtype) or (is_matrix and stored.dtype != "int64")
        if op.family in PRODUCTS:
            return not is_static and operand in (*op.factors, op.operand("bias"))
        is_table = op.family in ("embedding", "gather") and operand == (
            op.operand("weight") or op.operands[0]
        )
        is_scaled = is_static and op.family in ("mul", "div", "sub")
        return (
            (is_table or is_scaled)
            and is_matrix
            and is_narrow(stored.dtype)
            and not is_mask(stored)
        )

    def _passes_values(self, operand: Operand, op: Op) -> bool:
        """False for a mask on a float weight, and for indices that only reorder one."""
        tensors = self._graph.tensor
        own, result = tensors[operand.tensor], tensors[op.results[0]]
        others = [tensors[o.tensor] for o in op.operands if o != operand]
        size = element_count(result.shape) or 0
        has_whole = any(
            is_real(tensor.dtype) and (element_count(tensor.shape) or 0) >= size
            for tensor in others
        )
        return not (has_whole and (op.family in ("gather", "embedding") or is_mask(own)))

    def mark(self, op: Op) -> None:
        tensors = self._graph.tensor
        if op.family == "quantize" and not op.spec.is_kernel:
            reason = "eager quantization is not read"
            self._found |= {id: unreadable(None, reason) for id in op.results}
        if op.family == "fake_quantize":
            reason = f"{op.title} does not state it"
            self._found |= {id: unreadable(None, reason) for id in op.results}
        if op.family == "delegate":
            for id in (*(operand.tensor for operand in op.operands), *op.results):
                if is_short_integer(tensors[id].dtype) and not self._encoding(id):
                    self._found[id] = unreadable(tensors[id].dtype, _KEPT_INSIDE)
        if op.family == "round" and (restored := self._restored_after(op)):
            reason = "it is rounded by arithmetic in which we cannot find one"
            self._found[restored] = unreadable(None, reason)
        is_kernel = op.family in PRODUCTS or op.family == "unknown" or op.spec.is_kernel
        is_kernel = (is_kernel or bool(op.spec.scales)) and op.family not in KEEPS_VALUES
        if is_kernel:
            for operand in op.operands:
                tensor = tensors[operand.tensor]
                if is_narrow(tensor.dtype) and not self._encoding(tensor.id):
                    self._found[tensor.id] = unreadable(tensor.dtype, _NO_SCALE)
        results = [tensors[id] for id in op.results if id not in self._found]
        if not (results := [result for result in results if _is_open_integer(result)]):
            return
        read = [self._read_as(operand, op) for operand in op.operands]
        carried = [encoding for encoding in read if encoding] if self._takes_integers(op) else []
        carried += [
            self._carried[operand.tensor]
            for operand in op.operands
            if operand.tensor in self._carried
        ]
        for result in results:
            source = unreadable(None, _NO_SCALE) if is_kernel else next(iter(carried), None)
            if exact := _worked_out(op, read, result):
                self._found[result.id] = exact
            elif result.is_static and op.family in _UNPACKING:
                continue  # The stored weight is marked, and stands for its parts.
            elif source and (shifted := _shifted(source, op, result)):
                (self._found if is_narrow(result.dtype) else self._carried)[result.id] = shifted
            elif source and (is_narrow(result.dtype) or source.dtype == result.dtype):
                self._found[result.id] = _moved(
                    source, op, tensors[op.operands[0].tensor] if op.operands else result, result
                )
            elif source and carried:
                is_exact = op.family in _KEEPS_SCALE or source.scheme == "dynamic"
                self._carried[result.id] = source if is_exact else unreadable(None, _NO_SCALE)

    def _restored_after(self, rounding: Op) -> str | None:
        """The result of `(clamp(round(x / s + z)) - z) * s`, however its clamp is spelled."""
        graph = self._graph
        op = rounding
        is_clamped = False
        while op.results and (op is rounding or op.family in _AFTER_ROUNDING):
            is_clamped |= op.family in _CLAMPING
            # A comparison beside a `where` reads it too, but gives no values.
            readers = [r for r in graph.consumers(op.results[0]) if r.family not in _COMPARING]
            if len(readers) != 1:
                return None
            op = readers[0]
        is_restored = is_clamped and op.family in ("mul", "div") and op.results
        return op.results[0] if is_restored and not graph.tensor[op.results[0]].encodings else None

    def finish(self) -> Graph:
        graph, found = self._graph, self._found

        def with_operands(op: Op) -> Op:
            operands = [
                replace(operand, encoding=self._read_as(operand, op)) for operand in op.operands
            ]
            return replace(op, operands=tuple(operands))

        def is_affected(op: Op) -> bool:
            return any(
                self._read_as(operand, op) is not operand.encoding for operand in op.operands
            )

        outputs = [
            replace(out, operand=replace(out.operand, encoding=self._read_as(out.operand, None)))
            if out.operand
            else out
            for out in graph.outputs
        ]
        return replace(
            graph,
            tensors=tuple(
                replace(tensor, encodings=(found[tensor.id],)) if tensor.id in found else tensor
                for tensor in graph.tensors
            ),
            ops=tuple(with_operands(op) if is_affected(op) else op for op in graph.ops),
            outputs=tuple(outputs),
        )

    def _encoding(self, id: str) -> Encoding | None:
        return self._found.get(id) or next(iter(self._graph.tensor[id].encodings), None)

    def _read_as(self, operand: Operand, op: Op | None) -> Encoding | None:
        """Whoever reads stored integers as they are reads them under their encoding."""
        if operand.tensor in self._found:
            return self._found[operand.tensor]
        dtype = self._graph.tensor[operand.tensor].dtype
        if operand.encoding or dtype is None or is_real(dtype):
            return operand.encoding
        return self._encoding(operand.tensor)

    def _takes_integers(self, op: Op) -> bool:
        """Whether it takes stored values as they are, with no DQ between."""
        dtypes = (self._graph.tensor[id].dtype for _, id in op.references())
        return any(is_narrow(dtype) or dtype in ("int16", "int32") for dtype in dtypes)


def _may_be_weight(tensor: Tensor) -> bool:
    is_number = full_range(tensor.dtype) is not None and bool(tensor.shape)
    return tensor.is_stored and is_number and not tensor.encodings and not tensor.is_folded


def _is_open_integer(tensor: Tensor) -> bool:
    is_index = tensor.dtype in (None, "bool", "int64") or tensor.shape is None
    return not (tensor.encodings or is_index or is_real(tensor.dtype))


def _moved(
    known: Encoding, op: Op, start: Tensor, end: Tensor, backwards: bool = False
) -> Encoding:
    """The encoding of `end`, which the op ties to `start`, whose encoding is known."""
    is_same = op.family in _KEEPS_SCALE and known.dtype == end.dtype
    if known.scheme == "dynamic":
        return known if is_same else Encoding("dynamic", end.dtype, note=known.note)
    is_unmoved = start.shape == end.shape and op.family in ("write", "clamp", "copy", "cast")
    if is_same and (known.scheme == "per-tensor" or (is_unmoved and known.is_static)):
        return known
    if is_same and known.scheme == "per-channel" and op.family in ("reshape", "transpose"):
        axis = same_axis(known.axis or 0, op, start.shape or (), end.shape or (), backwards)
        if axis is not None:
            return replace(known, axis=axis)
    return unreadable(end.dtype, _NO_SCALE)


def _shifted(known: Encoding, op: Op, result: Tensor) -> Encoding | None:
    """A kernel that wants uint8 adds 128 to int8 values, which only moves their zero point."""
    shift: object = None
    if op.family == "add":
        shift = op.arguments.get("other")
    elif op.family == "cast":
        shift = 0
    limits = full_range(result.dtype)
    if not (isinstance(shift, int) and limits and known.scheme == "per-tensor"):
        return None
    if known.qmin is None or known.qmax is None or known.zero_points is None:
        return None
    qmin = known.qmin + shift
    qmax = known.qmax + shift
    zero_points = known.zero_points.astype(int) + shift
    if qmin < limits[0] or qmax > limits[1] or op.arguments.get("alpha", 1) != 1:
        return None
    return replace(known, dtype=result.dtype, qmin=qmin, qmax=qmax, zero_points=zero_points)


def _worked_out(op: Op, read: list[Encoding | None], result: Tensor) -> Encoding | None:
    """What a backend's integer arithmetic gives: an accumulator, or a rescaled tensor."""
    scales = [
        encoding.scales.astype(float)
        for encoding in read[:2]
        if encoding and encoding.scales is not None
    ]
    ratios = op.arguments.get("scale")
    zero_point = op.arguments.get("out_zp", 0)
    if not op.spec.is_kernel or not scales or not isinstance(zero_point, int):
        return None
    if op.family in PRODUCTS and result.dtype == "int32" and len(scales) == 2:
        if len(scales[0]) > 1:
            return None
        found = scales[0] * scales[1]
        note = "an accumulator: input scale × weight scale"
    elif op.family == "requantize" and isinstance(ratios, tuple) and len(ratios) == len(scales[0]):
        found = scales[0] / np.array(ratios)
        note = f"worked out from the ratio in {op.title}"
        if not np.allclose(found, found[0], rtol=1e-6, atol=0):
            return None
        found = found[:1]
    else:
        return None
    shape, (qmin, qmax) = result.shape or (), full_range(result.dtype) or (None, None)
    if len(found) > 1 and shape[-1:] != (len(found),):
        return None
    flat_scales, zero_points = frozen_numbers(found.astype(np.float32), np.array([zero_point]))
    return Encoding(
        scheme="per-channel" if len(found) > 1 else "per-tensor",
        dtype=result.dtype,
        qmin=qmin,
        qmax=qmax,
        scales=flat_scales,
        zero_points=zero_points,
        axis=len(shape) - 1 if len(found) > 1 else None,
        note=note,
    )
