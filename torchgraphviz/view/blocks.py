"""Finds the blocks that repeat: by their module paths, or else from the order of the units.

A stack is always an unbroken stretch of the units, which come each after those that it reads. So
nothing leaves a stack and comes back to it, and its blocks can be drawn as one.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, pairwise

from msgspec import Struct

from torchgraphviz.ir import Graph
from torchgraphviz.ir.op import enclosing_paths
from torchgraphviz.view.cards import main_op
from torchgraphviz.view.layers import features_of, is_depthwise, window_of
from torchgraphviz.view.paths import block_families, common_path
from torchgraphviz.view.repeats import repeats_in
from torchgraphviz.view.units import Unit

_FEWEST_SIDE_BY_SIDE = 4


class Block(Struct, frozen=True):
    path: str
    """Its module, or nothing if it is none."""
    units: list[Unit]
    """They include those between it and the block before, such as a downsampling."""


Stack = list[Block]


def find_stacks(units: Sequence[Unit], graph: Graph) -> list[Stack]:
    """`units` are those of one method that compute, each after those that it reads."""
    stacks = list(_named_stacks(units))
    stacked = {unit for stack in stacks for block in stack for unit in block.units}
    for is_stacked, rest in groupby(units, stacked.__contains__):
        if not is_stacked:
            loose = list(rest)
            found = repeats_in(loose, [signature(unit, graph) for unit in loose], graph)
            for cuts in found:
                stack = _blocks([loose[a:b] for a, b in pairwise(cuts)])
                _part_from_its_head(stack, graph)
                follows = [_reads(*pair) for pair in pairwise(stack)]
                # The like paths of a query, a key and a value lie side by side, and are no blocks.
                if all(follows) or (not any(follows) and len(stack) >= _FEWEST_SIDE_BY_SIDE):
                    stacks.append(stack)
    return stacks


def _part_from_its_head(stack: Stack, graph: Graph) -> None:
    """A classifier can look like the layer that ends each block, but is the model's own."""
    *_, before, last = (block.units for block in stack)
    if len(last) > 1 and last[-1].is_layer and before[-1].is_layer:
        results = (id for op in (*last[-1].ops, *last[-1].views) for id in op.results)
        widths = [features_of(units[-1].ops[0], graph) for units in (before, last)]
        if not graph.returned.isdisjoint(results) and widths[0] != widths[1]:
            last.pop()


def is_in_series(stack: Stack) -> bool:
    """As opposed to side by side, as a model's heads are."""
    return any(_reads(*pair) for pair in pairwise(stack))


def _reads(earlier: Block, later: Block) -> bool:
    made = set(earlier.units)
    return any(source in made for unit in later.units for source in unit.sources)


def signature(unit: Unit, graph: Graph) -> tuple[Hashable, Hashable]:
    """What a unit does, and then its kernel and whether it widens. No width is part of it."""
    op = main_op(unit.ops)
    if not unit.is_layer:
        return op.family if op.family != "unknown" else op.title, None
    given, made = features_of(op, graph) or (0, 0)
    change = "same"
    if isinstance(given, int) and isinstance(made, int) and given != made:
        change = "wider" if made > given else "narrower"
    window = window_of(op, graph)
    is_pointwise = all(size == 1 for size in window)
    return (op.family, is_pointwise, is_depthwise(op, graph)), (window, change)


def _named_stacks(units: Sequence[Unit]) -> Iterator[Stack]:
    paths = dict.fromkeys(unit.path for unit in units if unit.is_layer)
    families = list(block_families(paths, may_skip_layers=True))
    # Blocks of one layer are left to the order, since a name such as `conv_1x1` looks numbered too.
    families = [(p, blocks) for p, blocks in families if max(map(len, blocks.values())) > 1]
    patterns = {block: pattern for pattern, blocks in families for block in blocks}

    def block_of(unit: Unit) -> str:
        return next(filter(patterns.__contains__, enclosing_paths(unit.path)), "")

    sizes = Counter(map(block_of, units))
    stacks: list[Stack] = [[]]
    between: list[Unit] = []
    for path, grouped in groupby(units, block_of):
        members = list(grouped)
        stack = stacks[-1]
        if not path:
            between = members
            continue
        is_alike = bool(stack) and patterns[stack[-1].path] == patterns[path]
        if stack and stack[-1].path == path:
            stack[-1].units.extend(between + members)
        elif is_alike and len(between) <= 2 * len(members):
            stack.append(Block(path, between + members))
        else:
            stacks.append([Block(path, members)])
        between = []

    def is_whole(block: Block) -> bool:
        return sum(block_of(unit) == block.path for unit in block.units) == sizes[block.path]

    for stack in stacks:
        # A block that has units elsewhere would seem to lack them.
        for whole, run in groupby(stack, is_whole):
            if whole and len(blocks := list(run)) > 1:
                yield blocks if is_in_series(blocks) else sorted(blocks, key=_by_number)


def _by_number(block: Block) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", block.path)]


def _blocks(runs: Sequence[list[Unit]]) -> Stack:
    """They go by their modules where each has one of its own."""
    paths = [common_path(unit.path for unit in run) for run in runs]
    is_named = all(paths) and len(set(paths)) == len(paths)
    return [Block(path if is_named else "", run) for path, run in zip(paths, runs, strict=True)]
