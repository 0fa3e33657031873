"""What a request may cost the server before it is a job, and as one."""

import gzip
import json
import math
from pathlib import Path

import pytest

from tests.service.harness import SQUARE, SQUARE_FIGURES, figures
from ulpgate import RequestError
from ulpgate.service.jobs import evaluations
from ulpgate.service.jobs.admission import Admission
from ulpgate.service.jobs.records import Work
from ulpgate.service.settings import Settings

HUNDRED_OPERATIONS = "y = x\n" + "y = y*x + 1\n" * 50 + "y/amax(x)"


def accept(fields, folder, **settings):
    return Admission(Settings(**settings)).evaluation(fields, folder)


def judged(accepted, **settings):
    job_settings = Admission(Settings(**settings)).job_settings
    fields = json.loads(accepted.request)
    work = Work("id", fields, Path(), accepted.plan, job_settings, math.inf)
    return evaluations.run(work, lambda fraction: None)


def test_a_job_runs_the_plan_that_accepted_it(tmp_path, monkeypatch):
    accepted = accept(SQUARE, tmp_path)
    monkeypatch.delattr(evaluations, "make_plan")
    finished = judged(accepted)
    assert figures(json.loads(gzip.decompress(finished.report))) == SQUARE_FIGURES
    assert (accepted.is_short, finished.key) == (True, accepted.key)


def test_a_request_that_is_slow_to_plan_is_left_to_a_long_job_with_the_same_limits(
    tmp_path, monkeypatch
):
    request = SQUARE | {"dtype": ["fp16", "fp8e5m2"]}
    quick = accept(request, tmp_path)
    monkeypatch.setattr(evaluations, "PLANNING_SECONDS", 0)
    slow = accept(request, tmp_path, max_work=1000)
    assert (slow.plan, slow.is_short, slow.key, slow.title) == (None, False, quick.key, quick.title)
    with pytest.raises(RequestError, match="limit of 1,000"):
        judged(slow, max_work=1000)
    assert [result.dtype for result in judged(slow).results] == request["dtype"]


def test_a_formula_with_cudas_library_is_compiled_by_its_job_and_not_before(tmp_path, monkeypatch):
    request = SQUARE | {"candidate": {"formula": "sqrt(x*x)", "library": "cuda"}}
    with monkeypatch.context() as patch:
        patch.delattr("ulpgate.candidates.cuda.compile_source")
        accepted = accept(request, tmp_path)
    report = json.loads(gzip.decompress(judged(accepted).report))
    assert (figures(report), report["results"][0]["simulated"]) == (SQUARE_FIGURES, True)


def test_a_large_fpcore_file_is_read_by_its_job(tmp_path):
    accepted = accept({"fpcore": "(FPCore (x) x)" * 20_000, "backend": "cpu"}, tmp_path)
    assert (accepted.plan, accepted.is_short) == (None, False)


def test_long_rows_count_by_their_operations(tmp_path):
    request = {"candidate": HUNDRED_OPERATIONS, "dtype": "fp16", "samples": 4}
    assert accept(request | {"length": 8}, tmp_path).is_short
    assert not accept(request | {"length": 30_000}, tmp_path).is_short
    with pytest.raises(RequestError, match=r"estimated memory of .* limit of 4,096"):
        accept(request | {"length": 1_000_000}, tmp_path)
    with pytest.raises(RequestError, match=r"estimated CPU time of .* limit of 10;"):
        accept(request | {"length": 30_000}, tmp_path, max_cpu_seconds=10)


def test_another_engine_or_library_has_another_key(tmp_path, monkeypatch):
    keys = {accept(SQUARE, tmp_path).key for _ in range(2)}
    for name in ("engine_fingerprint", "_library_versions"):
        monkeypatch.setattr(f"ulpgate.service.jobs.records.{name}", lambda: "changed")
        keys.add(accept(SQUARE, tmp_path).key)
    assert len(keys) == 3


def test_a_simulated_sweep_is_a_long_job_with_a_key_for_each_device(tmp_path):
    admission = Admission(Settings())
    request = {"approximation": "migraphx.gelu_erf", "dtype": "fp32", "ranges": {"x": [1, 256]}}
    cpu, hopper, ampere = (
        admission.evaluation(request | more, tmp_path)
        for more in (
            {"backend": "cpu"},
            {"backend": "simulator"},
            {"backend": "simulator", "arch": 80},
        )
    )
    assert (cpu.is_short, hopper.is_short) == (True, False)
    assert len({cpu.key, hopper.key, ampere.key}) == 3
