"""The steps of a scan, from a model and a batch to a report."""

import math
import os
import platform
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnxruntime
from pydantic import TypeAdapter, ValidationError

from ulpgate.api import VERSION, Progress
from ulpgate.approximations.numbers.formats import FORMATS, Array, Format
from ulpgate.render.document import code
from ulpgate.scanning.batch import read_batch
from ulpgate.scanning.causes import Fault, FaultAnalysis, range_faults
from ulpgate.scanning.keeping import MAX_TRIALS, Trials, nodes_to_keep
from ulpgate.scanning.measures import CRITICAL_ERROR, MAJOR_ERROR, OutputError, severity_meanings
from ulpgate.scanning.mixed import data_file, write_mixed
from ulpgate.scanning.model import read_model
from ulpgate.scanning.reproduction import reproduce, stretches
from ulpgate.scanning.rewrites import error_with_rewrites, judge_site
from ulpgate.scanning.runtime import Nodes, Runtime
from ulpgate.scanning.sites import find_sites, patterns
from ulpgate.scanning.survey import Survey
from ulpgate.schema.errors import RequestError
from ulpgate.schema.fields import FormatName
from ulpgate.schema.scan import Finding, Headroom, Rewrite, ScanReport, Unjudged

_HEADROOM_LISTED = 10
_MOST_REQUESTS = 32
_ARITHMETIC = (
    "Weights, inputs and the result of every node are rounded to {0}, to nearest even, with "
    "subnormals. Inside a node all is fp32, the accumulators of MatMul, Conv and reductions "
    "included. Nothing is fused, and a Cast to fp32 becomes one to {0}, as in a converted model."
)
_PARTLY = " That does not hold for the nodes that were not judged."
_NATIVE = " These nodes run in ONNX Runtime's own {0} kernels instead, which do worse: {1}."


class _Meter:
    """Progress by phases. One of unknown length nears its end, and never passes it."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress or (lambda fraction: None)
        self._start = self._end = self._ticks = self._expected = 0.0

    def phase(self, end: float, expected_ticks: float) -> None:
        self._start, self._end, self._ticks, self._expected = self._end, end, 0, expected_ticks

    def tick(self, ticks: float = 1) -> None:
        self._ticks += ticks
        share = 1 - math.exp(-2 * self._ticks / (self._expected + 1))
        self._progress(self._start + (self._end - self._start) * share)

    def stay(self, _: float) -> None:
        """Lets the caller cancel inside an evaluation."""
        self.tick(0)


def _low_format(dtype: Any) -> Format:
    try:
        name = TypeAdapter(FormatName).validate_python(dtype)
    except ValidationError:
        name = ""
    if name not in MAJOR_ERROR:
        raise RequestError("dtype", f"a model is scanned in fp16 or bf16, not {str(dtype)[:40]!r}")
    return FORMATS[name]


def _name_of(given: Any) -> str:
    return Path(given).name if isinstance(given, str | os.PathLike) else type(given).__name__


class Scanner:
    """The constructor checks the request and runs nothing; `report` does the work."""

    def __init__(
        self, model: Any, inputs: Any, dtype: Any, max_bytes: int, catalogue: Path | None = None
    ) -> None:
        self._catalogue, self._patterns = catalogue, patterns(catalogue)
        self._format = _low_format(dtype)
        self._model = read_model(model)
        for name, values in self._model.constants.items():
            if values.dtype.name in ("float16", "bfloat16"):
                cause = f"'{name}' is stored in {values.dtype} already; scan the fp32 model"
                raise RequestError("model", cause)
        self._batch = read_batch(inputs, self._model, max_bytes)
        self._sources = [x for x in (model, inputs) if isinstance(x, str | os.PathLike)]
        self._sources += self._model.data_files
        self._request = {
            "model": _name_of(model), "inputs": _name_of(inputs), "dtype": self._format.name
        }  # fmt: skip

    def report(self, progress: Progress | None, write: str | os.PathLike[str] | None) -> ScanReport:
        if write is not None:
            self._check_writable(Path(write))
        low, limit, size = self._format, MAJOR_ERROR[self._format.name], len(self._model.steps)
        meter = self._meter = _Meter(progress)
        meter.phase(0.1, size)
        runtime = Runtime(self._model, self._batch, meter.tick)
        survey = Survey(runtime, low)
        unjudged, is_cut = survey.unjudged(), bool(survey.not_run)
        if is_cut:
            runtime = Runtime(survey.runnable_part(), self._batch, meter.tick)
            survey = Survey(runtime, low)
        elif not survey.ranges:
            raise RequestError("model", "it has no fp32 tensor to convert; scan the fp32 model")
        is_complete = not unjudged

        trials = Trials(runtime, survey.rounding, survey.outputs)
        meter.phase(0.15, size)
        error, faults, kept = trials.measured(Nodes()), range_faults(survey), Nodes()
        meter.phase(0.5, size * (40 if error.worst > limit else 1))
        if error.worst > limit:
            suspects = Nodes().union(*(fault.extent for fault in faults))
            kept = nodes_to_keep(trials, survey, suspects, limit)
            if len(trials) >= MAX_TRIALS:
                reason = f"Enough to keep, but some may be spare: {MAX_TRIALS:,} runs did not tell."
                unjudged.append(Unjudged(nodes=survey.model.names(sorted(kept)), reason=reason))
        found = FaultAnalysis(survey, trials, faults, kept).findings()
        rewrites = self._on_activations(survey, trials, kept, found, unjudged)
        mended = trials.measured(kept)

        arithmetic = _ARITHMETIC.format(low.name) + ("" if is_complete else _PARTLY)
        if native := survey.model.names(sorted(survey.rounding.native)):
            arithmetic += _NATIVE.format(low.name, ", ".join(map(code, native)))

        report = ScanReport(
            id=uuid.uuid4().hex,
            status="done",
            progress=1,
            request=self._request,
            environment={
                "ulpgate": VERSION,
                "python": platform.python_version(),
                "onnx": version("onnx"),
                "onnxruntime": onnxruntime.__version__,
            },
            verdict="likely_safe" if is_complete and error.worst <= limit else "inconclusive",
            complete=is_complete,
            arithmetic=arithmetic,
            output_error=error.norm if survey.outputs else None,
            element_error=error.element,
            ruined_error=error.ruin.error if error.ruin else None,
            severity_meanings=severity_meanings(low.name),
            findings=[finding for finding, _ in found],
            rewrites=rewrites,
            headroom=_headroom(survey, faults),
            keep_fp32=survey.model.names(sorted(kept)),
            output_error_kept=mended.norm if survey.outputs else None,
            element_error_kept=mended.element,
            unjudged=unjudged,
        )
        if error.norm > limit or error.ruin:
            report.verdict = "unsafe"
            report.severity = "critical" if error.norm > CRITICAL_ERROR else "major"
        elif found:
            report.severity = "minor"
        report.summary = _summary(report, error, mended, is_cut)
        if write is not None and is_cut:
            report.write_error = f"ONNX Runtime cannot run {code(unjudged[0].nodes[0])}"
        elif write is not None:
            try:
                report.output_error_written = write_mixed(survey, trials, kept, Path(write))
            except RequestError as refusal:  # the report is worth having without the file
                report.write_error = refusal.cause
        if progress:
            progress(1.0)
        return report

    def _on_activations(
        self,
        survey: Survey,
        trials: Trials,
        kept: Nodes,
        found: list[tuple[Finding, Fault]],
        unjudged: list[Unjudged],
    ) -> list[Rewrite]:
        """Judges each site, and gives findings their requests, as the mended model runs by."""
        model, meter, sites = survey.model, self._meter, find_sites(survey, self._patterns)
        wanted = [
            (finding, fault, [at for nodes in stretches(survey, fault) for at in nodes])
            for finding, fault in found
            if finding.cause != "constant" or finding.severity != "minor"
        ][:_MOST_REQUESTS]
        meter.phase(0.9, len(model.steps) + 50 * (len(sites) + len(wanted)))
        rewrites = {}
        run = trials.run(kept)
        held: dict[int, dict[str, Array]] = defaultdict(dict)
        for at in run.steps():
            for number, (finding, fault, nodes) in enumerate(wanted):
                if at in nodes:
                    held[number] |= {name: run[name] for name in model.steps[at].reads}
                    if at == max(nodes):
                        tensors = held.pop(number)
                        finding.request = reproduce(survey, trials, fault, tensors, meter.stay)
                        meter.tick(50)
            for site in [site for site in sites if site.nodes[0] == at]:
                names = model.names(site.nodes)
                try:
                    judged = judge_site(
                        site, run[site.input], self._format, self._catalogue, meter.stay
                    )
                    rewrites[site] = judged.model_copy(update={"nodes": names})
                except RequestError as refusal:
                    reason = f"{site.pattern.entry.id} was not judged here: {refusal}"
                    unjudged.append(Unjudged(nodes=names, reason=reason))
                meter.tick(50)
        entries = dict.fromkeys(site.pattern for site in rewrites)
        meter.phase(0.99, len(model.steps) * len(entries))
        for pattern in entries:
            own = [site for site in rewrites if site.pattern is pattern]
            error = error_with_rewrites(trials, kept, own)
            for site in own:
                rewrites[site].output_error = error
        return list(rewrites.values())

    def _check_writable(self, path: Path) -> None:
        """Before the work, when a slip costs nothing."""
        if path.is_dir():
            raise RequestError("write", f"{path} is a folder")
        for file in (path, data_file(path)):
            if file.exists() and any(map(file.samefile, self._sources)):
                raise RequestError("write", f"that may replace {file}, which is being scanned")
        try:
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise RequestError("write", f"cannot write to {path}: {error.strerror}") from None


def _headroom(survey: Survey, faults: Iterable[Fault]) -> list[Headroom]:
    """Without masks, which are clamped, and without tensors that only repeat another's values."""
    model, listed = survey.model, dict[float, Headroom]()
    masked = Nodes().union(*(fault.extent for fault in faults if fault.cause == "constant"))
    for name, found in survey.ranges.items():
        at = model.producer.get(name)
        if (
            found.max_abs
            and name not in model.constants
            and not (at in masked and found.overflowing)
        ):
            node = None if at is None else model.steps[at].name
            room = survey.format.largest / found.max_abs
            entry = Headroom(tensor=name, node=node, max_abs=found.max_abs, headroom=room)
            listed.setdefault(found.max_abs, entry)
    return sorted(listed.values(), key=lambda entry: entry.headroom)[:_HEADROOM_LISTED]


def _summary(report: ScanReport, error: OutputError, mended: OutputError, is_cut: bool) -> str:
    dtype, count = report.request["dtype"], len(report.keep_fp32)
    if report.output_error is None:
        return "No part of the model could be run, so nothing is known of it."
    subject = "the tensors where the run stopped" if is_cut else "the outputs"
    leads_with_gap = not report.complete and report.verdict != "unsafe"
    where = f"With the rest in {dtype}" if leads_with_gap else f"In {dtype}"
    said = f"{where}, on this batch, {subject} are off by {error.norm:.2g} against fp32"
    if error.failure:
        said = f"On this batch{', as far as it ran' if is_cut else ''}, {dtype} {error.failure}"
    sentences = [f"{said}; {error.details}." if error.details else f"{said}."]
    if report.verdict != "unsafe" and error.worst > MAJOR_ERROR[dtype]:
        sentences.append("The norm hides that loss, so the model cannot be said to pass.")
    if count:
        nodes = f"{count} nodes" if count > 1 else "1 node"
        said = f"With {nodes} kept in fp32 the error is {mended.norm:.2g}"
        sentences.append(f"{said}; {mended.detail}." if mended.detail else f"{said}.")
    elif report.complete:
        sentences.append("No node needs to stay in fp32.")
    if not report.complete:
        unjudged = "Part of the model was not judged, so the whole cannot be said to pass."
        sentences.insert(0 if leads_with_gap else len(sentences), unjudged)
    return " ".join(sentences)
