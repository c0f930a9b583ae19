"""Foreign and damaged files raise our own errors, and nothing else."""

import contextlib
import copy
import functools
import gzip
import io
import json
import pickle
import warnings
import zipfile
from pathlib import Path

import pytest
import recipes
import saved
import torch
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import torchgraphviz as tgv
from torchgraphviz.analysis.cost import op_costs, total_cost
from torchgraphviz.cli import main
from torchgraphviz.errors import ReadError

SNAPSHOT = Path(__file__).parents[1] / "files" / "snapshot_v1.json"
NAMES = ["pt2e_per_channel_ep", "cond_qdq_inside_ep", "dynamic_shape_ep", "group_and_token_ep"]
PARTS = ["models/model.json", "data/weights/model_weights_config.json"]
ODD = [None, True, -1, 0, 3, 2**40, 10**30, 0.5, "", "x", "nan", "a +", "\ud800", [], [[]], [7], {}]
seeded = settings(max_examples=120, suppress_health_check=list(HealthCheck))


def writing(data):
    return lambda path: Path(path).write_bytes(data)


FOREIGN = {
    "is empty": writing(b""),
    "truncated": lambda path: Path(path).write_bytes(archive_bytes("float_ep")[:5000]),
    "git lfs pull": writing(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"),
    "checkpoint from torch.save": lambda path: torch.save({"w": torch.ones(2)}, path),
    "TorchScript": lambda path: torch.jit.save(torch.jit.script(torch.nn.ReLU()), path),
    "pickle": writing(pickle.dumps({})),
    "safetensors": lambda path: save_file({"w": torch.ones(2)}, path),
    ".pte": lambda path: Path(path).write_bytes(recipes.built("embedding_byte_manager").buffer),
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


@functools.cache
def archive_bytes(name):
    torch.export.save(recipes.built(name), buffer := io.BytesIO())
    return buffer.getvalue()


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
    contents = saved.members(saved.archive("float_ep")) | {PARTS[0]: b" " * (17 << 20)}
    with pytest.raises(ReadError, match="over 300 times"):
        tgv.read(saved.zipped(contents, compression=zipfile.ZIP_DEFLATED))
    with pytest.raises(ReadError, match="another method than deflate"):
        tgv.read(saved.zipped(saved.members("model.pt2"), compression=zipfile.ZIP_BZIP2))


def test_subgraphs_nested_past_the_limit():
    def nest(program):
        graph = program["graph_module"]["graph"]
        plain = copy.deepcopy(graph)
        for _ in range(40):
            body = next(n for n in graph["nodes"] if "cond" in n["target"])["inputs"][1]["arg"]
            graph = body["as_graph"]["graph"] = copy.deepcopy(plain)

    with pytest.raises(ReadError, match="more than 32 deep"):
        tgv.read(saved.edited(saved.archive("cond_ep"), nest))


def test_a_weight_that_claims_more_than_it_holds():
    def claiming(stride):
        def edit(index):
            sizes, strides = [{"as_int": 2**40}], [{"as_int": stride}]
            index["config"]["fc.bias"]["tensor_meta"].update(sizes=sizes, strides=strides)

        return saved.edited(saved.archive("float_ep"), edit, PARTS[1])

    with pytest.raises(ReadError, match="too little data"):
        tgv.read(claiming(1))
    with pytest.warns(tgv.TorchGraphvizWarning, match="repeats its data"):
        tgv.read(claiming(0))


def use(path):
    """All that the commands do with a graph, short of starting Graphviz."""
    with warnings.catch_warnings(), contextlib.suppress(tgv.TorchGraphvizError):
        warnings.simplefilter("ignore")
        graph = tgv.read(path)
        str(graph), total_cost(op_costs(graph).values())
        tgv.draw_graph(graph, formats=["json", "xlsx", "dot"], view="full")
        tgv.read(graph, sizes={"x": (3, 4)})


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
    Path("whole.pt2").write_bytes(archive_bytes(name))
    Path("damaged.pt2").write_bytes(with_bytes_damaged(archive_bytes(name), random))
    with contextlib.suppress(ReadError):
        found = saved.every_field(tgv.read("damaged.pt2"))
        assert found == saved.every_field(tgv.read("whole.pt2"))


@seeded
@given(st.sampled_from(NAMES), st.sampled_from(PARTS), st.randoms(use_true_random=True))
def test_damaged_archive_json(name, part, random):
    contents = saved.members(io.BytesIO(archive_bytes(name)))
    use(saved.zipped({**contents, part: with_a_value_damaged(contents[part], random)}))


@seeded
@given(st.randoms(use_true_random=True))
def test_damaged_snapshots(random):
    Path("value.json").write_text(with_a_value_damaged(SNAPSHOT.read_text(), random))
    Path("bytes.json").write_bytes(with_bytes_damaged(SNAPSHOT.read_bytes(), random))
    use("value.json")
    use("bytes.json")
