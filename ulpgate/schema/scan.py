"""The report on a whole model, as every way out gives it."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from ulpgate.schema.numbers import Number
from ulpgate.schema.report import Envelope, Grade, Severity, Verdict

SCAN_FORMATS = ("fp16", "bf16")
FindingCause = Literal[
    "overflow", "underflow", "constant", "domain", "cancellation", "rounding", "kernel"
]


class Finding(BaseModel):
    """A first cause. An error that only follows from an earlier one is not a finding."""

    nodes: list[str]
    severity: Severity
    cause: FindingCause
    summary: str
    tensor: str = Field(description="The tensor that overflows or loses its value.")
    output_error: Number | None = Field(
        default=None,
        description="The model's, from this cause alone; null where it needs no node kept.",
    )
    request: dict[str, Any] | None = Field(
        default=None, description="For `evaluate`: reproduces it on the worst rows."
    )


class Rewrite(BaseModel):
    """A catalogue entry, judged on the activations of one site where its baseline occurs."""

    approximation: str
    nodes: list[str]
    verdict: Verdict
    severity: Severity | None = None
    summary: str = ""
    max_abs_error: Number | None = Field(
        default=None, description="The rewrite's, at this site; null if no result was measured."
    )
    baseline_max_abs_error: Number | None = None
    output_error: Number | None = Field(
        default=None,
        description="The model's, with this rewrite made at all of its sites outside `keep_fp32`;"
        " its `element_error` or `ruined_error` where the norm hides those.",
    )


class Headroom(BaseModel):
    tensor: str
    node: str | None = Field(description="What computes it; null for an input of the model.")
    max_abs: Number = Field(description="Its largest finite magnitude in fp32.")
    headroom: Number = Field(description="The format's largest value over that; below 1 overflows.")


class Unjudged(BaseModel):
    nodes: list[str]
    reason: str


class ScanReport(Envelope):
    """`request` has the names of `model` and `inputs`, and `dtype`.

    A major or critical model is `unsafe`. Another is `likely_safe`, since a batch is a sample, if
    the scan is `complete` and `element_error` is within the limit, and else `inconclusive`.
    """

    kind: Literal["scan"] = "scan"
    severity_meanings: dict[Severity, str] = Field(
        default={}, description="What each severity stands for, in this format."
    )
    complete: bool = Field(
        default=False, description="All of the model's arithmetic was run in the format."
    )
    summary: str = ""
    arithmetic: str = Field(default="", description="What was assumed, accumulators included.")
    output_error: Number | None = Field(
        default=None,
        description="|low - fp32|/|fp32| in the 2-norm, the worst over the outputs that ran.",
    )
    element_error: Number | None = Field(
        default=None,
        description="The same without a mask's fill, or the share of integers or booleans that"
        " differ: the worst over such outputs. Null if there is none.",
    )
    ruined_error: Number | None = Field(
        default=None, description="Of the worst ruined row or column of an output; null if none is."
    )
    findings: list[Finding] = Field(default=[], description="Worst first.")
    rewrites: list[Rewrite] = []
    headroom: list[Headroom] = Field(default=[], description="Least first.")
    keep_fp32: list[str] = Field(default=[], description="Nodes, none of them spare.")
    output_error_kept: Number | None = Field(default=None, description="With `keep_fp32` kept.")
    element_error_kept: Number | None = Field(default=None, description="With `keep_fp32` kept.")
    output_error_written: Number | None = Field(
        default=None, description="Of the saved model, run whole on ONNX Runtime's CPU provider."
    )
    write_error: str | None = Field(default=None, description="Why it could not be saved.")
    unjudged: list[Unjudged] = []

    def grades(self) -> list[Grade]:
        # A finding is worse than its model where the norm hides the loss.
        at_worst = self.findings[0].severity if self.findings else None
        is_partial = self.verdict == "inconclusive" or not self.complete
        return [Grade(self.verdict, self.severity, at_worst=at_worst, is_partial=is_partial)]
