"""A small, fixed sample of a case's inputs, for quick looks at code and at proposed repairs."""

from collections.abc import Mapping

import numpy as np

from ulpgate.approximations.numbers.formats import Array, Format
from ulpgate.sweep.blocks import Columns


def sample_inputs(
    count: int,
    dtype: Format,
    lengths: Mapping[str, int],
    spans: Mapping[str, tuple[int, int]],
    points: Columns | None = None,
    everyday_share: float = 0.5,
) -> Columns:
    """Of given `points`, at most `count`, evenly spaced."""
    if points is not None:
        return {
            name: dtype.round(_spaced(values, name in lengths, count))
            for name, values in points.items()
        }
    random = np.random.default_rng(0)
    return {
        name: _drawn(count, dtype, lengths.get(name, 0), span, everyday_share, random)
        for name, span in spans.items()
    }


def _spaced(values: Array, are_rows: bool, count: int) -> Array:
    leading = values.shape[:-1] if are_rows else values.shape
    total = int(np.prod(leading))
    chosen = np.linspace(0, total - 1, min(count, total)).astype(np.int64)
    return np.asarray(values[np.unravel_index(chosen, leading)])


def _drawn(
    count: int, dtype: Format, length: int, span: tuple[int, int], everyday_share: float,
    random: np.random.Generator,
) -> Array:  # fmt: skip
    """Values from all over the range, and of everyday size. Rows are noise about such a value."""
    low, high = dtype.values(span).tolist()
    anywhere = dtype.values(random.integers(*span, count, endpoint=True))
    everyday = random.choice([-1, 1], count) * 2 ** random.uniform(-6, 6, count)
    is_everyday = (random.random(count) < everyday_share) & (low <= everyday) & (everyday <= high)
    values = np.where(is_everyday, everyday, anywhere)
    if length:
        noise = random.standard_normal((count, length))
        spread = 2.0 ** random.choice([0, 0, -3, -6, -9], (count, 1))
        spread = spread if everyday_share < 1 else np.ones_like(spread)
        values = values[:, None] * ((spread < 1) + spread * noise)
    if everyday_share < 1:  # a row of zeros is as padding is
        first = [0] if length else [0, low, high, 1, -1, 2][:count]
        values[: len(first)] = first
    return dtype.round(np.clip(values, low, high), saturate=True)
