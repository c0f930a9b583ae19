"""Spares the libraries work that they would repeat. What they make stays the same."""

import copy
import gc
import types
import typing
from functools import cache

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer_utils
from torch._export import utils
from torch.fx.traceback import NodeSource
from torchao.quantization.pt2e import qat_utils


def hasten():
    gc.set_threshold(100_000)  # By default, the collector takes a sixth of the time.
    # This only looks up each op by name, 150 times in one lowering. An op that is registered later
    # gets looked up by the model that uses it.
    utils._materialize_cpp_cia_ops = cache(utils._materialize_cpp_cia_ops)
    for module in (qat_utils, xnnpack_quantizer_utils):
        module._get_aten_graph_module_for_pattern = remembering(
            module._get_aten_graph_module_for_pattern
        )
    # Every pass copies each node's whole history, which nothing changes afterwards.
    NodeSource.__deepcopy__ = lambda source, memo: source
    # Overriding a kernel evaluates two annotations, and only typing's Callable caches them.
    torch._ops.Callable = typing.Callable


def remembering(export_pattern):
    """Annotating for XNNPACK, and preparing for training, export the same patterns every time."""
    exported = {}

    def exported_once(*args, **kwargs):
        key = identity((args, sorted(kwargs.items())))
        if key not in exported:
            exported[key] = export_pattern(*args, **kwargs)
        return copy.deepcopy(exported[key])

    return exported_once


def identity(value):
    """A pattern is a module around a closure, and only the shapes of its examples matter."""
    if isinstance(value, torch.nn.Module):
        return identity(value.fn)
    if isinstance(value, types.FunctionType):
        return value.__code__, identity([cell.cell_contents for cell in value.__closure__ or ()])
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    return tuple(map(identity, value)) if isinstance(value, tuple | list) else value
