"""Compares paired ops by their arguments and results, and the methods, inputs and outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest

from torchgraphviz.compare.ledger import Ledger, Noteworthy, State, Subject, change_of
from torchgraphviz.compare.leftovers import (
    is_fully_described,
    neighbours,
    one_sided,
    settle_unpaired_ops,
    tensor_text,
)
from torchgraphviz.compare.pairing import Correspondence, Side
from torchgraphviz.compare.steps import Link, Step, is_same_setting, settings
from torchgraphviz.compare.views import literals, state_updates
from torchgraphviz.compare.wiring import WiringCheck
from torchgraphviz.dialects import backend_named
from torchgraphviz.dialects.lowering import DEFAULTS, work_of
from torchgraphviz.dialects.rows import ANY_VALUE
from torchgraphviz.ir import Argument, Graph, Op, Operand, Output, Tensor, element_count, is_real
from torchgraphviz.ir.families import ACTIVATIONS
from torchgraphviz.ir.flow import result_bounds
from torchgraphviz.ir.op import UNREAD
from torchgraphviz.ir.sizes import SYMBOL, substitute
from torchgraphviz.ir.text import argument_text, counted, layout_text, listed, shape_text
from torchgraphviz.results.difference import NO_DELEGATE, Aspect, Change

_NO_COUNTERPART = "Some arguments of {} have no counterpart in the other form."


def compare_ops(ledger: Ledger) -> None:
    pairs = ledger.pairs
    settle_unpaired_ops(ledger)
    wiring = WiringCheck(ledger)
    place = {op.id: index for index, op in enumerate(pairs.new.graph.ops)}
    for link in sorted(pairs.links, key=lambda link: place[link.new.op.id]):
        is_plain = link.old.op.target == link.new.op.target and not link.is_split
        for old, new in zip_longest(link.old.ops, link.new.ops):
            state: State = "equal" if is_plain else "explained"
            ledger.add("op", state, old.id if old else "", new.id if new else "")
        channels_moved = wiring.compare_link(link)
        _compare_settings(link, ledger, channels_moved)
        _compare_bounds(link, ledger)
        _compare_forms(link, ledger)
    _compare_tensors(ledger)
    _compare_ends(ledger, wiring)


def _compare_settings(link: Link, ledger: Ledger, channels_moved: int) -> None:
    old, new, pairs = link.old.op, link.new.op, ledger.pairs
    before, after = literals(old), literals(new)
    if unread := [
        name for name, value in (before | after).items() if UNREAD in (value, before.get(name))
    ]:
        ledger.add("op", "hidden", old.id, new.id, f"The {listed(unread)} of {{}} cannot be read.")
        return
    if link.is_decomposed or (
        old.target == new.target and repr(before) == repr(after) and not link.is_split
    ):
        return
    before = settings(old, pairs.old.graph)
    after = settings(new, pairs.new.graph, channels_moved)
    is_whole = link.old.is_ordered and link.new.is_ordered and work_of(old) == work_of(new)
    if link.norm in (old, new) or (link.is_split and not is_whole):
        if (before or after) and link.norm is None:
            ledger.add("op", "hidden", old.id, new.id, _NO_COUNTERPART)
        return
    ranks = {
        len(side.graph.tensor[o.tensor].shape or ())
        for side, op in ((pairs.old, old), (pairs.new, new))
        for o in op.operands[:1]
    }
    passed = {name for op in (old, new) for name, _ in op.references()}
    is_readable = old.target == new.target or all(map(_has_aten_arguments, (old, new)))
    changed = []
    for name in {**before, **after}:
        if name in passed or (name == "bounds" and link.old.family != "clamp"):
            continue
        values = [given.get(name, DEFAULTS.get(name, UNREAD)) for given in (before, after)]
        if is_same_setting(values[0], values[1], name, adds_an_axis=len(ranks) > 1):
            if ANY_VALUE in values and DEFAULTS.get(name) not in values:
                ledger.add("op", "explained", old.id, new.id, _ignored(name))
            continue
        # `padding="same"` cannot be compared with a number.
        has_one_form = isinstance(values[0], str) == isinstance(values[1], str)
        if is_readable and (has_one_form or old.target == new.target):
            changed.append(name)
        elif "same" not in values and "valid" not in values:
            ledger.add("op", "hidden", old.id, new.id, _NO_COUNTERPART)
    if changed:
        texts = (_settings_text(given, changed) for given in (before, after))
        ledger.add_change("op", change_of("arguments", old, new, *texts, gist=new.title))


def _ignored(name: str) -> Noteworthy:
    return Noteworthy(f"The argument `{name}` of {{}} is dropped.")


def _compare_bounds(link: Link, ledger: Ledger) -> None:
    """The bounds of an activation that a backend has fused into the op before it."""
    old, new, pairs = link.old.ops[-1], link.new.ops[-1], ledger.pairs
    if link.old.family == "clamp" or not (old.spec.is_kernel or new.spec.is_kernel):
        return
    given = settings(old, pairs.old.graph), settings(new, pairs.new.graph)
    before, after = (each.get("bounds", DEFAULTS["bounds"]) for each in given)
    if len(clamps := [op for op in link.old.ops if op.family in ACTIVATIONS]) > 1:
        lows, highs = zip(*map(result_bounds, clamps), strict=True)
        before = max(lows), min(highs)
    if is_same_setting(before, after):
        return
    if _has_aten_arguments(old) and _has_aten_arguments(new):
        texts = (f"bounds={argument_text(bounds, {})}" for bounds in (before, after))
        ledger.add_change("op", change_of("arguments", old, new, *texts, gist=new.title))
    else:
        ledger.add("op", "hidden", old.id, new.id, _NO_COUNTERPART)


def _has_aten_arguments(op: Op) -> bool:
    return not op.spec.is_kernel or backend_named(op.target.partition(".")[0]).as_aten is not None


def _settings_text(values: Mapping[str, Argument], names: list[str]) -> str:
    texts = {name: argument_text(value, {}) for name, value in values.items()}
    return ", ".join(f"{name}={texts.get(name, '(not given)')}" for name in names)


def _compare_forms(link: Link, ledger: Ledger) -> None:
    """How an op is spelled, who runs it and in what precision. None changes what it stands for."""
    old, new, graphs = link.old.op, link.new.op, (ledger.pairs.old.graph, ledger.pairs.new.graph)

    def note(
        aspect: Aspect, before: str, after: str, gist: str = new.title, is_fallback: bool = False
    ) -> None:
        if before != after:
            change = change_of(aspect, old, new, before, after, gist=gist, is_fallback=is_fallback)
            ledger.add_change("op", change, "explained")

    has_one_dialect = old.spec.is_kernel == new.spec.is_kernel
    if (
        (old.kind != new.kind or link.is_split)
        and has_one_dialect
        and not ledger.pairs.crosses_backend
    ):
        before, after = (listed(dict.fromkeys(op.title for op in s.ops)) for s in link[:2])
        note("op", before, after, f"{_title(link.old)} → {_title(link.new)}")
    backends = _backend(link.old, graphs[0]), _backend(link.new, graphs[1])
    if old.precision != new.precision and "compute" in (old.role, new.role):
        # Pieces pass floats to each other, as the whole op did within itself.
        edges = _encoded_edges(link.old, graphs[0]), _encoded_edges(link.new, graphs[1])
        is_seen = not link.is_split or edges[0] != edges[1] or backends[0] != backends[1]
        if "unknown" in (old.precision, new.precision):
            reason = "It is not known whether {} compute in float."
            ledger.add("op", "hidden", old.id, new.id, reason)
        elif {old.precision, new.precision} == {"float", "quantized"} and is_seen:
            note(
                "precision",
                str(old.precision),
                str(new.precision),
                is_fallback=new.precision == "float",
            )
    note(
        "backend",
        backends[0] or NO_DELEGATE,
        backends[1] or NO_DELEGATE,
        is_fallback=not backends[1],
    )


def _title(step: Step) -> str:
    return step.op.title if sum(op.role == "compute" for op in step.ops) < 2 else "pieces"


def _encoded_edges(step: Step, graph: Graph) -> tuple[int, int]:
    read = {operand.tensor for operand in step.operands if operand.encoding}
    return len(read), sum(bool(graph.tensor[id].encodings) for id in step.results)


def _backend(step: Step, graph: Graph) -> str | None:
    """A step has left its delegate if any piece that computes has."""
    working = [op for op in step.ops if op.role == "compute"] or step.ops
    backends = [graph.scope[op.scope].backend for op in working]
    return None if None in backends else backends[0]


def _compare_tensors(ledger: Ledger) -> None:
    """The dtype, layout and shape of each pair."""
    pairs = ledger.pairs
    for old_id, new_id in pairs.tensors:
        old, new = pairs.old.graph.tensor[old_id], pairs.new.graph.tensor[new_id]
        subject: Subject = "input" if old.role == "input" else "value" if old.is_stored else "op"
        if subject == "input":
            ledger.add("input", "equal", old_id, new_id)
        elif subject == "value" and pairs.has_backend_form and old.role != "state":
            continue  # Its values tell, as the op reads them.
        for aspect, before, after in _tensor_facts(old, new, ledger):
            if before != after:
                change = change_of(aspect, old, new, before, after)
                ids = (old.op_id, new.op_id) if subject == "op" else (old_id, new_id)
                ledger.add(subject, "different", *ids, change=change)


def _tensor_facts(old: Tensor, new: Tensor, ledger: Ledger) -> Iterator[tuple[Aspect, str, str]]:
    pairs = ledger.pairs
    sides = (pairs.old, old), (pairs.new, new)
    may_be_converted = old.role != "input" and any(
        (backend := side.graph.scope[tensor.scope].backend)
        and not backend_named(backend).is_fully_described
        for side, tensor in sides
    )
    is_stored_otherwise = pairs.crosses_backend and "wrappers" in (
        pairs.old.graph.stage,
        pairs.new.graph.stage,
    )
    if (
        old.dtype
        and new.dtype
        and not (old.encodings or new.encodings or may_be_converted or is_stored_otherwise)
    ):
        yield "dtype", old.dtype, new.dtype
    if old.shape is None or new.shape is None:
        return
    if old.dim_order and new.dim_order and len(old.shape) == len(new.shape):
        # An axis of one element could lie anywhere.
        ours, theirs = (
            [a for a in order if old.shape[a] != 1] for order in (old.dim_order, new.dim_order)
        )
        if ours != theirs:
            yield "layout", layout_text(old.dim_order), layout_text(new.dim_order)
    elif (
        (old.dim_order is None) != (new.dim_order is None)
        and old.role == "input"
        and len(old.shape) > 1
    ):
        reason = "Only one program states the memory layout of {}."
        ledger.add(
            "input", "explained" if pairs.crosses_backend else "hidden", old.id, new.id, reason
        )
    first, second = pairs.old.graph.producer(old.id), pairs.new.graph.producer(new.id)
    before, after = shape_text(old.shape), shape_text(new.shape)
    if old.role == "input" and not is_stored_otherwise and not _has_unstated_bounds(pairs):
        before = _with_ranges(old, pairs.old, pairs.crosses_backend, new)
        yield "shape", before, _with_ranges(new, pairs.new, pairs.crosses_backend, old)
        return
    if pairs.has_backend_form or (first and second and first.kind != second.kind):
        # Another form of the op may order or merge the axes in its own way.
        counts = pairs.old.views.count(old.id), pairs.new.views.count(new.id)
        is_exact = element_count(old.shape) is not None and element_count(new.shape) is not None
        if is_exact and counts[0] != counts[1] and not (old.is_bounded or new.is_bounded):
            yield "shape", before, after
    elif SYMBOL.sub("n", before) != SYMBOL.sub("n", after):
        yield "shape", before, after


def _has_unstated_bounds(pairs: Correspondence) -> bool:
    return "size bounds" in pairs.old.graph.unstated | pairs.new.graph.unstated


def _with_ranges(tensor: Tensor, side: Side, crosses_backend: bool, other: Tensor) -> str:
    """An input's shape. A symbol's name differs between two exports, but its range does not."""
    shape = tensor.shape or ()
    if not any(isinstance(size, str) for size in shape):
        return f"up to {shape_text(shape)}" if tensor.is_bounded else shape_text(shape)
    if not crosses_backend:
        ranges = {symbol.name: symbol.range_text for symbol in side.graph.symbols}
        return SYMBOL.sub(lambda name: ranges.get(name[0], "n"), shape_text(shape))
    # A .pte holds only the largest shape. Where a size has no limit, that is the example's.
    limits = {symbol.name: symbol.high for symbol in side.graph.symbols if symbol.high is not None}
    largest = (substitute(size, limits) for size in shape)
    sizes = zip_longest(largest, (other.shape or ())[: len(shape)], fillvalue="?")
    return (
        f"up to {shape_text(ours if isinstance(ours, int) else theirs for ours, theirs in sizes)}"
    )


def _compare_ends(ledger: Ledger, wiring: WiringCheck) -> None:
    """Methods, inputs and outputs."""
    pairs = ledger.pairs
    for old, new in pairs.methods:
        ledger.add("method", "equal", old, new)
    for side in (pairs.old, pairs.new):
        is_new = side is pairs.new
        for tensor in side.tensors:
            if tensor.role == "input" and tensor.id not in side.partner:
                text, near = f"input {tensor_text(tensor)}", neighbours(pairs.old)
                ledger.add_change(
                    "input", one_sided(tensor, tensor.name, text, "input", is_new, near)
                )
        for method in side.graph.methods:
            if method not in side.methods:
                change = Change("op", "added", method, "", "", "", "", "a method", gist="method")
                if not is_new:
                    change = replace(change, aspect="removed", old="a method", new="")
                ledger.add_on(side, "method", "different", method, change=change)
    for name, first, second in pairs.outputs():
        if first and second and first.operand and second.operand:
            ledger.add("output", "equal", name, name)
            wiring.compare_end(name, first.operand, second.operand)
            _compare_output_dtypes(name, first, second, ledger)
        elif first and second and not (first.operand or second.operand):
            ledger.add("output", "equal", name, name)
        else:
            is_new = second is not None and (first is None or second.operand is not None)
            side, output = (pairs.new, second) if is_new else (pairs.old, first)
            one_sided_output = None
            if output and output.operand:
                tensor = side.graph.tensor[output.operand.tensor]
                text = f"{tensor.name} {tensor_text(tensor)}"
                one_sided_output = one_sided(
                    tensor, name, text, "output", is_new, neighbours(pairs.old)
                )
            ledger.add_on(side, "output", "different", name, change=one_sided_output)
    for old, new in pairs.methods if pairs.crosses_backend else ():
        states = state_updates(pairs.old.views, old), state_updates(pairs.new.views, new)
        if (
            len(states[0]) != len(states[1])
            and is_fully_described(pairs.old)
            and is_fully_described(pairs.new)
        ):
            before, after = (counted(len(each), "tensor") + " of state" for each in states)
            ledger.add_change(
                "input", Change("tensor", "shape", "state", "", "", "", before, after)
            )
        inputs = (
            state_updates(pairs.old.views, old, "input"),
            state_updates(pairs.new.views, new, "input"),
        )
        for ours, theirs in (*zip(*states, strict=False), *zip(*inputs, strict=False)):
            if (ours[0].id, theirs[0].id) in pairs.tensors:
                _compare_update(ours, theirs, ledger, wiring)


def _compare_update(
    ours: tuple[Tensor, Operand | None],
    theirs: tuple[Tensor, Operand | None],
    ledger: Ledger,
    wiring: WiringCheck,
) -> None:
    """Of a state or an input that is written to."""
    (old, old_update), (new, new_update), pairs = ours, theirs, ledger.pairs
    program, tensor = (pairs.new, new) if pairs.old.graph.is_backend_form else (pairs.old, old)
    is_in_part = program.views.overwritten.get(tensor.id, False)
    is_described = is_fully_described(pairs.old) and is_fully_described(pairs.new)
    if old_update and new_update:
        wiring.compare_end(f"the next {old.name}", old_update, new_update)
    elif (old_update or new_update) and (is_in_part or not is_described):
        ledger.add("value", "hidden", old.id, new.id, "We cannot follow what is written to {}.")
    elif old_update or new_update or is_in_part:
        is_written = (bool(update) or (is_in_part and t is tensor) for t, update in (ours, theirs))
        before, after = ("it written to" if each else "it unchanged" for each in is_written)
        ledger.add_change("input", change_of("inputs", old, new, before, after))


def _compare_output_dtypes(name: str, old: Output, new: Output, ledger: Ledger) -> None:
    """A cast that loses nothing is seen through, but an application reads an output's bytes."""
    graphs = ledger.pairs.old.graph, ledger.pairs.new.graph
    before, after = graphs[0].tensor[old.tensor or ""], graphs[1].tensor[new.tensor or ""]
    is_stored = any(out.operand and out.operand.encoding for out in (old, new))
    is_quantized_end = is_stored and is_real(before.dtype) != is_real(after.dtype)
    is_known = None not in (before.dtype, after.dtype, before.shape, after.shape)
    is_file = "file" in (graphs[0].stage, graphs[1].stage)
    if is_file and is_known and before.dtype != after.dtype and not is_quantized_end:
        change = change_of("dtype", before, after, str(before.dtype), str(after.dtype))
        ledger.add("output", "different", name, name, change=change)
