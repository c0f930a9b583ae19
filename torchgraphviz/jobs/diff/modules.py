"""Says in a few words which modules a change is in."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from torchgraphviz.compare.steps import grouped
from torchgraphviz.ir import Graph
from torchgraphviz.ir.op import split_at_layer
from torchgraphviz.ir.text import counted, joined

_MOST_NAMED = 6
_MOST_CHARACTERS = 220


def modules_text(modules: Iterable[str], graph: Graph) -> str:
    """Such as `` `layers.{0-2,29}.mlp` and `head` ``, or nothing for a graph without modules.

    Where there are too many, the modules around them are named.
    """
    known = {path: place for place, path in enumerate(dict.fromkeys(op.module for op in graph.ops))}
    if not any(known):
        return ""
    paths = sorted(dict.fromkeys(modules), key=lambda path: known.get(path, len(known)))
    every = _numbers_by_stem(known)
    depth = max(path.count(".") for path in paths) + 1
    while True:
        names = _patterns([".".join(path.split(".")[:depth]) for path in paths], every)
        if depth == 1 or (len(names) <= _MOST_NAMED and len("".join(names)) <= _MOST_CHARACTERS):
            break
        depth -= 1
    texts = [f"`{name}`" if name else "the top-level `forward`" for name in names[:_MOST_NAMED]]
    if rest := names[_MOST_NAMED:]:
        texts.append(counted(len(rest), "more module"))
    return joined(texts)


def _patterns(paths: list[str], every: dict[str, set[int]]) -> list[str]:
    """Paths that differ only in their first number become one, with `*` if they have them all."""
    parts = (split_at_layer(path) for path in dict.fromkeys(paths))
    names = []
    for (stem, rest), found in grouped(((stem, rest), n) for stem, n, rest in parts).items():
        numbers = sorted(number for number in found if number is not None)
        if not numbers:
            names.append(stem)
        elif not stem and not rest and len(numbers) <= _MOST_NAMED:
            names += map(str, numbers)  # These are the layers of a Sequential.
        elif stem and len(numbers) > 1 and set(numbers) == every.get(stem):
            names.append(f"{stem}*{rest}")
        else:
            names.append(stem + _spans(numbers) + rest)
    return names


def _numbers_by_stem(modules: Collection[str]) -> dict[str, set[int]]:
    """The first number in each path, by what precedes it."""
    found = defaultdict(set)
    for stem, number, _ in map(split_at_layer, modules):
        if number is not None:
            found[stem].add(number)
    return found


def _spans(numbers: list[int]) -> str:
    runs = grouped((number - index, number) for index, number in enumerate(numbers)).values()
    texts = (f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)
    return f"{{{','.join(texts)}}}" if len(numbers) > 1 else str(numbers[0])
