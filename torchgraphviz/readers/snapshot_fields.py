"""Takes typed fields out of the JSON objects of a snapshot, and refuses anything else."""

from collections.abc import Callable
from typing import Any, TypeVar

from torchgraphviz.ir.sizes import Size, substitute
from torchgraphviz.readers.limits import MAX_RANK

_T = TypeVar("_T")
Parser = Callable[[Any], _T]


class InvalidError(Exception):
    """`path` leads from the top of the file to the value at fault."""

    path = ""


class Fields:
    def __init__(self, given: object) -> None:
        self._rest = dict(mapping(given))

    def take(self, name: str, parse: Parser[_T]) -> _T:
        try:
            if name not in self._rest:
                raise InvalidError("is missing")
            return parse(self._rest.pop(name))
        except InvalidError as error:
            error.path = f".{name}{error.path}"
            raise

    def maybe(self, name: str, parse: Parser[_T]) -> _T | None:
        return self.take(name, parse) if name in self._rest else None

    def flag(self, name: str) -> bool:
        return name in self._rest and self.take(name, _boolean)

    def finish(self) -> None:
        """A misspelt field would otherwise pass for an absent one."""
        if self._rest:
            raise InvalidError(f"has the unexpected field {next(iter(self._rest))[:40]!r}")


def record(build: Callable[[Fields], _T]) -> Parser[_T]:
    def parse(given: object) -> _T:
        fields = Fields(given)
        built = build(fields)
        fields.finish()
        return built

    return parse


def each(parse_item: Parser[_T]) -> Parser[tuple[_T, ...]]:
    def parse(given: object) -> tuple[_T, ...]:
        items: list[_T] = []
        listed = _sequence(given)
        try:
            for item in listed:
                items.append(parse_item(item))
        except InvalidError as error:
            error.path = f"[{len(items)}]{error.path}"
            raise
        return tuple(items)

    return parse


def row(build: Callable[..., _T], *parsers: Parser[Any]) -> Parser[_T]:
    def parse(given: object) -> _T:
        if len(items := _sequence(given)) != len(parsers):
            raise refusal(given, f"a list of {len(parsers)}")
        return build(*[parse_item(item) for parse_item, item in zip(parsers, items, strict=True)])

    return parse


def one_of(*choices: str) -> Parser[Any]:
    def parse(given: object) -> object:
        if given not in choices:
            raise refusal(given, f"one of {', '.join(choices)}")
        return given

    return parse


def refusal(given: object, expected: str) -> InvalidError:
    return InvalidError(f"is {repr(given)[:40]}, not {expected}")


def _of_type(kind: type[_T], expected: str) -> Parser[_T]:
    def parse(given: object) -> _T:
        if type(given) is not kind:
            raise refusal(given, expected)
        return given

    return parse


text = _of_type(str, "text")
mapping: Parser[dict[str, Any]] = _of_type(dict, "an object")
_sequence: Parser[list[Any]] = _of_type(list, "a list")
_boolean = _of_type(bool, "true or false")


def integer(given: object) -> int:
    if type(given) is not int or abs(given) > 2**64:
        raise refusal(given, "a whole number of up to 64 bits")
    return given


def number(given: Any) -> float:
    if type(given) is float or given in ("inf", "-inf", "nan"):
        return float(given)
    if type(given) is not int:
        raise refusal(given, "a number")
    return integer(given)


def size(given: object) -> Size:
    if type(given) is not str:
        return integer(given)
    substitute(given, {})
    return given


def shape(given: object) -> tuple[Size, ...]:
    if len(sizes := each(size)(given)) > MAX_RANK:
        raise InvalidError(f"has more than {MAX_RANK} axes")
    return sizes
