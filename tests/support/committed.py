"""The small files in tests/files, which earlier releases wrote. None of this needs torch.

They stand for the baselines that users have committed, so they are never written again. Each
snapshot is named after its builder in recipes.py or pte_recipes.py, or else after its fault. An
archive holds the very program of the version 1 snapshot of its name, with the folders taken out of
its stack traces.
"""

import tarfile
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "files"
SMALL_SNAPSHOT = FOLDER / "snapshot_v1.json"
"""Has a symbolic size, branches, an infinite scale and a summary in under a hundred lines."""
ARCHIVES = {path.stem: path for path in sorted(FOLDER.glob("*_ep.pt2"))}


def _unpacked(version):
    with tarfile.open(FOLDER / f"snapshots_v{version}.tar.xz") as packed:
        return {Path(each.name).stem: packed.extractfile(each).read() for each in packed}


BY_VERSION = {version: _unpacked(version) for version in (1, 2, 3)}
SNAPSHOTS = BY_VERSION[1]
EVERY_SNAPSHOT = [(name, version) for version, named in BY_VERSION.items() for name in named]


def snapshot(name, version=1):
    """The path of a copy of a snapshot, in the test's own folder."""
    path = Path(f"{name}.v{version}.json")
    path.write_bytes(BY_VERSION[version][name])
    return path
