"""Runs the script in a Python of its own, and makes the reports from what it left."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from torchgraphviz.analysis.coverage import headline
from torchgraphviz.checks import findings_of, record_checks
from torchgraphviz.cleanup import temporary_folder
from torchgraphviz.errors import TorchGraphvizWarning
from torchgraphviz.ir import Graph
from torchgraphviz.jobs.record.folder import draft_folder, has_stages, put_in_place
from torchgraphviz.jobs.record.following import History
from torchgraphviz.jobs.record.journal import Journal, read_journal
from torchgraphviz.jobs.record.result import Lowering, Recording, Stage
from torchgraphviz.loading import collector_paused, read
from torchgraphviz.run.runtime.logs import without_folders
from torchgraphviz.snapshot.writing import snapshot_text
from torchgraphviz.view.picture import finding_marks
from torchgraphviz.write.contents import Contents
from torchgraphviz.write.files import write_file
from torchgraphviz.write.formats import write_formats

_NO_STAGES = (
    "No stage was seen. The script must export or lower a model in its own process, and not in "
    "one that it starts."
)
_STARTUP = Path(__file__).absolute().with_name("startup")
_SECONDS_TO_END = 0.5


def record(
    script: str, arguments: Sequence[str], folder: Path, saves_programs: bool = False
) -> tuple[Recording, Path | None]:
    """Runs `python ARGUMENTS`, and returns the recording with the folder that holds it, if any.

    Once the script has started, a failure of ours is only a warning.
    """
    with draft_folder(folder) as draft, temporary_folder() as scratch:
        journal = Journal(str(draft.absolute()), str(scratch), saves_programs)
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
    return dataclasses.replace(recording, warnings=(*recording.warnings, *problems)), home


def _write_reports(recording: Recording, draft: Path) -> None:
    # openpyxl is imported only now, so that it takes no memory while the script runs.
    from torchgraphviz.jobs.record.markdown import lowering_markdown
    from torchgraphviz.jobs.record.workbook import write_lowering_workbook

    write_file(draft / "lowering.md", lowering_markdown(recording))
    write_lowering_workbook(draft / "lowering.xlsx", recording)


def _recording_of(script: str, status: int, journal: Journal) -> Recording:
    history = History()
    headlines = {}
    problems = list(_shortfalls(journal))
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
        programs=journal.programs,
        hooks=tuple(journal.hooks.values()),
        warnings=tuple(map(without_folders, problems)),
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
    elif journal.saves_programs and not journal.programs:
        yield "No program was saved, since the script lowered none to ExecuTorch's edge dialect."


@contextlib.contextmanager
def _warning_on_failure(what: str, problems: list[str]) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TorchGraphvizWarning)
        try:
            yield
        except Exception as error:
            problems.append(f"Could not {what}: {type(error).__name__}: {error}")
    problems += [
        str(warning.message) for warning in caught if warning.category is TorchGraphvizWarning
    ]


def run_python(arguments: Sequence[str], journal: Journal) -> int:
    """Its exit status, or minus the number of the signal that ended it."""
    # startup/sitecustomize.py undoes both, so the script sees the environment that we were given.
    own_path = [os.environ["PYTHONPATH"]] if "PYTHONPATH" in os.environ else []
    added = {
        "PYTHONPATH": os.pathsep.join([str(_STARTUP), *own_path]),
        "TORCHGRAPHVIZ_JOURNAL": str(journal.path),
    }
    command = [sys.executable, *arguments]
    # Descriptors stay open for arguments such as the shell's <(…).
    script = subprocess.Popen(command, env=os.environ | added, close_fds=False)
    with _signals_left_to(script):
        return script.wait()


@contextlib.contextmanager
def _signals_left_to(script: subprocess.Popen[bytes]) -> Iterator[None]:
    """The script gets each signal once and decides what it means. We live on to write the report.

    A terminal signals the whole process group, script included, and `kill` signals us alone. An
    idle process in the group tells the two apart: it ends only in the first case.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    idlers = [_start_idler()]

    def pass_on(number: int, _: object) -> None:
        if sys.platform == "win32":
            return  # There only the console signals, and it tells every process.
        try:
            idlers[-1].wait(_SECONDS_TO_END)
            idlers.append(_start_idler())
        except subprocess.TimeoutExpired:
            script.send_signal(number)

    wanted = [member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    # What the caller ignores, as nohup does, stays ignored.
    heeded = [number for number in wanted if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, pass_on) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for idler in idlers:
            idler.communicate()


def _start_idler() -> subprocess.Popen[bytes]:
    """It waits for its input to close, and so never outlives us."""
    command = [sys.executable, "-I", "-S", "-c", "import sys; sys.stdin.read()"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)


def ending(status: int, journal: Journal) -> str:
    """How the script ended and where, with a sentence on each line."""
    how = f"ended with exit status {status}" if status else "finished"
    if status < 0:
        how = f"was stopped by signal {-status} ({signal.strsignal(-status)})"
    if status:
        last = journal.stages[max(journal.stages)].name if journal.stages else None
        how += f" after {last}" if last else " before its first stage"
    lines = [f"The script {how}."]
    if journal.running:
        lines.append(f"It stopped in {journal.running}")
    elif failure := journal.failure:
        where = f"in {failure.call}, called at" if failure.call else "at"
        verb = "Its last step failed" if failure.was_caught else "It stopped"
        lines += [f"{verb} {where} {failure.line}", f"The error was {failure.error}"]
    return "\n".join(lines)
