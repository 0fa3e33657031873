"""Exact identities that take the cancellation out of references as people write them."""

import re

from ulpgate.approximations.language.graph import Graph, GraphBuilder, Node
from ulpgate.approximations.language.rewrite import Term, Terms, rebuild, rewrite
from ulpgate.approximations.semantics.expansion import rational_constant, template


def _where_close(difference: str, stable: str) -> tuple[str, str]:
    """The test holds only for finite operands of one sign, and is rarely an exact equality."""
    same_side = "a > 0 and b > 0" if "sqrt" in difference or "log" in difference else "a*b > 0"
    close = "abs(a) < 1.0137*abs(b) and abs(b) < 1.0137*abs(a)"
    return difference, f"where({close} and {same_side}, {stable}, {difference})"


# Each pair has the same value and the same domain over the extended reals.
_IDENTITIES = (
    ("1 + erf(a)", "erfc(-a)"),
    ("1 - erf(a)", "erfc(a)"),
    ("erf(a) - 1", "-erfc(a)"),
    ("1 - erfc(a)", "erf(a)"),
    ("0.5 + 0.5*erf(a)", "0.5*erfc(-a)"),
    ("1 - normcdf(a)", "normcdf(-a)"),
    ("1 + tanh(a)", "2*sigmoid(2*a)"),
    ("1 - tanh(a)", "2*sigmoid(-2*a)"),
    ("0.5 + 0.5*tanh(a)", "sigmoid(2*a)"),
    ("1 - tanh(a)*tanh(a)", "4*sigmoid(2*a)*sigmoid(-2*a)"),
    ("1 - sigmoid(a)", "sigmoid(-a)"),
    ("log(sigmoid(a))", "-logaddexp(0, -a)"),
    ("exp(a) - 1", "expm1(a)"),
    ("1 - exp(a)", "-expm1(a)"),
    ("1 - cos(a)", "2*sin(a*0.5)**2"),
    ("log(exp(a) + exp(b))", "logaddexp(a, b)"),
    ("log(1 + exp(a))", "logaddexp(0, a)"),
    ("log1p(exp(a))", "logaddexp(0, a)"),
    ("log(1 + a)", "log1p(a)"),
    ("log(1 - a)", "log1p(-a)"),
    ("log(exp(a))", "a"),
    ("a != a", "isnan(a)"),  # two enclosures of one value would overlap for ever
    ("a == a", "not isnan(a)"),
    _where_close("sqrt(a) - sqrt(b)", "(a - b)/(sqrt(a) + sqrt(b))"),
    _where_close("1/sqrt(a) - 1/sqrt(b)", "(b - a)/(b*sqrt(a) + a*sqrt(b))"),
    _where_close("cbrt(a) - cbrt(b)", "(a - b)/(cbrt(a*a) + cbrt(a*b) + cbrt(b*b))"),
    _where_close("log(a) - log(b)", "log1p((a - b)/b)"),
    _where_close("log1p(a) - log(b)", "log1p(((a - b) + 1)/b)"),
    _where_close("atan(a) - atan(b)", "atan((a - b)/(1 + a*b))"),
)
_CALLED = re.compile(r"(\w+)\(")


def conditioned(graph: Graph) -> Graph:
    """The same exact function, with equal subexpressions shared and the identities applied."""
    # The written forms give +0 where the stable ones may give -0.
    sees_zero_sign = any(node.op in ("copysign", "atan2", "rsqrt") for node in graph.nodes)
    rules = (
        (template(before), template(f"{after} + 0" if sees_zero_sign else after))
        for before, after in _usable({node.op for node in graph.nodes})
    )
    return rewrite(rebuild(graph, _without_cast), rules, Terms(rational_constant))


def _usable(operations: set[str]) -> list[tuple[str, str]]:
    """Those whose functions occur, or come of another. Parsing them all would slow each start."""
    usable = [pair for pair in _IDENTITIES if operations.issuperset(_CALLED.findall(pair[0]))]
    reached = operations.union(*(_CALLED.findall(after) for _, after in usable))
    return usable if reached == operations else _usable(reached)


def _without_cast(built: GraphBuilder, node: Node) -> Term | None:
    """Only a conversion of a real to an integer changes an exact value."""
    if node.op != "cast":
        return None
    truncates = node.format.is_integer and not built.nodes[node.args[0]].format.is_integer
    return None if truncates else node.args[0]
