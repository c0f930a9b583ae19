"""From a Python command to the folder of its stages and reports."""

import contextlib
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from torchgraphviz.analysis.checks import findings_of, record_checks
from torchgraphviz.analysis.coverage import headline
from torchgraphviz.errors import TorchGraphvizWarning
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.lowering import Lowering, Recording, Stage, StageKind
from torchgraphviz.loading import collector_paused, read
from torchgraphviz.recording.following import History
from torchgraphviz.recording.journal import Journal, read_journal
from torchgraphviz.recording.running import ending, run_python
from torchgraphviz.snapshot.writing import snapshot_text
from torchgraphviz.view.marks import finding_marks
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.files import replacing, write_file
from torchgraphviz.write.formats import write_formats

_OUR_FILE = re.compile(
    rf"\d{{2,}}-({'|'.join(get_args(StageKind))})\.(json|svg|dot)|lowering\.(md|xlsx)"
)
_NO_STAGES = (
    "No stage was seen. The script must export or lower a model in its own process, and not in "
    "one that it starts."
)


def record(script: str, arguments: Sequence[str], folder: Path) -> Recording:
    """Runs `python ARGUMENTS`. Once that has started, a failure of ours is only a warning."""
    folder = folder.absolute()
    _clear(folder)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        journal = Journal(str(folder), scratch)
        journal.save()
        status = run_python(arguments, journal)
        with _warning_on_failure("read what was recorded", journal.warnings):
            journal = read_journal(journal.path)
        with collector_paused():
            recording = _studied(script, status, journal)
    failures: list[str] = []
    # openpyxl is imported only now, so that it takes no memory while the script runs.
    from torchgraphviz.write.lowering_markdown import lowering_markdown
    from torchgraphviz.write.lowering_workbook import write_lowering_workbook

    with _warning_on_failure("write lowering.xlsx", failures):
        write_lowering_workbook(folder / "lowering.xlsx", recording)
    with _warning_on_failure("write lowering.md", failures):
        write_file(folder / "lowering.md", lowering_markdown(recording))
    return replace(recording, warnings=(*recording.warnings, *failures))


def _clear(folder: Path) -> None:
    """An earlier recording's stages would pass for this one's. Other files stay."""
    with replacing(folder / "lowering.md") as draft:
        draft.touch()  # so that an unwritable folder is found before the script runs
    for path in folder.iterdir():
        if _OUR_FILE.fullmatch(path.name):
            path.unlink()


def _studied(script: str, status: int, journal: Journal) -> Recording:
    history, headlines, problems = History(), {}, list(_shortfalls(journal))
    stages = [journal.stages[number] for number in sorted(journal.stages)]
    for stage in stages:
        with _warning_on_failure(f"compare {stage.name} with the stage before it", problems):
            path = journal.snapshot_path(stage)
            graph = read(path)
            history.add(
                stage, graph, read(journal.given_path(stage)) if stage.is_delegate else None
            )
            if (named := history.graphs[stage.number]) is not graph:
                write_file(path, snapshot_text(named, named.record or record_checks(named)))
        if stage.number in history.graphs:
            with _warning_on_failure(f"draw {stage.name}", problems):
                headlines[stage.number] = _draw(stage, history.graphs[stage.number], journal)
    lowerings: list[Lowering] = []
    with _warning_on_failure("follow the tensors", problems):
        lowerings += history.lowerings()
    return Recording(
        script=script,
        exit_status=status if status >= 0 else 128 - status,
        ending=ending(status, journal),
        stages=tuple(stages),
        headlines=headlines,
        lowerings=tuple(lowerings),
        hooks=tuple(journal.hooks.values()),
        warnings=tuple(problems),
    )


def _draw(stage: Stage, graph: Graph, journal: Journal) -> str:
    """Gives the headline. The findings are those that were made with the weights at hand."""
    findings = findings_of(graph.record, graph) if graph.record and stage.is_calibrated else ()
    summary = headline(graph, findings)
    titled = replace(graph, name=f"{stage.name}: {graph.name}")
    contents = Contents(titled, summary, marks=finding_marks(findings), findings=findings)
    write_formats(contents, {"svg": Path(journal.folder, f"{stage.name}.svg")})
    return summary


def _shortfalls(journal: Journal) -> Iterator[str]:
    yield from journal.warnings
    for hook in journal.hooks.values():
        if hook.state == "missing":
            library = hook.module.partition(".")[0]
            yield (
                f"This version of {library} has no {hook.module}.{hook.name}, so the recording may "
                f"lack {hook.purpose}."
            )
    if journal.awaiting_export:
        yield (
            "A model has no graph to record until it is exported, and no export followed the "
            f"quantize_ at {journal.awaiting_export}"
        )
    elif not journal.stages:
        yield _NO_STAGES


@contextlib.contextmanager
def _warning_on_failure(what: str, problems: list[str]) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TorchGraphvizWarning)
        try:
            yield
        except Exception as error:
            problems.append(f"Could not {what}: {type(error).__name__}: {error}")
    problems += [str(each.message) for each in caught if each.category is TorchGraphvizWarning]
