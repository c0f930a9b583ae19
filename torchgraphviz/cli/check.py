"""`torchgraphviz check`."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

import click

from torchgraphviz.analysis.coverage import headline
from torchgraphviz.argument_types import Program
from torchgraphviz.checks import run_checks
from torchgraphviz.cli.inputs import (
    TRUST_WITH_INPUTS,
    InputOptions,
    input_options,
)
from torchgraphviz.cli.options import ignore_option, names_option, weights_option
from torchgraphviz.cli.streams import coloured, progress, show_finding
from torchgraphviz.ir import Finding
from torchgraphviz.ir.finding import SEVERITIES
from torchgraphviz.ir.text import printable
from torchgraphviz.jobs.measure import measure_each
from torchgraphviz.loading import read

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
@ignore_option
@click.option("--reference", metavar="FLOAT_MODEL", help="The float model, to judge the output by.")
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
    inputs: InputOptions,
) -> None:
    """Look for faults in the quantization of MODEL. Inputs add the rules that need data.

    \b
    Examples:
      torchgraphviz check model.pt2
      torchgraphviz check model.pt2 --fail-on warning --ignore left-in-float:lm_head
      torchgraphviz check model.pt2 --inputs x.npz --reference float.pt2
    """
    source: Program = model
    measurement = None
    needs_run = inputs.are_given or inputs.method or reference or float16
    if needs_run:
        inputs.require_one_source()
        opened = inputs.open(model, weights, names)
        weights = ()  # The opened graph has them, and `read` takes them only with a file.
        batches = inputs.batches(opened)
        source = opened.graph
        (measurement,) = measure_each([opened], batches, reference=reference, float16=float16)
    with progress(f"Checking {model}"):
        graph = read(source, sizes=inputs.sizes, names=names, weights=weights)
        findings = run_checks(graph, ignore, measurement)
    if as_json:
        click.echo(json.dumps({"findings": list(map(asdict, findings))}, indent=2))
    else:
        _show(findings)
        click.echo(printable(headline(graph, findings)) + ("" if findings else " · no findings"))
    if fail_on == "never":
        return
    gravest_first: Sequence[str] = SEVERITIES
    failing = gravest_first[: gravest_first.index(fail_on) + 1]
    if any(finding.severity in failing for finding in findings):
        raise click.exceptions.Exit(1)


def _show(findings: Sequence[Finding]) -> None:
    totals = Counter((finding.severity, finding.rule) for finding in findings)
    seen: Counter[tuple[str, str]] = Counter()
    for finding in findings:
        key = finding.severity, finding.rule
        seen[key] += 1
        is_last_of_its_rule = seen[key] == totals[key]
        if seen[key] <= _MOST_OF_A_RULE:
            show_finding(finding)
        elif is_last_of_its_rule:
            rest = f"… and {totals[key] - _MOST_OF_A_RULE:,} more; --json lists them all"
            click.echo(f"{coloured(finding.severity)}: {finding.rule}: {rest}")
