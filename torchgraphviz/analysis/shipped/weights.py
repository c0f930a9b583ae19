"""Compares every stored value of a .pte with its program's.

A backend may permute and pad a weight, quantize a bias, or fold a batch norm into a layer. The same
is done here to the program's values, and then every element must agree.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from torchgraphviz.analysis.checks.storage import INITIALIZE_IT
from torchgraphviz.analysis.shipped.layouts import folded_norm, loaded, rows_of, steps_for
from torchgraphviz.analysis.shipped.notes import Notes
from torchgraphviz.ir.dtypes import Array, is_real, widened
from torchgraphviz.ir.families import LAYERS
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.op import Operand
from torchgraphviz.ir.sizes import element_count
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.ir.text import range_text, shape_text
from torchgraphviz.match import Correspondence, Link
from torchgraphviz.match.pairing import is_used_weight, paired_operands

_FOLDING_ERROR = 1e-5
"""Relative to a tensor's largest value, for arithmetic that lowering did in float32."""
_HALF_A_STEP = 0.501
_LEAST_SHARE_EQUAL = 0.75
_NO_VALUES = "The values of {} are not at hand in the program, or not in the file."


def compare_weights(found: Correspondence, notes: Notes) -> None:
    comparison = _Comparison(found, notes)
    with np.errstate(all="ignore"):
        for link in found.links:
            comparison.compare_operands(link)
        comparison.compare_the_rest()
        comparison.compare_states()


class _Comparison:
    def __init__(self, found: Correspondence, notes: Notes) -> None:
        self._found, self._notes = found, notes
        self._program, self._shipped = found.old.graph, found.new.graph
        self._done: set[str] = set()
        self._used: set[str] = set()
        """Ids in the program."""

    def compare_operands(self, link: Link) -> None:
        program, shipped = self._program, self._shipped
        norm = folded_norm(link, self._found)
        for old, new in paired_operands(link):
            if _is_constant(program.tensor[old.tensor]) and _is_constant(
                shipped.tensor[new.tensor]
            ):
                if new.tensor not in self._done and not (
                    norm and new == link.new.op.operand("bias")
                ):
                    self._compare(link, old, new, norm and norm.factors)
        if norm and (bias := link.new.op.operand("bias")):
            self._used.update(norm.ids)
            self._done.add(bias.tensor)
            if (values := loaded(shipped.tensor[bias.tensor])) is not None:
                self._judge(bias.tensor, norm.bias, values, _slack(norm.bias))

    def _compare(self, link: Link, old: Operand, new: Operand, factors: Array | None) -> None:
        original, stored = self._program.tensor[old.tensor], self._shipped.tensor[new.tensor]
        wanted, values = loaded(original), loaded(stored)
        if wanted is None or values is None:
            self._done.add(stored.id), self._used.add(original.id)
            return self._notes.skip(stored.id, _NO_VALUES)
        is_weight = link.new.op.family in LAYERS and new == link.new.op.operand("weight")
        if not is_weight and values.size != wanted.size and new != link.new.op.operand("bias"):
            return None  # The ops may be paired by their place alone.
        self._done.add(stored.id), self._used.add(original.id)
        # Integers that lose their scales, or get some, are compared as what they stand for.
        if old.encoding and not is_real(original.dtype) and is_real(stored.dtype):
            if (grid := steps_for(old.encoding, wanted.shape)) is None:
                return self._notes.skip(stored.id, _NO_VALUES)
            wanted = ((wanted - grid[1].astype(np.float32)) * grid[0]).astype(np.float32)
            slack = _slack(wanted)
        else:
            slack = 0 if factors is None else math.nan
        is_rounded_here = is_real(original.dtype) and not is_real(stored.dtype) and stored.encodings
        arrays = [values]
        if is_rounded_here:
            if (grid := steps_for(new.encoding, values.shape)) is None:
                return self._notes.skip(stored.id, "The file does not hold the scales of {}.")
            arrays += [np.broadcast_to(each, values.shape) for each in grid]
        if is_weight:
            wanted = rows_of(wanted, old, link.old.op, self._program)
            arrays = [rows_of(each, new, link.new.op, self._shipped) for each in arrays]
        if factors is not None and len(factors) == len(wanted):
            wanted = wanted * factors[:, None]
            slack = _slack(wanted)
        arrays = [_unpadded(each, wanted, new, link) for each in arrays]
        if arrays[0].size != wanted.size:
            shapes = shape_text(stored.shape), shape_text(original.shape)
            seen = f"Its shape is {shapes[0]}, and that of {original.name} is {shapes[1]}"
            return self._notes.error("weight-differs", stored.id, seen)
        wanted = min(_arrangements(wanted, arrays[0].shape), key=lambda w: _unequal(w, arrays[0]))
        if is_rounded_here and new.encoding:
            wanted = wanted / arrays[1].astype(float) + arrays[2]
            if (new.encoding.bits or 32) < 32:  # A bias that does not fit is a fault.
                limits = old.encoding or new.encoding
                wanted = wanted.clip(limits.qmin, limits.qmax)
            slack = _HALF_A_STEP + abs(wanted) * 2.0**-21
        return self._judge(stored.id, wanted, arrays[0], slack)

    def _judge(self, id: str, wanted: Array, values: Array, slack: Array | float) -> None:
        self._notes.weights.add(id)
        if wanted.size != values.size:
            return self._notes.error("weight-differs", id, "It has another size in the program")
        wanted = wanted.reshape(values.shape)
        if is_real(values.dtype.name) and wanted.dtype.itemsize > values.dtype.itemsize:
            if values.dtype.itemsize < 4:
                self._notes.rounding(id, f"The values of {{}} are rounded to {values.dtype.name}")
            wanted = wanted.astype(values.dtype)
        wanted, values = widened(wanted), widened(values)
        differs = wanted != values
        if differs.any():
            differs &= ~(abs(wanted.astype(float) - values) <= slack)
            differs &= ~(np.isnan(wanted) & np.isnan(values))
        if count := int(differs.sum()):
            first = np.unravel_index(differs.argmax(), differs.shape)
            numbers = f"{values[first].item():.9g} for {wanted[first].item():.9g}"
            seen = (
                f"{count:,} of its {values.size:,} values differ from the program's, as {numbers}"
            )
            self._notes.error("weight-differs", id, seen)
        return None

    def compare_the_rest(self) -> None:
        """Constants whose ops were not paired are looked for by their values."""
        by_size = defaultdict(list)
        for tensor in filter(_is_constant, self._program.tensors):
            by_size[element_count(tensor.shape)].append(tensor)
        for stored in filter(_is_constant, self._shipped.tensors):
            if stored.id in self._done or not is_used_weight(stored):
                continue
            if (values := loaded(stored)) is None:
                self._notes.skip(stored.id, _NO_VALUES)
            elif nearest := _nearest(values, by_size[values.size]):
                self._used.add(nearest[0].id)
                self._judge(stored.id, nearest[1], values, 0)
            else:
                self._notes.skip(
                    stored.id, "Lowering computed {}, which the program does not hold."
                )
        for tensor in filter(is_used_weight, self._program.tensors):
            if _is_constant(tensor) and tensor.id not in self._used and tensor.shape:
                self._notes.skip(
                    tensor.id, "The program's {} were not found in the file.", self._program
                )

    def compare_states(self) -> None:
        """A file numbers its state in the program's order."""
        theirs, ours = (_states(graph) for graph in (self._program, self._shipped))
        for index, stored in enumerate(ours):
            partner = self._program.tensor.get(self._found.new.partner.get(stored.id, ""))
            if partner is None and len(theirs) == len(ours):
                partner = theirs[index]
            stats = partner.stats if partner else None
            wanted, values = partner and loaded(partner), loaded(stored)
            if wanted is not None and values is not None:
                self._judge(stored.id, wanted, values, 0)
            elif stats is None or values is not None:
                self._notes.skip(stored.id, "The program's first values of {} are not at hand.")
            elif stats.low or stats.high:
                seen = (
                    f"It starts from {range_text(stats.low, stats.high)}, which the file leaves out"
                )
                self._notes.error("unset-state", stored.id, seen, INITIALIZE_IT)
            else:
                self._notes.weights.add(stored.id)


def _is_constant(tensor: Tensor) -> bool:
    return tensor.is_stored and tensor.role != "state"


def _states(graph: Graph) -> list[Tensor]:
    return [tensor for tensor in graph.tensors if tensor.role == "state"]


def _slack(values: Array) -> float:
    return _FOLDING_ERROR * float(abs(values).max(initial=0))


def _unpadded(values: Array, wanted: Array, operand: Operand, link: Link) -> Array:
    """Vulkan fills rows and biases up to whole texels."""
    if not link.new.op.target.startswith("et_vk.") or values.ndim != wanted.ndim:
        return values
    return values[tuple(slice(size) for size in wanted.shape)]


def _arrangements(values: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """As they are, and in the orders that backends give a constant that is no layer's weight."""
    yield values.reshape(shape)
    if values.ndim == 2 and values.shape[::-1] == shape != values.shape:
        yield values.T
    if values.ndim in (3, 4):
        yield np.moveaxis(values, -3, -1).reshape(shape)


def _unequal(first: Array, second: Array) -> int:
    return int(np.count_nonzero(widened(first) != widened(second)))


def _nearest(values: Array, candidates: list[Tensor]) -> tuple[Tensor, Array] | None:
    """The one that is equal, or so nearly equal that it must be the same tensor, changed."""
    best, fewest = None, values.size * (1 - _LEAST_SHARE_EQUAL)
    # Mostly zeros or ones would be nearly equal to many.
    fewest = (
        min(fewest, _unequal(values, np.asarray(np.median(widened(values)))) / 2)
        if values.size
        else 0
    )
    for tensor in candidates:
        if (theirs := loaded(tensor)) is not None:
            for each in _arrangements(theirs, values.shape):
                if not (count := _unequal(each, values)):
                    return tensor, each
                if count < fewest:
                    best, fewest = (tensor, each), count
    return best
