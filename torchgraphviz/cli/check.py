"""`torchgraphviz check`"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

import click

from torchgraphviz.analysis.bind import Sizes
from torchgraphviz.analysis.checks import run_checks
from torchgraphviz.analysis.coverage import headline
from torchgraphviz.cli.options import progress, size_options
from torchgraphviz.cli.streams import coloured, show_finding
from torchgraphviz.ir.finding import SEVERITIES, Finding
from torchgraphviz.ir.text import printable
from torchgraphviz.loading import read

_MOST_OF_A_RULE = 20


@click.command("check", short_help="Name the bad scales.")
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
@size_options
def command(model: str, as_json: bool, fail_on: str, ignore: Sequence[str], sizes: Sizes) -> None:
    """Look for faults in the quantization of MODEL.

    \b
    Examples:
      torchgraphviz check model.pt2
      torchgraphviz check model.pt2 --fail-on warning --ignore left-in-float:lm_head
    """
    with progress(f"Checking {model}"):
        graph = read(model, sizes=sizes)
        findings = run_checks(graph, ignore)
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
