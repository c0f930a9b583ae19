"""Lowering functions with a fault of their own, as a backend might have."""

import copy

import executorch.kernels.quantized  # noqa: F401
import torch

aten, qd = torch.ops.aten, torch.ops.quantized_decomposed


def module_of(node):
    return list((node.meta.get("nn_module_stack") or {"": ("",)}).values())[-1][0]


def spoiling(lower, module, target):
    """The backend gives 0.8 times the result of this module's op, wherever it meets it."""

    def spoiled(program):
        program = copy.deepcopy(program)
        for node in program.graph.find_nodes(op="call_function", target=target):
            if module_of(node) == module:
                _scale(node)
        program.graph_module.recompile()
        return lower(program)

    return spoiled


def _scale(node):
    """A quantized op is scaled behind its quantize, so that a backend can still fuse the two."""
    reader = next(iter(node.users))
    if reader.target == aten.relu.default:
        reader = next(iter(reader.users))
    is_quantized = len(node.users) == 1 and reader.target == qd.quantize_per_tensor.default
    last = end = reader if is_quantized else node
    steps, readers = [(aten.mul.Tensor, (0.8,), node)], list(end.users)
    if is_quantized:
        restore = qd.dequantize_per_tensor.default, end.args[1:], node
        steps = [restore, *steps, (end.target, end.args[1:], end)]
    for target, arguments, alike in steps:
        with node.graph.inserting_after(last):
            last = node.graph.call_function(target, (last, *arguments))
        last.meta.update(alike.meta)
    for each in readers:
        each.replace_input_with(end, last)


def refusing(lower, target):
    def refuses(program):
        if program.graph.find_nodes(op="call_function", target=target):
            raise NotImplementedError(f"no kernel for {target}")
        return lower(program)

    return refuses
