"""What a compiled delegate states about itself, although its ops cannot be read."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchgraphviz.ir.dtypes import storage_bits
from torchgraphviz.ir.op import Miswiring
from torchgraphviz.readers.limits import DamageError
from torchgraphviz.readers.pte.flatbuffer import Budget, root_table
from torchgraphviz.readers.pte.spans import Span, in_memory

ETHOS_U = "EthosUBackend"
_LONGEST_SPEC = 400
_BLOCK_HEADER, _BLOCK_ALIGNMENT = 32, 16
_MOST_BLOCKS = 16


def compile_specs(key: str, value: bytes) -> Sequence[tuple[str, str]]:
    """Values are bytes, and backends put text, numbers or whole flatbuffers in them."""
    if key == "qnn_compile_spec":
        with contextlib.suppress(DamageError):
            return list(_qnn_options(value))
    text = value.decode(errors="replace")
    if len(value) <= _LONGEST_SPEC and text.isprintable() and "\ufffd" not in text:
        return [(key, text)]
    return [(key, f"0x{value.hex()}" if len(value) <= 8 else f"{len(value):,} bytes")]


def _qnn_options(value: bytes) -> Iterator[tuple[str, str]]:
    options = root_table(in_memory(value), "qnn", "QnnExecuTorchOptions", Budget(len(value)))
    chips = [options.required("soc_info")]
    backend = options.required("backend_options")
    if several := options["target_options"]:
        chips = [target.required("soc_info") for target in several["targets"]] or chips
    yield "SoC", ", ".join(chip["soc_model"] for chip in chips)
    if backend["backend_type"] != "kHtpBackend":
        yield "runs on", backend["backend_type"].removeprefix("k").removesuffix("Backend").upper()
        return
    htps = [chip.required("htp_info") for chip in chips]
    settings = backend.required("htp_options")
    yield "HTP", "; ".join(f"{h['htp_arch']}, {h['vtcm_size_in_mb']} MB of VTCM" for h in htps)
    yield "precision", "float16" if settings["precision"] == "kHtpFp16" else "quantized"
    if settings["use_weight_sharing"]:
        yield "weights", "shared between methods"
    if options["online_prepare"]:
        yield "prepared", "on the device"


class VelaStream(NamedTuple):
    """What Arm's compiler says of an Ethos-U delegate."""

    scratch: int
    """The bytes of SRAM that it needs."""
    inputs: list[int]
    """The bytes of one element of each."""
    outputs: list[int]

    def miswiring(
        self, inputs: Sequence[str | None], outputs: Sequence[str | None]
    ) -> Miswiring | None:
        """These are the dtypes that the program has at the delegate's edge."""
        for sizes, dtypes, are_inputs in (
            (self.inputs, inputs, True),
            (self.outputs, outputs, False),
        ):
            if len(sizes) != len(dtypes):
                continue
            for size, dtype in zip(sizes, dtypes, strict=True):
                if storage_bits(dtype) not in (None, 8 * size) and dtype != "bool":
                    compiled = f"int{8 * size}"
                    if are_inputs:
                        return Miswiring("edge", dtype, compiled)
                    return Miswiring("edge", compiled, dtype)
        return None


def vela_stream(blob: Span) -> VelaStream | None:
    """It is a list of blocks, each with a name and a length. None for any other layout."""
    blocks: dict[bytes, Span] = {}
    position = 0
    try:
        while b"vela_end_stream" not in blocks and len(blocks) < _MOST_BLOCKS:
            name, length = struct.unpack("<16sI", blob.part(position, 20, "").head(20))
            if name.rstrip(b"\0") in blocks:
                return None
            blocks[name.rstrip(b"\0")] = blob.part(position + _BLOCK_HEADER, length, "")
            position += _BLOCK_HEADER + -(-length // _BLOCK_ALIGNMENT) * _BLOCK_ALIGNMENT
        if b"scratch_size" in blocks:
            (scratch,) = struct.unpack("<I", blocks[b"scratch_size"].head(4))
        else:
            scratch = blocks[b"scratch_data"].length  # Older files hold the scratch itself.
        return VelaStream(scratch, *(_element_sizes(blocks[n]) for n in (b"inputs", b"outputs")))
    except (DamageError, KeyError, struct.error, ZeroDivisionError):
        return None


def _element_sizes(block: Span) -> list[int]:
    """A count comes first. Each tensor then has its shape, this size, an offset and a region."""
    count, *numbers = struct.unpack(f"<{block.length // 4}i", block.view())
    width = len(numbers) // count if count else 3
    return numbers[width - 3 :: width] if width >= 3 else []
