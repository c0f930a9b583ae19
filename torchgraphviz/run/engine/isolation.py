"""Keeps a run apart from its caller: from torch's modes, the random state and stderr."""

import contextlib
import io
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.export.dynamic_shapes import _IntWrapper
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

_GENERATOR_LOCK = threading.RLock()


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Suspends the caller's fake mode, default device, autocast, inference mode and no_grad."""
    with contextlib.ExitStack() as modes:
        modes.enter_context(unset_fake_temporarily())
        modes.enter_context(torch.inference_mode(False))
        modes.enter_context(torch.autocast("cpu", enabled=False))
        # A device mode slows every op, so it is only entered to undo another.
        if torch.get_default_device().type != "cpu":
            modes.enter_context(torch.device("cpu"))
        yield


class PrivateRandom:
    """A seeded random state, which stands in for the process's own while an op draws from it."""

    def __init__(self) -> None:
        self._state = torch.Generator().manual_seed(0).get_state()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with _GENERATOR_LOCK:
            callers_state = torch.get_rng_state()
            torch.set_rng_state(self._state)
            try:
                yield
            finally:
                self._state = torch.get_rng_state()
                torch.set_rng_state(callers_state)


def export_quietly(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    varying: Iterable[tuple[Any, Any]],
) -> torch.export.ExportedProgram:
    """Exports with stderr hidden, since torch prints the whole graph there if it fails.

    `varying` pairs inputs with their dynamic axes.
    """
    shapes = torch.export.ShapesCollection()
    for value, axes in varying:
        if axes:
            shapes[value] = axes
    dynamic = shapes.dynamic_shapes(module, args, kwargs) if len(shapes) else None
    # Callers wrap an int that varies, since the collection goes by identity. Export needs it bare.
    args, kwargs = tree_map_only(_IntWrapper, lambda wrapped: wrapped.val, (args, kwargs))
    with PrivateRandom().in_use(), contextlib.redirect_stderr(io.StringIO()):
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic)


def frozen_copy(value: Any) -> Any:
    """The value as it is now, whatever later ops do to it in place."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def progress_bar(text: str, total: int | None, unit: str, is_shown: bool | None) -> Any:
    """A bar that by default shows only on a terminal."""
    # A process without a console may have no stderr.
    is_open = sys.stderr is not None and not getattr(sys.stderr, "closed", False)
    is_shown = is_open and (sys.stderr.isatty() if is_shown is None else is_shown)
    return tqdm(desc=text, total=total, unit=unit, leave=False, disable=not is_shown)
