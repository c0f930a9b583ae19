"""Names one op in the words of a plan: by its module, its family and its position among those.

A plan meets the graph that a quantizer sees, and a reviewer reads the converted one. Conversion
drops dead ops and folds constant ones, so only ops that are neither are counted here.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from torchgraphviz.analysis.cost import has_delegate
from torchgraphviz.dialects import kind_of, spec_of
from torchgraphviz.ir import Encoding, Graph, Op, Tensor, is_real
from torchgraphviz.ir.families import CONVERSIONS
from torchgraphviz.ir.flow import fused_next
from torchgraphviz.ir.op import ModuleCall
from torchgraphviz.ir.weight_kinds import weight_of

_WHOLE_MODEL = ("", 0)
_OBSERVER = "activation_post_process"
"""`prepare_pt2e` names its observers so, and each Q and DQ descends from one."""
_Op = TypeVar("_Op")


class OpsByModule(Generic[_Op]):
    """Ops of any kind of graph, by the path and the call of each module that they run in."""

    def __init__(
        self,
        ops: Iterable[_Op],
        modules_of: Callable[[_Op], Sequence[ModuleCall]],
        target_of: Callable[[_Op], str],
    ) -> None:
        self._modules_of, self._target_of = modules_of, target_of
        self.inside: dict[str, dict[int, list[_Op]]] = defaultdict(lambda: defaultdict(list))
        self._alike: dict[tuple[str, int, str], dict[int, int]] = {}
        for op in ops:
            for path, call in self._calls(op):
                self.inside[path][call].append(op)

    def is_a(self, op: _Op, name: str | None) -> bool:
        """Whether a plan's key `op` covers it."""
        target = self._target_of(op)
        return name is None or name in (family_name(target), kind_of(target))

    def address(self, op: _Op, always_counts: bool = False) -> dict[str, Any]:
        """The keys of a change that names this op alone.

        A module's only op needs no position, unless `always_counts` asks for one.
        """
        path, call = self._calls(op)[-1]
        family = family_name(self._target_of(op))
        calls = self.inside[path]
        fields: dict[str, Any] = {"module": pattern_for(path), "op": family}
        if call or len(calls) > 1:
            fields["call"] = call
        if always_counts or len(calls[call]) > 1:
            positions = self._positions(path, call, family)
            fields |= {"index": positions[id(op)], "of": len(positions)}
        return fields

    def _positions(self, path: str, call: int, family: str) -> dict[int, int]:
        """They are kept, since a model without modules has all its ops in one."""
        if (path, call, family) not in self._alike:
            alike = (op for op in self.inside[path][call] if self.is_a(op, family))
            self._alike[path, call, family] = {id(op): index for index, op in enumerate(alike)}
        return self._alike[path, call, family]

    def _calls(self, op: _Op) -> list[tuple[str, int]]:
        """The calls of modules around the op, from the outside in."""
        calls = ((module.path, module.call) for module in self._modules_of(op) if module.path)
        return list(dict.fromkeys([_WHOLE_MODEL, *calls]))


def family_name(target: str) -> str:
    """An op that we don't know goes by its own name."""
    family = spec_of(target).family
    return kind_of(target) if family == "unknown" else family


def pattern_for(path: str) -> str:
    """Braces in a module's own name would be read as alternatives."""
    return re.sub("[{}]", "*", path)


class PlanEntries:
    """The entries for the ops of a converted program that its quantizer chose."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        conversions = [op for op in graph.ops if op.family in CONVERSIONS]
        self._exports = _exports_since_conversion(conversions)
        self._is_pt2e = self._exports is not None or any(
            "_frozen_param" in tensor.node for tensor in graph.tensors
        )
        self._quantizes = {
            op.references()[0][1]: op
            for op in reversed(conversions)
            if op.family != "dequantize" and op.references()
        }
        """The first Q that reads each tensor, by the tensor's id."""
        self._traced_modules = {op.modules for op in graph.ops if op.is_shown and op.source}
        self._counted = {} if self._is_lowered() else {op.id: op for op in _lasting_ops(graph)}
        self._by_method = {
            method: OpsByModule(
                (op for op in self._counted.values() if op.scope == method),
                lambda op: op.modules,
                lambda op: op.target,
            )
            for method in graph.methods
        }
        self._entries: dict[str, str] = {}
        """The entries made so far, by op id.

        A layer is asked about for its result, its weight and its bias.
        """

    def of_op(self, op: Op | None) -> str:
        """JSON, or nothing where no plan could change just this op."""
        if op is None or op.id not in self._counted:
            return ""
        if op.id not in self._entries:
            self._entries[op.id] = self._entry(op) if self._was_chosen(op) else ""
        return self._entries[op.id]

    def _entry(self, op: Op) -> str:
        if re.search("[*{}]", op.module):
            return ""  # A plan would read its module's name as a pattern.
        weight = weight_of(op, self._graph)
        # Beside another op, a constant one of its family may have been folded away.
        fields = self._by_method[op.scope].address(op, always_counts=weight is None)
        if not self._is_pt2e:
            # A plan for `quantize_` names a whole nn.Linear, and nothing else.
            is_linear = bool(op.modules) and op.modules[-1].type.endswith("Linear")
            if not (is_linear and weight) or len(self._graph.consumers(weight.tensor)) > 1:
                return ""
            fields = {"module": fields["module"], "op": "linear"}
        return json.dumps(fields, ensure_ascii=False)

    def of_tensor(self, tensor: Tensor) -> str:
        """The entry of the op that makes it, or for a weight that of the one op which reads it."""
        if not tensor.is_weight:
            return self.of_op(self._graph.producer(tensor.id))
        readers = self._graph.consumers(tensor.id)
        return self.of_op(readers[0]) if len(readers) == 1 else ""

    def of_readers(self, ids: Iterable[str], encoding: Encoding) -> list[str]:
        """The entries of the ops that compute with these tensors under that encoding."""
        entries = (
            self.of_op(op)
            for id in ids
            for op in self._graph.consumers(id)
            if op.role == "compute"
            and any((operand.tensor, operand.encoding) == (id, encoding) for operand in op.operands)
        )
        return list(dict.fromkeys(filter(None, entries)))

    def converted_name(self, tensor: Tensor) -> str:
        """The name that its node had for the quantizer, where exporting again gave it another."""
        op = self._graph.producer(tensor.id)
        if op is None or not op.lineage or self._exports != 1:
            return ""
        return op.lineage[0] if op.lineage[0] != op.name else ""

    def _is_lowered(self) -> bool:
        """Whether ops were split or renamed since the quantizer saw them."""
        graph = self._graph
        if graph.stage != "program" or has_delegate(graph):
            return True
        if self._exports is not None and self._exports <= 1:
            return False
        return any(
            _stem(name) != _stem(op.name)
            for op in graph.ops
            if op.is_shown
            for name in op.lineage[: self._exports]
        )

    def _was_chosen(self, op: Op) -> bool:
        """An op that the quantizer passed over may still lie between its neighbours' DQ and Q.

        Conversion tells them apart: a Q takes over the origin of the op before it only if that op
        asked for it.
        """
        graph = self._graph
        # Of an op with several results, a quantizer marks the nodes that pick each one out.
        if op.precision != "quantized" or op.results != (op.id,):
            return False
        if weight_of(op, graph):
            return True
        # The activation that ends a layer belongs to it, but a view or a dropout after it does not.
        if (later := fused_next(op, graph)) and later.role == "compute":
            return self._was_chosen(later)
        if (quantize := self._quantizes.get(op.id)) is None:
            return False
        has_its_line = op.source is not None and quantize.source == op.source
        if has_its_line or (op.lineage and quantize.lineage[-1:] == op.lineage[-1:]):
            return True
        # An op without a line, where its module's others have one, has no origin to hand on. The
        # quantizer made it in order to quantize it, as Qualcomm's makes the pieces of attention.
        return op.role == "compute" and op.source is None and op.modules in self._traced_modules


def _exports_since_conversion(conversions: Sequence[Op]) -> int | None:
    """Each export adds a name to a node's lineage. None if no Q or DQ came from an observer."""
    for op in conversions:
        for steps, name in enumerate(op.lineage):
            if name.startswith(_OBSERVER):
                return steps
    return None


def _stem(name: str) -> str:
    """Export numbers nodes anew, and spells `add.Tensor` as `add` or as `add_tensor`."""
    return re.sub(r"(_default|_tensor|_scalar)?_*\d*$", "", name)


def _lasting_ops(graph: Graph) -> list[Op]:
    """The model's own ops on real values that depend on an input, outside branches and loops."""
    varying = {tensor.id for tensor in graph.tensors if tensor.role == "input"}
    ops = []
    for op in graph.ops:
        if varying.isdisjoint(id for _, id in op.references()):
            continue
        varying.update(op.results)
        results = [graph.tensor[id] for id in op.results]
        gives_reals = len(results) != 1 or results[0].dtype is None or is_real(results[0].dtype)
        if gives_reals and op.scope in graph.methods and op.role not in ("size", "noise"):
            ops.append(op)
    return ops
