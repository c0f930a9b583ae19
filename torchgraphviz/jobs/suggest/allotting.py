"""The search for torchao's `quantize_`: more bits or smaller groups, where they buy the most.

`blame` says how much each layer's weight costs the output. A finer encoding should shrink that as
it shrinks the weight's own error, which gives each step a gain for its bytes.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves
from torchao.quantization import quantize_

from torchgraphviz.analysis.coverage import packed_size
from torchgraphviz.analysis.plan_entries import pattern_for
from torchgraphviz.errors import OptionError
from torchgraphviz.jobs.blame.result import BlamedTensor
from torchgraphviz.jobs.blame.trials import loss_of
from torchgraphviz.jobs.suggest.changes import CONFIG_ACTIONS, PlanChange, allowed_actions, merged
from torchgraphviz.jobs.suggest.configs import (
    PlannedConfig,
    changed,
    granularity_field,
    linear_layers,
    planned_config,
)
from torchgraphviz.jobs.suggest.goal import Goal
from torchgraphviz.jobs.suggest.search import (
    Examples,
    PlanChanges,
    PlanSearch,
    PlanTrial,
    Runner,
    export_for_batches,
    quantizer_at_work,
    sharing_copy,
)
from torchgraphviz.loading import read
from torchgraphviz.run.engine.model import open_model

_GROUPS = (256, 128, 64, 32)
"""XNNPACK runs no smaller group."""
_CONFIRMED = 5
_ROWS_SAMPLED = 64
_REASONS = {"group": "too large a group", "int8": "too few bits", "float": "too few bits"}


class _Option(NamedTuple):
    change: PlanChange | None
    size: int
    loss: float


class WeightSearch(PlanSearch):
    def __init__(
        self,
        model: object,
        config: object,
        batches: object,
        goal: Goal,
        allow: Iterable[str] | None,
        progress: bool | None,
    ) -> None:
        if not isinstance(model, nn.Module) or not linear_layers(model):
            raise OptionError("quantize_ works on linear layers. Pass an nn.Module that has some.")
        self._model = model
        self._config = config
        self._layers = linear_layers(model)
        granularity = getattr(config, granularity_field(config))
        self._group = getattr(granularity, "group_size", math.inf)
        if allow is None:  # XNNPACK runs groups only with four bits.
            has_four_bits = str(getattr(config, "weight_dtype", "")) == "torch.int4"
            allow = ("group", "int8") if has_four_bits else ("int8",)
        self._allowed = allowed_actions(allow, CONFIG_ACTIONS)
        for name, layer in self._layers.items():
            if type(layer.weight) is not nn.Parameter:
                raise OptionError(f"{name} is quantized already. Pass the float model.")
            if self._group < math.inf and layer.in_features % self._group:
                raise OptionError(
                    f"The config has groups of {self._group}, but {name} has {layer.in_features} "
                    "inputs. Choose a size that divides them."
                )
        super().__init__(model, batches, goal, progress)
        self._uses = Counter(
            id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)
        )
        self._sizes: dict[object, int] = {}
        self._start = open_model(self.export_under((), [self.seen]))
        self._start_size = packed_size(self._start.graph)
        if self._start_size is None:
            raise OptionError(
                "The quantized weights cannot be read. Use the default intx_packing_format."
            )
        graph = self._start.graph
        self._used = {op.module for op in graph.ops if op.family == "linear"} & set(self._layers)

    def quantized(self, changes: PlanChanges) -> tuple[Runner, int | None, int]:
        module = self._module(changes)

        def run(examples: Examples) -> Iterator[list[Any]]:
            # Each set of batches starts from fresh buffers.
            fresh = sharing_copy(module)
            for args, kwargs in examples.arguments():
                yield tree_leaves(torch.no_grad()(fresh)(*args, **kwargs))

        configs = PlannedConfig(self._config, changes).by_layer(self._model)
        added = sum(self._added_bytes(name, configs[name]) for name in self._used)
        return (
            run,
            (self._start_size or 0) + added,
            sum(config is None for config in configs.values()),
        )

    def export_under(self, changes: PlanChanges, examples: list[Examples]) -> ExportedProgram:
        batches = [arguments for part in examples for arguments in part.arguments()]
        return export_for_batches(self._module(changes), batches)

    def improve(self, start: PlanTrial) -> None:
        found = self.blame_of(self._start, _CONFIRMED)
        losses = defaultdict[str, float](float)
        for entry in (*found.tensors, *found.others):
            if entry.kind != "weight":
                continue
            for op in self._start.graph.consumers(entry.id)[:1]:
                losses[op.module] += _loss(entry)
        options = {n: self._options(n, losses[n]) for n in self._layers if n in self._used}
        room = (self.goal.max_bytes or math.inf) - (start.size or 0)
        steps = list(_steps(options, room))
        self._take_enough_of(steps)
        # Many small steps can crowd out one large one that is worth more, as a vocabulary's is.
        left_out = set(options) - {change.module for change in steps}
        if left_out and not self.is_enough(self.best):
            first = max(sorted(left_out), key=losses.__getitem__)
            self._take_enough_of(list(_steps(options, room, first)))

    def _take_enough_of(self, steps: list[PlanChange]) -> None:
        def trial_with(count: int) -> PlanTrial:
            latest = {change.module: change for change in steps[:count]}
            changes = (latest[name] for name in self._layers if name in latest)
            return self.trial_of(
                merged(replace(change, module=pattern_for(change.module)) for change in changes)
            )

        # If all the steps are enough, halving finds the fewest that are.
        low = 0
        high = len(steps)
        while self.is_enough(trial_with(high)) and high - low > max(1, high // 20):
            middle = (low + high) // 2
            low, high = (low, middle) if self.is_enough(trial_with(middle)) else (middle, high)

    def _module(self, changes: PlanChanges) -> nn.Module:
        module = sharing_copy(self._model)
        with quantizer_at_work(changes):
            quantize_(module, planned_config(self._config, changes), filter_fn=None)
        return module

    def _options(self, name: str, loss: float) -> list[_Option]:
        """The layer as it is, and under each change that it could have."""
        layer = self._layers[name]
        settings = list[dict[str, Any]]()
        for group in _GROUPS:
            if group < min(self._group, layer.in_features) and layer.in_features % group == 0:
                settings.append({"action": "group", "group": group})
        settings += [{"action": "int8"}, {"action": "float"}]
        found = [_Option(None, 0, loss)]
        error = _weight_error(layer, self._config)
        for setting in settings:
            if setting["action"] in self._allowed and error:
                change = PlanChange(module=name, why=_REASONS[setting["action"]], **setting)
                config = changed(self._config, change)
                left = loss * _weight_error(layer, config) / error
                found.append(_Option(change, self._added_bytes(name, config), left))
        return found

    def _added_bytes(self, name: str, config: Any) -> int:
        return self._size(name, config) - self._size(name, self._config)

    def _size(self, name: str, config: Any) -> int:
        """The packed size of the layer's weight.

        Layers of one shape are alike, so only the first is exported.
        """
        weight = self._layers[name].weight
        if config is None:
            return 0 if self._uses[id(weight)] > 1 else int(weight.nbytes)
        key = weight.shape, weight.dtype, repr(config)
        if key not in self._sizes:
            program = export_for_batches(
                _quantized_layer(weight, config), [((weight.detach()[:1],), {})]
            )
            self._sizes[key] = packed_size(read(program)) or 0
        return self._sizes[key]


def _steps(options: dict[str, list[_Option]], room: float, first: str = "") -> Iterator[PlanChange]:
    """Greedily, the move from a layer's option to another that gains most for each byte.

    The layer `first` makes one move before any other does.
    """
    queue: list[tuple[bool, float, str, int, int]] = []
    chosen = dict.fromkeys(options, 0)

    def offer(name: str) -> None:
        old = options[name][chosen[name]]
        for index, new in enumerate(options[name]):
            if new.loss < old.loss:
                rate = (old.loss - new.loss) / max(new.size - old.size, 1)
                waits = name != first or chosen[name] > 0
                heapq.heappush(queue, (waits, -rate, name, chosen[name], index))

    for name in options:
        offer(name)
    while queue:
        _, _, name, origin, index = heapq.heappop(queue)
        old, new = options[name][origin], options[name][index]
        if chosen[name] == origin and new.size - old.size <= room and new.change:
            room, chosen[name] = room - (new.size - old.size), index
            offer(name)
            yield new.change


def _loss(entry: BlamedTensor) -> float:
    """The entry's loss as measured, or else as estimated."""
    if entry.alone:
        return loss_of(entry.alone)
    if entry.estimated_sqnr_db is not None:
        return float(10 ** (-entry.estimated_sqnr_db / 10))
    return entry.estimated_kl or 0.0


def _quantized_layer(weight: torch.Tensor, config: Any) -> nn.Module:
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
    quantize_(layer, config)
    return layer


def _weight_error(layer: Any, config: Any) -> float:
    """The squared error of some evenly spaced rows."""
    if config is None:
        return 0.0
    rows = layer.weight.detach()[:: max(len(layer.weight) // _ROWS_SAMPLED, 1)]
    weight: Any = _quantized_layer(rows, config).weight
    return float((weight.dequantize() - rows).float().square().sum())
