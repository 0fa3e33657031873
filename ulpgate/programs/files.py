"""The function or module that `FILE.py:NAME` names."""

import hashlib
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from ulpgate.approximations.errors import suggestion
from ulpgate.programs.calling import call
from ulpgate.programs.python import has_real_gpu
from ulpgate.programs.simulation import simulated_gpu
from ulpgate.schema.errors import RequestError


def on_a_device(arch: str) -> AbstractContextManager[Any]:
    """A real one, if there is one."""
    return nullcontext() if has_real_gpu() else simulated_gpu(arch)


def load_module(field: str, path: Path, arch: str = "sm_90", job: str = "") -> ModuleType:
    """Runs the file on a device, once for each text and `job`. Raises `RequestError`."""
    if not path.is_file():
        raise RequestError(field, f"{path}: No such file")
    try:
        with on_a_device(arch):
            return call(_imported, path.resolve(), job)
    except (Exception, SystemExit) as error:  # an exit with 0 would pass for a verdict
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
        where = f", line {lines[-1]}," if lines else ""
        raise RequestError(field, f"{path}{where} raised {type(error).__name__}: {error}") from None


def load_function(field: str, path: Path, name: str | None) -> Callable[..., Any]:
    """A class is made with no arguments. Raises `RequestError`."""
    found = member(field, path, load_module(field, path), name)
    try:
        function: Callable[..., Any] = found() if isinstance(found, type) else found
    except Exception as error:
        cause = f"{name}() raised {type(error).__name__}: {error}"
        raise RequestError(field, f"{cause}; make an instance in {path} and name that") from None
    return function


def member(field: str, path: Path, module: ModuleType, name: str | None) -> Any:
    """A function or a class of a file."""
    try:
        found = attrgetter(name or "")(module)
    except AttributeError:
        own = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        cause = f"{path} has no '{name}'" if name else f"write {path}:NAME"
        hint = suggestion(name or "", own) or f"; it defines {', '.join(own[:20]) or 'no function'}"
        raise RequestError(field, cause + hint) from None
    if not callable(found):
        raise RequestError(field, f"{path}:{name} is a {type(found).__name__}, not a function")
    return found


def _imported(path: Path, job: str) -> ModuleType:
    """As `python FILE` or, inside a package, `python -m` would find its imports.

    old/ops.py and new/ops.py must never be taken for each other, nor may the neighbours that they
    import: a candidate would be judged as its baseline. So the file gets a name of its own, and
    its neighbours are forgotten once it has run.
    """
    root = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
    packages = path.parent.relative_to(root).parts
    if packages and packages[0] in sys.modules and not _lies_in(root, packages[0]):
        raise ImportError(f"another copy of the package {packages[0]} is loaded already")
    text = path.read_bytes()
    digest = hashlib.sha256(bytes(path) + job.encode() + text).hexdigest()
    name = ".".join([*packages, f"{path.stem}_{digest[:8]}"])
    if name in sys.modules:
        return sys.modules[name]
    is_installed = root.name in ("site-packages", "dist-packages")
    loader = SourceFileLoader(name, str(path))
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, loader, origin=str(path)))
    module.__file__ = str(path)
    known = set(sys.modules)
    sys.path.insert(0, str(root))
    try:
        # Cached bytecode would miss an edit made within a second of the last.
        exec(loader.source_to_code(text, str(path)), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        added = set() if is_installed else set(sys.modules) - known
        for neighbour in [one for one in added if _lies_in(root, one)]:
            del sys.modules[neighbour]
        sys.path.remove(str(root))
    return module


def _lies_in(root: Path, name: str) -> bool:
    """Whether a module was found in `root` itself, and not in an environment that lies below it."""
    spec, top = getattr(sys.modules[name], "__spec__", None), name.partition(".")[0]
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(
        Path(place).is_relative_to(root / top) or Path(place) == root / f"{top}.py"
        for place in places
        if place
    )
