"""Branches and loops in plain Python. torch's versions trace their bodies, hiding the values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Body = Callable[..., Any]
Values = Sequence[Any]


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Values) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(condition: Body, body: Body, carried: Values, extra: Values) -> Values:
    while condition(*carried, *extra):
        carried = body(*carried, *extra)
    return tuple(carried)


def _scan(body: Body, carried: Values, sequences: Values, extra: Values) -> Values:
    count, turns = len(carried), []
    for items in zip(*sequences, strict=True):
        results = body(*carried, *items, *extra)
        carried = results[:count]
        turns.append(results[count:])
    return (*carried, *map(torch.stack, zip(*turns, strict=True)))


def _map(body: Body, sequences: Values, extra: Values) -> Values:
    return _scan(body, (), sequences, extra)


CONTROL_FLOW: dict[str, Body] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
}
