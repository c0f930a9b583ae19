"""Says how two encodings differ in all but their numbers."""

from collections.abc import Iterator
from typing import NamedTuple

from torchgraphviz.compare.diff_weights import axis_use
from torchgraphviz.ir import Encoding, Graph, Tensor
from torchgraphviz.ir.text import dtype_text


class Held(NamedTuple):
    tensor: Tensor
    encoding: Encoding
    graph: Graph

    @property
    def is_from_first_release(self) -> bool:
        """Its snapshots hold neither the blocks of a dynamic encoding nor whether it is off."""
        return self.graph.snapshot_version == 1

    @property
    def granularity(self) -> str:
        encoding, shape = self.encoding, self.tensor.shape or ()
        if encoding.block is None:
            return "per-tensor" if encoding.axis is None else "per-channel"
        *outer, last = encoding.block or (1,)
        if any(size != 1 for size in outer):
            sizes = (str(size) if isinstance(size, int) else "n" for size in encoding.block)
            return f"blocks of {'×'.join(sizes)}"
        if isinstance(last, str) or (last,) == shape[-1:]:
            return "per-channel" if self.tensor.is_weight else "per-token"
        return f"groups of {last}"

    @property
    def scale_count(self) -> int | None:
        return self.encoding.summary.count if self.encoding.summary else None

    @property
    def text(self) -> str:
        """Such as `int4, groups of 32`."""
        parts = [dtype_text(self.encoding), "dynamic" * (self.encoding.scheme == "dynamic")]
        return ", ".join(filter(None, [*parts, self.granularity.replace("per-tensor", "")]))


class FormChange(NamedTuple):
    """`old` and `new` are None for a trait that only one side states."""

    trait: str
    old: str | None = None
    new: str | None = None

    def __str__(self) -> str:
        old, new = self.old or "", self.new or ""
        # This gives `groups of 32 → 64`.
        shared = old.rpartition(" ")[0]
        return f"{old} → {new.removeprefix(f'{shared} ') if shared else new}"


def form_changes(old: Held, new: Held, crosses_backend: bool) -> list[FormChange]:
    found = (
        *_width(old.encoding, new.encoding, crosses_backend),
        *_sharing(old, new, crosses_backend),
    )
    return [change for change in found if change.old is None or change.old != change.new]


def _width(old: Encoding, new: Encoding, crosses_backend: bool) -> Iterator[FormChange]:
    if old.bits is None or new.bits is None:
        if (old.bits is None) != (new.bits is None):
            yield FormChange("width")
        elif old.dtype and new.dtype:
            yield FormChange("dtype", old.dtype, new.dtype)
    elif dtype_text(old) != dtype_text(new):
        yield FormChange("dtype", dtype_text(old), dtype_text(new))
    elif not crosses_backend:
        # A backend picks its own storage, and keeps no range but that of the dtype.
        yield FormChange("storage", f"stored as {old.dtype}", f"stored as {new.dtype}")
        yield FormChange("range", f"q {old.qmin}…{old.qmax}", f"q {new.qmin}…{new.qmax}")


def _sharing(old: Held, new: Held, crosses_backend: bool) -> Iterator[FormChange]:
    sides, schemes = (old, new), [old.encoding.scheme, new.encoding.scheme]
    if "unreadable" in schemes:
        return
    if old.encoding.is_off != new.encoding.is_off:
        states = ["switched off" if side.encoding.is_off else "on" for side in sides]
        is_unstated = any(side.is_from_first_release for side in sides)
        yield FormChange("switch") if is_unstated else FormChange("switch", *states)
    yield FormChange("timing", *("dynamic" if each == "dynamic" else "static" for each in schemes))
    if any(s.encoding.scheme == "dynamic" and s.is_from_first_release for s in sides):
        if old.granularity != new.granularity:
            yield FormChange("blocks")
        return
    if crosses_backend and old.scale_count is not None and old.scale_count == new.scale_count:
        # The backend may have reordered the axes, but not what they are for.
        uses = [axis_use(side.tensor.id, side.encoding.axis, side.graph) for side in sides]
        if None not in uses:
            yield FormChange("axis", *(f"channels along {use}" for use in uses))
    elif old.granularity != new.granularity:
        yield FormChange("granularity", old.granularity, new.granularity)
    elif (
        old.encoding.axis is not None
        and new.encoding.axis is not None
        and old.encoding.axis != new.encoding.axis
    ):
        yield FormChange("axis", f"axis {old.encoding.axis}", f"axis {new.encoding.axis}")
    elif old.scale_count is not None and new.scale_count is not None:
        yield FormChange("count", f"scales {old.scale_count:,}", f"scales {new.scale_count:,}")
