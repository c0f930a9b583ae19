"""Symbolic sizes: parsed as syntax and never evaluated as code."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any

from torchgraphviz.errors import ReadError

Size = int | str
"""A number, or an expression such as `2*batch`."""

MAX_EXPRESSION_LENGTH = 20_000
_MAX_BITS = 256
_ATOM, _PRODUCT, _SUM = 3, 2, 1

_INFIX: dict[type[ast.AST], str] = {
    ast.Add: "Add",
    ast.Sub: "Sub",
    ast.Mult: "Mul",
    ast.FloorDiv: "FloorDiv",
    ast.Mod: "Mod",
    ast.Div: "TrueDiv",
}
_SIGNS = {"Add": " + ", "Sub": " - ", "Mul": "*", "FloorDiv": "//", "Mod": "%", "TrueDiv": "/"}
_SYNONYMS = {
    "CleanDiv": "FloorDiv",
    "PythonMod": "Mod",
    "IntTrueDiv": "TrueDiv",
    "FloatTrueDiv": "TrueDiv",
    "Rational": "TrueDiv",
    "PowByNatural": "Pow",
    "FloorToInt": "floor",
    "CeilToInt": "ceiling",
    "TruncToInt": "trunc",
    "RoundToInt": "round",
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Sub": operator.sub,
    "Mul": lambda *factors: math.prod(factors),
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "TrueDiv": lambda a, b: Fraction(a) / Fraction(b),
    "CeilDiv": lambda a, b: -(-a // b),
    "Pow": lambda a, b: Fraction(a) ** b if abs(b) <= _MAX_BITS else math.inf,
    "Max": max,
    "Min": min,
    "Abs": abs,
    "floor": math.floor,
    "ceiling": math.ceil,
    "trunc": math.trunc,
    "round": round,
}


@dataclass(frozen=True)
class Symbol:
    """A size that varies between runs. `value` is set once the user has bound it."""

    name: str
    low: int | None = None
    high: int | None = None
    is_data_dependent: bool = False
    value: int | None = None

    @property
    def range_text(self) -> str:
        return f"{self.low or 0}…{'∞' if self.high is None else self.high}"

    def __str__(self) -> str:
        return f"{self.name} = {self.range_text if self.value is None else self.value}"


@dataclass(frozen=True)
class _Text:
    text: str
    strength: int = _ATOM


_Term = int | float | Fraction | _Text


def substitute(size: Size, replacements: Mapping[str, Size]) -> Size:
    """Rename or bind symbols and compute what can be. Takes our notation or sympy's `srepr`."""
    if isinstance(size, int):
        return size
    try:
        if len(size) > MAX_EXPRESSION_LENGTH or "\\" in size:
            raise ValueError
        term = _term(ast.parse(size, mode="eval").body, replacements)
        return int(term) if not isinstance(term, _Text) and term == int(term) else _text(term).text
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError):
        raise ReadError(
            f"Cannot compute the size expression {size[:80]!r}. "
            "Check the sizes you bound, or export the model again."
        ) from None


def symbols_in(size: Size) -> list[str]:
    return [] if isinstance(size, int) else re.findall(r"\b[^\W\d]\w*\b(?!\()", size)


def element_count(shape: tuple[Size, ...] | None) -> int | None:
    """None unless every size is a number."""
    numbers = [size for size in shape or () if isinstance(size, int)]
    return math.prod(numbers) if shape is not None and len(numbers) == len(shape) else None


def _term(node: ast.expr, replacements: Mapping[str, Size]) -> _Term:
    match node:
        case ast.Constant(value=int(number) | float(number)):
            return _bounded(number)
        case ast.Name(id=name) | ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
            if not name.isidentifier():
                raise ValueError
            value = replacements.get(name, name)
            return value if isinstance(value, int) else _Text(value)
        case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))]):
            return _bounded(float(digits))
        case ast.Call(ast.Name("Integer" | "ToFloat" | "Identity"), [inner]):
            return _term(inner, replacements)
        case ast.UnaryOp(ast.USub(), inner):
            return _apply("Mul", [-1, _term(inner, replacements)])
        case ast.BinOp(left, sign, right) if type(sign) in _INFIX:
            return _apply(_INFIX[type(sign)], [_term(x, replacements) for x in (left, right)])
        case ast.Call(ast.Name(name), arguments) if arguments:
            return _apply(_SYNONYMS.get(name, name), [_term(x, replacements) for x in arguments])
    raise ValueError


def _apply(function: str, terms: list[_Term]) -> _Term:
    if function in _FUNCTIONS and not any(isinstance(term, _Text) for term in terms):
        return _bounded(_FUNCTIONS[function](*terms))
    if function not in _SIGNS:
        return _Text(f"{function}({', '.join(_text(term).text for term in terms)})")
    return reduce(lambda left, right: _join(function, left, right), map(_text, terms))


def _join(function: str, left: _Text, right: _Text) -> _Text:
    strength = _SUM if function in ("Add", "Sub") else _PRODUCT
    first = left.text if left.strength >= strength else f"({left.text})"
    second = right.text if right.strength > strength else f"({right.text})"
    return _Text((first + _SIGNS[function] + second).replace(" + -", " - "), strength)


def _text(term: _Term) -> _Text:
    if isinstance(term, _Text):
        return term
    return _Text(str(term), _PRODUCT if "/" in str(term) else _ATOM)


def _bounded(number: int | float | Fraction) -> int | float | Fraction:
    if max(abs(part) for part in number.as_integer_ratio()).bit_length() > _MAX_BITS:
        raise OverflowError
    return number
