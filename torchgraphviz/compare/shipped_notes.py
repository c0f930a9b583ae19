"""Gathers what the comparisons see, so that a thing seen in many tensors is said once."""

from collections import defaultdict

from torchgraphviz.checks import finding_for
from torchgraphviz.checks.context import Fault
from torchgraphviz.ir import Encoding, Finding, Graph
from torchgraphviz.ir.text import counted
from torchgraphviz.results.verification import Tally

NO_SCALES = "The file does not hold the scales of {}."
_TENSORS_NAMED = 3
_LOWER_AGAIN = "Lower this very program again; if the file still differs, lowering has changed it."


class Notes:
    """A sentence has `{}` where the tensors are to be named."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.encodings: set[tuple[str, Encoding]] = set()
        """Those that were compared, with their tensor's id."""
        self.weights: set[str] = set()
        self._errors: dict[tuple[str, str], Finding] = {}
        self._warnings: dict[tuple[str, str], Finding] = {}
        self._skipped: dict[str, dict[str, None]] = defaultdict(dict)
        self._rounded: dict[str, dict[str, float]] = defaultdict(dict)

    def error(self, rule: str, id: str, seen: str, advice: str = _LOWER_AGAIN) -> None:
        finding = finding_for(rule, id, Fault("error", seen, advice), self._graph)
        self._errors.setdefault((rule, id or seen), finding)

    def warning(self, rule: str, id: str, seen: str, advice: str) -> None:
        finding = finding_for(rule, id, Fault("warning", seen, advice), self._graph)
        self._warnings.setdefault((rule, id), finding)

    def skip(self, id: str, sentence: str, graph: Graph | None = None) -> None:
        """`graph` is the program's, for a tensor of that."""
        name = graph.tensor[id].name if graph else f"{id} {self._graph.tensor[id].name}"
        self._skipped[sentence][name] = None

    def rounding(self, id: str, sentence: str, relative_change: float = 0) -> None:
        self._rounded[sentence][f"{id} {self._graph.tensor[id].name}"] = relative_change

    def tally(self) -> Tally:
        findings = [*self._errors.values(), *self._warnings.values()]
        for sentence, changes in self._rounded.items():
            largest = f", by up to {max(changes.values()):.2%}" * any(changes.values())
            seen = sentence.format(_listed(list(changes))) + largest
            fault = Fault("info", seen, "The backend always does that.")
            findings.append(finding_for("known-rounding", "", fault, self._graph))
        skipped = [text.format(_listed(list(names))) for text, names in self._skipped.items()]
        return Tally(findings, [], skipped, len(self.encodings), len(self.weights))


def _listed(names: list[str]) -> str:
    more = ", …" if len(names) > _TENSORS_NAMED else ""
    return f"{counted(len(names), 'tensor')} ({', '.join(names[:_TENSORS_NAMED])}{more})"
