"""Numbers as requests and reports spell them: strict JSON, with strings for the rest."""

import math
import re
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema


def read_number(given: Any) -> float:
    """Integers stay integers, so that int64 values survive."""
    if type(given) is float:
        return given
    if getattr(given, "shape", None) == () and hasattr(given, "item"):
        given = given.item()
    if isinstance(given, Fraction | Decimal):
        given = str(given) if isinstance(given, Decimal) else float(given)
    if isinstance(given, str):
        text = given.strip().lower().replace("\u2212", "-")
        try:
            if re.fullmatch(r"[-+]?(\d+|0x[0-9a-f]+)", text) and text not in ("-0", "-0x0"):
                given = int(text, 16 if "x" in text else 10)
            else:
                given = float.fromhex(text) if "0x" in text else float(text)
        except (ValueError, OverflowError):
            raise ValueError(
                f"{given[:40]!r} is not a number, inf, -inf, nan or a hex float"
            ) from None
    if isinstance(given, bool) or not isinstance(given, int | float):
        raise ValueError(f"expected a number, not {type(given).__name__}")
    if isinstance(given, int) and not -(2**63) <= given < 2**63:
        return float(Decimal(given))  # infinite past the largest double, where float() raises
    return given


def write_number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def brief(value: float | None) -> str:
    """For a sentence or a table: three digits, or from a thousand up the whole number."""
    if value is None:
        return ""
    return f"{value:,.0f}" if 1_000 <= abs(value) < 1e9 else f"{value:.3g}"


def few_digits(reference: str, is_integer: bool = False) -> str:
    """Its exponent may be beyond a double's. Beside an integer result, a whole one has all."""
    if reference == "undecided":
        return reference
    if is_integer and (exact := Decimal(reference)).is_finite() and 10**7 <= abs(exact) < 2**66:
        return f"{exact:.1f}".removesuffix(".0")
    mantissa, mark, exponent = reference.partition("e")
    return f"{float(mantissa) + 0:.7g}{mark}{exponent}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


Number = Annotated[
    float,
    PlainValidator(read_number),
    PlainSerializer(write_number, return_type=Any, when_used="json"),
    WithJsonSchema(
        {"anyOf": [{"type": "number"}, {"type": "string", "examples": ["inf", "0x1p-3"]}]}
    ),
]
