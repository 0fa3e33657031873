"""`misrounded` is exact, or says how many results are open."""

import gmpy2
import numpy as np

from tests.judging import judged


def test_the_count_is_exact_in_a_long_sweep():
    """Past 2**64, where some logarithms lie within a polynomial's bound of a tie."""
    first, last = np.float32([2.0**100, 2.0**104]).view(np.uint32)
    x = np.arange(first, last + 1, dtype=np.uint32).view(np.float32)
    doubles = np.log2(x, dtype=np.float64)
    nearest, is_close = doubles.astype(np.float32), abs(doubles * 2**17 % 1 - 0.5) < 2**-18
    with gmpy2.context(precision=24):
        nearest[is_close] = [gmpy2.log2(float(value)) for value in x[is_close]]
    # At each close call it gives the other neighbour, and so is wrong there alone.
    other = np.where(nearest > doubles, -np.inf, np.inf).astype(np.float32)
    results = np.where(is_close, np.nextafter(nearest, other), nearest)

    def log2(values):
        return results[(values.view(np.uint32).astype(np.int64) - first).clip(0, last - first)]

    result = judged(log2, "fp32", reference="log2(x)", ranges={"x": [2.0**100, 2.0**104]})
    assert (result.candidate.misrounded, result.candidate.misrounded_open) == (is_close.sum(), 0)


def test_ties_that_are_too_many_to_decide_are_counted():
    # The exact value is a hair above x/2, which is a tie for every odd subnormal.
    result = judged("x/2", "fp32", reference="gelu(x)", ranges={"x": [0, 2.0**-130]})
    measures, odd = result.candidate, 2**18
    assert measures.misrounded <= odd // 2 <= measures.misrounded + measures.misrounded_open
    assert measures.misrounded + measures.misrounded_open <= odd
    assert f"{measures.misrounded_open:,} results are too near a tie" in result.summary
