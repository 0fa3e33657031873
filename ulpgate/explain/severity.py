"""The severity of each regression in some blocks."""

from collections.abc import Sequence

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.explain.allowance import explained_errors, is_approximation
from ulpgate.sweep.case import Case
from ulpgate.sweep.runner import Sweep
from ulpgate.sweep.verdict import severity_ranks

_OUTPUTS = (
    "reference", "bound", "excluded", "candidate.finite.0", "candidate.excused.0",
    "candidate.unexcused", "differences", "past_major", "past_gross",
)  # fmt: skip


def graded(
    sweep: Sweep, chosen: Array, lost: Array, outputs: Sequence[str] = ()
) -> tuple[Array, dict[str, Array]]:
    """Each element's rank, and outputs. `lost` says which blocks' cells are not excused."""
    case, blocks = sweep.runner.case, sweep.blocks.take(chosen)
    seen = sweep.inspect(chosen, (*_OUTPUTS, *outputs))
    counts = blocks.counts * case.width
    is_regression = seen["candidate.finite.0"] & ~seen["candidate.excused.0"]
    is_regression &= lost[chosen].repeat(counts)
    is_regression |= seen["candidate.unexcused"] | (seen["differences"] & case.request.parity)
    if not case.lengths:
        is_everyday = sweep.is_everyday()[chosen].repeat(counts)
        return element_ranks(case, is_regression, is_everyday, seen), seen

    rows, by_row = blocks.inputs(), {name: seen[name].reshape(-1, case.width) for name in _OUTPUTS}
    is_everyday = case.is_everyday(rows)
    if blocks.masked is not None:
        # -inf is a mask only where it leaves every output finite.
        is_everyday &= ~(
            blocks.masked.repeat(blocks.counts).astype(bool) & by_row["excluded"].any(1)
        )
    is_everyday = is_everyday.repeat(case.width)
    margins = np.where(is_regression, np.maximum(seen["past_major"], seen["past_gross"]), 0)
    explained = explained_errors(sweep.runner, rows, seen["reference"], margins)
    in_full = element_ranks(case, is_regression, is_everyday, seen)
    ranks = element_ranks(case, is_regression, is_everyday, seen, explained)
    if len(at := np.flatnonzero((ranks < in_full).reshape(-1, case.width).any(axis=1))):
        is_off = np.zeros_like(by_row["excluded"])
        lowered = {name: values[at] for name, values in rows.items()}
        exact = by_row["reference"][at], by_row["bound"][at]
        is_off[at] = is_approximation(sweep.runner, lowered, *exact)
        ranks = np.where(is_off.ravel(), in_full, ranks)
    return ranks, seen


def element_ranks(
    case: Case,
    is_regression: Array,
    is_everyday: Array,
    seen: dict[str, Array],
    explained: Array | float = 0.0,
) -> Array:
    """`seen` has how far each error is past the two lines, and `explained` its allowance."""
    past_major, past_gross = seen["past_major"], seen["past_gross"]
    if case.points is not None:
        explained = np.where(past_gross > 0, 0, explained)
    return severity_ranks(is_regression, is_everyday, past_major, past_gross, explained)
