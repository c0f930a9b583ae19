"""Rules about the ops of a quantized program, whatever their scales."""

from collections import defaultdict
from collections.abc import Iterator

from torchgraphviz.analysis.checks.context import Answer, Context, Fault
from torchgraphviz.ir.families import CONVERSIONS
from torchgraphviz.ir.op import Op
from torchgraphviz.ir.text import counted


def unknown_op(context: Context) -> Iterator[Answer]:
    graph, alike = context.graph, defaultdict[str, list[Op]](list)
    for op in context.ops:
        if op.precision == "unknown" and op.family == "unknown":
            alike[op.kind].append(op)
    for kind, ops in alike.items():
        ids = (id for op in ops for id in (*op.results, *(o.tensor for o in op.operands)))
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


def stranded_quantize(context: Context) -> Iterator[Answer]:
    """A backend takes a dynamic quantize only together with the layer that it feeds."""
    graph = context.graph
    lowered = {scope.method for scope in graph.scopes if scope.kind == "delegate"}
    for op in graph.ops if lowered else ():
        scope = graph.scope[op.scope]
        if op.family not in CONVERSIONS or scope.backend or scope.method not in lowered:
            continue
        makers = [graph.producer(id) for _, id in op.references()]
        if any(maker and maker.family == "choose_scales" for maker in makers):
            fault = Fault(
                "warning",
                f"Its dynamic {op.title} is outside every delegate",
                'to_executorch fails with "Missing out variants" unless the quantized kernels are '
                "loaded, and the layer runs in float; leave this layer unquantized.",
            )
            yield Answer(context.shown_source(op.results[0]), fault)
