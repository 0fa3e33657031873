"""What a suite's run came to, as an exit code, JUnit XML and Markdown."""

import re
from collections import Counter
from dataclasses import dataclass
from xml.etree import ElementTree

from ulpgate.gate.expectation import Status

_EXIT_CODES: dict[Status, int] = {"error": 2, "failed": 1, "inconclusive": 3}  # the first wins
_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_MARKUP = re.compile(r"([\\`*_\[\]<>|&~$@#!])")


@dataclass(frozen=True)
class CheckOutcome:
    name: str
    status: Status
    message: str
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]


@dataclass(frozen=True)
class SuiteOutcome:
    name: str
    checks: list[CheckOutcome]

    @property
    def exit_code(self) -> int:
        seen = {check.status for check in self.checks}
        return next((code for status, code in _EXIT_CODES.items() if status in seen), 0)

    def junit_xml(self) -> str:
        counts = Counter(check.status for check in self.checks)
        totals = {
            "name": self.name,
            "tests": str(len(self.checks)),
            "failures": str(counts["failed"] + counts["inconclusive"]),
            "errors": str(counts["error"]),
            "time": f"{sum(check.seconds for check in self.checks):.3f}",
        }
        root = ElementTree.Element("testsuites", totals)
        suite = ElementTree.SubElement(root, "testsuite", totals, skipped="0")
        for check in self.checks:
            case = ElementTree.SubElement(
                suite, "testcase", name=check.name, classname=self.name, time=f"{check.seconds:.3f}"
            )
            if check.passed:
                detail = ElementTree.SubElement(case, "system-out")
            else:
                tag = "error" if check.status == "error" else "failure"
                detail = ElementTree.SubElement(
                    case, tag, message=check.headline, type=check.status
                )
            detail.text = check.message
        ElementTree.indent(root)
        text = _NOT_IN_XML.sub("\ufffd", ElementTree.tostring(root, encoding="unicode"))
        return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'

    def markdown(self) -> str:
        passed = sum(check.passed for check in self.checks)
        lines = [
            f"## {_plain(self.name)}: {passed} of {len(self.checks)} checks passed",
            "",
            "| Check | Outcome | Detail |",
            "|---|---|---|",
        ]
        for check in self.checks:
            status = check.status if check.passed else f"**{check.status}**"
            lines.append(f"| {_plain(check.name)} | {status} | {_plain(check.headline)} |")
        for check in self.checks:
            if check.message != check.headline:
                # Indented code has no fence for a formula's own text to close.
                detail = [f"    {line}" for line in check.message.splitlines()]
                lines += ["", f"### {_plain(check.name)}", "", *detail]
        return "\n".join(lines) + "\n"


def _plain(text: str) -> str:
    return _MARKUP.sub(r"\\\1", " ".join(text.split()))
