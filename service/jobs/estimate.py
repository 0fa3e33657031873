"""What a plan will cost, to choose its queue and to refuse one that is past the server's limits."""

from dataclasses import dataclass

from ulpgate.plan.planner import Plan
from ulpgate.schema.errors import RequestError
from ulpgate.service.jobs.records import JobSettings
from ulpgate.sweep.case import Case

SHORT_JOB_SECONDS = 10.0
# Fitted by `python -m benchmarks.estimates`. An operation is a node of a case's graphs.
_CASE_SECONDS = 0.5  # compiling the scorer, and the witnesses
_COMPILE_SECONDS = 0.01  # for each operation
_SWEEP_SECONDS = 0.5e-9  # for each operation on each value
_EXACT_SECONDS = 20e-6  # for each element of each operation: witnesses are checked in mpmath
_BASE_BYTES = 400 << 20
_EXACT_BYTES = 330  # for each element of each operation
_SCORING_OPERATIONS = 20
# For each side that is called or simulated, and so is compiled apart from the scorer.
_SOURCE_OPERATIONS = 200
_SOURCE_SECONDS = 3.0
_SWEEPS_WITH_REPAIR = 4


@dataclass(frozen=True)
class Estimate:
    cpu_seconds: float
    memory: int  # bytes at the peak


def estimate(plan: Plan) -> Estimate:
    each = [_of_case(case) for case in plan.cases]
    return Estimate(sum(one.cpu_seconds for one in each), max(one.memory for one in each))


def check_limits(plan: Plan, settings: JobSettings) -> Estimate:
    """Raises `RequestError`."""
    cost, fewer = estimate(plan), "narrow the ranges, take fewer samples or split it"
    shorter = "use shorter rows or fewer operations"
    for what, amount, limit, unit, advice in (
        ("work", plan.work, settings.max_work, "values", fewer),
        ("estimated memory", cost.memory >> 20, settings.max_memory >> 20, "MiB", shorter),
        ("estimated CPU time", cost.cpu_seconds, settings.max_cpu_seconds, "s", fewer),
    ):
        if amount > limit:
            cause = f"its {what} of {amount:,.0f} {unit} is past this server's limit"
            raise RequestError("request", f"{cause} of {limit:,.0f}; {advice}")
    return cost


def _of_case(case: Case) -> Estimate:
    graphs = [*case.exact.values(), *(side.graph for side in case.sides if side.graph)]
    nodes = [node for graph in graphs for node in graph.nodes]
    elements = sum(node.length for node in nodes)
    is_simulated = case.request.backend == "simulator"
    as_code = sum(
        is_simulated or side.graph is None or side.given.library == "cuda" for side in case.sides
    )
    operations = len(nodes) + _SCORING_OPERATIONS + _SOURCE_OPERATIONS * as_code
    seconds = (
        _CASE_SECONDS
        + _SOURCE_SECONDS * as_code
        + _COMPILE_SECONDS * len(nodes)
        + _SWEEP_SECONDS * operations * case.work
        + _EXACT_SECONDS * elements
    )
    sweeps = _SWEEPS_WITH_REPAIR if case.request.repair else 1
    return Estimate(seconds * sweeps, _BASE_BYTES + _EXACT_BYTES * elements)
