import platform

import gmpy2
import numpy as np
import pytest

import ulpgate
from benchmarks.glibc_expf import PUBLISHED_ULP, glibc_expf


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_expf_is_within_its_published_error_and_misrounds_where_mpfr_says():
    expf, ends = glibc_expf(), [1, 1 + 2.0**-6]
    result = ulpgate.evaluate(candidate=expf, reference="exp(x)", dtype="fp32", ranges={"x": ends})
    inputs = (1 + np.arange(2**17 + 1) * 2.0**-23).astype(np.float32)
    with gmpy2.context(precision=24):
        nearest = np.array([float(gmpy2.exp(x)) for x in inputs.tolist()])
    measures = result.results[0].candidate
    assert (result.verdict, result.results[0].inputs) == ("safe", len(inputs))
    assert measures.misrounded == np.count_nonzero(expf(inputs) != nearest) > 0
    assert 0.5 < measures.max_ulp <= PUBLISHED_ULP
