"""The members of an archive, checked before they are trusted, and its tensors as lazy values."""

import contextlib
import enum
import io
import logging
import math
import mmap
import os
import struct
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import BinaryIO

import numpy as np
from msgspec.structs import replace

from torchgraphviz.errors import ReadError, TorchGraphvizWarning
from torchgraphviz.ir import Array, Values
from torchgraphviz.ir.dtypes import numpy_dtype
from torchgraphviz.ir.tensor import Subclass
from torchgraphviz.readers.limits import DamageError
from torchgraphviz.readers.pt2.schema import DTYPES, STRIDED, Payload, SymInt, named

CURE = "Copy or download it again, or save it again with torch.export.save."
MAX_INFLATED_BYTES = 512 << 20
MAX_EXPANSION = 300

_SMALLEST_MAPPED = 1 << 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")
MAX_BROADCAST_ELEMENTS = 1 << 24
_KEPT_UNPICKLED_BYTES = 8 << 20


class ChangedError(ReadError):
    """The file is no longer the one whose directory was read."""


class Zip:
    """Holds no file open, so a graph neither locks its archive nor uses up descriptors."""

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path = path
        self._absolute = os.path.abspath(path)
        self._identity = _identity(file)
        self._verified: set[str] = set()
        try:
            with zipfile.ZipFile(file) as opened:
                self.members = {info.filename: info for info in opened.infolist()}
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError, struct.error):
            raise ReadError(f"{path} is a truncated or damaged archive. {CURE}") from None

    def member(self, name: str) -> zipfile.ZipInfo:
        if name not in self.members:
            raise ReadError(f"{self.path} is damaged: it lacks {name!r}. {CURE}")
        return self.members[name]

    def is_compressed(self, name: str) -> bool:
        return self.members[name].compress_type != zipfile.ZIP_STORED

    def is_mapped(self, name: str) -> bool:
        return not self.is_compressed(name) and self.members[name].file_size >= _SMALLEST_MAPPED

    def read(self, name: str) -> bytes:
        info = self.member(name)
        if self.is_compressed(name) and info.file_size > MAX_INFLATED_BYTES:
            raise ReadError(
                f"{name} in {self.path} expands past the limit of {MAX_INFLATED_BYTES >> 20} MB. "
                "Use the uncompressed archive that torch.export.save writes."
            )
        with self._opened_at(info) as file:
            data = file.read(info.compress_size)
        if self.is_compressed(name):
            try:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, info.file_size + 1)
            except zlib.error:
                raise self._damaged(name) from None
        if name not in self._verified:
            self._verify(info, len(data), zlib.crc32(data))
        return data

    def view(self, name: str, checks_sum: bool = True) -> bytes | memoryview:
        """The member's bytes. A large one is mapped for as long as the result is kept."""
        if not self.is_mapped(name):
            return self.read(name)
        info = self.members[name]
        with self._opened_at(info) as file:
            start = file.tell()
            if info.compress_size != info.file_size:
                raise self._damaged(name)
            if checks_sum and name not in self._verified:
                checksum = 0
                for left in range(info.file_size if info.CRC else 0, 0, -_SMALLEST_MAPPED):
                    checksum = zlib.crc32(file.read(min(left, _SMALLEST_MAPPED)), checksum)
                self._verify(info, info.compress_size, checksum)
            lead = start % mmap.ALLOCATIONGRANULARITY
            length = lead + info.file_size
            offset = start - lead
            mapped = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=offset)
        return memoryview(mapped)[lead:]

    @contextlib.contextmanager
    def _opened_at(self, info: zipfile.ZipInfo) -> Iterator[BinaryIO]:
        if info.flag_bits & 1 or info.compress_type not in (0, zipfile.ZIP_DEFLATED):
            raise ReadError(
                f"{self.path} is encrypted, or compressed by another method than deflate. "
                "Use the archive as torch.export.save wrote it."
            )
        try:
            with open(self._absolute, "rb") as file:
                if _identity(file) != self._identity:
                    raise ChangedError(f"{self.path} has changed since it was read. Read it again.")
                size = self._identity[0]
                if not 0 <= info.header_offset <= size - _LOCAL_HEADER.size:
                    raise self._damaged(info.filename)
                file.seek(info.header_offset)
                magic, *lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
                start = file.seek(sum(lengths), os.SEEK_CUR)
                if magic != b"PK\x03\x04" or start + info.compress_size > size:
                    raise self._damaged(info.filename)
                yield file
        except OSError as error:
            raise ChangedError(
                f"{self.path} can no longer be read: {error.strerror}. Keep it in place for as "
                "long as its graph is in use."
            ) from error

    def _verify(self, info: zipfile.ZipInfo, size: int, checksum: int) -> None:
        # torch writes 0 when it is told not to compute checksums.
        if size != info.file_size or info.CRC not in (0, checksum):
            raise self._damaged(info.filename)
        self._verified.add(info.filename)

    def _damaged(self, name: str) -> ReadError:
        return ReadError(f"{self.path} is damaged: {name!r} fails its checksum. {CURE}")


def _identity(file: BinaryIO) -> tuple[int, int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ino


class Weights:
    def __init__(self, archive: Zip) -> None:
        self._archive = archive
        self._warned: set[str] = set()
        self._pickled_bytes = 0
        # A weight is often asked for several times in a row.
        self._inflated = lru_cache(maxsize=2)(archive.read)
        self._unpickled = lru_cache(maxsize=1)(self._unpickle)

    def values(self, key: str, folder: str, entry: Payload) -> Values | None:
        member = folder + entry.path_name
        meta = entry.tensor_meta
        if meta is None:  # a custom object
            return None
        if member not in self._archive.members:
            raise ReadError(f"{self._archive.path} lacks the data of {key!r}. {CURE}")
        if entry.use_pickle:
            return self._pickled(member)
        stored = self._archive.members[member].file_size
        dtype = numpy_dtype(named(DTYPES, meta.dtype, "dtype"))
        # Fake and meta tensors are saved as no bytes, which torch itself loads as zeros.
        if dtype is None or not stored or meta.layout != STRIDED:
            return Values()
        shape, strides = _numbers(meta.sizes), _numbers(meta.strides)
        (offset,) = _numbers([meta.storage_offset])
        if len(shape) != len(strides):
            raise DamageError(f"{key!r} does not have a stride for each axis")
        if 0 in shape:
            return Values(lambda: np.empty(0, dtype))
        last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if (last + 1) * dtype.itemsize > stored:
            raise ReadError(f"{self._archive.path} holds too little data for {key!r}. {CURE}")
        if math.prod(shape) > max(stored, MAX_BROADCAST_ELEMENTS):
            self._warn(
                f"{key} repeats its data past {MAX_BROADCAST_ELEMENTS:,} elements: not read."
            )
            return Values()
        steps = [
            step * dtype.itemsize if n > 1 else 0 for n, step in zip(shape, strides, strict=True)
        ]
        fetch = self._inflated if self._archive.is_compressed(member) else self._archive.view

        def array(data: bytes | memoryview) -> Array:
            return np.ndarray(shape, dtype, data, offset * dtype.itemsize, steps)

        load = partial(self._if_unchanged, lambda: array(fetch(member)))
        if not self._archive.is_mapped(member):
            return Values(load)
        peek = partial(self._if_unchanged, lambda: array(self._archive.view(member, False)))
        return Values(load, is_mapped=True, peek=peek)

    def pickled_together(self, data: bytes) -> Callable[[str], Values | None]:
        """Looks up the tensors of a pickled state dict. One that it does not hold gives None."""
        tensors = self._loaded(data) if data else {}
        if not isinstance(tensors, dict):
            return lambda key: Values()
        return tensors.get

    def _if_unchanged(self, load: Callable[[], Array | None]) -> Array | None:
        try:
            return load()
        except ChangedError as error:
            self._warn(f"Weights are left unread. {error}")
            return None

    def _pickled(self, member: str) -> Values:
        values = self._unpickled(member)
        self._pickled_bytes += self._archive.members[member].file_size
        is_kept = self._pickled_bytes <= _KEPT_UNPICKLED_BYTES
        return values if is_kept else self._deferred(values, member, ())

    def _deferred(self, values: Values, member: str, path: tuple[str, ...]) -> Values:
        """The same values without their memory, to be unpickled again when asked for."""
        if values.subclass:
            inner = values.subclass.parts.items()
            parts = {name: self._deferred(part, member, (*path, name)) for name, part in inner}
            return Values(subclass=replace(values.subclass, parts=parts))

        def load() -> Array | None:
            found = self._unpickled(member)
            for name in path:
                found = found.subclass.parts[name] if found.subclass else found
            return found.load()

        return Values(partial(self._if_unchanged, load))

    def _unpickle(self, member: str) -> Values:
        values = self._loaded(self._archive.read(member))
        return values if isinstance(values, Values) else Values(subclass=Subclass("pickled tensor"))

    def _loaded(self, data: bytes) -> Values | dict[str, Values] | None:
        """The one place where reading a file imports torch."""
        try:
            with _quietly():
                import torch

                from torchgraphviz.readers.fx_types import values_of

                if b"torchao" in data:
                    with contextlib.suppress(ImportError):
                        import torchao  # noqa: F401  (declares its tensor classes safe to load)
                with torch.serialization.safe_globals([(_enum_member, "builtins.getattr")]):
                    loaded = torch.load(io.BytesIO(data), "cpu", weights_only=True)
                if not isinstance(loaded, dict):
                    return values_of(loaded)
                return {key: values_of(t) for key, t in loaded.items() if torch.is_tensor(t)}
        except ImportError:
            cause = "torch is not installed"
        except Exception:  # the unpickler and the classes that it builds raise what they like
            cause = "torch.load(weights_only=True) refuses them"
        self._warn(
            f"{self._archive.path} has pickled weights whose scales are unreadable, because "
            f"{cause}. Install the torch and torchao that wrote it, or call "
            "run_decompositions({}) and save it with torch.export.save of torch 2.9 or later."
        )
        return None

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, TorchGraphvizWarning, stacklevel=2)


def _enum_member(owner: object, name: str) -> object:
    """Early releases of Python 3.11 pickle it with `getattr`, which is unsafe on anything else."""
    if not isinstance(owner, enum.EnumMeta):
        raise TypeError(f"{type(owner).__name__} is not an enum")
    return owner.__members__[name]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """torchao logs each GPU kernel that it cannot load, which has no bearing on reading."""
    previous = logging.root.manager.disable
    logging.disable(max(previous, logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)


def _numbers(sizes: list[SymInt]) -> list[int]:
    numbers = [size.as_int for size in sizes if size.as_int is not None and size.as_int >= 0]
    if len(numbers) < len(sizes):
        raise DamageError("a stored tensor has a size or stride out of range")
    return numbers
