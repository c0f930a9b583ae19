"""`torchgraphviz dump`."""

import click

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.analysis.cost import Cost, module_costs, op_costs, total_cost
from torchgraphviz.cli.options import progress, size_options
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.listing import COLUMNS, aligned, listing_rows
from torchgraphviz.ir.text import counted, printable
from torchgraphviz.loading import read
from torchgraphviz.view.focus import select

_COST_COLUMNS = ("MACs", "parameter bytes")


@click.command("dump")
@click.argument("model")
@click.option(
    "--focus", help="Only a module path or glob, a name, an id, an op type or source text."
)
@click.option("--cost", is_flag=True, help="Add MACs and parameter bytes, per op and per module.")
@size_options
def command(model: str, focus: str | None, cost: bool, sizes: Sizes) -> None:
    """List the ops, with their ids, shapes and encodings.

    \b
    Examples:
      torchgraphviz dump model.pt2
      torchgraphviz dump model.pt2 --focus rotary
      torchgraphviz dump model.pt2 --cost --set x_dim0=4
    """
    with progress(f"Reading {model}"):
        graph = read(model, sizes=sizes)
    shown = {*graph.op, *graph.tensor} if focus is None else select(graph, focus)
    ops = (op for op in graph.ops if op.id in shown)
    rows = [list(COLUMNS), *listing_rows(ops, (t for t in graph.tensors if t.id in shown))]
    click.echo(_with_costs(rows, graph, shown) if cost else aligned(rows))
    for symbol in graph.symbols:
        click.echo(printable(str(symbol)))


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
