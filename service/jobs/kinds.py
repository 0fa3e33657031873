"""What differs between the kinds of job, once one is accepted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ulpgate.api import Progress
from ulpgate.render.comparisons import comparison_document, trial_rows
from ulpgate.render.document import to_markdown
from ulpgate.render.scans import scan_document
from ulpgate.render.tables import as_csv, as_markdown, csv_text
from ulpgate.schema.comparison import ComparisonReport
from ulpgate.schema.report import Report
from ulpgate.schema.scan import ScanReport
from ulpgate.service.jobs import comparisons, evaluations, scans
from ulpgate.service.jobs.records import Finished, Work

AnyReport = Report | ComparisonReport | ScanReport


@dataclass(frozen=True)
class Kind:
    report: type[AnyReport]
    run: Callable[[Work, Progress], Finished]  # in a worker
    exports: dict[str, Callable[[Any], str]]  # by format


KINDS = {
    "evaluation": Kind(Report, evaluations.run, {"csv": as_csv, "markdown": as_markdown}),
    "comparison": Kind(
        ComparisonReport,
        comparisons.run,
        {
            "csv": lambda report: csv_text(trial_rows(report)),
            "markdown": lambda report: to_markdown(comparison_document(report)),
        },
    ),
    "scan": Kind(
        ScanReport, scans.run, {"markdown": lambda report: to_markdown(scan_document(report))}
    ),
}
