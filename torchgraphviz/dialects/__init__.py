"""One table for each dialect, which says what its ops are and where their scales sit.

In: an op's target, such as `aten.conv2d.default`. Out: its `OpSpec`. Each module here has `TABLES`,
which maps namespaces to rows; a row gives one spec to some names. A new backend is one more module,
whose `BACKENDS` say what it may change and what it refuses. `lowering.py` has what torch changes.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from torchgraphviz.dialects.rows import TORCH_NAMESPACES, Backend, plain_name
from torchgraphviz.ir import Argument, Graph, Op
from torchgraphviz.ir.families import UNKNOWN, OpSpec
from torchgraphviz.ir.op import wrapped_target

_BARE_NAMESPACES = frozenset([*TORCH_NAMESPACES.split(), "qnn", "tosa", "xnnpack"])


def identified(op: Op) -> Op:
    """The op with its kind and spec, and with names for arguments that were only numbered."""
    kind, spec = identify(op.target, op.arguments)
    return replace(op, kind=kind, spec=spec, arguments=named(op.arguments, spec))


def identify(target: str, arguments: Mapping[str, Argument]) -> tuple[str, OpSpec]:
    if wrapped := wrapped_target(target, arguments):
        spec = spec_of(wrapped)
        # The wrapped op's arguments follow its name and a dtype or a token, or else go by name.
        shifted = {role: position + 2 for role, position in spec.operands.items()}
        token = ("0",) if target.endswith("with_effects") else ()
        helpers = (*spec.helpers, *token)
        return kind_of(wrapped), replace(spec, operands=shifted, arguments=(), helpers=helpers)
    spec = spec_of(target)
    if spec.family == "convolution" and arguments.get("transposed") is True:
        spec = replace(spec, family="transposed_convolution", weight_layout="IO*")
    return kind_of(target), spec


def named(arguments: Mapping[str, Argument], spec: OpSpec) -> Mapping[str, Argument]:
    if not spec.arguments or "0" not in arguments:
        return arguments
    names = {str(position): name for position, name in enumerate(spec.arguments)}
    return {names.get(key, key): value for key, value in arguments.items()}


@cache
def spec_of(target: str) -> OpSpec:
    """`UNKNOWN` for an op that no table has."""
    namespace, _, rest = target.partition(".")
    specs = _specs()
    return specs.get((namespace, plain_name(rest))) or specs.get((namespace, "*"), UNKNOWN)


@cache
def kind_of(target: str) -> str:
    """In-place, copying and out variants share a kind. Other libraries keep their namespace."""
    namespace, _, rest = target.partition(".")
    if namespace in _BARE_NAMESPACES:
        return plain_name(rest)
    return f"{namespace}.{rest.partition('.')[0]}"


@cache
def backend_named(name: str | None) -> Backend:
    """By a delegate's name, or the namespace of its ops. Of any other, nothing is known."""
    known = (row for _, row in _gathered("BACKENDS") if name in (row.name, row.namespace))
    return next(known, Backend(name or ""))


def backend_running(op: Op, graph: Graph) -> Backend:
    return backend_named(graph.scope[op.scope].backend)


def metadata_fields() -> dict[str, dict[str, str]]:
    """The keys of a node's `meta` that hold its encoding, with the names of the fields there."""
    return dict(_gathered("METADATA"))


@cache
def _gathered(name: str) -> list[tuple[str, Any]]:
    modules = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return [
        item
        for each in modules
        for item in getattr(importlib.import_module(each), name, {}).items()
    ]


@cache
def _specs() -> dict[tuple[str, str], OpSpec]:
    return {
        (namespace, plain_name(name)): spec
        for namespaces, rows in _gathered("TABLES")
        for namespace in namespaces.split()
        for names, spec in rows.items()
        for name in names.split()
    }
