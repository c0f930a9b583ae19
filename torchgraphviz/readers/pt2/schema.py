"""The parts of torch's export schema that we read, which tests hold against torch's own.

A document is checked against these types as it is parsed, so the reader meets no value of a wrong
type. ExecuTorch keeps a fork of the schema, which these types fit too. A union is an object with
one field, whose name says which kind of value it is.
"""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, TypedDict, TypeVar

import msgspec
from msgspec import Meta, Struct

from torchgraphviz.readers.limits import MAX_RANK, DamageError

_T = TypeVar("_T")

STRIDED = 7
KEYWORD = 2
DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    9: "complex32",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    14: "uint16",  # This and the next two are ExecuTorch's codes.
    15: "float8_e5m2",
    16: "float8_e4m3fn",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}
LAYOUTS = {
    1: "sparse_coo",
    2: "sparse_csr",
    3: "sparse_csc",
    4: "sparse_bsr",
    5: "sparse_bsc",
    6: "_mkldnn",
    STRIDED: "strided",
}
MEMORY_FORMATS = {
    1: "contiguous_format",
    2: "channels_last",
    3: "channels_last_3d",
    4: "preserve_format",
}


_Float = float | Literal["Infinity", "-Infinity", "NaN"]


class Named(Struct):
    name: str


class Hint(Struct):
    as_int: int | None = None


class Expression(Struct):
    expr_str: str
    hint: Hint | None = None


class SymInt(Struct):
    as_int: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    as_expr: Expression | None = None


class TensorMeta(Struct):
    dtype: int
    sizes: Annotated[list[SymInt], Meta(max_length=MAX_RANK)]
    strides: list[SymInt]
    storage_offset: SymInt
    layout: int


class Device(Struct):
    type: str
    index: int | None = None


class Complex(Struct):
    real: _Float
    imag: _Float


class Subgraph(Struct):
    graph: "SavedGraph"


class Argument(TypedDict, total=False):
    as_none: Any
    as_name: str
    as_tensor: Named
    as_tensors: list[Named]
    as_nested_tensors: list[list[Named]]
    as_optional_tensor: "Argument"
    as_optional_tensors: "list[Argument]"
    as_custom_obj: Named
    as_int: int | bool
    as_ints: list[int | bool]
    as_int_lists: list[list[int]]
    as_float: _Float
    as_floats: list[_Float]
    as_float_lists: list[list[_Float]]
    as_bool: bool
    as_bools: list[bool]
    as_string: str
    as_strings: list[str]
    as_sym_int: "Argument"
    as_sym_ints: "list[Argument]"
    as_sym_float: "Argument"
    as_sym_floats: "list[Argument]"
    as_sym_bool: "Argument"
    as_sym_bools: "list[Argument]"
    as_complex: Complex
    as_scalar_type: int
    as_layout: int
    as_memory_format: int
    as_device: Device
    as_operator: str
    as_graph: Subgraph
    as_string_to_argument: "dict[str, Argument]"


class NamedArgument(Struct):
    name: str
    arg: Argument
    kind: int | None = None


class Metadata(Struct):
    stack_trace: str = ""
    nn_module_stack: str = ""
    from_node: str = ""
    custom: str = ""
    debug_handle: Annotated[str, Meta(max_length=18)] = ""


class Origin(Struct):
    """An entry of `from_node`: a node of an earlier stage, with its own origins."""

    name: str
    from_node: "list[Origin] | None" = None


class Node(Struct):
    target: str
    inputs: list[NamedArgument]
    outputs: list[Argument]
    metadata: Metadata
    name: str | None = None
    is_hop_single_tensor_return: bool | None = None


class SavedGraph(Struct):
    inputs: list[Argument]
    outputs: list[Argument]
    nodes: list[Node]
    tensor_values: dict[str, TensorMeta]
    sym_int_values: dict[str, SymInt]


class SavedSignature(Struct):
    """Each entry is a union, whose fields differ by kind."""

    input_specs: list[dict[str, dict[str, Any]]]
    output_specs: list[dict[str, dict[str, Any]]]


class CallSignature(Struct):
    out_spec: str


class ModuleCallEntry(Struct):
    signature: CallSignature | None = None


class GraphModule(Struct):
    graph: SavedGraph
    signature: SavedSignature
    module_call_graph: list[ModuleCallEntry]


class Range(Struct):
    """An ETRecord has `Infinity` for an open end, which is read as text."""

    min_val: int | str | None
    max_val: int | str | None


class Program(Struct):
    graph_module: GraphModule
    range_constraints: dict[str, Range]


class Version(Struct):
    major: int
    minor: int


class Header(Struct):
    """What every version of a program states."""

    schema_version: Version | int
    """The oldest have only one number."""
    torch_version: str = ""


class SavedProgram(Program):
    """A program with the fields of its `Header`. One inside a delegate need not have them."""

    schema_version: Version | int
    torch_version: str = ""


class Payload(Struct):
    path_name: str
    use_pickle: bool
    tensor_meta: TensorMeta | None


class PayloadIndex(Struct):
    config: dict[str, Payload]


class LoweredModule(Struct):
    """A delegate, as ExecuTorch saves it inside the op that calls it."""

    backend_id: str
    original_module: Program
    original_state_dict: bytes
    original_constants: bytes
    processed_bytes: bytes = b""


class UnknownSchemaError(Exception):
    """The archive uses something from a later schema, which the message names."""


_decoder = cache(msgspec.json.Decoder)


def decoded(data: bytes | str, kind: type[_T]) -> _T:
    try:
        return _decoder(kind).decode(data)  # type: ignore[arg-type, no-any-return]
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DamageError(str(error)[:200]) from None
    except RecursionError:
        raise DamageError("it is nested too deeply to be a real graph") from None


def chosen(union: Mapping[str, object]) -> tuple[str, Any]:
    """The kind and the value of a union."""
    for kind_and_value in union.items():
        return kind_and_value
    raise UnknownSchemaError("a kind of value")  # Parsing drops the fields that we do not know.


def named(names: Mapping[Any, _T], code: object, what: str) -> _T:
    if code not in names:
        raise UnknownSchemaError(f"the {what} {str(code)[:40]!r}")
    return names[code]
