"""`torchgraphviz check`"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.analysis.checks import run_checks
from torchgraphviz.analysis.coverage import headline
from torchgraphviz.cli.diff import TRUST_WITH_INPUTS
from torchgraphviz.cli.options import names_option, progress, weights_option
from torchgraphviz.cli.running import (
    Ranges,
    batches_for,
    input_options,
    load_model,
    require_one_source,
)
from torchgraphviz.cli.streams import coloured, show_finding
from torchgraphviz.ir.finding import SEVERITIES, Finding
from torchgraphviz.ir.text import printable
from torchgraphviz.loading import read
from torchgraphviz.run import measure

_MOST_OF_A_RULE = 20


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
@click.option(
    "--ignore",
    multiple=True,
    metavar="RULE[:GLOB]",
    help="Skip a rule, everywhere or for matching tensors and modules. Repeatable.",
)
@click.option("--reference", metavar="FLOAT", help="The float model, to judge the output by.")
@names_option
@weights_option
@input_options
def command(
    model: str,
    as_json: bool,
    fail_on: str,
    ignore: Sequence[str],
    reference: str | None,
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
    if files or is_random or reference or method or ranges:
        require_one_source(files, is_random, ranges)
        opened = load_model(model, method, sizes)
        batches = batches_for(opened, files, None, seed, ranges)
        source, measurement = opened.graph, measure(opened, batches, reference=reference)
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
