"""The quantization checks.

In: a graph and, if it was run, its measurement. Out: findings. A rule is a function in `RULES` that
takes a `Context` and yields an `Answer` for each tensor that is faulty or that it could not check.

These look odd but are sound, and get no finding on purpose: scales that are computed at run time,
reduced ranges, fractional offsets, constants and zeros in a concat, per-channel tensors that move,
channels that are known to have been zero, an added epsilon, and a backend's own layout of a weight.
Tensors that share an observer count as one.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np

from torchgraphviz.checks import (
    accumulators,
    backends,
    costs,
    delegation,
    measured,
    ops,
    overflow,
    parameters,
    qualcomm,
    ranges,
    storage,
    weights,
    writes,
)
from torchgraphviz.checks.context import Context, Fault, Rule, opaque_results
from torchgraphviz.errors import OptionError
from torchgraphviz.ir import Finding, Graph, id_order
from torchgraphviz.ir.finding import SEVERITIES, CheckRecord
from torchgraphviz.ir.measured import Figures
from torchgraphviz.ir.op import enclosing_paths
from torchgraphviz.ir.text import counted, listed, near_matches

RULES: Mapping[str, Rule] = {
    "ruined-output": measured.ruined_output,
    "float16-overflow": measured.float16_overflow,
    "invalid-scale": parameters.invalid_scale,
    "invalid-value": weights.invalid_value,
    "inconsistent-encoding": parameters.inconsistent_encoding,
    "dequantize-overflow": parameters.dequantize_overflow,
    "lost-write": writes.lost_write,
    "value-overflow": overflow.value_overflow,
    "backend-refuses": backends.backend_refuses,
    "backend-misreads": backends.backend_misreads,
    "unset-state": storage.unset_state,
    "uncalibrated": parameters.uncalibrated,
    "training-mode": ops.training_mode,
    "fake-quant-off": ops.fake_quant_off,
    "block-scales": qualcomm.block_scales,
    "not-delegated": delegation.not_delegated,
    "stranded-quantize": ops.stranded_quantize,
    "slow-fallback": costs.slow_fallback,
    "large-arena": costs.large_arena,
    "left-in-float": ops.left_in_float,
    "range-blown": ranges.range_blown,
    "concat-drowned": ranges.concat_drowned,
    "bias-overflow": accumulators.bias_overflow,
    "bias-scale": accumulators.bias_scale,
    "moved-encoding": ranges.moved_encoding,
    "scale-floor": weights.scale_floor,
    "bounded-range": ranges.bounded_range,
    "channel-axis": weights.channel_axis,
    "computed-weight": weights.computed_weight,
    "multiplier": accumulators.multiplier,
    "starved-channels": weights.starved_channels,
    "duplicate-weight": weights.duplicate_weight,
    "stored-twice": storage.stored_twice,
    "stored-wide": storage.stored_wide,
    "unreadable": parameters.unreadable,
    "unknown-op": ops.unknown_op,
    "clipping": measured.clipping,
}
"""The most damaging first, which is the order of findings of one severity."""
_REVISIONS = {"invalid-scale": 2, "bias-overflow": 2, "scale-floor": 3, "starved-channels": 3}
"""Raise a rule's number when its answer changes on weights, which a snapshot cannot ask again."""
NOT_CHECKED = "not-checked"
_EVERY_RULE = "*"
_TENSORS_NAMED = 3


def run_checks(
    graph: Graph, ignore: Sequence[str] = (), measurement: Figures | None = None
) -> tuple[Finding, ...]:
    """Errors first. An item of `ignore` is RULE or RULE:GLOB."""
    is_ignored = ignoring(ignore, graph, [*RULES, NOT_CHECKED])
    return findings_of(record_checks(graph, measurement), graph, is_ignored)


def record_checks(
    graph: Graph, measurement: Figures | None = None, only: Collection[str] = RULES
) -> CheckRecord:
    context = Context(graph, measurement)
    found: dict[tuple[str, str], Finding] = {}
    skipped = dict.fromkeys((_EVERY_RULE, id) for id in opaque_results(graph))
    with np.errstate(all="ignore"):
        for rule in only:
            for id, fault in RULES[rule](context):
                known = found.get((rule, id))
                if fault is None:
                    skipped[rule, id] = None
                elif not known or SEVERITIES.index(fault.severity) < SEVERITIES.index(
                    known.severity
                ):
                    found[rule, id] = finding_for(rule, id, fault, graph)
    revisions = tuple((rule, _REVISIONS.get(rule, 1)) for rule in only)
    unchecked = [key for key in skipped if key not in found]
    if graph.record:
        # What an earlier revision found still counts, but does not make the tensor checked.
        recorded = {(finding.rule, finding.id): finding for finding in graph.record.findings}
        found |= {key: recorded[key] for key in skipped.keys() & recorded.keys()}
        current = {rule for rule, _ in set(revisions) & set(graph.record.revisions)}
        open_before = set(graph.record.not_checked)
        unchecked = [key for key in unchecked if key[0] not in current or key in open_before]
    place = {rule: index for index, rule in enumerate(RULES)}
    findings = sorted(
        found.values(),
        key=lambda finding: (
            SEVERITIES.index(finding.severity),
            place[finding.rule],
            id_order(finding.id) if finding.id else (),
        ),
    )
    # Where a backend refuses what a general rule warns of, the graver finding says it all.
    distinct: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        distinct.setdefault((finding.id, finding.summary or finding.message), finding)
    return CheckRecord(tuple(distinct.values()), tuple(unchecked), revisions)


def findings_of(
    record: CheckRecord,
    graph: Graph,
    is_ignored: Callable[[str, str], bool] = lambda rule, id: False,
) -> tuple[Finding, ...]:
    """The record's findings, then one for each set of tensors that some rules could not check."""
    ids_by_rule, rules_by_ids = defaultdict(list), defaultdict(list)
    for rule, id in record.not_checked:
        if not is_ignored(rule, id) and not is_ignored(NOT_CHECKED, id):
            ids_by_rule[rule].append(id)
    for rule, ids in ids_by_rule.items():
        rules_by_ids[tuple(ids)].append(rule)
    return (
        *(finding for finding in record.findings if not is_ignored(finding.rule, finding.id)),
        *(_not_checked(rules, ids, graph) for ids, rules in rules_by_ids.items()),
    )


def finding_for(rule: str, id: str, fault: Fault, graph: Graph) -> Finding:
    name = module = source = ""
    if id:
        name, module = graph.tensor[id].name, graph.tensor[id].module
        nearby = [graph.producer(id), *graph.consumers(id)]
        source = next((str(op.source) for op in nearby if op and op.source), "")
    message = f"{fault.seen}. {fault.advice}"
    return Finding(rule, fault.severity, id, name, module, message, source, summary=fault.seen)


def _not_checked(rules: list[str], ids: Sequence[str], graph: Graph) -> Finding:
    names = listed((f"{id} {graph.tensor[id].name}" for id in ids), _TENSORS_NAMED)
    if rules == [_EVERY_RULE]:
        seen = f"No rule could run inside {counted(len(ids), 'delegate')} ({names})"
        advice = "Their contents are compiled; check the program from before lowering."
    else:
        seen = f"{', '.join(rules)} could not run on {counted(len(ids), 'tensor')} ({names})"
        advice = (
            "The scales, weights or ranges needed are not at hand; check the program with its "
            "weights, or measure it on real data."
        )
    return finding_for(NOT_CHECKED, "", Fault("info", seen, advice), graph)


def ignoring(ignore: Sequence[str], graph: Graph, known: Sequence[str]) -> Callable[..., bool]:
    """A test of a rule, an id and optionally a module. `known` are the rules that there are."""
    globs = defaultdict(list)
    for item in [ignore] if isinstance(ignore, str) else ignore:
        rule, _, glob = str(item).partition(":")
        if rule not in known:
            hint = near_matches(rule, known) or f" The rules are {', '.join(known)}."
            raise OptionError(f"Cannot ignore {rule!r}: there is no such rule.{hint}")
        globs[rule].append(glob or "*")

    def is_ignored(rule: str, id: str, module: str = "") -> bool:
        names = [id, *enclosing_paths(module)]
        if tensor := graph.tensor.get(id):
            names += [id[1:], tensor.name, tensor.node, *enclosing_paths(tensor.module)]
        return any(n == glob or fnmatchcase(n, glob) for glob in globs[rule] for n in names)

    return is_ignored
