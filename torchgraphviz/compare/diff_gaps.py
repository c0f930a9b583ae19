"""Counts what could not be compared, so that it is never taken for equal."""

from collections import defaultdict

from torchgraphviz.checks.context import opaque_results
from torchgraphviz.ir import Graph
from torchgraphviz.ir.text import counted

_MOST_NAMED = 6
_SENTENCES = {
    "summary": (
        "changed tensor",
        "A snapshot has only a summary of the scales of {count}, so channels are not listed for "
        "them and the tolerance does not apply.",
    ),
    "encoding": ("tensor", "Only one program states the {names} of the encoding of {count}."),
    "layout": ("input", "Only one program states the memory layout of {count}."),
    "unread": ("op", "The arguments {names} of {count} cannot be read."),
    "arguments": (
        "op",
        "Some arguments of {count} ({names}) have no counterpart in the other form.",
    ),
    "precision": ("op", "It is not known whether {count} ({names}) compute in float."),
    "not new": ("finding", "{count} ({names}) could not be looked for in the old program."),
    "not fixed": ("finding", "{count} ({names}) can no longer be looked for."),
    "pieces": ("finding", "{count} ({names}) came or went with the pieces of a lowered op."),
}


class Gaps:
    def __init__(self, old: Graph, new: Graph) -> None:
        self._graphs = {"old": old, "new": new}
        self._ids: dict[str, set[object]] = defaultdict(set)
        self._names: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, gap: str, id: object, *names: str) -> None:
        self._ids[gap].add(id)
        self._names[gap] |= dict.fromkeys(names)

    def sentences(self) -> tuple[str, ...]:
        found = []
        for side, graph in self._graphs.items():
            schemes = ([e.scheme for e in tensor.encodings] for tensor in graph.tensors)
            if count := sum("unreadable" in each for each in schemes):
                tensors = counted(count, "tensor")
                found.append(f"The scales of {tensors} of the {side} program cannot be read.")
            if count := len(opaque_results(graph)):
                delegates = counted(count, "delegate")
                found.append(f"The {side} program has {delegates} that cannot be opened.")
        for gap, (noun, sentence) in _SENTENCES.items():
            if ids := self._ids.get(gap):
                names = list(self._names[gap])
                listed = ", ".join(names[:_MOST_NAMED] + ["…"] * (len(names) > _MOST_NAMED))
                found.append(sentence.format(count=counted(len(ids), noun), names=listed))
        return tuple(found)
