"""A .pte as a model that runs: its error, its time and its memory, on the real runtime."""

import copy
import json
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pte_recipes as r
import pytest
import torch
from click.testing import CliRunner
from evidence import sheets, svg_text
from executorch.backends.transforms.addmm_mm_to_linear import AddmmToLinearTransform
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from tiny import Net, quantized
from torch import nn
from torch.export import Dim, export
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.parametrize import remove_parametrizations

import torchgraphviz as tgv
from torchgraphviz.cli import main
from torchgraphviz.errors import OptionError, ReadError
from torchgraphviz.jobs.diff.latency import Latency

pytestmark = pytest.mark.xdist_group("time")
SIGNAL = (torch.randn(1, 96, 40, generator=torch.Generator().manual_seed(0)),)


def lowered(program, path="model.pte", partitioners=None):
    return r.shipped(program, (), partitioners).save(path)


def command(line):
    return CliRunner().invoke(main, line.split())


def found(source, rule):
    return [finding for finding in tgv.check(source) if finding.rule == rule]


def dumped(path, inputs, dump="run.etdump", method="forward"):
    """As a runner on a device writes it."""
    program = Runtime.get().load_program(path, enable_etdump=True, debug_buffer_size=0)
    loaded = program.load_method(method)
    for _ in range(3):
        loaded.execute(inputs)
    program.write_etdump_result_to_file(dump, None)
    return dump


@pytest.fixture(scope="module")
def speech():
    """A convolution under weight_norm, and the same with that folded in."""
    torch.manual_seed(0)
    parts = {"position": weight_norm(nn.Conv1d(96, 96, 9), dim=2), "head": nn.Linear(32, 8)}
    model = Net(lambda m, x: m.head(m.position(x).erf()), **parts).eval()
    slow = export(model, SIGNAL)
    remove_parametrizations(model.position, "weight")
    return slow, export(model, SIGNAL)


def test_a_computed_weight_is_named_without_a_run_and_the_advice_works(speech):
    slow, fast = speech
    for source in (r.partitioned(slow, None), tgv.read(lowered(slow), names=slow)):
        (finding,) = found(source, "slow-fallback")
        assert (finding.module, "computed on every call" in finding.message) == ("position", True)
    assert not found(slow, "slow-fallback") and not found(lowered(fast), "slow-fallback")


def test_portable_addmms_are_one_finding_and_the_first_fallbacks():
    def run(m, x):
        value = m.encode(x)
        return m.attend(value + 1, value + 2, value, need_weights=False)[0]

    parts = {"encode": nn.Linear(96, 96), "attend": nn.MultiheadAttention(96, 4, batch_first=True)}
    program = export(Net(run, **parts).eval(), (torch.randn(1, 100, 96),))
    (finding,) = found(path := lowered(program), "slow-fallback")
    # Three of the five layers, beside the two products of attention.
    share = round(100 * 3 * 96 / (5 * 96 + 2 * 100))
    assert finding.message.startswith(f"addmm, with 2 others, does {share}% ")
    rows = sheets(tgv.draw_graph(path, "model.xlsx").files["xlsx"])["Fallbacks"]
    assert [(row["op"], row["macs"]) for row in rows[:3]] == [("addmm", 100 * 96 * 96)] * 3
    assert "AddmmToLinearTransform" in finding.message
    options = {
        "partitioner": [r.XnnpackPartitioner()],
        "transform_passes": [AddmmToLinearTransform()],
    }
    assert not found(to_edge_transform_and_lower(program, **options), "slow-fallback")


def test_times_equal_the_inspectors_and_need_no_torch(speech):
    from executorch.devtools import Inspector

    dump = dumped(path := lowered(speech[0]), SIGNAL)
    timed, graph = tgv.profile(path, etdump=dump, names=speech[0]), tgv.read(path)
    (block,) = (each for each in Inspector(dump).event_blocks if each.name == "Execute")
    events = (e for e in block.events if e.name in ("OPERATOR_CALL", "DELEGATE_CALL"))
    ids = {instruction.index: instruction.op for instruction in graph.instructions}
    expected = {ids[e._instruction_id]: statistics.median(e.perf_data.raw) for e in events}
    assert {op.id: op.ms for op in timed.ops} == pytest.approx(expected)
    assert "run.etdump" in str(timed) and "this computer" not in str(timed)
    blocked = "import sys; sys.modules['torch'] = None; from torchgraphviz.cli import main; main()"
    for line in ("draw model.pte -o model.svg", "dump model.pte"):
        arguments = [sys.executable, "-c", blocked, *line.split(), "--etdump", dump]
        printed = subprocess.run(arguments, check=True, capture_output=True, text=True).stdout
        assert timed.headline in printed
    assert timed.ops[0].figures in svg_text(Path("model.svg"))


def test_a_run_here_shows_in_every_file(speech):
    timed = tgv.profile(path := lowered(speech[0]), SIGNAL, names=speech[0])
    slowest = timed.ops[0]
    assert (slowest.name, slowest.module, slowest.backend) == ("convolution", "position", "")
    assert "this computer, which is not the device" in timed.headline
    files = tgv.draw_graph(path, formats="svg,md,xlsx", measurement=timed, names=speech[0]).files
    assert slowest.figures in svg_text(files["svg"]) and slowest.figures in files["md"].read_text()
    book = sheets(files["xlsx"])
    assert (book["Fallbacks"][0]["id"], book["Fallbacks"][0]["ms"]) == (slowest.id, slowest.ms)
    assert {op.id: op.ms for op in timed.ops}.items() <= {
        r["id"]: r["ms"] for r in book["Ops"]
    }.items()
    with pytest.raises(OptionError, match="another file"):
        tgv.draw_graph(lowered(speech[1]), measurement=timed)


def test_a_dump_of_another_file_or_a_damaged_one_gets_one_line():
    def file(run, name):
        return lowered(export(Net(run, a=nn.Linear(40, 40)), SIGNAL), f"{name}.pte")

    data = Path(dumped(file(lambda m, x: m.a(x).erf(), "model"), SIGNAL)).read_bytes()
    Path("cut.etdump").write_bytes(data[: len(data) // 2])
    file(lambda m, x: m.a(x).sign(), "sign")
    file(lambda m, x: m.a(x), "short")
    file(lambda m, x: m.a(m.a(x)).erf(), "deep")
    for arguments, cause in {
        "sign.pte --etdump run.etdump": "is erf, and the file's is sign",
        "short.pte --etdump run.etdump": "it times 2 instructions, and the file has 1",
        "deep.pte --etdump run.etdump": "runs 1 layer, and the file's 2",
        "model.pte --etdump cut.etdump": "damaged",
        "model.pte --etdump model.pte": "is not an ETDump",
        "model.pte --etdump none": "none",
    }.items():
        result = command(f"dump {arguments}")
        assert (result.exit_code, result.stderr.count("\n"), cause in result.stderr) == (2, 1, True)
    generator = np.random.default_rng(0)
    for _ in range(200):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[generator.integers(len(data), size=3)] = generator.integers(256, size=3)
        damaged.tofile("damaged.etdump")
        assert "bug" not in command("dump model.pte --etdump damaged.etdump").stderr


def test_a_dump_in_place_of_the_model_is_named():
    dump = dumped(lowered(export(nn.ReLU(), SIGNAL)), SIGNAL)
    assert "is an ETDump" in (said := command(f"draw {dump}").stderr) and "--etdump" in said


def test_a_dump_finds_its_method_and_counts_only_the_branch_that_ran():
    branching = Net(lambda m, x: torch.cond(x.abs().sum() > 0, torch.erf, torch.sign, (x,)))
    methods = {"one": export(branching, SIGNAL), "two": export(Net(lambda m, x: x.cos()), SIGNAL)}
    dump = dumped(path := lowered(methods, partitioners=[]), SIGNAL, method="one")
    timed = tgv.profile(path, etdump=dump)
    names = [op.name for op in timed.ops]
    assert (timed.method, "erf" in names, "sign" in names) == ("one", True, False)
    with pytest.raises(ReadError, match="no call in it is of two"):
        tgv.profile(path, etdump=dump, method="two")


def test_a_file_is_run_measured_and_checked():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 10)), torch.randn(32, 16)
    path, reference = lowered(quantized(model, (x,))), export(model, (x,))
    program = Runtime.get().load_program(path)
    given, wanted = program.load_method("forward").execute([x])[0], model(x).detach()
    sqnr = float(10 * torch.log10(wanted.square().sum() / (wanted - given).square().sum()))
    for each in (reference, model):
        assert tgv.measure(path, (x,), reference=each).score.value == pytest.approx(sqnr, abs=0.01)
    own = tgv.measure(path, {"input": x}, reference=reference, metric=lambda a, b: (a - b).max())
    assert own.score.value == pytest.approx(float((given - wanted).max()), rel=1e-3)
    assert "give the float reference" in str(tgv.measure(path, (x,)))
    other = nn.Sequential(nn.Linear(16, 10))
    assert [f.rule for f in tgv.check(path, inputs=(x,), reference=other)] == ["ruined-output"]
    np.savez("x.npz", x=x.numpy())
    result = command("run model.pte --inputs x.npz -o y.npy --profile")
    assert (result.exit_code, "a call on this computer" in result.stdout) == (0, True)
    assert np.array_equal(np.load("y.npy"), given.numpy())
    assert "only its outputs" in command("run model.pte --random --node %3").stderr
    assert "one by one" in command("blame model.pte --random").stderr


def test_a_files_state_carries_over_and_its_constants_are_fed():
    model = Net(lambda m, x, k: m.total.add_(x) * k, total=torch.zeros(4))
    program = export(model, (torch.ones(4), 3))
    batches = [(torch.randn(4), 3) for _ in range(3)]
    path = lowered(copy.deepcopy(program), partitioners=[])
    assert tgv.measure(path, batches, reference=program).score.value > 100


def test_diff_of_two_files_gives_quality_size_and_latency(speech):
    old, new = lowered(speech[0], "old.pte"), lowered(speech[1], "new.pte")
    difference = tgv.diff(old, new, inputs=SIGNAL, reference=speech[1])
    assert (difference.verdict.outcome, difference.sizes[1:]) == (
        "same",
        (old.stat().st_size, new.stat().st_size),
    )
    assert "file size" in difference.headline and "latency on this computer" in difference.headline
    lowered(quantized(nn.Sequential(nn.Linear(40, 8)), SIGNAL), "int8.pte")
    lowered(export(nn.Sequential(nn.Linear(40, 8)), SIGNAL), "other.pte")
    verdict = json.loads(command("diff int8.pte other.pte --random --json").stdout)["verdict"]
    assert (verdict["outcome"], len(verdict["latency_ms"])) == ("unknown", 1)


def test_a_latency_within_the_noise_is_the_same():
    steady, noisy = (10, 10.1, 10.2, 10.1, 10), (7, 12, 8, 11, 9)
    outcomes = [Latency(steady, new).outcome for new in (noisy, (9.8,) * 5, (5,) * 5, (20,) * 5)]
    assert outcomes == ["same", "same", "faster", "slower"]


def test_an_arena_that_a_bound_has_blown_up_is_flagged():
    def warnings(largest):
        shapes = ({0: Dim("batch", max=largest)},)
        program = export(nn.Linear(64, 64), (torch.ones(2, 64),), dynamic_shapes=shapes)
        return [finding.message for finding in found(lowered(program), "large-arena")]

    assert (warnings(100), "up to [1000000, 64]" in warnings(10**6)[0]) == ([], True)


def test_two_files_with_another_group_size_have_one_kind_of_change():
    from torchao import quantization as ao

    def shipped(group):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(128, 64), nn.Linear(64, 8))
        config = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(group))
        ao.quantize_(model, config)
        inputs = (torch.ones(1, 128),)
        return r.shipped(export(model, inputs), inputs).save(f"groups_of_{group}.pte")

    changes = tgv.diff(shipped(32), shipped(64)).changed
    assert [change.aspect for change in changes] == ["encoding"] * 2
