"""How two encodings differ in form, and which of those differences a backend may make."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchgraphviz.compare.change import Change
from torchgraphviz.compare.ledger import Case, Noteworthy, Reason, State, change_of
from torchgraphviz.dialects import backend_running
from torchgraphviz.dialects.rows import Backend
from torchgraphviz.ir import Encoding, Graph, Tensor
from torchgraphviz.ir.dtypes import rounded_to, storage_bits
from torchgraphviz.ir.text import dtype_text, encoding_text, joined, range_text


class EncodedTensor(NamedTuple):
    """An encoding, and the tensor that has it."""

    tensor: Tensor
    encoding: Encoding
    graph: Graph

    @property
    def granularity(self) -> str:
        encoding = self.encoding
        shape = self.tensor.shape or ()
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
    def backend(self) -> Backend:
        """That of the first op that reads the tensor under this encoding."""
        for op in self.graph.consumers(self.tensor.id):
            if any(operand.encoding == self.encoding for operand in op.operands):
                return backend_running(op, self.graph)
        return Backend()

    @property
    def scale_count(self) -> int | None:
        return self.encoding.summary.count if self.encoding.summary else None

    @property
    def text(self) -> str:
        """Such as `int4, groups of 32`."""
        parts = [dtype_text(self.encoding), "dynamic" if self.encoding.scheme == "dynamic" else ""]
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


def width_changes(old: Encoding, new: Encoding, crosses_backend: bool) -> Iterator[FormChange]:
    if old.bits is None or new.bits is None:
        if (old.bits is None) != (new.bits is None):
            yield FormChange("width")
        elif old.dtype and new.dtype:
            yield FormChange("dtype", old.dtype, new.dtype)
    elif dtype_text(old) != dtype_text(new):
        yield FormChange("dtype", dtype_text(old), dtype_text(new))
    else:
        # A backend picks its own storage, and does not keep a symmetric range's missing end.
        if not crosses_backend:
            yield FormChange("storage", f"stored as {old.dtype}", f"stored as {new.dtype}")
        gaps = (old.qmin or 0) - (new.qmin or 0), (old.qmax or 0) - (new.qmax or 0)
        if not crosses_backend or max(map(abs, gaps)) > 1:
            yield FormChange("range", f"q {old.qmin}…{old.qmax}", f"q {new.qmin}…{new.qmax}")


def judge_forms(
    program: EncodedTensor, lowered: EncodedTensor, forms: list[FormChange]
) -> tuple[State, Reason]:
    """What a backend may do to the form of an encoding whose numbers it has kept."""
    old = program.encoding
    new = lowered.encoding
    traits = {form.trait for form in forms}
    is_for_the_tensor = old.scheme == new.scheme == "dynamic" and old.block is None
    if is_for_the_tensor and traits == {"granularity"} and lowered.backend.scales_each_token:
        reason = "The dynamic scales of {} are one for each token, not for the tensor."
        return "explained", Noteworthy(reason)
    if traits <= {"dtype", "range"} and old.qmin is not None and new.qmin is not None:
        is_wider = new.qmin <= old.qmin and (old.qmax or 0) <= (new.qmax or 0)
        if is_wider and program.tensor.is_static:
            return "explained", "The values of {} are stored in a wider integer."
        if is_wider:
            return "different", Case.WIDENED
    return "different", ""


def judge_rounding(program: EncodedTensor, lowered: EncodedTensor) -> tuple[State, Reason]:
    """A backend may keep scales in a narrower dtype than the program does."""
    old, new = program.encoding, lowered.encoding
    if storage_bits(new.scale_dtype) != 16 or not lowered.backend.narrows_scales:
        return "different", ""
    if old.scales is None or new.scales is None:
        return "hidden", "The snapshot holds only a summary of the scales of {}, which are rounded."
    is_rounded = np.array_equal(rounded_to(old.scales, new.scale_dtype), new.scales)
    if is_rounded and np.array_equal(np.asarray(old.zero_points), np.asarray(new.zero_points)):
        return "explained", Noteworthy(f"The scales of {{}} are rounded to {new.scale_dtype}.")
    return "different", ""


def sharing_changes(
    old: EncodedTensor, new: EncodedTensor, crosses_backend: bool
) -> Iterator[FormChange]:
    """How two encodings differ in which values share a scale, and in when it is chosen."""
    sides, schemes = (old, new), [old.encoding.scheme, new.encoding.scheme]
    if "unreadable" in schemes:
        return
    if old.encoding.is_off != new.encoding.is_off:
        states = ["switched off" if side.encoding.is_off else "on" for side in sides]
        is_unstated = any("switches" in side.graph.unstated for side in sides)
        yield FormChange("switch") if is_unstated else FormChange("switch", *states)
    yield FormChange(
        "timing", *("dynamic" if scheme == "dynamic" else "static" for scheme in schemes)
    )
    axes = old.encoding.axis, new.encoding.axis
    if any(s.encoding.scheme == "dynamic" and "dynamic blocks" in s.graph.unstated for s in sides):
        if old.granularity != new.granularity:
            yield FormChange("blocks")
    elif crosses_backend and old.scale_count is not None and old.scale_count == new.scale_count:
        return  # The backend may have reordered the axes. `_compare_sharing` follows them.
    elif old.granularity != new.granularity:
        yield FormChange("granularity", old.granularity, new.granularity)
    elif None not in axes and axes[0] != axes[1]:
        yield FormChange("axis", f"axis {axes[0]}", f"axis {axes[1]}")
    elif old.scale_count is not None and new.scale_count is not None:
        yield FormChange("count", f"scales {old.scale_count:,}", f"scales {new.scale_count:,}")


def form_text(side: EncodedTensor, changed: dict[str, str]) -> str:
    """The usual text, and those of the changed traits that it leaves out."""
    summary, hidden = side.encoding.summary, ["storage", "range", "count"]
    if side.encoding.scheme == "dynamic":
        hidden += ["granularity", "axis"]
    parts = [changed[trait] for trait in hidden if trait in changed]
    low, high = (summary.real_min, summary.real_max) if summary else (None, None)
    # Scales of two widths cannot be compared, but the real values that they reach can.
    if "dtype" in changed and low is not None and high is not None:
        parts.append(f"range {range_text(low, high)}")
    return "  ".join([encoding_text(side.encoding), *parts])


def lone_encoding_change(
    old: Tensor, new: Tensor, before: EncodedTensor | None, after: EncodedTensor | None
) -> Change:
    """The change of a tensor that gained or lost an encoding, perhaps beside one that it keeps."""
    lone = before or after
    assert lone is not None
    texts, forms = [], []
    for tensor, encoded in ((old, before), (new, after)):
        kept = [encoding for encoding in tensor.encodings if encoding != lone.encoding]
        shown = [EncodedTensor(tensor, encoding, lone.graph) for encoding in kept]
        if encoded:
            shown = [*shown, encoded] if old.encodings and new.encodings else [encoded]
        plain = tensor.dtype or "not quantized"
        texts.append("; ".join(encoding_text(side.encoding) for side in shown) or plain)
        distinct = list(dict.fromkeys(side.text for side in shown))
        if len(distinct) < len(shown):
            forms.append(f"{joined(distinct)} with {len(shown)} different scales")
        else:
            forms.append(
                f"both {joined(distinct)}" if len(shown) == 2 else joined(distinct) or plain
            )
    pair = before.encoding if before else None, after.encoding if after else None
    return change_of("encoding", old, new, *texts, encodings=pair, group_text=" → ".join(forms))
