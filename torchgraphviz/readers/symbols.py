"""Gives torch's symbols (`s77`) the names that the user knows."""

import keyword
import re

from torchgraphviz.ir.sizes import Size, Symbol, substitute, symbols_in
from torchgraphviz.readers.raw import RawGraph


class SizeNamer:
    """Rewrites the sizes of one method, and adds its symbols to those of the whole program."""

    def __init__(self, method: str, raw: RawGraph, symbols: dict[str, Symbol]) -> None:
        self._method, self._raw, self._symbols = method, raw, symbols
        self._names: dict[str, Size] = {}
        self._rewritten: dict[Size, Size] = {}
        axes = [
            (substitute(size, {}), node.name if axis is None else f"{node.name}_dim{axis}")
            for node in raw.nodes
            if node.role == "input"
            for value in node.results
            for axis, size in [*enumerate(value.shape or ()), (None, value.size or 0)]
        ]
        # An axis lends its name only to a symbol that is its whole size.
        for size, axis_name in axes:
            if isinstance(size, str) and size.isidentifier():
                self._declare(size, axis_name, is_data_dependent=False)
        for size, axis_name in axes:
            for symbol in symbols_in(size):
                self._declare(symbol, f"{axis_name}_base", is_data_dependent=False)

    def __call__(self, size: Size) -> Size:
        if isinstance(size, int):
            return size
        if size not in self._rewritten:
            for symbol in symbols_in(substitute(size, {})):
                self._declare(symbol, symbol, is_data_dependent=True)
            self._rewritten[size] = substitute(size, self._names)
        return self._rewritten[size]

    def _declare(self, symbol: str, fallback: str, is_data_dependent: bool) -> None:
        if symbol in self._names:
            return
        name = self._raw.symbol_names.get(symbol, fallback)
        if not name.isidentifier() or keyword.iskeyword(name) or name in self._names.values():
            name = symbol
        bounds = self._raw.ranges.get(symbol, (None, None))
        if (taken := self._symbols.get(name)) and (taken.low, taken.high) != bounds:
            name += "_" + re.sub(r"\W", "_", self._method)
        self._names[symbol] = name
        self._symbols[name] = Symbol(name, *bounds, is_data_dependent)
