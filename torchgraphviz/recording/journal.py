"""What the script's process leaves for ours. It is saved at each event, as any may be the last."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from torchgraphviz.ir.lowering import HookUse, Stage
from torchgraphviz.write.files import write_file


@dataclass(frozen=True)
class Failure:
    error: str
    line: str
    call: str = ""
    """The watched function that raised it, if one did."""
    was_caught: bool = True


@dataclass
class Journal:
    folder: str
    """Where the snapshots go."""
    scratch: str
    """A temporary folder, which holds this journal too."""
    stages: dict[int, Stage] = field(default_factory=dict)
    hooks: dict[str, HookUse] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    running: str = ""
    """The call that has begun and not ended, with its line."""
    awaiting_export: str = ""
    """The line of a call of `quantize_` that no export has followed yet."""
    failure: Failure | None = None
    """The exception that ended the script or, if it caught that, its last call."""

    @property
    def path(self) -> Path:
        return Path(self.scratch, "journal.json")

    def snapshot_path(self, stage: Stage) -> Path:
        return Path(self.folder, f"{stage.name}.json")

    def given_path(self, stage: Stage) -> Path:
        """The snapshot of the part of a program that a backend was given."""
        return Path(self.scratch, f"{stage.name}.json")

    def save(self) -> None:
        write_file(self.path, json.dumps(msgspec.to_builtins(self)))


def read_journal(path: str | Path) -> Journal:
    # msgspec's own JSON refuses the surrogates that stand for a file name's undecodable bytes.
    return msgspec.convert(json.loads(Path(path).read_bytes()), Journal, str_keys=True)
