"""The columns of the workbook's tables. What a reviewer needs comes first, within 1,280 pixels."""

from torchgraphviz.write.sheets import SCALE_FORMAT, Column

_COUNT_FORMAT = "#,##0"
_ID = Column("id", 7)
_SCALE = Column("scale", 13, SCALE_FORMAT, colour_scale=True)
_SCALE_RANGE = (Column("scale_min", 13, SCALE_FORMAT), Column("scale_max", 13, SCALE_FORMAT))
_DTYPE, _BITS, _SCHEME = Column("dtype", 9), Column("bits", 6), Column("scheme", 12)
_OFFSET, _FINDINGS = Column("offset", 8), Column("findings", 18)
_DETAILS = (
    Column("shape", 20),
    Column("zero_point"),
    Column("real_min", 12),
    Column("real_max", 12),
    Column("qmin", 8),
    Column("qmax", 8),
    Column("count", 8),
    Column("axis", 6),
    Column("block", 9),
    Column("stored_dtype"),
    Column("dim_order", 12),
    Column("op", 26),
    Column("graph", 16),
    Column("role", 11),
)
_NOTE = Column("note", 40)

ACTIVATION_COLUMNS = (
    *(_ID, Column("name", 24), Column("module", 40), _DTYPE, _SCALE, _OFFSET, _FINDINGS),
    *(_BITS, _SCHEME, *_DETAILS, *_SCALE_RANGE, _NOTE),
)
WEIGHT_COLUMNS = (
    *(_ID, Column("name", 38), Column("module", 22), _DTYPE, _BITS, _SCALE, *_SCALE_RANGE),
    *(_OFFSET, _FINDINGS, _SCHEME, Column("packed_bytes", 12, _COUNT_FORMAT), *_DETAILS, _NOTE),
    Column("min"),
    Column("max"),
    Column("samples", 50),
    Column("bytes", 12, _COUNT_FORMAT),
    Column("node", 26),
)
CHANNEL_COLUMNS = (
    Column("id", 8),
    Column("name", 44),
    Column("index", 8),
    Column("scale", 14, SCALE_FORMAT, colour_scale=True),
    Column("zero_point"),
    Column("offset", 8),
)
OP_COLUMNS = (
    Column("id", 8),
    Column("name", 28),
    Column("op", 36),
    Column("module", 34),
    Column("precision"),
    Column("backend", 18),
    Column("role", 9),
    Column("inputs", 16),
    Column("macs", 14, _COUNT_FORMAT),
    Column("parameter_bytes", 14, _COUNT_FORMAT),
    Column("graph", 16),
    Column("arguments", 60),
    Column("source", 70),
)
FINDING_COLUMNS = (
    Column("severity"),
    Column("rule", 22),
    Column("id", 8),
    Column("name", 30),
    Column("message", 110),
    Column("module", 30),
    Column("source", 70),
)
