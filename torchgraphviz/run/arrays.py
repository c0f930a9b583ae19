"""Tensors to and from `.npz` files."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchgraphviz.errors import ReadError
from torchgraphviz.ir.dtypes import Array, numpy_dtype, widened
from torchgraphviz.readers.torch_values import array_of, torch_name
from torchgraphviz.run.signature import Inputs, Signature
from torchgraphviz.write.files import replacing


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            archive = np.load(file, allow_pickle=False)
            return {"arr_0": archive} if isinstance(archive, np.ndarray) else dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or holds more than numbers"
        raise ReadError(f"Cannot read {path}: {cause}. Write it with numpy.savez.") from error


def write_arrays(path: Path, values: Mapping[str, Any]) -> None:
    # `numpy.savez` would take a tensor called `file` for its own argument.
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, value in values.items():
            if value is not None:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, as_array(value), allow_pickle=False)


def as_array(value: Any) -> Array:
    """numpy's files know neither bfloat16 nor float8, so these become float32."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    array = array_of(value)
    if array is None or numpy_dtype(torch_name(value.dtype)) is None:
        return as_array(value.dequantize() if value.layout == torch.strided else value.to_dense())
    return array if value.dtype == torch.float16 else widened(array)


def by_position(arrays: Mapping[str, Array], names: list[str]) -> dict[str, Array]:
    """`numpy.savez` calls its unnamed arguments `arr_0`, `arr_1` and so on."""
    places = {key: int(key[4:]) for key in arrays if re.fullmatch(r"arr_[0-9]{1,6}", key)}
    renamed = {key: names[place] for key, place in places.items() if place < len(names)}
    return {renamed.get(key, key): array for key, array in arrays.items()}


def inputs_in(path: Path, signature: Signature) -> Inputs:
    free = [name for name in signature.inputs if name not in signature.fixed]
    return by_position(read_arrays(path), free)


def batches_in(path: Path, signature: Signature) -> Iterator[Inputs]:
    """One batch, or several if every array has one more axis in front than its input."""
    arrays = inputs_in(path, signature)
    shapes = [getattr(signature.inputs.get(name), "shape", None) for name in arrays]
    pairs = zip(arrays.values(), shapes, strict=True)
    is_stacked = all(shape is not None and a.ndim == len(shape) + 1 for a, shape in pairs)
    if not (arrays and is_stacked):
        yield arrays
        return
    if len({len(array) for array in arrays.values()}) > 1:
        counts = ", ".join(f"{name} has {len(array)}" for name, array in arrays.items())
        raise ReadError(f"The arrays in {path} must stack equally many batches, but {counts}.")
    for batch in zip(*arrays.values(), strict=True):
        yield dict(zip(arrays, batch, strict=True))
