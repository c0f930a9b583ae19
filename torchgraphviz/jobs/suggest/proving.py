"""Lowers a model under its plan, verifies the file, and sees whether the plan splits a delegate."""

from collections import Counter
from typing import NamedTuple

from torch.export import ExportedProgram

from torchgraphviz.analysis.coverage import compute_ops
from torchgraphviz.argument_types import Batches
from torchgraphviz.cleanup import temporary_folder
from torchgraphviz.errors import TorchGraphvizError, first_line
from torchgraphviz.ir import Graph
from torchgraphviz.ir.graph import backend_of
from torchgraphviz.ir.text import counted, listed
from torchgraphviz.jobs.suggest.plan import Level
from torchgraphviz.jobs.verify import verify
from torchgraphviz.loading import read
from torchgraphviz.run.runtime.lowering import Lower, NotLoweredError, lower_here


class Partition(NamedTuple):
    """How a file is divided between its delegates and the portable kernels."""

    delegates: int
    outside: Counter[str]
    """The ops that compute outside every delegate."""

    @classmethod
    def of(cls, shipped: Graph) -> "Partition":
        outside = Counter(op.title for op in compute_ops(shipped) if not backend_of(op, shipped))
        return cls(sum(scope.kind == "delegate" for scope in shipped.scopes), outside)

    @property
    def is_whole(self) -> bool:
        return self.delegates == 1 and not self.outside

    def worse_than(self, before: "Partition | None") -> list[str]:
        """A sentence on what the plan has done to the file, if it is now in more parts."""
        delegates = counted(self.delegates, "delegate")
        if before is None:
            return [f"Its .pte has {delegates}. Without the plan the model does not lower."]
        left = self.outside - before.outside
        if self.delegates <= before.delegates and not left:
            return []
        text = (
            f"The plan SPLITS the model: its .pte has {delegates}, and {before.delegates} without"
        )
        return [f"{text}. It leaves {listed(left, 4)} outside them." if left else f"{text}."]


def prove_on_runtime(
    program: ExportedProgram, lower: Lower, batches: Batches
) -> tuple[Level, str, Partition | None]:
    """How far the program got, and what stopped it. A failure must not cost the caller the plan."""
    with temporary_folder() as folder:
        path = folder / "plan.pte"
        try:
            if failure := lower_here(program, lower, path):
                return "simulation", f"The plan FAILED to lower. {failure.text}", None
            partition = Partition.of(read(path))
            found = verify(path, program, batches)
        except NotLoweredError:
            return "lowering", "", None
        except TorchGraphvizError as error:
            return "lowering", f"Its .pte could not be verified: {first_line(error)}.", None
    if found.failed:
        reason = found.findings[0].message
        return "simulation", f"It lowers, but its .pte FAILS verify: {reason}", partition
    return "runtime" if found.passed else "lowering", " ".join(found.not_checked), partition


def partition_of(program: ExportedProgram, lower: Lower) -> Partition | None:
    """None if it does not lower."""
    with temporary_folder() as folder:
        path = folder / "model.pte"
        return None if lower_here(program, lower, path) else Partition.of(read(path))
