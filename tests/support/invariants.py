"""What must hold for every model of random_models.py.

The suite runs a few seeds. For more:
`python tests/support/invariants.py FIRST LAST [INVARIANT ...]`.

The oracle runs the program with torch and notes what reaches each dequantize. It names a weight by
the float parameter that its dequantized values are nearest to, and shares no code with the package.
"""

import copy
import faulthandler
import importlib
import logging
import multiprocessing
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch
from evidence import sheets
from random_models import build
from torch.utils._pytree import tree_leaves

import torchgraphviz as tgv
from torchgraphviz.checks.context import Context
from torchgraphviz.compare import correspond, ledger_of

COUNTS = Counter()
INVARIANTS = {}


def invariant(function):
    """It yields what is wrong."""
    INVARIANTS[function.__name__] = function
    return function


class Case:
    def __init__(self, seed, folder):
        self.about, self.model, self.inputs, self.program = build(seed)
        self.folder, self.random = Path(folder), random.Random(seed)
        self.seen = run_flat(self.program, self.inputs)
        self.by_name = {node.name: value for node, value in self.seen.items()}
        self.before = fingerprint(self.program)
        self.kinds = [step[0] for step in self.model.steps]

    def draw(self):
        report = tgv.draw_graph(self.program, self.folder / "live", formats="svg,xlsx,md,json,html")
        self.graph, self.book = report.graph, tables(self.folder / "live.xlsx")
        self.ids = [line.split()[0] for line in str(self.graph).splitlines() if line[0] == "%"]

    def fresh_inputs(self):
        return tuple(x.clone() for x in self.inputs)

    def pairs(self):
        """Each quantize node, with the value that comes out of its first dequantize."""
        nodes = (n for n in self.program.graph.nodes if ".quantize_per" in str(n.target))
        return [(node, self.seen[next(iter(node.users))]) for node in nodes if node.users]


def run_flat(program, inputs):
    """The value of every node, with the program's state left alone."""
    stored, given, seen = {**program.state_dict, **program.constants}, iter(inputs), {}
    specs = program.graph_signature.input_specs
    flat = [(stored[s.target] if s.target else next(given)).detach().clone() for s in specs]

    class Recorder(torch.fx.Interpreter):
        def run_node(self, node):
            out = super().run_node(node)
            seen[node] = out.clone() if isinstance(out, torch.Tensor) else out
            return out

    with torch.no_grad():
        seen[program.graph.output_node()] = Recorder(program.graph_module).run(*flat)
    return seen


def fingerprint(program):
    stored = {**program.state_dict, **program.constants}
    return {
        "graph": str(program.graph) + str(program.graph_signature),
        "ranges": str(program.range_constraints),
        "weights": {k: (v.dtype, v.requires_grad, repr(v.tolist())) for k, v in stored.items()},
        "meta": [sorted(node.meta) for node in program.graph.nodes],
        "torch": (torch.get_rng_state().tolist(), torch.is_grad_enabled()),
    }


def numbers(value):
    return torch.as_tensor(value, dtype=torch.float64).flatten().tolist()


def sqnr(truth, value):
    truth, value = truth.detach().double(), value.double()
    return float(10 * torch.log10(truth.square().sum() / (truth - value).square().sum()))


def is_same(first, second):
    return torch.equal(first.double().nan_to_num(), second.double().nan_to_num())


def tables(path):
    names = "Activations", "Weights", "Channels", "Ops", "Findings"
    book = sheets(path)
    return {name: book[name] for name in names}


def differences(first, second):
    for title in sorted({*first, *second}):
        old, new = first.get(title, []), second.get(title, [])
        if len(old) != len(new):
            yield f"{title}: {len(old)} rows, then {len(new)}"
            continue
        for x, y in zip(old, new, strict=True):
            yield from (
                f"{title} {x['id']} {k}: {x[k]!r}, then {y[k]!r}" for k in x if x[k] != y[k]
            )


def true_scales(case):
    """The names that a tensor may go by, and the scales and zero points of its dequantize."""
    floats = dict(case.model.named_parameters(remove_duplicate=False))
    floats |= dict(case.model.named_buffers())
    stored = {s.arg.name for s in case.program.graph_signature.input_specs if s.target}
    for node in case.program.graph.nodes:
        target = str(node.target)
        if "dequantize_per" not in target or target.endswith(".tensor"):
            continue
        scale, zero = (case.seen[a] if isinstance(a, torch.fx.Node) else a for a in node.args[1:3])
        source = node.args[0]
        while "quantize_per" in str(source.target):
            source = source.args[0]
        names = {source.name}
        if source.name in stored:
            real, step = case.seen[node].double(), max(numbers(scale))
            alike = {name: p.double() for name, p in floats.items() if p.shape == real.shape}
            names = {
                name
                for name, p in alike.items()
                if (p - real).abs().max() <= 0.51 * step + 0.01 * p.abs().max()
            }
            if not names or real.abs().max() < 2 * step:
                continue
            # Conversion drops the float original of the root's own parameters, and so their names.
            if any("." not in name for name in names):
                names.add(case.program.graph_signature.inputs_to_buffers.get(source.name))
        elif "getitem" in source.name:
            continue
        scales, zeros = numbers(scale), numbers(0 if zero is None else zero)
        yield names, list(zip(scales, zeros * (len(scales) // len(zeros)), strict=True))


@invariant
def scales_by_name(case):
    channels, listed = defaultdict(list), defaultdict(list)
    for row in case.book["Channels"]:
        if row["index"] == 0:
            channels[row["id"]].append([])
        channels[row["id"]][-1].append((row["scale"], row["zero_point"]))
    for row in case.book["Activations"] + case.book["Weights"]:
        listed[row["name"]] += [[(row["scale"], row["zero_point"])], *channels[row["id"]]]
    for names, expected in true_scales(case):
        COUNTS["scales compared"] += 1
        if not any(expected in listed[name] for name in names):
            yield f"{names} is listed as {[n for n, each in listed.items() if expected in each]}"


@invariant
def no_errors(case):
    # Under QNN, a layer that is called twice has one bias for two input scales, which is a fault.
    is_called_twice = len({step[1] for step in case.model.steps}) < len(case.model.steps)
    for finding in tgv.check(case.graph):
        if finding.rule == "lost-write" and has_no_effect(finding.name, case):
            continue
        if finding.severity == "error" and not (is_called_twice and finding.rule == "bias-scale"):
            yield str(finding)


def has_no_effect(write, case):
    """Whether every later value is the same without the node that has this name."""
    program = copy.deepcopy(case.program)
    (node,) = (node for node in program.graph.nodes if node.name == write)
    node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
    seen = run_flat(program, case.inputs)
    values = ((each.name, value) for each, value in seen.items() if each is not node)
    return all(is_same(x, case.by_name[name]) for name, x in values if torch.is_tensor(x))


@invariant
def snapshot_is_the_same(case):
    tgv.draw_graph(case.folder / "live.json", case.folder / "snap", formats="xlsx,json")
    yield from differences(case.book, tables(case.folder / "snap.xlsx"))
    if (case.folder / "snap.json").read_bytes() != (case.folder / "live.json").read_bytes():
        yield "a snapshot of the snapshot differs"
    for other in (case.program, case.folder / "live.json"):
        if difference := tgv.diff(case.graph, other):
            yield str(difference)


@invariant
def archive_is_the_same(case):
    torch.export.save(case.program, case.folder / "model.pt2")
    tgv.draw_graph(case.folder / "model.pt2", case.folder / "saved.xlsx")
    yield from differences(case.book, tables(case.folder / "saved.xlsx"))
    if difference := tgv.diff(case.graph, case.folder / "model.pt2"):
        yield str(difference)


@invariant
def every_id_can_be_focused(case):
    for id in case.ids:
        COUNTS["ids focused"] += 1
        if not tgv.draw_graph(case.graph, case.folder / "focus.dot", focus=id, view="full").files:
            yield f"{id} drew nothing"


@invariant
def extraction_gives_the_same_values(case):
    """Each extraction is an export, so each model gives a sample of its ids."""
    results = [id for id in case.ids if id in case.graph.op and id in case.graph.tensor]
    results = [id for id in results if case.graph.tensor[id].shape is not None]
    id, top = case.random.choice(results), case.random.choice(results)
    COUNTS["ids extracted"] += 1
    got = tgv.extract(case.program, id).module()(*case.fresh_inputs())
    if not is_same(got, case.by_name[case.graph.tensor[id].node]):
        yield f"{id} gives other values"
    try:
        part = tgv.extract(case.program, results[-1], inputs=top)
    except tgv.TorchGraphvizError as error:
        yield from [] if "does not lead" in str(error) else [str(error)]
        return
    COUNTS["cuts"] += 1
    got = part.module()(*copy.deepcopy(part.example_inputs[0]), **part.example_inputs[1])
    if not is_same(got, case.by_name[case.graph.tensor[results[-1]].node]):
        yield f"{results[-1]} from {top} gives other values"


@invariant
def measured_errors(case):
    reference = torch.export.export(copy.deepcopy(case.model), case.inputs)
    found = tgv.measure(case.program, case.fresh_inputs(), reference=reference)
    floats = {node.name: value for node, value in run_flat(reference, case.inputs).items()}
    # Export names nodes alike in both, unless a batch norm was folded or dead code dropped.
    has_dead_code = any(n.op == "call_function" and not n.users for n in reference.graph.nodes)
    is_float32 = case.inputs[0].dtype == torch.float32
    names_agree = "convbn" not in case.kinds and is_float32 and not has_dead_code
    local, total = defaultdict(list), defaultdict(list)
    for node, restored in case.pairs():
        source = node.args[0]
        while "quantize_per" in str(source.target):
            source = source.args[0]
        local[source.name].append(sqnr(case.seen[node.args[0]], restored))
        truth = floats.get(source.name) if names_agree and "getitem" not in source.name else None
        if truth is not None and truth.shape == restored.shape:
            total[source.name].append(sqnr(truth, restored))
    for row in found.tensors:
        # What a clamp removes anyway is left out of the error on purpose.
        if any(op.kind in ("relu", "hardtanh") for op in case.graph.consumers(row.id)):
            continue
        node = case.graph.tensor[row.id].node
        for ours, truths in ((row.local_sqnr_db, local[node]), (row.total_sqnr_db, total[node])):
            if truths and all(abs(each) < 90 for each in truths):
                COUNTS["SQNRs compared"] += 1
                if ours is None or not any(abs(each - ours) < 0.1 for each in truths):
                    yield f"{row.id} {row.name}: {ours} dB, not {truths}"
    first = torch.utils._pytree.tree_leaves(copy.deepcopy(case.model)(*case.inputs))[0]
    expected = sqnr(first, case.seen[case.program.graph.output_node()][0])
    if abs(expected) < 90 and abs(found.outputs[0].total_sqnr_db - expected) >= 0.1:
        yield f"output: {found.outputs[0].total_sqnr_db}, not {expected:.1f} dB"


@invariant
def blame_agrees_with_measure_and_check(case):
    try:
        blamed = tgv.blame(
            case.program, case.fresh_inputs(), reference=copy.deepcopy(case.model), top=2
        )
    except tgv.TorchGraphvizError:
        COUNTS["could not blame"] += 1
        return
    COUNTS["models blamed"] += 1
    measured = defaultdict(list)
    for row in tgv.measure(
        case.program, case.fresh_inputs(), reference=copy.deepcopy(case.model)
    ).tensors:
        measured[row.id].append(row.local_sqnr_db)
    checked = {(each.tensor.id, each.encoding) for each in Context(case.graph, None).encodings}
    for entry in (*blamed.tensors, *blamed.others):
        figures = [each for id in entry.ids for each in measured[id] if each is not None]
        if entry.local_sqnr_db not in (None, *(pytest.approx(each, abs=0.01) for each in figures)):
            yield f"{entry.names}: {entry.local_sqnr_db} dB by blame, and {figures} by measure"
        encoding = case.graph.tensor[entry.id].encodings[entry.encoding_index]
        if sum((id, encoding) in checked for id in entry.ids) != 1:
            yield f"{entry.names} is one decision for blame, and not for check"


@invariant
def one_doubled_scale_is_one_change(case):
    other = copy.deepcopy(case.program)
    nodes = [n for n in other.graph.nodes if str(n.target).endswith(".quantize_per_tensor.default")]
    for quantize in case.random.sample(nodes, min(1, len(nodes))):
        for node in (quantize, *quantize.users):
            node.update_arg(1, node.args[1] * 2)
        COUNTS["scales doubled"] += 1
        difference = tgv.diff(case.graph, other)
        changes = *difference.added, *difference.removed, *difference.changed
        if [(change.aspect, change.ratio) for change in changes] != [("scale", 2)]:
            yield f"{quantize.args[0].name}: {difference}"


@invariant
def macs(case):
    from torch.utils.flop_counter import FlopCounterMode

    if not case.program.range_constraints:
        with FlopCounterMode(display=False) as counter:
            run_flat(case.program, case.inputs)
        ours, theirs = sum(row["macs"] or 0 for row in case.book["Ops"]), counter.get_total_flops()
        if ours != theirs // 2:
            yield f"{ours}, not {theirs // 2}"


@invariant
def nothing_was_changed(case):
    yield from (part for part, now in fingerprint(case.program).items() if now != case.before[part])


@invariant
def lowering_changes_no_encoding(case):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from tiny import edge

    try:
        manager = edge(copy.deepcopy(case.program))
    except Exception:
        COUNTS["ExecuTorch could not lower"] += 1
        return
    plain = tgv.draw_graph(manager, case.folder / "edge", formats="xlsx,md,json").graph
    difference = tgv.diff(case.graph, plain)
    tgv.write_diff(difference, case.folder / "diff", formats="md,xlsx,dot")
    yield from (f"edge: {c}" for c in difference.changed if c.aspect in ("scale", "encoding"))
    if not case.about.startswith("x"):  # XNNPACK does not take what QNN's quantizer makes.
        return
    try:
        lowered = manager.to_backend(XnnpackPartitioner())
    except Exception:
        COUNTS["ExecuTorch could not lower"] += 1
        return
    graph = tgv.draw_graph(lowered, case.folder / "lowered", formats="svg,xlsx,md,json,html").graph
    difference = tgv.diff(plain, graph)
    for change in (*difference.added, *difference.removed, *difference.changed):
        if change.aspect != "backend" and (change.aspect, change.new) != ("precision", "float"):
            yield f"delegated: {change}"
    of_lowering = "left-in-float", "stranded-quantize", "backend-misreads", "backend-refuses"
    yield from (f"delegated: {f}" for f in difference.new_findings if f.rule not in of_lowering)
    tgv.measure(lowered, case.fresh_inputs())
    yield from errors_foretell_the_runtime(case, lowered)
    if (path := case.folder / "model.pte").exists():
        yield from the_file_tells_the_same(case, path)


def the_file_tells_the_same(case, path):
    """Holds the program, its archive and its snapshot against the file, and diff against verify."""
    COUNTS["files held against their programs"] += 1
    torch.export.save(case.program, case.folder / "model.pt2")
    verdicts = [
        tgv.verify(path, each)
        for each in (case.program, case.folder / "model.pt2", case.folder / "live.json")
    ]
    live, archived, kept = (
        errors(each.findings) - {"weight-differs", "unset-state"} for each in verdicts
    )
    if not live == archived == kept:
        yield f"verify gives {live} live, {archived} on the archive and {kept} on the snapshot"
    difference = tgv.diff(case.program, path)
    aspects = {
        change.aspect for change in (*difference.added, *difference.removed, *difference.changed)
    }
    is_other = bool(aspects & {"added", "removed", "arguments", "inputs", "values", "scale"})
    if is_other != bool(
        errors(verdicts[0].findings)
        & {"other-program", "op-differs", "weight-differs", "scale-differs", "unset-state"}
    ):
        yield f"diff lists {sorted(aspects)}, and verify gives {verdicts[0]}"
    yield from unaccounted(ledger_of(correspond(case.graph, tgv.read(path))))


def unaccounted(ledger):
    """Every op, stored value, encoding and input of both sides must have a state."""
    for side in (ledger.pairs.old, ledger.pairs.new):
        things = [("op", op.id) for op in side.graph.ops if op.role in ("compute", "layout")]
        for tensor in (t for t in side.graph.tensors if not t.is_folded and not t.is_unused):
            has = {
                "value": tensor.is_stored,
                "encoding": tensor.encodings,
                "input": tensor.role == "input",
            }
            things += [(subject, tensor.id) for subject in has if has[subject]]
        yield from (
            f"the ledger lacks {each}"
            for each in things
            if not ledger.state(each[0], side, each[1])
        )


def errors_foretell_the_runtime(case, lowered):
    import executorch.runtime  # noqa: F401  (the quantized kernels need it loaded first)

    importlib.import_module("executorch.kernels.quantized")
    path, early_errors = case.folder / "model.pte", errors(tgv.check(lowered))
    try:
        final = lowered.to_executorch()
        path.write_bytes(final.buffer)
    except Exception:
        COUNTS["ExecuTorch could not write a file"] += 1
        return
    child = multiprocessing.get_context("fork").Process(target=run_file, args=(path, case))
    child.start()
    child.join()
    # Only the final program shows which kernels are portable, and which state is stored.
    live_errors = errors(tgv.check(final))
    if early_errors - live_errors:
        yield f"the final program no longer gives {sorted(early_errors - live_errors)}"
    found = {"check": live_errors, "verify": errors(tgv.verify(path, case.program).findings)}
    COUNTS["files that the runtime " + ("gets wrong" if child.exitcode else "gets right")] += 1
    for command, rules in found.items():
        if bool(rules) != bool(child.exitcode):
            yield f"the runtime ends with {child.exitcode}, and {command} gives {sorted(rules)}"


def errors(findings):
    return {finding.rule for finding in findings if finding.severity == "error"}


def run_file(path, case):
    """Exits with 1 if the file does not load or run, and with 2 if it is far from the program."""
    from executorch.runtime import Runtime

    faulthandler.disable()  # A crash is one of the expected answers.
    program = Runtime.get().load_program(path)
    found = program.load_method("forward").execute([x.contiguous() for x in case.fresh_inputs()])
    wanted = tree_leaves(copy.deepcopy(case.program).module()(*case.fresh_inputs()))
    for ours, theirs in zip(wanted, found[-len(wanted) :], strict=True):
        is_float = ours is not None and ours.is_floating_point()
        if is_float and not (ours - theirs).norm() <= 0.1 * ours.norm():
            sys.exit(2)


def broken(case, names=()):
    """A line for each thing that is wrong."""
    lines = []
    case.draw()
    for name in names or INVARIANTS:
        try:
            lines += [f"{name}: {wrong}" for wrong in INVARIANTS[name](case)]
        except Exception:
            lines.append(f"{name}: {traceback.format_exc(limit=-2)}")
    return lines


def main(first, last, *names):
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    for seed in range(int(first), int(last)):
        with tempfile.TemporaryDirectory() as folder:
            try:
                case = Case(seed, folder)
            except Exception:
                COUNTS["torch could not build"] += 1
                continue
            COUNTS["models"] += 1
            lines = [line[:600] for line in broken(case, names)]
        print(f"seed {seed}: {case.about if lines else 'holds'}", *lines, sep="\n  ", flush=True)
    print(*(f"{count:6} {name}" for name, count in sorted(COUNTS.items())), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
