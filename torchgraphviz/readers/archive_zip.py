"""The members of a zip file, read or mapped one at a time and checked before they are trusted."""

import contextlib
import mmap
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from torchgraphviz.errors import ReadError

CURE = "Copy or download it again, or save it again with torch.export.save."
MAX_INFLATED_BYTES = 512 << 20
MAX_EXPANSION = 300

_SMALLEST_MAPPED = 1 << 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class ChangedError(ReadError):
    """The file is no longer the one whose directory was read."""


class Zip:
    """Holds no file open, so a graph neither locks its archive nor uses up descriptors."""

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path, self._absolute = path, os.path.abspath(path)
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

    def view(self, name: str) -> bytes | memoryview:
        """The member's bytes. A large one is mapped for as long as the result is kept."""
        if not self.is_mapped(name):
            return self.read(name)
        info = self.members[name]
        with self._opened_at(info) as file:
            start = file.tell()
            if name not in self._verified:
                checksum = 0
                for left in range(info.file_size if info.CRC else 0, 0, -_SMALLEST_MAPPED):
                    checksum = zlib.crc32(file.read(min(left, _SMALLEST_MAPPED)), checksum)
                self._verify(info, info.compress_size, checksum)
            lead = start % mmap.ALLOCATIONGRANULARITY
            length, offset = lead + info.file_size, start - lead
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
