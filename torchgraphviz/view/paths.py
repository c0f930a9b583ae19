"""What module paths tell: which blocks repeat, and the shortest names that tell things apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile
from statistics import median

from torchgraphviz.ir.op import enclosing_paths

Blocks = dict[str, list[str]]
"""The paths of layers, by the path of their block."""
_LEAST_FILLED = 0.6
_NUMBER = re.compile(r"\d+")


def block_families(
    paths: Iterable[str], may_skip_layers: bool = False, depth: int = 0
) -> Iterator[tuple[str, Blocks]]:
    """Blocks whose paths differ only in numbers, each family with its pattern, such as `layers.*`.

    With `may_skip_layers`, a few layers may lie between the blocks, as where a stage downsamples.
    `depth` counts the numbered parts of a path to pass over.
    """
    found: dict[str, Blocks] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        numbered = [outer for outer in enclosing_paths(path)[:-1] if outer[-1:].isdigit()]
        if depth < len(numbered):
            found[_NUMBER.sub("*", numbered[depth])][numbered[depth]].append(path)
    for pattern, blocks in found.items():
        members = [path for layers in blocks.values() for path in layers]
        inner = list(block_families(members, may_skip_layers, depth + 1))
        is_finer = len(inner) == 1 and _is_finer(inner[0][1], blocks, may_skip_layers)
        is_mixed = may_skip_layers and bool(inner) and _filled_share(blocks) < _LEAST_FILLED
        if len(blocks) == 1 or is_finer or is_mixed:
            yield from inner
        elif max(layer_counts(blocks).values()) > 1:
            yield pattern, blocks


def _is_finer(inner: Blocks, outer: Blocks, may_skip_layers: bool) -> bool:
    """A ResNet's stages hold blocks, which say more than the stages do if they are alike."""
    if _filled_share(inner) < _LEAST_FILLED:
        return False
    skipped = layer_counts(outer).total() - layer_counts(inner).total()
    if not may_skip_layers:
        return not skipped
    size = median(map(len, inner.values()))
    return size > 1 and skipped < size * len(outer)


def _filled_share(blocks: Blocks) -> float:
    """It is 1 where every block has every layer."""
    counts = layer_counts(blocks)
    return counts.total() / (len(counts) * len(blocks))


def layer_counts(blocks: Blocks) -> Counter[str]:
    """How many blocks have each layer, by its path inside the block."""
    return Counter(path[len(block) + 1 :] for block, paths in blocks.items() for path in paths)


def is_within(path: str, module: str) -> bool:
    """Whether the path is the module's own, or lies below it."""
    return f"{path}.".startswith(f"{module}.")


def common_path(paths: Iterable[str]) -> str:
    """The innermost module that holds them all."""
    columns = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(same[0] for same in takewhile(lambda same: len(set(same)) == 1, columns))


def distinct_ends(paths: Sequence[str], taken: Collection[str] = ()) -> list[str]:
    """The shortest end of each path that no other has. A bare number keeps the name before it."""

    def ends(path: str) -> list[str]:
        parts = path.split(".")
        return [".".join(parts[start:]) for start in reversed(range(len(parts)))]

    counts = Counter(end for path in set(paths) for end in ends(path))

    def is_clear(end: str) -> bool:
        return counts[end] == 1 and not end.partition(".")[0].isdigit() and end not in taken

    return [next(filter(is_clear, ends(path)), path) for path in paths]


def distinct_parts(paths: Sequence[str]) -> list[str]:
    """The paths without the leading modules that they all have."""
    shared = common_path(paths)
    return [path.removeprefix(f"{shared}.") for path in paths]
