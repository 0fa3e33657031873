"""Why a result is wrong, before it is worded into a witness."""

from dataclasses import dataclass, field

from ulpgate.schema.report import Cause, Step


@dataclass(frozen=True)
class Blame:
    cause: Cause
    culprit: str
    trace: list[Step] = field(default_factory=list)
    line: int | None = None  # in the user's source
    reason: str = ""  # a clause to follow "because", where the cause's usual one would mislead
