"""Measures a tensor at the moment that a run quantizes it."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchgraphviz.run.grids import Grid, grid_of
from torchgraphviz.run.sites import Site
from torchgraphviz.run.tallies import Tally, widen

MASKED = -9000.0
"""Masks are -1e4, -1e9, the lowest float or -inf, with a score added."""


@dataclass
class Probe:
    """`tally` is None where another probe counts the tensor, or has done so for a constant."""

    site: Site
    tally: Tally | None
    bounds: tuple[float, float]
    """Of the activation that follows."""
    is_maskable: bool
    seen: dict[str, Any] = field(default_factory=dict)
    _grids: tuple[Grid, Grid] | None = None

    @property
    def needs(self) -> set[str]:
        return {self.site.source, self.site.trigger, *self.site.parameters}

    def fire(self, result: Any, reference: Tensor | None) -> Any:
        """The value to go on with. `reference` has as many elements as the source."""
        source = self.seen.get(self.site.source)
        is_ready = isinstance(source, Tensor) and source.is_floating_point() and source.numel()
        if source is None or not is_ready or not (self.tally or self.site.is_simulated):
            return result
        values = widen(source)
        if (grids := self._grids_for(values)) is None:
            if self.tally:
                self.tally.add_range(values)
            return result
        written, read = grids
        if self.tally:
            self._count(self.tally, values, reference, written, read)
        return written.nearest(values).to(source.dtype) if self.site.is_simulated else result

    def _grids_for(self, values: Tensor) -> tuple[Grid, Grid] | None:
        site = self.site
        if self._grids and not site.parameters and self._grids[0].shape == values.shape:
            return self._grids
        computed = [self.seen[id] for id in site.parameters if id in self.seen]
        written, read = (grid_of(each, values, computed) for each in (site.written, site.read))
        if not (written and read and written.blocks == read.blocks and written.qmax < math.inf):
            return None
        self._grids = written, read
        return self._grids

    def _count(
        self, tally: Tally, values: Tensor, reference: Tensor | None, written: Grid, read: Grid
    ) -> None:
        values = written.split(values)
        truth = None if reference is None else written.split(widen(reference))
        if self.is_maskable and (is_masked := values < MASKED).any():
            if (kept := ~is_masked).any():
                truth = None if truth is None else truth[kept]
                values, written, read = values[kept], _only(written, kept), _only(read, kept)
            else:
                return
        if truth is not None and self.is_maskable and (is_masked := truth < MASKED).any():
            # An earlier tensor has clipped the mask, and has been counted without it too.
            truth = torch.where(is_masked, values, truth)
        tally.add_range(values)
        if self.bounds != (-math.inf, math.inf):
            # Clipping does no harm to what the activation removes anyway.
            ends = (written.real(values.new_tensor(end)) for end in (written.qmin, written.qmax))
            low, high = next(ends).clamp(max=self.bounds[0]), next(ends).clamp(min=self.bounds[1])
            values = values.clamp(low, high)
            truth = None if truth is None else truth.clamp(low, high)
        rounded = written.rounded(values)
        stored = written.stored(rounded)
        restored = read.real(stored)
        tally.add_clipped(written, values, rounded)
        tally.add_levels(written, stored)
        tally.add_error(values, restored, read.scale)
        if truth is not None:
            tally.total.add(truth, restored.sub_(truth))


def _only(grid: Grid, kept: Tensor) -> Grid:
    scale, zero_point = (each.expand(kept.shape)[kept] for each in (grid.scale, grid.zero_point))
    return replace(grid, scale=scale, zero_point=zero_point)
