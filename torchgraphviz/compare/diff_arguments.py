"""Compares the literal arguments of paired ops, also where lowering has spelled them anew."""

import math

from torchgraphviz.compare.arguments import literals, settings, unequal_settings
from torchgraphviz.compare.correspondence import Correspondence, Link
from torchgraphviz.compare.diff_gaps import Gaps
from torchgraphviz.ir import Argument, Graph, Op, Tensor
from torchgraphviz.ir.dtypes import storage_bits
from torchgraphviz.ir.op import UNREAD
from torchgraphviz.ir.text import argument_text

_Values = dict[str, Argument]


def argument_changes(
    link: Link, found: Correspondence, is_lowering: bool, gaps: Gaps
) -> tuple[str, str]:
    """The old and the new text of those that differ."""
    old, new = link.old.op, link.new.op
    first, second = literals(old), literals(new)
    if unread := [name for each in (first, second) for name in each if each[name] == UNREAD]:
        gaps.add("unread", new.id, *unread)
        return "", ""
    if is_lowering and (old.target != new.target or repr(first) != repr(second)):
        first, second = settings(old, found.old.graph), settings(new, found.new.graph)
    is_whole = link.old.is_ordered and link.new.is_ordered and old.family == new.family
    if old.spec.is_kernel != new.spec.is_kernel or (link.is_split and not is_whole):
        # A backend may number the axes anew, and pieces have arguments of their own.
        if first or second:
            gaps.add("arguments", new.id, old.title)
        return "", ""
    _add_numbers((first, second), (_numbers(old, found.old.graph), _numbers(new, found.new.graph)))
    passed = {name for op in (old, new) for name, _ in op.references()}
    changed = unequal_settings(first, second)
    for name, value in (first | second).items():
        before, after = first.get(name), second.get(name)
        if name in changed or name in passed or before == after or repr(before) == repr(after):
            continue
        if old.kind == new.kind and not (is_lowering and _may_be_default(name, value)):
            changed.append(name)
        else:
            gaps.add("arguments", new.id, old.title)
    return _listed(first, changed), _listed(second, changed)


def is_number(tensor: Tensor) -> bool:
    """Lowering turns the 0.5 of `x * 0.5` into such a tensor."""
    is_constant = tensor.role in ("constant", "buffer") and tensor.shape == ()
    return is_constant and not tensor.encodings and tensor.stats is not None


def _numbers(op: Op, graph: Graph) -> dict[str, Tensor]:
    tensors = {operand.name: graph.tensor[operand.tensor] for operand in op.operands}
    return {name: tensor for name, tensor in tensors.items() if is_number(tensor)}


def _add_numbers(
    values: tuple[_Values, _Values], numbers: tuple[dict[str, Tensor], dict[str, Tensor]]
) -> None:
    """Adds those that differ by more than their dtype rounds them."""
    for name, tensor in (numbers[0] | numbers[1]).items():
        old, new = (
            stats.low if name in stored and (stats := stored[name].stats) else given.get(name)
            for given, stored in zip(values, numbers, strict=True)
        )
        rounding = 2.0**-7 if storage_bits(tensor.dtype) == 16 else 2.0**-23
        if not isinstance(old, int | float) or not isinstance(new, int | float):
            continue
        if not math.isclose(old, new, rel_tol=rounding):
            values[0][name], values[1][name] = old, new


def _may_be_default(name: str, value: Argument) -> bool:
    """Lowering spells out some arguments and leaves out others, and a graph has no schemas."""
    return value == 0 or (value == 1 and name != "dim")


def _listed(values: _Values, names: list[str]) -> str:
    texts = {name: argument_text(value, {}) for name, value in values.items()}
    return ", ".join(f"{name}={texts.get(name, 'default')}" for name in names)
