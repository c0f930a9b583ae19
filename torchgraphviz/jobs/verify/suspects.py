"""Says which of the ops that reading could not compare are the most likely to be at fault.

None of this proves a difference. It places one that a run has shown, and it keeps a run that
rounding has coarsened from vouching for ops that lowering would not have made.
"""

import torch

from torchgraphviz.compare.pairing import Correspondence, without_constants
from torchgraphviz.compare.steps import Island
from torchgraphviz.dialects import backend_defining, families_of, work_of
from torchgraphviz.ir import Op
from torchgraphviz.jobs.verify.unrounded import has_tag, is_elementwise


def suspicion(island: Island, pairs: Correspondence) -> tuple[bool, bool, bool]:
    """A key to sort by. What lowering would not make ranks highest, and constants lowest."""
    varying = without_constants(island, pairs)
    return lost_op(varying) is not None, is_suspect(island, pairs), any(varying)


def telling_part(island: Island, pairs: Correspondence) -> Island:
    """Its ops that depend on the inputs, if any do. A mask comes first and says little."""
    varying = without_constants(island, pairs)
    return varying if any(varying) else island


def is_suspect(island: Island, pairs: Correspondence) -> bool:
    """Whether the file has other ops there than lowering would make. That proves nothing yet."""
    program, shipped = pairs.old, pairs.new
    varying = without_constants(island, pairs)
    if not varying.looks_lowered:
        # An op that is not elementwise may have become a view.
        return bool(varying.new) or any(map(is_elementwise, varying.old))
    backends = {backend_defining(op) for op in varying.new if op.spec.is_kernel}
    for op in varying.old:
        # Where its inputs are paired, an op that the backend has would have been paired too.
        is_known = any(work_of(op) in families_of(backend) for backend in backends)
        sources = (program.views.source_of(operand) for operand in op.operands)
        has_inputs = all(tensor.is_static or tensor.id in program.partner for tensor in sources)
        if op.id not in program.link and is_known and has_inputs and is_elementwise(op):
            return shipped.is_fully_described
    return False


def lost_op(island: Island) -> Op | None:
    """The program's first that the file lacks, although lowering does not split a core op."""
    kept = {work_of(op) for op in island.new}
    lost = (op for op in island.old if work_of(op) not in kept and has_tag(op, torch.Tag.core))
    return next(lost, None)
