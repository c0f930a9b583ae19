"""The rule about ops that quantization passed over."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from torchgraphviz.analysis.checks.layers import factors
from torchgraphviz.analysis.checks.subject import Subject, Verdict, opaque_results
from torchgraphviz.analysis.coverage import compute_ops
from torchgraphviz.ir import kinds
from torchgraphviz.ir.dtypes import is_float
from torchgraphviz.ir.op import Op, id_order
from torchgraphviz.ir.text import counted

_KINDS_NAMED = 4


def left_in_float(subject: Subject) -> Iterator[Verdict]:
    if not subject.encodings:
        if (count := len(compute_ops(subject.graph))) and not opaque_results(subject.graph):
            message = (
                f"0 of {counted(count, 'op')} quantized. There are no scales to check; "
                "if there should be, pass the program from after quantization."
            )
            yield Verdict("", ("info", message))
        return
    derived = _quantized_constants(subject)
    for op in subject.ops:
        if op.kind in kinds.PRODUCTS and (seen := _float_product(op, derived, subject)):
            message = (
                f"{seen}. The rest of the program is quantized; check that the quantizer covers "
                "this op and that no filter leaves it out."
            )
            yield Verdict(op.results[0], ("warning", message))
    if subject.has_static_activations:
        yield from _islands(subject)


def _quantized_constants(subject: Subject) -> set[str]:
    """Quantized weights, and what is computed from them before any input arrives."""
    found = {t.id for t in subject.graph.tensors if t.is_static and t.encodings and not t.is_stored}
    for op in subject.ops:
        is_static = subject.graph.tensor[op.results[0]].is_static
        if is_static and any(o.encoding or o.tensor in found for o in op.operands):
            found.update(op.results)
    return found


def _float_product(op: Op, derived: set[str], subject: Subject) -> str | None:
    tensors = subject.graph.tensor
    if tensors[op.results[0]].is_static:
        return None
    weights = [o for o in factors(op) if tensors[o.tensor].is_static]
    if any(o.encoding or o.tensor in derived for o in weights):
        return None
    # The neighbours' Q and DQ surround a skipped layer too, so only its weight gives it away.
    for weight in (tensors[o.tensor] for o in weights):
        if weight.role == "parameter" and is_float(weight.dtype):
            return f"{op.title} has a float weight"
    if op.precision != "float" or any(map(subject.read_as, op.operands)):
        return None
    # Weight-only and dynamic schemes leave products of two activations alone by design.
    is_expected = not subject.has_static_activations and not any(
        tensors[o.tensor].is_stored for o in weights
    )
    return None if is_expected else f"{op.title} has no quantized operand"


def _islands(subject: Subject) -> Iterator[Verdict]:
    """One verdict for all islands of the same ops, since every block of a model repeats them."""
    graph = subject.graph
    left = {op.id: op for op in subject.ops if op.precision == "float"}
    left = {id: op for id, op in left.items() if not graph.tensor[op.results[0]].is_static}
    alike: dict[tuple[tuple[str, int], ...], list[Op]] = defaultdict(list)
    for seed in list(left):
        island = [left.pop(seed)] if seed in left else []
        is_entered = is_left = False
        for op in island:
            before = [found for o in op.operands if (found := graph.producer(o.tensor))]
            after = [found for id in op.results for found in graph.consumers(id)]
            is_entered |= any(other.precision == "quantized" for other in before)
            is_left |= any(other.precision == "quantized" for other in after)
            island += [left.pop(other.id) for other in before + after if other.id in left]
        computing = sorted((o for o in island if o.role == "compute"), key=lambda o: id_order(o.id))
        if is_entered and is_left and computing:
            alike[tuple(Counter(op.title for op in computing).items())].append(computing[0])
    for counts, firsts in alike.items():
        titles = [title for title, _ in counts]
        named = ", ".join(titles[:_KINDS_NAMED]) + (", …" if len(titles) > _KINDS_NAMED else "")
        others = f", as in {counted(len(firsts) - 1, 'other place')}" if len(firsts) > 1 else ""
        message = (
            f"{counted(sum(count for _, count in counts), 'float op')} between quantized ones "
            f"({named}){others}. Each crossing takes time; quantize them if the backend can."
        )
        yield Verdict(firsts[0].results[0], ("info", message))
