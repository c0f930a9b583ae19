"""Encodings that observers and backends state outright."""

from collections.abc import Iterator
from dataclasses import replace

from torchgraphviz.ir.dtypes import is_real, storage_bits
from torchgraphviz.ir.families import axes_of
from torchgraphviz.ir.op import Annotation, Op, Parameters
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.quant.evidence import Evidence, first_argument, ids_in
from torchgraphviz.quant.facts import Conversion, Fact, Stated
from torchgraphviz.quant.parameters import as_stored, encoding_from


def annotations(evidence: Evidence) -> Iterator[Fact]:
    graph = evidence.graph
    for id, found in evidence.annotations.items():
        for annotation in found if id not in graph.op else ():
            encoding = encoding_from(annotation.parameters, graph.tensor[id].shape, evidence)
            yield Stated(id, encoding, annotation.consumer)
    for op in graph.ops:
        if op.target.startswith("observer."):
            yield from _observed(op, evidence)
            continue
        if op.family == "size":  # Arm copies a reshape's notes to the op that makes its shape.
            continue
        for annotation in evidence.annotations.get(op.id, ()):
            if annotation.argument is None:
                yield from _on_result(op, annotation, evidence)
            else:
                yield from _on_argument(op, annotation, evidence)


def _observed(op: Op, evidence: Evidence) -> Iterator[Fact]:
    if not (source := evidence.tensor(first_argument(op))) or not op.results:
        return
    if found := evidence.annotations.get(op.id):
        encoding = encoding_from(found[0].parameters, source.shape, evidence)
        yield Conversion("fake_quantize", source.id, op.results[0], encoding)
    else:
        yield Conversion("same", source.id, op.results[0])


def _on_result(op: Op, annotation: Annotation, evidence: Evidence) -> Iterator[Fact]:
    given = annotation.parameters
    for id in op.results[annotation.index : annotation.index + 1]:
        tensor, reader = evidence.graph.tensor[id], evidence.only_reader(id)
        # Arm leaves a layer's note on the op that now gives its accumulator.
        if not _fits(given, tensor) and reader and reader.family == "requantize":
            tensor = evidence.graph.tensor[reader.results[0]]
        if _fits(given, tensor):
            yield Stated(
                tensor.id, encoding_from(given, tensor.shape, evidence), annotation.consumer
            )


def _on_argument(op: Op, annotation: Annotation, evidence: Evidence) -> Iterator[Fact]:
    for id in ids_in(op.arguments.get(annotation.argument or "")):
        given, tensor = annotation.parameters, evidence.graph.tensor[id]
        shape, is_weight = tensor.shape or (), annotation.argument == op.argument_name("weight")
        outputs = axes_of("O", op.spec.weight_layout or "", len(shape))
        if op.spec.is_kernel and is_weight and outputs and given.axis is not None:
            # The backend has permuted the weight, and the note still has the axis from before.
            block = tuple(1 if axis in outputs else size for axis, size in enumerate(shape))
            given = replace(given, block_size=block)
        if _fits(given, tensor) and annotation.argument not in op.spec.helpers:
            encoding = encoding_from(given, tensor.shape, evidence)
            yield Stated(id, as_stored(encoding, id, evidence), op.name)


def _fits(given: Parameters, tensor: Tensor) -> bool:
    """A note about eight bits is stale on a tensor that a later pass has widened."""
    stated, stored = storage_bits(given.dtype), storage_bits(tensor.dtype)
    return is_real(tensor.dtype) or not stated or not stored or stored <= max(stated, 8)
