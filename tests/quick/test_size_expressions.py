"""Size expressions keep their value when rewritten, and are never run as code."""

import contextlib
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from torchgraphviz.errors import ReadError
from torchgraphviz.ir.sizes import substitute

ARITHMETIC = st.recursive(
    st.sampled_from("abc") | st.integers(-9, 9).map("({})".format),
    lambda inner: st.tuples(inner, st.sampled_from(["+", "-", "*", "//", "%"]), inner).map(
        lambda parts: f"({''.join(parts)})"
    ),
    max_leaves=10,
)


@settings(max_examples=400)
@given(ARITHMETIC, st.tuples(*[st.integers(1, 50)] * 3))
@example("a + (-b)//c", (1, 3, 2))
@example("-(b//c)", (1, 3, 2))
def test_rewriting_keeps_the_value_that_python_computes(text, numbers):
    values = dict(zip("abc", numbers, strict=True))
    with contextlib.suppress(ZeroDivisionError):
        expected = eval(text, {}, values)
        rewritten = substitute(text, {})
        assert eval(str(rewritten), {}, values) == expected
        assert substitute(substitute(rewritten, {"a": values["a"]}), values) == expected


@pytest.mark.parametrize(
    "text",
    [
        "__import__('pathlib').Path('touched').touch()",
        "open('touched', 'w')",
        "Pow(9, Pow(9, Pow(9, 9)))",
        "9**9**9",
        "-" * 10_000 + "1",
        "*".join(f"(a{i} + b{i})" for i in range(40)),
        "1//0",
    ],
    ids=range(7),
)
def test_expressions_are_not_code(text):
    with pytest.raises(ReadError):
        substitute(text, {})
    assert not Path("touched").exists()


PIECES = (
    "a b ( ) , + - * / // % 0 2 1e308 0.5 1j ' Pow( Max( Float( 'nan' Symbol( floor( round( . ="
)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES.split()), max_size=12).map("".join) | st.text(max_size=9))
def test_damaged_expressions_raise_only_our_error(text):
    with contextlib.suppress(ReadError):
        assert isinstance(substitute(text, {"a": -3}), int | str)
