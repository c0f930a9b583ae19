"""One table for each dialect, which says what its ops are and where their scales sit.

In: an op's target, such as `aten.conv2d.default`. Out: its `OpSpec`. Each module here has `TABLES`,
which maps namespaces to rows; a row gives one spec to some names. A new backend is one more module,
whose `BACKENDS` say what it may change and what it refuses.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache
from typing import Any

from msgspec.structs import replace

from torchgraphviz.dialects.rows import TORCH_NAMESPACES, Backend, plain_name
from torchgraphviz.ir import Argument, Graph, Op
from torchgraphviz.ir.families import SAME_WORK, UNKNOWN, OpSpec
from torchgraphviz.ir.op import wrapped_target

_BARE_NAMESPACES = frozenset([*TORCH_NAMESPACES.split(), "qnn", "tosa", "xnnpack"])


def identified(op: Op) -> Op:
    """The op with its kind and spec, and with names for arguments that were only numbered."""
    kind, spec = identify(op.target, op.arguments)
    arguments = named(op.arguments, spec)
    return replace(op, kind=kind, spec=spec, family=spec.family, arguments=arguments)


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
    """The backend of a delegate's name, or of its ops' namespace.

    Of any other, nothing is known.
    """
    known = (row for _, row in _gathered("BACKENDS") if name in (row.name, row.namespace))
    return next(known, Backend(name or ""))


def backend_running(op: Op, graph: Graph) -> Backend:
    return backend_named(graph.scope[op.scope].backend)


def backend_defining(op: Op) -> Backend:
    """That of a backend's own op, also where it lies in no delegate."""
    return backend_named(op.target.partition(".")[0])


@cache
def families_of(backend: Backend) -> set[str]:
    """Those for which it has an op of its own."""
    return {spec.family for (space, _), spec in _specs().items() if space == backend.namespace}


def work_of(op: Op) -> str:
    """The family, merged with those that do the same. An unknown op is like its own kind only."""
    return op.kind if op.family == "unknown" else SAME_WORK.get(op.family, op.family)


def defaults_of(op: Op) -> Mapping[str, Argument]:
    """The values of the arguments that a program may leave out, as far as we know them."""
    return {} if op.spec.is_kernel else _defaults().get(op.kind, {})


def unwrapped(op: Op) -> Op:
    """Export wraps an op that writes, so that it returns the new values. A file has it bare."""
    wrapped = wrapped_target(op.target, op.arguments)
    if not (wrapped and op.spec.writes):
        return op
    given = dict(op.arguments)
    bases = [operand for operand in op.operands if operand.name == "_all_bases"]
    operands = {operand.name: operand for operand in op.operands}
    for name in op.spec.writes:
        index = given.pop(f"_{name}_base_index", None)
        if isinstance(index, int) and index < len(bases):
            operands[name] = replace(bases[index], name=name)
    del given["0"]
    ordered = (operands[name] for name in spec_of(wrapped).arguments if name in operands)
    return replace(op, arguments=given, operands=tuple(ordered))


@cache
def metadata_fields() -> Mapping[str, Mapping[str, str]]:
    """The keys of a node's `meta` that hold its encoding, with the names of the fields there."""
    return dict(_gathered("METADATA"))


@cache
def _gathered(name: str) -> list[tuple[str, Any]]:
    modules = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return [
        item
        for module_name in modules
        for item in getattr(importlib.import_module(module_name), name, {}).items()
    ]


@cache
def _defaults() -> dict[str, Mapping[str, Argument]]:
    return {kind: values for kinds, values in _gathered("DEFAULTS") for kind in kinds.split()}


@cache
def _specs() -> dict[tuple[str, str], OpSpec]:
    rows_by_op = {}
    for namespaces, rows in _gathered("TABLES"):
        for namespace in namespaces.split():
            for names, spec in rows.items():
                for name in names.split():
                    rows_by_op[namespace, plain_name(name)] = spec
    return rows_by_op
