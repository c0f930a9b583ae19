"""Puts numbers in the place of symbolic sizes."""

import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from torchgraphviz.errors import OptionError, ReadError
from torchgraphviz.ir import Encoding, Graph, Operand, Size, Tensor
from torchgraphviz.ir.sizes import Symbol, substitute, symbols_in
from torchgraphviz.ir.text import near_matches, shape_text

Sizes = Mapping[str, int | Sequence[int]]
"""A number for each symbol, or a shape for each input."""

_LARGEST = 2**63 - 1
_INPUTS_NAMED = 12


class _Demand(NamedTuple):
    """`size` must equal `value`, because of what the user gave, which `origin` repeats."""

    size: Size
    value: int
    origin: str


def bind_sizes(graph: Graph, sizes: Sizes | None) -> Graph:
    """The graph with the given sizes, and all that follow from them, as numbers."""
    if sizes is not None and not isinstance(sizes, Mapping):
        raise OptionError(f"sizes must be a dict such as {{'batch': 4}}, not {sizes!r}.")
    if not sizes:
        return graph
    graph = _within_bounds(graph, sizes)
    demands = [
        demand for name, given in sizes.items() for demand in _demands(graph, str(name), given)
    ]
    values = _solved(demands, {symbol.name: symbol for symbol in graph.symbols})
    try:
        return _bound(graph, values)
    except ReadError as error:
        raise OptionError(str(error)) from None


def _within_bounds(graph: Graph, sizes: Sizes) -> Graph:
    """A .pte holds only the largest of each shape, so no other follows from that of an input."""
    bound = {}
    for name, given in sizes.items():
        for tensor in (tensor for tensor in _inputs(graph, name) if tensor.is_bounded):
            shape = tuple(demand.value for demand in _demands(graph, name, given))
            if any(size > int(most) for size, most in zip(shape, tensor.shape or (), strict=False)):
                raise OptionError(
                    f"{name}={shape_text(shape)} is out of range: the file takes up to "
                    f"{shape_text(tensor.shape)}."
                )
            bound[tensor.id] = replace(tensor, shape=shape, is_bounded=False)
    return (
        replace(graph, tensors=tuple(bound.get(tensor.id, tensor) for tensor in graph.tensors))
        if bound
        else graph
    )


def _demands(graph: Graph, name: str, given: Any) -> Iterator[_Demand]:
    try:
        is_shape = isinstance(given, Iterable) and getattr(given, "ndim", 1) > 0
        numbers = [operator.index(number) for number in (given if is_shape else [given])]
    except TypeError:
        numbers = [-1]
    if isinstance(given, bool | str) or not all(0 <= number <= _LARGEST for number in numbers):
        raise OptionError(
            f"{name} was given {given!r}. A size is a whole number from 0 up, "
            "and a shape is a tuple of them."
        )
    if is_shape:
        yield from _shape_demands(graph, name, numbers)
        return
    # An axis answers to its own name too, so one setting fits a program and its saved file.
    known = [symbol.name for symbol in graph.symbols if symbol.name == name]
    found: Sequence[Size] = known or [
        tensor.size for tensor in _inputs(graph, name) if tensor.size is not None
    ]
    if not found and (axis := re.fullmatch(r"(.+)_dim([0-9]{1,3})", name)):
        shapes = (tensor.shape or () for tensor in _inputs(graph, axis[1]))
        found = [shape[int(axis[2])] for shape in shapes if int(axis[2]) < len(shape)]
    if not found:
        free = [symbol for symbol in graph.symbols if not symbol.is_data_dependent]
        choices = ", ".join(f"{symbol.name} ({symbol.range_text})" for symbol in free)
        cure = f"Choose from {choices}, or give the shape of an input: {_input_list(graph)}."
        fixed = "Every size of this model is fixed; export it with dynamic_shapes to vary one."
        raise OptionError(f"No size is called {name!r}. {cure if free else fixed}")
    yield from (_Demand(size, numbers[0], f"{name}={numbers[0]}") for size in found)


def _shape_demands(graph: Graph, name: str, shape: list[int]) -> Iterator[_Demand]:
    inputs = _inputs(graph, name)
    if not inputs:
        near = near_matches(
            name, (tensor.name for tensor in graph.tensors if tensor.role == "input")
        )
        raise OptionError(f"No input is called {name!r}. Choose from {_input_list(graph)}.{near}")
    for tensor in inputs:
        if tensor.shape is None or len(tensor.shape) != len(shape):
            has = "no known shape" if tensor.shape is None else f"shape {shape_text(tensor.shape)}"
            raise OptionError(f"Input {name} has {has}, which {shape_text(shape)} does not fit.")
        for axis, (size, value) in enumerate(zip(tensor.shape, shape, strict=True)):
            yield _Demand(size, value, f"{name}={shape_text(shape)} (axis {axis})")


def _inputs(graph: Graph, name: str) -> list[Tensor]:
    """Where methods share an input's name, those that can vary are the ones meant."""
    named = [
        tensor
        for tensor in graph.tensors
        if tensor.role == "input" and name in (tensor.name, tensor.node)
    ]
    varying = [
        tensor
        for tensor in named
        if tensor.is_bounded or any(isinstance(n, str) for n in tensor.shape or ())
    ]
    return varying or named


def _input_list(graph: Graph) -> str:
    inputs = [
        f"{tensor.name} {shape_text(tensor.shape)}".strip()
        for tensor in graph.tensors
        if tensor.role == "input"
    ]
    named, rest = inputs[:_INPUTS_NAMED], inputs[_INPUTS_NAMED:]
    return ", ".join(named) + (f" and {len(rest)} more" if rest else "")


def _solved(demands: list[_Demand], symbols: Mapping[str, Symbol]) -> dict[str, int]:
    values = {name: symbol.value for name, symbol in symbols.items() if symbol.value is not None}
    origins = dict.fromkeys(values, "an earlier binding")
    while demands:
        demand = min(demands, key=lambda demand: len(set(symbols_in(demand.size)) - set(values)))
        demands.remove(demand)
        rest = substitute(demand.size, values)
        unknown = sorted(set(symbols_in(rest)))
        if len(unknown) > 1:
            raise OptionError(f"{demand.origin} is {rest}. Set {' or '.join(unknown)} as well.")
        if unknown:
            symbol = symbols.get(unknown[0], Symbol(unknown[0]))
            values[symbol.name], origins[symbol.name] = _root(rest, symbol, demand), demand.origin
        elif rest != demand.value:
            causes = [f"{origins[s]} makes {s} {values[s]}" for s in symbols_in(demand.size)]
            if not causes:
                raise OptionError(f"{demand.origin} does not fit: that size is fixed at {rest}.")
            raise OptionError(
                f"{demand.origin} makes {demand.size} {demand.value}, but {' and '.join(causes)}. "
                "Give sizes that agree."
            )
    return values


def _root(size: Size, symbol: Symbol, demand: _Demand) -> int:
    """The symbol's value. torch derives one input size from another only as `a*size + b`."""
    name = symbol.name
    if symbol.is_data_dependent:
        raise OptionError(f"{name} depends on the data, so it stays symbolic. Do not set it.")
    first, second = (substitute(size, {name: trial}) for trial in (0, 1))
    is_rising = isinstance(first, int) and isinstance(second, int) and first < second
    value = (demand.value - int(first)) // (int(second) - int(first)) if is_rising else 0
    if substitute(size, {name: value}) != demand.value:
        raise OptionError(
            f"{demand.origin} does not fit: that size is {size}, "
            f"for a whole {name} in {symbol.range_text}."
        )
    if not (symbol.low or 0) <= value <= (_LARGEST if symbol.high is None else symbol.high):
        raise OptionError(
            f"{demand.origin} is out of range: it makes {name} {value}, and the model was "
            f"exported for {name} in {symbol.range_text}."
        )
    return value


def _bound(graph: Graph, values: Mapping[str, int]) -> Graph:
    encodings: dict[int, Encoding] = {}

    @cache
    def size(old: Size) -> Size:
        return old if values.keys().isdisjoint(symbols_in(old)) else substitute(old, values)

    def encoding(old: Encoding) -> Encoding:
        if id(old) not in encodings:
            block = None if old.block is None else tuple(map(size, old.block))
            encodings[id(old)] = old if block == old.block else replace(old, block=block)
        return encodings[id(old)]

    def operand(old: Operand) -> Operand:
        return replace(old, encoding=encoding(old.encoding)) if old.encoding else old

    def tensor(old: Tensor) -> Tensor:
        return replace(
            old,
            shape=None if old.shape is None else tuple(map(size, old.shape)),
            size=None if old.size is None else size(old.size),
            encodings=tuple(map(encoding, old.encodings)),
        )

    return replace(
        graph,
        tensors=tuple(map(tensor, graph.tensors)),
        ops=tuple(replace(op, operands=tuple(map(operand, op.operands))) for op in graph.ops),
        outputs=tuple(
            replace(output, operand=operand(output.operand) if output.operand else None)
            for output in graph.outputs
        ),
        symbols=tuple(replace(symbol, value=values.get(symbol.name)) for symbol in graph.symbols),
    )
