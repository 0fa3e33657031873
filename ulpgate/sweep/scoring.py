"""The measures, written once in the kernel IR for every back end. `statistics.py` names them."""

import math
import operator
from dataclasses import dataclass
from functools import partial, reduce

from ulpgate.approximations.codegen.implementation import Computed
from ulpgate.approximations.codegen.ir import Builder, Value
from ulpgate.approximations.codegen.rounding import binade, rounded, split_integer
from ulpgate.approximations.numbers.formats import Format
from ulpgate.reference import balls
from ulpgate.reference.balls import Ball
from ulpgate.reference.pointwise import FAR
from ulpgate.schema.request import ROLES
from ulpgate.schema.tolerance import GROSS, Tolerance, major_tolerance
from ulpgate.sweep.expected import Expected, is_far, is_tight
from ulpgate.sweep.statistics import HISTOGRAM_EDGES, KINDS, NAN_FLAGS, OUTPUTS

# A bound is a sum of under 2**20 terms, each rounded by a relative 2**-53 at most.
_SAFETY = 1 + 2.0**-20
# Within 2**-32 below a power of two the ulp doubles, so the float under that power is
# (2**-24 - 2**-32)/2**-23 = 0.498 ULP off without being the nearest. Bounds are under 2**-12 ULP.
SURELY_NEAREST, _SURELY_NOT_NEAREST = 0.497, 0.501


@dataclass(frozen=True)
class ScoringOptions:
    output: Format
    tolerances: tuple[Tolerance, ...]  # the request's, then the presets
    parity: bool
    has_rows: bool = False


class Scorer:
    """Scores one element. `at` is its place in the outputs, if the kernel has any."""

    def __init__(
        self, builder: Builder, options: ScoringOptions, at: Value | None, results: list[Computed]
    ) -> None:
        self.builder, self.options, self.at = builder, options, at
        self.output, self.results = options.output, dict(zip(ROLES, results, strict=False))
        self.yes, self.no = (builder.const(truth, "bool") for truth in (True, False))
        self.scale, self.nan_flags = builder.const(0), dict.fromkeys(NAN_FLAGS, self.no)

    def add(self, name: str, value: Value) -> None:
        self.builder.accumulate(KINDS[name], name, value)

    def show(self, name: str, value: Value) -> None:
        assert name in OUTPUTS, name
        if self.at is not None and not value.holds(0):
            self.builder.output(name, self.at, value)

    def flag(self, name: str, test: Value) -> None:
        self.add(name, test)
        self.show(name, test)

    def ball(self, role: str) -> Ball:
        value = self.results[role].value
        if value.type != "i64":
            return balls.exact(value.to("f64"))
        head, tail = split_integer(value)
        return Ball(head, self.builder.const(0), tail)

    def other(self, role: str) -> str | None:
        return next((other for other in self.results if other != role), None)

    def score(self, expected: Expected) -> None:
        builder, reference, admitted = self.builder, expected.reference, self.yes
        if test := expected.precondition:
            admitted = ~test.has_sign | (abs(test.value) > 0)
            reference = balls.unknown_unless(test.has_sign, reference)
        self.nan_flags |= expected.nan_flags
        for name, value in self.nan_flags.items():
            self.show(name, value)
        if expected.is_masked is not None:
            has_stand_in = self.is_failing_nan()
            if "baseline" in self.results:
                has_stand_in = self.ball("baseline").value.is_finite()
            is_special = reference.is_exact & ~reference.value.is_finite()
            is_special &= ~(reference.value.is_nan() & has_stand_in)
            admitted &= ~(expected.is_masked & is_special)
        self.flag("excluded", ~admitted)
        self.show("reference", reference.value)
        self.show("bound", balls.without_tail(reference).error * _SAFETY)
        for role, result in self.results.items():
            self.show(role, result.value)
            self.show(f"{role}.overflowed", result.overflow)

        needs_scoring = admitted
        if not self.output.is_integer:
            self.errors_under_the_bound(reference, admitted)
            # Most inputs of a sweep end here: every result is exact, as far as the bound can tell.
            reference = balls.without_tail(reference)
            errors = [abs(self.ball(role).value - reference.value) for role in self.results]
            exact = reduce(operator.and_, [error <= reference.error for error in errors])
            tight = expected.tight
            if tight is None or expected.precondition:
                tight = is_tight(reference, self.output)
            needs_scoring = admitted & ~(exact & tight)
        (judged,) = builder.lazily(
            needs_scoring, lambda: [self.judge(reference, expected.scale)], [admitted]
        )
        for role, result in self.results.items():
            self.add(f"{role}.intermediate_overflow", judged & result.overflow)
        if "baseline" in self.results:
            with builder.when((admitted if self.options.parity else judged) & ~self.same_bits()):
                self.compare_sides()

    def is_failing_nan(self) -> Value:
        return self.ball("candidate").value.is_nan() & self.nan_flags["nan_regresses"]

    def errors_under_the_bound(self, reference: Ball, admitted: Value) -> None:
        """2**100 + 2**40 is off by 2**40, which only the reference's second double shows."""
        if reference.tail is None:
            return
        for role in self.results:
            lost = admitted & self.ball(role).value.eq(reference.value)
            lost &= abs(reference.tail) > reference.error * 4096
            self.add(f"{role}.max_abs_error", lost.select(abs(reference.tail), 0))

    def same_bits(self) -> Value:
        a, b = (result.value for result in self.results.values())
        return a.eq(b) if a.type == "i64" else a.bits().eq(b.bits()) | (a.is_nan() & b.is_nan())

    def compare_sides(self) -> None:
        """For results that differ. Under parity the baseline's stands in for r."""
        y, r = self.ball("candidate"), self.ball("baseline")
        self.flag("differences", self.yes)
        if not self.output.is_integer:
            own, theirs = (result.value for result in self.results.values())
            self.flag("differs_in_kind", own.is_finite() & ~theirs.is_finite())
        if self.options.parity:
            error = abs((y.value - r.value) + (y.low_part - r.low_part))
            with self.builder.when(error < math.inf):
                self.grade("certain", error, r)
            with self.builder.when(~(error < math.inf)):
                self.grade_infinite(r)

    def grade(self, group: str, error: Value, reference: Ball) -> None:
        for name, tolerance in (
            ("past_major", major_tolerance(self.output)),
            ("past_gross", GROSS),
        ):
            scale = (
                self.scale if group == "contested" and tolerance != GROSS else self.builder.const(0)
            )
            margin = error - self.allowance(tolerance, reference, scale) - reference.error * 2
            self.add(f"{group}.{name}", margin)
            self.show(name, margin)

    def grade_infinite(self, reference: Ball) -> None:
        """An infinity is no harm where r is within the tolerance of overflowing."""
        y, is_harmless = self.ball("candidate").value, self.no
        if not self.output.is_integer:
            allowed = self.allowance(self.options.tolerances[0], reference, self.builder.const(0))
            is_harmless = self.overflows_like(y, reference) & reference.value.is_finite()
            is_harmless &= abs(reference.value) + allowed >= self.output.overflow_threshold
        margin = is_harmless.select(0.0, math.inf)
        self.add("certain.past_gross", margin)
        self.show("past_gross", margin)

    def overflows_like(self, y: Value, reference: Ball) -> Value:
        """Whether y is what r would round to if it were too large."""
        if not self.output.has_infinity:
            return y.is_nan()
        return y.eq(self.builder.const(math.inf).copysign(reference.value))

    def judge(self, reference: Ball, scale: Ball | None) -> Value:
        """Scores the elements whose reference has a value and is known well enough."""
        if scale:
            self.scale = scale.value.is_finite().select(abs(scale.value) - scale.error, 0)
            size = self.scale.at_least(abs(reference.value)).at_least(2.0**-200)
            reference = balls.unknown_unless(scale.error <= size * 2.0**-30, reference)
        usual = (abs(reference.value) < FAR) & self.is_plainly_known(reference)
        parts = [reference.value, reference.low_part, reference.error, self.yes]
        value, tail, error, judged = self.builder.lazily(
            ~usual, lambda: self.unusual(reference), parts
        )
        with self.builder.when(judged):
            self.judge_results(Ball(value, error * _SAFETY, tail))
        return judged

    def is_plainly_known(self, reference: Ball) -> Value:
        """A quick test, far inside `is_known`."""
        return reference.error <= abs(reference.value).at_least(self.output.least_normal) * 2.0**-40

    def is_known(self, reference: Ball) -> Value:
        """Whether the reference is known well enough to judge by."""
        # The ulp doubles just under a power of two, and the bound must not straddle that step.
        ends = [abs(reference.value) + side * reference.error for side in (-1, 1)]
        return is_tight(reference, self.output) & self.ulp(ends[0].at_least(0)).eq(
            self.ulp(ends[1])
        )

    def unusual(self, reference: Ball) -> list[Value]:
        far, no_value = is_far(reference), reference.value.is_nan() & reference.is_exact
        special = reference.is_exact & ~reference.value.is_finite()
        decided = (self.is_known(reference) & ~reference.value.is_nan()) | far | special
        reference = balls.choose(
            far, balls.exact(self.builder.const(FAR).copysign(reference.value)), reference
        )
        if "baseline" in self.results:
            reference = balls.choose(no_value, self.ball("baseline"), reference)
        gives_nan = self.ball("candidate").value.is_nan()
        # Beside any number NaN is an infinite error, so zero can stand in for r.
        is_regression = no_value & self.is_failing_nan()
        reference = balls.choose(is_regression, balls.exact(self.builder.const(0)), reference)
        undefined = no_value & reference.value.is_nan()
        self.flag("undecided", ~decided)
        self.flag("undefined", undefined)
        self.flag("hides_nan", undefined & ~gives_nan)
        self.flag("nan_unjudged", undefined & gives_nan & self.nan_flags["is_indeterminate"])
        return [reference.value, reference.low_part, reference.error, decided & ~undefined]

    def ulp(self, size: Value) -> Value:
        power = binade(size * (1 + 2.0**-32)).at_least(self.output.least_normal)
        return power * 2.0 ** (1 - self.output.precision)

    def allowance(self, tolerance: Tolerance, reference: Ball, scale: Value) -> Value:
        """The absolute error that a tolerance allows. Its decimal terms are rounded up."""
        size = abs(reference.value) if scale.holds(0) else abs(reference.value).at_least(scale)
        allowed = size.fma(tolerance.rtol * (1 + 2.0**-51), tolerance.atol * (1 + 2.0**-51))
        if not tolerance.ulp:
            return allowed
        by_ulp = self.ulp(size) * tolerance.ulp
        return allowed.at_least(by_ulp) if tolerance.rtol or tolerance.atol else by_ulp

    def measure(self, role: str, error: Value, ulps: Value, reference: Ball) -> None:
        size = abs(reference.value)
        self.add(f"{role}.sum_ulp", ulps)
        self.add(f"{role}.max_ulp", ulps)
        # At large values the reference's own noise would otherwise set the maximum.
        certain = (error > reference.error * 4096).select(error, error - reference.error)
        self.add(f"{role}.max_abs_error", certain)
        is_nonzero = size > reference.error * 1024
        self.add(f"{role}.max_rel_error", is_nonzero.select(error / size, 0))
        self.add(f"{role}.nonzero_for_zero", ~is_nonzero & self.results[role].value.ne(0))
        self.show(f"{role}.ulp", ulps)
        self.show_excess(role, error, reference)

    def show_excess(self, role: str, error: Value, reference: Ball) -> None:
        """The error as a multiple of the tolerance, or of half an ULP if that is more."""
        allowed = self.allowance(self.options.tolerances[0], reference, self.scale)
        self.show(f"{role}.excess", error / allowed.at_least(self.ulp(abs(reference.value)) * 0.5))

    def histogram(self, role: str, measured: Value, ulps: Value) -> None:
        # Rounded up, so that an error a hair above an edge stays above it in f32.
        single = (ulps * (1 + 2.0**-24 - 2.0**-44)).to("f32")
        self.add(f"{role}.above.0", measured & (single > HISTOGRAM_EDGES[0]))
        with self.builder.when(measured & (single > HISTOGRAM_EDGES[1])):
            for slot, edge in list(enumerate(HISTOGRAM_EDGES))[1:]:
                self.add(f"{role}.above.{slot}", single > edge)

    def violations(
        self, role: str, error: Value, ulps: Value, reference: Ball, excused: list[Value]
    ) -> None:
        """For finite, misrounded results. `excused` is what the other side's result excuses."""
        tolerances, is_candidate = self.options.tolerances, role == "candidate"

        def against(number: int) -> Value:
            """Gives whether the error is within the bound of the tolerance."""
            margin = error - self.allowance(tolerances[number], reference, self.scale)
            slack = reference.error * (1 + tolerances[number].rtol)
            with self.builder.when(margin > slack):
                record = self.flag if number == 0 else self.add
                record(f"{role}.finite.{number}", self.yes)
                record(f"{role}.excused.{number}", excused[number])
                # The cell rule reads the candidate's worst, and for improvements the baseline's.
                if number == 0 or (is_candidate and self.other(role)):
                    self.add(f"{role}.worst_ulp.{number}", excused[number].select(0, ulps))
                    self.add(f"{role}.worst_abs.{number}", excused[number].select(0, error))
                if is_candidate and self.options.parity:
                    self.add(f"same_bits.{number}", self.same_bits())
                if is_candidate and number == 0:
                    self.describe_violation(excused[0].select(0, error), ulps, reference)
            return abs(margin) < slack

        def any_near(numbers: list[int]) -> Value:
            return reduce(operator.or_, map(against, numbers), self.no)

        loose = [number for number, tolerance in enumerate(tolerances) if number and tolerance.atol]
        near = any_near([number for number in range(len(tolerances)) if number not in loose])
        if loose:
            may_break = self.may_break([tolerances[number] for number in loose], error, reference)
            near |= self.builder.lazily(may_break, lambda: [any_near(loose)], [self.no])[0]
        if is_candidate:
            self.flag("near_tolerance", near)

    def may_break(self, tolerances: list[Tolerance], error: Value, reference: Ball) -> Value:
        """One test for presets that most errors are far inside. Their rtol is under 1."""
        rtol = min(tolerance.rtol for tolerance in tolerances)
        atol = min(tolerance.atol for tolerance in tolerances)
        return reference.error.fma(2, error) > abs(reference.value).fma(rtol, atol)

    def describe_violation(self, error: Value, ulps: Value, reference: Ball) -> None:
        self.show("candidate.violation_ulp", ulps)
        is_own = error > 0
        if "baseline" in self.results:
            theirs = abs(self.ball("baseline").value - reference.value)
            allowed = self.allowance(self.options.tolerances[0], reference, self.scale)
            is_own &= ~((theirs > allowed.at_least(error * 0.5)) & theirs.is_finite())
        self.show("is_own_error", is_own)
        for name, value in (("ulp", ulps), ("abs", error), ("result", abs(reference.value))):
            self.add(f"own_{name}", is_own.select(value, 0))
        if not self.options.parity:
            lines = [major_tolerance(self.output), GROSS]
            with self.builder.when(self.may_break(lines, error, reference)):
                self.grade("contested", error, reference)
        if self.options.has_rows:
            y = self.ball("candidate").value
            self.add("negative", (y < 0) & (reference.value >= 0))
            self.add("vanished", y.eq(0))

    def least_allowed_ulps(self) -> float:
        """No tolerance is broken, or nearly broken, by an error this small."""
        # A normal |r| is at least 2**(p - 1) ULP, and below that the ulp is the least subnormal.
        per_rtol, least = 2.0 ** (self.output.precision - 1), self.output.least_positive
        return -0.001 + 0.999 * min(
            max(tolerance.ulp, min(tolerance.rtol * per_rtol, tolerance.atol / least))
            for tolerance in self.options.tolerances
        )

    def judge_results(self, reference: Ball) -> None:
        reference = Ball(reference.value, reference.error)  # its second double is in the bound
        size = abs(reference.value)
        per_ulp = (2046 * 2**52 - self.ulp(size).bits()).bits()
        in_range = size < self.output.overflow_threshold
        for role, result in self.results.items():
            error = abs(self.ball(role).value - reference.value)
            ulps, measured = error * per_ulp, in_range & result.value.is_finite()
            with self.builder.when(measured & (error > reference.error)):
                self.measure(role, error, ulps, reference)
            with self.builder.when(~(in_range & (ulps < SURELY_NEAREST))):
                self.classify(role, error, ulps, measured, reference)

    def has_infinite_error(self, role: str, reference: Ball) -> Value:
        """Where r is within its bound of overflowing, its overflow counts as right."""
        y = self.ball(role).value
        may_overflow = abs(reference.value) + reference.error >= self.output.overflow_threshold
        is_right = self.overflows_like(y, reference) & may_overflow
        return ~(y.is_finite() & reference.value.is_finite()) & ~is_right

    def classify(
        self, role: str, error: Value, ulps: Value, measured: Value, reference: Ball
    ) -> None:
        """For results that may not be the nearest."""
        builder, y = self.builder, self.results[role].value

        def near_or_past_overflow() -> list[Value]:
            beyond = abs(reference.value) - self.output.overflow_threshold
            overflows = self.overflows_like(self.ball(role).value, reference) & (beyond > 0)
            return [abs(beyond) <= reference.error, overflows]

        # Mostly it is plain whether a result is the nearest, without rounding the reference.
        is_large = abs(reference.value) > self.output.overflow_threshold / 2
        is_near, right = builder.lazily(is_large, near_or_past_overflow, [self.no, self.no])
        (right,) = builder.lazily(
            (ulps < _SURELY_NOT_NEAREST) | is_near,
            lambda: [self.is_nearest(role, error, reference)],
            [right],
        )
        with builder.when(~measured):
            finite = y.is_finite() & reference.value.is_finite()
            self.add(f"{role}.unmeasured", self.yes)
            self.add(f"{role}.nan", y.is_nan())
            self.add(f"{role}.overflow", abs(y).eq(math.inf) & ~right)
            self.add(f"{role}.missed_overflow", y.is_finite() & ~right)
            if role == "candidate":
                overflows = abs(reference.value) >= self.output.overflow_threshold
                self.add("result_overflows", overflows & reference.value.is_finite())
            with builder.when(finite):
                self.add(f"{role}.beyond_ulp", ulps)
                self.add(f"{role}.beyond_abs", error)
                self.show_excess(role, error, reference)
            with builder.when(~right & ~finite):
                self.infinite_violation(role, reference)
        with builder.when(~right):
            self.add(f"{role}.misrounded", self.yes)
            self.add(f"{role}.underflow", y.eq(0))
            self.histogram(role, measured, ulps)
            with builder.when((ulps > self.least_allowed_ulps()) & (ulps < math.inf)):
                excused = self.no
                if other := self.other(role):
                    is_gross = error > self.allowance(GROSS, reference, builder.const(0))
                    (excused,) = builder.lazily(
                        ~self.results[other].value.is_finite(),
                        lambda: [self.has_infinite_error(other, reference) & ~is_gross],
                        [self.no],
                    )
                self.violations(
                    role, error, ulps, reference, [excused] * len(self.options.tolerances)
                )

    def is_nearest(self, role: str, error: Value, reference: Ball) -> Value:
        """A reference within its bound of a tie may round either way, and is flagged."""
        y = self.results[role].value
        # A bound under fp64's last bit would vanish in the sum.
        radius = reference.is_exact.select(0, abs(reference.value).fma(2.0**-52, reference.error))
        low, high = (rounded(reference.value + side * radius, self.output) for side in (-1, 1))
        right, undecided = y.eq(low) | y.eq(high), low < high
        if not self.output.has_infinity:
            right |= y.is_nan() & (low.is_nan() | high.is_nan())
            undecided |= low.is_nan() ^ high.is_nan()
        with self.builder.when(right & undecided):
            self.flag_tie(role, error - reference.error, reference)
        return right

    def flag_tie(self, role: str, error: Value, reference: Ball) -> None:
        """Where a tolerance does not cover the error, the side of the tie decides the verdict."""
        self.flag("near_tie", self.yes)
        self.add(f"{role}.misrounded_open", self.yes)
        if role == "candidate":
            allowed = partial(self.allowance, reference=reference, scale=self.scale)
            deciding = [~(error <= allowed(tolerance)) for tolerance in self.options.tolerances]
            self.flag("deciding_tie", reduce(operator.or_, deciding))
            self.show("deciding_tie.0", deciding[0])
            for number, test in enumerate(deciding):
                self.add(f"deciding_tie.{number}", test)

    def infinite_violation(self, role: str, reference: Ball) -> None:
        self.flag(f"{role}.infinite", self.yes)
        self.show(f"{role}.excess", self.builder.const(math.inf))
        excused = self.no
        if other := self.other(role):
            own, theirs = self.ball(role).value, self.ball(other).value
            both_infinite = abs(own).eq(math.inf) & abs(theirs).eq(math.inf)
            excused = theirs.is_nan() | own.eq(theirs) | both_infinite
            if not self.output.is_integer:
                excused &= self.has_infinite_error(other, reference)
        self.flag(f"{role}.unexcused", ~excused)
        if role == "candidate" and not self.options.parity:
            with self.builder.when(~excused):
                self.grade_infinite(reference)
