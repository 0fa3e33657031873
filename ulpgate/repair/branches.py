"""Clamps and branches, at round numbers that keep a margin from where a formula breaks."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.language.rewrite import Term
from ulpgate.approximations.numbers.formats import FP32, Array
from ulpgate.explain.wording import short
from ulpgate.repair.examples import as_examples
from ulpgate.repair.formulas import Change, Formulas
from ulpgate.repair.quick_check import Errors, QuickCheck

Assess = Callable[[Term], Errors | None]  # None for what is no formula in this case
_EXPONENTIALS = ("exp", "exp2", "expm1", "sinh", "cosh")
_LEADING_DIGITS = (1, 2, 5, 4, 3, 8, 6, 1.5)  # the roundest first
_ROUND = {
    float(f"{digits}e{power}"): rank
    for rank, digits in enumerate(_LEADING_DIGITS)
    for power in range(-6, 39)
}
_ROUND_NUMBERS = sorted(_ROUND)
# A branch takes over before the formula has used this share of the tolerance.
_SHARE = 0.6
_TAILS = ("0", "a", "-a", "{limit}", "{slope}*a", "exp(a)", "a*exp(a)", "exp(-a)", "1/a")
_POLES = (0, 1, -1, 2)
_MOST_POINTS = 4
_SAMPLES = 48
_MOST_COEFFICIENTS = 7
_POLYNOMIAL_REACH = 2


def _roundest(window: Sequence[float]) -> float:
    """Of ascending limits that all work. The last is nearest the failure, so it goes first."""
    return min(window[1:-1] or window[:1], key=_ROUND.__getitem__)


def _spelled(value: float) -> str:
    return short(value + 0, FP32)


def clamps(
    terms: Formulas, root: Term, errors: Errors, assess: Assess, values: Callable[[Term], Array]
) -> Iterator[Change]:
    """Where results are infinite or NaN: an exponent, or else a variable, held back."""
    for site, users in _sites(terms, root):

        def clamped(formula: str, site: Term = site, users: list[Term] = users) -> Term:
            inner = {site: terms.read(formula, a=site)}
            return terms.replaced(root, {user: terms.replaced(user, inner) for user in users})

        def badness(formula: str) -> tuple[float, float]:
            found = assess(clamped(formula))
            return found.score()[1:3] if found else (math.inf, math.inf)

        ends = {}
        for sign, limited in ((-1, "max(a, -{:g})"), (1, "min(a, {:g})")):
            sizes = (sign * values(site)).max(axis=1)[errors.is_infinite]
            if not (sizes > 1).any():
                continue
            below = [x for x in _ROUND_NUMBERS if 1 <= x < sizes[sizes > 1].min()]
            if badness(limited.format(below[-1])) < errors.score()[1:3]:
                tried = {x: badness(limited.format(x)) for x in below[:17] + below[17:][-3:]}
                window = [limit for limit, bad in tried.items() if bad == min(tried.values())]
                ends[limited] = _roundest(window)
        quote = terms.quoted(site) or "the exponent"
        if len(ends) == 2:
            low, high = ends.values()
            yield f"clamp {quote} to [-{low:g}, {high:g}]", clamped(f"clamp(a, -{low:g}, {high:g})")
        elif ends:
            formula = next(iter(ends)).format(*ends.values())
            yield f"clamp {quote} at {formula[7:-1]}", clamped(formula)


def _sites(terms: Formulas, root: Term) -> Iterator[tuple[Term, list[Term]]]:
    """What might be clamped, and the terms within which to do it."""
    varying = terms.varying(root)
    exponents: dict[Term, list[Term]] = {}
    for user in (term for term in varying if terms[term].op in _EXPONENTIALS):
        site = terms[user].args[0]
        while (
            terms[site].op in ("mul", "neg") and len(rest := {*terms[site].args} & {*varying}) == 1
        ):
            if terms[site].args.count(*rest) > 1:
                break
            (site,) = rest
        exponents.setdefault(site, []).append(user)
    yield from exponents.items()
    yield from ((term, [root]) for term in varying if terms[term].op == "variable")


class Branches:
    """For one scalar variable: other formulas for the tails, near zero and at lone inputs."""

    def __init__(
        self,
        terms: Formulas,
        check: QuickCheck,
        lowered: Callable[[Term], Graph | None],
        has_few_failures: bool,
    ) -> None:
        """`has_few_failures` says that a sweep of every input found so few that all are known."""
        self.terms, self.check, self.lowered = terms, check, lowered
        self.has_few_failures = has_few_failures
        self.name = check.case.variables[0]
        self.x = terms.read(self.name)
        self._near_zero = lru_cache(self._fitted)

    def patched(self, root: Term, errors: Errors) -> Change | None:
        inputs = self.check.columns[self.name].astype(np.float64)
        failing, loose, steps = errors.regressions > 0, errors.worst > _SHARE, []
        for find in (self._points, self._upper_tail, self._lower_tail, self._middle, self._points):
            for test, filler, covered in find(inputs, failing, loose):
                failing = failing & ~covered
                arm = self.terms.read(filler, a=self.x)
                condition = self.terms.read(test, a=self.x)
                root = self.terms.read("where(a, b, c)", a=condition, b=arm, c=root)
                what = "a polynomial" if "fma" in filler else self.terms.quoted(arm)
                steps.append(f"to {what} where {self.terms.quoted(condition)}")
        return (f"branch {', and '.join(steps)}", root) if steps else None

    def _fits(self, filler: str, check: QuickCheck) -> Array:
        graph = self.lowered(self.terms.read(filler, a=self.x))
        return check.errors(graph).worst <= _SHARE if graph else np.zeros(len(check.examples), bool)

    def _points(self, inputs: Array, failing: Array, _: Array) -> Iterator[tuple[str, str, Array]]:
        """Any other input would only hide a witness from the next sample."""
        points = np.unique(inputs[failing]).tolist()
        for point in points if len(points) <= _MOST_POINTS else ():
            value = self.check.case.output.round(self.check.target[inputs == point][0, 0]).item()
            if (self.has_few_failures or point in _POLES) and not math.isnan(value):
                yield f"a == {_spelled(point)}", _spelled(value), inputs == point

    def _upper_tail(self, *found: Array) -> Iterator[tuple[str, str, Array]]:
        return self._tail("a > {:g}", *found)

    def _lower_tail(self, inputs: Array, *masks: Array) -> Iterator[tuple[str, str, Array]]:
        return self._tail("a < -{:g}", -inputs, *masks)

    def _tail(
        self, test: str, sizes: Array, failing: Array, loose: Array
    ) -> Iterator[tuple[str, str, Array]]:
        """The first of the formulas that take over the most failures, from some size on."""
        if not (failing & (sizes > 1)).any():
            return
        far = sizes.argmax()
        limit = float(np.nan_to_num(self.check.target[far, 0]))
        slope = limit / self.check.columns[self.name][far].item()
        options = []
        for filler in (x.format(limit=f"{limit:.9g}", slope=f"{slope:.9g}") for x in _TAILS):
            start = sizes[~self._fits(filler, self.check)].max(initial=1)
            end = sizes[loose & (sizes > start)].min(initial=math.inf)
            beyond = [x for x in _ROUND_NUMBERS if start <= x < sizes[far]]
            if beyond:
                edge = _roundest([x for x in beyond if x < end] or beyond[:1])
                options.append((int((failing & (sizes > edge)).sum()), filler, edge))
        count, filler, edge = max(options, key=lambda option: option[0], default=(0, "", 0))
        if count:
            yield test.format(edge), filler, sizes > edge

    def _middle(
        self, inputs: Array, failing: Array, loose: Array
    ) -> Iterator[tuple[str, str, Array]]:
        near = np.abs(inputs) < _POLYNOMIAL_REACH
        for wrong in (loose, failing) if (failing & near).any() else ():
            extent = np.abs(inputs[wrong & near]).max(initial=0)
            reach = next(x for x in _ROUND_NUMBERS if x > 1.1 * extent)
            if filler := self._near_zero(reach):
                yield f"abs(a) < {reach:g}", filler, np.abs(inputs) < reach
                return

    def _fitted(self, reach: float) -> str | None:
        """The cheapest formula that can stand for the reference within `reach` of zero."""
        case = self.check.case
        spans = case.spans[self.name], case.dtype.span(-reach, reach)
        first, last = max(span[0] for span in spans), min(span[1] for span in spans)
        spaced = case.dtype.values(np.linspace(first, last, _SAMPLES).round().astype(np.int64))
        inputs = np.append(spaced, case.dtype.round(np.linspace(spaced[0], spaced[-1], _SAMPLES)))
        check = QuickCheck(self.check.runner, as_examples({self.name: inputs}), None)
        target = check.target[:, 0]
        usable = np.isfinite(target) & (target != 0) & (np.abs(inputs) >= reach / 64)
        fits = _polynomials(inputs[usable].astype(np.float64), target[usable], reach)
        return next((x for x in ("0", "1", "a", "-a", *fits) if self._fits(x, check).all()), None)


def _polynomials(inputs: Array, target: Array, reach: float) -> Iterator[str]:
    """Least-squares fits of the relative error about zero, by Horner's rule."""
    for count in range(1, min(_MOST_COEFFICIENTS, len(inputs)) + 1):
        for stride, base in ((2, "a*a"), (1, "a")):
            for lowest in range(3):
                powers = lowest + stride * np.arange(count)
                basis = (inputs[:, None] / reach) ** powers / target[:, None]
                with np.errstate(all="ignore"):
                    fitted = np.linalg.lstsq(basis, np.ones(len(inputs)))[0] / reach**powers
                *rest, formula = map(_spelled, FP32.round(fitted, saturate=True).tolist())
                for coefficient in reversed(rest):
                    formula = f"fma({formula}, {base}, {coefficient})"
                yield formula + "*a" * lowest
