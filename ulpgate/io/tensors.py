"""Tensor files: .npy, .npz and .safetensors, memory-mapped. No pickle is ever loaded."""

import io
import json
import lzma
import math
import os
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from ulpgate.approximations.errors import suggestion
from ulpgate.approximations.numbers.formats import Array, numpy_type
from ulpgate.schema.arrays import check_real
from ulpgate.schema.numbers import counted

MAX_BYTES = 16 << 30  # of one tensor, unpacked
_MAX_HEADER = 100_000_000  # the safetensors format's own limit
_CHUNK = 1 << 20
_NEVER_PICKLES = "pickles are never loaded; save plain numbers, as .safetensors or .npy"
_SAFETENSORS_TYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8", "BOOL": "bool",
}  # fmt: skip


def load_tensor(path: Path, name: str | None = None, max_bytes: int = MAX_BYTES) -> Array:
    """One tensor, read-only. The file's first bytes say what kind it is, whatever it is called.

    Raises `ValueError` with the file's name and the cause.
    """

    def choose(names: Collection[str]) -> list[str]:
        return [_chosen(name, names)]

    with _naming(path), open(path, "rb") as file:
        (values,) = _Reader(file, choose, max_bytes).tensors().values()
        check_real(values.dtype)
        if not values.size:
            raise ValueError(f"the tensor is empty: its shape is {values.shape}")
        return values


def load_tensors(path: Path, max_bytes: int = MAX_BYTES) -> dict[str, Array]:
    """All of a file's tensors, masks and empty ones too. A .npy file's has the name "".

    `max_bytes` is for all together. Raises as `load_tensor` does.
    """
    with _naming(path), open(path, "rb") as file:
        return _Reader(file, list, max_bytes).tensors()


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"{Path(path).name}: {error.strerror or error}") from None
    except ValueError as error:
        raise ValueError(f"{Path(path).name}: {error}") from None


def _chosen(name: str | None, names: Collection[str]) -> str:
    if not names:
        raise ValueError("the file is empty: it holds no tensors")
    listing = ", ".join(sorted(names)[:20]) + (", ..." if len(names) > 20 else "")
    if name is None and len(names) > 1:
        raise ValueError(
            f"it holds {len(names)} tensors, so which is meant is ambiguous; name one of {listing}"
        )
    if name is not None and name not in names:
        if not listing:
            raise ValueError("a .npy file holds one tensor, which has no name; give none")
        hint = suggestion(name, names) or "."
        raise ValueError(f"no tensor is named '{name[:100]}'{hint} It holds {listing}")
    return next(iter(names)) if name is None else name


class _Reader:
    def __init__(
        self, file: IO[bytes], choose: Callable[[Collection[str]], list[str]], max_bytes: int
    ) -> None:
        self.file, self.choose, self.max_bytes = file, choose, max_bytes
        self.size, self.bytes_mapped = os.fstat(file.fileno()).st_size, 0

    def tensors(self) -> dict[str, Array]:
        start = self.file.read(9)
        self.file.seek(0)
        if not start:
            raise ValueError("the file is empty")
        if np.lib.format.MAGIC_PREFIX.startswith(start[:6]):
            return {name: self.npy(self.file, self.size) for name in self.choose([""])}
        if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return self.npz()
        if start[8:] == b"{":
            return self.safetensors()
        if start.startswith(b"\x80"):
            raise ValueError(f"this is a pickle, and {_NEVER_PICKLES}")
        raise ValueError("this is not a .npy, .npz or .safetensors file, or it is truncated")

    def check_size(self, size: int) -> None:
        if (total := self.bytes_mapped + size) > self.max_bytes:
            raise ValueError(
                f"the tensor is too large: {total:,} bytes is past the limit of {self.max_bytes:,}"
            )

    def mapped(
        self, file: IO[bytes], end: int, dtype: np.dtype[Any], shape: Any, fortran: bool = False
    ) -> Array:
        """The values from the file's position on, which must all lie before `end`."""
        if any(type(extent) is not int or extent < 0 for extent in shape):
            raise ValueError("the header is damaged: its shape is not a list of whole numbers")
        if dtype != np.bool_:
            check_real(dtype)
        start, size = file.tell(), math.prod(shape) * dtype.itemsize
        if not size:
            return np.empty(shape, dtype)
        if start + size > end:
            raise ValueError(
                f"the file is truncated: its header promises {size:,} bytes of values, "
                f"and {max(end - start, 0):,} are there"
            )
        self.check_size(size)
        self.bytes_mapped += size
        values: Array = np.memmap(file, dtype, "r", start, math.prod(shape))
        return values.reshape(shape, order="F" if fortran else "C")

    def npy(self, file: IO[bytes], end: int) -> Array:
        headers = np.lib.format
        try:
            is_first = headers.read_magic(file) == (1, 0)
            read = headers.read_array_header_1_0 if is_first else headers.read_array_header_2_0
            length = file.read(2 if is_first else 4)
            header = file.read(min(int.from_bytes(length, "little"), _CHUNK))
            # np.save calls e5m2 a float of one byte, which NumPy itself cannot read back.
            readable = header.replace(b"'descr': '<f1'", b"'descr': '|u1'")
            shape, fortran, dtype = read(io.BytesIO(length + readable))
        except (ValueError, TypeError, SyntaxError, TokenError, RecursionError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise ValueError(f"the header is truncated or damaged ({cause})") from None
        if dtype.hasobject:
            raise ValueError(f"it holds Python objects, and {_NEVER_PICKLES}")
        if readable != header:
            dtype = np.dtype(numpy_type("float8_e5m2"))
        # np.save has no name for bf16, and writes it as two bytes of no type.
        if dtype == np.dtype("V2"):
            dtype = np.dtype(numpy_type("bfloat16"))
        if dtype == np.dtype("V1"):
            raise ValueError("it does not say which 8-bit format it holds; use .safetensors")
        return self.mapped(file, end, dtype, shape, fortran)

    def npz(self) -> dict[str, Array]:
        try:
            with zipfile.ZipFile(self.file) as archive:
                if any(name.endswith(".pkl") for name in archive.namelist()):
                    raise ValueError(f"this is a PyTorch checkpoint, and {_NEVER_PICKLES}")
                # The directory has no checksum, and a damaged name or length would hide a tensor.
                for member in archive.infolist():
                    archive.open(member).close()
                    if b"PK\x01\x02" in member.extra + member.comment:
                        raise zipfile.BadZipFile("an entry of its directory runs into the next")
                names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
                return {name: self.member(archive, f"{name}.npy") for name in self.choose(names)}
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError) as error:
            raise ValueError(f"the archive is truncated or damaged ({error})") from None

    def member(self, archive: zipfile.ZipFile, name: str) -> Array:
        member = archive.getinfo(name)
        self.check_size(member.file_size)
        with archive.open(member) as packed:
            if member.compress_type == zipfile.ZIP_STORED:
                while packed.read(_CHUNK):  # zipfile checks the CRC at the member's end
                    pass
                return self.stored(member)
            # Unpacked to disk, so that it is mapped like the rest and memory stays small.
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(packed, unpacked, _CHUNK)
                end = unpacked.tell()
                unpacked.seek(0)
                return self.npy(unpacked, end)

    def stored(self, member: zipfile.ZipInfo) -> Array:
        # A member's data follows 26 bytes of header, two lengths, and the two fields they measure.
        self.file.seek(member.header_offset + 26)
        start = self.file.seek(sum(struct.unpack("<HH", self.file.read(4))), os.SEEK_CUR)
        return self.npy(self.file, min(start + member.file_size, self.size))

    def safetensors(self) -> dict[str, Array]:
        length = int.from_bytes(self.file.read(8), "little")
        if length > _MAX_HEADER:
            raise ValueError(f"the header is too large: the limit is {_MAX_HEADER:,} bytes")
        if 8 + length > self.size:
            raise ValueError("the file is truncated inside its header")
        try:
            header = json.loads(self.file.read(length))
        except (ValueError, RecursionError):
            raise ValueError("the header is damaged: it is not JSON") from None
        names = self.choose([name for name in header if name != "__metadata__"])
        arrays = {name: self.described(name, header[name], 8 + length) for name in names}
        # The format has no checksum, but its tensors must end where the file does.
        if spare := self.size - 8 - length - max(map(_end_of, header.values()), default=0):
            cause = f"has {counted(spare, 'byte')} in no tensor" if spare > 0 else "is truncated"
            raise ValueError(f"the file {cause}")
        return arrays

    def described(self, name: str, description: Any, data_start: int) -> Array:
        match description:
            case {"dtype": str(kind), "shape": list(shape), "data_offsets": [int(start), int(end)]}:
                if kind not in _SAFETENSORS_TYPES:
                    raise ValueError(f"'{name}' holds {kind[:20]} values, which are not supported")
                dtype = np.dtype(numpy_type(_SAFETENSORS_TYPES[kind]))
                whole = all(type(extent) is int for extent in shape)
                if whole and start >= 0 and end - start == math.prod(shape) * dtype.itemsize:
                    self.file.seek(min(data_start + start, self.size))
                    return self.mapped(self.file, self.size, dtype, shape)
        raise ValueError(f"the header is damaged: the type, shape and place of '{name}' disagree")


def _end_of(description: Any) -> int:
    match description:
        case {"data_offsets": [_, int(end)]}:
            return end
    return 0
