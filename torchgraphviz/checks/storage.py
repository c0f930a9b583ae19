"""Rules about what a .pte stores, stores twice or leaves out."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from torchgraphviz.checks.context import Answer, CannotCheck, Context, Fault, for_each
from torchgraphviz.checks.weights import values_of
from torchgraphviz.ir import Tensor, element_count
from torchgraphviz.ir.flow import is_written_before_it_is_read
from torchgraphviz.ir.graph import Part
from torchgraphviz.ir.tensor import sample_positions
from torchgraphviz.ir.text import dtype_text, range_text

SMALLEST_WASTE = 1024
"""It is in bytes. Padding alone costs a small tensor as much."""
INITIALIZE_IT = "To store it, pass InitializedMutableBufferPass([name]) to ExecutorchBackendConfig."
_PROBES = 16
_HASHED_ELEMENTS = 1 << 22


def _states(context: Context) -> Iterator[tuple[str, Tensor]]:
    return ((tensor.id, tensor) for tensor in context.graph.tensors if tensor.starts_unset)


@for_each(_states)
def unset_state(tensor: Tensor, context: Context) -> Fault | None:
    """A live program still has the value that was meant. The file has lost it."""
    if is_written_before_it_is_read(tensor, context.graph):
        return None
    if context.graph.parts:
        seen = "The file holds no first value for this state"
        return Fault("info", seen, f"`verify` tells whether the program had one. {INITIALIZE_IT}")
    stats = tensor.stats
    if stats is None or stats.low == stats.high == 0:
        return None
    return Fault(
        "error",
        f"This state starts from {range_text(stats.low, stats.high)}, which the .pte leaves out",
        f"The runtime is wrong from the first call. {INITIALIZE_IT}",
    )


def _weights(context: Context) -> Iterator[tuple[str, tuple[Tensor, Part]]]:
    for part in context.graph.parts:
        if part.kind == "weights" and part.tensors and part.bytes >= SMALLEST_WASTE:
            yield part.tensors[0], (context.graph.tensor[part.tensors[0]], part)


@for_each(_weights)
def stored_wide(item: tuple[Tensor, Part], context: Context) -> Fault | None:
    tensor, part = item
    widths = [encoding.bits for encoding in tensor.encodings if encoding.is_static]
    count = element_count(tensor.shape)
    if not count or not widths or None in widths:
        return None
    needed = count * max(filter(None, widths)) // 8
    if part.bytes < 2 * needed or part.bytes - needed < SMALLEST_WASTE:
        return None
    return Fault(
        "warning",
        f"{dtype_text(tensor.encodings[0])} values are stored in {part.bytes * 8 // count} bits "
        f"each: {part.bytes:,} bytes for {needed:,}",
        "No backend has packed this weight; see why its layer is among the fallbacks.",
    )


def stored_twice(context: Context) -> Iterator[Answer]:
    """ExecuTorch shares equal data among kernels, and among delegates, but not between the two."""
    alike = defaultdict(list)
    for _, (tensor, part) in _weights(context):
        alike[part.bytes, tensor.dtype].append(tensor)
    for (size, _), tensors in alike.items():
        if len(tensors) < 2:
            continue
        try:
            # A few values tell nearly all weights apart, so that hardly any is read in full.
            equal = [
                equal for some in _groups(tensors, _probes) for equal in _groups(some, _digest)
            ]
        except CannotCheck:
            yield from (Answer(tensor.id, None) for tensor in tensors)
            continue
        for first, *copies in equal:
            seen = f"The same {size:,} bytes are stored again, as {first.id} {first.name}"
            advice = "Run both uses in one backend, or neither, so that they share their data."
            yield from (Answer(copy.id, Fault("warning", seen, advice)) for copy in copies)


def _groups(tensors: list[Tensor], key: Callable[[Tensor], bytes]) -> list[list[Tensor]]:
    found = defaultdict(list)
    for tensor in tensors:
        found[key(tensor)].append(tensor)
    return [group for group in found.values() if len(group) > 1]


def _probes(tensor: Tensor) -> bytes:
    values = values_of(tensor)
    return np.asarray(values.flat[sample_positions(values.size, _PROBES)]).tobytes()


def _digest(tensor: Tensor) -> bytes:
    digest = hashlib.sha256()
    # Loading a mapped weight afresh gives back the pages already read.
    for start in range(0, element_count(tensor.shape) or 0, _HASHED_ELEMENTS):
        digest.update(values_of(tensor).flat[start : start + _HASHED_ELEMENTS].tobytes())
    return digest.digest()
