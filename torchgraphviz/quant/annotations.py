"""Encodings that observers and backends state outright."""

from collections.abc import Iterator

from torchgraphviz.ir.op import Op
from torchgraphviz.ir.tensor import Tensor
from torchgraphviz.quant.parameters import encoding_from
from torchgraphviz.quant.program import Conversion, Fact, Holding, Program, first_argument, ids_in


def annotated(op: Op, program: Program) -> Iterator[Fact]:
    annotations = program.annotations.get(op.id, ())
    if op.target.startswith("observer."):
        if (source := program.tensor(first_argument(op))) and op.results:
            found = [encoding_from(a.parameters, source.shape, program) for a in annotations]
            encoding = found[0] if found else None
            yield Conversion("fake" if found else "same", source.id, op.results[0], encoding)
        return
    for annotation in annotations:
        if annotation.argument is None:
            ids, consumer = op.results[annotation.index : annotation.index + 1], annotation.consumer
        else:
            ids, consumer = ids_in(op.arguments.get(annotation.argument)), op.name
        for id in ids:
            shape = program.tensors[id].shape
            yield Holding(id, encoding_from(annotation.parameters, shape, program), consumer)


def annotated_source(tensor: Tensor, program: Program) -> Iterator[Fact]:
    for annotation in program.annotations.get(tensor.id, ()):
        encoding = encoding_from(annotation.parameters, tensor.shape, program)
        yield Holding(tensor.id, encoding, annotation.consumer)
