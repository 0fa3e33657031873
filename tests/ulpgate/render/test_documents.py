import csv
import io
import random
from html import unescape
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import ulpgate
from ulpgate.gate import Expectation, SuiteOutcome
from ulpgate.render.document import Code, Heading, Items, Table, code, to_markdown, to_text
from ulpgate.render.reports import full_document, short_document, title
from ulpgate.render.tables import as_csv, as_markdown
from ulpgate.schema.report import Report, ResultWarning

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
# Broken from 256 on, and so safe only as it is zoomed here.
ZOOMED = {
    "baseline": {"formula": "abs(x)", "ftz": True},
    "candidate": {"formula": "sqrt(x*x)", "contract": True},
    "reference": "fabs(x)",
    "dtype": "fp16",
    "ranges": {"x": [1.5, 200]},
    "precondition": "x != 77",
    "scale": "3*x",
    "tolerance": {"ulp": 7},
    "samples": 999,
    "seed": 4242,
}


def suite_of(report):
    return SuiteOutcome("suite", [Expectation().assess(report)])


def junit_text(report):
    return "".join(ElementTree.fromstring(suite_of(report).junit_xml().encode()).itertext())


OUTPUTS = {
    "short": lambda report: to_text(short_document(report)),
    "verbose": lambda report: to_text(full_document(report)),
    "markdown": lambda report: unescape(PARSER.render(as_markdown(report))),
    "csv": as_csv,
    "suite markdown": lambda report: unescape(PARSER.render(suite_of(report).markdown())),
    "junit": junit_text,
}


@pytest.fixture(scope="module")
def zoomed():
    return ulpgate.evaluate(**ZOOMED)


@pytest.fixture(scope="module")
def broken():
    return ulpgate.evaluate(**{name: ZOOMED[name] for name in ("baseline", "candidate", "dtype")})


@pytest.mark.parametrize("output", OUTPUTS)
def test_every_output_says_what_was_judged(zoomed, output):
    report = zoomed.model_copy(deep=True)
    report.results[0].warnings = [ResultWarning(code="nan_dropped", message="It hides a NaN.")]
    report.results[0].simulated = True
    stated = ["[1.5, 200]", "x != 77", "3*x", "7 ULP", "999", "4242", "ftz=true", "contract=true"]
    stated += ["nan_dropped", "It hides a NaN.", "simulated", "fp16"]
    stated += [] if output == "short" else ["sqrt(x*x)", "abs(x)", "fabs(x)"]
    text = OUTPUTS[output](report)
    assert [words for words in stated if words not in text] == []


@pytest.mark.parametrize("output", OUTPUTS)
def test_points_and_the_blamed_line_are_in_every_output(output):
    report = ulpgate.evaluate(candidate="sqrt(x*x)", dtype="fp16", points={"x": [123, 304]})
    report.results[0].witnesses[0].line = 57
    text = OUTPUTS[output](report)
    assert "[123, 304]" in text
    assert (
        next(csv.DictReader(io.StringIO(text)))["line"] == "57"
        if output == "csv"
        else ("at line 57" in text)
    )


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_report_from_before_severity_prints_everywhere(broken, output):
    stored = broken.model_dump(mode="json", exclude={"severity"})
    for name in ("severity", "headline", "statements", "warnings", "simulated", "unrepresentable"):
        del stored["results"][0][name]
    stored["results"][0]["summary"] = "Unsafe: it breaks. More follows."
    text = OUTPUTS[output](Report.model_validate(stored))
    assert ("Unsafe: it breaks" in text, "More follows." in text) == (True, True)


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_run_that_stopped_early_shows_no_figure_as_whole(broken, output):
    report = broken.model_copy(deep=True)
    result = report.results[0]
    result.stopped_early, result.headline, result.summary = True, "critical: inf", "critical: inf."
    result.inputs = result.regressions = result.candidate.violations = 987_654
    text = OUTPUTS[output](report).replace(",", "")
    assert "987654" not in text


def test_a_mild_severity_of_a_run_that_stopped_early_is_no_promise(broken):
    result = broken.results[0].model_copy(update={"stopped_early": True, "severity": "minor"})
    assert "may be worse" in title(result)


def test_the_short_report_tells_of_its_witness_once(broken):
    place = f"{broken.results[0].witnesses[0].inputs['x']:g} "
    short, full = (OUTPUTS[name](broken) for name in ("short", "verbose"))
    assert (short.count(f"x = {place}it gives"), full.count(f"x = {place}it gives")) == (1, 1)
    assert "free of violations" in short


def test_markdown_shows_code_as_code(broken):
    html = PARSER.render(as_markdown(broken))
    assert ("<code>x*x</code> overflows" in html, "`" in html) == (True, False)


def test_users_text_is_never_markup():
    draw = random.Random(0)
    pieces = [*"`*_[]()<>|&~#!\\-+. \n\x1b", "``", "1.", "<b>", "a", "&amp;", "](x)", "```"]
    allowed = {"h2", "p", "ul", "li", "table", "thead", "tbody", "tr", "th", "td", "pre", "code"}
    for _ in range(300):
        text = "".join(draw.choices(pieces, k=draw.randint(1, 8))) + "z"
        rows = [["a", "b"], [text, "end"], [code(text), "end"]]
        document = [Heading(text), text, Items([text, code(text)]), Table(rows), Code(text)]
        page = ElementTree.fromstring(f"<body>{PARSER.render(to_markdown(document))}</body>")
        assert [part.tag for part in page] == ["h2", "p", "ul", "table", "pre"], repr(text)
        assert {part.tag for part in page.iter()} <= {"body", *allowed}, repr(text)
        assert len(page.findall(".//li")) == 2, repr(text)
        assert [row[1].text for row in page.iter("tr")] == ["b", "end", "end"], repr(text)
        assert "\x1b" not in to_text(document)
