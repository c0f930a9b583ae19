"""`locate`: names the ops that a backend computes differently, or shrinks a program that fails.

The whole program is lowered and run, and so is a copy that is cut into pieces, each with exact
inputs. If the whole fails, or differs though no piece does, pieces are taken away for as long as it
still does so in the same way.

The whole must be run too, because cutting changes a backend's partitions and layouts.
"""

import dataclasses
import math
import time
from collections.abc import Iterable, Sequence
from typing import Any

from torch.export import ExportedProgram

from torchgraphviz.checks import run_checks
from torchgraphviz.cleanup import temporary_folder
from torchgraphviz.compare import correspond, ledger_of
from torchgraphviz.errors import OptionError, first_line
from torchgraphviz.ir import Op, Tensor
from torchgraphviz.ir.families import HAS_WEIGHTS, LAYERS
from torchgraphviz.ir.finding import place_text
from torchgraphviz.ir.text import counted
from torchgraphviz.jobs.locate.pieces import Cutter, Piece, ProgramPart
from torchgraphviz.jobs.locate.result import JudgedOp, Localization
from torchgraphviz.jobs.verify.method_run import MethodRun
from torchgraphviz.jobs.verify.piecewise import COARSE_DB, Observation
from torchgraphviz.loading import read
from torchgraphviz.run.engine.isolation import frozen_copy, progress_bar
from torchgraphviz.run.engine.model import Model, open_model
from torchgraphviz.run.inputs.random_batches import example_inputs
from torchgraphviz.run.runtime.lowering import BackendFailure, Lower, lower_apart
from torchgraphviz.run.runtime.process import CannotRun, FileFailure, Runtime, start_early

_FEW_STEPS = 2.5
_FINE_DB = 40.0
"""A healthy op is within two steps, or has this SQNR as a 16-bit table does. 8 bits need less."""
_LONGEST_RUN = 3600.0
_FEW_OPS = 4
"""Of more ops than this, the constants and the findings would say little."""
_DIFFERS = "differs"


class Locator:
    def __init__(
        self, model: Model, lower: Lower, batches: object, time_limit: float, progress: bool | None
    ) -> None:
        if any(scope.kind == "delegate" for scope in model.graph.scopes):
            raise OptionError("The program is lowered already. Pass the one that lower takes.")
        start_early()
        self._model, self._lower, self._progress = model, lower, progress
        self._deadline = time.monotonic() + time_limit
        given = [example_inputs(model)] if batches is None else model.signature.batches(batches)
        self._batches = [{name: frozen_copy(x) for name, x in batch.items()} for batch in given]
        self._cutter = Cutter(model, self._batches)
        self._pieces_told = False
        self._kept: Sequence[Piece] = ()
        """The pieces of the reproducer."""
        self._result = Localization("inconclusive")
        """The best so far, which an interruption returns."""

    def run(self) -> Localization:
        with progress_bar("Locating", None, "lowering", self._progress) as self._bar:
            try:
                self._search()
            except (TimeoutError, KeyboardInterrupt) as stop:
                why = "The time ran out" if isinstance(stop, TimeoutError) else "It was interrupted"
                self._note(f"{why}, so this is the best so far.")
            except CannotRun as cause:
                self._note(f"It lowers, but was not run: {cause}.")
        self._note_findings()
        return self._result

    def _search(self) -> None:
        pieces, program = self._cutter.pieces, self._model.program
        if isinstance(program, ExportedProgram):
            whole = self._try(program, self._model, self._batches)
        else:
            part = self._cutter.only(pieces)
            program = part.program
            whole = self._try_part(part)
        if isinstance(whole, BackendFailure):
            self._update(outcome="fails", error=whole.text)
            self._keep(program, pieces)
            self._shrink(pieces, whole.kind)
            return
        if whole.departures:
            self._update(outcome="differs")
            self._keep(program, pieces)
        if wrong := self._judge_each_piece():
            # Alone, it may be partitioned otherwise, and then not differ.
            if not self._still_shows(wrong[:1], _DIFFERS) and whole.departures:
                self._shrink(pieces, _DIFFERS)
        elif whole.departures:
            self._shrink(pieces, _DIFFERS)
            self._try_without_constants()
        elif self._pieces_told or (whole.coverage.program_ops() and not whole.too_noisy):
            self._update(outcome="agrees")
        else:
            self._note("The run could not tell. Give inputs like those of calibration.")

    def _judge_each_piece(self) -> list[Piece]:
        """Returns those that differ, the worst first."""
        try:
            part = self._cutter.cut_apart()
        except Exception as error:  # Tracing runs every op's own code.
            self._note(f"No op was run alone, as the pieces do not export: {first_line(error)}.")
            return []
        shapes = [getattr(x, "shape", x) for x in part.program.example_inputs[0]]
        fitting = (
            b
            for b in self._cutter.batches_for(part)
            if [getattr(x, "shape", x) for x in b] == shapes
        )
        run = self._try(part.program, open_model(part.program), fitting, is_cut=True)
        if isinstance(run, BackendFailure):
            self._note(f"No op was run alone, as only the whole program works. {run.text}")
            return []
        if len(run.calls) < len(self._batches):
            left = counted(len(self._batches) - len(run.calls), "batch")
            self._note(f"The ops were not run alone on {left} of other sizes than the first.")
        self._pieces_told = bool(run.coverage.program_ops())
        judged = {
            piece: _judged(piece, seen)
            for piece, seen in zip(part.outputs, run.worst, strict=False)
            if seen
        }
        ranked = sorted(
            judged, key=lambda piece: (not judged[piece].differs, judged[piece].sqnr_db)
        )
        # An op with several results stands once, for the worst of them.
        ops: dict[str, JudgedOp] = {}
        for piece in ranked:
            ops.setdefault(piece.op.id, judged[piece])
        self._update(ops=tuple(ops.values()))
        wrong = [piece for piece in ranked if judged[piece].differs]
        if wrong:
            self._update(outcome="differs")
            if self._result.reproducer is None:
                self._keep(part.program, part.outputs)
        return wrong

    def _shrink(self, pieces: Sequence[Piece], sought: str) -> None:
        """Drops ever shorter runs of pieces, for as long as the fault shows without them."""
        size = len(pieces)
        tried = set[tuple[Piece, ...]]()
        while len(before := pieces) > 1:
            size = math.ceil(min(size, len(pieces)) / 2)
            for start in reversed(range(0, len(before), size)):
                rest = (*pieces[:start], *pieces[start + size :])
                if rest and rest not in tried:
                    tried.add(rest)
                    if self._still_shows(rest, sought):
                        pieces = rest
            if size == 1 and pieces is before:
                return

    def _still_shows(self, pieces: Sequence[Piece], sought: str) -> bool:
        try:
            part = self._cutter.only(pieces)
        except Exception:  # A part that torch cannot export shows nothing.
            return False
        run = self._try_part(part, is_cut=len(pieces) == 1)
        if isinstance(run, BackendFailure):
            shows = run.kind == sought
            if shows:
                # What the compiler prints of a smaller program is more surely about this failure.
                self._update(error=run.text)
        elif len(pieces) == 1:
            shows = sought == _DIFFERS and any(
                seen and _judged(pieces[0], seen).differs for seen in run.worst
            )
        else:
            shows = sought == _DIFFERS and bool(run.departures)
        if shows:
            self._keep(part.program, pieces)
        return shows

    def _try_without_constants(self) -> None:
        """Where no op differs alone, the backend may have mistreated a constant that one reads."""
        graph = self._model.graph
        readers = (piece.op for piece in self._kept if piece.op.family not in LAYERS | HAS_WEIGHTS)
        read = {
            operand.tensor: graph.tensor[operand.tensor]
            for op in readers
            for operand in op.operands
        }
        constants = [tensor for tensor in read.values() if tensor.is_static and tensor.shape]
        if not len(self._kept) <= _FEW_OPS:
            return
        for constant in constants:
            place = place_text(constant.id, constant.name, constant.module)
            if self._agrees_with_input_for(constant):
                self._note(f"The fault needs the constant {place}: given as an input, all agrees.")
            else:
                self._note(f"The reproducer also has the constant {place}.")

    def _agrees_with_input_for(self, constant: Tensor) -> bool:
        try:
            part = self._cutter.only(self._kept, [self._model.flat.nodes[constant.id]])
        except Exception:  # A part that torch cannot export shows nothing.
            return False
        run = self._try_part(part)
        if isinstance(run, BackendFailure):
            return False
        return bool(run.coverage.program_ops()) and not (run.departures or run.too_noisy)

    def _note_findings(self) -> None:
        """What `check` says of the ops that were found is often their cause."""
        result, graph = self._result, self._model.graph
        found = [op for op in result.ops if op.differs] or result.reproducer_ops
        if not 0 < len(found) <= _FEW_OPS:
            return
        ops = [graph.op[op.id] for op in found]
        ids = {
            id for op in ops for id in (*op.results, *(operand.tensor for operand in op.operands))
        }
        for finding in run_checks(graph):
            if finding.id in ids and finding.severity != "info":
                place = place_text(finding.id, finding.name, finding.module)
                self._note(f"`check` has {finding.rule} for {place}: {finding.message}")

    def _try_part(self, part: ProgramPart, is_cut: bool = False) -> MethodRun | BackendFailure:
        batches = self._cutter.batches_for(part)
        return self._try(part.program, open_model(part.program), batches, is_cut)

    def _try(
        self,
        program: ExportedProgram,
        model: Model,
        batches: Iterable[object],
        is_cut: bool = False,
    ) -> MethodRun | BackendFailure:
        with temporary_folder() as folder:
            path = folder / "model.pte"
            failure = lower_apart(program, self._lower, path, self._seconds_left())
            self._bar.update()
            if failure:
                return failure
            shipped = read(path)
            pairs = correspond(model.graph, shipped, {model.method: shipped.methods[0]})
            ledger = ledger_of(pairs, with_values=False)
            with Runtime(shipped, min(self._seconds_left(), _LONGEST_RUN)) as runtime:
                run = MethodRun(runtime, model, ledger, shipped.methods[0], traces=not is_cut)
                try:
                    run.run(batches)
                except FileFailure as error:
                    return BackendFailure(str(error))
                except CannotRun:
                    self._seconds_left()
                    raise
            return run

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def _update(self, **changes: Any) -> None:
        self._result = dataclasses.replace(self._result, **changes)

    def _note(self, sentence: str) -> None:
        self._update(notes=(*self._result.notes, sentence))

    def _keep(self, program: ExportedProgram, pieces: Sequence[Piece]) -> None:
        ops = {piece.op.id: _judged_op(piece.op, math.nan, None, False) for piece in pieces}
        self._kept = pieces
        self._update(reproducer=program, reproducer_ops=tuple(ops.values()))
        self._bar.set_postfix_str(f"{counted(len(ops), 'op')} left")


def _judged(piece: Piece, seen: Observation) -> JudgedOp:
    """Neither steps nor decibels judge a quantized op alone."""
    if seen.closeness is None:
        return _judged_op(piece.op, -math.inf, None, differs=True)
    sqnr, largest, *_ = seen.closeness
    if piece.encoding is None or piece.encoding.summary is None:
        return _judged_op(piece.op, sqnr, None, seen.outcome == "departs")
    steps = largest / piece.encoding.summary.scale_max
    needed = _FINE_DB if (piece.encoding.bits or 0) > 8 else COARSE_DB
    differs = steps > _FEW_STEPS and sqnr < needed
    return _judged_op(piece.op, sqnr, steps, differs)


def _judged_op(op: Op, sqnr_db: float, steps: float | None, differs: bool) -> JudgedOp:
    return JudgedOp(op.id, op.name, op.module, str(op.source or ""), sqnr_db, steps, differs)
