"""The zip files of ExecuTorch and of torch 2.8 give what the live program gives."""

import io
import json
import zipfile

import pytest
import recipes
import saved
import torch
from executorch import exir
from executorch.exir.serde import export_serialize
from torch.export import export

import torchgraphviz as tgv
from torchgraphviz.readers.pt2 import weights_without_data
from torchgraphviz.readers.pt2.schema import DTYPES


def assert_same(program, path):
    assert saved.every_field(tgv.read(path)) == saved.every_field(tgv.read(program))


@pytest.mark.parametrize(
    "recipe", ["edge_manager", "partly_delegated_manager", "executorch_manager"]
)
def test_exir_save(recipe):
    program = recipes.built(recipe).exported_program()
    exir.save(program, "model.pt2")
    assert_same(program, "model.pt2")


def test_exir_save_with_an_infinity_and_a_dtype_of_its_own():
    def run(m, x):
        return x.masked_fill(x > 0, -torch.inf), x.to(torch.uint16)

    config = exir.EdgeCompileConfig(_check_ir_validity=False)
    edge = exir.to_edge(export(recipes.Fn(run), (torch.ones(2),)), compile_config=config)
    exir.save(edge.exported_program(), "model.pt2")
    assert b"-Infinity}" in zipfile.ZipFile("model.pt2").read("serialized_exported_program.json")
    assert_same(edge, "model.pt2")
    for dtype, code in export_serialize._TORCH_TO_SERIALIZE_DTYPE.items():
        assert f"torch.{DTYPES[code]}" == str(dtype)


def test_an_etrecord_gives_its_edge_programs():
    programs = {"first": recipes.built("pt2e_dynamic_ep"), "second": export(*recipes.linear())}
    lowered = recipes.lower_xnnpack(programs, generate_etrecord=True)
    record = lowered.to_executorch().get_etrecord()
    record.save("model.etrecord")
    graph = tgv.read("model.etrecord")
    assert [scope.name for scope in graph.scopes] == ["first", "second"]
    for method, program in record.edge_dialect_program.items():
        found = [(t.name, t.encodings, t.stats) for t in graph.tensors if t.scope == method]
        assert found == [(t.name, t.encodings, t.stats) for t in tgv.read(program).tensors]
        handles = {op.name: op.debug_handle for op in graph.ops if op.scope == method}
        nodes = [node for node in program.graph.nodes if node.name in handles]
        assert nodes and handles == {node.name: node.meta["debug_handle"] for node in nodes}


def test_the_layout_of_torch_2_8():
    """It pickled all the weights together, and gave nodes no names."""
    program = recipes.built("pt2e_per_channel_ep")
    contents = saved.members(saved.archive(program))
    contents = {name: data for name, data in contents.items() if not name.startswith("data/")}
    for kind, tensors in (("weights", program.state_dict), ("constants", program.constants)):
        torch.save(tensors, buffer := io.BytesIO())
        contents[f"data/{kind}/model.pt"] = buffer.getvalue()
    document = json.loads(contents["models/model.json"])
    for node in document["graph_module"]["graph"]["nodes"]:
        node.pop("name", None)
    assert_same(program, saved.zipped({**contents, "models/model.json": json.dumps(document)}))


def test_weights_saved_without_data_are_named():
    assert sorted(weights_without_data(saved.archive("fake_weights_ep"))) == ["bias", "weight"]
    assert "_scale_0" in weights_without_data(saved.archive("meta_device_ep"))
    empty = export(recipes.Fn(lambda m, x: x + m.w.sum(), w=torch.ones(0)), (torch.ones(1),))
    assert weights_without_data(saved.archive(empty)) == []
