"""The catalogue's TOML files, loaded as plain data."""

import tomllib
from pathlib import Path
from typing import Any

BUILT_IN = Path(__file__).parent


def read_file(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8-sig"))
