"""MACs against torch's own counter, and parameter bytes against the tensors."""

import pytest
import recipes
import torch
from recipes import Fn
from torch import nn
from torch.export import Dim, export
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils.flop_counter import FlopCounterMode

import torchgraphviz as tgv
from torchgraphviz.analysis.cost import module_costs, op_costs, total_cost

CASES = {
    "linear": (nn.Linear(6, 5), (2, 3, 6)),
    "conv1d": (nn.Conv1d(4, 6, 3), (2, 4, 9)),
    "grouped": (nn.Conv2d(4, 6, (3, 2), 2, groups=2), (2, 4, 9, 8)),
    "conv3d": (nn.Conv3d(2, 3, 2), (1, 2, 4, 4, 4)),
    "transposed": (nn.ConvTranspose2d(4, 6, 3, 2, groups=2), (2, 4, 5, 5)),
    "broadcast": (Fn(lambda m, x: x @ m.w, w=torch.ones(7, 1, 6, 5)), (2, 3, 6)),
    "baddbmm": (Fn(lambda m, x: torch.baddbmm(x[..., :1], x, x.mT)), (2, 3, 6)),
    "einsum": (
        Fn(lambda m, x: torch.einsum("...ik,jk->...ij", x, m.w), w=torch.ones(5, 6)),
        (2, 3, 6),
    ),
    "attention": (Fn(lambda m, x: attention(x[:, :, :3], x, x[..., :4])), (2, 2, 7, 8)),
    "gru": (nn.GRU(4, 6, 2, bidirectional=True), (3, 2, 4)),
}


def whole(program, **options):
    return total_cost(op_costs(tgv.read(program, **options)).values())


def counted_by_torch(model, *inputs):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*inputs)
    return counter.get_total_flops() // 2


@pytest.mark.parametrize("name", CASES)
def test_macs_before_and_after_decomposition(name):
    model, shape = CASES[name]
    program = export(model, (torch.ones(shape),))
    expected = counted_by_torch(model, torch.ones(shape))
    assert whole(program).macs == whole(program.run_decompositions()).macs == expected


@pytest.mark.parametrize(
    ("recipe", "case"),
    [
        ("pt2e_per_channel_gm", recipes.convnet),
        ("executorch_xnnpack_manager", recipes.convnet),
        ("pt2e_reference_ep", recipes.linear),
        ("ao_8da4w_ep", recipes.linear),
        ("ao_int8_dynamic_ep", recipes.linear),
        ("ao_int8_dynamic_vnni_ep", recipes.linear),
        ("qnn_8a8w_wrappers", recipes.two_branch),
        ("qnn_16a4w_wrappers", recipes.linear_x),
    ],
)
def test_quantizing_keeps_the_macs(recipe, case):
    model, inputs = case()
    assert whole(recipes.built(recipe)).macs == counted_by_torch(model, *inputs)


def test_symbolic_macs_add_up_and_bind():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    program = export(model, (torch.ones(3, 4),), dynamic_shapes=({0: Dim("batch")},))
    assert whole(program).macs == "48*batch"
    assert whole(program, sizes={"batch": 9}).macs == counted_by_torch(model, torch.ones(9, 4))


def test_parameter_bytes_by_module_and_dtype():
    graph = tgv.read(recipes.built("pt2e_per_channel_ep"))
    found = module_costs(graph, op_costs(graph))
    assert found["conv"].parameter_bytes == {"int8": 4 * 3 * 3 * 3, "float32": 4 * 4}
    assert found["fc"].parameter_bytes == {"int8": 5 * 16, "float32": 5 * 4}


def test_tied_weights_count_once_and_state_not_at_all():
    assert whole(recipes.built("tied_weights_ep")).parameter_bytes == {"float32": 10 * 4 * 4}
    assert whole(recipes.built("kv_cache_ep")).parameter_bytes == {}


def test_products_of_unknown_size_are_owned_up_to():
    cost = whole(recipes.built("symbolic_trace_gm"))
    assert (cost.macs, cost.uncounted) == (None, 2)
    assert whole(recipes.built("pt2e_per_channel_ep")).uncounted == 0
