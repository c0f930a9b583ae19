"""Tensors to and from files: numpy's, torch's, safetensors and Qualcomm's raw ones."""

import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from torchgraphviz.errors import OptionError, ReadError
from torchgraphviz.ir import Array, Tensor, element_count, widened
from torchgraphviz.ir.dtypes import numpy_dtype
from torchgraphviz.ir.measured import LABELS
from torchgraphviz.ir.text import type_text
from torchgraphviz.readers.files import is_list, listed_files
from torchgraphviz.readers.fx_types import array_of, torch_name
from torchgraphviz.run.inputs.signature import Inputs, Signature
from torchgraphviz.write.files import replacing

_Item = TypeVar("_Item")
_NUMBERS = (torch.Tensor, np.ndarray, bool, int, float)
_LARGEST_LIKELY = 1e18


def read_arrays(path: Path) -> dict[str, Array]:
    """The file's arrays, by name.

    Those without one are called `arr_0`, `arr_1` and so on, as by `numpy.savez`.
    """
    if is_list(path):
        return _listed_arrays(path)
    return _named(_loaded(path), path)


def _loaded(path: Path) -> Any:
    suffix = path.suffix.lower()
    cure = "Write it with numpy.savez."
    if suffix not in (".npy", ".npz"):
        cure = f"If it holds bare numbers, as from ndarray.tofile, rename it to .raw. Else: {cure}"
    return _read(path, *_READERS.get(suffix, (_numpy_file, cure)))


def _named(found: Any, path: Path) -> dict[str, Array]:
    if not isinstance(found, Mapping):
        listed = found if isinstance(found, list | tuple) else [found]
        found = {f"arr_{place}": value for place, value in enumerate(listed)}
    if nested := [key for key, value in found.items() if not isinstance(value, _NUMBERS)]:
        raise ReadError(
            f"{nested[0]!r} in {path} is not a tensor. Save a flat list or dict of them."
        )
    return {str(key): as_array(value) for key, value in found.items()}


def _listed_arrays(path: Path) -> dict[str, Array]:
    """Golden values, as bytes. Raw files say nothing of themselves, so `raw_values` reads them."""
    lines = list(listed_files(path))
    if len(lines) != 1:
        raise ReadError(f"{path} has {len(lines)} lines. List the files of one batch on one line.")
    return {name: _read(file, *_READERS[".raw"]) for name, file in lines[0].items()}


def _read(path: Path, read: Callable[[Path], Any], cure: str) -> Any:
    try:
        return read(path)
    except ImportError as error:
        library = str(error.name).partition(".")[0]
        raise ReadError(f"Reading {path} needs a library: pip install {library}") from error
    except Exception as error:  # each library has its own errors for a damaged file
        cause = (
            getattr(error, "strerror", None)
            or "it is damaged or of another format, or holds more than numbers"
        )
        if refused := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
            cause = f"it holds an object of {refused[1]}, and loading that could run any code"
        raise ReadError(f"Cannot read {path}: {cause}. {cure}") from error


def _numpy_file(path: Path) -> dict[str, Array]:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    # numpy's files keep no more of bfloat16 than that it is two bytes wide.
    return {
        key: widened(a.view(numpy_dtype("bfloat16") or a.dtype)) if a.dtype == "V2" else a
        for key, a in arrays.items()
    }


_READERS: Mapping[str, tuple[Callable[[Path], Any], str]] = {
    **dict.fromkeys(
        (".pt", ".pth"),
        (
            partial(torch.load, map_location="cpu", weights_only=True),
            "Save plain tensors with torch.save, and a tokenizer's output as dict(output).",
        ),
    ),
    ".safetensors": (
        lambda path: import_module("safetensors.torch").load_file(path),
        "Save it again.",
    ),
    ".raw": (
        lambda path: np.frombuffer(path.read_bytes(), np.uint8),
        "Write it with ndarray.tofile.",
    ),
}


def write_arrays(path: Path, values: Mapping[str, Any]) -> None:
    arrays = {name: as_array(value) for name, value in values.items() if value is not None}
    if path.suffix.lower() == ".npy":
        if len(arrays) != 1:
            raise OptionError(f"{path} can hold one array, but there are {len(arrays)}. Use .npz.")
        (array,) = arrays.values()
        with replacing(path) as draft, draft.open("wb") as file:
            np.save(file, array, allow_pickle=False)
        return
    # `numpy.savez` would take a tensor called `file` for its own argument.
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)


def require_writable(path: Path) -> None:
    """An `.npz` under the name of another format that we read would not open again."""
    if path.suffix.lower() in _READERS or is_list(path):
        raise OptionError(f"Values are saved as .npz or .npy, not as {path.suffix}. Rename {path}.")


def as_array(value: Any) -> Array:
    """numpy's files know neither bfloat16 nor float8, so these become float32."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    array = array_of(value)
    if array is None or numpy_dtype(torch_name(value.dtype)) is None:
        return as_array(value.dequantize() if value.layout == torch.strided else value.to_dense())
    return array if value.dtype == torch.float16 else widened(array)


def by_position(arrays: Mapping[str, _Item], names: list[str]) -> dict[str, _Item]:
    """`numpy.savez` calls its unnamed arguments `arr_0`, `arr_1` and so on."""
    places = {key: int(key[4:]) for key in arrays if re.fullmatch(r"arr_[0-9]{1,6}", key)}
    renamed = {key: names[place] for key, place in places.items() if place < len(names)}
    return {renamed.get(key, key): array for key, array in arrays.items()}


def batches_in(path: Path, signature: Signature) -> Iterator[Inputs]:
    """One batch, or several if every array has one more axis in front than its input."""
    free = [name for name in signature.inputs if name not in signature.fixed]
    if is_raw(path):
        for files in listed_files(path) if is_list(path) else [{"arr_0": path}]:
            if len(files) > len(signature.inputs):
                raise ReadError(
                    f"A line of {path} has {len(files)} files, but the model takes {signature}. "
                    "Give each batch a line of its own."
                )
            named = by_position(files, free)
            yield {name: _raw(file, name, signature) for name, file in named.items()}
        return
    found = _loaded(path)
    match found:
        case tuple((tuple() as args, dict() as kwargs)):
            # This is the form of a program's `example_inputs`.
            yield by_position(_named(args, path) | _named(kwargs, path), free)
            return
    if isinstance(found, list) and found and all(isinstance(x, Mapping | tuple) for x in found):
        yield from (by_position(_named(batch, path), free) for batch in found)
        return
    arrays = signature.with_lost_name(by_position(_named(found, path), free))
    shapes = {name: signature.inputs[name].shape for name in arrays if name in signature.inputs}
    is_stacked = all(s is not None and arrays[n].ndim == len(s) + 1 for n, s in shapes.items())
    if not (shapes and is_stacked):
        yield arrays
        return
    labels = None if LABELS in shapes else arrays.get(LABELS)
    arrays = {name: arrays[name] for name in shapes}
    if len({len(array) for array in arrays.values()}) > 1:
        counts = ", ".join(f"{name} has {len(array)}" for name, array in arrays.items())
        raise ReadError(f"The arrays in {path} must stack equally many batches, but {counts}.")
    batches = [
        dict(zip(arrays, batch, strict=True)) for batch in zip(*arrays.values(), strict=True)
    ]
    if batches and labels is not None and labels.ndim:
        # Labels may be stacked too, or run on. Those of any other length fit no batch.
        for batch, own in zip(batches, np.array_split(labels, len(batches)), strict=True):
            batch[LABELS] = own
    yield from batches


def _raw(path: Path, name: str, signature: Signature) -> Array:
    """Bare numbers, with the input's dtype and shape. One dynamic size follows from the rest."""
    if name not in signature.inputs:
        raise OptionError(f"No input is called {name!r}. The model takes {signature}.")
    tensor = signature.bound({}).tensor[signature.inputs[name].id]
    shape = [size if isinstance(size, int) else -1 for size in tensor.shape or ()]
    try:
        values = raw_values(path.read_bytes(), tensor).reshape(shape)
    except ValueError:
        raise ReadError(
            f"The {path.stat().st_size:,} bytes of {path} do not make input {name}, which is "
            f"{type_text(tensor)}. Write that dtype, and bind dynamic sizes with --shape."
        ) from None
    if -1 in shape and _are_halves_of_doubles(values):
        raise ReadError(
            f"{path} seems to hold float64, but input {name} is {type_text(tensor)}. Write that "
            "dtype. If it is right as it is, bind the input's sizes with --shape."
        )
    return values


def _are_halves_of_doubles(values: Array) -> bool:
    """Read as float32, every other value is a double's last digits: zero, or of any size at all."""
    if values.dtype != np.float32 or values.size % 2:
        return False
    last, first = abs(values.reshape(-1, 2).T)
    is_noise = not last.any() or not (last < _LARGEST_LIKELY).all()
    return bool(is_noise and first.any() and (first < _LARGEST_LIKELY).all())


def is_raw(path: Path) -> bool:
    return is_list(path) or path.suffix.lower() == ".raw"


def raw_values(data: bytes, tensor: Tensor) -> Array:
    """ExecuTorch's runner uses a tensor's own dtype, and qnn-net-run float32 for any."""
    dtype = numpy_dtype(tensor.dtype or "")
    count = element_count(tensor.shape)
    if dtype is None or len(data) % 4 or (dtype.itemsize != 4 and len(data) != 4 * (count or 0)):
        return np.frombuffer(data, dtype)
    floats = np.frombuffer(data, np.float32)
    if dtype.kind not in "biu":
        return floats
    # Read as floats, small integers are tiny fractions, and negative ones are NaN.
    with np.errstate(invalid="ignore"):
        is_whole = bool((floats % 1 == 0).all() and (abs(floats) <= 1 << 24).all())
    return floats.astype(dtype) if is_whole else np.frombuffer(data, dtype)
