"""Decides how each op computes. It counts as quantized only on evidence."""

from functools import cached_property

from msgspec.structs import replace

from torchgraphviz.dialects import backend_running, identified
from torchgraphviz.dialects.qnn import may_be_qualcomms
from torchgraphviz.dialects.tosa import has_float_bias_for_arm
from torchgraphviz.dialects.xnnpack import XNNPACK
from torchgraphviz.ir import Graph, Op, Operand, is_float, is_real
from torchgraphviz.ir.families import KEEPS_VALUES, LAYERS, LAYOUT, PRODUCTS, REARRANGING
from torchgraphviz.ir.flow import fused_next, read_as, written_as
from torchgraphviz.ir.op import OpRole, Precision


def judged_again(graph: Graph) -> Graph:
    """Gives a snapshot's ops their kind, spec, role and precision by today's tables and rules."""
    ops = (identified(op) for op in graph.ops)
    ops = (
        replace(op, role=shown_role(op)) if op.role in ("compute", "layout") else op for op in ops
    )
    return with_precision(replace(graph, ops=tuple(ops)))


def shown_role(op: Op) -> OpRole:
    return "layout" if op.family in LAYOUT else "compute"


def with_precision(graph: Graph) -> Graph:
    judge = _Judge(graph)
    ops = (replace(op, precision=judge.precision(op)) if op.is_shown else op for op in graph.ops)
    return replace(graph, ops=tuple(ops))


class _Judge:
    """Takes the ops in graph order."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._unmarked: set[str] = set()
        """Results that hold quantized values without an encoding of their own, such as views."""
        self._obscured: set[str] = set()
        """Constants that are computed from a weight whose encoding cannot be read."""
        self._lowered = {scope.method for scope in graph.scopes if scope.kind == "delegate"}
        """Methods in which a backend has fused all that it will."""
        self._lowered.update(graph.method_of(op) for op in graph.ops if op.spec.is_kernel)
        self._lowered.update(graph.methods if graph.stage != "program" else ())

    def precision(self, op: Op) -> Precision:
        found = self._precision(op)
        keeps_scale = op.role == "layout" or op.family in KEEPS_VALUES
        if found == "quantized" and (keeps_scale or self._is_fused(op)):
            self._unmarked.update(op.results)
        is_static = op.results and self._graph.tensor[op.results[0]].is_static
        if is_static and any(map(self._is_obscured, op.operands)):
            self._obscured.update(op.results)
            if op.family not in PRODUCTS and op.family != "unknown":
                return "integer"  # It unpacks a weight, which is no part of the model's work.
        return found

    def _precision(self, op: Op) -> Precision:
        tensors = self._graph.tensor
        real = [operand for operand in op.operands if self._holds_reals(operand.tensor)]
        gives_reals = any(map(self._holds_reals, op.results))
        if op.family == "delegate" or (op.family == "unknown" and not self._is_plainly_torch(op)):
            return "unknown"
        if not real and not gives_reals:
            from_quantized = op.family in PRODUCTS or any(map(self._is_quantized, op.operands))
            return "quantized" if from_quantized else "integer"
        if self._is_left_in_float(op) or self._has_no_integer_form(op):
            return "float"
        constants = [operand for operand in real if tensors[operand.tensor].is_static]
        weights = [operand for operand in constants if self._needs_a_scale(operand, op)]
        if op.family in LAYERS and weights:
            if any(operand.tensor in self._obscured for operand in weights):
                return "unknown"
            # Its neighbours' Q and DQ surround a skipped layer too, so its weight decides.
            return "quantized" if all(map(self._is_quantized, weights)) else "float"
        if op.role == "compute" and not all(map(self._is_quantized, weights)):
            return "float"
        writes_quantized = written_as(op, self._graph) is not None
        if op.family in ("quantize", "requantize") or not real:
            return "quantized" if writes_quantized else "float"
        activations = [operand for operand in real if operand not in constants] or constants
        if not all(map(self._is_quantized, activations)):
            return "float"
        # A product of two activations that writes floats lies between its neighbours' Q and DQ.
        is_layer = op.family in PRODUCTS and (
            bool(constants) or op.spec.is_kernel or bool(op.spec.scales)
        )
        is_layer |= op.family == "attention" and bool(op.spec.scales)
        needs_no_scale = op.role != "compute" or not gives_reals or is_layer
        return "quantized" if writes_quantized or needs_no_scale else "float"

    def _needs_a_scale(self, constant: Operand, op: Op) -> bool:
        """A kernel quantizes a bias by itself, and takes a mask or a single number as it is."""
        tensor = self._graph.tensor[constant.tensor]
        if op.family in LAYERS:
            is_packed = constant == op.operand("weight") and constant.encoding is not None
            return is_packed or (constant != op.operand("bias") and len(tensor.shape or ()) > 1)
        if op.family == "add":
            makers = (self._graph.producer(operand.tensor) for operand in op.operands)
            if any(maker and fused_next(maker, self._graph) for maker in makers):
                return False
        if constant.name.startswith("running_") and op.operands:
            # Qualcomm's builder folds a batch norm's statistics into its weight and bias.
            return not may_be_qualcomms(op.operands[0].encoding)
        return op.family != "attention" and (tensor.is_stored or bool(tensor.shape))

    def _has_no_integer_form(self, op: Op) -> bool:
        """Whether no backend would run it on integers, whatever its neighbours' scales."""
        graph = self._graph
        if op.spec.scales or op.spec.is_kernel or graph.scope[op.scope].backend:
            return False
        if op.family == "attention":
            return True  # A quantizer that covers attention has split it up first.
        varying = [factor for factor in op.factors if not graph.tensor[factor.tensor].is_static]
        multiplies_activations = op.family in PRODUCTS and len(varying) > 1
        if self._is_for_xnnpack and op.role == "compute":
            # ExecuTorch has a kernel of its own for a quantized embedding.
            has_kernel = op.family in {"embedding", *(XNNPACK.quantized_families or ())}
            return multiplies_activations or not has_kernel or op.kind in XNNPACK.float_kinds
        if multiplies_activations and op.kind in ("matmul", "einsum"):
            # A quantizer that covers such a product puts a dequantize right before it.
            return not all(operand.encoding for operand in varying)
        return has_float_bias_for_arm(op, graph)

    @cached_property
    def _is_for_xnnpack(self) -> bool:
        """Whether nothing shows that a backend with more integer kernels than XNNPACK is meant.

        The quantizers of such backends give biases a scale, or make activations unsigned or wider.
        """
        graph = self._graph
        encodings = [
            encoding
            for tensor in graph.tensors
            for encoding in tensor.encodings
            if encoding.scheme != "dynamic"
        ]
        if any((encoding.bits or 0) > 8 or encoding.qmin == 0 for encoding in encodings):
            return False
        if any(op.is_for_arm or op.spec.is_kernel for op in graph.ops):
            return False
        weights = (op.operand("weight") for op in graph.ops if op.family in PRODUCTS)
        return any(
            operand and operand.encoding and graph.tensor[operand.tensor].is_static
            for operand in weights
        )

    def _is_left_in_float(self, op: Op) -> bool:
        """Whether a backend has had its turn, and left the op to compute with floats."""
        scope = self._graph.scope[op.scope]
        if op.role == "mismatch" or scope.method not in self._lowered:
            return False
        if scope.backend and op.role != "compute":
            return False
        if scope.backend and not op.spec.is_kernel:
            backend = backend_running(op, self._graph)
            if backend.quantized_families is None:
                return False
            if op.family in backend.quantized_families and op.kind not in backend.float_kinds:
                return self._is_apart_from_its_scales(op)
        # The tensors as the op takes them, before a DQ is folded away.
        taken = (self._graph.tensor[id] for id in (*op.results, *dict(op.references()).values()))
        return all(
            is_real(tensor.dtype) or tensor.dtype in ("int64", "bool") or not tensor.shape
            for tensor in taken
        )

    def _is_apart_from_its_scales(self, op: Op) -> bool:
        """XNNPACK fuses an op with a DQ and a Q that touch it, but no view that lies between.

        A layer is the exception, since its views are pieces of it.
        """
        graph = self._graph
        if op.family in PRODUCTS:
            # It multiplies two activations only as floats.
            return not any(graph.tensor[operand.tensor].is_static for operand in op.factors)
        if any(not operand.encoding and read_as(operand, graph) for operand in op.operands):
            return True
        later = fused_next(op, graph) if any(operand.encoding for operand in op.operands) else None
        while later and later.family not in REARRANGING:
            later = fused_next(later, graph)
        return later is not None

    def _is_plainly_torch(self, op: Op) -> bool:
        """An op of torch's own that touches nothing quantized has no room to hide a scale."""
        tensors = [
            self._graph.tensor[id]
            for id in (*(operand.tensor for operand in op.operands), *op.results)
        ]
        return "." not in op.kind and not any(tensor.encodings for tensor in tensors)

    def _is_fused(self, op: Op) -> bool:
        return bool(fused_next(op, self._graph) and written_as(op, self._graph))

    def _is_quantized(self, operand: Operand) -> bool:
        return not operand.encoding.is_off if operand.encoding else operand.tensor in self._unmarked

    def _is_obscured(self, operand: Operand) -> bool:
        is_unread = operand.encoding is not None and operand.encoding.scheme == "unreadable"
        return is_unread or operand.tensor in self._obscured

    def _holds_reals(self, id: str) -> bool:
        """Whether the tensor holds real values, and not indices or flags."""
        tensor = self._graph.tensor[id]
        return tensor.dtype is None or is_float(tensor.dtype) or bool(tensor.encodings)
