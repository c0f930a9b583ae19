"""The rows of a card. A scale is written once, on the card of the op that first gives it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from torchgraphviz.ir import Encoding, Graph, Op, Operand, Scope, Tensor, is_float
from torchgraphviz.ir.dtypes import is_narrow
from torchgraphviz.ir.families import KEEPS_VALUES
from torchgraphviz.ir.flow import read_as
from torchgraphviz.ir.graph import dim_order_text, opaque_delegate
from torchgraphviz.ir.op import refs_in
from torchgraphviz.ir.text import (
    argument_text,
    bytes_text,
    dtype_text,
    encoding_text,
    number_text,
    parameters_text,
    range_text,
    scheme_text,
    shortened,
    type_text,
)
from torchgraphviz.ir.weight_kinds import weight_of

Row = tuple[str, str]
"""A label and a text."""


def operand_rows(ops: Sequence[Op], graph: Graph) -> Iterator[Row]:
    """Weights and constants, and any input that its edge alone leaves in doubt."""
    own = {id for op in ops for id in op.results}
    seen = set()
    for op in ops:
        yield from op_rows(op, graph)
        for operand in op.operands:
            tensor = graph.tensor[operand.tensor]
            if (tensor.id, operand.encoding) in seen or tensor.id in own:
                continue
            seen.add((tensor.id, operand.encoding))
            if tensor.is_stored and tensor.role != "state":
                is_plain = operand == op.operand("bias") or op.family == "batch_norm"
                if tensor.encodings or not is_plain:
                    yield from _weight_rows(tensor, operand, op)
            elif operand.encoding and len(tensor.encodings) > 1:
                yield f"in {tensor.id}", which_encoding(operand.encoding, tensor)


def op_rows(op: Op, graph: Graph) -> Iterator[Row]:
    """What an op's name leaves unsaid."""
    if graph.stage == "wrappers" and op.modules:
        yield "node", op.name
    delegate = opaque_delegate(op, graph)
    if op.precision == "unknown" and not (delegate and "precision" in dict(delegate.compile_specs)):
        yield "precision", "unknown"
    if delegate:
        yield from _delegate_rows(delegate, graph)
    if "equation" in op.arguments:
        yield "equation", shortened(str(op.arguments["equation"]), 50)
    yield from fused_clamp_rows(op)


def read_rows(op: Op, graph: Graph, shows_inputs: bool) -> Iterator[Row]:
    """The rows of an input whose scale is on no other card, a weight, and other constants."""
    weight = weight_of(op, graph)
    constants: list[Row] = []
    for operand in op.operands:
        tensor = graph.tensor[operand.tensor]
        encoding = read_as(operand, graph)
        is_told = operand == op.operand("bias") or (weight and weight.encoding is encoding)
        if encoding is None or is_told:
            continue
        if tensor.role == "parameter":
            constants.append(("W", brief_text(encoding)))
        elif tensor.is_stored and tensor.role != "state":
            constants += [("const", brief_text(encoding)), *value_rows(tensor, encoding)[:1]]
        elif encoding.scheme == "dynamic" or (weight and shows_inputs):
            yield "in", brief_text(encoding)
        elif weight and len(tensor.encodings) > 1:
            yield "in", which_encoding(encoding, tensor)
    if weight:
        stored_as = graph.tensor[weight.tensor].dtype or "?"
        yield "W", brief_text(weight.encoding) if weight.encoding else stored_as
    yield from constants


def brief_text(encoding: Encoding) -> str:
    """A range of scales says by itself that there is one for each channel."""
    text = encoding_text(encoding)
    summary = encoding.summary
    if encoding.scheme == "per-channel" and summary and summary.scale_min != summary.scale_max:
        return text.replace(f"{scheme_text(encoding)}  ", "")
    sizes = [size for size in encoding.block or () if size != 1]
    if encoding.scheme == "per-block" and len(sizes) == 1:
        return text.replace(f"  {scheme_text(encoding)}", f" by {sizes[0]}")
    return text


def result_rows(ops: Sequence[Op], graph: Graph) -> Iterator[Row]:
    own = {id for op in ops for id in op.results}
    read = [operand for op in ops for operand in op.operands if operand.tensor not in own]
    scaled = [operand for operand in read if operand.encoding and not operand.mismatch]
    shorthands: dict[Encoding, str] = {}
    for operand in scaled:
        if operand.encoding and operand.encoding.summary and not operand.encoding.is_off:
            is_stored = graph.tensor[operand.tensor].is_stored
            whose = f"same scale as {_stored_name(operand, graph) if is_stored else operand.tensor}"
            is_clear = len(scaled) == len(ops[-1].results) == 1 and not is_stored
            shorthands.setdefault(operand.encoding, "same scale" if is_clear else whose)
    results = ops[-1].results
    for index, id in enumerate(results):
        label = f"out.{index}" if len(results) > 1 else "out"
        tensor = graph.tensor[id]
        yield from tensor_rows(label, tensor, shorthands)
        for encoding in tensor.encodings:
            if encoding.summary and not encoding.is_off:
                shorthands.setdefault(encoding, f"same scale as {label}")


def _stored_name(operand: Operand, graph: Graph) -> str:
    """Its own, since the op's schema may call it `self` or `other`."""
    return shortened(graph.tensor[operand.tensor].name.rpartition(".")[2], 24)


def tensor_rows(
    label: str, tensor: Tensor, shorthands: dict[Encoding, str] | None = None
) -> Iterator[Row]:
    """`shorthands` stand for the encodings whose numbers are in the picture already."""
    encodings = list(tensor.encodings)
    shorthands = shorthands or {}
    # A run-time encoding is applied by the reader, and one that is off by nobody,
    # so the result itself is still float.
    if encodings and encodings[0].scheme != "dynamic" and not encodings[0].is_off:
        own = encodings.pop(0)
        yield label, f"{type_text(tensor, own)}  {shorthands.get(own) or parameters_text(own)}"
    else:
        yield label, type_text(tensor)
    for other in encodings:
        yield "as", f"{dtype_text(other)}  {shorthands.get(other) or parameters_text(other)}"
    if order := dim_order_text(tensor):
        yield "", order


def which_encoding(encoding: Encoding, tensor: Tensor) -> str:
    """As few words as tell one of a tensor's encodings from its others."""
    dtype = dtype_text(encoding)
    is_clear = [encoding for encoding in tensor.encodings if dtype_text(encoding) == dtype] == [
        encoding
    ]
    return (
        dtype if is_clear and not (tensor.is_stored or encoding.is_off) else encoding_text(encoding)
    )


def integer_dtype(encoding: Encoding) -> str | None:
    """A table's `dtype`: `uint16` even if torch keeps it in int32, but `int8` for four bits."""
    return dtype_text(encoding) if encoding.bits in (8, 16) else encoding.dtype


def range_rows(label: str, encodings: Iterable[Encoding]) -> Iterator[Row]:
    """One row for each dtype and scheme, with the range of its scales."""
    extremes: dict[str, list[float]] = defaultdict(list)
    for encoding in encodings:
        scheme = "" if encoding.scheme in ("per-tensor", "per-channel") else scheme_text(encoding)
        form = f"{dtype_text(encoding)} {scheme}".strip()
        if encoding.is_off:
            form += ", switched off"
        summaries = filter(None, (encoding.summary, encoding.without_nan.summary))
        extremes[form] += [
            end for summary in summaries for end in (summary.scale_min, summary.scale_max)
        ]
    for form, ends in extremes.items():
        numbers = [end for end in ends if end == end]
        parts = [range_text(min(numbers), max(numbers))] if numbers else []
        if len(numbers) < len(ends):
            parts.append("nan")
        yield label, f"{form}  s {' and '.join(parts)}" if parts else form


def mismatch_rows(op: Op, graph: Graph) -> Iterator[Row]:
    written = op.operands[0]
    if written.encoding:
        yield "quantized", encoding_text(written.encoding)
    operands = [operand for op in graph.consumers(written.tensor) for operand in op.operands]
    operands += [output.operand for output in graph.outputs if output.operand]
    for encoding in dict.fromkeys(
        operand.encoding for operand in operands if operand.mismatch == op.id
    ):
        if encoding:
            yield "but read as", encoding_text(encoding)


def raw_rows(op: Op, graph: Graph) -> Iterator[Row]:
    literals = {name: value for name, value in op.arguments.items() if not any(refs_in(value))}
    for name, value in literals.items():
        yield name, shortened(argument_text(value, graph.tensor), 60)
    for id in op.results:
        yield "out", type_text(graph.tensor[id])


def value_rows(tensor: Tensor, encoding: Encoding | None = None) -> list[Row]:
    """The real values of a constant, or else the stored ones under a label that says so."""
    if not (stats := tensor.stats):
        return []
    numbers = [stats.low, stats.high, *stats.samples]
    if encoding and (is_narrow(tensor.dtype) or not is_float(tensor.dtype)):
        summary = encoding.summary
        is_unpacked = encoding.qmax is not None and stats.high <= encoding.qmax
        if not (summary and summary.count == 1 and is_unpacked):
            return [("stored", range_text(stats.low, stats.high))]
        numbers = [(number - summary.zero_point_min) * summary.scale_min for number in numbers]
    extent = range_text(*sorted(numbers[:2]))
    if stats.low == stats.high:
        return [("value", extent)]
    return [("range", extent), ("samples", ", ".join(map(number_text, numbers[2:])))]


def fused_clamp_rows(op: Op) -> Iterator[Row]:
    """XNNPACK runs a ReLU as part of the op before it, so it has no card of its own."""
    low, high = op.arguments.get("min"), op.arguments.get("max")
    is_clamped = (low, high) != (-math.inf, math.inf)
    if op.spec.is_kernel and is_clamped and isinstance(low, float) and isinstance(high, float):
        yield "clamp", range_text(low, high)


def _delegate_rows(delegate: Scope, graph: Graph) -> Iterator[Row]:
    """Partitions mostly share their compile specs, which only the first of them lists."""
    if delegate.size is not None:
        # Methods may share one blob, which the file then holds, and lists among its parts, once.
        stored = [
            part for part in graph.parts if (part.kind, part.bytes) == ("delegate", delegate.size)
        ]
        owner = next(scope for scope in graph.scopes if scope.size == delegate.size)
        is_shared = len(stored) == 1 and owner is not delegate
        yield "compiled", f"shared with {owner.caller}" if is_shared else bytes_text(delegate.size)
    if delegate.scratch is not None:
        yield "scratch", bytes_text(delegate.scratch)
    specs = delegate.compile_specs
    first = next(scope for scope in graph.scopes if scope.compile_specs == specs)
    if specs and first is not delegate:
        yield "specs", f"as {first.caller}"
    else:
        yield from ((shortened(key, 22), shortened(value, 50)) for key, value in specs)


def _weight_rows(tensor: Tensor, operand: Operand, op: Op) -> Iterator[Row]:
    name = tensor.name.removeprefix(f"{op.module}.")
    encoding = operand.encoding
    label = "bias" if name == "weight_bias" else shortened(name, 22)
    yield (
        label,
        f"{type_text(tensor, encoding)}  {parameters_text(encoding) if encoding else ''}".strip(),
    )
    for other in tensor.encodings:
        if other != encoding:
            yield "also", encoding_text(other)
    if order := dim_order_text(tensor):
        yield "", order
    is_learned = tensor.role == "parameter" or operand.name in ("weight", "bias")
    if not is_learned and op.family != "batch_norm":
        # Samples of a table that is only sliced, such as RoPE's, would make its card the largest.
        yield from value_rows(tensor, encoding)[: 1 if op.family in KEEPS_VALUES else None]
