"""A dict of methods is a program wherever one is taken, and so is what transformers exports."""

import copy

import models
import pytest
import torch
import transformers
from torch import nn
from torch.export import export

import torchgraphviz as tgv

X = torch.randn(2, 16, generator=torch.Generator().manual_seed(0))


def named_layers(seed, *names):
    """Linear layers of one shape, so that only their weights tell two such models apart."""
    torch.manual_seed(seed)
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Linear(16, 16))
    return model.eval()


def shipped(programs, path):
    models.lower_to_xnnpack(copy.deepcopy(programs)).to_executorch().save(str(path))
    return path


@pytest.fixture(scope="module")
def methods():
    return {
        "encode": named_layers(0, "first", "second"),
        "decode": named_layers(1, "head"),
        "twin": named_layers(2, "other_head"),
    }


@pytest.fixture(scope="module")
def programs(methods):
    return {name: export(model, (X,)) for name, model in methods.items()}


@pytest.fixture(scope="module")
def file(programs, tmp_path_factory):
    return shipped(programs, tmp_path_factory.mktemp("methods") / "three.pte")


def linears(graph):
    found = {method: [] for method in graph.methods}
    for op in graph.ops:
        if op.family == "linear":
            found[graph.method_of(op)].append(op.module)
    return found


def test_a_dict_is_drawn_and_compared_by_method(programs):
    expected = {"decode": ["head"], "encode": ["first", "second"], "twin": ["other_head"]}
    assert linears(tgv.draw_graph(programs).graph) == expected
    assert not tgv.diff(programs, dict(reversed(programs.items())))
    changed = tgv.diff(programs, programs | {"twin": export(named_layers(3, "other_head"), (X,))})
    assert {change.name for change in changed.changed} == {"other_head.weight", "other_head.bias"}


def test_a_dict_is_run_by_method(methods, programs):
    quantized = {name: models.quantize_pt2e(model, (X,)) for name, model in methods.items()}
    with torch.no_grad():
        expected, given = methods["decode"](X), quantized["decode"].module()(X)
    sqnr = 10 * torch.log10(expected.square().sum() / (given - expected).square().sum()).item()
    options = {"reference": programs, "method": "decode"}
    assert tgv.measure(quantized, (X,), **options).score.value == pytest.approx(sqnr, abs=0.01)
    assert {entry.module for entry in tgv.blame(quantized, (X,), **options).tensors} <= {"", "head"}
    layer = next(op for op in tgv.read(programs).ops if op.module == "head")
    assert torch.equal(tgv.extract(programs, layer.id).module()(X), expected)
    with pytest.raises(tgv.TorchGraphvizError, match="one of decode, encode, twin"):
        tgv.measure(quantized, (X,))


def test_a_file_is_held_against_a_dict(file, programs):
    inputs = {name: [(X,)] for name in programs}
    assert tgv.verify(file, programs, inputs).passed
    swapped = programs | {"decode": programs["twin"], "twin": programs["decode"]}
    assert tgv.verify(file, swapped, inputs).failed
    assert tgv.diff(file, file, inputs=inputs, reference=programs).verdict.outcome == "same"


def test_a_dict_lends_its_names(file, programs):
    assert linears(tgv.read(file, names=programs)) == linears(tgv.read(programs))


@pytest.mark.parametrize("method", ["encode", "decode", "twin"])
@pytest.mark.parametrize("is_dict", [False, True])
def test_one_methods_program_names_that_method_alone(file, programs, method, is_dict):
    names = {method: programs[method]} if is_dict else programs[method]
    named = {
        name: found for name, found in linears(tgv.read(file, names=names)).items() if any(found)
    }
    assert named == {method: linears(tgv.read(programs[method]))["forward"]}


def test_one_methods_program_names_its_times(file, programs):
    timing = tgv.profile(file, [(X,)], method="decode", names=programs["decode"])
    assert [op.module for op in timing.ops] == ["head"]


def test_names_that_fit_no_method_or_several_alike_are_refused(file, programs):
    with pytest.raises(tgv.TorchGraphvizError, match="from another model"):
        tgv.read(file, names=export(nn.Linear(4, 4), (X[:, :4],)))
    same = shipped({"a": programs["twin"], "b": copy.deepcopy(programs["twin"])}, "same.pte")
    with pytest.raises(tgv.TorchGraphvizError, match=r"several methods .* names=\{'a': program\}"):
        tgv.read(same, names=programs["twin"])


def test_a_dict_of_other_things_is_refused(methods, programs):
    for given, cause in (
        ({}, "an empty dict"),
        (methods["decode"].state_dict(), "'head.weight' is of type Tensor"),
        (programs | {"twin": methods["twin"]}, "'twin' is of type Sequential"),
        ({0: programs["twin"]}, "0 is no text"),
        ({"all": programs}, "'all' has 3 methods"),
    ):
        for job in (tgv.read, lambda program: tgv.measure(program, (X,))):
            with pytest.raises(tgv.TorchGraphvizError, match=cause):
                job(given)


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def test_what_transformers_exports_is_a_program():
    from transformers.exporters import DynamoConfig, DynamoExporter

    model, ids = tiny_llama(), torch.arange(6).view(1, 6)
    exported = DynamoExporter().export(
        model, {"input_ids": ids, "use_cache": False}, DynamoConfig()
    )
    assert tgv.read(exported) == tgv.read(exported.program)
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    assert sorted(linears(tgv.draw_graph(exported).graph)["forward"]) == sorted(layers)
    assert tgv.verify(shipped(exported.program, "llama.pte"), exported).passed


def test_each_stage_of_generation_is_a_method():
    from transformers.exporters import DynamoConfig, DynamoExporter

    inputs = {"input_ids": torch.arange(6).view(1, 6), "attention_mask": torch.ones(1, 6).long()}
    exported = DynamoExporter().export_for_generation(tiny_llama(), inputs, DynamoConfig())
    found = linears(tgv.read(exported))
    assert list(found) == sorted(exported.components) and len(found) > 1
    for name, component in exported.components.items():
        assert found[name] == linears(tgv.read(component.program))["forward"]
