"""What a program itself states, taken straight from torch's and ExecuTorch's own objects."""

import functools
import operator
import re
import sys

import torch
from evidence import parameters

_QUANTIZES = re.compile("quantize_|fake_quant")


def graphs_of(program):
    """Each graph module in a program, with the tensors that its placeholders stand for."""
    if hasattr(program, "methods"):
        for method in sorted(program.methods):
            yield from graphs_of(program.exported_program(method))
        return
    module, stored = program, {}
    if isinstance(program, torch.export.ExportedProgram):
        module, weights = program.graph_module, {**program.constants, **program.state_dict}
        specs = program.graph_signature.input_specs
        stored = {spec.arg.name: weights.get(spec.target) for spec in specs}
    yield module, stored
    for node in module.graph.find_nodes(op="get_attr"):
        inner = operator.attrgetter(node.target)(module)
        inner = getattr(inner, "original_module", inner)
        if isinstance(inner, torch.fx.GraphModule | torch.export.ExportedProgram):
            yield from graphs_of(inner)


def ops_of(program):
    """The name and the target of every op."""
    if isinstance(program, list):
        return [(op.GetName(), op.GetOpType()) for op in (w.GetOpWrapper() for w in program)]
    return [
        (node.name, getattr(node.target, "__name__", node.target))
        for module, _ in graphs_of(program)
        for node in module.graph.nodes
        if node.op in ("call_function", "call_method") and node.target is not operator.getitem
    ]


def named_parameters(program):
    """Pairs of a name, which is a node's or a weight's, and the `parameters` stated for it."""
    if isinstance(program, list):
        return set(_in_wrappers(program))
    found = set()
    for module, stored in graphs_of(program):
        for node in module.graph.nodes:
            found.update(_on_node(node, functools.partial(_value, module, stored)))
    return found


def _in_wrappers(wrappers):
    binding = sys.modules[type(wrappers[0]).__module__]
    for op in (wrapper.GetOpWrapper() for wrapper in wrappers):
        for tensor in map(binding.PyQnnTensorWrapper, op.GetInputTensors() + op.GetOutputTensors()):
            if len(numbers := tensor.GetEncodings().data):
                yield tensor.GetName(), parameters(numbers["scale"], -numbers["offset"])


def _on_node(node, value_of):
    for attributes in (node.meta.get("quant_attrs"), *node.meta.get("requantize", {}).values()):
        if attributes and not isinstance(node.meta["val"], list | tuple):
            yield _name(node), _among(attributes)
    held = value_of(node)
    if hasattr(held, "qdata"):
        yield node.name, parameters(held.scale, getattr(held, "zero_point", None))
    elif hasattr(held, "fake_quant_enabled"):
        yield _name(node.args[0]), parameters(held.scale, held.zero_point)
    elif hasattr(held, "calculate_qparams"):
        yield _name(node.args[0]), parameters(*held.calculate_qparams())
    elif node.op == "call_function" and _QUANTIZES.search(node.target.__name__):
        yield from _on_quantizing_op(node, value_of)


def _on_quantizing_op(node, value_of):
    schema = getattr(node.target, "_schema", None) or node.target.default._schema
    given = zip(schema.arguments, node.args, strict=False)
    stated = _among({argument.name: value_of(value) for argument, value in given})
    source, is_dequantize = node.args[0], "dequantize" in node.target.__name__
    if stated is None or (is_dequantize and value_of(source) is None):
        return
    yield _name(source), stated
    # A frozen weight has lost its name, but the layer that reads it knows its module.
    for user in node.users if value_of(source) is not None else ():
        stack = list(user.meta.get("nn_module_stack", {}).values())
        if stack and str(stack[-1][1]).startswith("torch.nn") and node in user.args[1:3]:
            slot = "weight" if user.args[1] is node else "bias"
            yield f"{stack[-1][0]}.{slot}", stated


def _among(given):
    scales = given.get("scale", given.get("scales"))
    if scales is None or getattr(scales, "is_meta", False):
        return None
    return parameters(scales, given.get("zero_point", given.get("zero_points")))


def _value(module, stored, argument):
    """None for what is computed."""
    if not isinstance(argument, torch.fx.Node):
        return argument
    if argument.op in ("get_attr", "call_module"):
        return operator.attrgetter(argument.target)(module)
    return stored.get(argument.name)


def _name(node):
    """The result of a fake quantize is the same tensor as its input."""
    whole = node.args[0] if node.target is operator.getitem else node
    if whole.op == "call_function" and "fake_quant" in whole.target.__name__:
        return _name(whole.args[0])
    return node.name if whole is node else f"{whole.name}.{node.args[1]}"
