"""Rules about ops, whatever their scales: those left in float, in training mode or unknown."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from torchgraphviz.analysis.coverage import Share, compute_ops, used_weights, weight_size
from torchgraphviz.checks.context import Answer, Context, Fault, opaque_results
from torchgraphviz.dialects.qnn import may_be_qualcomms
from torchgraphviz.ir import Graph, Op, element_count, id_order, is_real
from torchgraphviz.ir.families import CONVERSIONS, PRODUCTS
from torchgraphviz.ir.flow import read_as
from torchgraphviz.ir.text import counted, listed

LARGE_WEIGHT_SHARE, LARGE_WEIGHT_ELEMENTS = 0.1, 16_384
_KINDS_NAMED = 4
_COVER_IT = (
    "The rest of the program is quantized; check that the quantizer covers this op and that no "
    "filter leaves it out."
)


def unknown_op(context: Context) -> Iterator[Answer]:
    graph = context.graph
    alike = defaultdict[str, list[Op]](list)
    for op in context.ops:
        if op.precision == "unknown" and op.family == "unknown":
            alike[op.kind].append(op)
    for kind, ops in alike.items():
        ids = (
            id for op in ops for id in (*op.results, *(operand.tensor for operand in op.operands))
        )
        meets_scales = any(graph.tensor[id].encodings for id in ids)
        times = f" ({counted(len(ops), 'call')})" if len(ops) > 1 else ""
        fault = Fault(
            "warning" if meets_scales else "info",
            f"We do not know the op {kind}{times}",
            "It counts as neither quantized nor float, and no rule has looked inside it.",
        )
        yield Answer(ops[0].results[0], fault)


def training_mode(context: Context) -> Iterator[Answer]:
    if not context.encodings or context.is_prepared:
        return
    advice = "Call move_exported_model_to_eval on the converted model, or export it in eval mode."
    for op in context.ops:
        is_training = op.arguments.get("train", op.arguments.get("training")) is True
        if is_training and op.family == "dropout" and op.arguments.get("p") != 0:
            seen = f"{op.title} is in training mode, and zeroes values at random"
            yield Answer(op.results[0], Fault("error", seen, advice))
        elif is_training and op.family == "batch_norm" and op.arguments.get("running_mean"):
            seen = f"{op.title} is in training mode, and ignores its running statistics"
            yield Answer(op.results[0], Fault("error", seen, advice))


def fake_quant_off(context: Context) -> Iterator[Answer]:
    """One answer for all, since a model is switched as a whole."""
    if off := [tensor.id for tensor, encoding in context.encodings if encoding.is_off]:
        seen = f"Fake quantization is switched off for {counted(len(off), 'tensor')}"
        advice = (
            "Training does not see the rounding that conversion will apply. Before you train on, "
            "call model.apply(enable_fake_quant)."
        )
        yield Answer(off[0], Fault("warning", seen, advice))


def stranded_quantize(context: Context) -> Iterator[Answer]:
    """A backend takes a dynamic quantize only together with the layer that it feeds."""
    graph = context.graph
    lowered = {scope.method for scope in graph.scopes if scope.kind == "delegate"}
    if not lowered:
        return
    for op in graph.ops:
        scope = graph.scope[op.scope]
        if op.family not in CONVERSIONS or scope.backend or scope.method not in lowered:
            continue
        source = context.graph.shown_source(op.results[0])
        makers = [graph.producer(id) for _, id in op.references()]
        if any(maker and maker.family == "choose_scales" for maker in makers):
            if not _is_for_a_cache(source, graph):
                seen = f"Its dynamic {op.title} is outside every delegate"
                advice = (
                    'to_executorch fails with "Missing out variants" unless the quantized kernels '
                    "are loaded, and the layer runs in float; leave this layer unquantized."
                )
                yield Answer(source, Fault("warning", seen, advice))
        elif op.title == "dequantize_affine" and graph.stage == "program":
            seen = "Its dequantize_affine is outside every delegate, and has no kernel"
            advice = (
                'to_executorch fails with "Missing out variants" unless its config has '
                "do_quant_fusion_and_const_prop=True."
            )
            yield Answer(source, Fault("warning", seen, advice))


def _is_for_a_cache(id: str, graph: Graph) -> bool:
    readers = [
        op
        for op in graph.consumers(id)
        if any(operand.tensor == id and operand.encoding for operand in op.operands)
    ]
    return bool(readers) and all(
        op.family in ("update_cache", "attention", "write") for op in readers
    )


def left_in_float(context: Context) -> Iterator[Answer]:
    graph = context.graph
    if not context.encodings:
        if (ops := compute_ops(graph)) and not opaque_results(graph):
            cure = "if there should be, pass the program from after quantization."
            cure = _subgraph_advice([op for op in ops if op.family in PRODUCTS], graph) or cure
            seen = f"0 of {counted(len(ops), 'op')} quantized"
            yield Answer("", Fault("info", seen, f"There are no scales to check; {cure}"))
        return
    derived = _quantized_constants(context)
    reported = set[str]()
    for op in context.ops:
        if reason := _float_layer(op, derived, context):
            reported.update(operand.tensor for operand in op.operands)
            cure = _subgraph_advice([op], graph)
            advice = f"The rest of the program is quantized, but {cure}" if cure else _COVER_IT
            if op.operands and may_be_qualcomms(op.operands[0].encoding) and op.family in PRODUCTS:
                advice += " QNN refuses such a mix: to keep it in float, use its skip_annotation."
            yield Answer(op.results[0], Fault("warning", reason, advice))
    yield from _large_weights(graph, reported)
    if context.has_static_activations:
        yield from _islands(context)


def _subgraph_advice(ops: list[Op], graph: Graph) -> str:
    """Empty unless all the ops are in regions, branches or loops."""
    scopes = [graph.scope[op.scope] for op in ops]
    if not scopes or any(scope.kind in ("method", "delegate") for scope in scopes):
        return ""
    first, cure = scopes[0], "quantize what it calls apart"
    if first.kind == "region":
        cure = "take it out of forward, or call run_decompositions({}) before preparing"
    return f"quantizers may not enter the {first.label} {first.kind} {first.caller}: {cure}."


def _quantized_constants(context: Context) -> set[str]:
    """Quantized weights, and what is computed from them before any input arrives."""
    found = {
        tensor.id
        for tensor in context.graph.tensors
        if tensor.is_static and tensor.encodings and not tensor.is_stored
    }
    for op in context.ops:
        is_static = context.graph.tensor[op.results[0]].is_static
        if is_static and any(
            operand.encoding or operand.tensor in found for operand in op.operands
        ):
            found.update(op.results)
    return found


def _float_layer(op: Op, derived: set[str], context: Context) -> str | None:
    tensors = context.graph.tensor
    if op.precision != "float" or tensors[op.results[0]].is_static:
        return None
    if op.family == "batch_norm" and context.has_static_activations and not context.is_prepared:
        return f"{op.title} was not folded into a layer, and runs in float"
    if op.family == "recurrent":
        matrices = (
            operand for operand in op.operands if len(tensors[operand.tensor].shape or ()) == 2
        )
        is_float = any(
            tensors[operand.tensor].role == "parameter" and not operand.encoding
            for operand in matrices
        )
        return f"{op.title} has float weights" if is_float else None
    if op.family not in PRODUCTS:
        return None
    weights = [operand for operand in op.factors if tensors[operand.tensor].is_static]
    if any(operand.encoding or operand.tensor in derived for operand in weights):
        return None
    # The neighbours' Q and DQ surround a skipped layer too, so only its weight gives it away.
    for weight in (tensors[operand.tensor] for operand in weights):
        if weight.role == "parameter" and is_real(weight.dtype):
            return f"{op.title} has a float weight"
    if any(read_as(operand, context.graph) for operand in op.operands):
        return None
    # Many schemes leave products of two activations alone, and XNNPACK has no integer one.
    if (
        any(tensors[operand.tensor].is_stored for operand in weights)
        or context.quantizes_activation_products
    ):
        return f"{op.title} has no quantized operand"
    return None


def _large_weights(graph: Graph, reported: set[str]) -> Iterator[Answer]:
    """Weights that one kind of op reads count together, since every block has its own."""
    weights = used_weights(graph)
    total = sum(map(weight_size, weights))
    by_reader = defaultdict(list)
    for weight in weights:
        is_large = (element_count(weight.shape) or 0) >= LARGE_WEIGHT_ELEMENTS
        is_float = any(
            operand.tensor == weight.id and not operand.encoding
            for op in graph.consumers(weight.id)
            for operand in op.operands
        )
        if is_large and is_float and is_real(weight.dtype) and weight.id not in reported:
            by_reader[graph.consumers(weight.id)[0].title].append(weight)
    for title, alike in by_reader.items():
        if (size := sum(weight.nbytes or 0 for weight in alike)) >= total * LARGE_WEIGHT_SHARE:
            share = Share(min(size, total), total)
            count = counted(len(alike), "float tensor")
            seen = f"{share} of the weight bytes are in {count} that {title} reads"
            advice = "Quantize there too if size matters; quantizers often skip all but linears."
            yield Answer(max(alike, key=weight_size).id, Fault("warning", seen, advice))


def _islands(context: Context) -> Iterator[Answer]:
    """One answer for all islands of the same ops, since every block of a model repeats them."""
    graph = context.graph
    left = {op.id: op for op in context.ops if op.precision == "float"}
    left = {id: op for id, op in left.items() if not graph.tensor[op.results[0]].is_static}
    alike: dict[tuple[tuple[str, int], ...], list[Op]] = defaultdict(list)
    for seed in list(left):
        island = [left.pop(seed)] if seed in left else []
        is_entered = is_left = False
        for op in island:
            before = [found for operand in op.operands if (found := graph.producer(operand.tensor))]
            after = [found for id in op.results for found in graph.consumers(id)]
            is_entered |= any(other.precision == "quantized" for other in before)
            is_left |= any(other.precision == "quantized" for other in after)
            island += [left.pop(other.id) for other in before + after if other.id in left]
        computing = sorted(
            (op for op in island if op.role == "compute"), key=lambda op: id_order(op.id)
        )
        if is_entered and is_left and computing:
            alike[tuple(Counter(op.title for op in computing).items())].append(computing[0])
    for counts, firsts in alike.items():
        titles = [title for title, _ in counts]
        named = listed(titles, _KINDS_NAMED)
        others = f", as in {counted(len(firsts) - 1, 'other place')}" if len(firsts) > 1 else ""
        ops = counted(sum(count for _, count in counts), "float op")
        seen = f"{ops} between quantized ones ({named}){others}"
        advice = "Quantize them if the backend can, and if `profile` shows that they take time."
        yield Answer(firsts[0].results[0], Fault("info", seen, advice))
