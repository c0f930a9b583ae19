"""Reading a `.pt2` directly gives what the live program gives."""

import enum
import json
import os
import sys
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import recipes
import saved
import torch
from msgspec.structs import replace
from recipes import Fn
from safetensors.torch import save_file
from torch import nn
from torch._export.serde import schema, serialize
from torch.export import export
from torch.export.pt2_archive._package import package_pt2

import torchgraphviz as tgv
from torchgraphviz.checks import run_checks
from torchgraphviz.errors import ReadError
from torchgraphviz.readers.pt2 import graph as archive_graph
from torchgraphviz.readers.pt2 import schema as archive_schema
from torchgraphviz.readers.pt2 import weights as archive_weights

# torch refuses these: graph modules, wrappers, delegates, out variants and lists from edge ops.
SAVABLE = [name for name in recipes.RECIPES if name.endswith("_ep")]
SAVABLE += ["edge_manager", "program_seen_by_pass"]
SAVABLE.remove("qnn_multi_output_annotated_ep")
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, torchao=None, sympy=None)"


def without_what_2_9_drops(graph):
    """It saves neither which nodes a node came from, nor the name of one with several results."""
    parts = [replace(t, name="", node="") if "." in t.id else t for t in graph.tensors]
    ops = [replace(op, name="", lineage=()) for op in graph.ops]
    return replace(graph, ops=tuple(ops), tensors=tuple(parts))


def assert_same(program, path):
    live, stored = tgv.read(program), tgv.read(path)
    # torch.export.save drops debug handles.
    live = replace(live, ops=tuple(replace(op, debug_handle=None) for op in live.ops))
    if torch.__version__ < "2.10":
        live, stored = map(without_what_2_9_drops, (live, stored))
    assert saved.every_field(stored) == saved.every_field(live)
    assert run_checks(stored) == run_checks(live)


def values_by_name(path):
    return {t.name: t.values for t in tgv.read(path).tensors if t.is_stored}


@pytest.mark.parametrize("recipe", SAVABLE)
def test_file_equals_live_program(recipe):
    program = recipes.built(recipe)
    program = program.exported_program() if recipe == "edge_manager" else program
    path = saved.archive(program)
    if "annotated" in recipe:
        with pytest.warns(tgv.TorchGraphvizWarning, match="saving lost them"):
            stored = tgv.read(path)
        ops = [
            [(op.id, op.name, op.arguments) for op in g.ops] for g in (stored, tgv.read(program))
        ]
        assert ops[0] == ops[1]
    elif recipe == "dynamic_shape_ep":  # the name of a Dim is not saved
        live, stored = (str(tgv.read(each)) for each in (program, path))
        assert stored.replace("x_dim0", "batch").split() == live.split()
    else:
        assert_same(program, path)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x, count, label, nothing):
        for layer in self.layers[:1]:
            x = layer(layer(x))
        first, _ = x.masked_fill(x > count, -torch.inf).split(2, 1)
        picked = x[:, torch.tensor([0, 1])].to(torch.float64)
        cube = x.reshape(1, 2, 2, 2).contiguous(memory_format=torch.channels_last)
        counts, edges = torch.histogramdd(x[:, :2], [2, 2])
        found = {"first": first, "top": x.topk(1)[1], "complex": picked * 1j, "cube": cube}
        return OrderedDict(found, edge=edges[1], counts=counts)


def test_odd_arguments_results_and_outputs():
    program = export(Odd(), (torch.ones(2, 4), 3, "label", None))
    assert_same(program, saved.archive(program))
    assert [output.name for output in tgv.read("model.pt2").outputs][:2] == ["first", "top"]


def test_the_order_of_an_inputs_axes():
    x = torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    program = export(Fn(lambda m, x: x + 1), (x,), dynamic_shapes=({2: torch.export.Dim.DYNAMIC},))
    assert tgv.read(saved.archive(program)).tensors[0].dim_order == x.dim_order()


def test_effect_tokens_are_neither_inputs_nor_outputs():
    def run(m, x):
        torch.ops.aten._print("here")
        return x + 1

    program = export(Fn(run), (torch.ones(2),)).run_decompositions()
    assert program.graph_signature.input_tokens and program.graph_signature.output_tokens
    graph = tgv.read(path := saved.archive(program))
    assert [tensor.name for tensor in graph.tensors if tensor.role == "input"] == ["x"]
    assert [graph.producer(output.tensor).name for output in graph.outputs] == ["add"]
    assert_same(program, path)


def test_vocabulary_is_torchs():
    for ours, theirs in [
        (archive_schema.DTYPES, serialize._SERIALIZE_TO_TORCH_DTYPE),
        (archive_schema.LAYOUTS, serialize._SERIALIZE_TO_TORCH_LAYOUT),
        (archive_schema.MEMORY_FORMATS, serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT),
    ]:
        assert {code: f"torch.{ours[code]}" for code in theirs} == {
            code: str(each) for code, each in theirs.items()
        }
    assert {*schema.Argument.__annotations__, "as_name"} == {
        *archive_schema.Argument.__annotations__
    }
    known = {*archive_graph._LEAVES, *archive_graph._WRAPPERS, *archive_graph._LIST_ITEMS}
    assert set(schema.Argument.__annotations__) - known == {"as_graph", "as_string_to_argument"}


def test_edge_argument_names_are_torchs():
    recipes.built("edge_manager")  # registers the ops
    for target, names in archive_graph.edge_arguments().items():
        namespace, name, overload = target.split(".")
        op = getattr(getattr(getattr(torch.ops, namespace), name), overload)
        assert names == tuple(argument.name for argument in op._schema.arguments)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_strides_offsets_shared_storage_and_dtypes(compression):
    torch.manual_seed(0)
    whole, large = torch.randn(6, 8), torch.randn(600, 600)
    parts = {"whole": whole, "turned": whole.t(), "window": whole[2:5, 1::3], "single": whole[3, 3]}
    parts |= {"spread": whole[1].expand(3, 8), "large": large, "corner": large[500:, 7:]}
    for dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int16, torch.bool):
        parts[str(dtype).removeprefix("torch.") + "s"] = (whole * 9).to(dtype)
    path = saved.archive(export(Fn(lambda m, x: x + 1, **parts), (torch.ones(1),)))
    found = values_by_name(saved.zipped(saved.members(path), compression=compression))
    for name, tensor in parts.items():
        array = found[name].load()
        assert str(array.dtype) == str(tensor.dtype).removeprefix("torch.")
        assert array.astype(float).tolist() == tensor.double().tolist()
        assert not array.flags.writeable
    assert found["large"].is_mapped == (compression == zipfile.ZIP_STORED)


@pytest.mark.parametrize("name", ["fake_weights_ep", "meta_device_ep"])
def test_weights_without_data_are_not_zeros(name):
    assert all(values.load() is None for values in values_by_name(saved.archive(name)).values())


@pytest.mark.parametrize("size", [64, 1 << 19])
def test_a_flipped_bit_in_a_weight_is_noticed(size):
    weight = torch.arange(size, dtype=torch.float32) + 0.5
    path = saved.archive(export(Fn(lambda m, x: x + m.w, w=weight), (torch.ones(1),)))
    data = bytearray(path.read_bytes())
    data[data.index(weight.numpy().tobytes()) + 100] ^= 1
    path.write_bytes(data)
    with pytest.raises(ReadError, match="fails its checksum"):
        values_by_name(path)["w"].load()


def test_a_look_at_a_large_weight_does_not_vouch_for_all_of_it():
    weight = torch.arange(1 << 19, dtype=torch.float32) + 0.5
    path = saved.archive(export(Fn(lambda m, x: x + m.w, w=weight), (torch.ones(1),)))
    data = bytearray(path.read_bytes())
    data[data.index(weight.numpy().tobytes()) + 100] ^= 1
    path.write_bytes(data)
    graph = tgv.read(path)
    (stored,) = (tensor for tensor in graph.tensors if tensor.name == "w")
    assert stored.peek()[-1] == weight[-1]
    with pytest.raises(ReadError, match="fails its checksum"):
        tgv.draw_graph(graph)
    assert not list(Path().glob("graph.*"))


def test_checksums_that_were_not_written():
    with zipfile.ZipFile("plain.pt2", "w") as opened:
        for name, data in saved.members(saved.archive("pt2e_per_channel_ep")).items():
            opened.writestr(f"any/{name}", data)
            opened.filelist[-1].CRC = 0
    assert_same(recipes.built("pt2e_per_channel_ep"), "plain.pt2")


@pytest.mark.parametrize("change", [os.remove, lambda path: saved.archive("cond_ep", path)])
def test_a_changed_file_gives_no_numbers(change):
    values = values_by_name(path := saved.archive("float_ep"))["fc.weight"]
    change(path)
    with pytest.warns(tgv.TorchGraphvizWarning, match="left unread"):
        assert values.load() is None


def test_weights_load_after_changing_folder(monkeypatch):
    values = values_by_name(saved.archive("float_ep"))["fc.weight"]
    monkeypatch.chdir("..")
    assert np.array_equal(values.load(), recipes.built("float_ep").state_dict["fc.weight"].detach())


def test_several_models_are_methods():
    programs = {"prefill": recipes.built("pt2e_per_channel_ep"), "decode": recipes.built("cond_ep")}
    package_pt2("both.pt2", exported_programs=programs)
    graph = tgv.read("both.pt2")
    assert [scope.name for scope in graph.scopes if scope.kind == "method"] == ["decode", "prefill"]
    for name, program in programs.items():
        found = [(t.name, t.encodings, t.stats) for t in graph.tensors if t.scope.startswith(name)]
        assert found == [(t.name, t.encodings, t.stats) for t in tgv.read(program).tensors]


def test_nodes_of_older_archives_are_named_after_their_results():
    def unname(program):
        for node in program["graph_module"]["graph"]["nodes"]:
            node.pop("name", None)

    assert_same(recipes.built("float_ep"), saved.edited(saved.archive("float_ep"), unname))


def test_unregistered_custom_op_draws_without_torch():
    @torch.library.custom_op("archive_test::halve", mutates_args=())
    def halve(x: torch.Tensor, times: int) -> torch.Tensor:
        return x / 2**times

    halve.register_fake(lambda x, times: torch.empty_like(x))
    path = saved.archive(export(Fn(lambda m, x: halve(x, 2)), (torch.ones(2),)))
    done = saved.command_line("draw", path, prelude=WITHOUT_TORCH)
    assert (done.returncode, done.stderr) == (0, "")
    assert "halve" in Path("graph.svg").read_text("utf-8")


def test_pickled_weights_without_torch_are_unreadable_with_a_warning():
    done = saved.command_line("dump", saved.archive("ao_8da4w_ep"), prelude=WITHOUT_TORCH)
    assert done.returncode == 0
    assert "unreadable" in next(line for line in done.stdout.splitlines() if "0.weight" in line)
    assert done.stderr.count("\n") == 1 and "torch is not installed" in done.stderr


def test_pickled_weights_too_large_to_keep_are_read_again(monkeypatch):
    monkeypatch.setattr(archive_weights, "_KEPT_UNPICKLED_BYTES", 0)
    assert_same(recipes.built("ao_8da4w_ep"), saved.archive("ao_8da4w_ep"))


def test_enums_as_python_3_11_2_pickles_them(monkeypatch):
    def by_name(member, protocol):
        return getattr, (type(member), member.name)

    monkeypatch.setattr(enum.Enum, "__reduce_ex__", by_name)
    program = recipes.built("ao_int8_dynamic_ep")
    path = saved.archive(program)
    assert any(b"getattr" in data for data in saved.members(path).values())
    assert_same(program, path)


class Touching:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


class WithAnAttribute:
    """It would load as a tensor if `getattr` were allowed on more than enums."""

    def __reduce__(self):
        return getattr, (torch.ones(2), "data")


@pytest.mark.parametrize("payload", [Touching, WithAnAttribute])
def test_a_pickle_cannot_run_code(payload):
    contents = saved.members(saved.archive("ao_int8_weight_only_ep"))
    entry = json.loads(contents["data/weights/model_weights_config.json"])["config"]["0.weight"]
    torch.save(payload(), "payload")
    contents[f"data/weights/{entry['path_name']}"] = Path("payload").read_bytes()
    with pytest.warns(tgv.TorchGraphvizWarning, match="weights_only"):
        graph = tgv.read(saved.zipped(contents))
    assert not Path("touched").exists()
    weight = next(tensor for tensor in graph.tensors if tensor.name == "0.weight")
    assert [encoding.scheme for encoding in weight.encodings] == ["unreadable"]


def test_unknown_versions_are_named():
    def first_argument(program):
        program["schema_version"]["minor"] = 99
        program["graph_module"]["graph"]["nodes"][0]["inputs"][0]["arg"] = {"as_novelty": 1}

    path = saved.archive("float_ep")
    contents = saved.members(path)
    with pytest.raises(ReadError, match=r"schema version 9\.\d+, from torch .*Upgrade"):
        tgv.read(saved.edited(path, lambda program: program["schema_version"].update(major=9)))
    with pytest.raises(ReadError, match=r"schema version 8\.99.*as_novelty"):
        tgv.read(saved.edited(path, first_argument))
    with pytest.raises(ReadError, match="archive version '7'"):
        tgv.read(saved.zipped({**contents, "archive_version": "7"}))
    with pytest.raises(ReadError, match="byte order 'big'"):
        tgv.read(saved.zipped({**contents, "byteorder": "big"}))
    with pytest.raises(ReadError, match=r"schema version 8\.\d+.*no index of its"):
        tgv.read(saved.zipped({n: data for n, data in contents.items() if "config" not in n}))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tgv.read(saved.edited(path, lambda program: program["schema_version"].update(minor=99)))


def test_dump_is_the_listing_and_loads_nothing_heavy():
    heavy = {"torch", "sympy", "openpyxl", "graphviz"}
    prelude = f"import atexit, sys; atexit.register(lambda: print({heavy} & set(sys.modules)))"
    done = saved.command_line("dump", saved.archive("pt2e_per_channel_ep"), prelude=prelude)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == f"{tgv.read(recipes.built('pt2e_per_channel_ep'))}\nset()\n"


def test_an_aotinductor_package_is_named_whatever_its_version():
    """These are the members of a real one. That of an older torch has no archive_version."""
    members = {"archive_format": "pt2", "data/aotinductor/model/c1.wrapper.so": ""}
    for version in ({}, {"archive_version": "0"}):
        with zipfile.ZipFile("model.pt2", "w") as archive:
            for name, text in (members | version).items():
                archive.writestr(f"model/{name}", text)
        with pytest.raises(ReadError, match="is an AOTInductor package"):
            tgv.read("model.pt2")


@pytest.mark.parametrize(
    ("cause", "save"),
    [
        ("checkpoint from torch.save", lambda path: torch.save({"w": torch.ones(2)}, path)),
        ("TorchScript", lambda path: torch.jit.save(torch.jit.script(nn.ReLU()), path)),
        ("safetensors", lambda path: save_file({"w": torch.ones(2)}, path)),
    ],
)
def test_other_files_of_torch_are_named(cause, save):
    save("model.pt2")
    with pytest.raises(ReadError, match=f"model.pt2 is a {cause}"):
        tgv.read("model.pt2")


def test_memory_does_not_follow_the_weights():
    weights = {f"w{i}": torch.full((1 << 23,), float(i)) for i in range(8)}  # 256 MB
    model = recipes.Fn(lambda m, x: sum(w[0] * x for w in m.buffers()), **weights)
    path = saved.archive(torch.export.export(model, (torch.ones(1),)))
    # A child's peak starts from its parent's, so a small process stands between.
    launcher = (
        "import resource, subprocess, sys\n"
        "subprocess.run([sys.executable, '-m', 'torchgraphviz', *sys.argv[1:]], check=True)\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit()"
    )
    done = saved.command_line("draw", path, prelude=launcher)
    path.unlink()
    peak = int(done.stdout.split()[-1]) * (1 if sys.platform == "darwin" else 1024)
    assert peak < 200 << 20
