"""Random models and transformers' with one change each, to hold against the unchanged one's file.

Whether a file is healthy, and whether a change matters, is told by torch and by ExecuTorch's
runtime alone. Every step is a module of its own, so that a finding can be held to its place.
"""

import copy
import faulthandler
import multiprocessing
import os
import random
import typing
from collections import Counter
from pathlib import Path

import architectures
import models
import pte_recipes as r
import torch
from executorch import exir
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from random_models import LAYERS, PLAIN, W
from tiny import xnnpack_quantizer
from torch import nn
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import torchgraphviz as tgv

aten = torch.ops.aten
HEALTHY_DB = 20
DIFFERENT_DB = 60
SWAPS = {
    aten.relu.default: aten.gelu.default,
    aten.relu_.default: aten.abs.default,
    aten.gelu.default: aten.relu.default,
    aten.silu.default: aten.relu.default,
    aten.sigmoid.default: aten.tanh.default,
    aten.hardtanh.default: aten.tanh.default,
    aten.softmax.int: aten.log_softmax.int,
    aten.add.Tensor: aten.sub.Tensor,
    aten.sub.Tensor: aten.add.Tensor,
    aten.mul.Tensor: aten.add.Tensor,
    aten.matmul.default: aten.mul.Tensor,
    aten.max_pool2d.default: aten.avg_pool2d.default,
    aten.gt.Scalar: aten.lt.Scalar,
}
# The arguments to set, none of which changes a shape.
ARGUMENTS = {
    aten.softmax.int: {"dim": 1},
    aten.layer_norm.default: {"eps": 0.01},
    aten.batch_norm.default: {"eps": 0.1},
    aten.hardtanh.default: {"max_val": 0.5},
    aten.gelu.default: {"approximate": "tanh"},
    aten.add.Tensor: {"alpha": 2},
    aten.sub.Tensor: {"alpha": 2},
    aten.conv1d.default: {"padding": [2], "dilation": [2]},
    aten.max_pool2d.default: {"kernel_size": [5, 5], "padding": [2, 2]},
    aten.pad.default: {"value": 1.0},
    aten.transpose.int: {"dim1": 1},
    aten.scaled_dot_product_attention.default: {"scale": 3.0},
    aten.argmax.default: {"dim": 1},
}


class Step(nn.Module):
    def __init__(self, kind, draw):
        super().__init__()
        self.kind, self.layer = kind, LAYERS[kind](draw) if kind in LAYERS else None
        if kind in ("state", "buffer"):
            self.register_buffer("values", torch.rand(W) + 0.5)

    def forward(self, a, b):
        if self.kind in PLAIN:
            return PLAIN[self.kind](a, b)
        if self.kind in ("conv2d", "deconv", "convbn"):
            return self.layer(a.unsqueeze(-1)).squeeze(-1)
        if self.kind == "embed":
            return self.layer(a.argmax(-1))
        if self.kind == "state":
            return a + self.values.add_(a.detach().mean((0, 1)))
        return a * self.values if self.kind == "buffer" else self.layer(a)


class Chain(nn.Module):
    def __init__(self, draw):
        super().__init__()
        kinds = [*LAYERS, *LAYERS, "linear", "linear", *PLAIN, "state", "buffer"]
        count = draw.randint(4, 9)
        self.steps = nn.ModuleList(Step(draw.choice(kinds), draw) for _ in range(count))
        self.others = [draw.randrange(index + 1) for index in range(count)]
        self.has_labels = draw.random() < 0.2

    def forward(self, x):
        values = [x]
        for step, other in zip(self.steps, self.others, strict=True):
            values.append(step(values[-1], values[other]))
        return (values[-1], values[-1].argmax(-1)) if self.has_labels else (values[-1],)


class Subject(typing.NamedTuple):
    about: str
    program: torch.export.ExportedProgram
    batches: list
    path: Path


def up_to(largest):
    return ({0: torch.export.Dim("batch", max=largest)},)


def healthy(seed):
    """None if the model does not lower, or if its file is far from it on the real runtime."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model = Chain(draw).eval().requires_grad_(False)
    recipe = draw.choice(["float", "per-tensor", "per-channel", "per-channel", "dynamic"])
    backend, shapes = ("XNNPACK", "portable")[seed % 2], draw.choice([None, None, up_to(6)])
    batches = [(torch.randn(3, W, W),) for _ in range(2)]
    try:
        program = torch.export.export(model, batches[0], dynamic_shapes=shapes)
        if recipe != "float":
            options = {"is_per_channel": recipe != "per-tensor", "is_dynamic": recipe == "dynamic"}
            module = copy.deepcopy(program).module(check_guards=False)
            prepared = prepare_pt2e(module, xnnpack_quantizer(model, **options))
            prepared(*batches[0])
            program = torch.export.export(convert_pt2e(prepared), batches[0], dynamic_shapes=shapes)
        config = exir.ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["values"])])
        edge = r.partitioned(program, None if backend == "XNNPACK" else [])
        Path(path := f"model{seed}.pte").write_bytes(edge.to_executorch(config).buffer)
    except Exception:  # Quantizers and partitioners refuse some models, each in its own way.
        return None
    about = f"seed {seed}: {backend} {recipe} {bool(shapes)} {[step.kind for step in model.steps]}"
    subject = Subject(about, program, batches, Path(path))
    return subject if runtime_sqnr(subject) > HEALTHY_DB else None


def architecture(name, **changes):
    model, inputs = architectures.built(name, **changes)
    program, path = architectures.quantized(model, inputs), Path(f"{name}.pte")
    path.write_bytes(models.lower_to_xnnpack(copy.deepcopy(program)).to_executorch().buffer)
    return Subject(name, program, [inputs], path)


def outputs_of(program, batches):
    module = copy.deepcopy(program).module(check_guards=False)
    return torch.cat(
        [tree_leaves(module(*batch))[0].detach().double().flatten() for batch in batches]
    )


def sqnr(wanted, given):
    return float(10 * torch.log10(wanted.square().sum() / (wanted - given).square().sum()))


def runtime_sqnr(subject):
    wanted, forking = (
        outputs_of(subject.program, subject.batches),
        multiprocessing.get_context("fork"),
    )
    result = forking.Value("d", 0)

    def run():
        faulthandler.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        program = Runtime.get().load_program(subject.path)
        method = program.load_method("forward")
        given = [method.execute(batch)[0].double().flatten() for batch in subject.batches]
        result.value = sqnr(wanted, torch.cat(given))

    child = forking.Process(target=run)
    child.start()
    child.join()
    return result.value


def step_of(node):
    """Such as `steps.3`, or the innermost module of another model than a chain."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return step_in(paths[-1]) if paths else None


def step_in(module):
    return ".".join(module.split(".")[:2]) if module.startswith("steps.") else module


def is_conversion(node):
    return "quantized_decomposed" in str(node.target)


def ops(program):
    nodes = (node for node in program.graph.nodes if node.op == "call_function" and node.users)
    return [node for node in nodes if step_of(node) and not is_conversion(node)]


def readers(node):
    return [op for user in node.users for op in (readers(user) if is_conversion(user) else [user])]


def change_op(program, draw):
    node = draw.choice([node for node in ops(program) if node.target in SWAPS])
    node.target = SWAPS[node.target]
    if node.target in (aten.tanh.default, aten.relu.default):
        node.args, node.kwargs = node.args[:1], {}
    return [node]


def change_argument(program, draw):
    node = draw.choice([node for node in ops(program) if node.target in ARGUMENTS])
    schema = node.target._schema.arguments
    given = dict(zip((each.name for each in schema), node.args, strict=False))
    given |= node.kwargs | ARGUMENTS[node.target]
    positional = [each for each in schema if not each.kwarg_only]
    node.args = tuple(given.pop(each.name, each.default_value) for each in positional)
    node.kwargs = given
    return [node]


def change_edge(program, draw):
    def sort(node):
        value = node.meta.get("val")
        return str(value.shape), value.dtype if isinstance(value, torch.Tensor) else None

    nodes = [n for n in program.graph.nodes if isinstance(n.meta.get("val"), torch.Tensor)]
    node = draw.choice([n for n in ops(program) if n in nodes and n.args[0] in nodes])
    earlier = nodes[: nodes.index(node)]
    others = [n for n in earlier if sort(n) == sort(node.args[0]) and n is not node.args[0]]
    node.args = (draw.choice(others), *node.args[1:])
    return [node]


def stored(program, is_scale):
    specs = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    tensors = program.state_dict | program.constants
    return [
        (node, tensors[specs[node.name]].data)
        for node in program.graph.find_nodes(op="placeholder")
        if specs[node.name] and readers(node) and "zero_point" not in node.name
        if ("scale" in node.name) == is_scale
    ]


def change_weight(program, draw):
    node, values = draw.choice([each for each in stored(program, False) if each[1].ndim])
    place = tuple(draw.randrange(size) for size in values.shape)
    step = 0.5 if values.is_floating_point() else 60
    values[place] += -step if values[place] > 0 else step
    return readers(node)


def change_constant(program, draw):
    numbers = [n for n in ops(program) if n.args[1:] and isinstance(n.args[1], float)]
    tensors = [each for each in stored(program, False) if not each[1].ndim]
    if isinstance(chosen := draw.choice(numbers + tensors), tuple):
        chosen[1].mul_(1.5)
        return readers(chosen[0])
    chosen.update_arg(1, chosen.args[1] * 1.5)
    return [chosen]


def change_scale(program, draw):
    quantizes = program.graph.find_nodes(
        op="call_function", target=r.qd.quantize_per_tensor.default
    )
    if isinstance(chosen := draw.choice(quantizes + stored(program, True)), tuple):
        chosen[1].view(-1)[0] *= 1.2
        return readers(chosen[0])
    for node in (chosen, *chosen.users):
        node.update_arg(1, node.args[1] * 1.2)
    return [chosen.args[0], *readers(chosen)]


EDITS = {
    "op": change_op,
    "argument": change_argument,
    "edge": change_edge,
    "weight": change_weight,
    "constant": change_constant,
    "scale": change_scale,
}
KINDS = [*EDITS, "size", "method"]


def mutant(subject, kind, draw):
    """The changed program and the steps that it touches. None if its outputs are the same."""
    program = copy.deepcopy(subject.program)
    if kind == "method":
        config = exir.EdgeCompileConfig(_check_ir_validity=False)
        return exir.to_edge(
            {"forward": program, "other": copy.deepcopy(program)}, compile_config=config
        ), set()
    try:
        if kind == "size":
            module = program.module(check_guards=False)
            return torch.export.export(module, subject.batches[0], dynamic_shapes=up_to(12)), set()
        nodes = EDITS[kind](program, draw)
        program.graph_module.recompile()
        changed = outputs_of(program, subject.batches)
    except (IndexError, RuntimeError, ValueError):  # The model has nothing of that kind to change.
        return None
    if sqnr(outputs_of(subject.program, subject.batches), changed) >= DIFFERENT_DB:
        return None
    return program, set(filter(None, map(step_of, nodes)))


def trial(subjects, kinds=KINDS, report=print):
    """Counts by (`twin` or a kind of change, whether it was run, what came of it).

    `diff` is held to each change as well.
    """
    counts = Counter()
    for subject in filter(None, subjects):
        draw = random.Random(subject.about)
        changed = {kind: mutant(subject, kind, draw) for kind in kinds}
        for kind, case in ({"twin": (subject.program, set())} | changed).items():
            if case is None:
                continue
            program, steps = case
            if kind != "twin" and not tgv.diff(subject.program, program):
                counts[kind, False, "missed by diff"] += 1
                report(f"{subject.about}\ndiff misses {kind} in {steps}")
            counts[kind, False, tgv.verify(subject.path, program, run=False).outcome] += 1
            result = tgv.verify(subject.path, program)
            marks = [result.outcome]
            if steps:
                first = next((f for f in result.findings if f.severity == "error"), None)
                marks.append("named" if first and step_in(first.module) in steps else "not named")
            counts.update((kind, True, mark) for mark in marks)
            if "not named" in marks or marks[0] != ("passed" if kind == "twin" else "failed"):
                report(f"{subject.about}\n{kind} in {steps}, {marks}:\n{result}\n")
        subject.path.unlink()
    return counts
