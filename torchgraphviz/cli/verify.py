"""`torchgraphviz verify`."""

from collections.abc import Sequence
from pathlib import Path

import click

from torchgraphviz.cli.inputs import InputOptions, input_options
from torchgraphviz.cli.options import ignore_option, weights_option
from torchgraphviz.cli.reports import json_fields, json_text
from torchgraphviz.cli.streams import progress
from torchgraphviz.jobs.verify import DEFAULT_TIMEOUT, verify
from torchgraphviz.readers.files import with_listed_files
from torchgraphviz.write.files import refuse_overwriting, write_file

_FINDINGS_PRINTED = 20
_TRUST = (
    "Unless --no-run is given, torch loads PROGRAM, ExecuTorch's runtime loads MODEL.pte, and both "
    "are run. That trusts them: they can run any code on this computer."
)


@click.command("verify", short_help="Compare a .pte with the program it came from.", epilog=_TRUST)
@click.argument("path", metavar="MODEL.pte")
@click.argument("program")
@click.option("--run/--no-run", default=True, help="Without a run it only reads, and cannot pass.")
@input_options
@weights_option
@ignore_option
@click.option(
    "--timeout",
    type=float,
    default=DEFAULT_TIMEOUT,
    show_default=True,
    metavar="SECONDS",
    help="How long the runtime may take in all.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("-o", "--output", type=Path, metavar="FILE", help="Also write the whole report.")
def verify_command(
    path: str,
    program: str,
    run: bool,
    inputs: InputOptions,
    weights: tuple[str, ...],
    ignore: Sequence[str],
    timeout: float,
    as_json: bool,
    output: Path | None,
) -> None:
    """Say whether MODEL.pte is PROGRAM, which it was lowered from: every op, scale and weight.

    It reads both, then runs the file on ExecuTorch's runtime and compares it piece by piece.
    Without inputs it takes the program's examples. The exit status is 0 if it passed, 1 if it
    failed, and 2 if that cannot be told.

    \b
    Examples:
      torchgraphviz verify model.pte model.pt2
      torchgraphviz verify model.pte model.pt2 --inputs x.npz
      torchgraphviz verify model.pte model.pt2 --inputs encode=x.npz --inputs decode=y.npz
    """
    beside = (
        data_file for model in (path, program) for data_file in Path(model).parent.glob("*.ptd")
    )
    read_files = with_listed_files(inputs.files_of_all_methods())
    refuse_overwriting([output], [path, program, *read_files, *weights, *beside])
    batches = inputs.sources() if inputs.are_given else None
    with progress(f"Verifying {path}"):
        result = verify(
            path,
            program,
            batches,
            run=run,
            weights=weights,
            method=inputs.method,
            timeout=timeout,
            ignore=ignore,
        )
    as_data = json_text({"passed": result.passed, **json_fields(result)})
    click.echo(as_data if as_json else result.text(_FINDINGS_PRINTED))
    if output:
        is_json = as_json or output.suffix == ".json"
        write_file(output, (as_data if is_json else result.text()) + "\n")
    if not result.passed:
        raise click.exceptions.Exit(1 if result.failed else 2)
