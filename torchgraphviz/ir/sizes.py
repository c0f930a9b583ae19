"""Symbolic sizes: parsed as syntax and never evaluated as code."""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from functools import lru_cache, partial, reduce
from typing import Any

from msgspec import Struct

from torchgraphviz.errors import ReadError

Size = int | str
"""A number, or an expression such as `2*batch`."""

MAX_EXPRESSION_LENGTH = 20_000
SYMBOL = re.compile(r"\b[^\W\d]\w*\b(?!\()")
_MAX_BITS = 256
_MAX_TERMS = 1024

_Number = int | float | Fraction
_Polynomial = dict[tuple[str, ...], _Number]
"""A coefficient for each product of factors: symbols, calls, or quotients in brackets."""

_INFIX: dict[type[ast.AST], str] = {
    ast.Add: "Add",
    ast.Mult: "Mul",
    ast.FloorDiv: "FloorDiv",
    ast.Mod: "Mod",
    ast.Div: "TrueDiv",
}
_SIGNS = {"FloorDiv": "//", "Mod": "%", "TrueDiv": "/"}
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


class Symbol(Struct, frozen=True):
    """A size that varies between runs. `value` is set once the user has bound it."""

    name: str
    low: int | None = None
    high: int | None = None
    is_data_dependent: bool = False
    value: int | None = None

    @property
    def range_text(self) -> str:
        # A number taken out of a tensor can be negative, unlike the size of an input.
        low = "-∞" if self.low is None and self.is_data_dependent else self.low or 0
        return f"{low}…{'∞' if self.high is None else self.high}"

    def __str__(self) -> str:
        return f"{self.name} = {self.range_text if self.value is None else self.value}"


def substitute(size: Size, replacements: Mapping[str, Size]) -> Size:
    """Rename or bind symbols and compute what can be. Takes our notation or sympy's `srepr`."""
    if isinstance(size, int):
        return size
    try:
        if len(size) > MAX_EXPRESSION_LENGTH or "\\" in size:
            raise ValueError
        result = _polynomial(_syntax(size), replacements)
        number = _constant(result)
        return int(number) if number is not None and number == int(number) else _text(result)
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError):
        raise ReadError(
            f"Cannot compute the size expression {size[:80]!r}. "
            "Check the sizes you bound, or export the model again."
        ) from None


def product(sizes: Iterable[Size]) -> Size:
    return reduce(partial(_combined, "*"), [1, *sizes])


def total(sizes: Iterable[Size]) -> Size:
    return reduce(partial(_combined, "+"), [0, *sizes])


def symbols_in(size: Size) -> list[str]:
    return [] if isinstance(size, int) else SYMBOL.findall(size)


def element_count(shape: tuple[Size, ...] | None) -> int | None:
    """None unless every size is a number."""
    numbers = [size for size in shape or () if isinstance(size, int)]
    return math.prod(numbers) if shape is not None and len(numbers) == len(shape) else None


@lru_cache(maxsize=4096)
def _combined(sign: str, left: Size, right: Size) -> Size:
    if isinstance(left, int) and isinstance(right, int):
        return left * right if sign == "*" else left + right
    return substitute(f"({left}){sign}({right})", {})


@lru_cache(maxsize=256)
def _syntax(size: str) -> ast.expr:
    return ast.parse(size, mode="eval").body


def _polynomial(node: ast.expr, replacements: Mapping[str, Size]) -> _Polynomial:
    def of(*nodes: ast.expr) -> list[_Polynomial]:
        return [_polynomial(node, replacements) for node in nodes]

    match node:
        case ast.Constant(value=int(number) | float(number)):
            return _sum([((), number)])
        case ast.Name(id=name) | ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
            if not name.isidentifier():
                raise ValueError
            value = replacements.get(name, name)
            return _sum([((), value) if isinstance(value, int) else ((value,), 1)])
        case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))]):
            return _sum([((), float(digits))])
        case ast.Call(ast.Name("Integer" | "ToFloat" | "Identity"), [inner]):
            return _polynomial(inner, replacements)
        case ast.UnaryOp(ast.USub(), inner):
            return _apply("Mul", [{(): -1}, *of(inner)])
        case ast.BinOp(left, ast.Sub(), right):
            return _apply("Add", of(left, ast.UnaryOp(ast.USub(), right)))
        case ast.BinOp(left, sign, right) if type(sign) in _INFIX:
            return _apply(_INFIX[type(sign)], of(left, right))
        case ast.Call(ast.Name(name), arguments) if arguments:
            return _apply(_SYNONYMS.get(name, name), of(*arguments))
    raise ValueError


def _apply(function: str, operands: list[_Polynomial]) -> _Polynomial:
    if function == "Add":
        return _sum(term for operand in operands for term in operand.items())
    if function == "Mul":
        return reduce(_multiplied, operands)
    numbers = [_constant(operand) for operand in operands]
    if function in _FUNCTIONS and None not in numbers:
        return _sum([((), _FUNCTIONS[function](*numbers))])
    if function in _SIGNS:
        left, right = map(_factor, operands)
        return {(f"({left}{_SIGNS[function]}{right})",): 1}
    return {(f"{function}({', '.join(map(_text, operands))})",): 1}


def _multiplied(left: _Polynomial, right: _Polynomial) -> _Polynomial:
    if min(len(left), len(right)) > 1 and len(left) * len(right) > _MAX_TERMS:
        raise OverflowError
    return _sum((tuple(sorted(a + b)), x * y) for a, x in left.items() for b, y in right.items())


def _sum(terms: Iterable[tuple[tuple[str, ...], _Number]]) -> _Polynomial:
    found: _Polynomial = {}
    for factors, number in terms:
        found[factors] = found.get(factors, 0) + number
        if isinstance(number, complex):
            raise TypeError
        if max(map(abs, found[factors].as_integer_ratio())).bit_length() > _MAX_BITS:
            raise OverflowError
    return {factors: number for factors, number in found.items() if number}


def _constant(polynomial: _Polynomial) -> _Number | None:
    return None if any(polynomial) else polynomial.get((), 0)


def _text(polynomial: _Polynomial) -> str:
    """Equal polynomials get equal text: added terms first, and of those the highest degree."""
    text = ""
    for factors in sorted(polynomial, key=lambda key: (polynomial[key] < 0, -len(key), key)):
        number = polynomial[factors]
        parts = factors if factors and abs(number) == 1 else (str(abs(number)), *factors)
        term = "*".join(parts)
        # A leading minus would bind before the division inside the brackets.
        if len(parts) == 1 and term.startswith("(") and (text or number > 0):
            term = term[1:-1]
        if text:
            text += f" - {term}" if number < 0 else f" + {term}"
        else:
            text = f"-{term}" if number < 0 else term
        if len(text) > MAX_EXPRESSION_LENGTH:
            raise ValueError
    return text or "0"


def _factor(polynomial: _Polynomial) -> str:
    text = _text(polynomial)
    return text if text.isdigit() or text.isidentifier() else f"({text})"
