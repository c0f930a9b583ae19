"""Reads the files that ExecuTorch ships, with neither torch nor ExecuTorch.

In: the path of a .pte or a .ptd. Out: an `Assembly`, whose graph also has the file's parts and its
memory plan. `container` finds the bytes, `method` follows the instructions, and `delegates` hands
each blob to its backend's reader. Weights stay in the file until they are asked for.
"""

import os
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from torchgraphviz.dialects.xnnpack import XNNPACK
from torchgraphviz.ir import Ref
from torchgraphviz.ir.graph import Arena, Constants, MemoryPlan, Slot
from torchgraphviz.ir.op import Miswiring
from torchgraphviz.readers.assemble import Assembly, assemble
from torchgraphviz.readers.limits import DamageError, blaming
from torchgraphviz.readers.pte.compiled import ETHOS_U, vela_stream
from torchgraphviz.readers.pte.container import Claim, Container, DataFile, parts_of
from torchgraphviz.readers.pte.method import Method
from torchgraphviz.readers.pte.spans import CURE, in_memory, stored_values
from torchgraphviz.readers.pte.values import layout_of
from torchgraphviz.readers.pte.vulkan import output_count
from torchgraphviz.readers.pte.xnnpack import mark_miswirings
from torchgraphviz.readers.raw import RawGraph, RawNode, RawOutput, RawValue


def read_pte(path: str, weights: Sequence[str] = ()) -> Assembly:
    """`weights` are .ptd files that lie elsewhere than beside it."""
    with blaming(path, CURE):
        container = Container(path, weights)
        methods = [Method(plan, container) for plan in container.program["execution_plan"]]
        graphs = {method.name: method.read() for method in methods}
        if not graphs or len(graphs) < len(methods) or any("/" in n or not n for n in graphs):
            raise DamageError("its methods are missing, or lack names of their own")
    # Methods such as `get_max_seq_len` only return a constant.
    working = {n: raw for n, raw in graphs.items() if any(_is_computed(node) for node in raw.nodes)}
    assembly, ids = _assembled(path, working or graphs)
    for method in methods:
        ids |= {
            key: ids[inner] for key, inner in method.delegates.inner_keys.items() if inner in ids
        }
    claims = container.claims + [
        Claim(file.index, "graph", "index") for file in container.data_files
    ]
    claimed = {(claim.span.path, claim.span.start) for claim in claims}
    for named in (container.named, *(file.named for file in container.data_files)):
        rest = {k: s for k, s in named.items() if (s.path, s.start) not in claimed}
        claims += [Claim(span, "other data", key) for key, span in rest.items()]
    parts = tuple(part for file in container.files for part in parts_of(file, claims, ids))
    op_ids = {id(node): op_id for op_id, node in assembly.handles.items()}
    instructions = (
        replace(
            instruction,
            results=tuple(ids.get(k, "") for k in instruction.results),
            op=op_ids.get(id(node), ""),
        )
        for method in methods
        for instruction, node in method.instructions
    )
    assembly.graph = replace(
        assembly.graph,
        parts=parts,
        memory=_memory_plan(methods, ids),
        instructions=tuple(instructions),
        files=tuple(file.path for file in container.files),
        constant_methods=tuple(
            (name, _constants(raw))
            for name, raw in graphs.items()
            if working and name not in working
        ),
    )
    return assembly


def read_ptd(path: str) -> Assembly:
    """A graph that returns each stored tensor. What a delegate stored has no dtype or shape."""
    file = DataFile(path)
    nodes = []
    claims = [Claim(file.index, "graph", "index")]
    with blaming(path, CURE):
        for entry in file.entries:
            key, table = entry["key"], entry["tensor_layout"]
            span = file.named[key]
            node = RawNode(key, key, [RawValue(key)], "constant")
            if table:
                tensor = layout_of(table)
                layout = tensor.dtype, tensor.shape, tensor.dim_order
                node.results = [RawValue(key, *layout[:2], dim_order=tensor.dim_order)]
                node.values = stored_values(span.holding(*layout[:2]), *layout)
            nodes.append(node)
            claims.append(Claim(span, "scales" if key.startswith("scale_") else "weights", key=key))
    outputs = [RawOutput(Ref(node.name), name=node.name) for node in nodes]
    assembly, ids = _assembled(path, {"data": RawGraph(nodes, outputs)})
    assembly.graph = replace(assembly.graph, parts=tuple(parts_of(file.span, claims, ids)))
    return assembly


def _constants(method: RawGraph) -> Constants:
    stored = {Ref(node.results[0].key): node.values for node in method.nodes if node.results}
    return tuple(stored.get(output.value, output.value) for output in method.outputs)


def _is_computed(node: RawNode) -> bool:
    return node.role in ("input", "activation")


def _assembled(path: str, methods: Mapping[str, RawGraph]) -> tuple[Assembly, dict[str, str]]:
    """The graph, named after the file, and the id that each key has got."""
    pending = list(methods.values())
    while pending:
        for node in pending.pop().nodes:
            node.handle = node
            pending += [
                argument for argument in node.arguments.values() if isinstance(argument, RawGraph)
            ]
    assembly = assemble(methods, "file")
    ids = {}
    for id, handle in assembly.handles.items():
        assert isinstance(handle, RawNode)
        for index, result in enumerate(handle.results):
            if (tensor := f"{id}.{index}" if handle.returns_many else id) in assembly.graph.tensor:
                ids[result.key] = tensor
    name = os.path.splitext(os.path.basename(path))[0]
    assembly.graph = replace(assembly.graph, name=name)
    return assembly, ids


def _memory_plan(methods: Sequence[Method], ids: Mapping[str, str]) -> MemoryPlan:
    # Arena 0 stands for the constants, and is always empty.
    arenas = [Arena(m.name, i, size) for m in methods for i, size in enumerate(m.arenas) if i]
    slots = [
        Slot(ids[life.key], method.name, *life[1:])
        for method in methods
        for life in method.lifetimes
        if life.key in ids
    ]
    return MemoryPlan(tuple(arenas), tuple(slots))


def as_delegate(inner: RawGraph, backend: str, blob: bytes) -> RawGraph:
    """The graph that a backend was given, with what its blob shows to have happened to it since."""
    inner.backend = backend
    if backend == XNNPACK.name:
        mark_miswirings(inner, blob)
    elif ops := [node for node in inner.nodes if node.role == "activation" and node.results]:
        results = [out for out in inner.outputs if out.role == "output"]
        if backend == ETHOS_U and (vela := vela_stream(in_memory(blob))):
            dtypes = {Ref(value.key): value.dtype for node in inner.nodes for value in node.results}
            inputs = [node.results[0].dtype for node in inner.nodes if node.role == "input"]
            ops[-1].miswiring = vela.miswiring(inputs, [dtypes.get(out.value) for out in results])
        elif backend == "VulkanBackend" and output_count(in_memory(blob)) > len(results):
            ops[-1].miswiring = Miswiring("surplus")
    return inner
