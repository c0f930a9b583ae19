"""The small files in tests/files, which the first release wrote. None of this needs torch.

They stand for the baselines that users have committed, so they are never written again. Each
snapshot is named after its builder in recipes.py, or else after its fault. An archive holds the
very program of the snapshot of its name, with the folders taken out of its stack traces.
"""

import tarfile
from pathlib import Path

FOLDER = Path(__file__).with_name("files")
SMALL_SNAPSHOT = FOLDER / "snapshot_v1.json"
"""Has a symbolic size, branches, an infinite scale and a summary in under a hundred lines."""
ARCHIVES = {path.stem: path for path in sorted(FOLDER.glob("*_ep.pt2"))}

with tarfile.open(FOLDER / "snapshots_v1.tar.xz") as _packed:
    SNAPSHOTS = {Path(each.name).stem: _packed.extractfile(each).read() for each in _packed}


def snapshot(name):
    """The path of a copy of a version 1 snapshot, in the test's own folder."""
    path = Path(f"{name}.v1.json")
    path.write_bytes(SNAPSHOTS[name])
    return path
