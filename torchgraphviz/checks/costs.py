"""Rules about what a lowered program costs to run: its time and its memory."""

from collections import defaultdict
from collections.abc import Iterator

from torchgraphviz.analysis.cost import arena_bytes, has_delegate, macs_of
from torchgraphviz.analysis.coverage import Share
from torchgraphviz.checks.context import Answer, Context, Fault
from torchgraphviz.dialects.qnn import QNN
from torchgraphviz.ir import Graph, Op, element_count
from torchgraphviz.ir.families import CONVOLUTIONS, PRODUCTS
from torchgraphviz.ir.text import bytes_text, counted, listed, shape_text

_FEWEST_MACS, _LEAST_SHARE = 1_000_000, 0.005
"""A portable kernel is up to 100 times slower than XNNPACK's, so even this share shows."""
_OPTIMIZED = ("linear", "mm", "bmm")
"""Outside a delegate these run on ExecuTorch's optimized kernels, which are not slow."""
_LARGE_WEIGHT = 65_536
_LARGE_ARENA, _TIMES_THE_FILE = 1 << 26, 10
_STORE_IT = (
    "Store it before export; for weight_norm, with "
    "torch.nn.utils.parametrize.remove_parametrizations(layer, 'weight')."
)


def slow_fallback(context: Context) -> Iterator[Answer]:
    """One answer for all ops of one kind and cause, since every block of a model repeats them."""
    graph = context.graph
    if not has_delegate(graph) and graph.stage == "program":
        return
    counts = {op.id: macs_of(op, graph) for op in context.ops}
    macs = {id: count for id, count in counts.items() if isinstance(count, int)}
    total = sum(macs.values())
    alike = defaultdict(list)
    for op in context.ops:
        is_portable = op.target.startswith("aten.") and not graph.scope[op.scope].backend
        is_portable &= op.kind not in _OPTIMIZED
        makers = _weight_makers(op, graph)
        if (is_portable and op.id in macs) or makers:
            alike[op.title, is_portable, makers, op.fallback_reason].append(op)
    for (title, is_portable, makers, _), ops in alike.items():
        heaviest = max(ops, key=lambda op: macs.get(op.id, 0))
        work = sum(macs.get(op.id, 0) for op in ops)
        subject = f"{title}, with {counted(len(ops) - 1, 'other')}," if len(ops) > 1 else title
        computed = f"weight is computed on every call, by {makers}"
        if is_portable and work >= max(_FEWEST_MACS, _LEAST_SHARE * total):
            share = Share(work, total)
            seen = f"{subject} does {share} of the multiply-adds on a slow portable kernel"
            cure = f"Its {computed}, so no backend takes it. {_STORE_IT}" if makers else ""
            yield Answer(
                heaviest.results[0], Fault("warning", seen, cure or _cure(heaviest, graph))
            )
        elif makers:
            yield Answer(heaviest.results[0], Fault("warning", f"Its {computed}", _STORE_IT))


def _weight_makers(op: Op, graph: Graph) -> str:
    """The ops that work out a layer's large weight from stored values, if any do."""
    weight = op.operand("weight") if op.family in PRODUCTS else None
    tensors = [graph.tensor[weight.tensor]] if weight else []
    if not any(
        tensor.is_static and (element_count(tensor.shape) or 0) >= _LARGE_WEIGHT
        for tensor in tensors
    ):
        return ""
    makers: dict[str, Op] = {}
    for tensor in tensors:
        if (maker := graph.producer(tensor.id)) and maker.id not in makers:
            makers[maker.id] = maker
            tensors += [graph.tensor[operand.tensor] for operand in maker.operands]
    # A backend that compiles its delegate may well work the weight out just once.
    titles = (
        maker.title
        for maker in makers.values()
        if maker.role == "compute"
        and (maker.spec.is_kernel or not graph.scope[maker.scope].backend)
    )
    return listed(dict.fromkeys(titles), 3)


def _cure(op: Op, graph: Graph) -> str:
    if not has_delegate(graph):
        return "No backend has taken any op; lower with a partitioner, such as XnnpackPartitioner."
    cause = f"The reason is: {op.fallback_reason.rstrip('.')}. " if op.fallback_reason else ""
    weight = op.operand("weight")
    if op.kind == "addmm" and weight and graph.tensor[weight.tensor].is_static:
        return (
            f"{cause}As a linear it gets an optimized kernel: give to_edge_transform_and_lower "
            "transform_passes=[AddmmToLinearTransform()] and "
            "compile_config=EdgeCompileConfig(_check_ir_validity=False)."
        )
    advice = "Change it to a form that the backend takes"
    if op.family in CONVOLUTIONS and any(scope.backend == QNN.name for scope in graph.scopes):
        advice = (
            "QNN needs its own passes to lay out a convolution, so lower with "
            "to_edge_transform_and_lower_to_qnn. If you did, change it to a form that QNN takes"
        )
    return cause + advice + ("." if cause else "; `torchgraphviz record` gives the reason.")


def large_arena(context: Context) -> Iterator[Answer]:
    graph = context.graph
    file_bytes = sum(part.bytes for part in graph.parts)
    if not graph.memory:
        return
    for method, size in arena_bytes(graph.memory).items():
        bounded = [tensor for tensor in graph.inputs_of(method) if tensor.is_bounded]
        if bounded and size > max(_LARGE_ARENA, _TIMES_THE_FILE * file_bytes):
            largest = max(bounded, key=lambda tensor: tensor.nbytes or 0)
            seen = (
                f"{method} takes {bytes_text(size)} of memory for a file of "
                f"{bytes_text(file_bytes)}, to fit inputs up to {shape_text(largest.shape)}"
            )
            advice = "If none is that large, export with a lower max in its Dim."
            yield Answer(largest.id, Fault("warning", seen, advice))
