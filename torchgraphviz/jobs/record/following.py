"""Joins the stages into lowerings, and follows each tensor through them.

Each method of a stage has one source, so the stages form trees, and a lowering is the path from a
root to a leaf. A backend's form of one delegate hangs beside the path:

    exported → prepared → converted → exported → edge → partitioned → final
                                                   ↘ qnn, qnn, …

A stage's source is the object that it was made from. So a program that was saved and loaded, or
built anew, starts a new lowering.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from torchgraphviz.compare import correspond, ledger_of
from torchgraphviz.compare.change import DEFAULT_TOLERANCE, Change
from torchgraphviz.compare.encodings import NOT_FOUND
from torchgraphviz.compare.names import named_after
from torchgraphviz.compare.pairing import Correspondence
from torchgraphviz.ir import Finding, Graph, Tensor
from torchgraphviz.ir.encoding import have_same_scales
from torchgraphviz.jobs.diff.changes import FindingChanges
from torchgraphviz.jobs.record.result import (
    Appearance,
    Fallback,
    Lowering,
    Move,
    Place,
    Stage,
    Track,
)
from torchgraphviz.quant.names import is_generated


class Transition(Struct, frozen=True):
    """What one stage did to one method."""

    earlier: dict[str, str]
    """The id that each tensor had in the stage before, by its id in this one."""
    moves: list[Change]
    """Encodings that changed or went, other than as a backend's rules allow."""
    turned_float: list[str]
    """Ids of ops."""
    appeared: list[Finding]
    gone: list[Finding]
    """These have the ids of the stage before."""
    not_compared: list[str]


def _transition(pairs: Correspondence) -> Transition:
    # The weights stay as they are during a lowering, and its snapshots do not hold them.
    ledger = ledger_of(pairs, DEFAULT_TOLERANCE, with_values=False)
    entries = [entry for entry in ledger.entries if entry.subject == "encoding"]
    changed = (entry.change for entry in entries if entry.state == "different")
    encodings = [change for change in changed if change and any(change.encodings)]
    earlier = ledger.partners()
    for change in list(encodings):
        if source := _widened_from(change, pairs.new.graph):
            encodings.remove(change)
            earlier[source] = earlier.pop(change.new_id, change.old_id)
    changes = (entry.change for entry in ledger.entries if entry.change)
    precisions = [change for change in changes if change.aspect == "precision"]
    findings = FindingChanges(ledger, encodings + precisions)
    # A scale that we lost sight of must not pass for one that stayed.
    lost = [
        entry._replace(reason=NOT_FOUND)
        for entry in entries
        if entry.state == "different" and not entry.change
    ]
    unseen = [entry for entry in entries if entry.state == "hidden"]
    ((old_method, new_method),) = pairs.methods
    return Transition(
        earlier=earlier,
        moves=list(filter(_is_move, encodings)),
        turned_float=[change.new_id for change in precisions if change.is_fallback],
        appeared=_findings_in(
            pairs.new.graph, new_method, (*findings.appeared, *findings.of_new_rules)
        ),
        gone=_findings_in(pairs.old.graph, old_method, findings.gone),
        not_compared=ledger.sentences(entry for entry in lost + unseen if entry.old_id),
    )


def _widened_from(change: Change, graph: Graph) -> str | None:
    """The tensor that still has the old encoding, where the new one is only an accumulator's.

    Arm rescales the operands of an addition to int32, and adds them there.
    """
    (old, new), maker = change.encodings, graph.producer(change.new_id)
    if not (old and new and (new.bits or 0) >= 32 and maker and maker.family == "requantize"):
        return None
    source = maker.operands[0]
    return source.tensor if source.encoding and have_same_scales(old, source.encoding) else None


def _is_move(change: Change) -> bool:
    """A gained encoding is no move, nor are the same scales in another layout or width."""
    old, new = change.encodings
    if old is None or new is None or not have_same_scales(old, new):
        return old is not None
    is_narrower = (new.bits or 0) < (old.bits or 0)
    return is_narrower or old.is_off != new.is_off


def _findings_in(graph: Graph, method: str, findings: tuple[Finding, ...]) -> list[Finding]:
    return [
        finding
        for finding in findings
        if not finding.id or graph.method_of(graph.tensor[finding.id]) == method
    ]


def _with_names_of(graph: Graph, earlier: Graph, ids: Mapping[str, str]) -> Graph:
    """Once lowering drops a weight's float original, only an earlier stage knows its name."""
    renamed = {}
    for tensor in graph.tensors:
        original = earlier.tensor.get(ids.get(tensor.id, ""))
        if original and original.is_stored and is_generated(tensor.name):
            renamed[tensor.id] = replace(tensor, name=original.name, module=original.module)
    if not renamed:
        return graph
    return replace(graph, tensors=tuple(renamed.get(tensor.id, tensor) for tensor in graph.tensors))


def _with_its_record(named: Graph, graph: Graph) -> Graph:
    """A graph that was given names keeps its recorded findings, under those names."""
    if named is graph or not graph.record:
        return named
    findings = tuple(_renamed(finding, named) for finding in graph.record.findings)
    return replace(named, record=replace(graph.record, findings=findings))


def _renamed(finding: Finding, graph: Graph) -> Finding:
    tensor = graph.tensor.get(finding.id)
    return (
        dataclasses.replace(finding, name=tensor.name, module=tensor.module) if tensor else finding
    )


class History:
    """The stages so far, each compared with its source."""

    def __init__(self) -> None:
        self.stages: dict[int, Stage] = {}
        self.graphs: dict[int, Graph] = {}
        self.transitions: dict[Place, Transition] = {}

    def add(self, stage: Stage, graph: Graph, given: Graph | None = None) -> None:
        """`given` is the part of the source that a backend made this stage from."""
        # If comparing fails, the stage still stands, as the start of a lowering of its own.
        self.stages[stage.number], self.graphs[stage.number] = stage, graph
        for method, source in stage.sources.items():
            if source.stage not in self.graphs:
                continue
            whole = self.graphs[source.stage]
            ids = _ids_in_whole(given, whole, source.method) if given else {}
            old = _with_names_of(given, whole, ids) if given else whole
            methods = {"forward" if given else source.method: method}
            pairs = correspond(old, self.graphs[stage.number], methods)
            step = _transition(pairs)
            if given:
                step = _from_whole(step, ids)
            self.transitions[Place(stage.number, method)] = step
            if graph.is_backend_form:
                named = named_after(pairs)
            else:
                by_node = (
                    _ids_in_whole(graph, whole, source.method) if len(graph.methods) == 1 else {}
                )
                named = _with_names_of(self.graphs[stage.number], whole, by_node | step.earlier)
            self.graphs[stage.number] = _with_its_record(named, graph)
        if stage.kind == "final" and stage.sources:
            name = self.graphs.get(min(stage.sources.values()).stage, graph).name
            self.graphs[stage.number] = replace(self.graphs[stage.number], name=name)

    def source_of(self, place: Place) -> Place | None:
        return self.stages[place.stage].sources[place.method] if place in self.transitions else None

    def lowerings(self) -> Iterator[Lowering]:
        paths = list(self._paths())
        lowerings = [
            _Follower(self, path).lowering() for path in paths if not self._is_aside(path, paths)
        ]
        titles = Counter(lowering.title for lowering in lowerings)
        for lowering in lowerings:
            ending = f", to {lowering.stages[-1].name}" if titles[lowering.title] > 1 else ""
            yield dataclasses.replace(lowering, title=lowering.title + ending)

    def _is_aside(self, path: list[Place], paths: list[list[Place]]) -> bool:
        """Whether it only exports or transforms what another path goes on to lower.

        A script exports a converted model to save it, and `export_llm` drops one of its transforms.
        """

        def is_minor(place: Place) -> bool:
            return self.stages[place.stage].kind in ("exported", "transformed")

        steps = {place for place in path if not is_minor(place)} | {path[0]}
        further = (other for other in paths if not is_minor(other[-1]))
        return is_minor(path[-1]) and any(steps <= set(other) for other in further)

    def _paths(self) -> Iterator[list[Place]]:
        places = [
            Place(number, scope.name)
            for number, graph in self.graphs.items()
            for scope in graph.scopes
            if scope.kind == "method" and any(graph.method_of(op) == scope.name for op in graph.ops)
        ]
        beside = [
            place
            for place in places
            if self.stages[place.stage].is_delegate and self.source_of(place)
        ]
        main = [place for place in places if place not in beside]
        continued = set(map(self.source_of, main))
        # Where partitioning did not finish, its delegates end a lowering.
        loose = [place for place in beside if self.stages[place.stage].part_of not in self.stages]
        continued -= set(map(self.source_of, loose))
        for last in main:
            if last in continued:
                continue
            path = [last]
            while source := self.source_of(path[0]):
                path.insert(0, source)
            numbers = {place.stage for place in path}
            own = [place for place in loose if self.source_of(place) == last]
            own += [
                place
                for place in beside
                if self.source_of(place) in path and self.stages[place.stage].part_of in numbers
            ]
            yield sorted(path + own)


def _ids_in_whole(part: Graph, whole: Graph, method: str) -> dict[str, str]:
    """The id in the whole of each of the part's tensors whose node has the same name there."""

    def key(tensor: Tensor) -> tuple[str, str]:
        return tensor.node, tensor.id.partition(".")[2]

    outside = (tensor for tensor in whole.tensors if whole.scope[tensor.scope].kind != "delegate")
    in_whole = {
        key(tensor): tensor.id
        for tensor in outside
        if whole.method_of(tensor) == method and not tensor.is_folded
    }
    return {tensor.id: in_whole[key(tensor)] for tensor in part.tensors if key(tensor) in in_whole}


def _from_whole(step: Transition, ids: Mapping[str, str]) -> Transition:
    """The step from a part of a stage, as one from that whole stage."""
    return replace(
        step,
        earlier={new: ids[old] for new, old in step.earlier.items() if old in ids},
        moves=[
            dataclasses.replace(change, old_id=ids.get(change.old_id, "")) for change in step.moves
        ],
        gone=[],
    )


class _Follower:
    def __init__(self, history: History, path: list[Place]) -> None:
        self._history, self._path = history, path
        self._tracks: dict[tuple[int, str], Track] = {}
        """Each tensor's track, by stage number and tensor id."""
        self._moves: list[Move] = []
        self._fallbacks: list[Fallback] = []
        self._findings: dict[tuple[str, str, Track | None], Appearance] = {}
        self._not_compared: list[str] = []

    def lowering(self) -> Lowering:
        history = self._history
        for place in self._path:
            self._visit(place)
        # A backend's form does not know its method's name.
        method = next(
            (place.method for place in reversed(self._path) if place.method != "forward"), ""
        )
        name = history.graphs[self._path[0].stage].name
        tracks = dict.fromkeys(self._tracks.values())
        # An op that left its delegate often turns float by that, and is listed once.
        fallbacks = {(f.stage.number, f.op.id): f for f in (*self._fallbacks, *self._undelegated())}
        return Lowering(
            title=f"{name}.{method}" if method else name,
            stages=tuple(history.stages[place.stage] for place in self._path),
            tracks=tuple(
                track
                for track in tracks
                if any(tensor.encodings for tensor in track.tensors.values())
            ),
            moves=tuple(self._moves),
            fallbacks=tuple(sorted(fallbacks.values(), key=lambda fallback: fallback.stage.number)),
            findings=tuple(self._findings.values()),
            not_compared=tuple(self._not_compared),
        )

    def _visit(self, place: Place) -> None:
        history, number = self._history, place.stage
        stage, graph = history.stages[number], history.graphs[number]
        step = history.transitions.get(place)
        source = history.source_of(place)
        before = source.stage if source else 0
        for tensor in graph.tensors:
            if graph.method_of(tensor) == place.method and not tensor.is_folded:
                earlier = step.earlier.get(tensor.id, "") if step else ""
                track = self._tracks.get((before, earlier)) or Track()
                if number in track.tensors:
                    # A weight was copied into several delegates, and each copy goes its own way.
                    track = Track({n: tensor for n, tensor in track.tensors.items() if n != number})
                track.tensors[number] = tensor
                self._tracks[number, tensor.id] = track
        recorded = graph.record.findings if graph.record else ()
        appeared = step.appeared if step else _findings_in(graph, place.method, recorded)
        if stage.is_calibrated:
            for finding in appeared:
                key = finding.rule, finding.severity, self._tracks.get((number, finding.id))
                known = self._findings.get(key) or Appearance(stage, _renamed(finding, graph))
                self._findings[key] = known._replace(gone_at=None)
        if step is None:
            return
        for finding in step.gone:
            key = finding.rule, finding.severity, self._tracks.get((before, finding.id))
            if key in self._findings:
                self._findings[key] = self._findings[key]._replace(gone_at=stage)
        for change in step.moves:
            keys = (before, change.old_id), (number, change.new_id)
            followed = next(filter(None, map(self._tracks.get, keys)), None)
            self._moves.append(
                Move(stage, followed or Track({number: graph.tensor[keys[1][1]]}), change)
            )
        self._fallbacks += [Fallback(stage, graph.op[id], "float", "") for id in step.turned_float]
        self._not_compared += [f"{stage.name}: {sentence}" for sentence in step.not_compared]

    def _undelegated(self) -> Iterator[Fallback]:
        """What one partitioner leaves the next may take, so only the last one's leavings count."""
        stages = self._history.stages
        for place in [place for place in self._path if stages[place.stage].kind == "partitioned"][
            -1:
        ]:
            graph = self._history.graphs[place.stage]
            for op in graph.ops:
                if op.fallback_reason and graph.method_of(op) == place.method:
                    yield Fallback(stages[place.stage], op, "no delegate", op.fallback_reason)
