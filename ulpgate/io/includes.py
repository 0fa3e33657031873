"""The headers of a user's own that a source file includes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ulpgate.schema.errors import RequestError

_INCLUDE = re.compile(r'(?:#[ \t]*include[ \t]*|__has_include\s*\(\s*)(?:"([^"\n]+)"|<([^>\n]+)>)')
_TOOLCHAIN_HEADERS = ("cuda_runtime.h", "ATen/ATen.h", "torch/all.h", "Python.h", "cub/cub.cuh")


def folders_of(include: str | os.PathLike[str] | Sequence[Any]) -> tuple[Path, ...]:
    listed = [include] if isinstance(include, str | os.PathLike) else include
    folders = tuple(Path(os.path.abspath(os.path.expanduser(folder))) for folder in listed)
    for folder in folders:
        if not os.path.isdir(folder):
            raise RequestError("include", f"{folder} is not a folder")
    return folders


def included_files(path: Path, include: Sequence[Path]) -> dict[Path, str]:
    """The text of `path`, and of all that it may include under any condition.

    The headers of CUDA and PyTorch are left out, even where `include` has their folders.
    """
    own = [at for at in include if not any((at / name).exists() for name in _TOOLCHAIN_HEADERS)]
    files: dict[Path, str] = {}
    pending = [path]
    while pending:
        if (file := Path(os.path.abspath(pending.pop()))) in files:
            continue
        try:
            files[file] = file.read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise RequestError("file", f"{file}: {error.strerror}") from None
        for quoted, bracketed in _INCLUDE.findall(files[file]):
            folders = [file.parent, *own] if quoted else own
            paths = (os.path.abspath(folder / (quoted or bracketed)) for folder in folders)
            pending += [Path(found) for found in paths if os.path.isfile(found)][:1]
    return files


def with_headers(path: Path, include: Sequence[Path]) -> dict[str, Any]:
    """A request's fields that carry a file's headers, so that it compiles alike anywhere."""
    main, *headers = files = included_files(path, include)
    if not headers and not include:
        return {}
    used = [at for at in include if any(header.is_relative_to(at) for header in headers)]
    root = os.path.commonpath([*used, *(file.parent for file in files)])
    return {
        "path": os.path.relpath(main, root),
        "headers": {os.path.relpath(header, root): files[header] for header in headers},
        "include": [os.path.relpath(folder, root) for folder in used],
    }
