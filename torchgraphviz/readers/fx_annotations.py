"""Quantization parameters held outside the graph's ops: in observers and in backends' metadata."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from torchgraphviz.ir.op import Annotation
from torchgraphviz.readers.torch_values import array_of, torch_name


def is_observer(module: object) -> bool:
    """True for observers and fake-quant modules, of torchao and of torch.ao alike."""
    return hasattr(module, "calculate_qparams")


def observer_parameters(module: Any) -> dict[str, object] | None:
    """What conversion would use. None if the module only marks a tensor that stays float."""
    observer = getattr(module, "activation_post_process", module)
    dtype = getattr(module, "dtype", None) or getattr(observer, "target_dtype", None)
    if dtype in (torch.float32, torch.float16, torch.bfloat16):
        return None
    found: dict[str, object] = {
        name: getattr(observer, name, None) for name in ("quant_min", "quant_max", "block_size")
    }
    found["dtype"] = torch_name(dtype).removeprefix("q") if dtype else None
    if "per_channel" in str(getattr(observer, "qscheme", "")):
        found["axis"] = getattr(observer, "ch_axis", 0)
    if getattr(observer, "is_dynamic", False):
        return _plain({**found, "is_dynamic": True})
    lowest = getattr(observer, "min_val", torch.zeros(1))
    seen = None if lowest is None else array_of(lowest)
    if lowest is None or (seen is not None and (seen == float("inf")).all()):
        return _plain({**found, "saw_no_data": True})
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Some observers store what they compute; a derived one only reads others.
            private = module if hasattr(module, "obs_or_fqs") else copy.deepcopy(module)
            found["scale"], found["zero_point"] = private.calculate_qparams()[:2]
    except Exception as error:  # any observer's own code runs here
        found["unreadable"] = f"the observer raised {type(error).__name__}"
    return _plain(found)


def backend_annotations(node: Node, argument_names: Sequence[str]) -> list[Annotation]:
    """Qualcomm's `quant_attrs` and `requantize`, and Arm's `input_qparams` and `output_qparams`."""
    meta, found = node.meta, []
    if attributes := meta.get("quant_attrs"):
        found.append(Annotation(_plain(attributes)))
    for consumer, attributes in (meta.get("requantize") or {}).items():
        found.append(Annotation(_plain(attributes), consumer=consumer))
    for index, given in (meta.get("output_qparams") or {}).items():
        found.append(Annotation(_from_arm(given), index=index))
    for index, given in (meta.get("input_qparams") or {}).items():
        if index < len(argument_names):
            found.append(Annotation(_from_arm(given), argument=argument_names[index]))
    return found


def _from_arm(given: Any) -> dict[str, object]:
    found = {"scale": given.scale, "zero_point": given.zp, "dtype": given.dtype}
    found |= {"quant_min": given.qmin, "quant_max": given.qmax}
    return _plain(found | ({"axis": given.axis} if given.per_channel else {}))


def _plain(parameters: Mapping[str, Any]) -> dict[str, object]:
    found: dict[str, object] = {}
    for name, value in parameters.items():
        if isinstance(value, torch.Tensor | Node):
            value = array_of(value) if isinstance(value, torch.Tensor) else None
            if value is None:
                found["unreadable"] = f"its {name} has no data"
        found[name] = torch_name(value) if isinstance(value, torch.dtype) else value
    return found
