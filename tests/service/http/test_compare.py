import csv
import io
import json

import pytest

from tests.service.harness import eventually, serving
from tests.service.programs import BASELINE, ENDLESS_PROGRAM, OVERFLOWING, SOUND, candidate

SIDES = {"baseline": BASELINE, "candidate": SOUND}
ABSOLUTE = """#include <cuda_fp16.h>
#include "%s"
__global__ void absolute(__half* out, const __half* x, int size) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < size) out[i] = MAGNITUDE(x[i]);
}"""
HEADER = "#define MAGNITUDE(x) __habs(x)\n"
LAUNCHING = "import ulpgate\nkernels = ulpgate.cuda_module('csrc/absolute.cu')\n" + candidate(
    "x = x.contiguous()",
    "out = torch.empty_like(x)",
    "kernels['absolute'][(x.numel() + 63) // 64, 64](out, x, x.numel())",
    "return out",
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pytest.importorskip("torch")
    with serving(tmp_path_factory.mktemp("compare"), "--allow-source", token="token") as running:
        yield running


def test_nothing_runs_unless_source_is_allowed(api, tmp_path):
    sides = SIDES | {"candidate": f"open({str(tmp_path / 'ran')!r}, 'w')"}
    for body in ({"json": sides}, {"files": sides | {"file": ("a.h", "")}}):
        reply = api.post("/compare", **body)
        assert (reply.status_code, "--allow-source" in reply.text) == (403, True)
    assert not api.get("/capabilities").json()["compare"]
    assert not [*tmp_path.iterdir(), *(api.data / "uploads").glob("*")]


@pytest.mark.torch
def test_a_comparison_is_a_job_like_any_other(server, tmp_path):
    request = {"baseline": BASELINE, "candidate": OVERFLOWING}
    reply = server.post("/compare?wait=0", json=request)
    queued, path = reply.json(), reply.headers["location"]
    assert (reply.status_code, queued["kind"], queued["verdict"]) == (202, "comparison", None)
    report = server.ended(queued["id"])
    assert (report["verdict"], report["severity"]) == ("unsafe", "critical"), report["error"]
    assert (report["request"], report["witnesses"][0]["line"]) == (request, 6)
    as_saved = {role: ("a.py", text.encode("utf-8-sig")) for role, text in request.items()}
    assert server.post("/compare?wait=0", files=as_saved).json() == report

    query = "kind=comparison&severity=critical&dtype=fp16&q=square.sqrt"
    assert [item["id"] for item in server.get(f"/reports?{query}").json()["items"]] == [
        report["id"]
    ]
    assert server.get("/reports").json()["items"][0]["title"] == "ModelNew for x.abs()"
    assert "x * x" in server.get(f"{path}?format=markdown").text
    table = server.get(f"{path}?format=csv").content.decode("utf-8-sig")
    rows = list(csv.DictReader(io.StringIO(table)))
    assert (len(rows), {row["verdict"] for row in rows}) == (report["trials"], {"unsafe"})
    assert server.get(f"{path}/script").text == report["witnesses"][0]["test"]
    assert server.get(f"{path}/kernel").status_code == 404
    assert not list((server.data / "uploads").iterdir())


@pytest.mark.torch
def test_a_kernel_comes_with_its_files_and_includes_no_others(server, tmp_path):
    def compared(include, header):
        files = [("file", ("csrc/absolute.cu", ABSOLUTE % include)), ("file", ("csrc/m.h", header))]
        fields = SIDES | {"candidate": LAUNCHING, "trials": "8", "arch": "sm_80"}
        return server.post("/compare?wait=240", data=fields, files=files).json()

    report = compared("m.h", HEADER)
    assert (report["verdict"], report["arch"]) == ("likely_safe", "sm_80"), report["error"]
    assert compared("m.h", "#define MAGNITUDE(x) (x)\n")["verdict"] == "unsafe"
    (tmp_path / "outside.h").write_text(HEADER)
    report = compared(tmp_path / "outside.h", "")
    assert " csrc/absolute.cu: only the files of the request" in report["error"]


@pytest.mark.torch
def test_a_side_that_never_returns_is_named_before_the_time_limit(tmp_path):
    pytest.importorskip("torch")
    with serving(tmp_path, "--allow-source", "--time-limit", 25, token="token") as server:
        report = server.post("/compare", json=SIDES | {"candidate": ENDLESS_PROGRAM}).json()
    assert (report["status"], report["verdict"]) == ("failed", None)
    assert report["error"].startswith("candidate"), report["error"]


@pytest.mark.torch
def test_a_running_comparison_can_be_cancelled(server):
    before = set(server.workers())
    request = SIDES | {"candidate": ENDLESS_PROGRAM}
    path = server.post("/compare?wait=0", json=request).headers["location"]
    (worker,) = eventually(lambda: set(server.workers()) - before)
    assert server.post(f"{path}/cancel").json()["status"] == "cancelled"
    eventually(lambda: worker not in server.workers())


@pytest.mark.torch
@pytest.mark.parametrize(
    ("change", "field", "words"),
    [
        ({"candidate": None}, "candidate", "required"),
        ({"candidate": " \n"}, "candidate", "nothing"),
        ({"candidate": "model_new.py"}, "candidate", "not a file's name"),
        ({"baseline": "def f(:\n"}, "baseline", "not valid Python"),
        ({"baseline": "# \ud800"}, "baseline", "surrogate"),
        ({"trails": 5}, "trails", "did you mean 'trials'"),
        ({"files": {"../a.h": ""}}, "files", "relative path"),
        ({"files": {"/a.h": ""}}, "files", "relative path"),
        ({"files": {"baseline.py": ""}}, "files", "two files"),
        ({"files": {"a": "", "a/b.h": ""}}, "files", "two files"),
        ({"files": {"a.h": None}}, "files", "not uploaded"),
    ],
)
def test_bad_input_is_refused_before_it_runs(server, change, field, words):
    reply = server.post("/compare", content=json.dumps(SIDES | change))
    error = reply.json()["error"]
    assert (reply.status_code, error["field"], words in error["message"]) == (422, field, True)
