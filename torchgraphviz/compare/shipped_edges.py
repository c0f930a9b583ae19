"""Compares what a .pte takes and returns with what its program does."""

from collections.abc import Iterator

from torchgraphviz.ir import Graph, Tensor
from torchgraphviz.ir.text import counted, type_text


def paired_methods(program: Graph, shipped: Graph) -> dict[str, str]:
    """For each of the file's methods, the program's: by name, unless each has only one."""
    theirs, ours = ([s.name for s in g.scopes if s.kind == "method"] for g in (program, shipped))
    if len(theirs) == len(ours) == 1:
        return {ours[0]: theirs[0]}
    return {name: name for name in ours if name in theirs}


def edge_differences(program: Graph, shipped: Graph) -> Iterator[str]:
    """Sentences without their full stops. Dtypes may differ, as when inputs are quantized."""
    methods = paired_methods(program, shipped)
    if not methods:
        yield "The file and the program have no method in common"
    for ours, theirs in methods.items():
        for noun, find in (("input", _inputs), ("output", _outputs)):
            wanted, found = find(program, theirs), find(shipped, ours)
            if len(wanted) != len(found):
                yield f"The file has {counted(len(found), noun)}, and the program {len(wanted)}"
                continue
            for index, (old, new) in enumerate(zip(wanted, found, strict=True)):
                if old and new and not _fits(old, new):
                    texts = type_text(new), type_text(old)
                    yield f"The file's {noun} {index} is {texts[0]}, and the program's {texts[1]}"


def _inputs(graph: Graph, method: str) -> list[Tensor | None]:
    return [tensor for tensor in graph.tensors if tensor.role == "input" and tensor.scope == method]


def _outputs(graph: Graph, method: str) -> list[Tensor | None]:
    returned = (out for out in graph.outputs if out.role == "output" and out.scope == method)
    return [graph.tensor.get(out.tensor or "") for out in returned]


def _fits(old: Tensor, new: Tensor) -> bool:
    """A file has the upper bound of a symbolic size, and XNNPACK gives a scalar one axis."""
    if not old.shape or not new.shape:
        return True
    pairs = zip(old.shape, new.shape, strict=False)
    return len(old.shape) == len(new.shape) and all(a == b or isinstance(a, str) for a, b in pairs)
