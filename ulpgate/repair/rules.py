"""Changes to a formula that keep its exact value. They only propose: a sweep decides."""

from collections.abc import Collection, Iterator, Mapping

from ulpgate.approximations.language.graph import REDUCTIONS, Node
from ulpgate.approximations.language.parser import parse
from ulpgate.approximations.language.rewrite import Rule, Term
from ulpgate.repair.formulas import Change, Formulas

AGAINST_ZERO = "guard against zero"
_PLACE = " in "  # parts a step from where it was taken

# In a pattern, a, b, c and d stand for any expressions.
# fmt: off
_TABLE = {
    "use log1p": (
        ("log(1 + a)", "log1p(a)"),
        ("log(1 - a)", "log1p(-a)"),
        ("log((1 + a)/(1 - a))", "log1p(a) - log1p(-a)"),
        ("log(a + sqrt(a*a + 1))", "m = abs(a); r = 1/m\n"
                                   "copysign(where(m < 1, log1p(m + m*m/(1 + hypot(1, m))),"
                                   " log(m) + log1p(hypot(1, r))), a)"),
        ("log(a + sqrt(a*a - 1))", "log(a) + log1p(sqrt(a - 1)*sqrt(a + 1)/a)"),
        ("log(1 - exp(a))", "where(a > -0.7, log(-expm1(a)), log1p(-exp(a)))"),
        ("log(cosh(a))", "m = abs(a); s = sinh(m*0.5)\n"
                         "where(m < 10, log1p(2*s*s), m + (log1p(exp(-2*m)) - log(2)))"),
        ("log(a/(1 - a))", "where(a < 0.25, log(a/(1 - a)), log1p((2*a - 1)/(1 - a)))"),
    ),
    "use expm1": (
        ("exp(a) - 1", "expm1(a)"),
        ("1 - exp(a)", "-expm1(a)"),
        ("exp(a) - exp(b)", "expm1(a) - expm1(b)"),
        ("(exp(a) - 1)/(exp(a) + 1)", "t = expm1(-abs(a)); copysign(t/(2 + t), a)"),
        ("1 - 2/(exp(a) + 1)", "t = expm1(-abs(a)); copysign(t/(2 + t), a)"),
        ("2*sigmoid(a) - 1", "t = expm1(-abs(a)); copysign(t/(2 + t), a)"),
    ),
    "use the function itself": (
        ("expm1(a) + 1", "exp(a)"),
        ("elu(a) + 1", "where(a > 0, a + 1, exp(a))"),
        ("where(a, b, expm1(c)) + 1", "where(a, b + 1, exp(c))"),
        ("where(a, b, exp(c) - 1) + 1", "where(a, b + 1, exp(c))"),
        ("log1p(a - 1)", "log(a)"),
        ("(exp(a) - 1)/(exp(a) + 1)", "tanh(a*0.5)"),
        ("(1 - exp(a))/(1 + exp(a))", "tanh(a*-0.5)"),
        ("(exp(a) - exp(-a))/(exp(a) + exp(-a))", "tanh(a)"),
        ("sinh(a)/cosh(a)", "tanh(a)"),
        ("1 - 2/(exp(a) + 1)", "tanh(a*0.5)"),
        ("2/(1 + exp(a)) - 1", "tanh(a*-0.5)"),
        ("2*sigmoid(a) - 1", "tanh(a*0.5)"),
        ("1/(1 + exp(-a))", "sigmoid(a)"),
        ("(exp(a) - exp(-a))/2", "sinh(a)"),
        ("(exp(a) - exp(-a))*0.5", "sinh(a)"),
        ("(exp(a) + exp(-a))/2", "cosh(a)"),
        ("(exp(a) + exp(-a))*0.5", "cosh(a)"),
        ("log(a + sqrt(a*a + 1))", "asinh(a)"),
        ("log(a + sqrt(a*a - 1))", "acosh(a)"),
        ("pi/2 - asin(a)", "acos(a)"),
        ("log(a)/log(2)", "log2(a)"),
        ("log(a)/log(10)", "log10(a)"),
        ("exp(a*log(2))", "exp2(a)"),
        ("pow(a, 1/3)", "cbrt(a)"),
        ("a*rsqrt(a)", "sqrt(a)"),
        ("a - trunc(a/b)*b", "fmod(a, b)"),
        ("a - floor(a/b)*b", "r = fmod(a, b); where(r != 0 and (r < 0) != (b < 0), r + b, r)"),
    ),
    "use hypot": (
        ("sqrt(a*a + b*b)", "hypot(a, b)"),
        ("sqrt(a*a + b*b + c*c)", "hypot(hypot(a, b), c)"),
        ("sqrt(1 + a*a)", "hypot(1, a)"),
    ),
    "use the complementary function": (
        ("1 + erf(a)", "erfc(-a)"),
        ("1 - erf(a)", "erfc(a)"),
        ("1 - erfc(a)", "erf(a)"),
        ("1 + tanh(a)", "2*sigmoid(2*a)"),
        ("1 - tanh(a)", "2*sigmoid(-2*a)"),
        ("1 - tanh(a)*tanh(a)", "4*sigmoid(2*a)*sigmoid(-2*a)"),
        ("1 - sigmoid(a)", "sigmoid(-a)"),
        ("0.5 + 0.5*tanh(a)", "sigmoid(2*a)"),
        ("0.5 + 0.5*erf(a)", "0.5*erfc(-a)"),
        ("1 + (exp(a) - 1)/(exp(a) + 1)", "2/(1 + exp(-a))"),
        ("1 - 1/(1 + exp(a))", "1/(1 + exp(-a))"),
        ("1 - normcdf(a)", "normcdf(-a)"),
        ("1 - cos(a)", "s = sin(a*0.5); 2*s*s"),
    ),
    "subtract the maximum": (
        ("log(exp(a) + exp(b))", "max(a, b) + log1p(exp(-abs(a - b)))"),
        ("log(1 + exp(a))", "max(a, 0) + log1p(exp(-abs(a)))"),
        ("log1p(exp(a))", "max(a, 0) + log1p(exp(-abs(a)))"),
        ("log(sigmoid(a))", "min(a, 0) - log1p(exp(-abs(a)))"),
        ("log(1 - sigmoid(a))", "-max(a, 0) - log1p(exp(-abs(a)))"),
        ("log(sum(exp(a)))", "m = amax(a); m + log(sum(exp(a - m)))"),
        ("log(1/(1 + exp(-a)))", "min(a, 0) - log1p(exp(-abs(a)))"),
        ("log(exp(a) - 1)", "a + log(-expm1(-a))"),
        ("log(expm1(a))", "a + log(-expm1(-a))"),
        ("log(exp(a)/sum(exp(a)))", "s = a - amax(a); s - log(sum(exp(s)))"),
        ("log(softmax(a))", "s = a - amax(a); s - log(sum(exp(s)))"),
        ("log(exp(a - amax(a))/sum(exp(a - amax(a))))", "s = a - amax(a); s - log(sum(exp(s)))"),
        ("exp(a)/sum(exp(a))", "t = exp(a - amax(a)); t/sum(t)"),
        ("exp(a)/(1 + exp(a))", "t = exp(-abs(a)); where(a > 0, 1, t)/(1 + t)"),
        ("exp(a)/(exp(a) + exp(b))", "t = exp(-abs(a - b)); where(a > b, 1, t)/(1 + t)"),
        ("1/(1 + exp(-a))", "t = exp(-abs(a)); where(a < 0, t, 1)/(1 + t)"),
        ("b/(1 + exp(a))", "t = exp(-abs(a)); where(a > 0, b*t, b)/(1 + t)"),
    ),
    "halve the exponent": (
        ("(exp(a) + exp(-a))/2", "h = exp(abs(a)*0.5); 0.5*h*h + 0.5/h/h"),
        ("(exp(a) + exp(-a))*0.5", "h = exp(abs(a)*0.5); 0.5*h*h + 0.5/h/h"),
    ),
    "multiply out": (("exp(2*log(a))", "a*a"), ("exp(3*log(a))", "a*a*a")),
    "take two passes": (
        ("mean(a*a) - mean(a)*mean(a)", "s = a - mean(a); mean(s*s)"),
        ("sum(a*a/n) - sum(a/n)*sum(a/n)", "s = a - sum(a/n); sum(s*s/n)"),
        ("sum(a*a)/n - (sum(a)/n)*(sum(a)/n)", "s = a - sum(a)/n; sum(s*s)/n"),
        ("mean(a*b) - mean(a)*mean(b)", "mean((a - mean(a))*(b - mean(b)))"),
    ),
    "use fma": (
        ("a*b + c", "fma(a, b, c)"),
        ("a*b - c", "fma(a, b, -c)"),
        ("c - a*b", "fma(-a, b, c)"),
        ("a*b - c*d", "p = c*d; fma(a, b, -p) - fma(c, d, -p)"),
    ),
    "cancel by algebra": (
        ("(a + b) - a", "b"),
        ("a - (a - b)", "b"),
        ("log(exp(a))", "a"),
        ("a*a - b*b", "(a - b)*(a + b)"),
        ("1 - a*a", "(1 - a)*(1 + a)"),
        ("a*a - 1", "(a - 1)*(a + 1)"),
        ("sqrt(a) - sqrt(b)", "(a - b)/(sqrt(a) + sqrt(b))"),
        ("sqrt(a + b) - sqrt(a)", "b/(sqrt(a + b) + sqrt(a))"),
        ("sqrt(a) - b", "r = sqrt(a); where(b > 0, (a - b*b)/(r + b), r - b)"),
        ("1/a - 1/b", "((b - a)/a)/b"),
        ("1/(a + b) - 1/a", "(-b/a)/(a + b)"),
        ("a - (a + b)", "-b"),
        ("log1p(expm1(a))", "a"),
        ("exp(log(a))", "a"),
        ("sqrt(a*a)", "abs(a)"),
        ("a + c*(b - a)", "where(c < 0.5, a + c*(b - a), b - (1 - c)*(b - a))"),
        ("fma(a, b, a)", "a*(1 + b)"),
    ),
    "correct for the rounding of the operand": (
        ("log(1 + a)", "u = 1 + a; where(u == 1, a, log(u)*(a/(u - 1)))"),
        ("exp(a) - 1", "u = exp(a)\n"
                       "where(u == 1, a, where(abs(a) < 1, (u - 1)*(a/log(u)), u - 1))"),
        ("exp(a - b)", "s = a - b; v = s - a; t = exp(s)\n"
                       "where(0 < t < inf, fma(t, (a - (s - v)) - (b + v), t), t)"),
        ("exp(a*b)", "p = a*b; t = exp(p); where(0 < t < inf, fma(t, fma(a, b, -p), t), t)"),
        ("floor(a + 0.5)", "f = floor(a); where(a - f >= 0.5, f + 1, f)"),
        ("ceil(a - 0.5)", "f = ceil(a); where(f - a >= 0.5, f - 1, f)"),
    ),
    "reorder the operations": (
        ("(a*b)/c", "a*(b/c)"),
        ("a*(b/c)", "(a*b)/c"),
        ("a/(b*c)", "(a/b)/c"),
        ("(a*b)*c", "a*(b*c)"),
        ("(a + b)/c", "a/c + b/c"),
        ("(a + b)*c", "a*c + b*c"),
        ("(a + b) + c", "a + (b + c)"),
        ("(a + b) - c", "a + (b - c)"),
        ("(a - b) + c", "a + (c - b)"),
        ("a - (b + c)", "(a - b) - c"),
        ("sqrt(a*b)", "sqrt(abs(a))*sqrt(abs(b))"),
        ("sum(a/b)", "sum(a)/b"),
        ("sum(a*b)", "sum(a)*b"),
        ("sum(a)/b", "sum(a/b)"),
        ("mean(a)", "sum(a/n)"),
    ),
    "combine the functions": (
        ("exp(a)*exp(b)", "exp(a + b)"),
        ("exp(a)/exp(b)", "exp(a - b)"),
        ("exp(a*log(b))", "pow(b, a)"),
        ("log(a) - log(b)", "log(a/b)"),
    ),
    "split the logarithm": (
        ("log(a*b)", "log(abs(a)) + log(abs(b))"),
        ("log(a/b)", "log(abs(a)) - log(abs(b))"),
    ),
    "scale by the largest element": (
        ("sqrt(sum(a*a))", "m = amax(abs(a)); s = a/m; where(m == 0, 0, m*sqrt(sum(s*s)))"),
        ("sqrt(mean(a*a))", "m = amax(abs(a)); s = a/m; where(m == 0, 0, m*sqrt(mean(s*s)))"),
        ("a/sqrt(sum(a*a))", "m = amax(abs(a)); s = a/m; where(m == 0, 0, s/sqrt(sum(s*s)))"),
        ("a*rsqrt(mean(a*a) + b)", "m = max(amax(abs(a)), 1); s = a/m\n"
                                   "s*rsqrt(mean(s*s) + b/m/m)"),
        ("a/sqrt(mean(a*a) + b)", "m = max(amax(abs(a)), 1); s = a/m\n"
                                  "s/sqrt(mean(s*s) + b/m/m)"),
    ),
    # Adding and removing a bound cuts each term so short that the leading parts sum exactly.
    "split the sum into exact and small parts": tuple(
        (f"{total}(a)", "s = 2*sum(abs(a)); h = (a + s) - s\n"
                        f"where(2*s < inf, {total}(h) + {total}(a - h), {total}(a))")
        for total in ("sum", "mean")
    ),
    "divide once": (("a/sum(b)", "a*(1/sum(b))"),),
}
# These are tried only where a result is infinite or NaN, and kept only if they help at once.
_GUARDS = {
    "keep the operand within its domain": (
        ("sqrt(a)", "sqrt(max(a, 0))"),
        ("asin(a)", "asin(clamp(a, -1, 1))"),
        ("acos(a)", "acos(clamp(a, -1, 1))"),
    ),
    AGAINST_ZERO: (
        ("a/b", "a/where(b == 0, 1, b)"),
        ("a/b", "where(b == 0, 1, a/b)"),
        ("reciprocal(a)", "where(a == 0, 0, reciprocal(a))"),
        ("rsqrt(a)", "where(a == 0, 0, rsqrt(a))"),
        ("a*b", "where(a == 0, 0, a*b)"),
    ),
    "guard against a wholly masked input": (
        ("amax(a)", "m = amax(a); where(m == -inf, 0, m)"),
        ("a - max(a, b)", "m = max(a, b); a - where(m == -inf, 0, m)"),
    ),
}
# fmt: on
RULES = tuple((step, *sides) for step, rules in (_TABLE | _GUARDS).items() for sides in rules)
# Most steps would fit their own result again, to no purpose.
_REPEATABLE = ("reorder the operations", "cancel by algebra", "use fma")

# These keep the value only of a formula that does not depend on its row's level.
_BY_MAXIMUM = "subtract the maximum", "a - amax(a)"
_BY_MEAN = "subtract the mean first", "a - mean(a)"


def kind_of_step(step: str) -> str:
    """Steps of one kind do the same job, so one repair of each is enough."""
    if step.startswith(("branch", AGAINST_ZERO)):
        return "branch"
    return "clamp" if step.startswith("clamp") else step.partition(_PLACE)[0]


def is_guard(step: str) -> bool:
    return kind_of_step(step) in (*_GUARDS, "clamp", "branch")


def open_steps(taken: set[str]) -> tuple[set[str], set[str]]:
    """The identities, and the guards, that may follow the kinds of step already taken."""
    return _TABLE.keys() - (taken - set(_REPEATABLE)), _GUARDS.keys() - taken


def rewrites(
    terms: Formulas, root: Term, distances: Mapping[Term, int], steps: Collection[str]
) -> Iterator[Change]:
    """Each rule of some steps at each place that it fits, and at all, nearest a culprit first."""
    places = [term for term in terms.varying(root) if terms[term].args]
    found: list[tuple[int, str, Rule, tuple[Term, Term] | None]] = []
    for step, pattern, replacement in RULES:
        if step not in steps:
            continue
        rule = parse(pattern), parse(replacement)
        fits = [(place, new) for place in places for new in terms.rewritten(rule, place)]
        # A term that an earlier change made is next to the trouble.
        found += [(distances.get(place, 1), step, rule, (place, new)) for place, new in fits]
        if len({place for place, _ in fits}) > 1:
            found.append((min(distances.get(place, 1) for place, _ in fits), step, rule, None))
    for _, step, rule, swap in sorted(found, key=lambda fit: (fit[0], fit[1] in _REPEATABLE)):
        if swap:
            quote = terms.quoted(swap[0])
            yield step + (quote and f"{_PLACE}{quote}"), terms.replaced(root, dict([swap]))
        else:
            yield step, _everywhere(terms, rule, root)


def _everywhere(terms: Formulas, rule: Rule, root: Term) -> Term:
    return terms.changed(root, lambda _, term: next(terms.rewritten(rule, term), term))


def passing_nan_on(terms: Formulas, root: Term) -> Change:
    for name in ("min", "max"):
        root = _everywhere(terms, (parse(f"f{name}(a, b)"), parse(f"{name}(a, b)")), root)
    return "use `min` and `max`, which pass NaN on", root


def special_guard(terms: Formulas, root: Term, name: str, value: str, result: float) -> Change:
    """`value` is inf, -inf or nan."""
    test = "isnan({})" if value == "nan" else f"{{}} == {value}"
    variable = terms.add(Node("variable", name=name, text=name))
    term = terms.read(f"where({test.format('a')}, {result!r}, b)", a=variable, b=root)
    return f"give `{result!r}` where `{test.format(name)}`", term


def shifts(terms: Formulas, root: Term, rows: list[str]) -> Iterator[Change]:
    """The formula on rows less their maximum or mean. The caller checks that it is the same."""
    inside = terms.within(root)
    if not any(terms[term].op in (*REDUCTIONS, "mean") for term in inside):
        return
    variables = [term for term in inside if terms[term].op == "variable"]
    variables = [term for term in variables if terms[term].name in rows]
    exponents = [terms[term].args[0] for term in inside if terms[term].op in ("exp", "exp2")]
    step, shift = _BY_MAXIMUM if exponents else _BY_MEAN
    for group in (variables, *([term] for term in dict.fromkeys(variables + exponents))):
        yield step, terms.replaced(root, {term: terms.read(shift, a=term) for term in group})


def distances_from(terms: Formulas, root: Term, culprits: set[Term]) -> dict[Term, int]:
    """How many operations lie between each term and the nearest culprit."""
    inside = [term for term in terms.within(root) if terms[term].args]
    distances = {term: 0 if term in culprits else len(inside) for term in inside}
    links = [(term, arg) for term in inside for arg in terms[term].args if arg in distances]
    for term, arg in (*links, *reversed(links), *links):
        nearest = min(distances[term], distances[arg]) + 1
        distances[term], distances[arg] = (min(distances[end], nearest) for end in (term, arg))
    return distances
