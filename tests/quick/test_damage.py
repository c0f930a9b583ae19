"""A foreign or damaged file gets an error that a reader raised on purpose, and nothing else."""

import contextlib
import copy
import gzip
import json
import pickle
import warnings
import zipfile
from pathlib import Path

import committed
import pytest
import saved
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import torchgraphviz as tgv
from torchgraphviz.analysis.cost import op_costs, total_cost
from torchgraphviz.cli import main
from torchgraphviz.errors import OptionError, ReadError
from torchgraphviz.readers import assemble
from torchgraphviz.snapshot import reading

SNAPSHOT = committed.SMALL_SNAPSHOT
ARCHIVES = committed.ARCHIVES
NAMES = ["pt2e_per_channel_ep", "cond_qdq_inside_ep", "dynamic_shape_ep", "group_and_token_ep"]
PARTS = ["models/model.json", "data/weights/model_weights_config.json"]
ODD = [None, True, -1, 0, 3, 2**40, 10**30, 0.5, "", "x", "nan", "a +", "\ud800", [], [[]], [7], {}]
seeded = settings(max_examples=120, suppress_health_check=list(HealthCheck))


def writing(data):
    return lambda path: Path(path).write_bytes(data)


FOREIGN = {
    "is empty": writing(b""),
    "truncated": writing(ARCHIVES["float_ep"].read_bytes()[:5000]),
    "git lfs pull": writing(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"),
    "pickle": writing(pickle.dumps({})),
    "ONNX": writing(b"\x08\x0a\x12\x07pytorch\x1a\x062.13.0:\x00"),  # ir_version, producer, graph
    "not a .pt2 archive": lambda path: saved.zipped({"notes.txt": ""}, path),
    "holds no graph": lambda path: saved.zipped(
        {"archive_format": "pt2", "archive_version": "0"}, path
    ),
    "Unpack it": writing(gzip.compress(b"PK")),
    "web page": writing(b"<!DOCTYPE html><html>"),
    "JSON but not a snapshot": writing(b'{"hidden_size": 64}'),
    "cut short": writing(SNAPSHOT.read_bytes()[:900]),
    "nested too deeply": writing(b"[" * 1_000_000),
    "not a file that we can read": writing(b"hello"),
    "is a folder": lambda path: Path(path).mkdir(),
    "No such file": lambda path: None,
}


@pytest.mark.parametrize("cause", FOREIGN)
def test_foreign_files_get_one_line_and_status_2(cause):
    FOREIGN[cause]("model.pt2")
    result = CliRunner().invoke(main, ["dump", "model.pt2"])
    assert (result.exit_code, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert cause in line and "model.pt2" in line


def test_limits():
    with open("huge.json", "wb") as file:
        file.write(b"{")
        file.truncate(513 << 20)
    with pytest.raises(ReadError, match="limit of 512 MB"):
        tgv.read("huge.json")
    contents = saved.members(ARCHIVES["float_ep"]) | {PARTS[0]: b" " * (17 << 20)}
    with pytest.raises(ReadError, match="over 300 times"):
        tgv.read(saved.zipped(contents, compression=zipfile.ZIP_DEFLATED))
    with pytest.raises(ReadError, match="another method than deflate"):
        tgv.read(saved.zipped(saved.members(ARCHIVES["float_ep"]), compression=zipfile.ZIP_BZIP2))


def test_subgraphs_nested_past_the_limit():
    def nest(program):
        graph = program["graph_module"]["graph"]
        plain = copy.deepcopy(graph)
        for _ in range(40):
            body = next(n for n in graph["nodes"] if "cond" in n["target"])["inputs"][1]["arg"]
            graph = body["as_graph"]["graph"] = copy.deepcopy(plain)

    with pytest.raises(ReadError, match="more than 32 deep"):
        tgv.read(saved.edited(ARCHIVES["cond_ep"], nest))


def test_a_weight_that_claims_more_than_it_holds():
    def claiming(size, stride):
        def edit(index):
            sizes, strides = [{"as_int": size}], [{"as_int": stride}]
            index["config"]["fc.bias"]["tensor_meta"].update(sizes=sizes, strides=strides)

        return saved.edited(ARCHIVES["float_ep"], edit, PARTS[1])

    with pytest.raises(ReadError, match="too little data"):
        tgv.read(claiming(2**40, 1))
    with pytest.warns(tgv.TorchGraphvizWarning, match="repeats its data"):
        tgv.read(claiming(2**28, 0))


def use(path):
    """A file is refused as it is read, or else every command copes with it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            graph = tgv.read(path)
        except ReadError:
            return
        str(graph), total_cost(op_costs(graph).values())
        tgv.draw_graph(graph, formats=["json", "xlsx", "dot"], view="full")
        assert not tgv.diff(graph, "graph.json")
        with contextlib.suppress(OptionError):  # the input need not have a size to bind
            tgv.read(graph, sizes={"x": (3, 4)})


@pytest.mark.parametrize("path", [SNAPSHOT, ARCHIVES["float_ep"]])
@pytest.mark.parametrize("kind", [TypeError, AttributeError, KeyError, ValueError])
def test_a_bug_of_ours_is_not_called_a_damaged_file(path, kind, monkeypatch):
    def fail(*arguments, **options):
        raise kind("a slip")

    for module in (assemble, reading):
        monkeypatch.setattr(module, "Tensor", fail)
    with pytest.raises(kind, match=r"^'?a slip"):
        tgv.read(path)


def with_bytes_damaged(data, random):
    damaged = bytearray(data)
    for _ in range(random.randint(1, 3)):
        # A zip's directory is at its end.
        at = random.randrange(random.choice([0, len(damaged) * 19 // 20]), len(damaged))
        damaged[at : at + random.choice([1, 1, 1, 0, 9])] = random.randbytes(1)
    return bytes(damaged)


def with_a_value_damaged(text, random):
    """Still valid JSON, with one value dropped, replaced, or copied from a field of its name."""
    document = json.loads(text)
    places, pending = [], [document]
    for parent in pending:
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            pending += [parent[key]] if isinstance(parent[key], dict | list) else []
    parent, key = random.choice(places)
    alike = [other[name] for other, name in places if name == key]
    parent[key] = copy.deepcopy(random.choice(random.choice([ODD, alike])))
    if random.random() < 0.15:
        del parent[key]
    return json.dumps(document)


@seeded
@given(st.sampled_from(NAMES), st.randoms(use_true_random=True))
def test_damaged_bytes_are_refused_or_change_nothing(name, random):
    contents = saved.members(ARCHIVES[name])
    method = random.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
    whole = saved.zipped(contents, "whole.pt2", method)
    Path("damaged.pt2").write_bytes(with_bytes_damaged(whole.read_bytes(), random))
    try:
        found = saved.every_field(tgv.read("damaged.pt2"))
    except ReadError as error:
        assert "damaged.pt2" in str(error)
    else:
        assert found == saved.every_field(tgv.read(whole))


@seeded
@given(st.sampled_from(NAMES), st.sampled_from(PARTS), st.randoms(use_true_random=True))
def test_damaged_archive_json(name, part, random):
    contents = saved.members(ARCHIVES[name])
    use(saved.zipped({**contents, part: with_a_value_damaged(contents[part], random)}))


@seeded
@given(st.randoms(use_true_random=True))
def test_damaged_snapshots(random):
    Path("value.json").write_text(with_a_value_damaged(SNAPSHOT.read_text(), random))
    Path("bytes.json").write_bytes(with_bytes_damaged(SNAPSHOT.read_bytes(), random))
    use("value.json")
    use("bytes.json")
