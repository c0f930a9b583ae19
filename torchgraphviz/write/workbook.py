"""The workbook of every tensor's scales and offsets."""

from itertools import islice
from pathlib import Path

from torchgraphviz.write import tables as t
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.sheets import new_workbook
from torchgraphviz.write.summary_sheet import fill_summary


def write_workbook(path: Path, contents: Contents) -> None:
    tables = t.Tables(contents.graph, contents.findings, contents.selected, contents.all_channels)
    with new_workbook(path) as book:
        fill_summary(book.create_sheet("Summary"), tables)
        book.add_table("Activations", t.ACTIVATION_COLUMNS, tables.activation_rows())
        book.add_table("Weights", t.WEIGHT_COLUMNS, tables.weight_rows())
        channels = tables.channel_rows()
        for start in range(0, tables.channel_total or 1, t.ROWS_PER_SHEET):
            rows = islice(channels, t.ROWS_PER_SHEET)
            book.add_table(t.channel_sheet(start)[0], t.CHANNEL_COLUMNS, rows)
        book.add_table("Ops", t.OP_COLUMNS, tables.op_rows())
        if contents.findings:
            book.add_table("Findings", t.FINDING_COLUMNS, tables.finding_rows())
        for add_sheet in contents.more_sheets:
            add_sheet(book)
