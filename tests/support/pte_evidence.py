"""What ExecuTorch's own deserializer and flatc find in a .pte, to hold our reading against."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import executorch
import ml_dtypes
import numpy as np
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader
from executorch.exir._serialize._flatbuffer import _flatc_decompile
from executorch.exir._serialize._program import deserialize_pte_binary

PACKAGE = Path(executorch.__path__[0])
_OPERANDS = {"input_id": "input", "input1_id": "input", "input2_id": "other"}
_OPERANDS |= {"filter_id": "weight", "bias_id": "bias"}


def deserialized(path):
    file = deserialize_pte_binary(Path(path).read_bytes())
    # ExecuTorch 1.0 gives the bare program.
    return file if hasattr(file, "program") else SimpleNamespace(program=file)


def compare_xnnpack_scales(path, graph):
    """Asserts that each node reads and writes the scales that we say. Gives their number."""
    file, count = deserialized(path), 0
    (plan,) = file.program.execution_plan
    calls = [each.instr_args for each in plan.chains[0].instructions]
    calls = [call for call in calls if hasattr(call, "delegate_index")]
    scopes = [scope.name for scope in graph.scopes if scope.kind == "delegate"]
    for call, scope in zip(calls, scopes, strict=True):
        index = plan.delegates[call.delegate_index].processed.index
        blob = _decompiled(file.program.backend_delegate_data[index].data)
        ops = [op for op in graph.ops if op.scope == scope and op.target.startswith("xnnpack.")]
        for node, op in zip(blob["xnodes"], ops, strict=True):
            assert f"XNN{op.title}".startswith(node["xnode_union_type"])
            read = {operand.name: operand.encoding for operand in op.operands}
            written = graph.tensor[op.results[0]].encodings
            for field, id in node["xnode_union"].items():
                if (field in _OPERANDS or field == "output_id") and id < len(blob["xvalues"]):
                    given = blob["xvalues"][id]["xvalue_union"].get("quant_params")
                    if given is not None:
                        ours = written[0] if field == "output_id" else read[_OPERANDS[field]]
                        count += _compare(ours, given, blob, file.named_data)
    return count


def _compare(encoding, given, blob, named):
    if "num_nonbatch_dims" in given:
        assert encoding.scheme == "dynamic"
        return 0
    scales = np.float32([given["scale"]]) if "zero_point" in given else None
    if scales is None:
        key = blob["constant_data"][given["scale_buffer_idx"]]["named_key"]
        data = bytes(named.buffers[named.pte_data[key].buffer_index])
        dtype = ml_dtypes.bfloat16 if "group_size" in given else np.float32
        scales = np.frombuffer(data, dtype).astype(np.float32)
        assert np.array_equal(encoding.scales, scales)
    else:
        # flatc prints six decimals, so the exact number is looked for among the blob's bytes.
        assert abs(encoding.scales[0] - scales[0]) < 1e-6 * max(scales[0], 1)
        assert np.float32(encoding.scales[0]).tobytes() in blob["bytes"]
    assert (encoding.zero_points == given.get("zero_point", 0)).all()
    return len(scales)


def _decompiled(blob):
    header = XNNHeader.from_bytes(bytes(blob[: XNNHeader.EXPECTED_LENGTH]))
    data = bytes(blob[header.flatbuffer_offset :][: header.flatbuffer_size])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "graph.bin").write_bytes(data)
        schema = PACKAGE / "backends/xnnpack/serialization/schema.fbs"
        _flatc_decompile(folder, str(schema), f"{folder}/graph.bin", ["--raw-binary"])
        text = Path(folder, "graph.json").read_text()
    return json.loads(text.replace(": inf", ": Infinity").replace("-inf", "-Infinity")) | {
        "bytes": data
    }
