"""The sheet `Backend`."""

from torchgraphviz.jobs.locate.result import Localization
from torchgraphviz.write.columns import (
    Column,
    decibel_column,
    path_column,
)
from torchgraphviz.write.sheets import Book

_BACKEND_COLUMNS = (
    Column("id"),
    Column("name"),
    path_column("module"),
    Column("outcome"),
    decibel_column("sqnr_db", is_shaded=True),
    Column("steps", digits=3),
    Column("source", 90),
)


def add_backend_sheet(book: Book, located: Localization) -> None:
    rows = (
        [
            op.id,
            op.name,
            op.module,
            "differs" if op.differs else "agrees",
            op.sqnr_db,
            op.steps,
            op.source,
        ]
        for op in located.ops
    )
    if located.ops:
        book.add_table("Backend", _BACKEND_COLUMNS, rows, frozen_columns=2)
