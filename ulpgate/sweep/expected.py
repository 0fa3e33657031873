"""The exact values that the scorer is given, and how well they must be known."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ulpgate.approximations.codegen.ir import Value
from ulpgate.approximations.numbers.formats import Format
from ulpgate.reference.balls import Ball
from ulpgate.reference.pointwise import FAR


@dataclass(frozen=True)
class Expected:
    """What the exact formulas give at one input, as balls with no scale."""

    reference: Ball
    scale: Ball | None = None
    precondition: Ball | None = None
    tight: Value | None = None  # `is_tight` of the reference, if that is known already
    is_masked: Value | None = None  # the row holds -inf, and is judged only where r is finite
    nan_flags: Mapping[str, Value] = field(default_factory=dict)  # named as in NAN_FLAGS


def is_tight(reference: Ball, output: Format) -> Value:
    """Whether the bound is under 2**-12 ULP, a quarter of what the figures are good to."""
    size = (abs(reference.value) > output.least_normal).select(
        abs(reference.value), output.least_normal
    )
    return reference.error < size * 2.0 ** -(output.precision + 12)


def is_far(reference: Ball) -> Value:
    return (abs(reference.value) - reference.error > FAR) & reference.value.is_finite()
