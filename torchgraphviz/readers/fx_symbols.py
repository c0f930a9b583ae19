"""The ranges of a live program's symbolic sizes, and the names that the user gave them."""

from collections.abc import Mapping
from typing import Any

import torch

from torchgraphviz.ir.sizes import symbols_in

Ranges = dict[str, tuple[int | None, int | None]]


def symbol_facts(graph: Any, constraints: Mapping[Any, Any]) -> tuple[Ranges, dict[str, str]]:
    ranges = {}
    names: dict[str, str] = {}
    if environment := _shape_environment(graph):
        ranges = dict(environment.var_to_range)
        given_names = getattr(environment, "source_name_to_debug_name", {})
        for symbol, sources in environment.var_to_sources.items():
            for source in sources:
                source_name = source.name() if callable(source.name) else source.name
                given = given_names.get(source_name, "")
                if given.isidentifier():
                    names.setdefault(str(symbol), given)
        for node in graph.find_nodes(op="placeholder"):
            for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
                # The root of a derived size such as `2*half` is named nowhere else.
                given = symbols_in(given_names.get(f"L['{node.name}'].size()[{axis}]", 0))
                if isinstance(size, torch.SymInt) and len(given) == 1:
                    for symbol in size.node.expr.free_symbols:
                        names.setdefault(str(symbol), given[0])
    bounds = {
        str(symbol): (_finite(extent.lower), _finite(extent.upper))
        for symbol, extent in {**ranges, **constraints}.items()
    }
    return bounds, names


def _shape_environment(graph: Any) -> Any:
    for node in graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        if mode := getattr(value, "fake_mode", None):
            return mode.shape_env
    return None


def _finite(bound: Any) -> int | None:
    return int(bound) if getattr(bound, "is_Integer", False) and abs(bound) < 2**62 else None
