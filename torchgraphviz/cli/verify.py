"""`torchgraphviz verify`."""

from pathlib import Path

import click

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.cli.options import progress, weights_option
from torchgraphviz.cli.running import (
    Ranges,
    batches_for,
    input_options,
    json_fields,
    json_text,
    load_model,
    require_one_source,
)
from torchgraphviz.cli.streams import complain
from torchgraphviz.run.input_lists import with_listed_files
from torchgraphviz.verifying import DEFAULT_TIMEOUT, verify
from torchgraphviz.write.files import refuse_overwriting, write_file

_FINDINGS_PRINTED = 20
_TRUST = (
    "With --inputs or --random, this command loads PROGRAM with torch and runs both files, which "
    "trusts them: they can run any code on this computer. Without these, it never does."
)


@click.command("verify", short_help="Compare a .pte with the program it came from.", epilog=_TRUST)
@click.argument("path", metavar="MODEL.pte")
@click.argument("program")
@input_options
@weights_option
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
def command(
    path: str,
    program: str,
    files: list[Path],
    is_random: bool,
    seed: int,
    ranges: Ranges,
    method: str | None,
    sizes: Sizes,
    weights: tuple[str, ...],
    timeout: float,
    as_json: bool,
    output: Path | None,
) -> None:
    """Compare the scales and weights of MODEL.pte with those of PROGRAM, which it was lowered from.

    With inputs, also run it on ExecuTorch's runtime and compare the outputs. The exit status is 1
    if it differs, and 2 if nothing could be checked.

    \b
    Examples:
      torchgraphviz verify model.pte model.pt2
      torchgraphviz verify model.pte model.pt2 --inputs x.npz
    """
    beside = (each for model in (path, program) for each in Path(model).parent.glob("*.ptd"))
    refuse_overwriting([output], [path, program, *with_listed_files(files), *weights, *beside])
    source: object = program
    batches = None
    if files or is_random or ranges:
        require_one_source(files, is_random, ranges)
        source = model = load_model(program, method, sizes)
        batches = batches_for(model, files, None, seed, ranges)
    with progress(f"Verifying {path}"):
        found = verify(path, source, batches, weights=weights, method=method, timeout=timeout)
    as_data = json_text({"passed": found.passed, **json_fields(found)})
    click.echo(as_data if as_json else found.text(_FINDINGS_PRINTED))
    if output:
        write_file(
            output, (as_data if as_json or output.suffix == ".json" else found.text()) + "\n"
        )
    if not found.passed:
        if not found.failed:
            complain("error", "Nothing could be checked, for the reasons given.")
        raise click.exceptions.Exit(1 if found.failed else 2)
