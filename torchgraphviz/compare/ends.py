"""Compares what a caller meets: methods, constant methods, inputs, outputs and state."""

from collections.abc import Iterator

import numpy as np

from torchgraphviz.compare.change import Aspect, Change
from torchgraphviz.compare.ledger import Case, Ledger, State, Subject, change_of
from torchgraphviz.compare.pairing import Correspondence, Side
from torchgraphviz.compare.symbols import Symbols
from torchgraphviz.compare.wiring import WiringCheck
from torchgraphviz.compare.writes import Update, updates_of
from torchgraphviz.ir import Operand, Output, Tensor, Values, element_count, is_real
from torchgraphviz.ir.graph import Constants, constant_text
from torchgraphviz.ir.sizes import SYMBOL, substitute
from torchgraphviz.ir.text import counted, layout_text, shape_text

_Fact = tuple[Aspect, str, str]


def paired_ends(pairs: Correspondence) -> Iterator[tuple[str, Operand, Operand]]:
    """The outputs and the next values that both sides have as tensors, each with its name."""
    for name, old, new in pairs.outputs():
        if old and new and old.operand and new.operand:
            yield name, old.operand, new.operand
    for before, after in _paired_updates(pairs):
        if before.value and after.value:
            yield f"the next {before.tensor.name}", before.value, after.value


def compare_ends(ledger: Ledger, wiring: WiringCheck) -> None:
    """All but where the ends come from. What only one side has stays unsettled."""
    pairs = ledger.pairs
    for old_method, new_method in pairs.methods:
        ledger.settle("method", "equal", old_method, new_method)
        _compare_order_of_inputs(old_method, new_method, ledger)
        if pairs.crosses_backend:
            _count_states(old_method, new_method, ledger)
    _compare_constant_methods(ledger)
    for name, old, new in pairs.outputs():
        if old and new:
            _compare_output(name, old, new, ledger)
    for before, after in _paired_updates(pairs):
        _compare_port(before.tensor, after.tensor, ledger, wiring.symbols)
        _compare_writing(before, after, ledger, wiring)


def _paired_updates(pairs: Correspondence) -> Iterator[tuple[Update, Update]]:
    olds, news = _updates_by_id(pairs.old), _updates_by_id(pairs.new)
    for old_id, new_id in pairs.tensors:
        old, new = pairs.old.graph.tensor[old_id], pairs.new.graph.tensor[new_id]
        is_kept = old.role != "activation" and new.role != "activation"
        if is_kept and (old_id in olds or new_id in news):
            yield olds.get(old_id, Update(old, None)), news.get(new_id, Update(new, None))


def _compare_order_of_inputs(old_method: str, new_method: str, ledger: Ledger) -> None:
    """Inputs are paired by name, and a caller may pass them by position."""
    old, new = ledger.pairs.old, ledger.pairs.new
    before = [tensor for tensor in old.graph.inputs_of(old_method) if tensor.id in old.partner]
    after = [tensor for tensor in new.graph.inputs_of(new_method) if tensor.id in new.partner]
    if "wrappers" in (old.graph.stage, new.graph.stage):
        return
    for first, second in zip(before, after, strict=False):
        if old.partner[first.id] != second.id:
            texts = (", ".join(tensor.name for tensor in side) for side in (before, after))
            ledger.add_change("input", change_of("inputs", first, second, *texts))
            return


def _count_states(old_method: str, new_method: str, ledger: Ledger) -> None:
    """A backend that we do not know may keep state inside its delegates."""
    pairs = ledger.pairs
    before = len(updates_of(pairs.old.views, old_method, "state"))
    # A view of a state that the file does not compute is one more tensor in the same memory.
    memory = pairs.new.graph.memory
    slots = memory.slots if memory else ()
    places = {slot.tensor: (slot.arena, slot.address) for slot in slots}
    states = (update.tensor for update in updates_of(pairs.new.views, new_method, "state"))
    after = len({places.get(state.id, state.id) if state.nbytes else state.id for state in states})
    if before != after and pairs.new.is_fully_described:
        texts = f"{counted(before, 'tensor')} of state", f"{counted(after, 'tensor')} of state"
        ledger.add_change("input", Change("tensor", "shape", "state", "", "", "", *texts))


def _compare_constant_methods(ledger: Ledger) -> None:
    old, new = ledger.pairs.old.graph.constant_methods, ledger.pairs.new.graph.constant_methods
    before, after = dict(old or ()), dict(new or ())
    for name in before | after:
        ids = (name if name in before else "", name if name in after else "")
        if old is None or new is None:
            ledger.settle("method", "hidden", *ids, Case.NO_CONSTANTS)
        elif all(ids) and _contents(before[name]) == _contents(after[name]):
            ledger.settle("method", "equal", *ids)
        else:
            texts = constant_text(before.get(name, ())), constant_text(after.get(name, ()))
            change = Change(
                "op", "values", f"{name}()", "", "", "", *texts, group_text="constant method"
            )
            ledger.settle("method", "different", *ids, change=change)


def _contents(results: Constants) -> list[object]:
    """Equal for equal results, where 1 is neither 1.0 nor True."""
    contents: list[object] = []
    for result in results:
        if isinstance(result, Values):
            array = np.asarray(result.load())
            contents.append((array.dtype, array.shape, array.tobytes()))
        else:
            contents.append(repr(result))
    return contents


def _compare_output(name: str, old: Output, new: Output, ledger: Ledger) -> None:
    """Its key, its literal, and what an application reads its bytes as."""
    pairs = ledger.pairs
    facts = list[_Fact]()
    if old.keys is not None and new.keys is not None:
        before, after = (".".join(output.keys or ["no key"]) for output in (old, new))
        facts.append(("inputs", before, after))
    elif not old.name.startswith("output") and not new.name.startswith("output"):
        facts.append(("inputs", old.name, new.name))  # A snapshot has the keys of a flat dict.
    if old.tensor is None or new.tensor is None:
        before, after = (output.literal or "a tensor" for output in (old, new))
        facts.append(("arguments", before, after))
        ledger.settle("output", "equal", name, name)
    elif "file" in (pairs.old.graph.stage, pairs.new.graph.stage) or any(
        output.operand and output.operand.through for output in (old, new)
    ):
        first, second = pairs.old.graph.tensor[old.tensor], pairs.new.graph.tensor[new.tensor]
        is_stored = any(output.operand and output.operand.encoding for output in (old, new))
        is_converted = is_stored and is_real(first.dtype) != is_real(second.dtype)
        if first.shape is not None and first.dtype and second.dtype and not is_converted:
            facts.append(("dtype", first.dtype, second.dtype))
        # Inside a delegate, a single value has an axis that its caller does not see.
        if element_count(first.shape) not in (None, 1) and second.shape and not second.is_bounded:
            facts.append(("shape", shape_text(first.shape), shape_text(second.shape)))
    for aspect, before, after in facts:
        if before != after:
            ids = (
                old.operand.tensor if old.operand else "",
                new.operand.tensor if new.operand else "",
            )
            change = Change("tensor", aspect, name, "", *ids, before, after, group_text="output")
            ledger.settle("output", "different", name, name, Case.OTHER_OUTPUT, change)


def _compare_port(old: Tensor, new: Tensor, ledger: Ledger, symbols: Symbols) -> None:
    """The type of an input or a state."""
    pairs = ledger.pairs
    subject: Subject = "input" if old.role == "input" else "value"
    if pairs.crosses_backend and pairs.new.graph.stage == "wrappers":
        ledger.settle(subject, "explained", old.id, new.id, "QNN has its own form of {}.")
        return
    facts = list(tensor_facts(old, new, pairs, symbols))
    has_ranges = "size bounds" not in pairs.old.graph.unstated | pairs.new.graph.unstated
    if subject == "input" and old.shape is not None and new.shape is not None:
        before, after = _with_ranges(old, pairs.old, new), _with_ranges(new, pairs.new, old)
        if has_ranges and before != after:
            facts = [*(fact for fact in facts if fact[0] != "shape"), ("shape", before, after)]
        if (old.dim_order is None) != (new.dim_order is None) and len(old.shape) > 1:
            reason = "Only one program states the memory layout of {}."
            state: State = "explained" if pairs.crosses_backend else "hidden"
            ledger.settle("input", state, old.id, new.id, reason)
    for aspect, before, after in facts:
        ledger.add_change(subject, change_of(aspect, old, new, before, after))
    if subject == "input" and not facts:
        ledger.settle("input", "equal", old.id, new.id)


def tensor_facts(
    old: Tensor, new: Tensor, pairs: Correspondence, symbols: Symbols
) -> Iterator[_Fact]:
    """How two tensors differ in dtype, layout and shape."""
    if old.dtype and new.dtype and old.dtype != new.dtype and not (old.encodings or new.encodings):
        yield "dtype", old.dtype, new.dtype
    if old.shape is None or new.shape is None:
        return
    if old.dim_order and new.dim_order and len(old.shape) == len(new.shape):
        # An axis of one element could lie anywhere.
        long_axes = [axis for axis, size in enumerate(old.shape) if size != 1]
        if sorted(long_axes, key=old.dim_order.index) != sorted(long_axes, key=new.dim_order.index):
            yield "layout", layout_text(old.dim_order), layout_text(new.dim_order)
    before, after = shape_text(old.shape), shape_text(new.shape)
    first, second = pairs.old.graph.producer(old.id), pairs.new.graph.producer(new.id)
    if pairs.has_backend_form or (first and second and first.kind != second.kind):
        # Another form of the op may order or merge the axes in its own way.
        counts = element_count(old.shape), element_count(new.shape)
        if None not in counts and counts[0] != counts[1] and not (old.is_bounded or new.is_bounded):
            yield "shape", before, after
        return
    wanted = [symbols.in_old_names(size, pairs.old) for size in old.shape]
    given = [symbols.in_old_names(size, pairs.new) for size in new.shape]
    if wanted != given:
        yield "shape", before, after if before != after else shape_text(given)


def _with_ranges(tensor: Tensor, side: Side, other: Tensor) -> str:
    """An input's shape. A symbol's name differs between two exports, but its range does not."""
    shape = tensor.shape or ()
    if element_count(shape) is not None:
        return f"up to {shape_text(shape)}" if tensor.is_bounded else shape_text(shape)
    if not other.is_bounded:
        ranges = {symbol.name: symbol.range_text for symbol in side.graph.symbols}
        return SYMBOL.sub(lambda name: ranges.get(name[0], "n"), shape_text(shape))
    # A .pte holds only the largest shape. Where a size has no limit, that is the example's.
    limits = {symbol.name: symbol.high for symbol in side.graph.symbols if symbol.high is not None}
    largest = [substitute(size, limits) for size in shape]
    for axis, planned in enumerate((other.shape or ())[: len(shape)]):
        if isinstance(largest[axis], str):
            largest[axis] = planned
    return f"up to {shape_text(largest)}"


def _compare_writing(before: Update, after: Update, ledger: Ledger, wiring: WiringCheck) -> None:
    """Whether both sides write to a state or an input."""
    pairs, old, new = ledger.pairs, before.tensor, after.tensor
    if pairs.has_backend_form:
        in_place = pairs.old.views.overwritten.get(old.id, False), False
    else:
        in_place = wiring.writes[0].reach(old.id), wiring.writes[1].reach(new.id)
    is_written = bool(before.value) or in_place[0], bool(after.value) or in_place[1]
    is_described = not pairs.crosses_backend or pairs.new.is_fully_described
    if is_written[0] != is_written[1] and is_described:
        texts = (f"{'a' if writes else 'no'} write to {old.name}" for writes in is_written)
        ledger.add_change("input", change_of("inputs", old, new, *texts))
    elif bool(before.value) != bool(after.value):
        ledger.settle("value", "hidden", old.id, new.id, "We cannot follow what is written to {}.")


def _updates_by_id(side: Side) -> dict[str, Update]:
    updates = {}
    for method in side.methods:
        for role in ("state", "input"):
            for update in updates_of(side.views, method, role):
                updates[update.tensor.id] = update
    return updates
