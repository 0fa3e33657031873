"""Judges the results at which r and the baseline are infinite, where no yardstick applies.

An infinite r is meant if a constant put it there, as a mask's does, or if it stays on small inputs,
as a pole's does. That of `log(1 + exp(x))` only shows the limits of fp64.
"""

import math
from typing import Any

import numpy as np
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ulpgate.approximations.numbers.formats import Array
from ulpgate.tensors.formats import Tensor, extremes, values_of
from ulpgate.tensors.yardstick import Regression, Results

VAST = 1e30  # finite, and yet it outweighs any result
_STAND_IN = 1e4  # from this magnitude on, code means an infinity by a finite value
_SMALL_EXPONENT = -10


class FiniteConstants(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        def finite(number: float) -> float:
            return math.copysign(VAST, number) if math.isinf(number) else number

        args, keywords = tree_map_only(float, finite, (args, keywords or {}))
        return function(*args, **keywords)


def scaled_down(tensor: Tensor) -> Tensor:
    sizes = np.abs(values_of(tensor))
    exponent = math.frexp(sizes.max(initial=0, where=np.isfinite(sizes)))[1]
    return tensor * 2.0 ** min(_SMALL_EXPONENT - exponent, 0)


@np.errstate(all="ignore")
def judge_infinities(results: Results, is_meant: Array | bool = True) -> list[Regression]:
    """A finite r that overflows may also saturate, or give NaN."""
    if not (is_lost := np.isinf(wanted := values_of(results.baseline))).any():
        return []
    given, exact = values_of(results.candidate), values_of(results.exact)
    largest, signs = extremes(results.baseline.dtype)[1], np.sign(wanted)
    is_lost &= given != wanted
    for values in (exact, *map(values_of, results.moved)):
        is_lost &= values * signs > largest
    stands_in, is_infinite = given * signs >= min(_STAND_IN, largest / 2), np.isinf(exact)
    is_lost &= np.where(is_infinite, is_meant, ~stands_in & ~np.isnan(given))
    if (is_gross := is_lost & is_infinite & ~stands_in).any():
        return [results.regression("lost_infinity", "critical", is_gross.argmax())]
    return [results.regression("lost_infinity", "edge", at) for at in np.flatnonzero(is_lost)[:1]]
