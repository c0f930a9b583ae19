"""Draw the op wrappers of Qualcomm's backend, with 4-bit weights. Needs no QNN SDK."""

import os

os.environ.setdefault("QNN_SDK_ROOT", "")  # keeps ExecuTorch from downloading the SDK

import models
import torch
from executorch.backends.qualcomm.qnn_preprocess import QnnBackend
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchBackendType
from executorch.backends.qualcomm.utils.utils import capture_program
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from torchgraphviz.qnn import DrawGraph

model, inputs = models.small_cnn()
quantizer = QnnQuantizer()
quantizer.set_default_quant_config(QuantDtype.use_16a4w, is_conv_per_channel=True)
prepared = prepare_pt2e(torch.export.export(model, inputs).module(), quantizer)
prepared(*inputs)
program = capture_program(convert_pt2e(prepared), inputs).exported_program

# With the SDK, QnnBackend.preprocess builds this list itself.
backend = QnnExecuTorchBackendType.kHtpBackend
wrappers = QnnBackend._build_op_wrappers(program, False, [], False, backend)
print(DrawGraph("qnn", "out", wrappers).report)
