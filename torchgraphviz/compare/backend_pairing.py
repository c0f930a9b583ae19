"""Pairs the steps of a program with those of a backend's own form of it, such as a .pte.

Such a form has no modules or source lines, so only the wiring says which op is which, with all
views seen through. Pairs go forward from the inputs while two steps do the same to the same
tensors, and then backward from each pair and each output. A weight's numbers only choose among
layers that fit equally well, or find the way again after a difference. What lowering has split up
stays unpaired, as an island. No pair is trusted here: `trust.py` decides that.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from torchgraphviz.compare.arguments import is_same_setting, settings
from torchgraphviz.compare.pairing import Correspondence, correspondence, paired_inputs_of
from torchgraphviz.compare.steps import (
    Island,
    Link,
    Reading,
    Step,
    grouped,
    layer_weight,
    link_between,
    number_of,
    step_of,
)
from torchgraphviz.compare.views import Views, is_fixed, literals
from torchgraphviz.compare.writes import updates_of
from torchgraphviz.dialects import backend_defining
from torchgraphviz.ir import Graph, Op, Operand, Tensor, element_count, id_order
from torchgraphviz.ir.dtypes import rounded_to
from torchgraphviz.ir.families import CONVOLUTIONS, LAYERS
from torchgraphviz.ir.weights import norm_after

_FEW_READERS = 16
"""So many readers of one tensor are each tried against each. More would take quadratic time."""


class _Steps:
    """The steps of one graph other than its views, and which of them are still unpaired."""

    def __init__(self, views: Views, methods: Collection[str]) -> None:
        self.views = views
        self.graph = views.graph
        self._methods = list(methods)
        ops = (op for op in self.graph.ops if op.id in views.needed and not views.is_view(op))
        steps = [step_of(op, self.graph) for op in ops if self.graph.method_of(op) in methods]
        self.unpaired = {step.op.id: step for step in steps}
        self._makers = {id: step for step in steps for id in step.results}
        self._readers = grouped((id, step) for step in steps for id in set(self.sources(step)))
        self._fingerprints: dict[Step, Hashable] = {}
        self._layers = grouped((self.fingerprint(step), step) for step in steps)
        self._readers_by_traits: dict[str, dict[Hashable, list[Step]]] = {}

    def method_number(self, item: Op | Tensor) -> int:
        return self._methods.index(self.graph.method_of(item))

    def sources(self, step: Step) -> list[str]:
        return [self.views.source(operand.tensor) for operand in step.operands]

    def maker(self, operand: Operand) -> Step | None:
        return self._makers.get(self.views.source(operand.tensor))

    def readers(self, id: str) -> list[Step]:
        return [step for step in self._readers.get(id, ()) if step.op.id in self.unpaired]

    def has_many_readers(self, id: str) -> bool:
        return len(self._readers.get(id, ())) > _FEW_READERS

    def readers_with(self, id: str, traits: Hashable) -> list[Step]:
        if id not in self._readers_by_traits:
            self._readers_by_traits[id] = grouped(
                (self.traits(step), step) for step in self._readers[id]
            )
        alike = self._readers_by_traits[id].get(traits, ())
        return [step for step in alike if step.op.id in self.unpaired]

    def traits(self, step: Step) -> Hashable:
        """What tells a tensor's readers apart: their work, weights, numbers and slices of it."""
        numbers = (number_of(given, self.views) for given in step.inputs)
        varying = (
            operand for operand in step.operands if not self.views.source_of(operand).is_static
        )
        return (
            step.family,
            self.fingerprint(step),
            tuple(f"{x:.6g}" for x in numbers if x is not None),  # A file has them as float32.
            tuple(map(self.views.picked, varying)),
        )

    def next_after(self, step: Step) -> Step | None:
        """The step that alone reads this one's result."""
        readers = self._readers.get(step.results[0], []) if step.results else []
        is_alone = len(readers) == 1 and step.results[0] not in self.graph.returned
        return readers[0] if is_alone and readers[0].op.id in self.unpaired else None

    def weight(self, step: Step) -> Tensor | None:
        return layer_weight(step.op, self.views)

    def has_unpaired_layer(self, fingerprint: Hashable) -> bool:
        return any(step.op.id in self.unpaired for step in self._layers.get(fingerprint, ()))

    def take_unpaired_before(self, operand: Operand) -> tuple[Op, ...]:
        """The unpaired ops that lead to the operand, in order. Each is given out once."""
        steps, operands = [], [operand]
        while operands:
            step = self.maker(operands.pop())
            if step and self.unpaired.pop(step.op.id, None):
                steps.append(step)
                operands += step.operands
        return tuple(sorted((step.op for step in steps), key=lambda op: id_order(op.id)))

    def loose_weights(self, paired: Collection[str]) -> Iterator[tuple[Hashable, str]]:
        """Those that only unpaired steps read, each after what its values are known by."""
        for id in dict.fromkeys(id for step in self.unpaired.values() for id in self.sources(step)):
            tensor = self.graph.tensor[id]
            if tensor.is_static and id not in paired and (stats := tensor.stats):
                count = element_count(tensor.shape)
                yield (self.method_number(tensor), count, stats.low, stats.high), id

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
        self._ends: list[tuple[Operand, Operand]] = []
        self._pending: deque[tuple[Operand, Operand]] = deque()
        sizes = {symbol.name: symbol.high for symbol in old.symbols if symbol.high is not None}
        for first, second in methods.items():
            inputs = old.inputs_of(first), new.inputs_of(second)
            by_position = zip(
                *([tensor.id for tensor in tensors] for tensors in inputs), strict=False
            )
            for ids in by_position if new.stage == "file" else _named_inputs(*inputs):
                self._pair(*ids)
                axes = zip(
                    old.tensor[ids[0]].shape or (), new.tensor[ids[1]].shape or (), strict=False
                )
                sizes |= {a: b for a, b in axes if isinstance(a, str) and isinstance(b, int)}
        self._old = _Steps(Views(old, True, sizes), methods)
        self._new = _Steps(Views(new, True), methods.values())
        for first, second in methods.items():
            self._pair_ends(first, second)
        self._spread()
        for label in self._labels_to_start_again():
            self._start_again(label)
        self._pair_twins()
        self._pair_loose_weights()

    def result(self) -> Correspondence:
        islands = list(self._islands())
        views = self._old.views, self._new.views
        return correspondence(*views, self._methods, self._links, self._tensors, islands)

    def _islands(self) -> Iterator[Island]:
        """Each ends where a link or an output reads it, and those two tensors become a pair."""
        links = sorted(self._links, key=lambda link: id_order(link.old.op.id))
        is_file = self._new.graph.stage == "file" and not self._old.graph.is_backend_form
        linked = {id for link in links for id in link.old.results} & self._partner.keys()
        results = {self._partner[id] for id in linked}
        for old, new in [*(pair for link in links for pair in link.operands), *self._ends]:
            first, second = self._old.views.source_of(old), self._new.views.source_of(new)
            is_open = (first.role == "activation" and first.id not in linked) or (
                second.role == "activation" and second.id not in results
            )
            # A file has a new tensor where the program has written into its old one.
            is_kept = first.id not in self._old.views.overwritten
            has_one_size = self._old.views.count(first.id) == self._new.views.count(second.id)
            if (
                is_file
                and is_open
                and is_kept
                and has_one_size
                and not (first.is_stored or second.is_stored)
            ):
                self._pair(first.id, second.id)
            island = Island(
                self._old.take_unpaired_before(old), self._new.take_unpaired_before(new)
            )
            if island.old or island.new:
                yield island
        rest = (
            tuple(step.op for step in side.unpaired.values()) for side in (self._old, self._new)
        )
        if any(island := Island(*rest)):
            yield island

    def _pair_loose_weights(self) -> None:
        """The pieces of an op read the same stored values as the whole."""
        paired_new = {new for _, new in self._tensors}
        news = grouped(self._new.loose_weights(paired_new))
        for key, ids in grouped(self._old.loose_weights(self._partner)).items():
            if len(ids) == len(news.get(key, ())) or len(ids) == 1:
                for index, new_id in enumerate(news.get(key, ())):
                    self._pair(ids[index % len(ids)], new_id)

    def _pair(self, old: str, new: str) -> None:
        self._tensors[old, new] = None
        self._partner.setdefault(old, new)

    def _pair_ends(self, first: str, second: str) -> None:
        """The outputs, and the states, which a file has in the program's order."""
        outputs = self._old.graph.outputs_of(first), self._new.graph.outputs_of(second)
        ends = [(a.operand, b.operand) for a, b in zip(*outputs, strict=False)]
        for role in ("state", "input"):
            before = updates_of(self._old.views, first, role)
            after = updates_of(self._new.views, second, role)
            if len(before) != len(after):
                continue
            for old, new in zip(before, after, strict=True):
                if role == "state":
                    self._pair(old.tensor.id, new.tensor.id)
                ends.append((old.value, new.value))
        both = [(old, new) for old, new in ends if old and new]
        self._ends += both
        self._pending += both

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
        source, links = self._partner[varying[0]], []
        if self._new.has_many_readers(source):
            alike = self._new.readers_with(source, self._old.traits(old))
            if len(alike) > _FEW_READERS and not takes_first:
                return  # What reads their results will tell them apart.
            links = list(filter(self._has_equal_settings, self._possible_links(old, alike)))
        if not links:
            links = self._possible_links(old, self._new.readers(source))
        for is_better in (
            self._has_equal_weights,
            self._has_equal_settings,
            self._reads_equal_parts,
        ):
            if len(links) > 1:
                links = list(filter(is_better, links)) or links
        if len(links) == 1 or (links and takes_first and self._reads_equal_parts(links[0])):
            self._add(links[0])

    def _possible_links(self, old: Step, readers: list[Step]) -> list[Link]:
        links = (self._as_one_op(old, new) for new in readers)
        return [link for link in links if link and self._reads_partners(link)]

    def _go_backward(self, old_operand: Operand, new_operand: Operand) -> None:
        old_source = self._old.views.source_of(old_operand)
        new_source = self._new.views.source_of(new_operand)
        if is_fixed(old_source) and is_fixed(new_source):
            self._pair(old_source.id, new_source.id)
        old, new = self._old.maker(old_operand), self._new.maker(new_operand)
        while old and new and old.op.id in self._old.unpaired and new.op.id in self._new.unpaired:
            link = self._as_one_op(old, new)
            if link and old_source.id in link.old.results:
                self._add(link)
            # What the backend has fused ends in one of these, and starts further up.
            is_fusable = old.family in ("clamp", "batch_norm")
            old = self._old.maker(old.operands[0]) if is_fusable and old.operands else None

    def _labels_to_start_again(self) -> Iterator[Callable[[_Steps, Step], Hashable]]:
        def by_sizes(side: _Steps, step: Step) -> Hashable:
            weight = side.weight(step)
            if weight is None:
                return None
            return side.views.count(weight.id), side.views.count(step.results[0])

        if self._new.graph.stage == "wrappers":
            yield lambda side, step: step.op.name  # QNN names an op after its node.
        yield _Steps.fingerprint
        yield by_sizes
        if self._old.graph.is_backend_form:
            yield lambda side, step: (step.op.target, repr(literals(step.op)))

    def _start_again(self, label: Callable[[_Steps, Step], Hashable]) -> None:
        """Pairs the steps that are left, in order, where each side has equally many of a label."""
        olds, news = (
            grouped(
                ((side.method_number(step.op), label(side, step)), step)
                for step in side.unpaired.values()
            )
            for side in (self._old, self._new)
        )
        for key, steps in olds.items():
            if key[1] and len(steps) == len(news.get(key, ())):
                for old, new in zip(steps, news[key], strict=True):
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
        # An op that takes fewer tensors is only the first piece, as a product without its bias is.
        if len(link.new.inputs) >= len(link.old.inputs) or link.new.op.spec.is_kernel:
            for pair in zip(link.old.results, link.new.results, strict=False):
                self._pair(*pair)
        if len(link.new.inputs) == len(link.old.inputs) or link.old.family != "concat":
            self._pending += link.operands

    def _as_one_op(self, old: Step, new: Step, is_known: bool = False) -> Link | None:
        """None unless `new` could be `old`, with whatever its backend fuses into it."""
        # Some backends run a linear or a batch norm as a convolution.
        is_convolution = new.op.spec.is_kernel and new.op.family == "convolution"
        is_known = is_known and old.op.family in LAYERS and new.op.family in LAYERS
        if old.family == "batch_norm" and is_convolution and self._is_one_for_each_channel(new):
            link = Link(old, new, (Reading(old.inputs[0], new.inputs[0]),), norm=old.op)
            return self._with_activation(link)
        if (old.family, new.family) == (
            "embedding",
            "gather",
        ) and self._new.graph.stage == "wrappers":
            # QNN's Gather takes the table first, and then the indices.
            return link_between(old, replace(new, inputs=new.inputs[::-1]))
        if old.family != new.family and not (
            is_known or (is_convolution and self._is_twin(old, new))
        ):
            return None
        if self._has_other_twin(old, new):
            return None
        link = link_between(old, new)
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
        is_stated = backend_defining(link.new.op).as_aten is not None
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

    def _is_one_for_each_channel(self, step: Step) -> bool:
        weight = self._new.weight(step)
        return weight is not None and element_count(weight.shape) == step.op.arguments.get("groups")

    def _is_twin(self, old: Step, new: Step) -> bool:
        fingerprint = self._old.fingerprint(old)
        return fingerprint is not None and fingerprint == self._new.fingerprint(new)

    def _has_other_twin(self, old: Step, new: Step) -> bool:
        """Whether one of two layers has its very weights elsewhere, as when a layer was put in."""
        before, after = self._old.fingerprint(old), self._new.fingerprint(new)
        if before is None or after is None or before == after:
            return False
        return self._new.has_unpaired_layer(before) or self._old.has_unpaired_layer(after)

    def _has_equal_weights(self, link: Link) -> bool:
        return self._is_twin(link.old, link.new)

    def _has_equal_settings(self, link: Link) -> bool:
        old, new = settings(link.old.op, self._old.graph), settings(link.new.op, self._new.graph)
        # A backend may have moved the channels, and with them the axes that an op works along.
        names = (old.keys() & new.keys()) - ({"dim"} if link.new.op.spec.is_kernel else set())
        values = [(old[name], new[name]) for name in names]
        for first, second in link.readings:
            if first and second:
                values.append(
                    (number_of(first, self._old.views), number_of(second, self._new.views))
                )
        return all(is_same_setting(before, after) for before, after in values)

    def _reads_equal_parts(self, link: Link) -> bool:
        old_views, new_views = self._old.views, self._new.views
        parts = ((old_views.picked(old), new_views.picked(new)) for old, new in link.operands)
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


def _joined(first: Step, second: Step) -> Step:
    return replace(first, ops=first.ops + second.ops, results=second.results)


def _named_inputs(program: Sequence[Tensor], wrappers: Sequence[Tensor]) -> list[tuple[str, str]]:
    """QNN calls the input `x` such as `input_0_x`, and lists it only where it is first read."""
    renamed = [
        replace(tensor, name=re.sub(r"^input_\d+_|@\d+$", "", tensor.name)) for tensor in wrappers
    ]
    return paired_inputs_of(program, renamed)
