"""Compares programs that are in files: `FILE.py:NAME`, or KernelBench's form."""

import os
import re
import tempfile
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import chdir, contextmanager, nullcontext
from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ulpgate.programs.calling import call, described
from ulpgate.programs.files import load_module, member, on_a_device
from ulpgate.schema.comparison import CompareOptions, ComparisonReport
from ulpgate.schema.errors import RequestError
from ulpgate.tensors.arguments import Example
from ulpgate.tensors.comparison import Trial
from ulpgate.tensors.deadlines import deadline
from ulpgate.tensors.export import file_origin
from ulpgate.tensors.judge import Progress, comparing, judged, read_options
from ulpgate.tensors.preparation import MAX_ELEMENTS, Prepared, prepare
from ulpgate.tensors.sizes import Sizes, shapes_of
from ulpgate.tensors.trials import Recipe

_FACTORIES = {
    torch.rand, torch.randn, torch.randint, torch.empty, torch.zeros, torch.ones, torch.full,
    torch.normal, torch.eye, torch.arange, torch.randperm,
}  # fmt: skip
_IN_FLIGHT = 32
_running = threading.Lock()  # trials swap a module's weights, so a worker's threads take turns


class _File(NamedTuple):
    role: str
    path: str
    name: str | None
    text: bytes  # for a worker that does not share the disk


class _Job(NamedTuple):
    """All that a worker needs."""

    id: str  # so that it reads every file anew
    folder: Path
    files: tuple[_File, ...]
    options: str


def compare_files(
    baseline: str, candidate: str, reference: str | None = None, progress: Progress | None = None,
    executor: Executor | None = None, **options: Any,
) -> ComparisonReport:  # fmt: skip
    """The example is what `get_inputs()` gives. Trials go to `executor`, if there is one."""
    given = {"candidate": candidate, "baseline": baseline, "reference": reference}
    files = tuple(_file(role, str(text)) for role, text in given.items() if text is not None)
    settings = read_options(options)
    with comparing():
        prepared, origin = _prepared(files, settings)
        job = _Job(
            uuid.uuid4().hex, Path.cwd(), files, settings.model_dump_json(exclude_unset=True)
        )
        remote = partial(_judge_remotely, job)
        mapper = partial(_in_order, executor, remote) if executor else None
        report = judged(prepared, progress, mapper, origin)
    report.request |= {role: str(text) for role, text in given.items() if text is not None}
    return report


def _file(role: str, text: str) -> _File:
    if not (named := re.fullmatch(r"(.+\.py)(?:::?([^\W\d][\w.]*))?", text.strip(), re.IGNORECASE)):
        raise RequestError(role, f"expected FILE.py or FILE.py:NAME, and not '{text[:100]}'")
    try:
        return _File(role, named[1], named[2], Path(named[1]).read_bytes())
    except OSError as error:
        raise RequestError(role, f"{named[1]}: {error.strerror}") from None


def _prepared(
    files: tuple[_File, ...], options: CompareOptions, job: str = ""
) -> tuple[Prepared, str]:
    """Also an expression that makes the candidate."""
    paths, modules = {one.role: one.path for one in files}, {}
    for role, path in paths.items():
        with _seeded(role, options):
            modules[role] = load_module(role, Path(path), options.arch, job)

    def maker(name: str) -> tuple[str, Callable[[], Any]] | None:
        roles = (role for role in ("baseline", "candidate") if hasattr(modules[role], name))
        return next(((role, getattr(modules[role], name)) for role in roles), None)

    def seeded(role: str, make: Callable[[], Any], mode: Any = None) -> Any:
        with _seeded(role, options), on_a_device(options.arch):
            try:
                with mode or nullcontext():
                    return call(make)
            except (Exception, SystemExit) as error:
                name = getattr(getattr(make, "func", make), "__name__", "it")
                raise RequestError(
                    role, f"`{name}` of {paths[role]} raised {described(error)}"
                ) from error

    if not (inputs := maker("get_inputs")):
        raise RequestError(
            "baseline",
            f"{paths['baseline']} must define `get_inputs()`, which gives the example's arguments",
        )
    initial, functions, origin = maker("get_init_inputs"), {}, ""
    for file in files:
        name = file.name or _default_name(file.role, modules[file.role])
        found = member(file.role, Path(file.path), modules[file.role], name)
        expression = file_origin(file.path, (name or "").partition(".")[0])
        if isinstance(found, type):
            found = seeded(file.role, partial(found, *(seeded(*initial) if initial else ())))
            arguments = f"*{file_origin(paths[initial[0]], 'get_init_inputs')}()" if initial else ""
            expression += f"({arguments})"
        functions[file.role], origin = found, origin or expression
    try:
        return prepare(
            functions, seeded(*inputs, _Factories({}, MAX_ELEMENTS)), None, options
        ), origin
    except _TooLarge:
        args = seeded(*inputs, _Factories({}, 0, is_meta=True))
    shapes = shapes_of(Example.of(args, None, list(functions.values())).values)

    def remake(sizes: Sizes) -> Any:
        new = {shapes[name][axis]: size for (name, axis), size in sizes if name in shapes}
        try:
            return seeded(*inputs, _Factories(new, MAX_ELEMENTS))
        except _TooLarge:
            raise RequestError("args", "the example is too large") from None

    return prepare(functions, args, None, options, remake), origin


@contextmanager
def _seeded(role: str, options: CompareOptions) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), deadline(role, options.timeout):
        torch.manual_seed(options.seed)
        yield


def _default_name(role: str, module: ModuleType) -> str | None:
    """KernelBench's, or the only function or module that the file defines."""
    own = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__
        and name not in ("get_inputs", "get_init_inputs")
        and (
            isinstance(value, type(_file))
            or (isinstance(value, type) and hasattr(value, "forward"))
        )
    ]
    usual = "ModelNew" if role == "candidate" else "Model"
    return usual if hasattr(module, usual) else own[0] if len(own) == 1 else None


class _TooLarge(BaseException):
    """It passes through the handlers of `get_inputs`."""


class _Factories(TorchFunctionMode):  # type: ignore[misc]
    """Makes an example at other sizes, or with no values, without making it at its own first."""

    def __init__(self, sizes: dict[int, int], most: int, is_meta: bool = False) -> None:
        super().__init__()
        self._sizes, self._most, self._is_meta = sizes, most, is_meta

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if self._is_meta and function in (torch.Tensor.cuda, torch.Tensor.to):
            dtypes = [one for one in (*args, *keywords.values()) if isinstance(one, torch.dtype)]
            return args[0].to(*dtypes) if dtypes else args[0]
        if function not in _FACTORIES:
            return function(*args, **keywords)
        if self._is_meta:
            return function(*args, **keywords | {"device": "meta"})
        args = [self._resized(arg) for arg in args]
        keywords = keywords | {
            key: self._resized(keywords[key]) for key in keywords.keys() & {"size", "high"}
        }
        self._most -= function(*args, **keywords | {"device": "meta"}).numel()
        if self._most < 0:
            raise _TooLarge
        return function(*args, **keywords)

    def _resized(self, given: Any) -> Any:
        """A `Size` comes from a tensor that was made already."""
        if type(given) in (tuple, list):
            return tuple(map(self._resized, given))
        return self._sizes.get(given, given) if type(given) is int else given


def _in_order(
    executor: Executor, judge: Callable[[Recipe], Trial], recipes: Iterable[Recipe]
) -> Iterator[Trial]:
    waiting: deque[Future[Trial]] = deque()
    try:
        for recipe in recipes:
            waiting.append(executor.submit(judge, recipe))
            if len(waiting) >= _IN_FLIGHT:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()


def _judge_remotely(job: _Job, recipe: Recipe) -> Trial:
    with _running, comparing(), chdir(job.folder) if job.folder.is_dir() else nullcontext():
        return _prepared_remotely(job)[0].comparison.judge(recipe)


@lru_cache(maxsize=2)
def _prepared_remotely(job: _Job) -> tuple[Prepared, Any]:
    """Seeds make the same example and weights as the client has. The folder lasts as they do."""
    folder, own = tempfile.TemporaryDirectory(prefix="ulpgate-"), []
    for file in job.files:
        path = Path(os.path.normpath(job.folder / file.path))
        if not path.is_file() or path.read_bytes() != file.text:
            path = Path(folder.name, *path.parts[1:])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(file.text)
        own.append(file._replace(path=str(path)))
    return _prepared(tuple(own), CompareOptions.model_validate_json(job.options), job.id)[0], folder
