"""Pairs the steps of a program with those of a backend's own form of it, such as a .pte.

Such a form has no modules or source lines, so only the wiring says which op is which, with all
views seen through. Pairs go forward from the inputs while two steps do the same to the same
tensors, and then backward from each pair and each output. A weight's numbers only choose among
layers that fit equally well, or find the way again after a difference. No pair is trusted: the
ledger checks the wiring of each.
"""

import ast
import re
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from torchgraphviz.compare.pairing import Correspondence, correspondence, paired_inputs_of
from torchgraphviz.compare.steps import (
    Link,
    Number,
    Reading,
    Step,
    grouped,
    is_same_setting,
    link_between,
    settings,
    step_of,
)
from torchgraphviz.compare.views import REARRANGEMENTS, Views, literals, state_updates
from torchgraphviz.dialects import backend_named
from torchgraphviz.dialects.lowering import pieces_of
from torchgraphviz.ir import Graph, Op, Operand, Tensor, element_count, id_order
from torchgraphviz.ir.dtypes import rounded_to
from torchgraphviz.ir.families import CONVOLUTIONS, LAYERS
from torchgraphviz.ir.weights import norm_after

_MOST_PIECES = 24


class _Steps:
    """The steps of one graph other than its views, and which of them are still unpaired."""

    def __init__(self, views: Views, methods: Collection[str]) -> None:
        self.views, self.graph = views, views.graph
        ops = (op for op in self.graph.ops if op.id in views.needed and not views.is_view(op))
        steps = [step_of(op, self.graph) for op in ops if self.graph.method_of(op) in methods]
        self.unpaired = {step.op.id: step for step in steps}
        self._makers = {id: step for step in steps for id in step.results}
        self._readers = grouped((id, step) for step in steps for id in set(self.sources(step)))
        self._fingerprints: dict[Step, Hashable] = {}

    def sources(self, step: Step) -> list[str]:
        return [self.views.source(operand.tensor) for operand in step.operands]

    def maker(self, operand: Operand) -> Step | None:
        return self._makers.get(self.views.source(operand.tensor))

    def readers(self, id: str) -> list[Step]:
        return [step for step in self._readers.get(id, ()) if step.op.id in self.unpaired]

    def next_after(self, step: Step) -> Step | None:
        """The step that alone reads this one's result."""
        readers = self._readers.get(step.results[0], []) if step.results else []
        is_alone = len(readers) == 1 and step.results[0] not in self.graph.returned
        return readers[0] if is_alone and readers[0].op.id in self.unpaired else None

    def weight(self, step: Step) -> Tensor | None:
        """That of a layer, if it is stored."""
        operand = step.op.operand("weight") if step.op.family in LAYERS else None
        tensor = self.graph.tensor[self.views.source(operand.tensor)] if operand else None
        return tensor if tensor and tensor.is_stored else None

    def fingerprint(self, step: Step) -> Hashable:
        """A few numbers of a layer's weight that no backend's layout changes."""
        if step not in self._fingerprints:
            weight = self.weight(step)
            numbers: Hashable = None
            scales = weight.encodings[0].scales if weight and weight.encodings else None
            if scales is not None and len(scales) > 1:
                numbers = rounded_to(scales[:64], "bfloat16").tobytes()
            elif weight and (values := weight.load()) is not None and values.size:
                numbers = float(values.flat[0]), scales is not None and np.float32(scales[0])
            self._fingerprints[step] = numbers
        return self._fingerprints[step]


class LoweredPairing:
    """`new` is a backend's form. `old` is its program, or another such form."""

    def __init__(self, old: Graph, new: Graph, methods: Mapping[str, str]) -> None:
        self._methods = methods
        self._links: list[Link] = []
        self._tensors: dict[tuple[str, str], None] = {}
        self._partner: dict[str, str] = {}
        self._pending: deque[tuple[Operand, Operand]] = deque()
        sizes = {symbol.name: symbol.high for symbol in old.symbols if symbol.high is not None}
        for first, second in methods.items():
            inputs = old.inputs_of(first), new.inputs_of(second)
            by_position = zip(*([t.id for t in each] for each in inputs), strict=False)
            for ids in by_position if new.stage == "file" else _named_inputs(*inputs):
                self._pair(*ids)
                axes = zip(
                    old.tensor[ids[0]].shape or (), new.tensor[ids[1]].shape or (), strict=False
                )
                sizes |= {a: b for a, b in axes if isinstance(a, str) and isinstance(b, int)}
        self._old = _Steps(Views(old, True, sizes), methods)
        self._new = _Steps(Views(new, True), methods.values())
        self._layers = [
            grouped((side.fingerprint(step), step) for step in side.unpaired.values())
            for side in (self._old, self._new)
        ]
        for first, second in methods.items():
            self._pair_ends(first, second)
        self._spread()
        for label in self._labels_to_start_again():
            self._start_again(label)
        self._pair_twins()

    def result(self) -> Correspondence:
        views = self._old.views, self._new.views
        return correspondence(*views, self._methods, self._links, self._tensors)

    def _pair(self, old: str, new: str) -> None:
        self._tensors[old, new] = None
        self._partner.setdefault(old, new)

    def _pair_ends(self, first: str, second: str) -> None:
        """The outputs, and the states, which a file has in the program's order."""
        outputs = self._old.graph.outputs_of(first), self._new.graph.outputs_of(second)
        ends = [(a.operand, b.operand) for a, b in zip(*outputs, strict=False)]
        states = state_updates(self._old.views, first), state_updates(self._new.views, second)
        if len(states[0]) == len(states[1]):
            for (old, old_update), (new, new_update) in zip(*states, strict=True):
                self._pair(old.id, new.id)
                ends.append((old_update, new_update))
        inputs = (
            state_updates(self._old.views, first, "input"),
            state_updates(self._new.views, second, "input"),
        )
        ends += [(old, new) for (_, old), (_, new) in zip(*inputs, strict=False)]
        self._pending += [(old, new) for old, new in ends if old and new]

    def _spread(self) -> None:
        linked = None
        while linked != len(self._links):
            linked = len(self._links)
            for step in list(self._old.unpaired.values()):
                if step.op.id in self._old.unpaired:
                    self._go_forward(step)
            while self._pending:
                self._go_backward(*self._pending.popleft())

    def _pair_twins(self) -> None:
        """Steps that do the same to the same tensors, and that nothing later has told apart."""
        for step in list(self._old.unpaired.values()):
            if step.op.id in self._old.unpaired:
                self._go_forward(step, takes_first=True)
                if step.op.id not in self._old.unpaired:
                    self._spread()

    def _go_forward(self, old: Step, takes_first: bool = False) -> None:
        tensors = self._old.graph.tensor
        varying = [id for id in self._old.sources(old) if not tensors[id].is_static]
        if not varying or any(id not in self._partner for id in varying):
            return
        readers = self._new.readers(self._partner[varying[0]])
        links = [link for new in readers if (link := self._as_one_op(old, new))]
        if not links and pieces_of(old.op, self._old.graph):
            links = [
                link for new in self._downstream(readers) if (link := self._in_pieces(old, new))
            ]
        links = [link for link in links if self._reads_partners(link)]
        for is_better in (
            self._has_equal_weights,
            self._has_equal_settings,
            self._reads_equal_parts,
        ):
            if len(links) > 1:
                links = list(filter(is_better, links)) or links
        if len(links) == 1 or (links and takes_first and self._reads_equal_parts(links[0])):
            self._add(links[0])

    def _go_backward(self, old_operand: Operand, new_operand: Operand) -> None:
        old_source = self._old.graph.tensor[self._old.views.source(old_operand.tensor)]
        new_source = self._new.graph.tensor[self._new.views.source(new_operand.tensor)]
        if all(t.is_stored and t.role != "state" for t in (old_source, new_source)):
            self._pair(old_source.id, new_source.id)
        old, new = self._old.maker(old_operand), self._new.maker(new_operand)
        while old and new and old.op.id in self._old.unpaired and new.op.id in self._new.unpaired:
            link = self._as_one_op(old, new) or self._in_pieces(old, new)
            if link and old_source.id in link.old.results:
                self._add(link)
            # What the backend has fused ends in one of these, and starts further up.
            is_fusable = old.family in ("clamp", "batch_norm")
            old = self._old.maker(old.operands[0]) if is_fusable and old.operands else None

    def _labels_to_start_again(self) -> Iterator[Callable[[_Steps, Step], Hashable]]:
        def by_sizes(side: _Steps, step: Step) -> Hashable:
            weight = side.weight(step)
            return weight and (side.views.count(weight.id), side.views.count(step.results[0]))

        if self._new.graph.stage == "wrappers":
            yield lambda side, step: step.op.name  # QNN names an op after its node.
        yield _Steps.fingerprint
        yield by_sizes
        if self._old.graph.is_backend_form:
            yield lambda side, step: (step.op.target, repr(literals(step.op)))

    def _start_again(self, label: Callable[[_Steps, Step], Hashable]) -> None:
        """Pairs the steps that are left, in order, where each side has equally many of a label."""
        methods = self._old.graph.method_of, self._new.graph.method_of
        left = grouped(
            ((methods[1](s.op), label(self._new, s)), s) for s in self._new.unpaired.values()
        )
        olds = [
            ((self._methods[methods[0](s.op)], label(self._old, s)), s)
            for s in self._old.unpaired.values()
        ]
        for key, steps in grouped(each for each in olds if each[0][1]).items():
            if len(steps) == len(left.get(key, ())):
                for old, new in zip(steps, left[key], strict=True):
                    if link := self._as_one_op(old, new, is_known=True):
                        self._add(link)
        self._spread()

    def _add(self, link: Link) -> None:
        if link.old.op.id not in self._old.unpaired or link.new.op.id not in self._new.unpaired:
            return
        for side, step in ((self._old, link.old), (self._new, link.new)):
            for op in step.ops:
                side.unpaired.pop(op.id, None)
        self._links.append(link)
        for pair in zip(link.old.results, link.new.results, strict=False):
            self._pair(*pair)
        self._pending += link.operands

    def _as_one_op(self, old: Step, new: Step, is_known: bool = False) -> Link | None:
        """None unless `new` could be `old`, with whatever its backend fuses into it."""
        # Some backends run a linear or a batch norm as a convolution.
        is_convolution = new.op.spec.is_kernel and new.op.family == "convolution"
        is_known = is_known and old.op.family in LAYERS and new.op.family in LAYERS
        if old.family == "batch_norm" and is_convolution and self._is_one_for_each_channel(new):
            link = Link(old, new, (Reading(old.inputs[0], new.inputs[0]),), norm=old.op)
            return self._with_activation(link)
        if old.family != new.family and not (
            is_known or (is_convolution and self._is_twin(old, new))
        ):
            return None
        if self._has_other_twin(old, new):
            return None
        if old.family == "concat":
            new = self._with_inner_concats(new, len(old.inputs))
        link = link_between(old, new)
        if old.op.family == "linear" and len(old.inputs) > len(new.inputs):
            link = self._with_separate_bias(link) or link
        norm, later = self._old.next_after(old), self._new.next_after(new)
        if norm and new.op.spec.is_kernel and norm.op is norm_after(old.op, self._old.graph):
            is_kept = later and (
                later.family == "batch_norm" or self._is_one_for_each_channel(later)
            )
            if not is_kept or (self._old.next_after(norm) or norm).op.family in CONVOLUTIONS:
                link = link._replace(old=_joined(old, norm), norm=norm.op)
        return self._with_activation(link)

    def _with_activation(self, link: Link) -> Link:
        old, new = self._old.next_after(link.old), self._new.next_after(link.new)
        if not old or old.family != "clamp" or link.new.family == "clamp":
            return link
        is_stated = backend_named(link.new.op.target.partition(".")[0]).as_aten is not None
        if is_stated:
            is_fused = "bounds" in settings(link.new.op, self._new.graph)
            is_fused &= "bounds" not in settings(link.old.op, self._old.graph)
        else:
            is_fused = link.new.op.spec.is_kernel and not (new and new.family == "clamp")
        if not is_fused:
            return link
        joined = _joined(link.old, old)
        later = self._old.next_after(joined)
        if later and later.family == "clamp" and not (new and new.family == "clamp"):
            joined = _joined(joined, later)
        return link._replace(old=joined)

    def _with_separate_bias(self, link: Link) -> Link | None:
        """A linear whose input is not contiguous becomes a product and an addition."""
        adding = self._new.next_after(link.new)
        return self._in_pieces(link.old, adding) if adding else None

    def _with_inner_concats(self, step: Step, count: int) -> Step:
        """XNNPACK joins five tensors at most, and nests its joins for more."""
        while len(step.inputs) < count and step.operands:
            inner = self._new.maker(step.operands[0])
            if not inner or inner.family != "concat" or inner.op.id not in self._new.unpaired:
                break
            step = replace(step, ops=(*inner.ops, *step.ops), inputs=inner.inputs + step.inputs[1:])
        return step

    def _is_one_for_each_channel(self, step: Step) -> bool:
        weight = self._new.weight(step)
        return weight is not None and element_count(weight.shape) == step.op.arguments.get("groups")

    def _is_twin(self, old: Step, new: Step) -> bool:
        fingerprint = self._old.fingerprint(old)
        return fingerprint is not None and fingerprint == self._new.fingerprint(new)

    def _has_other_twin(self, old: Step, new: Step) -> bool:
        """Whether one of two layers has its very weights elsewhere, as when a layer was put in."""
        ours, theirs = self._old.fingerprint(old), self._new.fingerprint(new)
        if ours is None or theirs is None or ours == theirs:
            return False
        is_free = any(s.op.id in self._new.unpaired for s in self._layers[1].get(ours, ()))
        return is_free or any(
            s.op.id in self._old.unpaired for s in self._layers[0].get(theirs, ())
        )

    def _has_equal_weights(self, link: Link) -> bool:
        return self._is_twin(link.old, link.new)

    def _has_equal_settings(self, link: Link) -> bool:
        old, new = settings(link.old.op, self._old.graph), settings(link.new.op, self._new.graph)
        # A backend may have moved the channels, and with them the axes that an op works along.
        names = (old.keys() & new.keys()) - ({"dim"} if link.new.op.spec.is_kernel else set())
        return all(is_same_setting(old[name], new[name]) for name in names)

    def _reads_equal_parts(self, link: Link) -> bool:
        ours, theirs = self._old.views, self._new.views
        parts = ((ours.picked(old), theirs.picked(new)) for old, new in link.operands)
        return all(old == new or None in (old, new) for old, new in parts)

    def _reads_partners(self, link: Link) -> bool:
        """Whether both steps read the same tensors, constants aside, and give as many values."""
        for old, new in link.operands:
            ids = self._old.views.source(old.tensor), self._new.views.source(new.tensor)
            is_constant = self._old.graph.tensor[ids[0]].is_static
            if not (
                self._new.graph.tensor[ids[1]].is_static if is_constant else ids in self._tensors
            ):
                return False
        results = zip(link.old.results[:1], link.new.results[:1], strict=False)
        counts = ((self._old.views.count(a), self._new.views.count(b)) for a, b in results)
        return all(a == b or None in (a, b) for a, b in counts)

    def _downstream(self, steps: list[Step]) -> list[Step]:
        """The steps that could be the last piece of an op whose first piece is one of these."""
        reached = list(steps)
        for step in reached:
            if len(reached) < _MOST_PIECES and step.results:
                later = self._new.readers(step.results[0])
                reached += [s for s in later if s not in reached and not self._new.weight(s)]
        return reached

    def _in_pieces(self, whole: Step, last: Step) -> Link | None:
        """None unless `last` ends one of the ways in which lowering splits up `whole`."""
        for form in pieces_of(whole.op, self._old.graph):
            pieces: dict[str, Op] = {}
            readings: list[Reading] = []
            if self._fits(_parsed(form), last, whole.op, pieces, readings):
                read = {each.old.name for each in readings if isinstance(each.old, Operand)}
                if read == {operand.name for operand in whole.operands}:
                    inputs = tuple(each.new for each in readings if each.new)
                    ops = tuple(sorted(pieces.values(), key=lambda op: id_order(op.id)))
                    step = Step(ops, last.op, whole.family, inputs, last.results)
                    link = Link(whole, step, tuple(dict.fromkeys(readings)), is_decomposed=True)
                    return self._with_activation(link)
        return None

    def _fits(
        self, form: ast.Call, step: Step, whole: Op, pieces: dict[str, Op], readings: list[Reading]
    ) -> bool:
        """Whether the step is the call's outermost piece. What fits is added to the last two."""
        if step.family != ast.unparse(form.func) or len(step.inputs) != len(form.args):
            return False
        pieces[step.op.id] = step.op
        for part, given in zip(form.args, step.inputs, strict=True):
            rearranged: tuple[str, ...] = ()
            while isinstance(part, ast.Call) and ast.unparse(part.func) in REARRANGEMENTS:
                rearranged, part = (ast.unparse(part.func), *rearranged), part.args[0]
            if isinstance(part, ast.Call):
                maker = self._new.maker(given) if isinstance(given, Operand) else None
                if not maker or not self._fits(part, maker, whole, pieces, readings):
                    return False
            elif (wanted := _argument(part, whole)) is None:
                return False
            else:
                readings.append(Reading(wanted, given, rearranged))
        return True


@cache
def _parsed(form: str) -> ast.Call:
    call = ast.parse(form, mode="eval").body
    assert isinstance(call, ast.Call)
    return call


def _argument(part: ast.expr, whole: Op) -> Operand | Number | None:
    """What a leaf of a form stands for: an operand, an argument or its default, or a number."""
    name, _, default = ast.unparse(part).partition(" or ")
    if not name.isidentifier():
        return Number("other", float(name))
    operand = whole.operands[0] if name == "x" else None
    operand = operand or next((each for each in whole.operands if each.name == name), None)
    value = whole.arguments.get(name)
    if isinstance(value, int | float) or (default and not operand):
        return Number(name, value if isinstance(value, int | float) else float(default))
    return operand


def _joined(first: Step, second: Step) -> Step:
    return replace(first, ops=first.ops + second.ops, results=second.results)


def _named_inputs(program: Sequence[Tensor], wrappers: Sequence[Tensor]) -> list[tuple[str, str]]:
    """QNN calls the input `x` such as `input_0_x`, and lists it only where it is first read."""
    renamed = [replace(t, name=re.sub(r"^input_\d+_|@\d+$", "", t.name)) for t in wrappers]
    return paired_inputs_of(program, renamed)
