"""Lowers small models in many ways, as a user's script would. It knows nothing of torchgraphviz.

Usage: lower_everything.py FOLDER PART... Each part leaves its .pte files in FOLDER, and what the
quantizer chose in FOLDER/PART.json.
"""

import copy
import inspect
import json
import sys
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.pass_base import ExportPass
from torch import nn
from torch.export import export
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

FOLDER = Path(sys.argv[1])
IMAGE = (torch.linspace(-2, 3, 192).reshape(1, 3, 8, 8),)
ROW = (torch.linspace(-1, 1, 64).reshape(1, 64),)


class Net(nn.Module):
    def __init__(self, middle=None, last=None):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.fc = nn.Linear(144, 6)
        self.middle, self.last = middle or (lambda x: x), last or (lambda x: x)

    def forward(self, x):
        return self.last(self.fc(self.middle(self.conv(x).relu().flatten(1))))


class Residual(Net):
    """Arm rescales the operands of the addition to int32, which moves no scale."""

    def __init__(self, middle):
        super().__init__(middle)
        self.branch = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        y = self.conv(x).relu()
        return self.fc(self.middle((y + self.branch(y)).flatten(1)))


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 8)

    def forward(self, x):
        return self.fc(x)


def save(name, lowered, config=None):
    (FOLDER / f"{name}.pte").write_bytes(lowered.to_executorch(config).buffer)


def converted(name, model, quantizer, inputs=IMAGE):
    prepared = prepare_pt2e(export(model.eval(), inputs).module(check_guards=False), quantizer)
    prepared(*inputs)
    scales = {}
    for node in prepared.graph.nodes:
        observer = prepared.get_submodule(node.target) if node.op == "call_module" else None
        if hasattr(observer, "calculate_qparams"):
            source = node.args[0]
            key = source.target if source.op == "get_attr" else source.name
            scales[key] = observer.calculate_qparams()[0].flatten().tolist()
    (FOLDER / f"{name}.json").write_text(json.dumps(scales))
    return convert_pt2e(copy.deepcopy(prepared))


def xnnpack():
    """XNNPACK says why it refuses this softmax and this pooling, and says nothing about cumsum."""
    model = Net(last=lambda x: torch.max_pool2d(x.softmax(0).cumsum(1).view(1, 1, 2, 3), 1, 2))
    config = get_symmetric_quantization_config(is_per_channel=True)
    program = export(converted("xnnpack", model, XNNPACKQuantizer().set_global(config)), IMAGE)
    save("xnnpack", to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]))


class DoubleScale(ExportPass):
    """A faulty pass: it doubles the first scale that it meets, which is the weight's."""

    scale = None

    def call_operator(self, op, args, kwargs, meta):
        if "quantize_per_tensor" in op.__name__:
            self.scale = self.scale or args[1]
            if args[1] == self.scale:
                args = (args[0], 2 * args[1], *args[2:])
        return super().call_operator(op, args, kwargs, meta)


def methods():
    """Two models of one class, in turns, become two methods. A pass damages the second."""
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config())
    modules = [converted(f"method{n}", Dense(), quantizer, (ROW[0] * n,)) for n in (1, 3)]
    second, first = (export(ExportPass()(each).graph_module, ROW) for each in modules[::-1])
    edge = to_edge({"first": first, "second": second}, constant_methods={"size": 64})
    save("methods", edge.transform({"second": [DoubleScale()]}).to_backend(XnnpackPartitioner()))


def blocks():
    """XNNPACK rounds the scales of blocks to bfloat16."""
    model = Dense().eval()
    options = {"weight_dtype": torch.int4, "weight_granularity": PerGroup(32)}
    quantize_(model, Int8DynamicActivationIntxWeightConfig(**options))
    scales = {"fc.weight": model.fc.weight.scale.flatten().tolist()}
    (FOLDER / "blocks.json").write_text(json.dumps(scales))
    lowered = to_edge_transform_and_lower(export(model, ROW), partitioner=[XnnpackPartitioner()])
    save("blocks", lowered, ExecutorchBackendConfig(external_constants=True))


def arm():
    """Arm refuses topk, which leaves a delegate on either side of it."""
    from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_quantization_config
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

    specification = TosaCompileSpec("TOSA-1.0+INT")
    quantizer = TOSAQuantizer(specification)
    quantizer.set_global(get_symmetric_quantization_config(is_per_channel=True))
    model = Residual(middle=lambda x: x.topk(144).values)
    program = export(converted("arm", model, quantizer), IMAGE)
    save("arm", to_edge_transform_and_lower(program, partitioner=[TOSAPartitioner(specification)]))


def qnn():
    """As far as it goes without the SDK."""
    from executorch.backends.qualcomm.qnn_preprocess import QnnBackend
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer
    from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchBackendType
    from executorch.backends.qualcomm.utils.utils import capture_program

    # The quantizer exports a small module of its own to split GLU up.
    module = converted("qnn", Net(last=nn.functional.glu), QnnQuantizer())
    program = capture_program(module, IMAGE).exported_program
    backend = QnnExecuTorchBackendType.kHtpBackend
    build = QnnBackend._build_op_wrappers
    # ExecuTorch 1.0 takes only the first three.
    wrappers = build(
        *(program, False, [], False, backend)[: len(inspect.signature(build).parameters)]
    )
    print([wrapper.GetOpWrapper().GetOpType() for wrapper in wrappers])


def refusing():
    """Vulkan is asked first, then QNN. Without the SDK, QNN can only say what it would skip."""
    from executorch.backends.qualcomm.partition import qnn_partitioner as qnn
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.exir.backend.partitioner import PartitionResult

    class Skipping(qnn.QnnPartitioner):
        def __init__(self):
            pass

        def partition(self, program):
            support = object.__new__(qnn.QnnOperatorSupport)
            vars(support).update(phase="QnnPartitioner", node_visitors={})
            vars(support).update(warn_dilated_conv_vtcm=False)  # ExecuTorch 1.6 reads it.
            vars(support).update(skip_node_id_set=(), skip_node_op_set={"aten.cumsum.default"})
            for node in program.graph.nodes:
                support.is_node_supported({}, node)
            return PartitionResult(program, {})

    class Unusual(nn.Module):
        def forward(self, x):
            return x.cumsum(1).atan()

    edge = to_edge(export(Unusual(), ROW))
    save("refusing", edge.to_backend(VulkanPartitioner()).to_backend(Skipping()))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for part in sys.argv[2:]:
        torch.manual_seed(0)
        globals()[part]()
        print(part, torch.rand(1).item())
