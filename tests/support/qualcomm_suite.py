"""The quantized programs of Qualcomm's own tests in ExecuTorch, and its Llama under its own recipe.

The tests run as they stand, up to where they would lower a model and run it on a phone.
"""

import contextlib
import importlib
import importlib.util
import io
import sys
import types
import unittest

import torch
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

# These need torchvision or torchaudio, and are none of Qualcomm's models.
_EXAMPLES = (
    "deeplab_v3 edsr inception_v3 inception_v4 mobilenet_v2 mobilenet_v3 torchvision_vit "
    "torchvision_vit.model wav2letter"
)
_LLAMA = "executorch.examples.qualcomm.oss_scripts.llama"


def _suites():
    names = (f"executorch.examples.models.{name}" for name in _EXAMPLES.split())
    for name in names:
        sys.modules.setdefault(name, stand_in := types.ModuleType(name))
        stand_in.__getattr__ = _nothing
    tests = importlib.import_module("executorch.backends.qualcomm.tests.test_qnn_delegate")
    return tests.TestQNNQuantizedOperator, tests.TestQNNQuantizedModel


def _nothing(name):
    if name.startswith("__"):
        raise AttributeError(name)


def names_of_tests():
    loader = unittest.TestLoader()
    return [name for suite in _suites() for name in loader.getTestCaseNames(suite)]


def programs_of(name):
    """Those that the test would lower. There are none if it needs Qualcomm's SDK to get there."""
    programs = []

    def keep(_, module, inputs, **options):
        shapes = options.get("dynamic_shapes")
        programs.append(torch.export.export(module, inputs, dynamic_shapes=shapes))

    suite = next(suite for suite in _suites() if hasattr(suite, name))
    settings = {"backend": "htp", "soc_model": "SM8650", "lower_module_and_test_output": keep}
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()):
        type(suite.__name__, (suite,), settings | {"setUp": lambda _: None})(name).run()
    return programs


def from_llama_script(name):
    """Its package imports every model that it can convert, and those need further libraries."""
    if _LLAMA not in sys.modules:
        sys.modules[_LLAMA] = importlib.util.module_from_spec(importlib.util.find_spec(_LLAMA))
    return importlib.import_module(f"{_LLAMA}.{name}")


def llama(recipe="Llama3_1BQuantRecipe", layers=2):
    """The float model, its inputs and its program, made as Qualcomm's script makes them."""
    from executorch.backends.qualcomm.export_utils import make_quantizer
    from executorch.backends.qualcomm.utils.utils import convert_linear_to_conv2d
    from executorch.examples.models.llama.model_args import ModelArgs

    torch.manual_seed(0)
    sizes = {"dim": 128, "hidden_dim": 256, "n_heads": 2, "vocab_size": 64, "max_seq_len": 16}
    config = ModelArgs(**sizes, n_layers=layers, max_batch_size=1, max_context_len=16)
    config.use_kv_cache, config.kv_io_bit_width, config.enable_masked_softmax = True, 8, False
    model = from_llama_script("model.static_llama").LlamaModel(config, ar_len=4).eval()
    for layer in model.layers:
        layer.attention.prepare_attention_conv()
        layer.feed_forward.prepare_feedforward_conv()
    model = convert_linear_to_conv2d(model)
    tokens, mask, positions, keys, values = model.get_example_inputs()
    positions = torch.arange(4, dtype=positions.dtype).reshape(positions.shape)
    inputs = (tokens, *mask, positions, *keys, *values)
    quantizer = make_quantizer()
    quantizer.set_recipe(getattr(from_llama_script("static_llm_quant_recipe"), recipe)().recipe)
    with torch.no_grad():
        prepared = prepare_pt2e(torch.export.export(model, inputs).module(), quantizer)
        prepared(*inputs)
        return model, inputs, torch.export.export(convert_pt2e(prepared), inputs)
