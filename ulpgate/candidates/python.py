"""A Python function as candidate or baseline. One that takes PyTorch's tensors is also traced."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Self

import numpy as np

from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.numbers.formats import FORMATS
from ulpgate.approximations.semantics.lowering import lower
from ulpgate.candidates.batches import CodeError, RefusalError, taken
from ulpgate.candidates.called import NO_TRACE, called, refusing
from ulpgate.candidates.calls import Caller, with_library
from ulpgate.candidates.conformance import usual_sizes
from ulpgate.candidates.planned import Interface, Planned
from ulpgate.candidates.signatures import default_variables, match_arguments, parameters_of
from ulpgate.inputs.points import row_lengths
from ulpgate.programs.device import SimulatedGpu
from ulpgate.programs.python import PythonProgram
from ulpgate.programs.simulation import arch_number
from ulpgate.schema.arrays import as_numpy
from ulpgate.schema.errors import RequestError
from ulpgate.schema.implementation import Implementation, function_name
from ulpgate.schema.request import Request
from ulpgate.sweep.blocks import Columns, size_of
from ulpgate.sweep.case import Case
from ulpgate.sweep.protocols import Candidate

_OPTIONS = {"function", "multiple_of", "device"}
_WEIGHT_NAMES = {"w", "weight", "weights", "gamma", "g", "scale", "b", "bias", "beta"}
_TRACED = "The candidate ran as it is; causes come from a trace of PyTorch's operators."
_MOST_SHARED = 3  # variables that are tried as one row for all inputs


@dataclass(frozen=True, eq=False, kw_only=True)
class PythonFunction(Planned):
    """Planning tries the function on a few inputs, to learn how it is called."""

    caller: Caller
    example: Columns  # a call's worth of inputs that it takes

    @classmethod
    def formula_of(cls, given: Implementation, request: Request) -> Graph | None:
        """Only where it is to be the reference. A candidate's trace never is, beside a baseline:
        that would pass a candidate which computes something else."""
        is_intended = request.reference is None and given is (request.baseline or request.candidate)
        if not is_intended or "torch" not in sys.modules:
            return None
        try:
            return _reference_from(given, request)
        except FormulaError as error:
            assert given.function is not None
            cause = f"`{function_name(given.function)}` could not be traced: {_with_line(error)}"
            advice = "It needs a reference formula, or `ulpgate compare`, which needs none"
            raise RequestError("reference", f"{cause}. {advice}") from None

    @classmethod
    def planned(
        cls, given: Implementation, role: str, interface: Interface, parsed: Graph | None = None
    ) -> Self:
        if given.model_fields_set - _OPTIONS:
            raise FormulaError(
                "options apply to formulas; a function takes `multiple_of`, `device`"
            )
        assert given.function is not None
        caller, example = _Search(given, role, interface).caller()
        is_copy, lowered = caller.program.function is not given.function, None
        copied = f", with its weights in {interface.dtype.name}" if is_copy else ""
        notes = [f"The {role} was called as `{caller.name}` on {caller.library.arrays}{copied}."]
        if caller.library.module == "torch" and not caller.launches:
            with caller.program.running(SimulatedGpu(arch_number(interface.request.arch))):
                caller.apply(arrays := caller.arrays(example))
            notes += [
                f"It overwrites its input '{name}'." for name in arrays if arrays[name]._version
            ]
            try:
                parsed = parsed or _traced(caller, example, given.multiple_of, role)
                formats = interface.dtype, interface.output
                lowered = lower(parsed, *formats, parsed.options, interface.lengths)
            except FormulaError as error:
                parsed = None
                notes.append(f"It could not be traced: {_with_line(error)}.")
        if role == "baseline" and interface.request.reference is None and parsed:
            notes.append("Its trace is the reference.")
        return cls(
            given=given,
            role=role,
            name=function_name(given.function),
            parsed=parsed,
            lowered=lowered,
            arithmetic="" if caller.launches else _TRACED if lowered else NO_TRACE,
            notes=(*notes, *caller.program.notes(role)),
            caller=caller,
            example=example,
        )

    def prepared(self, case: Case, backend: str) -> Sequence[Candidate]:
        """A kernel does not raise on a weight that has a row for each input; it reads the first."""
        others = [side.caller.shared for side in case.sides if isinstance(side, PythonFunction)]
        weights = tuple(name for name in case.lengths if name.lower() in _WEIGHT_NAMES)
        sharings = dict.fromkeys([self.caller.shared, *others, weights])
        callers = [
            replace(self.caller, shared=shared)
            for shared in sharings
            if shared == self.caller.shared
            or (self.caller.launches and 0 < len(shared) < len(case.lengths))
        ]
        return called(self, callers, case)


def _traced(caller: Caller, example: Columns, multiple: int, role: str) -> Graph:
    from ulpgate.candidates.pytorch import checked_trace  # which needs PyTorch

    with refusing(role, caller.name), np.errstate(all="ignore"):
        return checked_trace(caller, example, multiple)


@dataclass(frozen=True)
class _Search:
    """Finds out how a function is to be called, by calling it on some of the request's inputs."""

    given: Implementation
    role: str
    interface: Interface

    @np.errstate(all="ignore")
    def caller(self) -> tuple[Caller, Columns]:
        """Modules whose weights do not suit the format are converted: both, to keep them alike."""
        function, request, dtype = self.given.function, self.interface.request, self.interface.dtype
        assert function is not None
        if isinstance(function, type) and hasattr(function, "forward"):
            advice = " (or `.apply`)" if hasattr(function, "backward") else ""
            cause = f"`{function.__name__}` is a class; give an instance of it{advice}"
            raise RequestError(self.role, cause)
        storage = np.dtype(dtype.storage).name
        unlike = [
            side.function
            for side in filter(None, (request.candidate, request.baseline))
            if any(str(one.dtype) != f"torch.{storage}" for one in _weights(side.function))
        ]
        if function in unlike and not dtype.is_integer and not all(map(self._runs, unlike)):
            module: Any = deepcopy(function)
            function = module.to(getattr(sys.modules["torch"], storage))
        caller, example = self._as_it_is(function)
        program = caller.program.prepared(lambda: caller.apply(caller.arrays(example)), self._arch)
        return replace(caller, program=program), example

    @property
    def _arch(self) -> int:
        return arch_number(self.interface.request.arch)

    def _runs(self, function: Any) -> bool:
        with suppress(ValueError, CodeError):
            caller, example = self._as_it_is(function)
            result = as_numpy(caller.invoke(example, SimulatedGpu(self._arch)))
            return result.dtype.type is self.interface.output.storage
        return False

    def _as_it_is(self, function: Callable[..., Any]) -> tuple[Caller, Columns]:
        interface, request, parameters = (
            self.interface,
            self.interface.request,
            parameters_of(function),
        )
        try:
            arguments = match_arguments(parameters, interface.order, interface.variables)
        except ValueError as error:
            cause = f"`{function_name(function)}` cannot be called: {error}"
            raise RequestError(self.role, cause) from None
        clues = [parameter.annotation for parameter in parameters]
        clues += [function, *(request.points or {}).values()]
        sides = filter(None, (request.candidate, request.baseline))
        if request.reference is None and all(side.formula is None for side in sides):
            clues.append("torch")  # only a trace can give a reference
        # In eager mode, since `prepared` is yet to find whether it may be compiled.
        place: Any = "cpu" if self.given.device == "cpu" else "simulator"
        plain = Caller(PythonProgram(function, place, "eager"), interface, *arguments)
        few, failures = interface.sample(4, everyday_share=1), []
        with refusing(self.role, plain.name):
            for size in usual_sizes(plain, interface, self.given.multiple_of, size_of(few)):
                example = taken(few, np.arange(size) % size_of(few))
                for shared in self._sharings(plain):
                    try:
                        found = with_library(
                            replace(plain, shared=shared), example, clues, self._arch
                        )
                    except RefusalError as failure:
                        failures.append(failure)
                        continue
                    if found.launches and interface.lone_rows:  # so that it cannot read a second
                        with suppress(RefusalError):
                            lone = replace(plain, shared=interface.lone_rows)
                            found = with_library(lone, example, clues, self._arch)
                    return found, example
            widths = {one.shape[-1] for one in _weights(function) if one.numel() > 1}
            if len(widths) == 1 and not widths <= set(interface.lengths.values()):
                advice = f"Its weights are for a `length` of {widths.pop()}"
                failures[0].args = (f"{str(failures[0]).rstrip('.')}. {advice}",)
            raise failures[0]

    def _sharings(self, caller: Caller) -> Iterator[tuple[str, ...]]:
        """A function may take a weight only as one row."""
        yield ()
        passed = (*caller.positional, *caller.keywords.values())
        later = [name for name in passed if name in self.interface.lengths][1:][-_MOST_SHARED:]
        if self.interface.lone_rows:
            yield self.interface.lone_rows
        for count in range(1, len(later) + 1):
            yield from combinations(later, count)


def _weights(function: Any) -> list[Any]:
    torch = sys.modules.get("torch")
    if not torch or not isinstance(function, torch.nn.Module):
        return []
    return list(filter(torch.is_floating_point, (*function.parameters(), *function.buffers())))


def _reference_from(given: Implementation, request: Request) -> Graph | None:
    """A given array is values or rows as the function needs, so both are tried."""
    assert request.dtype
    dtype, variables = FORMATS[request.dtype[0]], default_variables(request)
    length = request.length[0] if isinstance(request.length, list) else request.length
    role = "baseline" if request.baseline else "candidate"

    def attempt(wants_rows: bool) -> Graph | None:
        lengths = row_lengths(request.points or {}, length, wants_rows)
        if length and not request.points:
            lengths = length if isinstance(length, dict) else dict.fromkeys(variables, length)
        interface = Interface(request, dtype, tuple(variables), lengths, None)
        caller, example = _Search(given, role, interface).caller()
        if caller.launches:
            raise FormulaError("it launches kernels")
        is_pytorch = caller.library.module == "torch"
        return _traced(caller, example, given.multiple_of, role) if is_pytorch else None

    if request.points and not length:
        with suppress(FormulaError, RequestError):
            return attempt(False)
    return attempt(True)


def _with_line(error: FormulaError) -> str:
    return f"{error} (line {error.position[0]})" if error.position else str(error)
