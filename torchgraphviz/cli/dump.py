"""`torchgraphviz dump`."""

import dataclasses

import click

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.analysis.cost import (
    NOT_PLANNED,
    Cost,
    arena_bytes,
    bytes_by_kind,
    module_costs,
    op_costs,
    scratch_bytes,
    total_cost,
    with_live_bytes,
)
from torchgraphviz.cli.options import etdump_option, names_option, size_options, weights_option
from torchgraphviz.cli.streams import progress
from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Graph
from torchgraphviz.ir.graph import listing, listing_notes
from torchgraphviz.ir.text import aligned, counted, printable, type_text
from torchgraphviz.loading import read
from torchgraphviz.view.focus import select

_COST_COLUMNS = ("MACs", "parameter bytes")
_MEMORY_COLUMNS = ("id", "name", "graph", "arena", "address", "bytes", "first", "last", "type")


@click.command("dump")
@click.argument("model")
@click.option(
    "--focus", help="Only a module path or glob, a name, an id, an op type or source text."
)
@click.option("--cost", is_flag=True, help="Add MACs and parameter bytes, per op and per module.")
@click.option("--memory", is_flag=True, help="List a .pte's memory plan and its size instead.")
@names_option
@weights_option
@etdump_option
@size_options
def dump_command(
    model: str,
    focus: str | None,
    cost: bool,
    memory: bool,
    names: str | None,
    weights: tuple[str, ...],
    etdump: str | None,
    sizes: Sizes,
) -> None:
    """List the ops, with their ids, shapes and encodings.

    \b
    Examples:
      torchgraphviz dump model.pt2
      torchgraphviz dump model.pt2 --focus rotary
      torchgraphviz dump model.pt2 --cost --set x_dim0=4
      torchgraphviz dump model.pte --memory --names model.etrecord
    """
    if [cost, memory, bool(etdump)].count(True) > 1:
        raise OptionError(
            "--cost, --memory and --etdump give different tables. Ask for one at a time."
        )
    with progress(f"Reading {model}"):
        graph = read(model, sizes=sizes, names=names, weights=weights)
    shown = {*graph.op, *graph.tensor} if focus is None else select(graph, focus)
    if memory:
        click.echo(_memory_text(graph, shown))
        return
    if etdump:
        from torchgraphviz.jobs.profile import profile

        timing = profile(graph, etdump=etdump)
        ops = tuple(op for op in timing.ops if not shown.isdisjoint((op.id, *op.inner)))
        click.echo(dataclasses.replace(timing, ops=ops).text())
        return
    rows = listing(graph, shown)
    click.echo(_with_costs(rows, graph, shown) if cost else aligned(rows))
    for line in listing_notes(graph):
        click.echo(line)


def _with_costs(rows: list[list[str]], graph: Graph, shown: set[str]) -> str:
    costs = op_costs(graph, shown)
    cells = [_COST_COLUMNS, *(_cells(costs.get(row[0], Cost())) for row in rows[1:])]
    by_op = [[*row[:-1], *added, row[-1]] for row, added in zip(rows, cells, strict=True)]
    whole = total_cost(costs.values())
    by_module = [[path, *_cells(cost)] for path, cost in module_costs(graph, costs).items()]
    by_module = [row for row in by_module if any(row[1:])]
    notes = ""
    if whole.uncounted:
        notes += f"\n? marks {counted(whole.uncounted, 'op')} whose MACs are unknown."
    if any(scope.kind in ("branch", "loop") for scope in graph.scopes):
        notes += "\nEvery branch and loop body is counted once."
    totals = aligned([["module", *_COST_COLUMNS], *by_module, ["total", *_cells(whole)]])
    return f"{aligned(by_op)}\n\n{totals}{notes}"


def _cells(cost: Cost) -> tuple[str, str]:
    macs = f"{cost.macs:,}" if isinstance(cost.macs, int) else cost.macs
    stored = (f"{dtype} {count:,}" for dtype, count in cost.parameter_bytes.items())
    return " + ".join(filter(None, (macs, "?" if cost.uncounted else ""))), "; ".join(stored)


def _memory_text(graph: Graph, shown: set[str]) -> str:
    if graph.memory is None:
        raise OptionError(
            f"{graph.name} has no memory plan, since only a .pte has one. Pass the .pte that "
            "to_executorch() gives, or use --cost."
        )
    slots = with_live_bytes(graph.memory)
    rows = [list(_MEMORY_COLUMNS)]
    for slot, _ in slots:
        if (tensor := graph.tensor[slot.tensor]).id in shown or tensor.op_id in shown:
            numbers = slot.arena, slot.address, slot.bytes, slot.first, slot.last
            cells = tensor.id, tensor.name, slot.method, *(f"{n:,}" for n in numbers)
            rows.append([*cells, type_text(tensor)])
    lines = []
    for method, size in arena_bytes(graph.memory).items():
        arenas = counted(sum(arena.method == method for arena in graph.memory.arenas), "arena")
        own = ((alive, slot.first) for slot, alive in slots if slot.method == method)
        peak, position = max(own, key=lambda moment: moment[0], default=(0, 0))
        lines.append(
            f"{method} needs {size:,} bytes in {arenas}. "
            f"At most {peak:,} are alive, at instruction {position:,}."
        )
        if scratch := scratch_bytes(graph)[method]:
            lines[-1] = (
                f"{method} needs {size + scratch:,} bytes: {scratch:,} of scratch that a delegate "
                f"states, and {size:,} in {arenas}, of which at most {peak:,} are alive."
            )
    if any(scope.kind == "delegate" and scope.scratch is None for scope in graph.scopes):
        lines.append(f"{NOT_PLANNED}: its inner tensors and packed weights come on top.")
    for file in dict.fromkeys(part.file for part in graph.parts):
        kinds = bytes_by_kind(part for part in graph.parts if part.file == file)
        shares = ", ".join(f"{kind} {size:,}" for kind, size in kinds)
        lines.append(f"{file} has {sum(size for _, size in kinds):,} bytes: {shares}.")
    return "\n".join([aligned(rows), "", *map(printable, lines)])
