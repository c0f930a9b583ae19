import subprocess
import sys

import interpreted
import pytest
import recipes
import torch
from recipes import Fn, built, roundtrip
from torch import nn
from torch.export import Dim, export

import torchgraphviz as tgv


def id_of(program, kind, index=0):
    return [op.id for op in tgv.read(program).ops if op.kind == kind][index]


def kinds(program):
    return [op.kind for op in tgv.read(program).ops if op.role != "noise"]


def same(first, second):
    first, second = (x if isinstance(x, tuple | list) else [x] for x in (first, second))
    pairs = zip(first, second, strict=True)
    return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in pairs)


@pytest.mark.parametrize("build", [interpreted.quantized_cnn, interpreted.quantized_decoder])
def test_every_op_equals_the_interpreter_bit_for_bit(build):
    program = build()
    (example,) = program.example_inputs[0]
    x = example.flip(-1)
    expected = interpreted.values(program, x)
    ops = [op for op in tgv.read(program).ops if op.results]
    assert len(ops) > 20
    for op in ops:
        assert same(tgv.extract(program, op.id).module()(x), expected[op.name]), op


def test_a_value_is_taken_before_later_ops_write_to_it():
    model, (tokens,) = interpreted.decoder()
    program = export(model, (tokens,))
    expected, names = interpreted.values(program, tokens), ["matmul", "embedding", "linear_1"]
    results = tgv.extract(program, *names).module()(tokens)
    assert same(results, [expected[name] for name in names])


def test_unneeded_ops_and_weights_are_dropped_and_the_rest_can_be_saved():
    program, (x,) = interpreted.quantized_cnn(), interpreted.IMAGES[1]
    part = roundtrip(tgv.extract(program, "conv2d"))
    graph = tgv.read(part)
    assert [(op.kind, op.module) for op in graph.ops if op.is_shown] == [("conv2d", "stem")]
    assert {t.name for t in graph.tensors if t.is_stored and not t.is_folded} == {
        "stem.weight",
        "stem.bias",
    }
    assert len(part.state_dict) == 4  # with the weight's scales and zero points
    assert same(part.module()(x), interpreted.values(program, x)["conv2d"])


def test_one_result_of_many_and_every_spelling_of_an_id():
    program = export(*recipes.split_topk())
    x, id = torch.randn(2, 8), id_of(program, "topk")
    values, indices = program.module()(x)
    assert same(tgv.extract(program, f"{id}.1").module()(x), indices)
    for key in (id, int(id[1:]), id[1:], "topk"):
        assert same(tgv.extract(program, key).module()(x), (values, indices))


def test_cutting_at_the_top_gives_a_reproducer_with_its_inputs():
    program, (x,) = interpreted.float_cnn(), interpreted.cnn()[1]
    expected = interpreted.values(program, x)
    part = roundtrip(tgv.extract(program, "add", inputs=["conv2d_2", "relu"]))
    assert kinds(part) == ["batch_norm", "add"]
    assert same(part.example_inputs[0], (expected["conv2d_2"], expected["relu"]))
    assert same(part.module()(*part.example_inputs[0]), expected["add"])
    # The shortcut still needs the image, which follows the new input.
    part = tgv.extract(program, "add", inputs="conv2d_2")
    assert same(part.module()(expected["conv2d_2"], x), expected["add"])
    with pytest.raises(tgv.TorchGraphvizError, match="linear in head does not lead to"):
        tgv.extract(program, "add", inputs="linear")


def test_dynamic_sizes_stay_dynamic_and_the_callers_stay_unpinned():
    model, (tokens,) = interpreted.decoder()
    sizes = {0: Dim("batch", max=9), 1: Dim("length", max=64)}
    program = export(model, (tokens,), dynamic_shapes=(sizes,))
    before, longer = str(tgv.read(program)), torch.randint(11, (3, 7))
    expected = interpreted.values(program, longer)
    part = tgv.extract(program, "softmax")
    assert [symbol.name for symbol in tgv.read(part).symbols] == ["batch", "length"]
    assert same(roundtrip(part).module()(longer), expected["softmax"])
    # The mask's size is read off the new input, so the tokens are not needed for it.
    part = tgv.extract(program, "softmax", inputs="matmul")
    assert same(part.module()(expected["matmul"]), expected["softmax"])
    assert str(tgv.read(program)) == before


def test_inputs_weights_and_sizes_can_be_taken_too():
    program, x = built("dynamic_shape_ep"), torch.randn(5, 4)
    same_x, size = tgv.extract(program, "x", id_of(program, "sym_size")).module()(x)
    assert same(same_x, x) and size == 5
    weight = tgv.extract(built("float_ep"), "fc.weight").module()(*recipes.convnet()[1])
    assert same(weight, built("float_ep").state_dict["fc.weight"])


def test_derived_and_data_dependent_sizes():
    model = Fn(lambda m, x: x.reshape(-1, 2).sum(1) + 1)
    for size in (2 * Dim("half", min=2, max=32), Dim.AUTO):
        program = export(model, (torch.ones(8),), dynamic_shapes=({0: size},))
        assert tgv.extract(program, "sum_1").module()(torch.ones(12)).tolist() == [2] * 6
    part = tgv.extract(built("data_dependent_ep"), "nonzero", "zeros")
    where, zeros = roundtrip(part).module()(torch.tensor([0.0, 4.0, 1.0]))
    assert where.tolist() == [[1], [2]] and zeros.shape == (5,)


def test_keyword_nested_and_constant_arguments_are_kept():
    class Model(nn.Module):
        def forward(self, pair, count, *, shift, flag=None):
            return ((pair[0] + pair[1]["y"]) * count + shift).relu()

    args, kwargs = (
        ((torch.ones(2), {"y": torch.ones(2)}), 3),
        {"shift": -torch.ones(2), "flag": None},
    )
    for program in (export(Model(), args, kwargs), export(Model(), args, kwargs).module()):
        assert roundtrip(tgv.extract(program, "mul")).module()(*args, **kwargs).tolist() == [6, 6]


@pytest.mark.parametrize("name", ["kv_cache_ep", "kv_cache_functional_ep"])
def test_state_goes_on_changing_in_the_part_alone(name):
    program = built(name)
    part = tgv.extract(program, id_of(program, "sum")).module()
    assert [part(torch.ones(1, 4))[0].item() for _ in range(3)] == [1, 2, 3]
    assert not any(tensor.any() for tensor in program.state_dict.values())


@pytest.mark.parametrize(
    "name", ["pt2e_per_channel_gm", "edge_manager", "xnnpack_manager", "executorch_manager"]
)
def test_modules_delegates_and_lowered_programs(name):
    (x,), program = recipes.convnet()[1], built(name)
    expected = interpreted.values(built("pt2e_per_channel_ep"), x)["relu"]
    assert same(roundtrip(tgv.extract(program, id_of(program, "relu"))).module()(x), expected)


def test_a_prepared_module_gives_float_values():
    (x,), program = recipes.convnet()[1], built("pt2e_prepared_gm")
    expected = interpreted.values(built("float_ep"), x)["relu"]
    torch.testing.assert_close(tgv.extract(program, "relu").module()(x), expected)


def test_the_method_follows_from_the_id():
    program = built("multi_method_manager")
    part = tgv.extract(program, id_of(program, "relu"))
    assert part.module()(*recipes.convnet()[1]).shape == (2, 4, 2, 2)
    with pytest.raises(tgv.TorchGraphvizError, match="in the method decode, not in prefill"):
        tgv.extract(program, id_of(program, "relu"), id_of(program, "linear"))


def test_inside_no_grad_and_autocast():
    program, x = built("autocast_no_grad_ep"), torch.randn(2, 4)
    inner, cast = id_of(program, "linear"), id_of(program, "linear", 1)
    first = nn.functional.linear(x, *program.state_dict.values())
    assert same(
        roundtrip(tgv.extract(program, inner, cast)).module()(x), (first, program.module()(x))
    )
    assert same(tgv.extract(program, cast, inputs=inner).module()(first), program.module()(x))
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize(
    ("name", "kind", "why"),
    [
        ("cond_ep", "cond", "only when that runs"),
        ("while_loop_ep", "while_loop", "for each turn"),
        ("map_ep", "map_impl", "for each turn"),
    ],
)
def test_control_flow_is_taken_whole_and_its_inside_is_refused(name, kind, why):
    program = built(name)
    id, (x,) = id_of(program, kind), program.example_inputs[0]
    part = roundtrip(tgv.extract(program, tgv.read(program).op[id].results[-1]))
    assert all(same(part.module()(each), program.module()(each)) for each in (x, -x))
    with pytest.raises(tgv.TorchGraphvizError, match=f"{why}. Take {id} instead"):
        tgv.extract(program, id_of(program, "linear"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([999], r"Ids run from %0 to %\d+"),
        (["conv2d_"], "Did you mean conv2d"),
        ([], "at least one"),
    ],
)
def test_unknown_ids(keys, message):
    with pytest.raises(tgv.TorchGraphvizError, match=message):
        tgv.extract(built("float_ep"), *keys)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tgv.read(built("float_ep")), "A Graph describes"),
        (lambda: tgv.draw_graph(built("float_ep"), "g.json").files["json"], "is a snapshot"),
        (lambda: built("qnn_8a8w_wrappers"), "Qualcomm's SDK"),
        (lambda: built("fake_weights_ep"), "weight has no data"),
        (lambda: built("module_seen_by_pass"), "has no data"),
        (lambda: nn.Linear(2, 2), "torch.export.export"),
    ],
)
def test_what_cannot_run_is_refused(build, message):
    for job in (tgv.extract, tgv.measure):
        with pytest.raises(tgv.TorchGraphvizError, match=message):
            job(build(), 0)


def test_importing_does_not_load_torch():
    modules = "torchgraphviz.run, torchgraphviz.cli.run, torchgraphviz.cli.measure"
    code = f"import sys, {modules}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
