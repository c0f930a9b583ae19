"""The pieces of a Markdown report. All text from the program goes through `text` or `code`."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchgraphviz.ir import Finding, Graph
from torchgraphviz.ir.finding import alike, others_text, place_text
from torchgraphviz.ir.text import printable, shortened
from torchgraphviz.view.picture import Mark
from torchgraphviz.write.mermaid import flowchart

_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#]")
_QUOTED = re.compile(r"(?<![^\s(])`([^`\n]+)`(?![^\s.,:;)])")
_MOST_OPEN = 5
_REST = "The workbook (format `xlsx`) has them all."


def text(plain: str, limit: int = 500) -> str:
    escaped = _escaped(shortened(plain, limit))
    # GitHub finds mentions and links after unescaping, so they are broken with a zero-width space.
    return re.sub(r"(?<!\w)@|:(?=//)|(?<=www)(?=\.)|\\#(?=\d)", r"\g<0>&#8203;", escaped)


def _escaped(plain: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", printable(plain))


def prose(sentences: str, limit: int = 500) -> str:
    """Escapes one of our own sentences, but keeps the names between its backticks as code."""
    parts = _QUOTED.split(shortened(sentences, limit))
    return "".join(
        code(part, limit) if n % 2 else text(part, limit) for n, part in enumerate(parts)
    )


def code(plain: str, limit: int = 100) -> str:
    """The text as code that is safe in a table's cell."""
    if not (inner := printable(shortened(plain.strip(), limit)).replace("|", "\\|")):
        return ""
    fence = "`" * (1 + max(map(len, re.findall("`+", inner)), default=0))
    return f"{fence} {inner} {fence}" if "`" in inner else f"`{inner}`"


def place(id: str, name: str, module: str) -> str:
    return code(place_text(id, name, module), 160)


def table(
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    total: int,
    most_bytes: int,
    most_rows: int = 100,
) -> str:
    """As many of the `total` rows as fit, and a line about the rest."""
    lines = [f"| {' | '.join(headers)} |", f"|{'---|' * len(headers)}"]
    for row in rows:
        line = f"| {' | '.join(row)} |"
        most_bytes -= len(line.encode()) + 1
        if most_bytes < 0 or len(lines) - 2 == most_rows:
            break
        lines.append(line)
    if left_out := total - (len(lines) - 2):
        lines += ["", f"{left_out:,} of {total:,} left out. {_REST}"]
    return "\n".join(lines)


def folded(title: str, count: int | None, *blocks: str) -> str:
    """Nothing, if the count is 0 or there is nothing to show."""
    if count == 0 or not (body := document(blocks).strip()):
        return ""
    summary = title if count is None else f"{title} ({count:,})"
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def findings_table(findings: Sequence[Finding], most_bytes: int, most_rows: int = 100) -> str:
    """When rows are cut, the rules take turns, so that one cannot crowd out another."""
    seen: dict[tuple[str, str], int] = {}

    def turn(finding: Finding) -> int:
        key = finding.severity, finding.rule
        seen[key] = seen.get(key, -1) + 1
        return seen[key] // 3

    if len(findings) > most_rows:
        findings = sorted(findings, key=turn)
    rows = map(_finding_row, findings)
    return table(("Severity", "Rule", "Where", "What"), rows, len(findings), most_bytes, most_rows)


def _finding_row(finding: Finding) -> list[str]:
    severity = f"**{finding.severity}**" if finding.severity == "error" else finding.severity
    message = prose(finding.message)
    if finding.source:
        message += f"<br>{code(finding.source, 140)}"
    return [severity, code(finding.rule), place(finding.id, finding.name, finding.module), message]


def findings_blocks(title: str, findings: Sequence[Finding]) -> list[str]:
    """A line for each kind of error and warning, and all findings folded. Under 15,000 bytes."""
    serious = [finding for finding in findings if finding.severity != "info"]
    minor = [finding for finding in findings if finding.severity == "info"]
    minor.sort(key=lambda finding: finding.rule != "not-checked")
    groups = alike(serious)
    firsts = [
        dataclasses.replace(group[0], message=f"{group[0].message} {others_text(group)}".strip())
        for group in groups[:_MOST_OPEN]
    ]
    blocks = [f"### {title}", findings_table(firsts, 5_000)] if serious else []
    rest = []
    for group in groups[:_MOST_OPEN]:
        # The first of the group stands above, with the advice for them all.
        rest += [
            dataclasses.replace(finding, message=finding.summary or finding.message)
            for finding in group[1:]
        ]
    for group in groups[_MOST_OPEN:]:
        rest += group
    is_partial = any(finding.rule == "not-checked" for finding in minor)
    label = "Info, and what was not checked" if is_partial else "Info"
    return [
        *blocks,
        folded("More errors and warnings", len(rest), findings_table(rest, 5_500, 20)),
        folded(label, len(minor), findings_table(minor, 4_000)),
    ]


def picture_blocks(graph: Graph, marks: Sequence[Mark], picture: Path | None) -> list[str]:
    """The picture that was written beside the Markdown, or else one that GitHub draws itself."""
    source, notes = flowchart(graph, marks)
    chart = [f"```mermaid\n{source}\n```", " ".join(notes)]
    if picture:
        # `gh pr comment --attach` puts its upload in the place of this very path.
        name = picture.name
        target = name if re.fullmatch(r"[\w.-]+", name) else f"<{_escaped(name)}>"
        return [f"![A diagram of the model]({target})", folded("Overview", None, *chart)]
    return chart


def document(blocks: Iterable[str]) -> str:
    """Folds that follow each other need no empty line between them."""
    joined = "\n\n".join(filter(None, blocks))
    return joined.replace("\n\n</details>\n\n<details>", "\n\n</details>\n<details>") + "\n"


def decibels_cell(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"
