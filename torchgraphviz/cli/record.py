"""`torchgraphviz record`."""

import json
import os
from pathlib import Path

import click

from torchgraphviz.cli.streams import complain
from torchgraphviz.errors import OptionError
from torchgraphviz.ir.text import printable, shortened
from torchgraphviz.jobs.record.reporting import record
from torchgraphviz.jobs.record.result import (
    Lowering,
    Recording,
    firsts,
    numbered_lowerings,
    summary_lines,
)

_FIRSTS = "first_move", "first_fallback", "first_finding"


@click.command(
    "record",
    short_help="Run a script, and draw each stage of its lowering.",
    context_settings={"allow_interspersed_args": False},
)
@click.option(
    "-o",
    "--output",
    type=Path,
    default="lowering",
    show_default=True,
    metavar="DIR",
    help="The folder to write. An earlier recording in it is replaced.",
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as in python -m.")
@click.option(
    "--programs",
    "saves_programs",
    is_flag=True,
    help="Also save the program that goes into each lowering, with its weights, for verify.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a last line of JSON.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def record_command(
    output: Path,
    is_module: bool,
    saves_programs: bool,
    as_json: bool,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run SCRIPT as Python would, and write a snapshot and a diagram of each stage that it makes.

    lowering.md and lowering.xlsx follow each tensor through the stages. Everything after SCRIPT is
    the script's, and so are standard output and the exit status.

    \b
    Examples:
      torchgraphviz record -o stages lower.py --quantize
      torchgraphviz record -o stages -m executorch.examples.xnnpack.aot_compiler -m add -d
    """
    if not is_module and not os.path.exists(script):
        raise OptionError(f"There is no script {script}. To run a module, put -m before its name.")
    name = script if is_module else os.path.basename(os.path.abspath(script))
    recording, folder = record(
        name, ["-m" if is_module else "--", script, *args], output, saves_programs
    )
    for warning in recording.warnings:
        complain("warning", shortened(warning, 500))
    for line in "\n".join(summary_lines(recording)).splitlines():
        click.echo(printable(shortened(line, 300)), err=True)
    if folder:
        for file, call in recording.programs.items():
            saved = f"Saved {folder / file}, as it was given to {call}"
            click.echo(printable(shortened(saved, 300)), err=True)
        click.echo(f"See {printable(str(folder / 'lowering.md'))}", err=True)
    if as_json:
        click.echo(json.dumps(_as_data(recording)))
    raise click.exceptions.Exit(recording.exit_status)


def _as_data(recording: Recording) -> dict[str, object]:
    return {
        "exit_status": recording.exit_status,
        "ending": recording.ending,
        "warnings": recording.warnings,
        "programs": list(recording.programs),
        "stages": [
            {"name": stage.name, "call": stage.call, "line": stage.line, "note": stage.note}
            for stage in recording.stages
        ],
        "lowerings": [_lowering_data(lowering) for _, lowering in numbered_lowerings(recording)],
    }


def _lowering_data(lowering: Lowering) -> dict[str, object]:
    data: dict[str, object] = {
        "model": lowering.title,
        "stages": [stage.name for stage in lowering.stages],
    }
    for key, first in zip(_FIRSTS, firsts(lowering), strict=True):
        data[key] = {"stage": first.stage.name, "what": first.what} if first.stage else None
    return data
