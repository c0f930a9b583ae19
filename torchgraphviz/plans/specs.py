"""From a PT2E quantization spec to the one that an action puts in its place."""

from dataclasses import replace
from typing import Any

import torch
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import FixedQParamsQuantizationSpec, QuantizationSpec

from torchgraphviz.errors import OptionError

_OBSERVERS = {"minmax": pt2e.MinMaxObserver, "histogram": pt2e.HistogramObserver}
_SIGNED_16 = {"dtype": torch.int16, "quant_min": -32767, "quant_max": 32767}
_UNSIGNED_16 = {"dtype": torch.int32, "quant_min": 0, "quant_max": 65535}


def is_observed(spec: Any) -> bool:
    """Whether calibration chooses its one scale. A backend may insist on a fixed or derived one."""
    schemes = (torch.per_tensor_affine, torch.per_tensor_symmetric, None)
    if not isinstance(spec, QuantizationSpec) or spec.dtype.is_floating_point:
        return False
    return spec.qscheme in schemes and not spec.is_dynamic


def observed_by(spec: Any, name: Any) -> Any:
    return replace(spec, observer_or_fake_quant_ctr=_constructor(_OBSERVERS[name], spec))


def pinned(spec: Any, low: float, high: float) -> Any:
    """With the scale and zero point that calibration would choose on seeing just this range."""
    qmin, qmax = _limits(spec)
    scheme = spec.qscheme or torch.per_tensor_affine
    grid = {"dtype": spec.dtype, "quant_min": qmin, "quant_max": qmax, "qscheme": scheme}
    observer = pt2e.MinMaxObserver(**grid)
    observer(torch.tensor([low, high], dtype=torch.float32))
    scale, zero_point = observer.calculate_qparams()
    return FixedQParamsQuantizationSpec(scale=float(scale), zero_point=int(zero_point), **grid)


def dynamic(spec: Any) -> Any:
    return QuantizationSpec(
        dtype=torch.int8,
        quant_min=-128,
        quant_max=127,
        qscheme=torch.per_tensor_affine,
        is_dynamic=True,
        observer_or_fake_quant_ctr=_constructor(pt2e.PlaceholderObserver, spec),
    )


def per_channel(spec: Any) -> Any:
    """XNNPACK has no dynamic linear for a weight with one scale."""
    if not is_observed(spec):
        return spec
    observer = _constructor(pt2e.PerChannelMinMaxObserver, spec)
    return replace(
        spec, qscheme=torch.per_channel_symmetric, ch_axis=0, observer_or_fake_quant_ctr=observer
    )


def widened(spec: Any, is_unsigned: bool) -> Any:
    """With 16 bits, there is no need to clip."""
    is_fixed = isinstance(spec, FixedQParamsQuantizationSpec)
    if not (is_fixed or is_observed(spec)):
        return spec
    qmin, qmax = _limits(spec)
    if qmax - qmin > 255:
        return spec
    grid: Any = _UNSIGNED_16 if is_unsigned else _SIGNED_16
    if is_fixed and is_unsigned:
        zero_point = (spec.zero_point - qmin) * 256
        return replace(spec, scale=spec.scale / 256, zero_point=zero_point, **grid)
    if is_fixed:
        steps = max(spec.zero_point - qmin, qmax + 1 - spec.zero_point)
        return replace(spec, scale=spec.scale * steps / 32768, zero_point=0, **grid)
    return replace(
        spec,
        qscheme=spec.qscheme if is_unsigned else torch.per_tensor_symmetric,
        observer_or_fake_quant_ctr=_constructor(pt2e.MinMaxObserver, spec, finer=256),
        **grid,
    )


def _limits(spec: Any) -> tuple[int, int]:
    if spec.quant_min is None or spec.quant_max is None:
        return torch.iinfo(spec.dtype).min, torch.iinfo(spec.dtype).max
    return spec.quant_min, spec.quant_max


def _constructor(observer: Any, spec: Any, finer: int = 1) -> Any:
    """Keeps the least scale that the quantizer allows, as its backend may depend on that."""
    original = spec.observer_or_fake_quant_ctr()
    if isinstance(original, pt2e.FakeQuantizeBase):
        raise OptionError(
            "The quantizer is set up for training, and the plan would replace a fake quantizer "
            "with an observer. Use only the actions range and float, or set is_qat=False."
        )
    eps = getattr(original, "eps", None)
    return observer.with_args() if eps is None else observer.with_args(eps=float(eps) / finer)
