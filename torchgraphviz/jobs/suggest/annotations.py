"""Edits the annotations that a PT2E quantizer has left on a graph, one whole op at a time.

A backend runs an op either on integers or on floats. Given a mix, it may compute nonsense without
a word. So an op's inputs and result change together, and so does an activation fused with it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule, Node
from torchao.quantization import pt2e
from torchao.quantization.pt2e.prepare import (
    _get_edge_or_node_to_group_id,
    _get_edge_or_node_to_qspec,
)
from torchao.quantization.pt2e.quantizer import (
    FixedQParamsQuantizationSpec,
    QuantizationSpec,
    SharedQuantizationSpec,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from torchgraphviz.dialects.tosa import ARM_MARK
from torchgraphviz.errors import OptionError
from torchgraphviz.ir.families import HAS_WEIGHTS, KEEPS_VALUES
from torchgraphviz.jobs.suggest.changes import PlanChange
from torchgraphviz.jobs.suggest.naming import family_of, holds_integers

Key: TypeAlias = Node | tuple[Node, Node]
"""What has a spec: a node's result, or a node as another reads it."""
_DROPPED_IF_IDLE = ("copy", "cast", "dropout", "expand", "repeat")
_OBSERVERS = {"minmax": pt2e.MinMaxObserver, "histogram": pt2e.HistogramObserver}
_SIGNED_16 = {"dtype": torch.int16, "quant_min": -32767, "quant_max": 32767}
_UNSIGNED_16 = {"dtype": torch.int32, "quant_min": 0, "quant_max": 65535}


class Annotations:
    """An op is known by its first node, which the methods call `op`."""

    def __init__(self, model: GraphModule) -> None:
        self._model = model
        given = _get_edge_or_node_to_qspec(model)
        self._specs: dict[Key, Any] = {key: s for key, s in given.items() if s is not None}
        self.op_of: dict[Node, Node] = {}
        """The op that each quantized node belongs to."""
        self._keys: dict[Node, list[Key]] = defaultdict(list)
        for key in self._specs:
            node = key if isinstance(key, Node) else key[1]
            if node not in self.op_of:
                self.op_of[node] = self._fused_into(node) or node
            self._keys[self.op_of[node]].append(key)

    def takes(self, op: Node, action: str) -> bool:
        """Whether the action has anything to change in the op."""
        specs = [self._specs[self._root(key)] for key in self._activations(op)]
        if action == "dynamic":
            has_weight = family_of(op) == "linear" and (op.args[1], op) in self._specs
            return has_weight and any(map(is_observed, specs))
        return action == "float" or any(map(is_observed, specs))

    def leader(self, op: Node) -> Node | None:
        """The op whose scale this one merely passes on, as a reshape does."""
        sources = op.all_input_nodes
        if family_of(op) not in KEEPS_VALUES or not sources or sources[0] not in self._specs:
            return None
        root = self._root(sources[0])
        is_shared = all(self._root(key) == root for key in self._keys[op])
        return self.op_of[sources[0]] if is_shared else None

    def change_precision(self, actions: Mapping[Node, str], is_qualcomm: bool) -> None:
        """Makes these ops dynamic, 16-bit or float."""
        actions = dict(actions)
        for op in self._keys:
            if op not in actions and (leader := self.leader(op)) in actions:
                actions[op] = "int16" if actions[leader] == "int16" else "float"
        if is_qualcomm:
            widened_ops = [op for op, action in actions.items() if action == "int16"]
            dropped = (dropped for op in widened_ops for dropped in self._dropped_before(op))
            actions = dict.fromkeys(dropped, "int16") | actions
        edited: dict[Key, Any] = {}
        for op, action in actions.items():
            edited |= self._edited(op, action, is_qualcomm)
        # A changed op leaves each set that shares a scale, and may take the set's only real spec
        # with it. So in each part of such a set the first gets one, and the rest point to that.
        roots = {key: self._root(key) for key in self._specs}
        split = {roots[key] for key in edited}
        firsts: dict[tuple[Key, bool], Key] = {}
        for key, root in roots.items():
            spec = edited.get(key, self._specs[root])
            if root in split and spec is not None:
                first = firsts.setdefault((root, key in edited), key)
                edited[key] = spec if first == key else SharedQuantizationSpec(first)
        self._write(edited)
        for node, op in self.op_of.items():
            if actions.get(op) == "float" and ARM_MARK in (custom := node.meta.get("custom", {})):
                node.meta["custom"] = custom | {ARM_MARK: {"quantized": False}}

    def change_ranges(
        self, observers: Mapping[Node, PlanChange], ranges: Mapping[Node, PlanChange]
    ) -> None:
        """A scale is changed for all that share it. Where pinned ranges meet, it covers both."""
        groups = _get_edge_or_node_to_group_id(_get_edge_or_node_to_qspec(self._model))
        edits: dict[int, Callable[[Any], Any]] = {}
        for op, change in observers.items():
            for key in self._activations(op):
                edits[groups[key]] = partial(observed_by, name=change.observer)
        pins: dict[int, list[float]] = defaultdict(list)
        for op, change in ranges.items():
            for key in self._activations(op):
                if ends := change.output if isinstance(key, Node) else change.input:
                    pins[groups[key]] += ends
        edits |= {g: partial(pinned, low=min(ends), high=max(ends)) for g, ends in pins.items()}
        chosen = {key: s for key, s in self._specs.items() if groups[key] in edits}
        self._write({key: edits[groups[key]](s) for key, s in chosen.items() if is_observed(s)})

    def _dropped_before(self, op: Node) -> Iterator[Node]:
        """The ops right before it that change nothing, such as an `expand` to the same shape.

        Qualcomm's passes drop these, and with them a requantize of their result. The op would then
        read 8 bits and write 16, and leave the delegate. So the requantize has to come earlier.
        """
        for source in op.all_input_nodes:
            if self.op_of.get(source) is not source or family_of(source) not in _DROPPED_IF_IDLE:
                continue
            before, after = (n.meta.get("val") for n in (source.all_input_nodes[0], source))
            if str(getattr(before, "shape", None)) == str(getattr(after, "shape", "")):
                yield source
                yield from self._dropped_before(source)

    def _edited(self, op: Node, action: str, is_qualcomm: bool) -> dict[Key, Any]:
        if action == "int16":
            specs = {key: self._specs[self._root(key)] for key in self._activations(op)}
            # Qualcomm's 16-bit activations are unsigned, but for a product's second operand.
            signed = (op.args[-1], op) if family_of(op) == "matmul" else None
            return {
                key: widened(spec, is_unsigned=is_qualcomm and key != signed)
                for key, spec in specs.items()
            }
        edited: dict[Key, Any] = dict.fromkeys(self._keys[op])
        if action == "dynamic":
            # The bias stays in float, as there is no longer an input scale to derive its own from.
            for source, edit in zip(op.all_input_nodes, (dynamic, per_channel), strict=False):
                edited[source, op] = edit(self._specs[self._root((source, op))])
        return edited

    def _fused_into(self, node: Node) -> Node | None:
        """The op that it ends, if a quantizer has left the tensor between the two in float."""
        source = next(iter(node.all_input_nodes), None)
        if source not in self.op_of or source in self._specs or (source, node) in self._specs:
            return None
        if holds_integers(source):  # A comparison's result has no spec, and ends its op.
            return None
        return (
            self.op_of[source] if len(source.users) == 1 or family_of(node) == "getitem" else None
        )

    def _activations(self, op: Node) -> Iterator[Key]:
        """The op's keys, less its weights and biases unless they share a scale with the rest."""
        keys = self._keys.get(op, [])
        roots = {self._root(key) for key in keys if isinstance(key, Node) or not _is_weight(*key)}
        return (key for key in keys if self._root(key) in roots)

    def _root(self, key: Key) -> Key:
        while isinstance(spec := self._specs[key], SharedQuantizationSpec):
            key = spec.edge_or_node
        return key

    def _write(self, specs: Mapping[Key, Any]) -> None:
        """Annotations are replaced, not changed, since nodes may have one in common."""
        for key, spec in specs.items():
            node = key if isinstance(key, Node) else key[1]
            annotation = node.meta[Q_ANNOTATION_KEY]
            if isinstance(key, Node):
                node.meta[Q_ANNOTATION_KEY] = replace(annotation, output_qspec=spec)
            else:
                inputs = annotation.input_qspec_map | {key[0]: spec}
                inputs = {source: spec for source, spec in inputs.items() if spec is not None}
                node.meta[Q_ANNOTATION_KEY] = replace(annotation, input_qspec_map=inputs)
        # Training's fusion of a convolution with its batch norm fails on an empty annotation.
        for node in {key if isinstance(key, Node) else key[1] for key in specs}:
            annotation = node.meta[Q_ANNOTATION_KEY]
            if not annotation.input_qspec_map and annotation.output_qspec is None:
                del node.meta[Q_ANNOTATION_KEY]


def _is_weight(source: Node, reader: Node) -> bool:
    family = family_of(reader)
    if family in HAS_WEIGHTS:
        return source is not reader.args[0]
    return family in ("matmul", "embedding") and source.op == "get_attr"


def is_observed(spec: Any) -> bool:
    """Whether calibration chooses its one scale. A backend may insist on a fixed or derived one."""
    schemes = (torch.per_tensor_affine, torch.per_tensor_symmetric, None)
    if not isinstance(spec, QuantizationSpec) or spec.dtype.is_floating_point:
        return False
    return spec.qscheme in schemes and not spec.is_dynamic


def observed_by(spec: Any, name: Any) -> Any:
    return replace(spec, observer_or_fake_quant_ctr=_constructor(_OBSERVERS[name], spec))


def pinned(spec: Any, low: float, high: float) -> Any:
    """The spec, with the scale and zero point that calibration would choose for just this range."""
    qmin, qmax = _limits(spec)
    scheme = spec.qscheme or torch.per_tensor_affine
    grid = {"dtype": spec.dtype, "quant_min": qmin, "quant_max": qmax, "qscheme": scheme}
    observer = pt2e.MinMaxObserver(**grid)
    observer(torch.tensor([low, high], dtype=torch.float32))
    scale, zero_point = observer.calculate_qparams()
    return FixedQParamsQuantizationSpec(scale=float(scale), zero_point=int(zero_point), **grid)


def dynamic(spec: Any) -> Any:
    return QuantizationSpec(
        dtype=torch.int8,
        quant_min=-128,
        quant_max=127,
        qscheme=torch.per_tensor_affine,
        is_dynamic=True,
        observer_or_fake_quant_ctr=_constructor(pt2e.PlaceholderObserver, spec),
    )


def per_channel(spec: Any) -> Any:
    """XNNPACK has no dynamic linear for a weight with one scale."""
    if not is_observed(spec):
        return spec
    observer = _constructor(pt2e.PerChannelMinMaxObserver, spec)
    return replace(
        spec, qscheme=torch.per_channel_symmetric, ch_axis=0, observer_or_fake_quant_ctr=observer
    )


def widened(spec: Any, is_unsigned: bool) -> Any:
    """With 16 bits, there is no need to clip."""
    is_fixed = isinstance(spec, FixedQParamsQuantizationSpec)
    if not (is_fixed or is_observed(spec)):
        return spec
    qmin, qmax = _limits(spec)
    if qmax - qmin > 255:
        return spec  # It has more than 8 bits already.
    grid: Any = _UNSIGNED_16 if is_unsigned else _SIGNED_16
    if is_fixed and is_unsigned:
        zero_point = (spec.zero_point - qmin) * 256
        return replace(spec, scale=spec.scale / 256, zero_point=zero_point, **grid)
    if is_fixed:
        steps = max(spec.zero_point - qmin, qmax + 1 - spec.zero_point)
        return replace(spec, scale=spec.scale * steps / 32768, zero_point=0, **grid)
    return replace(
        spec,
        qscheme=spec.qscheme if is_unsigned else torch.per_tensor_symmetric,
        observer_or_fake_quant_ctr=_constructor(pt2e.MinMaxObserver, spec, finer=256),
        **grid,
    )


def _limits(spec: Any) -> tuple[int, int]:
    if spec.quant_min is None or spec.quant_max is None:
        return torch.iinfo(spec.dtype).min, torch.iinfo(spec.dtype).max
    return spec.quant_min, spec.quant_max


def _constructor(observer: Any, spec: Any, finer: int = 1) -> Any:
    """Keeps the least scale that the quantizer allows, as its backend may depend on that."""
    original = spec.observer_or_fake_quant_ctr()
    if isinstance(original, pt2e.FakeQuantizeBase):
        raise OptionError(
            "The quantizer is set up for training, and the plan would replace a fake quantizer "
            "with an observer. Use only the actions range and float, or set is_qat=False."
        )
    eps = getattr(original, "eps", None)
    return observer.with_args() if eps is None else observer.with_args(eps=float(eps) / finer)
