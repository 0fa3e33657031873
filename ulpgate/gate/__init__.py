"""The CI gate: requests, each with an expected verdict or an error budget."""

from ulpgate.gate.assertion import assert_safe
from ulpgate.gate.outcome import CheckOutcome, SuiteOutcome
from ulpgate.gate.suite import run_suite

__all__ = ["CheckOutcome", "SuiteOutcome", "assert_safe", "run_suite"]
