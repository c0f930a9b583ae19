"""Applies a plan to a config of torchao's `quantize_`, for each linear layer of the model.

`FqnToConfig` silently ignores a name that matches nothing, and a plan must not. So `quantize_` is
given a config for the root module, whose handler sees the whole model. That handler checks the
plan's entries, works out each layer's config, and calls `quantize_` again with those.
"""

import weakref
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import nn
from torchao import quantization as ao
from torchao.core.config import AOBaseConfig
from torchao.quantization.quant_api import _is_linear
from torchao.quantization.transform_module import register_quantize_module_handler

from torchgraphviz.errors import OptionError
from torchgraphviz.jobs.suggest.changes import CONFIG_ACTIONS, PlanChange

_PLANNED: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
"""The modules whose root has been handled. The outer `quantize_` then visits each once more."""


@dataclass
class PlannedConfig(AOBaseConfig):  # type: ignore[misc]
    """The config of the root module."""

    config: Any
    changes: tuple[PlanChange, ...]

    def by_layer(self, model: nn.Module) -> dict[str, Any]:
        """The config of each linear layer, or None to leave it in float."""
        layers = linear_layers(model)
        configs = dict.fromkeys(layers, self.config)
        layers_under: dict[str, list[str]] = {}
        for name in layers:
            parts = name.split(".")
            for length in range(len(parts) + 1):
                layers_under.setdefault(".".join(parts[:length]), []).append(name)
        for position, change in enumerate(self.changes):
            matches = change.paths(position, layers_under, "module with a linear layer")
            for path in chain.from_iterable(matches):
                for name in layers_under[path]:
                    width = layers[name].in_features
                    if change.group and width % change.group:
                        problem = f"has groups of {change.group}, but {name} has {width} inputs."
                        raise change.error(position, problem)
                    # Each entry builds on those before it. After `float`, one starts afresh.
                    so_far = self.config if configs[name] is None else configs[name]
                    configs[name] = changed(so_far, change)
        return configs


@register_quantize_module_handler(PlannedConfig)  # type: ignore[untyped-decorator]
def _quantized(model: nn.Module, planned: PlannedConfig) -> nn.Module:
    _PLANNED.update(model.modules())
    ao.quantize_(model, ao.FqnToConfig(OrderedDict(planned.by_layer(model))), filter_fn=None)
    return model


@dataclass
class _WholeModelOnly(AOBaseConfig):  # type: ignore[misc]
    """The default for each layer. It notices a caller that never hands over the whole model."""


@register_quantize_module_handler(_WholeModelOnly)  # type: ignore[untyped-decorator]
def _require_whole_model(layer: nn.Module, _: _WholeModelOnly, **unused: object) -> nn.Module:
    """It takes whatever further options the caller gives to handlers."""
    if layer not in _PLANNED:
        raise OptionError(
            "A plan needs the whole model, and from_pretrained quantizes one layer at a time. Load "
            "the float model, then call quantize_(model, plan.apply(config), filter_fn=None)."
        )
    return layer


def is_config(quantizer: object) -> bool:
    return isinstance(quantizer, AOBaseConfig)


def planned_config(config: Any, changes: Sequence[PlanChange]) -> Any:
    if not hasattr(ao, "FqnToConfig"):
        raise OptionError(
            "A plan for quantize_ needs torchao's FqnToConfig, which 0.14 lacks. Upgrade torchao, "
            "or use a PT2E quantizer."
        )
    granularity_field(config)  # This refuses a config that a plan cannot change.
    for position, change in enumerate(changes):
        names_one_op = change.call is not None or change.index is not None
        names_other_ops = change.op not in (None, "linear")
        if change.action not in CONFIG_ACTIONS or names_one_op or names_other_ops:
            raise change.error(
                position,
                "is for a PT2E quantizer. With quantize_, name only modules, and choose from "
                f"{', '.join(CONFIG_ACTIONS)}.",
            )
    # The empty name is the root's, and `_default` is for every layer.
    return ao.FqnToConfig(
        OrderedDict({"": PlannedConfig(config, tuple(changes)), "_default": _WholeModelOnly()})
    )


def linear_layers(model: nn.Module) -> dict[str, Any]:
    """The layers that `quantize_` takes by default."""
    return {name: module for name, module in model.named_modules() if _is_linear(module)}


def changed(config: Any, change: PlanChange) -> Any:
    """The config after the change, or None for a layer that stays float."""
    if change.action == "float":
        return None
    if change.action == "int8":
        # XNNPACK runs int8 only with a scale for each channel, and not with the 16-bit scales that
        # a config may ask for its groups. With None, the scales have the dtype of the weight.
        settings = {"weight_dtype": torch.int8, granularity_field(config): ao.PerAxis(0)}
        scales = {
            name: None for name in ("weight_scale_dtype", "scale_dtype") if hasattr(config, name)
        }
        return replace(config, **settings, **scales)
    return replace(config, **{granularity_field(config): ao.PerGroup(change.group)})


def granularity_field(config: Any) -> str:
    """Only the configs that torchao calls `Intx` take any width, and either groups or channels."""
    for name in ("weight_granularity", "granularity"):
        if hasattr(config, name) and "intx" in type(config).__name__.lower():
            return name
    raise OptionError(
        f"A plan cannot change the bits and groups of {type(config).__name__}. Use "
        "Int8DynamicActivationIntxWeightConfig or IntxWeightOnlyConfig."
    )
