"""One entry of a plan: which ops it names, and what it does to them.

Node names and ids differ from one export to the next, so an entry names ops by their module. It
covers all that run inside that module, unless `op`, `call` or `index` narrow it.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Annotated

import msgspec
from msgspec.structs import replace

from torchgraphviz.errors import OptionError
from torchgraphviz.ir.op import split_at_layer
from torchgraphviz.ir.text import near_matches

QUANTIZER_ACTIONS = ("observer", "range", "dynamic", "int16", "float")
CONFIG_ACTIONS = ("group", "int8", "float")
"""Both are in the order of their cost."""
_ACTIONS = tuple(dict.fromkeys(QUANTIZER_ACTIONS + CONFIG_ACTIONS))
_SETTINGS = {"observer": ("observer",), "range": ("output", "input"), "group": ("group",)}
"""An action needs at least one of its own settings, and takes no other's."""
_ALTERNATIVES = re.compile(r"\{([^{}]*)\}")
_LARGEST_FLOAT32 = 3.4e38
_FromZero = Annotated[int, msgspec.Meta(ge=0)]
_FromOne = Annotated[int, msgspec.Meta(ge=1)]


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
        """The change without its remarks, which change nothing."""
        return replace(self, why="", gain="", cost="")

    @property
    def place_text(self) -> str:
        """Such as `layer.0.attention: add[1]`."""
        text = self.module or "(whole model)"
        if self.call is not None:
            text += f" call {self.call}"
        if self.op is not None:
            text += f": {self.op}"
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
        [choice.strip() for choice in part.split(",")] if i % 2 else [part]
        for i, part in enumerate(parts)
    )
    return ["".join(pieces) for pieces in itertools.product(*choices)]


def merged(changes: Iterable[PlanChange]) -> tuple[PlanChange, ...]:
    """Entries that differ only in their layer's number become one: `layer.{2,5}.ffn`.

    It has the reason of the first of them.
    """
    groups: dict[object, list[PlanChange]] = defaultdict(list)
    for change in changes:
        before, _, rest = split_at_layer(change.module)
        groups[before, rest, replace(change.bare, module="")].append(change)
    entries = []
    for first, *others in groups.values():
        before, _, rest = split_at_layer(first.module)
        numbers = sorted(split_at_layer(change.module)[1] or 0 for change in (first, *others))
        module = before + "{" + ",".join(map(str, numbers)) + "}" + rest
        entries.append(replace(first, module=module) if others else first)
    return tuple(entries)


def allowed_actions(allow: Iterable[str], known: Collection[str]) -> set[str]:
    names = [allow] if isinstance(allow, str) else list(allow)
    for name in names:
        if name not in known:
            raise OptionError(
                f"allow has {name!r}, but this kind of quantizer takes {', '.join(known)}."
                + near_matches(str(name), known)
            )
    return set(names)
