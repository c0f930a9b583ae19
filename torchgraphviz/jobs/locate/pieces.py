"""Cuts a program into pieces, and exports any of them as a program of their own.

A piece is an op with what a backend fuses into it, up to the quantize after it, if it has one. To
cut there, its result becomes an output, and its readers get a new input with the program's value:

    x → Q DQ → conv → relu → Q DQ → linear          x → Q DQ → conv → relu → Q DQ → output
                                                    new input → Q DQ → linear
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch.export import ExportedProgram
from torch.fx import Node

from torchgraphviz.ir import Encoding, Op, id_order
from torchgraphviz.ir.flow import fused_next
from torchgraphviz.jobs.verify.traced import piece_before
from torchgraphviz.run.engine.cutting import Cut
from torchgraphviz.run.engine.flattening import ID
from torchgraphviz.run.engine.grids import grid_of
from torchgraphviz.run.engine.isolation import frozen_copy
from torchgraphviz.run.engine.model import Model
from torchgraphviz.run.engine.roundings import roundings
from torchgraphviz.run.engine.schedule import Memory, needed_nodes
from torchgraphviz.run.inputs.signature import Inputs


class Piece(Struct, frozen=True, eq=False):
    op: Op
    """The first of its ops that computes."""
    end: Node
    """Its result, before any rounding."""
    restored: Node | None
    """The dequantize of that result, if it is quantized."""
    encoding: Encoding | None

    @property
    def id(self) -> str:
        return str(self.end.meta[ID])


class ProgramPart(Struct, frozen=True):
    program: ExportedProgram
    inputs: list[Node]
    """The node of the whole program that has the value of each of its inputs."""
    outputs: list[Piece]


class Cutter:
    def __init__(self, model: Model, batches: Sequence[Inputs]) -> None:
        self._model = model
        self._batches = batches
        self._graph = model.flat.graph
        self._memory = Memory(self._graph)
        self.pieces = self._pieces()
        self._rounded = {piece.end: piece.encoding for piece in self.pieces if piece.encoding}

    def cut_apart(self) -> ProgramPart:
        """Every piece, each on inputs of its own, at the sizes of the first batch."""
        ends = {piece.end for piece in self.pieces}
        return self._part(set(self._graph.nodes), ends, self.pieces, keeps_sizes=False)

    def only(self, kept: Sequence[Piece], given: Collection[Node] = ()) -> ProgramPart:
        """These pieces, joined as in the program. It takes the others' results, and `given`."""
        ends = [piece.end for piece in kept]
        cuts = {*(piece.end for piece in self.pieces), *given} - set(ends)
        memory = Memory(self._graph, cuts)
        needed = needed_nodes(self._graph, memory, ends, cuts, {})
        # Another output could change how a backend partitions the program, and plans its memory.
        last = [piece for piece in kept if needed.isdisjoint(piece.end.users)]
        return self._part(needed - cuts, cuts, last, keeps_sizes=True)

    def batches_for(self, part: ProgramPart) -> Iterator[tuple[Any, ...]]:
        return self._values_of(part.inputs)

    def _values_of(self, nodes: Sequence[Node]) -> Iterator[tuple[Any, ...]]:
        wanted = {node.meta[ID]: node for node in nodes}
        state = self._model.fresh_state()
        values: dict[Node, Any] = {}

        def keep(id: str, value: Any) -> None:
            if node := wanted.get(id):
                # A value that lies between two steps could be rounded to either.
                grid = grid_of(self._rounded[node], value) if node in self._rounded else None
                is_only_rounded = grid and len(node.users) == 1
                if grid and is_only_rounded:
                    value = grid.nearest(value).to(value.dtype)
                values[node] = frozen_copy(value if node.op == "placeholder" else _as_input(value))

        for inputs in self._batches:
            self._model.run(inputs, state=state, visit=keep)
            yield tuple(values[node] for node in nodes)

    def _pieces(self) -> list[Piece]:
        model = self._model
        graph = self._model.graph
        nodes = self._model.flat.nodes
        static = (
            rounding
            for rounding in roundings(model)
            if rounding.written.is_static and not rounding.is_simulated
        )
        rounded = {
            rounding.source: rounding
            for rounding in reversed([*static])
            if rounding.source and rounding.restored
        }
        position = model.schedule.position
        last_writes = {
            owner: position[node]
            for node, owners in self._memory.written.items()
            for owner in owners
        }
        pieces = []
        starts = set[str]()
        for op in graph.ops:
            if not (op.is_shown and graph.method_of(op) == model.method):
                continue
            for id in op.results:
                tensor = graph.tensor[id]
                rounding = rounded.get(id)
                is_used = graph.consumers(id) or id in graph.returned
                if id not in nodes or tensor.is_static or tensor.shape is None or not is_used:
                    continue
                if nodes[id].graph is not self._graph or (fused_next(op, graph) and not rounding):
                    continue
                # An input that a later op writes to would not be the same as this tensor.
                owner = self._memory.owner[nodes[id]]
                if last_writes.get(owner, -1) > position[nodes[id]]:
                    continue
                before = piece_before(id, graph, starts)
                computing = [
                    op
                    for op in before
                    if op.role == "compute" and not graph.tensor[op.results[0]].is_static
                ]
                if computing:
                    first = min(computing, key=lambda op: id_order(op.id))
                    restored = nodes[rounding.restored[0]] if rounding else None
                    pieces.append(
                        Piece(first, nodes[id], restored, rounding.written if rounding else None)
                    )
                    starts.add(id)
        return pieces

    def _part(
        self,
        needed: Collection[Node],
        cuts: Collection[Node],
        outputs: Sequence[Piece],
        keeps_sizes: bool,
    ) -> ProgramPart:
        nodes = self._graph.nodes
        part = Cut(self._model)
        placeholders = self._graph.find_nodes(op="placeholder")
        given = dict(zip(placeholders, self._batches[0].values(), strict=True))
        copied = [
            node for node in nodes if node in needed and node.op not in ("placeholder", "output")
        ]
        read = {source for node in copied for source in node.all_input_nodes}
        tensor_inputs = {node for node, value in given.items() if isinstance(value, torch.Tensor)}
        inputs = [
            node for node in nodes if node in read and (node in cuts or node in tensor_inputs)
        ]
        part.read_as.update(given)  # An input that is no tensor becomes a constant.
        for node in inputs:
            part.add_input(node, f"{node.name}_in")
        for node in copied:
            copy = part.copy(node)
            # A view may rest on strides that a new input no longer has.
            if node.target is torch.ops.aten.view.default:
                copy.target = torch.ops.aten.reshape.default
        part.update_state(part.copies)

        def result(node: Node, piece: Piece) -> Any:
            """A copy of the nodes from the piece's end to this one: its Q and its DQ."""
            if node is piece.end:
                return part.copies[node]
            return part.graph.node_copy(node, lambda source: result(source, piece))

        results = tuple(result(piece.restored or piece.end, piece) for piece in outputs)
        tensors = [self._model.graph.tensor[node.meta[ID]] for node in inputs]
        if not keeps_sizes:
            tensors = [replace(tensor, shape=()) for tensor in tensors]
        examples = list(next(self._values_of(inputs)))
        program = part.export(results, tensors, examples, nests_inputs=False)
        return ProgramPart(program, inputs, list(outputs))


def _as_input(value: Any) -> Any:
    """Between ops a tensor may lie in any order, but ExecuTorch's inputs have only two."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.ndim == 4 and value.is_contiguous(memory_format=torch.channels_last):
        return value
    return value.contiguous()
