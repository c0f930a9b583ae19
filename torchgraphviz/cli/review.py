"""The commands that judge a model: `check`, `diff` and `verify`."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import click

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.analysis.coverage import headline
from torchgraphviz.checks import run_checks
from torchgraphviz.cli.options import (
    Ranges,
    batch_sources,
    batches_for,
    ignore_option,
    input_options,
    json_fields,
    json_text,
    load_model,
    names_option,
    require_one_source,
    split_by_method,
    weights_option,
)
from torchgraphviz.cli.streams import coloured, progress, show_finding
from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Finding
from torchgraphviz.ir.finding import SEVERITIES
from torchgraphviz.ir.text import printable
from torchgraphviz.loading import read
from torchgraphviz.readers.files import with_listed_files
from torchgraphviz.results.difference import DEFAULT_TOLERANCE, Difference
from torchgraphviz.results.measurement import ACCURACY, LABELS, METRICS
from torchgraphviz.review import (
    DEFAULT_DIFF_FORMATS,
    DEFAULT_TIMEOUT,
    DIFF_FORMATS,
    diff,
    require_tolerance,
    verify,
    write_diff,
)
from torchgraphviz.run import measure_each
from torchgraphviz.write.diff_text import diff_json
from torchgraphviz.write.files import output_paths, refuse_overwriting, write_file

_MOST_OF_A_RULE = 20
_MOST_UNDER_A_HEADING = 20
TRUST_WITH_INPUTS = (
    "With --inputs or --random, the models are loaded with torch and run, which trusts them: a "
    "model file can run any code on this computer."
)
_FINDINGS_PRINTED = 20
_TRUST = (
    "Unless --no-run is given, torch loads PROGRAM, ExecuTorch's runtime loads MODEL.pte, and both "
    "are run. That trusts them: they can run any code on this computer."
)


@click.command("check", short_help="Name the bad scales.", epilog=TRUST_WITH_INPUTS)
@click.argument("model")
@click.option("--json", "as_json", is_flag=True, help="Print every finding as JSON.")
@click.option(
    "--fail-on",
    type=click.Choice([*SEVERITIES, "never"]),
    default="error",
    show_default=True,
    help="The least severity that gives exit status 1.",
)
@ignore_option
@click.option("--reference", metavar="FLOAT", help="The float model, to judge the output by.")
@click.option("--float16", is_flag=True, help="With inputs, look for what float16 cannot hold.")
@names_option
@weights_option
@input_options
def check_command(
    model: str,
    as_json: bool,
    fail_on: str,
    ignore: Sequence[str],
    reference: str | None,
    float16: bool,
    names: str | None,
    weights: Sequence[str],
    files: list[Path],
    is_random: bool,
    seed: int,
    ranges: Ranges,
    method: str | None,
    sizes: Sizes,
) -> None:
    """Look for faults in the quantization of MODEL. Inputs add the rules that need data.

    \b
    Examples:
      torchgraphviz check model.pt2
      torchgraphviz check model.pt2 --fail-on warning --ignore left-in-float:lm_head
      torchgraphviz check model.pt2 --inputs x.npz --reference float.pt2
    """
    source: object = model
    measurement = None
    if files or is_random or reference or method or ranges or float16:
        require_one_source(files, is_random, ranges)
        opened, weights = load_model(model, method, sizes, weights, names), ()
        batches = batches_for(opened, files, None, seed, ranges)
        source = opened.graph
        (measurement,) = measure_each([opened], batches, reference=reference, float16=float16)
    with progress(f"Checking {model}"):
        graph = read(source, sizes=sizes, names=names, weights=weights)
        findings = run_checks(graph, ignore, measurement)
    if as_json:
        click.echo(json.dumps({"findings": list(map(asdict, findings))}, indent=2))
    else:
        _show(findings)
        click.echo(printable(headline(graph, findings)) + ("" if findings else " · no findings"))
    levels: Sequence[str] = SEVERITIES
    failing = levels[: levels.index(fail_on) + 1] if fail_on in levels else ()
    if any(finding.severity in failing for finding in findings):
        raise click.exceptions.Exit(1)


def _show(findings: Sequence[Finding]) -> None:
    totals = Counter((finding.severity, finding.rule) for finding in findings)
    shown: Counter[tuple[str, str]] = Counter()
    for finding in findings:
        shown[key := (finding.severity, finding.rule)] += 1
        if shown[key] <= _MOST_OF_A_RULE:
            show_finding(finding)
        elif shown[key] == totals[key]:
            rest = f"… and {totals[key] - _MOST_OF_A_RULE:,} more; --json lists them all"
            click.echo(f"{coloured(finding.severity)}: {finding.rule}: {rest}")


@click.command("diff", short_help="Show what changed between two models.", epilog=TRUST_WITH_INPUTS)
@click.argument("old")
@click.argument("new")
@click.option("--json", "as_json", is_flag=True, help="Print every change as JSON.")
@click.option("-o", "--output", metavar="STEM", help="Also write STEM.md, STEM.svg and STEM.xlsx.")
@click.option(
    "-f", "--formats", "lists", multiple=True, metavar="LIST", help=f"Of {', '.join(DIFF_FORMATS)}."
)
@click.option("--focus", help="Limit the files to a module, an op type, or around an id of NEW.")
@click.option("--title", help="The heading of the files.")
@click.option(
    "--tolerance",
    type=float,
    default=DEFAULT_TOLERANCE,
    show_default=True,
    help="The relative change of a scale that counts as none: 0.05 is 5%.",
)
@click.option(
    "--reference",
    "references",
    multiple=True,
    metavar="FLOAT",
    help="The float model that both were quantized from. Or give it twice: OLD's, then NEW's.",
)
@click.option(
    "--metric",
    type=click.Choice([*METRICS, ACCURACY]),
    help=f"The one that decides. By default {ACCURACY} does, where the inputs hold {LABELS}.",
)
@click.option(
    "--fail-on",
    type=click.Choice(["different", "worse"]),
    default="different",
    show_default=True,
    help="With worse, the status is 1 for a worse verdict or a new error, and 2 for no verdict.",
)
@input_options
def diff_command(
    old: str,
    new: str,
    as_json: bool,
    output: str | None,
    lists: tuple[str, ...],
    focus: str | None,
    title: str | None,
    tolerance: float,
    references: tuple[str, ...],
    metric: str | None,
    fail_on: str,
    files: list[Path],
    is_random: bool,
    seed: int,
    ranges: Ranges,
    method: str | None,
    sizes: Sizes,
) -> None:
    """Compare the structure, encodings and findings of OLD and NEW. Exits 1 if they differ.

    With inputs, it first says whether NEW is better or worse.

    \b
    Examples:
      torchgraphviz diff baseline.json model.pt2
      torchgraphviz diff old.pt2 new.pt2 --inputs x.npz --reference float.pt2 -o out/diff
      torchgraphviz diff old.pt2 new.pt2 --inputs labelled.npz --fail-on worse
    """
    stem, formats = output or "diff", ",".join(lists) or None
    # Bad options fail before the slow part.
    paths = output_paths(stem, formats, DIFF_FORMATS, DEFAULT_DIFF_FORMATS)
    require_tolerance(tolerance)
    by_method = split_by_method(files)
    if output or formats:
        read_files = with_listed_files(chain(*by_method.values()))
        refuse_overwriting(paths.values(), [old, new, *references, *read_files])
    elif focus or title:
        raise OptionError("--focus and --title are for the files that -o writes. Give -o STEM too.")
    inputs = None
    if files or is_random or references or metric or method or ranges:
        inputs = batch_sources(by_method, is_random, seed, ranges, sizes)
    with progress(f"Comparing {new}"):
        difference = diff(
            old,
            new,
            tolerance=tolerance,
            sizes=sizes,
            inputs=inputs,
            reference=references or None,
            metric=metric,
            method=method,
        )
    click.echo(diff_json(difference) if as_json else difference.text(_MOST_UNDER_A_HEADING))
    if output or formats:
        with progress("Writing"):
            written = write_diff(difference, stem, formats=formats, focus=focus, title=title)
        for path in written.values():
            click.echo(f"Wrote {printable(str(path))}", err=True)
    if status := _status_if_worse(difference) if fail_on == "worse" else int(bool(difference)):
        raise click.exceptions.Exit(status)


def _status_if_worse(difference: Difference) -> int:
    outcome = difference.verdict.outcome if difference.verdict else None
    if outcome == "worse" or any(f.severity == "error" for f in difference.new_findings):
        return 1
    if outcome in ("better", "same"):
        return 0
    cures = {None: "Give --inputs.", "mixed": "The measures disagree; choose one with --metric."}
    cure = cures.get(outcome, "The note under the headline says why.")
    click.echo(f"--fail-on worse cannot tell whether it is worse. {cure}", err=True)
    return 2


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
    files: list[Path],
    is_random: bool,
    seed: int,
    ranges: Ranges,
    method: str | None,
    sizes: Sizes,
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
    by_method = split_by_method(files)
    beside = (each for model in (path, program) for each in Path(model).parent.glob("*.ptd"))
    read_files = with_listed_files(chain(*by_method.values()))
    refuse_overwriting([output], [path, program, *read_files, *weights, *beside])
    batches = None
    if files or is_random or ranges:
        batches = batch_sources(by_method, is_random, seed, ranges, sizes)
    with progress(f"Verifying {path}"):
        result = verify(
            path,
            program,
            batches,
            run=run,
            weights=weights,
            method=method,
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
