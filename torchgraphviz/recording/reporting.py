"""From a Python command to the folder of its stages and reports."""

import contextlib
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from torchgraphviz.analysis.checks import findings_of, record_checks
from torchgraphviz.analysis.coverage import headline
from torchgraphviz.errors import TorchGraphvizWarning
from torchgraphviz.ir.graph import Graph
from torchgraphviz.ir.lowering import Lowering, Recording, Stage
from torchgraphviz.loading import collector_paused, read
from torchgraphviz.recording.folder import checksums, draft_folder, has_stages, put_in_place
from torchgraphviz.recording.following import History
from torchgraphviz.recording.journal import Journal, read_journal
from torchgraphviz.recording.running import ending, run_python
from torchgraphviz.snapshot.writing import snapshot_text
from torchgraphviz.view.marks import finding_marks
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.files import write_file
from torchgraphviz.write.formats import write_formats

_NO_STAGES = (
    "No stage was seen. The script must export or lower a model in its own process, and not in "
    "one that it starts."
)
_FOLDERS = re.compile(r"""(?<![\w.])(?:[A-Za-z]:)?[\\/](?:[^\\/:'"]+[\\/])+""")
"""The start of an absolute path, which a report that gets published must not hold."""


def record(script: str, arguments: Sequence[str], folder: Path) -> tuple[Recording, Path | None]:
    """Runs `python ARGUMENTS`, and returns the recording with the folder that holds it, if any.

    Once the script has started, a failure of ours is only a warning.
    """
    with (
        draft_folder(folder) as draft,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
    ):
        journal = Journal(str(draft.absolute()), scratch)
        journal.save()
        status = run_python(arguments, journal)
        with _warning_on_failure("read what was recorded", journal.warnings):
            journal = read_journal(journal.path)
        with collector_paused():
            recording = _recording_of(script, status, journal)
        problems: list[str] = []
        home = None
        with _warning_on_failure("write the reports", problems):
            if recording.stages or not has_stages(folder):
                _write_reports(recording, draft)
                home = put_in_place(draft, folder)
            else:
                problems.append(f"The earlier recording in {folder} was left as it is.")
        if home not in (None, folder):
            problems.append(f"Other files have the names of its stages, so it went into {home}.")
    return replace(recording, warnings=(*recording.warnings, *problems)), home


def _write_reports(recording: Recording, draft: Path) -> None:
    # openpyxl is imported only now, so that it takes no memory while the script runs.
    from torchgraphviz.write.lowering_markdown import lowering_markdown
    from torchgraphviz.write.lowering_workbook import write_lowering_workbook

    write_file(draft / "lowering.md", lowering_markdown(recording))
    write_lowering_workbook(draft / "lowering.xlsx", recording, checksums(draft))


def _recording_of(script: str, status: int, journal: Journal) -> Recording:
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
        warnings=tuple(_FOLDERS.sub("", problem) for problem in problems),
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
