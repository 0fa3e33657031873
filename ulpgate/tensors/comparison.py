"""Two programs and an example, made ready, so that any recipe can be run and judged."""

import math
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ulpgate.approximations.numbers.formats import Array
from ulpgate.gpu.ptx.kernel import KernelError, UnsupportedError
from ulpgate.gpu.ptx.simulator import Outcome
from ulpgate.programs.device import SimulatedGpu
from ulpgate.schema.comparison import TF32_BITS, Accuracy, CompareOptions
from ulpgate.schema.report import SEVERITIES_WORST_FIRST, Severity
from ulpgate.tensors.arguments import Example, Values, elements_in, tensors_in
from ulpgate.tensors.changes import EVERYDAY, KINDS, Profile, changed, signs_in
from ulpgate.tensors.formats import Tensor, is_float, unit_roundoff, values_of
from ulpgate.tensors.infinities import VAST, FiniteConstants, judge_infinities, scaled_down
from ulpgate.tensors.sides import GRADIENT, RefusedError, Run, Side
from ulpgate.tensors.sizes import resized, shapes_of
from ulpgate.tensors.trials import COTANGENT, Recipe
from ulpgate.tensors.yardstick import (
    ELEMENT_LIMIT,
    Fault,
    Judgement,
    Regression,
    Results,
    accuracy,
    has_other_form,
    judge_bias,
    judge_floats,
    judge_integers,
)

_DRAWS, _DRAWS_FOR_INTEGERS = 8, 16  # that a regression must stand against
_MANY_ELEMENTS = 1 << 20  # past it, one draw is as good as many
_NEIGHBOURS = 3
_LUCK = 4  # times a limit, up to which the baseline's luck may have decided
_FP32_NOISE = 2.0**-18  # absolute, in terms of about 1


@dataclass
class Trial:
    recipe: Recipe
    shapes: dict[str, list[int]]
    outcome: Literal["passed", "regression", "refused", "doubtful", "inapplicable"] = "passed"
    reason: str | None = None
    refused_by: str | None = None
    regressions: list[Regression] = field(default_factory=list)  # worst first
    judgements: dict[str, Judgement] = field(default_factory=dict)  # by output
    figures: dict[str, tuple[Accuracy, Accuracy]] = field(default_factory=dict)
    forms: dict[str, tuple[list[int], Any]] = field(default_factory=dict)  # shapes and dtypes
    work: int = 0
    launches: int = 0
    outcomes: tuple[Outcome, ...] = ()  # that the candidate's kernels could also have had
    compilers: tuple[str, ...] = ()

    @property
    def severity(self) -> Severity | None:
        return self.regressions[0].severity if self.regressions else None

    @property
    def nearness(self) -> float:
        return max((one.nearness for one in self.judgements.values()), default=0.0)

    @property
    def work_per_element(self) -> float:
        return self.work / max(sum(map(math.prod, self.shapes.values())), 1)

    @property
    def is_judged(self) -> bool:
        return self.outcome in ("passed", "regression")


@dataclass(frozen=True, eq=False)
class Comparison:
    sides: Mapping[str, Side]  # the candidate, the baseline and the reference
    example: Example  # at the size of value trials
    own: Values | None  # as it was given, where that is larger
    weights: Values
    profiles: Mapping[str, Profile]
    written: tuple[str, ...]  # the arguments that are outputs
    differentiated: tuple[str, ...]
    options: CompareOptions
    arch: int
    further_example: Callable[[int], Values]

    def values(self, recipe: Recipe) -> Values:
        """The arguments and the weights of a trial."""
        if isinstance(recipe.source, int):
            values = self.further_example(recipe.source)
        else:
            values = self.own if self.own and recipe.source == "own" else self.example.values
        values = (
            resized(values, recipe.sizes, recipe.seed) if recipe.sizes else values
        ) | self.weights
        for name in {change.name for change in recipe.changes} - {COTANGENT}:
            values[name] = self._changed(name, values[name], recipe)
        return values

    def _changed(self, name: str, tensor: Tensor, recipe: Recipe) -> Tensor:
        changes = [change for change in recipe.changes if change.name == name]
        changes = [
            one for one in changes if -tensor.ndim <= one.axis < tensor.ndim or _fits_any(one)
        ]
        seed = [recipe.seed, zlib.crc32(name.encode())]
        return changed(tensor, changes, self.profiles[name], seed)

    def run(
        self,
        role: str,
        values: Values,
        recipe: Recipe,
        gpu: SimulatedGpu | None = None,
        mode: Any = None,
    ) -> Run:
        """The baseline, which runs first, adds its outputs' cotangents to `values`."""

        def cotangent(name: str, output: Tensor) -> Tensor | None:
            key = f"cotangent of {name}"
            if role == "baseline" and key not in values:
                random = np.random.default_rng([recipe.seed, zlib.crc32(name.encode())])
                drawn = torch.from_numpy(np.asarray(random.standard_normal(output.shape)))
                values[key] = self._changed(COTANGENT, drawn.to(output.dtype), recipe)
            return values[key] if key in values and values[key].shape == output.shape else None

        return self.sides[role].run(
            self.example, values, gpu or SimulatedGpu(self.arch), self.written,
            self.differentiated, cotangent if self.differentiated else None, role == "reference",
            mode,
        )  # fmt: skip

    def judge(self, recipe: Recipe, is_kept: bool = False) -> Trial:
        """`is_kept` keeps each element's ratio. A side that never returns is a `RequestError`."""
        values = self.values(recipe)
        trial = Trial(recipe, shapes_of({name: values[name] for name in self.example.values}))
        gpu = SimulatedGpu(self.arch, recipe.outcome, recipe.filler)
        try:
            _Judging(self, trial, values, is_kept).judge(gpu)
        except RefusedError as refusal:
            trial.outcome, trial.reason, trial.refused_by = "refused", str(refusal), refusal.role
        except KernelError as error:
            role = "candidate" if gpu.faults else "baseline"
            if role == "baseline" or isinstance(error, UnsupportedError):
                trial.outcome, trial.refused_by = "refused", role
                trial.reason = f"in the {role}, {error}"
            else:
                fault = Fault(error.title, error.cause, error.location, error.source)
                trial.regressions = [
                    Regression("fault", "critical", detail=str(error), fault=fault)
                ]
        if trial.regressions:
            trial.outcome = "regression"
            if self._is_edge(recipe, values):
                trial.regressions = [_at_most_edge(one) for one in trial.regressions]
            trial.regressions.sort(key=lambda one: SEVERITIES_WORST_FIRST.index(one.severity))
        record = gpu.record
        trial.launches, trial.outcomes = record.launches, tuple(record.outcomes)
        trial.compilers = tuple(record.compilers)
        return trial

    def _is_edge(self, recipe: Recipe, values: Values) -> bool:
        if any(one.kind == "nan" or not KINDS[one.kind].rule for one in recipe.changes):
            return True
        names = {one.name for one in recipe.changes} - {COTANGENT}
        arrays = {name: values_of(values[name]) for name in names if not self.profiles[name].mask}
        return any(
            signs_in(array[np.isfinite(array)]) - self.profiles[name].signs
            for name, array in arrays.items()
        )


def _fits_any(change: Any) -> bool:
    return bool(
        change.place == "all"
        and KINDS[change.kind].rule
        and "{axis}" not in KINDS[change.kind].words
    )


def _at_most_edge(regression: Regression) -> Regression:
    return regression._replace(severity="minor" if regression.severity == "minor" else "edge")


class _Judging:
    """One trial. r is computed again only as far as a regression needs."""

    def __init__(self, comparison: Comparison, trial: Trial, values: Values, is_kept: bool) -> None:
        self.comparison, self.trial, self.values, self.is_kept = comparison, trial, values, is_kept
        self.recipe, self.precision = trial.recipe, comparison.options.precision
        self.special = {
            one.kind: one.name for one in self.recipe.changes if one.kind in ("nan", "-inf")
        }
        self.random = np.random.default_rng([self.recipe.seed, 1])
        self.draws: dict[int, list[Values]] = {1: [], ELEMENT_LIMIT: []}  # by how far inputs moved
        # Rounding adds up along an axis that a trial has made longer, whatever the order of a sum.
        base = comparison.example.values
        lengths = [
            size / base[name].shape[axis]
            for (name, axis), size in self.recipe.sizes
            if torch.is_tensor(base[name])
        ]
        self.least_roundoff = unit_roundoff(torch.float32) * math.sqrt(max([1, *lengths]))

    def _roundoff(self, dtype: Any) -> float:
        return max(unit_roundoff(dtype, self.precision), self.least_roundoff)

    def _exact(self, changes: Values | None = None) -> Run:
        """`changes` are in fp64, and stand for the trial's own values."""
        return self.comparison.run("reference", self.values | (changes or {}), self.recipe)

    def judge(self, gpu: SimulatedGpu) -> None:
        comparison, trial = self.comparison, self.trial
        baseline = comparison.run("baseline", self.values, self.recipe).outputs
        trial.forms = {
            name: (list(one.shape), one.dtype) for name, one in tensors_in(baseline).items()
        }
        try:
            self.exact = self._exact()
            trial.work = self.exact.work + 4 * elements_in(self.values)
            if "-inf" in self.special and not self._acts_as_mask():
                trial.outcome = "inapplicable"
                return
            self._moved(1, 1)
        except RefusedError as refusal:
            trial.outcome, trial.reason = "doubtful", f"in fp64, {refusal}"
            return
        candidate = comparison.run("candidate", self.values, self.recipe, gpu).outputs
        for name in dict.fromkeys([*baseline, *candidate]):
            given, wanted = candidate.get(name), baseline.get(name)
            if name.startswith(GRADIENT):  # autograd gives none for zeros
                known = wanted if given is None else given
                is_missing = given is None and baseline[name].any()
                given, wanted = (
                    torch.zeros_like(known) if one is None else one for one in (given, wanted)
                )
                given = None if is_missing else given
            if wrong := has_other_form(name, given, wanted):
                trial.regressions.append(wrong)
            elif isinstance(wanted, torch.Tensor):
                trial.judgements[name] = judgement = self._judge_output(name, given, wanted)
                trial.regressions += judgement.regressions
        judged = [one.is_judged for one in trial.judgements.values()]
        if judged and not any(judged):
            trial.outcome = "doubtful"
            trial.reason = "no result has a finite exact value beside a finite one of the baseline"

    def _results(
        self, name: str, given: Tensor, wanted: Tensor, draws: list[Values]
    ) -> Results | None:
        """Nothing, where fp64 gives another shape, as it may when a filter is next to a tie."""
        zeros = (
            torch.zeros(wanted.shape, dtype=torch.float64) if name.startswith(GRADIENT) else None
        )
        found: list[Tensor] = [outputs.get(name, zeros) for outputs in (self.exact.outputs, *draws)]
        exact, *moved = found
        if not torch.is_tensor(exact) or exact.shape != wanted.shape:
            return None
        moved = [one for one in moved if torch.is_tensor(one) and one.shape == wanted.shape]
        return Results(name, given, wanted, exact, moved or [exact])

    def _judge_output(self, name: str, given: Tensor, wanted: Tensor) -> Judgement:
        if not wanted.numel():
            return Judgement([])
        if not (results := self._results(name, given, wanted, self.draws[1])):
            return Judgement([], is_judged=False)
        is_example = self.recipe == Recipe(source=self.recipe.source) and not isinstance(
            self.recipe.source, int
        )
        if is_example and is_float(wanted.dtype):
            self.trial.figures[name] = (
                accuracy(given, results.exact),
                accuracy(wanted, results.exact),
            )
        if not is_float(wanted.dtype):
            if "nan" in self.special or self.exact.has_undefined_integers:
                return Judgement([], is_judged=False)
            if not judge_integers(replace(results, moved=()), self.precision).regressions:
                return Judgement([])
            draws = self._moved(ELEMENT_LIMIT, _DRAWS_FOR_INTEGERS)
            return judge_integers(
                self._results(name, given, wanted, draws) or results, self.precision
            )
        roundoff, has_nan = self._roundoff(wanted.dtype), "nan" in self.special
        needs_nan = np.ones(wanted.shape, bool) if has_nan else None
        judgement = judge_floats(results, roundoff, needs_nan, self.is_kept)
        causes = {one.cause for one in judgement.regressions}
        if "lost_nan" in causes:
            needs_nan = self._depends_on_nan(name, wanted)
        if judgement.nearness > 1 and wanted.numel() < _MANY_ELEMENTS:
            results = self._results(name, given, wanted, self._moved(1, _DRAWS)) or results
        if judgement.nearness > 1 and self.recipe.changes:
            reruns = self._reruns(results, judgement.nearness < _LUCK)
            results = replace(results, doubt=self._doubt(), reruns=reruns)
        if "lost_nan" in causes or judgement.nearness > 1:
            judgement = judge_floats(results, roundoff, needs_nan, self.is_kept)
        if not has_nan and judge_infinities(results):
            judgement.regressions.extend(self._lost_infinities(results))
        if is_example and not judgement.regressions:
            # Tensor cores truncate both operands to tf32, each by up to u on average.
            is_tf32 = self.precision == TF32_BITS and wanted.dtype == torch.float32
            limit = 2 * roundoff if is_tf32 else roundoff / 2
            return judgement._replace(regressions=judge_bias(results, limit))
        return judgement

    def _reruns(self, results: Results, is_close: bool) -> list[Tensor]:
        """The baseline's error where it rounds otherwise, since terms can cancel by luck."""

        def error(given: Values, exact: Values) -> Tensor:
            pair = [outputs.get(results.name) for outputs in (given, exact)]
            if all(getattr(one, "shape", None) == results.exact.shape for one in pair):
                return torch.from_numpy(np.asarray(np.subtract(*map(values_of, pair))))
            return torch.zeros(results.exact.shape)

        # A larger difference in fp32 may be meant, as with an epsilon that follows the format.
        widened = error(self._widened, self.exact.outputs).clamp(-_FP32_NOISE, _FP32_NOISE)
        nearby = [error(*pair) for pair in self._nearby] if is_close else []
        return [error(self._unfused, self.exact.outputs), widened, *nearby]

    def _baseline(self, changes: Values) -> Values:
        with suppress(RefusedError, KernelError):
            return self.comparison.run("baseline", self.values | changes, self.recipe).outputs
        return {}

    @cached_property
    def _unfused(self) -> Values:
        with sdpa_kernel(SDPBackend.MATH):
            return self._baseline({})

    @cached_property
    def _widened(self) -> Values:
        """The baseline in fp32, which is what a careful kernel for 16 bits computes."""
        halves = {
            name: tensor.float()
            for name, tensor in tensors_in(self.values).items()
            if is_float(tensor.dtype) and tensor.itemsize == 2
        }
        return self._baseline(halves) if halves else {}

    @cached_property
    def _nearby(self) -> list[tuple[Values, Values]]:
        """The baseline's results and r, on neighbouring inputs."""
        pairs = []
        for _ in range(_NEIGHBOURS):
            moved = {name: one.to(self.values[name].dtype) for name, one in self._draw(2).items()}
            with suppress(RefusedError):
                pairs.append((self._baseline(moved), self._exact(moved).outputs))
        return pairs

    def _doubt(self) -> float:
        """Where terms cancel, as in a saturated softmax's gradient, fp64 has an error too."""
        tensors = [one for one in tensors_in(self.values).values() if is_float(one.dtype)]
        sizes = (np.abs(values_of(one)) for one in tensors)
        return (
            max((one.max(initial=0, where=one <= 2**EVERYDAY) for one in sizes), default=0) * 2**-53
        )

    def _draw(self, reach: int) -> Values:
        """In fp64, every input moved at random by up to `reach` of its own unit roundoffs."""
        moved, profiles = {}, self.comparison.profiles
        for name, tensor in tensors_in(self.values).items():
            if is_float(tensor.dtype) and not (name in profiles and profiles[name].mask):
                most = min(reach * self._roundoff(tensor.dtype), 0.25)
                factors = np.asarray(self.random.uniform(1 - most, 1 + most, tensor.shape))
                moved[name] = tensor.to(torch.float64, copy=True).mul_(torch.from_numpy(factors))
        return moved

    def _moved(self, reach: int, count: int) -> list[Values]:
        """r on that many draws."""
        draws = self.draws[reach]
        for _ in range(count - len(draws)):
            with suppress(RefusedError):  # as when a number that it asserts has moved
                draws.append(self._exact(self._draw(reach)).outputs)
        return draws

    def _with_special(self, kind: str, value: float) -> Values:
        """r with another value in the place of each NaN, or each -inf."""
        wide = self.values.get(name := self.special[kind])
        names = (
            [name]
            if wide is not None
            else [one for one in self.values if one.startswith("cotangent of")]
        )
        changes = {}
        for name in names:
            wide = self.values[name].double()
            changes[name] = wide.masked_fill(
                wide.isnan() if kind == "nan" else wide.isneginf(), value
            )
        return self._exact(changes).outputs

    def _depends_on_nan(self, name: str, wanted: Tensor) -> Array:
        """A baseline may multiply NaN by a mask's zero, where a kernel rightly never reads it."""
        far = 4 * self.comparison.profiles[self.special["nan"]].largest
        with suppress(RefusedError, KeyError):
            first, *others = (values_of(self._with_special("nan", x)[name]) for x in (far, -far, 0))
            if all(one.shape == wanted.shape for one in (first, *others)):
                differs = [(first != one) & ((first == first) | (one == one)) for one in others]
                return np.asarray(differs[0] | differs[1])
        return np.ones(wanted.shape, bool)

    def _lost_infinities(self, results: Results) -> list[Regression]:
        """A mask's threshold is a decision, so it gets the room that an integer does."""
        name, draws = results.name, self._moved(ELEMENT_LIMIT, _DRAWS_FOR_INTEGERS)
        is_meant = np.zeros(results.exact.shape, bool)
        with suppress(RefusedError, KeyError, ValueError):
            with FiniteConstants():
                is_meant |= np.isfinite(values_of(self._exact().outputs[name]))
            mild = {key: scaled_down(one) for key, one in self._draw(0).items()}
            is_meant |= values_of(self._exact(mild).outputs[name]) == values_of(results.exact)
        moved = self._results(name, results.candidate, results.baseline, draws)
        return judge_infinities(moved or results, is_meant)

    @np.errstate(all="ignore")
    def _acts_as_mask(self) -> bool:
        """It must do what a very negative number does, and reach other results than its own."""
        if self.special["-inf"] == COTANGENT or self.exact.has_undefined_integers:
            return False
        is_masked = values_of(self.values[self.special["-inf"]]) == -math.inf
        finite, zero = (self._with_special("-inf", value) for value in (-VAST, 0))
        reaches_others = False
        for name, tensor in tensors_in(self.exact.outputs).items():
            exact, near, plain = values_of(tensor), values_of(finite[name]), values_of(zero[name])
            if not exact.shape == near.shape == plain.shape:
                return False
            own = is_masked if exact.shape == is_masked.shape else np.zeros(exact.shape, bool)
            is_alike = np.isfinite(exact) & (np.abs(exact - near) <= 1e-9 * np.abs(exact))
            if not (is_alike | (own & (exact == -math.inf))).all():
                return False
            reaches_others |= bool((exact != plain)[~own].any())
        return reaches_others
