"""Runs the samples of a page, for the tests of the manual and for pictures.py."""

import contextlib
import io
import math
import re
import shlex
from pathlib import Path

from click.testing import CliRunner

from torchgraphviz.cli import main

GUIDES = Path(__file__).with_name("guides")
NUMBER = re.compile(r"(?<![\w.%])(-?\d+(?:,\d{3})*(?:\.\d+)?(?:e-?\d+)?)")


def run(page, names, languages=("python",)):
    """Runs each sample in the current folder. Returns every `text` block that follows one, with
    what that sample printed. A `py` block needs more than `make test` installs."""
    text = page.read_text("utf-8")
    pairs, printed = [], None
    for block in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        language, code = block.groups()
        if language == "text":
            if printed is not None:
                pairs.append((code, printed))
        elif language in languages:
            # The blank lines make a traceback, and a finding's source, give the page's own line.
            code = "\n" * text.count("\n", 0, block.start(2)) + code
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile(code, str(page), "exec"), names)
            printed = output.getvalue()
            print(printed, end="")
        else:
            commands = re.findall(r"^torchgraphviz ([^|\n]*)", code, re.MULTILINE)
            printed = "".join(map(command_output, commands)) if commands else None
    return pairs


def command_output(command):
    result = CliRunner().invoke(main, shlex.split(command, comments=True))
    assert result.exit_code == 0, f"{command}\n{result.output}"
    return result.stdout


def is_like(shown, printed, tolerance):
    """The same words, and numbers within `tolerance` of each other. `[…]` cuts a line short."""
    shown, is_cut, _ = shown.partition("[…]")
    ours, theirs = (NUMBER.split(" ".join(line.split())) for line in (shown, printed))
    if is_cut and len(theirs) >= len(ours):
        *theirs, last = theirs[: len(ours)]
        theirs.append(last[: len(ours[-1])])
    if len(ours) != len(theirs) or ours[::2] != theirs[::2]:
        return False
    numbers = ([float(each.replace(",", "")) for each in line[1::2]] for line in (ours, theirs))
    # Near 0, the last digit of a figure in decibels is a large share of it.
    slacks = (0.15 if unit.startswith(" dB") else 0 for unit in ours[2::2])
    return all(
        math.isclose(a, b, rel_tol=tolerance, abs_tol=slack)
        for a, b, slack in zip(*numbers, slacks, strict=True)
    )


def assert_printed(pairs, tolerance=0.1):
    """Every line that is shown was printed, in that order. A page may leave lines out."""
    for shown, printed in pairs:
        remaining = iter(printed.splitlines())
        for line in filter(str.strip, shown.splitlines()):
            found = any(is_like(line, each, tolerance) for each in remaining)
            assert found, f"The page shows:\n{line}\n\nThe code prints:\n{printed}"
