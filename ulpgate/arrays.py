"""Arrays of other libraries, as NumPy arrays."""

from typing import Any

import numpy as np

from approximations.formats import Array


def as_numpy(given: Any) -> Array:
    values = np.asarray(given)
    if values.dtype.kind in "OSUcMmb":
        raise TypeError(f"expected real numbers, not {values.dtype}")
    return values
