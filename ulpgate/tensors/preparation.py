"""From what a user gives to a `Comparison`. Bad input is caught here."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import torch

from ulpgate.gpu.ptx.kernel import KernelError, UnsupportedError
from ulpgate.programs.device import SimulatedGpu, in_force
from ulpgate.programs.python import PythonProgram, has_real_gpu
from ulpgate.programs.simulation import arch_number
from ulpgate.programs.torch.weights import modules_of, weights_of
from ulpgate.schema.comparison import CompareOptions
from ulpgate.schema.errors import RequestError
from ulpgate.schema.report import ResultWarning
from ulpgate.tensors.arguments import Example, Values, elements_in, named, tensors_in, unreadable
from ulpgate.tensors.changes import Profile
from ulpgate.tensors.comparison import Comparison
from ulpgate.tensors.formats import are_identical, copy_of, is_float
from ulpgate.tensors.pairing import buffers_kept, held_sizes, pair_weights
from ulpgate.tensors.sides import RefusedError, Run, Side
from ulpgate.tensors.sizes import (
    Group,
    Sizes,
    elements_at,
    free_groups,
    halved,
    resized,
    smaller_sizes,
    smallest,
)
from ulpgate.tensors.trials import COTANGENT, Planner

MAX_ELEMENTS = 1 << 25  # in the arguments of one trial
VALUE_ELEMENTS, VALUE_WORK = 1 << 17, 1 << 22  # past either, value trials use smaller sizes
_LONG_ELEMENTS = 1 << 19
_MOST_ATTEMPTS = 48  # at finding smaller sizes that both sides take
# The example at other sizes, where it is too large to make as it is.
Remake = Callable[[Sizes], Any]


class Prepared(NamedTuple):
    comparison: Comparison
    planner: Planner
    given: Values  # the example, perhaps with no values
    warnings: list[ResultWarning]
    notes: list[str]


def prepare(
    functions: Mapping[str, Callable[..., Any]], args: Any, keywords: Mapping[str, Any] | None,
    options: CompareOptions, remake: Remake | None = None,
) -> Prepared:  # fmt: skip
    """`functions` are by role. Raises `RequestError`."""
    for role, function in functions.items():
        if isinstance(function, type) or not callable(function):
            advice = "; give an instance of it" if isinstance(function, type) else ""
            raise RequestError(
                role, f"expected a function or a module, not {function!r:.80}{advice}"
            )
    example = Example.of(args, keywords, list(functions.values()))
    return _Preparation(functions, example, keywords, options, remake).prepared()


@contextmanager
def _on_the_example(role: str) -> Iterator[None]:
    try:
        yield
    except RefusedError as refusal:
        raise RequestError(role, f"on the example, {refusal}") from refusal.__cause__
    except KernelError as error:
        position = (error.location.line, 1) if error.location else None
        raise RequestError(role, f"on the example, {error}", position) from None


class _Preparation:
    def __init__(
        self, functions: Mapping[str, Callable[..., Any]], example: Example,
        keywords: Mapping[str, Any] | None, options: CompareOptions, remake: Remake | None,
    ) -> None:  # fmt: skip
        self.functions, self.given, self.keywords = functions, example, keywords
        self.example, self.options, self.remake = example, options, remake
        outer, is_asked = in_force.get(), "arch" in options.model_fields_set
        self.arch = outer.arch if outer and not is_asked else arch_number(options.arch)
        place: Any = "gpu" if not is_asked and has_real_gpu() else "simulator"
        self.sides = {
            role: Side(role, PythonProgram(function, place, "eager"), options.timeout)
            for role, function in functions.items()
        }
        self.weights: Values = {}
        self.held = held_sizes(list(functions.values()))
        self.warnings: list[ResultWarning] = []

    def _run(self, side: Side, values: Values, gpu: SimulatedGpu | None = None, **how: Any) -> Run:
        values = self.example.values | self.weights | values
        return side.run(self.example, values, gpu or SimulatedGpu(self.arch), **how)

    def _takes(self, role: str, values: Values) -> bool:
        """A kernel that faults has taken it."""
        try:
            self._run(self.sides[role], values)
        except (RefusedError, UnsupportedError):
            return False
        except KernelError:
            return role == "candidate"
        return True

    def _first_calls(self, may_resize: bool) -> None:
        if may_resize and (elements := self._affordable_elements()):
            self._shrink(elements)
        if (count := elements_in(self.example.values)) > MAX_ELEMENTS:
            why = "no smaller sizes suit both sides" if may_resize else "`sizes` forbids others"
            cause = f"the example has {count:,} elements, past the limit of {MAX_ELEMENTS:,}"
            raise RequestError("args", f"{cause}, and {why}")
        for name, tensor in tensors_in(self.example.values).items():
            if tensor.is_meta:
                raise RequestError("args", f"`{name}` is a meta tensor, which has no values")
        for role in self.sides:
            self._first_call(role)

    def prepared(self) -> Prepared:
        may_resize = self.options.sizes is True
        with buffers_kept(list(self.functions.values())):
            self._first_calls(may_resize)
        pairing = pair_weights(self.sides, set(self.example.values), self._run)
        self.sides, self.weights = pairing.sides, pairing.values
        if pairing.unpaired:
            names = ", ".join(f"`{name}`" for name in pairing.unpaired[:4])
            self._warn(
                "skipped",
                f"The baseline's {names} has no match in the candidate, so it was neither copied "
                "nor varied.",
            )
        written, has_reference = self._check_example(), "reference" in self.sides
        if not has_reference:
            self.sides["reference"] = replace(self.sides["baseline"], role="reference")
        reference = self.sides["reference"]
        self.sides["reference"] = replace(
            reference, program=replace(reference.program, compiling=None)
        )
        work, groups = self._work(has_reference), self._groups() if may_resize else []
        if work > VALUE_WORK and groups and self._halve(groups, VALUE_WORK / work):
            work, groups = self._work(has_reference), self._groups()
        room = min(
            _LONG_ELEMENTS, elements_in(self.example.values) * 4 * VALUE_WORK // max(work, 1)
        )
        return self._assembled(pairing.parameters, written, groups, room)

    def _affordable_elements(self) -> int | None:
        """Nothing, unless the arguments or the outputs are too many for value trials."""
        if (count := elements_in(self.example.values)) > VALUE_ELEMENTS:
            return VALUE_ELEMENTS
        with suppress(RefusedError, KernelError):
            results = elements_in(self._run(self.sides["baseline"], {}).outputs)
            if results > VALUE_WORK:  # as of an outer product
                return max(int(count * math.sqrt(VALUE_ELEMENTS / results)), 1)
        return None

    def _shrink(self, elements: int) -> None:
        given = self.given.values
        for sizes in islice(smaller_sizes(given, elements, self.held), _MOST_ATTEMPTS):
            if elements_at(given, sizes) <= MAX_ELEMENTS:
                values = self._remade(sizes) if self.remake else resized(given, sizes, 0)
                if values and all(self._takes(role, values) for role in reversed(self.sides)):
                    self.example = replace(self.example, values=values)
                    return

    def _remade(self, sizes: Sizes) -> Values | None:
        assert self.remake
        with suppress(RequestError):
            return self._like_the_example(self.remake(sizes), "args")
        return None

    def _like_the_example(self, args: Any, field: str) -> Values:
        made = Example.of(args, self.keywords, list(self.functions.values()))
        if (
            made.structure != self.given.structure
            or tensors_in(made.values).keys() != tensors_in(self.given.values).keys()
        ):
            raise RequestError(field, "it must give arguments of the example's structure")
        return made.values

    def _halve(self, groups: list[Group], share: float) -> bool:
        values = self.example.values
        for floor in (16, 32, 128):
            sizes = halved(
                values, smallest(groups), int(elements_in(values) * share ** (2 / 3)), floor
            )
            smaller = resized(values, sizes, 0)
            if sizes and all(self._takes(role, smaller) for role in ("baseline", "candidate")):
                self.example = replace(self.example, values=smaller)
                return True
        return False

    def _groups(self) -> list[Group]:
        """A kernel checks few shapes, so a reference has its say too."""
        values = self.example.values
        roles = [role for role in ("reference", "baseline") if role in self.functions]

        def is_accepted(sizes: Sizes) -> bool:
            return all(self._takes(role, resized(values, sizes, 0)) for role in roles)

        return free_groups(values, is_accepted, self.held)

    def _first_call(self, role: str) -> None:
        """Finds whether it needs autograd, and whether `torch.compile` may compile it."""
        side = self.sides[role]
        with _on_the_example(role):
            try:
                self._run(side, {})
            except UnsupportedError:
                raise
            except KernelError:
                if role != "candidate":
                    raise
            except RefusedError as refusal:
                try:
                    self._run(side := replace(side, needs_autograd=True), {})
                except RefusedError:
                    raise refusal from refusal.__cause__
        function, example = side.program.function, self.example

        def call_anew() -> Any:
            copies = {name: copy_of(one) for name, one in tensors_in(example.values).items()}
            args, keywords = example.arguments(example.values | copies)
            return function(*args, **keywords)

        program = side.program.prepared(call_anew, self.arch)
        self.sides[role] = replace(side, program=program)

    def _check_example(self) -> tuple[str, ...]:
        """Gives the arguments that the baseline writes."""
        runs, arguments = {}, tensors_in(self.example.values)
        for role in ("baseline", "candidate"):
            side, gpu = self.sides[role], SimulatedGpu(self.arch)
            with (
                _on_the_example(role),
                suppress(KernelError) if role == "candidate" else nullcontext(),
            ):
                runs[role], again = self._run(side, {}, gpu), self._run(side, {})
                _check_repeatable(side, runs[role], again)
            if role == "baseline" and gpu.record.launches and "reference" not in self.sides:
                cause = "the baseline launches kernels, which cannot run in fp64"
                raise RequestError("reference", f"{cause}; give the same in PyTorch as `reference`")
        overwritten = {
            role: [
                name
                for name, after in tensors_in(run.arguments).items()
                if name in arguments
                and (name in run.mutated or not are_identical(after.cpu(), arguments[name]))
            ]
            for role, run in runs.items()
        }
        written, wanted = overwritten["baseline"], runs["baseline"].outputs
        if not tensors_in(wanted) and not written:
            raise RequestError("baseline", "it returns no tensor, and writes no argument")
        if "candidate" in runs:
            _check_structure("candidate", runs["candidate"].outputs, wanted)
        for name in (name for name in overwritten.get("candidate", ()) if name not in written):
            self._warn(
                "overwrites_input", f"The candidate overwrites `{name}`; the baseline does not."
            )
        self._wanted = wanted
        return (*written, *self._updated_weights(runs["baseline"]))

    def _updated_weights(self, baseline: Run) -> Iterator[str]:
        """Such as running statistics. A tensor that its module has replaced cannot be followed."""
        side = self.sides["candidate"]
        for tensor in weights_of(modules_of(side.program.function, lambda: None)).values():
            if (name := side.weights.get(tensor)) and is_float(tensor.dtype):
                after = baseline.arguments[name].cpu()
                yield from [] if are_identical(after, self.weights[name]) else [name]

    def _work(self, has_reference: bool) -> int:
        gpu, role = SimulatedGpu(self.arch), "reference" if has_reference else "baseline"
        try:
            run = self._run(self.sides["reference"], {}, gpu, is_exact=True)
        except (RefusedError, KernelError) as error:
            advice = "" if has_reference else "; give a `reference` that can"
            cause = f"it cannot run in fp64: {error}{advice}"
            raise RequestError(role, cause) from error.__cause__
        if gpu.record.launches:
            raise RequestError("reference", "it launches kernels, which cannot run in fp64")
        _check_structure("reference", run.outputs, self._wanted)
        return run.work

    def _assembled(
        self, parameters: list[str], written: tuple[str, ...], groups: list[Group], room: int
    ) -> Prepared:
        options, example = self.options, self.example
        tensors = tensors_in(example.values) | self.weights
        aliases = example.aliases | {name: [name] for name in parameters}
        aliases |= {"parameters": parameters} if parameters else {}
        ranges = {
            name: ends
            for given, ends in options.ranges.items()
            for name in named("ranges", given, aliases)
        }
        known = [
            name for name, tensor in tensors.items()
            if tensor.numel() and tensor.layout == torch.strided and not tensor.is_complex()
            and (is_float(tensor.dtype) or not tensor.is_floating_point())
        ]  # fmt: skip
        integers = [
            name
            for name in known
            if not tensors[name].is_floating_point() and tensors[name].dtype != torch.bool
        ]
        varied = [
            name
            for name in (*example.values, *parameters)
            if name not in integers or name in ranges
        ]
        if options.vary is not None:
            varied = [name for given in options.vary for name in named("vary", given, aliases)]
        profiles = {name: Profile.of(tensors[name], ranges.get(name)) for name in known}
        ranks = {name: tensors[name].ndim for name in varied if name in known}
        differentiated = self._differentiated(parameters) if options.backward else ()
        if differentiated:
            profiles[COTANGENT] = Profile(largest=4.0)
            ranks[COTANGENT] = max([one.ndim for one in tensors_in(self._wanted).values()] or [1])
        is_real = not any(tensor.is_meta for tensor in tensors_in(self.given.values).values())
        comparison = Comparison(
            sides=self.sides,
            example=example,
            own=self.given.values if is_real and example is not self.given else None,
            weights=self.weights,
            profiles=profiles,
            written=written,
            differentiated=differentiated,
            options=options,
            arch=self.arch,
            further_example=self._further_example,
        )
        shared = [name for name in parameters if name in ranks]
        planner = Planner(
            example.values, ranks, profiles, shared, integers, groups, room, options.seed
        )
        notes = [
            note
            for role in ("candidate", "baseline")
            for note in self.sides[role].program.notes(role)
        ]
        return Prepared(comparison, planner, self.given.values, self.warnings, notes)

    def _differentiated(self, parameters: list[str]) -> tuple[str, ...]:
        """The arguments that require gradients, or every floating one if none does."""
        arguments = tensors_in(self.example.values)
        floats = [
            name for name, one in arguments.items() if is_float(one.dtype) and one.itemsize > 1
        ]
        trained = {
            name for one, name in self.sides["baseline"].weights.items() if one.requires_grad
        }
        names = [name for name in floats if name in self.example.needs_grad] or floats
        if not (names := names + [name for name in parameters if name in trained]):
            raise RequestError("backward", "no argument or parameter can have a gradient")
        return tuple(names)

    def _further_example(self, seed: int) -> Values:
        assert callable(self.options.sizes)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)  # so that a witness can be made again
            return self._like_the_example(self.options.sizes(seed), "sizes")

    def _warn(self, code: Any, message: str) -> None:
        self.warnings.append(ResultWarning(code=code, message=message))


def _check_repeatable(side: Side, first: Run, second: Run) -> None:
    """On a real device the order of atomics may differ, so only large differences count there."""
    if opaque := unreadable(first.outputs):
        raise RequestError(side.role, f"its {opaque}; return tensors, or tuples and dicts of them")
    before, after = (run.outputs | run.arguments for run in (first, second))
    for name, one in before.items():
        if not are_identical(one, other := after.get(name)):
            if side.program.place == "gpu":
                with suppress(AssertionError):
                    torch.testing.assert_close(one, other, rtol=0.05, atol=0.05, equal_nan=True)
                    continue
            cause = (
                f"it is random or keeps state: `{name}` differs between two calls on the example"
            )
            raise RequestError(side.role, f"{cause}. For dropout, call .eval() on the module")


def _check_structure(role: str, given: Values, wanted: Values) -> None:
    if given.keys() != wanted.keys():
        shown = [", ".join(list(outputs)[:6]) or "nothing" for outputs in (given, wanted)]
        raise RequestError(role, "it returns {}, and the baseline returns {}".format(*shown))
