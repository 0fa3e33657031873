"""A request from the layers that a user writes: defaults, a request file, and flags or a check.

These may name files on this machine, so nothing that came over a network is ever passed here.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ulpgate.approximations.numbers.formats import Array
from ulpgate.io.files import read_request_file, read_text
from ulpgate.io.includes import folders_of, with_headers
from ulpgate.io.tensors import load_tensor
from ulpgate.schema.errors import RequestError
from ulpgate.schema.fields import CODE_FIELDS
from ulpgate.schema.request import ROLES

TENSOR_FILE = re.compile(r"(.+?\.(?:npy|npz|safetensors))(?::(.+))?", re.IGNORECASE)
_CODE_FILE = re.compile(r"(.+\.(c|h|cu|cuh|ptx|py))(?:::?([^\W\d].*))?", re.IGNORECASE)
_FIELD_OF_SUFFIX = {"c": "c", "h": "c", "cu": "cuda", "cuh": "cuda", "ptx": "ptx", "py": "function"}
_REPLACES = {
    "ranges": ("points", "tensors", "origins"),
    "points": ("ranges", "origins"),
    "tensors": ("ranges",),
}
_FILE_KEYS = {"file": None, "c_file": "c", "cuda_file": "cuda", "ptx_file": "ptx"}


def load_request(
    own: dict[str, Any],
    defaults: dict[str, Any] | None = None,
    folder: Path = Path(),
    is_local: bool = True,
    by_variable: Sequence[str] = (),
) -> dict[str, Any]:
    """`own` fields over those of their `file` over `defaults`, with every file read.

    Paths start at `folder`; in a request file they may also start at its own folder. A Python
    function is refused unless the request `is_local`. The fields named in `by_variable` are
    overridden one variable at a time. Raises `RequestError`.
    """
    layers = [(defaults or {}, [folder]), (own, [folder])]
    if file := (layers[0][0] | own).get("file"):
        path = _found(str(file), [folder])
        layers.insert(1, (read_request_file(path), [folder, path.parent]))
    fields: dict[str, Any] = {}
    folders: dict[str, list[Path]] = {}
    for layer, starts in layers:
        replaced = {other for name in layer if layer[name] for other in _REPLACES.get(name, ())}
        merged = {
            name: fields[name] | layer[name]
            for name in by_variable
            if isinstance(fields.get(name), dict) and isinstance(layer.get(name), dict)
        }
        fields = {name: fields[name] for name in fields if name not in replaced} | layer | merged
        folders |= dict.fromkeys(layer, starts)
    fields.pop("file", None)
    include = _include_folders(fields.pop("include", []), folders.get("include", []))
    for role in ROLES:
        if role in fields:
            fields[role] = _with_code(role, fields[role], folders[role], include, is_local)
    if "tensors" in fields:
        tensors, points = fields.pop("tensors"), fields.get("points", {})
        if not isinstance(tensors, dict) or not isinstance(points, dict):
            raise RequestError("tensors", 'expected variables and files, as in { x = "x.npy" }')
        for name in tensors.keys() & points.keys():
            raise RequestError(f"tensors.{name}", "this variable has `points` as well")
        fields["points"] = points | {
            name: read_tensor(f"tensors.{name}", given, folders["tensors"])
            for name, given in tensors.items()
        }
        fields["origins"] = {name: _origin(given) for name, given in tensors.items()}
    return fields


def _found(name: str, folders: Sequence[Path]) -> Path:
    paths = [folder / os.path.expanduser(name) for folder in folders]
    found = {path.resolve(): path for path in paths if os.path.exists(path)}
    if len(found) > 1:
        raise RequestError("file", f"'{name}' may be {paths[0]} or {paths[1]}; rename one")
    return next(iter(found.values()), paths[-1])


def _origin(given: str | dict[str, str]) -> str:
    return given if isinstance(given, str) else f"{given['file']}:{given['name']}"


def _include_folders(given: Any, folders: Sequence[Path]) -> tuple[Path, ...]:
    listed = given if isinstance(given, list | tuple) else [given]
    return folders_of([_found(str(name), folders) for name in listed])


def read_tensor(field: str, given: Any, folders: Sequence[Path] = (Path(),)) -> Array:
    """From "x.npy", "model.safetensors:layer.0" or a table. Raises `RequestError`."""
    try:
        match given:
            case str():
                named = TENSOR_FILE.fullmatch(given)
                file, name = named.groups() if named else (given, None)
                return load_tensor(_found(file, folders), name)
            case {"file": str(file), "name": str(name)} if len(given) == 2:
                return load_tensor(_found(file, folders), name)
        raise ValueError('expected "x.npy" or { file = "model.safetensors", name = "layer.0" }')
    except ValueError as error:
        raise RequestError(field, str(error)) from None


def _is_path(text: str, folders: Sequence[Path]) -> bool:
    """A formula may end as a file's name does: `x*self.c`."""
    named = _CODE_FILE.fullmatch(text.strip())
    if named and re.search(r"[*+(=#]", named[1]):
        return os.path.exists(_found(named[1], folders))
    return bool(named)


def _with_code(
    role: str, side: Any, folders: Sequence[Path], include: Sequence[Path], is_local: bool
) -> Any:
    if isinstance(side, str) and _is_path(side, folders):
        side = {"file": side}
    if not isinstance(side, dict):
        return side
    if isinstance(side.get("function"), str):
        side = {"file" if key == "function" else key: value for key, value in side.items()}
    if not (keys := [key for key in side if key in _FILE_KEYS]):
        return side
    if len(keys) > 1 or any(name in side for name in CODE_FIELDS):
        raise RequestError(f"{role}.{keys[0]}", "give one file, or the code itself, and not both")
    rest, text = dict(side), str(side[keys[0]]).strip()
    del rest[keys[0]]

    def with_source(field: str, path: Path) -> dict[str, Any]:
        code = {field: read_text(path, role)}
        if field == "cuda":
            own = _include_folders(rest.pop("include", []), folders)
            code |= with_headers(path, [*own, *include])
        return code | rest

    if field := _FILE_KEYS[keys[0]]:
        return with_source(field, _found(text, folders))
    if not (named := _CODE_FILE.fullmatch(text)):
        cause = f"expected a .c, .cu or .ptx file, or FILE.py:NAME, and not '{text[:100]}'"
        raise RequestError(role, cause)
    path, field, name = _found(named[1], folders), _FIELD_OF_SUFFIX[named[2].lower()], named[3]
    if field == "function":
        if not is_local:
            raise RequestError(role, "a Python function runs only here; leave out --server")
        from ulpgate.programs.files import load_function  # slow to load

        return {field: load_function(role, path, name), **rest}
    if name:
        cause = f"only a .py file takes ':{name[:100]}'; a kernel's name goes in `launch`"
        raise RequestError(role, cause)
    return with_source(field, path)
