"""Gives a .pte, or QNN's op wrappers, the module paths, weight names and source lines it lost."""

from collections.abc import Collection, Iterator
from itertools import takewhile

from msgspec.structs import replace

from torchgraphviz.analysis.ports import Port, ports_of
from torchgraphviz.compare import correspond, ledger_of
from torchgraphviz.compare.pairing import Correspondence
from torchgraphviz.compare.steps import Link
from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Encoding, Graph, Op, Tensor, element_count
from torchgraphviz.ir.families import LAYERS
from torchgraphviz.ir.flow import own_encoding
from torchgraphviz.ir.op import ModuleCall
from torchgraphviz.ir.tensor import COMPUTED
from torchgraphviz.ir.text import counted, dtype_text, listed, type_text
from torchgraphviz.quant.block_scales import in_layout_of_qnn, rounded
from torchgraphviz.quant.port_scales import lacks_its_scale, with_missing_scales

_Modules = tuple[ModuleCall, ...]
_LEAST_SHARE_OF_OPS = 0.3
_LEAST_SHARE_OF_LAYERS = 0.9


def with_names(graph: Graph, source: Graph) -> Graph:
    if len(source.methods) == 1 and len(graph.methods) > 1:
        pairs = _pairs_with_its_method(graph, source)
    else:
        pairs = correspond(source, graph)
    if cause := _why_another_model(pairs):
        raise OptionError(
            f"The names are from another model than {graph.name}. {cause}. Give the ETRecord or "
            "the program that it was lowered from."
        )
    return named_after(pairs)


def _pairs_with_its_method(graph: Graph, source: Graph) -> Correspondence:
    """A program with one method stands for the graph's method that it differs least from."""
    (own_name,) = source.methods
    # Export calls every method `forward`, so only another name says which one is meant.
    if own_name != "forward" and own_name in graph.methods:
        return correspond(source, graph)
    candidates = {name: correspond(source, graph, {own_name: name}) for name in graph.methods}
    fitting = [name for name, pairs in candidates.items() if not _why_another_model(pairs)]
    if len(fitting) > 1:
        differences = {name: _count_differences(candidates[name]) for name in fitting}
        fitting = [name for name in fitting if differences[name] == min(differences.values())]
    if not fitting or own_name in fitting:
        return candidates.get(own_name) or candidates[graph.methods[0]]
    if len(fitting) > 1:
        raise OptionError(
            f"The names fit several methods of {graph.name}: {listed(fitting)}. Say which they "
            f"are for, as in names={{{fitting[0]!r}: program}}."
        )
    return candidates[fitting[0]]


def _count_differences(pairs: Correspondence) -> int:
    return sum(entry.state == "different" for entry in ledger_of(pairs).entries)


def named_after(pairs: Correspondence) -> Graph:
    """The new graph. An op with no counterpart still has no source line."""
    graph = pairs.new.graph
    links = _links(pairs)
    originals = {id: link.old.op for id, link in links.items()} | _same_views(pairs)
    ops = {op.id: _named_op(op, originals[op.id]) if op.id in originals else op for op in graph.ops}
    for island in pairs.islands:
        # The pieces of one op are that op's. Those of several lie in the module around them all.
        wholes = [op for op in island.old if op.role == "compute"]
        modules = _common([op.modules for op in wholes]) or ()
        source = wholes[0].source if len({op.source for op in wholes}) == 1 else None
        for piece in island.new:
            if piece.family != "delegate" and not piece.modules:
                ops[piece.id] = replace(piece, modules=modules, source=source)
    ops |= _placed_between(ops, originals.keys(), graph)
    tensors = tuple(_named_tensor(tensor, pairs, ops, originals.keys()) for tensor in graph.tensors)
    named = replace(graph, ops=tuple(ops.values()), tensors=tensors, record=None)
    scales = {port.tensor.id: encoding for port, encoding in borrowed_scales(pairs) if port.tensor}
    return with_block_scales(with_missing_scales(named, scales), pairs)


def with_block_scales(graph: Graph, pairs: Correspondence) -> Graph:
    """QNN's binding hides block scales. They are the program's, as its builder rounds them."""
    if graph.stage != "wrappers":
        return graph
    found: dict[str, Encoding] = {}
    for link in _links(pairs).values():
        layer = link.old.op
        old = link.old.op.operand("weight")
        new = link.new.op.operand("weight")
        if old and new and old.encoding and new.encoding and "BLOCKWISE" in new.encoding.note:
            shape = pairs.old.graph.tensor[old.tensor].shape
            compiled = rounded(old.encoding, shape, layer)
            if encoding := in_layout_of_qnn(compiled, shape, layer, graph.tensor[new.tensor].shape):
                found[new.tensor] = encoding
    return with_missing_scales(graph, found)


def borrowed_scales(pairs: Correspondence) -> Iterator[tuple[Port, Encoding]]:
    """The file's integer ports that have no scale, each with the one that the program gives it."""
    for program_method, file_method in pairs.methods:
        originals = {
            (port.role, port.index): port for port in ports_of(pairs.old.graph, program_method)
        }
        for port in ports_of(pairs.new.graph, file_method):
            original = originals.get((port.role, port.index))
            if port.role == "state" or not (original and original.encoding and port.tensor):
                continue
            # torch keeps 16 bits in int32, where the file has uint16.
            encoding, dtype = original.encoding, port.tensor.dtype
            fits = encoding.scheme == "per-tensor" and dtype in (
                encoding.dtype,
                dtype_text(encoding),
            )
            if fits and lacks_its_scale(port.tensor):
                note = "taken from the program; the file does not state it"
                yield port, replace(encoding, dtype=dtype, note=note)


def _links(pairs: Correspondence) -> dict[str, Link]:
    graphs = pairs.old.graph, pairs.new.graph
    return {id: link for id, link in pairs.new.link.items() if _has_one_size(link, *graphs)}


def _same_views(pairs: Correspondence) -> dict[str, Op]:
    """The program's view that has the place and the shape of each of a backend's, by its id."""
    old = pairs.old
    new = pairs.new
    originals = {}
    ends = [(a.operand, b.operand) for _, a, b in pairs.outputs() if a and b]
    for first, second in [*(pair for link in pairs.links for pair in link.operands), *ends]:
        if not (first and second):
            continue
        old_views = old.views.trail(first).views
        by_form = {(old.graph.op[view.op_id].family, view.shape): view for view in old_views}
        for view in new.views.trail(second).views:
            if same := by_form.get((new.graph.op[view.op_id].family, view.shape)):
                originals[view.op_id] = old.graph.op[same.op_id]
    return originals


def _has_one_size(link: Link, source: Graph, graph: Graph) -> bool:
    """Two layers in one place are not the same layer if their weights differ in size."""
    old, new = link.old.op.operand("weight"), link.new.op.operand("weight")
    if not old or not new or "?" in (link.new.op.spec.weight_layout or ""):
        return True
    weights = source.tensor[old.tensor], graph.tensor[new.tensor]
    counts = {element_count(weight.shape) for weight in weights if weight.is_stored}
    return len(counts - {None}) < 2


def _why_another_model(pairs: Correspondence) -> str:
    """Layers with weights decide. Other ops may have been split up or fused on the way."""
    graph = pairs.new.graph
    links = _links(pairs)
    methods = [method for _, method in pairs.methods] or graph.methods
    ops = [op for op in graph.ops if op.role == "compute" and op.family != "delegate"]
    ops = [op for op in ops if graph.method_of(op) in methods]
    weights = ((op, op.operand("weight")) for op in ops if op.family in LAYERS)
    layers = [op for op, weight in weights if weight and graph.tensor[weight.tensor].is_stored]
    noun, share = ("layers", _LEAST_SHARE_OF_LAYERS) if layers else ("ops", _LEAST_SHARE_OF_OPS)
    deciding = layers or ops
    paired = sum(op.id in links for op in deciding)
    if paired < share * len(deciding):
        return f"Only {paired:,} of its {len(deciding):,} {noun} are in them"
    return _other_ends(pairs) if graph.stage == "file" else ""


def _other_ends(pairs: Correspondence) -> str:
    """How the file's methods, inputs or outputs differ from the program's, if they do."""
    program, shipped = pairs.old.graph, pairs.new.graph
    for old_method, new_method in pairs.methods:
        for noun, find in (("input", Graph.inputs_of), ("output", Graph.outputs_of)):
            wanted, given = len(find(program, old_method)), len(find(shipped, new_method))
            if wanted != given:
                return f"The file has {counted(given, noun)}, and the program {wanted}"
        for old, new in zip(
            program.inputs_of(old_method), shipped.inputs_of(new_method), strict=True
        ):
            if pairs.old.views.count(old.id) not in (None, element_count(new.shape)):
                return f"The file takes {type_text(new)}, and the program {type_text(old)}"
    return "" if pairs.methods else "The file and the program have no method in common"


def _named_op(op: Op, original: Op) -> Op:
    return replace(
        op,
        modules=original.modules,
        source=original.source,
        fallback_reason=op.fallback_reason or original.fallback_reason,
    )


def _placed_between(ops: dict[str, Op], paired: Collection[str], graph: Graph) -> dict[str, Op]:
    """What lowering added or split off goes into the innermost module that encloses its place."""
    loose = [op for op in graph.ops if op.is_shown and op.id not in paired and not op.modules]
    modules = {id: op.modules for id, op in ops.items() if id in paired or op.modules}

    def after(op: Op) -> _Modules | None:
        readers = (reader.id for id in op.results for reader in graph.consumers(id))
        return _common([modules[id] for id in readers if id in modules])

    for op in reversed(loose):
        if (later := after(op)) is not None:
            modules[op.id] = later
    starts = set()
    for op in loose:
        makers = (graph.tensor[operand.tensor].op_id for operand in op.operands)
        earlier = [modules[id] for id in makers if id in modules and id not in starts]
        shared = [_common([stack, modules.get(op.id, stack)]) or () for stack in earlier]
        if op.family == "requantize" and op.id in modules and own_encoding(op, graph):
            continue  # A quantize serves the ops that read it.
        if shared:
            modules[op.id] = max(shared, key=len)
        else:
            starts.add(op.id)
    for op in reversed(loose):
        if op.id in starts:
            modules[op.id] = after(op) or ()
    return {op.id: replace(op, modules=modules[op.id]) for op in loose}


def _common(stacks: list[_Modules]) -> _Modules | None:
    shared = takewhile(lambda calls: len(set(calls)) == 1, zip(*stacks, strict=False))
    return tuple(calls[0] for calls in shared) if stacks else None


def _named_tensor(
    tensor: Tensor, pairs: Correspondence, ops: dict[str, Op], paired: Collection[str]
) -> Tensor:
    if tensor.role == "activation":
        return replace(tensor, module=ops[tensor.op_id].module)
    original = pairs.old.graph.tensor.get(pairs.new.partner.get(tensor.id, ""))
    # QNN's tools know an input by the name in its wrapper.
    if original and (tensor.is_stored or pairs.new.graph.stage == "file"):
        return replace(tensor, name=original.name, module=original.module)
    if not tensor.is_stored:
        return tensor
    # A backend makes a bias where it folds a batch norm.
    for op in pairs.new.graph.consumers(tensor.id):
        bias = op.operand("bias")
        module = ops[op.id].module
        if bias and bias.tensor == tensor.id and module and op.id in paired:
            return replace(tensor, name=f"{module}.bias{COMPUTED}", module=module)
    return tensor
