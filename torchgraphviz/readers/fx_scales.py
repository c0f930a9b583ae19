"""The scales that a live fx graph keeps outside its ops: in observers and in backends' notes."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_map

from torchgraphviz.dialects import metadata_fields
from torchgraphviz.ir.op import Annotation, Parameters
from torchgraphviz.readers.fx_types import array_of, torch_name


def is_observer(module: object) -> bool:
    """True for observers and fake-quant modules, of torchao and of torch.ao alike."""
    return hasattr(module, "calculate_qparams")


def observer_parameters(module: Any) -> Parameters | None:
    """What it rounds with or, if it only observes, what conversion would use.

    None if the module only marks a tensor that stays float.
    """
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
    switch = getattr(module, "fake_quant_enabled", None)
    is_on = array_of(switch) if isinstance(switch, torch.Tensor) else None
    found["is_off"] = is_on is not None and not is_on.any()
    if getattr(observer, "is_dynamic", False):
        return _parameters({**found, "is_dynamic": True})
    if _saw_no_data(module):
        return _parameters({**found, "saw_no_data": True})
    if _rounds_by_its_buffers(module) and not found["is_off"]:
        return _parameters({**found, "scale": module.scale, "zero_point": module.zero_point})
    try:
        # Some observers store what they compute, and a derived one asks others to.
        found["scale"], found["zero_point"] = _private(module).calculate_qparams()[:2]
    except Exception as error:  # any observer's own code runs here
        found["unreadable"] = f"the observer raised {type(error).__name__}"
    return _parameters(found)


def _rounds_by_its_buffers(module: Any) -> bool:
    """torch's own fake quantizers do, and conversion then works out scales that may differ."""
    owner = getattr(type(module).forward, "__qualname__", "").partition(".")[0]
    return owner in ("FakeQuantize", "FusedMovingAvgObsFakeQuantize")


def _private(value: Any) -> Any:
    """A deep copy, but for nodes and functions, which may hold on to a whole graph."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, Node | torch.fx.Graph | GraphModule):
        return value
    if isinstance(value, torch.nn.Module):
        private = copy.copy(value)
        vars(private).update(tree_map(_private, vars(value)))
        return private
    return value if callable(value) else copy.deepcopy(value)


def _saw_no_data(module: Any) -> bool:
    if any(map(_saw_no_data, getattr(module, "obs_or_fqs", ()))):
        return True
    lowest = getattr(getattr(module, "activation_post_process", module), "min_val", 0)
    seen = array_of(lowest) if isinstance(lowest, torch.Tensor) else None
    return lowest is None or (seen is not None and bool((seen == float("inf")).all()))


def backend_annotations(node: Node, argument_names: Sequence[str]) -> list[Annotation]:
    """What a dialect's `METADATA` names, and the `QuantArgs` that Arm's passes leave."""
    meta, found = node.meta, []
    for key, fields in metadata_fields().items():
        if meta.get(key):
            found.append(Annotation(_renamed(meta[key], fields)))
            for consumer, attributes in (meta.get("requantize") or {}).items():
                # Samsung numbers the consumers, in an order that later passes do not keep.
                name = consumer if isinstance(consumer, str) else None
                found.append(Annotation(_renamed(attributes, fields), consumer=name))
    for index, given in _by_index(meta.get("output_qparams")).items():
        found.append(Annotation(_from_arm(given), index=index))
    for index, given in _by_index(meta.get("input_qparams")).items():
        if index < len(argument_names):
            found.append(Annotation(_from_arm(given), argument=argument_names[index]))
    return found


def _by_index(notes: object) -> Mapping[int, Any]:
    """Other passes keep notes of their own under the same keys."""
    # Most nodes have none, and the test for a Mapping is slow.
    if notes is None or not isinstance(notes, Mapping):
        return {}
    return {index: note for index, note in notes.items() if hasattr(note, "zp")}


def _from_arm(given: Any) -> Parameters:
    found = {"scale": given.scale, "zero_point": given.zp, "dtype": given.dtype}
    found |= {"quant_min": given.qmin, "quant_max": given.qmax}
    return _parameters(found | ({"axis": given.axis} if given.per_channel else {}))


def _renamed(attributes: Mapping[str, Any], fields: Mapping[str, str]) -> Parameters:
    found = {
        name: attributes.get(name) for name in ("quant_min", "quant_max", "axis", "block_size")
    }
    for field, names in fields.items():
        given = (attributes.get(name) for name in names.split())
        found[field] = next((value for value in given if value is not None), None)
    return _parameters(found)


def _parameters(fields: Mapping[str, Any]) -> Parameters:
    found: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, torch.Tensor | Node):
            value = array_of(value) if isinstance(value, torch.Tensor) else None
            if value is None:
                found["unreadable"] = f"its {name} has no data"
        found[name] = torch_name(value) if isinstance(value, torch.dtype) else value
    return Parameters(**found)
