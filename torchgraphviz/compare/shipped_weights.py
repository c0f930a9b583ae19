"""Compares every stored value of a .pte with its program's.

A backend may permute and pad a weight, quantize a bias, or fold a batch norm into a layer. The same
is done here to the program's values, and then every element must agree.
"""

from collections import defaultdict

import numpy as np

from torchgraphviz.checks.storage import INITIALIZE_IT
from torchgraphviz.compare.correspondence import Correspondence, Link
from torchgraphviz.compare.pairing import is_used_weight, paired_operands
from torchgraphviz.compare.shipped_expected import (
    Expected,
    UnknownScales,
    arrangements,
    expected_values,
    folded_norm,
    loaded,
    share_scales_alike,
    unequal_count,
)
from torchgraphviz.compare.shipped_notes import NO_SCALES, Notes
from torchgraphviz.ir import Array, Graph, Operand, Tensor, element_count, is_real, widened
from torchgraphviz.ir.text import range_text

_MOST_SHARE_CHANGED = 0.25
_NO_VALUES = "The program or the file does not hold the values of {}."


def compare_weights(found: Correspondence, notes: Notes) -> None:
    comparison = _Comparison(found, notes)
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
        """Ids in the program, as `_done` has those in the file."""

    def compare_operands(self, link: Link) -> None:
        norm, bias = folded_norm(link, self._found), link.new.op.operand("bias")
        for old, new in paired_operands(link):
            tensors = self._program.tensor[old.tensor], self._shipped.tensor[new.tensor]
            if all(map(_is_constant, tensors)) and not (norm and new == bias):
                self._compare(link, old, new, norm.factors if norm else None)
        if norm and bias and (values := loaded(self._shipped.tensor[bias.tensor])) is not None:
            self._used.update(norm.ids)
            self._judge(bias.tensor, Expected.computed(norm.bias, values))

    def _compare(self, link: Link, old: Operand, new: Operand, factors: Array | None) -> None:
        original, stored = self._program.tensor[old.tensor], self._shipped.tensor[new.tensor]
        is_of_a_layer = new in (link.new.op.operand("weight"), link.new.op.operand("bias"))
        # Other ops may have been paired by their place alone.
        if not is_of_a_layer and element_count(original.shape) != element_count(stored.shape):
            return
        self._done.add(stored.id)
        self._used.add(original.id)
        try:
            expected = expected_values(link, old, new, self._found, factors)
        except UnknownScales:
            self._notes.skip(stored.id, NO_SCALES)
            return
        if expected is None:
            self._notes.skip(stored.id, _NO_VALUES)
            return
        self._judge(stored.id, expected)
        if new == link.new.op.operand("weight") and not share_scales_alike(
            link, old, new, self._found
        ):
            seen = "Other values share a scale than in the program"
            self._notes.error("scale-differs", stored.id, seen)

    def _judge(self, id: str, expected: Expected) -> None:
        wanted, values, slack = expected
        self._done.add(id)
        self._notes.weights.add(id)
        if wanted.size != values.size:
            seen = f"It has {values.size:,} values, and in the program {wanted.size:,}"
            self._notes.error("weight-differs", id, seen)
            return
        wanted = wanted.reshape(values.shape)
        if is_real(values.dtype.name) and wanted.dtype.itemsize > values.dtype.itemsize:
            if values.dtype.itemsize < 4:
                self._notes.rounding(id, f"The values of {{}} are rounded to {values.dtype.name}")
            wanted = wanted.astype(values.dtype)
        wanted, values = np.atleast_1d(widened(wanted), widened(values))
        differs = wanted != values
        if differs.any():
            differs &= ~(abs(wanted.astype(float) - values) <= slack)
            differs &= ~(np.isnan(wanted) & np.isnan(values))
        if count := int(differs.sum()):
            first = np.unravel_index(differs.argmax(), differs.shape)
            numbers = f"{values[first].item():.9g} for {wanted[first].item():.9g}"
            seen = (
                f"It differs from the program's in {count:,} of {values.size:,} values: {numbers}"
            )
            self._notes.error("weight-differs", id, seen)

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
            elif values.size == 1 and self._is_a_literal(stored, values):
                self._notes.weights.add(stored.id)
            elif nearest := _nearest(values, by_size[values.size]):
                self._used.add(nearest[0].id)
                self._judge(stored.id, Expected(nearest[1], values))
            else:
                self._notes.skip(stored.id, "Lowering made {}, which the program does not hold.")
        for tensor in filter(is_used_weight, self._program.tensors):
            if _is_constant(tensor) and tensor.id not in self._used and tensor.shape:
                sentence = "We did not find the program's {} in the file."
                self._notes.skip(tensor.id, sentence, self._program)

    def _is_a_literal(self, stored: Tensor, values: Array) -> bool:
        """Lowering turns the 2 of `x * 2` into a tensor, which equal numbers then share."""
        links = [self._found.new.link.get(op.id) for op in self._shipped.consumers(stored.id)]
        given = (each for link in links if link for each in link.old.op.arguments.values())
        numbers = np.array([each for each in given if isinstance(each, int | float)], float)
        return bool((numbers.astype(values.dtype) == values.flat[0]).any())

    def compare_states(self) -> None:
        """A file has its state in the program's order."""
        theirs, ours = _states(self._program), _states(self._shipped)
        for index, stored in enumerate(ours):
            partner = self._program.tensor.get(self._found.new.partner.get(stored.id, ""))
            if partner is None and len(theirs) == len(ours):
                partner = theirs[index]
            wanted, values = loaded(partner) if partner else None, loaded(stored)
            if wanted is not None and values is not None:
                self._judge(stored.id, Expected(wanted, values))
            elif values is not None or partner is None or (stats := partner.stats) is None:
                self._notes.skip(stored.id, _NO_VALUES)
            elif stats.low or stats.high:
                start = range_text(stats.low, stats.high)
                seen = f"It starts from {start} in the program, and the file leaves that out"
                self._notes.error("unset-state", stored.id, seen, INITIALIZE_IT)
            else:
                self._notes.weights.add(stored.id)


def _is_constant(tensor: Tensor) -> bool:
    return tensor.is_stored and tensor.role != "state"


def _states(graph: Graph) -> list[Tensor]:
    return [tensor for tensor in graph.tensors if tensor.role == "state"]


def _nearest(values: Array, candidates: list[Tensor]) -> tuple[Tensor, Array] | None:
    """The one that is equal, or so nearly equal that it must be the same tensor, changed."""
    if not candidates or not values.size:
        return None
    # A tensor of mostly zeros is nearly equal to many, so only its other values count.
    usual = np.asarray(np.median(widened(values).astype(np.float32)))
    best, fewest = None, _MOST_SHARE_CHANGED * unequal_count(values, usual)
    for tensor in candidates:
        theirs = loaded(tensor)
        for each in () if theirs is None else arrangements(theirs, values.shape):
            if not (count := unequal_count(each, values)):
                return tensor, each
            if count < fewest:
                best, fewest = (tensor, each), count
    return best
