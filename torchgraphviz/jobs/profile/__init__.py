"""`profile`: the time of each op and delegate of a .pte, from a run here or from a device's ETDump.

matching.py    gives the times in a dump to the ops of the file, and needs no torch
result.py      the `Timing`
overlay.py     how `draw_graph` shows it
"""

import os
from pathlib import Path

from torchgraphviz.argument_types import Batches, DataFiles, Program
from torchgraphviz.cleanup import temporary_folder
from torchgraphviz.errors import OptionError
from torchgraphviz.jobs.profile.matching import timing_in
from torchgraphviz.jobs.profile.result import HERE, Timing
from torchgraphviz.loading import read
from torchgraphviz.run import open_runnable
from torchgraphviz.run.inputs import batches_of


def profile(
    path: Program,
    inputs: Batches | None = None,
    *,
    names: Program | None = None,
    etdump: str | os.PathLike[str] | None = None,
    method: str | None = None,
    weights: DataFiles = (),
) -> Timing:
    """Give the time of each portable op and each delegate of a `.pte`, the slowest first.

    Args:
        path: The `.pte` file.
        inputs: As for `measure`, to run it on ExecuTorch's runtime on this computer.
        names: Where to take module paths and source lines from, as for `read`.
        etdump: In place of `inputs`, the ETDump that a runner wrote, such as on a device.
        method: Which of several methods to run, or which the dump is of.
        weights: `.ptd` files that do not lie beside the `.pte`.
    """
    if (inputs is None) == (etdump is None):
        raise OptionError("Give either inputs, to run the file here, or the etdump of a run.")
    graph = read(path, names=names, weights=weights)
    if not graph.files:
        raise OptionError("Only a .pte can be profiled. Pass the file that to_executorch() gives.")
    if etdump is not None:
        place = f"the device that wrote {Path(etdump).name}, if its clock counts nanoseconds"
        return timing_in(graph, os.fspath(etdump), method, place, names)
    model = open_runnable(graph, method)
    from torchgraphviz.run.runtime.file_model import FileModel

    assert isinstance(model, FileModel)
    with temporary_folder() as folder:
        dump = os.path.join(folder, "times")
        model.write_times(batches_of(inputs, model), dump)
        return timing_in(graph, dump, model.method, HERE, names)
