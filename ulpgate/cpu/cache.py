"""Machine code kept on disk, so that a new process need not compile the scorer again."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_MOST_FILES = 1024
_DIGEST_BYTES = 32


def cached(description: str, compile: Callable[[], bytes], suffix: str = ".o") -> bytes:
    """`description` is all that the code depends on. A cache that cannot be used is passed over.

    Each suffix has its own limit, so that many quick compiles do not evict a slow one.
    """
    key, folder = hashlib.sha256(description.encode()).digest(), _private_folder()
    if folder is None:
        return compile()
    path = folder / f"{key.hex()}{suffix}"
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == hashlib.sha256(key + stored[_DIGEST_BYTES:]).digest():
            os.utime(path)
            return stored[_DIGEST_BYTES:]
    code = compile()
    with suppress(OSError):
        with tempfile.NamedTemporaryFile(dir=folder, suffix=suffix, delete=False) as file:
            file.write(hashlib.sha256(key + code).digest() + code)
        os.replace(file.name, path)
        if len(files := list(folder.glob(f"*{suffix}"))) > _MOST_FILES:
            for oldest in sorted(files, key=os.path.getmtime)[: _MOST_FILES // 4]:
                oldest.unlink()
    return code


def _private_folder() -> Path | None:
    """What is read from it is run, so nobody else may be able to write there."""
    with suppress(OSError, RuntimeError):
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(base, "ulpgate", "kernels")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        facts = folder.stat()
        if facts.st_uid == os.getuid() and not facts.st_mode & 0o077:
            return folder
    return None
