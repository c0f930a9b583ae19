"""A plan and its file. Every version that was ever written has to keep opening."""

import json
import os
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from torchgraphviz.errors import OptionError, ReadError, TorchGraphvizWarning
from torchgraphviz.ir.measured import OutputMetric, data_text
from torchgraphviz.ir.printing import Printed, Section
from torchgraphviz.ir.text import bytes_text, near_matches
from torchgraphviz.jobs.suggest.changes import PlanChange
from torchgraphviz.readers.limits import parsed_json
from torchgraphviz.write.files import write_file

VERSION = 1
Level = Literal["simulation", "lowering", "runtime"]
_LEVEL_TEXTS = {
    "simulation": "Proved in simulation only.",
    "lowering": "Proved in simulation and by lowering, but not on the runtime.",
    "runtime": "Proved on the real runtime, where its .pte passes verify.",
}
_CURE = "Correct it, or write it again with `suggest`."


class ScoreAndSize(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    score: float | Literal["inf", "-inf", "nan"]
    packed_bytes: int | None


class Proof(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What `suggest` measured, on the model and the data that it was given."""

    level: Level
    goal: str
    reached: bool
    metric: str
    output: str
    count: int
    before: ScoreAndSize
    after: ScoreAndSize
    batches: int
    unseen: bool
    """Whether those batches were kept from both calibration and the search."""
    notes: tuple[str, ...] = ()
    checksum: str
    """It is that of the changes that were measured, so that an edited plan claims nothing."""

    def metric_of(self, figures: ScoreAndSize) -> OutputMetric:
        return OutputMetric(self.metric, self.output, float(figures.score), self.count)


class _File(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    changes: tuple[PlanChange, ...]
    proof: Proof | None = None


@dataclass(frozen=True, repr=False, init=False)
class Plan(Printed):
    """Changes to what a quantizer does. `print` gives a table of them, and what was proved.

    Each change is a dict with the keys of an entry in a plan's file, such as a workbook's
    `plan_entry` with an `action` added.
    """

    changes: tuple[PlanChange, ...]
    proof: Proof | None
    """None for a plan that was written or edited by hand, as are the properties below."""

    def __init__(
        self,
        changes: Iterable[PlanChange | Mapping[str, object]] = (),
        proof: Proof | None = None,
    ) -> None:
        object.__setattr__(self, "changes", _checked(changes))
        object.__setattr__(self, "proof", proof)

    @property
    def reached(self) -> bool | None:
        return self.proof.reached if self.proof else None

    @property
    def proved(self) -> Level | None:
        return self.proof.level if self.proof else None

    @property
    def before(self) -> OutputMetric | None:
        return self.proof.metric_of(self.proof.before) if self.proof else None

    @property
    def after(self) -> OutputMetric | None:
        return self.proof.metric_of(self.proof.after) if self.proof else None

    @property
    def packed_bytes(self) -> int | None:
        return self.proof.after.packed_bytes if self.proof else None

    def apply(self, quantizer: object) -> Any:
        """A new PT2E quantizer with these changes, or for a torchao config an `FqnToConfig`.

        An entry that matches nothing raises once that meets the model, in `prepare_pt2e` or
        `quantize_`.
        """
        from torchgraphviz.jobs.suggest.configs import is_config, planned_config
        from torchgraphviz.jobs.suggest.quantizer import PlannedQuantizer

        planned = planned_config if is_config(quantizer) else PlannedQuantizer
        return planned(quantizer, self.changes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON with a line for each change."""
        changes = ",".join(f"\n    {_json(change)}" for change in self.changes)
        fields = [f'"version": {VERSION}', f'"changes": [{changes}\n  ]']
        if self.proof:
            items = msgspec.to_builtins(self.proof).items()
            proof = ",".join(f'\n    "{key}": {_json(value)}' for key, value in items)
            fields.append(f'"proof": {{{proof}\n  }}')
        write_file(Path(path), "{\n  " + ",\n  ".join(fields) + "\n}\n")

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Plan":
        file = _read_file(Path(path))
        if file.proof is None or file.proof.checksum == checksum(file.changes):
            return cls(file.changes, file.proof)
        warnings.warn(
            f"{path} was edited after it was measured, so its figures are left out. "
            "Remove its `proof`, or run `suggest` again.",
            TorchGraphvizWarning,
            stacklevel=2,
        )
        return cls(tuple(replace(change, gain="", cost="") for change in file.changes))

    def contents(self, most: int | None) -> Iterator[Section]:
        """Every change is listed, since a plan is applied whole."""
        if self.proof:
            yield Section([*_headline(self.proof)])
        if rows := [
            [change.action_text, change.why, change.gain, change.cost, change.place_text]
            for change in self.changes
        ]:
            columns = zip(["change", "why", "gain", "cost", "where"], *rows, strict=True)
            filled = [column for column in columns if any(column[1:])]
            yield Section(table=list(zip(*filled, strict=True)))
        else:
            yield Section(["No changes."])
        if self.proof:
            yield Section([_LEVEL_TEXTS[self.proof.level], *self.proof.notes])
        else:
            yield Section(["Not proved: this plan was written or edited by hand."])


def checksum(changes: Sequence[PlanChange]) -> str:
    return f"{zlib.crc32(_json([change.bare for change in changes]).encode()):08x}"


def _headline(proof: Proof) -> Iterator[str]:
    yield f"Goal {'reached' if proof.reached else 'NOT reached'}: {proof.goal}."
    text = f"{proof.metric_of(proof.before)} → {proof.metric_of(proof.after).value_text}"
    text += f" on {data_text(proof.batches, is_random=False)} that the search "
    yield text + ("did not use." if proof.unseen else "used too. Give three or more to keep some.")
    before, after = proof.before.packed_bytes, proof.after.packed_bytes
    if before is not None and after is not None:
        yield f"Packed size {bytes_text(before)} → {bytes_text(after)}."


def _json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value), ensure_ascii=False)


def _read_file(path: Path) -> _File:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ValueError(f"the key `{key}` is repeated in {str(dict(pairs))[:100]}")
        return dict(pairs)

    try:
        data = path.read_bytes()
    except OSError as error:
        raise ReadError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    document = parsed_json(data, str(path), _CURE, object_pairs_hook=without_repeats)
    version = document.get("version") if isinstance(document, dict) else None
    if isinstance(version, int) and version != VERSION:
        raise ReadError(
            f"{path} has version {version}, and we read plans of version {VERSION}. "
            "Check that it is a plan, or upgrade torchgraphviz."
        )
    try:
        return msgspec.convert(document, _File)
    except (msgspec.ValidationError, UnicodeError) as error:
        cure = _near_keys(error) or f" {_CURE}"
        raise ReadError(f"{path} is not a valid plan: {error}.{cure}") from None


def _checked(changes: object) -> tuple[PlanChange, ...]:
    """Checks the changes by the rules of the file, and with its messages."""
    cure = ' Give a list of dicts, such as [json.loads(plan_entry) | {"action": "float"}].'
    if isinstance(changes, str | Mapping | os.PathLike) or not isinstance(changes, Iterable):
        raise OptionError(
            f"A plan is not made from a {type(changes).__name__}.{cure} Plan.read opens a file."
        )
    try:
        return msgspec.convert({"version": VERSION, "changes": list(changes)}, _File).changes
    except (msgspec.ValidationError, UnicodeError) as error:
        raise OptionError(
            f"That is not a valid plan: {error}.{_near_keys(error) or cure}"
        ) from None


def _near_keys(error: Exception) -> str:
    """A sentence on what a misspelt key may have meant, or nothing."""
    unknown = re.search("unknown field `(.*?)`", str(error))
    keys = PlanChange.__struct_fields__ if "$.changes" in str(error) else _File.__struct_fields__
    return near_matches(unknown[1], keys) if unknown else ""
