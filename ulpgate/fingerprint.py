"""Names this engine by its content, since a version number can stay the same across a fix."""

import hashlib
from functools import cache
from glob import glob
from pathlib import Path

VERSION = "0.3.0"
_SOURCE_SUFFIXES = {".py", ".toml", ".c", ".h", ".cu", ".cuh"}


@cache
def engine_fingerprint() -> str:
    """A digest of the sources that a result depends on, the same in a wheel and in a checkout."""
    package = Path(__file__).parent
    digest = hashlib.sha256()
    # Unlike `rglob`, this follows the links to approximations/ and gpu/.
    for name in sorted(glob("**", root_dir=package, recursive=True)):
        path = package / name
        if path.suffix in _SOURCE_SUFFIXES and not name.startswith("service/"):
            digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
