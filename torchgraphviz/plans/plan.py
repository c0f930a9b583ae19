"""A plan and its file. Every version that was ever written has to keep opening.

Node names and ids differ from one export to the next, so an entry names ops by their module. It
covers all that run inside that module, unless `op`, `call` or `index` narrow it.
"""

import itertools
import json
import os
import re
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from torchgraphviz.errors import OptionError, ReadError, TorchGraphvizWarning
from torchgraphviz.ir.graph import near_matches
from torchgraphviz.ir.text import bytes_text
from torchgraphviz.readers.limits import parsed_json
from torchgraphviz.results.measurement import (
    OutputMetric,
    Parts,
    data_text,
    notebook_html,
    plain_text,
)
from torchgraphviz.write.files import write_file

QUANTIZER_ACTIONS = ("observer", "range", "dynamic", "int16", "float")
CONFIG_ACTIONS = ("group", "int8", "float")
"""Both are in the order of their cost."""
_ACTIONS = tuple(dict.fromkeys(QUANTIZER_ACTIONS + CONFIG_ACTIONS))
_SETTINGS = {"observer": ("observer",), "range": ("output", "input"), "group": ("group",)}
"""An action needs at least one of its own settings, and takes no other's."""
_ALTERNATIVES = re.compile(r"\{([^{}]*)\}")
_LAYER_NUMBER = re.compile(r"(?<![^.])(?:0|[1-9][0-9]*)(?![^.])")
_LARGEST_FLOAT32 = 3.4e38
_FromZero = Annotated[int, msgspec.Meta(ge=0)]
_FromOne = Annotated[int, msgspec.Meta(ge=1)]
VERSION = 1
Level = Literal["simulation", "lowering", "runtime"]
_LEVEL_TEXTS = {
    "simulation": "Proved in simulation only.",
    "lowering": "Proved in simulation and by lowering, but not on the runtime.",
    "runtime": "Proved on the real runtime, where its .pte passes verify.",
}
_CURE = "Correct it, or write it again with `suggest`."


class PlanChange(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    module: str
    """A path, in which `*` is any text and `{1,2}` either. The whole model is the empty path."""
    op: str | None = None
    """A family, such as `add` or `convolution`."""
    call: _FromZero | None = None
    """Which call of a module that runs several times."""
    index: _FromZero | None = None
    """Which of the module's ops of that family."""
    of: _FromOne | None = None
    """How many of them there are. If that changes, `index` may stand for another op."""
    action: str
    observer: str | None = None
    input: tuple[float, float] | None = None
    output: tuple[float, float] | None = None
    """The ranges to pin: of the activations that the op reads, and of its result."""
    group: _FromOne | None = None
    why: str = ""
    gain: str = ""
    cost: str = ""

    def __post_init__(self) -> None:
        """msgspec adds the entry's place in the file to each of these messages."""
        if self.action not in _ACTIONS:
            raise ValueError(f"Unknown action {self.action!r}: choose from {', '.join(_ACTIONS)}")
        if self.observer not in (None, "minmax", "histogram"):
            raise ValueError(f"Unknown observer {self.observer!r}: choose minmax or histogram")
        for action, keys in _SETTINGS.items():
            given = [key for key in keys if getattr(self, key) is not None]
            if action == self.action and not given:
                raise ValueError(f"The action {action} needs the key `{'` or `'.join(keys)}`")
            if action != self.action and given:
                raise ValueError(f"The key `{given[0]}` goes only with the action {action}")
        for low, high in filter(None, (self.input, self.output)):
            if not (low <= 0 <= high and 0 < high - low < _LARGEST_FLOAT32):
                raise ValueError(
                    f"Impossible range [{low:g}, {high:g}]: it must be finite, go from low to "
                    "high, and include 0"
                )
        if self.op is None and (self.index, self.of) != (None, None):
            raise ValueError("The keys `index` and `of` need the key `op`")
        if self.index is not None and self.of is not None and self.index >= self.of:
            raise ValueError(f"There is no index {self.index} of {self.of}: it counts from 0")
        if {"{", "}"} & set(_ALTERNATIVES.sub("", self.module)):
            raise ValueError(f"The braces in {self.module!r} are nested or not closed")

    @property
    def bare(self) -> "PlanChange":
        """Without the remarks, which change nothing."""
        return replace(self, why="", gain="", cost="")

    @property
    def place_text(self) -> str:
        """Such as `layer.0.attention: add[1]`."""
        text = self.module or "(whole model)"
        text += "" if self.call is None else f" call {self.call}"
        text += "" if self.op is None else f": {self.op}"
        return text + ("" if self.index is None or self.of == 1 else f"[{self.index}]")

    @property
    def action_text(self) -> str:
        ranges = (("input", self.input), ("output", self.output))
        pinned = ", ".join(f"{side} {ends[0]:g}…{ends[1]:g}" for side, ends in ranges if ends)
        texts = {"observer": f"{self.observer} observer", "group": f"groups of {self.group}"}
        return pinned or texts.get(self.action, self.action)

    def error(self, position: int, problem: str) -> OptionError:
        return OptionError(f"The plan's changes[{position}], {self.place_text}, {problem}")

    def paths(self, position: int, known: Collection[str], noun: str) -> list[list[str]]:
        """The known paths that each alternative of `module` stands for. Each must have some."""
        found = []
        for pattern in _alternatives(self.module):
            expression = re.compile(".*".join(map(re.escape, pattern.split("*"))))
            found.append([path for path in known if expression.fullmatch(path)])
            if not found[-1]:
                # A model is often wrapped in another, which puts a prefix on every path.
                longer = [path for path in known if path.endswith(f".{pattern}")]
                near = f" Did you mean {', '.join(longer[:4])}?" if longer else ""
                near = near or near_matches(pattern, known) or " Correct or remove the entry."
                raise self.error(position, f"matches nothing: no {noun} is {pattern!r}.{near}")
        return found


def _alternatives(module: str) -> list[str]:
    parts = _ALTERNATIVES.split(module)
    choices = (
        [each.strip() for each in part.split(",")] if i % 2 else [part]
        for i, part in enumerate(parts)
    )
    return ["".join(each) for each in itertools.product(*choices)]


def merged(changes: Iterable[PlanChange]) -> tuple[PlanChange, ...]:
    """Entries that differ only in their layer's number become one: `layer.{2,5}.ffn`.

    It has the reason of the first of them.
    """
    groups: dict[PlanChange, list[PlanChange]] = defaultdict(list)
    for change in changes:
        pattern = _LAYER_NUMBER.sub("*", change.module, count=1)
        groups[replace(change.bare, module=pattern)].append(change)
    found = []
    for alike, (first, *others) in groups.items():
        if others:
            numbers = sorted(int(_LAYER_NUMBER.findall(c.module)[0]) for c in (first, *others))
            braces = "{" + ",".join(map(str, numbers)) + "}"
            first = replace(first, module=alike.module.replace("*", braces))
        found.append(first)
    return tuple(found)


def allowed_actions(allow: Iterable[str], known: Collection[str]) -> set[str]:
    names = [allow] if isinstance(allow, str) else list(allow)
    for name in names:
        if name not in known:
            raise OptionError(
                f"allow has {name!r}, but this kind of quantizer takes {', '.join(known)}."
                + near_matches(str(name), known)
            )
    return set(names)


class Figures(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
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
    before: Figures
    after: Figures
    batches: int
    unseen: bool
    """Whether those batches were kept from both calibration and the search."""
    notes: tuple[str, ...] = ()
    checksum: str
    """Of the changes that were measured, so that an edited plan claims nothing."""

    def metric_of(self, figures: Figures) -> OutputMetric:
        return OutputMetric(self.metric, self.output, float(figures.score), self.count)


class _File(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    changes: tuple[PlanChange, ...]
    proof: Proof | None = None


@dataclass(frozen=True, repr=False)
class Plan:
    """PlanChanges to what a quantizer does. `print` gives a table of them, and what was proved."""

    changes: tuple[PlanChange, ...] = ()
    proof: Proof | None = None
    """None for a plan that was written or edited by hand, as are the properties below."""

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
        from torchgraphviz.plans.configs import is_config, planned_config
        from torchgraphviz.plans.quantizer import PlannedQuantizer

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

    def __repr__(self) -> str:
        return plain_text(*self._parts())

    def _repr_html_(self) -> str:
        return notebook_html(*self._parts())

    def _parts(self) -> Parts:
        rows = [[c.action_text, c.why, c.gain, c.cost, c.place_text] for c in self.changes]
        table = [["change", "why", "gain", "cost", "where"], *rows] if rows else [["No changes."]]
        if self.proof is None:
            return [], table, ["Not proved: this plan was written or edited by hand."]
        return [*_headline(self.proof)], table, [_LEVEL_TEXTS[self.proof.level], *self.proof.notes]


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
        unknown = re.search("unknown field `(.*?)`", str(error))
        keys = (
            PlanChange.__struct_fields__ if "$.changes" in str(error) else _File.__struct_fields__
        )
        near = near_matches(unknown[1], keys) if unknown else ""
        raise ReadError(f"{path} is not a valid plan: {error}.{near or f' {_CURE}'}") from None
