"""Wraps any PT2E quantizer: it annotates as ever, and then the plan's changes are made."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import Quantizer

from torchgraphviz.errors import OptionError
from torchgraphviz.jobs.suggest.annotations import Annotations
from torchgraphviz.jobs.suggest.changes import QUANTIZER_ACTIONS, PlanChange
from torchgraphviz.jobs.suggest.naming import Names, holds_integers

ADDRESS = "torchgraphviz_address"
"""The key in a node's `meta` of the fields that name its op. It lasts through conversion."""
_CHANGES = "torchgraphviz_changes"
_NEEDS = {"dynamic": "statically quantized linear", "float": "quantized op"}
_BODIES: "weakref.WeakSet[GraphModule]" = weakref.WeakSet()
"""`prepare_pt2e` calls the quantizer on the model, and then again on each loop body."""


class PlannedQuantizer(Quantizer):  # type: ignore[misc]
    def __init__(self, quantizer: Any, changes: Sequence[PlanChange]) -> None:
        if not isinstance(quantizer, Quantizer):
            raise OptionError(
                "The quantizer must be a torchao PT2E Quantizer, such as XNNPACKQuantizer(), or "
                f"a config for quantize_, not {type(quantizer).__name__}."
            )
        for position, change in enumerate(changes):
            if change.action not in QUANTIZER_ACTIONS:
                raise change.error(
                    position, f"has the action {change.action}, which is only for quantize_."
                )
        self.quantizer = quantizer
        self.changes = tuple(changes)

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """XNNPACK's turns the 0 of an integer `arange + 0` into a float. This undoes that."""
        integers = {
            node: (node.target, node.args) for node in model.graph.nodes if holds_integers(node)
        }
        transformed: GraphModule = self.quantizer.transform_for_annotation(model)
        for node in [node for node in transformed.graph.nodes if node in integers]:
            target, arguments = integers[node]
            # Qualcomm's swaps in the overload that takes a tensor, which then needs its tensor.
            if node.target != target:
                continue
            for place, (old, new) in enumerate(zip(arguments, node.args, strict=False)):
                if isinstance(old, int) and isinstance(new, Node) and not holds_integers(new):
                    node.update_arg(place, old)
                    if not new.users:
                        transformed.graph.erase_node(new)
        transformed.recompile()
        if model in _BODIES:
            _BODIES.add(transformed)
        return transformed

    def annotate(self, model: GraphModule) -> GraphModule:
        self.quantizer.annotate(model)
        annotations = Annotations(model)
        if model not in _BODIES:
            self._assign(model, annotations)
        by_action: dict[str, dict[Node, PlanChange]] = defaultdict(dict)
        # Where several entries set the same thing for an op, the last one counts.
        assigned = [
            (i, op) for n, op in annotations.op_of.items() for i in n.meta.get(_CHANGES, ())
        ]
        for position, op in sorted(assigned, key=lambda pair: pair[0]):
            if annotations.takes(op, action := self.changes[position].action):
                kind = action if action in ("observer", "range") else "precision"
                by_action[kind][op] = self.changes[position]
        precisions = {op: change.action for op, change in by_action["precision"].items()}
        annotations.change_precision(precisions, "qualcomm" in backends_of(self.quantizer))
        Annotations(model).change_ranges(by_action["observer"], by_action["range"])
        return model

    def validate(self, model: GraphModule) -> None:
        self.quantizer.validate(model)

    def prepare_obs_or_fq_callback(self, model: GraphModule, observers: Any) -> None:
        self.quantizer.prepare_obs_or_fq_callback(model, observers)

    def _assign(self, model: GraphModule, annotations: Annotations) -> None:
        """Marks each op with its changes. Only the whole model shows that one matches nothing."""
        _BODIES.update(m for m in model.modules() if isinstance(m, GraphModule) and m is not model)
        names = Names(model)
        for node in names:
            op = annotations.op_of.get(node)
            is_named = annotations.leader(op) is None if op else node.graph is not model.graph
            node.meta[ADDRESS] = names.address(op or node) if is_named else None
            node.meta[_CHANGES] = ()
        for position, change in enumerate(self.changes):
            nodes = names.nodes(change, position)
            ops = [annotations.op_of[node] for node in nodes if node in annotations.op_of]
            is_in_body = any(node.graph is not model.graph for node in nodes)
            if not is_in_body and not any(annotations.takes(op, change.action) for op in ops):
                needed = _NEEDS.get(change.action, "op with a calibrated range")
                raise change.error(
                    position, f"matches no {needed} under this quantizer. Correct or remove it."
                )
            for node in nodes:
                node.meta[_CHANGES] += (position,)


def backends_of(quantizer: Any) -> set[str]:
    """The ExecuTorch backends that it is written for, such as `xnnpack`. Empty for any other."""
    if isinstance(quantizer, PlannedQuantizer):
        return backends_of(quantizer.quantizer)
    prefix = "executorch.backends."
    modules = [kind.__module__ for kind in type(quantizer).__mro__]
    own = {name.split(".")[2] for name in modules if name.startswith(prefix)}
    return own or set().union(*map(backends_of, getattr(quantizer, "quantizers", ())))


def known_actions(quantizer: Any) -> set[str]:
    """The actions that its backend is known to run. A new scale suits any."""
    actions = {"observer", "range"}
    backends = backends_of(quantizer)
    if backends == {"xnnpack"}:
        return actions | {"dynamic", "float"}
    if backends == {"qualcomm"}:
        return actions | {"int16"}
    if backends == {"arm"}:
        specification = getattr(quantizer, "tosa_spec", None)
        has_int16 = specification and specification.support_extension("int16")
        return actions | ({"int16", "float"} if has_int16 else {"float"})
    return actions
