"""Symbolic sizes: their names, their arithmetic, and binding them."""

import functools

import pytest
import recipes
import saved
import sympy
import torch
from torch import nn
from torch.export import Dim, export
from torch.utils._sympy import functions

import torchgraphviz as tgv
from torchgraphviz.errors import OptionError
from torchgraphviz.ir.sizes import substitute, symbols_in


class Mixing(nn.Module):
    def forward(self, x, y, pairs):
        positions = torch.arange(x.shape[1] * 3)
        halves = pairs[::3], x[:, 1:].flatten()
        return x + y[:, None], positions, torch.ones(y.shape[0] + 1, 2), *halves


def inputs(batch, length, half):
    return torch.ones(batch, length), torch.ones(batch), torch.ones(2 * half)


@functools.cache
def mixing():
    batch, length = Dim("batch", min=2, max=64), Dim("length", min=3)
    shapes = ({0: batch, 1: length}, {0: batch}, {0: 2 * Dim("half", min=2, max=50)})
    return export(Mixing(), inputs(3, 5, 4), dynamic_shapes=shapes)


def output_shapes(graph):
    return [graph.tensor[output.tensor].shape for output in graph.outputs]


def test_names_and_ranges():
    live, stored = tgv.read(mixing()), tgv.read(saved.archive(mixing()))
    assert list(map(str, live.symbols)) == ["batch = 2…64", "length = 3…∞", "half = 2…50"]
    assert output_shapes(live)[:3] == [("batch", "length"), ("3*length",), ("batch + 1", 2)]
    names = ["x_dim0 = 2…64", "x_dim1 = 3…∞", "pairs_dim0_base = 2…50"]
    assert list(map(str, stored.symbols)) == names


@pytest.mark.parametrize(
    "sizes",
    [
        {"x": (7, 11), "pairs": [20]},
        {"y": torch.Size([7]), "x_dim1": 11, "pairs_dim0": 20, "x_dim0": 7},
    ],
)
def test_binding_gives_the_shapes_of_a_real_run(sizes):
    expected = [tuple(result.shape) for result in Mixing()(*inputs(7, 11, 10))]
    for program in (mixing(), saved.archive(mixing()), saved.snapshot(tgv.read(mixing()))):
        graph = tgv.read(program, sizes=sizes)
        assert output_shapes(graph) == expected
        assert [symbol.value for symbol in graph.symbols] == [7, 11, 10]
        assert not any(
            isinstance(n, str) for t in graph.tensors for n in (*(t.shape or ()), t.size)
        )


def test_binding_in_steps():
    graph = tgv.read(mixing(), sizes={"batch": 4})
    assert output_shapes(graph)[-1] == ("4*length - 4",)
    assert output_shapes(tgv.read(graph, sizes={"x": (4, 6)}))[-1] == (20,)
    with pytest.raises(OptionError, match="earlier binding makes batch 4"):
        tgv.read(graph, sizes={"batch": 5})


def test_blocks_of_encodings_are_bound():
    import torchao  # noqa: F401

    def run(m, x):
        block = [x.shape[0], 2]
        q = torch.ops.torchao.quantize_affine(x, block, m.s, m.z, torch.int8)
        return torch.ops.torchao.dequantize_affine(q, block, m.s, m.z, torch.int8).relu()

    model = recipes.Fn(run, s=torch.ones(1, 2), z=torch.zeros(1, 2, dtype=torch.int8))
    program = export(model, (torch.ones(3, 4),), dynamic_shapes=({0: Dim("batch", min=2)},))
    graph = tgv.read(program, sizes={"batch": 5})
    (operand,) = graph.ops[-1].operands
    assert operand.encoding.block == (5, 2)
    assert operand.encoding is graph.tensor[operand.tensor].encodings[0]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"batch": 65}, "batch=65 is out of range.*2…64"),
        ({"y": (1,)}, r"y=\[1\].*makes batch 1.*2…64"),
        ({"bacth": 4}, r"'bacth'.*batch \(2…64\), length \(3…∞\).*x \[batch, length\]"),
        ({"x": (4, 5), "y": (6,)}, r"y=\[6\].*makes batch 6, but x=\[4, 5\].*makes batch 4"),
        ({"batch": 3, "y": (6,)}, r"y=\[6\].*but batch=3"),
        ({"pairs": (7,)}, r"pairs=\[7\].*2\*half.*2…50"),
        ({"x": (4,)}, r"\[batch, length\], which \[4\]"),
        ({"z": (4,)}, r"No input is called 'z'.*y \[batch\]"),
        *[({"batch": bad}, "whole number") for bad in (-1, 2.5, "4", "", True, None, 2**70)],
        ([("batch", 4)], "must be a dict"),
    ],
)
def test_errors_name_both_sides(sizes, message):
    with pytest.raises(OptionError, match=message):
        tgv.read(mixing(), sizes=sizes)


def test_fixed_and_data_dependent_sizes_cannot_be_set():
    with pytest.raises(OptionError, match="fixed at 4"):
        tgv.read(recipes.built("dynamic_shape_ep"), sizes={"x": (3, 5)})
    with pytest.raises(OptionError, match="Every size of this model is fixed"):
        tgv.read(recipes.built("float_ep"), sizes={"batch": 2})
    graph = tgv.read(recipes.built("data_dependent_ep"), sizes={"x": (3,)})
    (count, _) = graph.tensor[graph.outputs[0].tensor].shape
    with pytest.raises(OptionError, match="depends on the data"):
        tgv.read(graph, sizes={count: 2})


def test_torchs_own_spellings():
    s = sympy.Symbol("s7", positive=True, integer=True)
    for expression in [
        functions.FloorDiv(s - 1, 2) + 1,
        functions.PythonMod(s, 4) * s**2,
        functions.Max(3, s - 20) + functions.Min(s, 5),
        functions.TruncToInt(sympy.Float(0.7) * functions.ToFloat(s)),
        functions.CeilToInt(functions.IntTrueDiv(s, 3)),
        functions.PowByNatural(2, s),
    ]:
        renamed = substitute(sympy.srepr(expression), {"s7": "batch"})
        assert set(symbols_in(renamed)) == {"batch"}
        for value in (2, 10, 31):
            assert substitute(renamed, {"batch": value}) == expression.subs(s, value)
