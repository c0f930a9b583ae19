"""A plan's file: what people and their editors do to it, with torch blocked."""

import json
import math
import pickle
from pathlib import Path

import pytest

import torchgraphviz as tgv
from torchgraphviz import Plan, suggest
from torchgraphviz.errors import OptionError, ReadError

VERSION_1 = Path(__file__).parents[1] / "files" / "plan_v1.json"


def read(content):
    Path("plan.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Plan.read("plan.json")


def read_changes(*changes):
    return read(json.dumps({"version": 1, "changes": changes}))


def test_version_1_keeps_opening():
    plan = Plan.read(VERSION_1)
    assert [(change.module, change.action) for change in plan.changes] == [
        ("", "observer"),
        ("blocks.0", "range"),
        ("blocks.{0,1}.down", "dynamic"),
        ("blocks.*.up", "int16"),
        ("head", "float"),
        ("lm_head", "int8"),
        ("mlp", "group"),
    ]
    pinned = plan.changes[1]
    assert (pinned.op, pinned.call, pinned.index, pinned.of) == ("add", 0, 0, 2)
    assert pinned.input == pinned.output == (-30, 8.5)
    assert (plan.changes[0].observer, plan.changes[6].group) == ("minmax", 32)
    assert (plan.reached, plan.proved, plan.packed_bytes) == (True, "lowering", 12000)
    assert (plan.before.value, plan.after.value) == (-math.inf, 21.5)


def test_saving_gives_the_same_file_and_pickling_the_same_plan():
    plan = Plan.read(VERSION_1)
    plan.save("out/plan.json")
    assert Path("out/plan.json").read_bytes() == VERSION_1.read_bytes()
    assert pickle.loads(pickle.dumps(plan)) == plan
    Plan().save("empty.json")
    assert Plan.read("empty.json") == Plan()


def reversed_keys(text):
    return json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs))))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: json.dumps(json.loads(text), indent="\t"),
        lambda text: text.replace("-30.0", "-30"),
        reversed_keys,
    ],
)
def test_another_editor_changes_nothing(saved):
    assert read(saved(VERSION_1.read_text("utf-8"))) == Plan.read(VERSION_1)


def test_an_edited_plan_claims_nothing():
    text = VERSION_1.read_text("utf-8")
    assert read(text.replace("clipping", "my own words")).proved == "lowering"
    with pytest.warns(tgv.TorchGraphvizWarning, match="edited after it was measured"):
        plan = read(text.replace("{0,1}", "1"))
    assert (plan.reached, plan.proved, plan.after) == (None, None, None)
    assert "Not proved" in str(plan)
    assert "dB" not in str(plan)


def test_it_prints_as_a_table():
    lines = [" ".join(line.split()) for line in str(Plan.read(VERSION_1)).splitlines()]
    assert lines[0] == "Goal reached: SQNR at least 20 dB."
    assert "dynamic 4.0 dB → 21.5 dB a range per run blocks.{0,1}.down: linear" in lines
    assert "Proved in simulation and by lowering, but not on the runtime." in lines
    assert "&lt;b&gt;" in read_changes({"module": "<b>", "action": "float"})._repr_html_()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"action": "float", "indx": 1}, "unknown field `indx`.*Did you mean index"),
        ({"action": "flaot"}, "Unknown action 'flaot'.*float"),
        ({}, "missing required field `action`"),
        ({"action": "range", "output": [4, -4]}, r"Impossible range \[4, -4\]"),
        ({"action": "range", "output": [0, 0]}, "Impossible range"),
        ({"action": "range", "input": [1, 2]}, "Impossible range.*include 0"),
        ({"action": "range", "input": [math.nan, 2]}, "Impossible range"),
        ({"action": "range", "input": [0, 1e39]}, "Impossible range"),
        ({"action": "range"}, "needs the key `output` or `input`"),
        ({"action": "float", "group": 32}, "`group` goes only with the action group"),
        ({"action": "group", "group": 0}, ">= 1"),
        ({"action": "observer", "observer": "mean"}, "'mean'.*minmax"),
        ({"action": "float", "index": 0}, "need the key `op`"),
        ({"action": "float", "op": "add", "index": 2, "of": 2}, "counts from 0"),
        ({"action": "float", "module": "a.{1,2"}, "not closed"),
    ],
)
def test_a_mistake_gets_its_place(fields, message):
    with pytest.raises(ReadError, match=message) as raised:
        read_changes({"module": "a", "action": "float"}, {"module": "b"} | fields)
    assert "plan.json" in str(raised.value)
    assert "$.changes[1]" in str(raised.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 2, "changes": []}', "version 2.*upgrade"),
        ('{"changes": []}', "missing required field `version`"),
        ('{"version": 1, "chnages": []}', "Did you mean changes"),
        ('{"version": 1,\n"changes": [,]}', "line 2"),
        ('{"version": 1, "changes": [], "changes": []}', "`changes` is repeated"),
        ("[]", "Expected `object`"),
        ("", "not valid JSON"),
    ],
)
def test_a_file_that_is_no_plan(content, message):
    with pytest.raises(ReadError, match=message):
        read(content)


def test_a_missing_file():
    with pytest.raises(ReadError, match=r"Cannot read absent\.json"):
        Plan.read("absent.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give a goal"),
        ({"target": 0.1}, "needs a metric"),
        ({"target_db": 20, "metric": "kl"}, "goal by SQNR"),
        ({"target_db": "20"}, "finite number"),
        ({"target_db": math.nan}, "finite number"),
        ({"max_bytes": 0}, "positive number"),
        ({"target_db": 20, "time_limit": -1}, "positive number"),
        ({"metric": "top1", "target": 95}, "from 0 to 1"),
    ],
)
def test_a_goal_that_makes_no_sense(options, message):
    with pytest.raises(OptionError, match=message):
        suggest(None, None, None, **options)
