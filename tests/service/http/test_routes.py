import csv
import io
import json
import math
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.service.harness import ENDLESS, SQUARE, SQUARE_OVERFLOWS, figures
from ulpgate import evaluate
from ulpgate.service.http.routes.evaluate import EXAMPLES

FINITE_FP16 = 2**16 - 2 * 1024


def refuse_constant(name):
    raise AssertionError(f"{name} is not strict JSON")


def test_a_report_is_strict_json_and_equals_the_python_one(api, square):
    assert (square["status"], square["progress"], square["verdict"]) == ("done", 1, "unsafe")
    assert figures(square) == (FINITE_FP16, SQUARE_OVERFLOWS)
    assert square["results"] == evaluate(**SQUARE).model_dump(mode="json")["results"]
    for encoding in ("gzip", "identity", "gzip;q=0"):
        reply = api.get(f"/reports/{square['id']}", headers={"Accept-Encoding": encoding})
        assert ("content-encoding" in reply.headers) == (encoding == "gzip")
        assert json.loads(reply.content, parse_constant=refuse_constant) == square


@pytest.mark.parametrize("name", EXAMPLES)
def test_openapi_examples_work(api, name):
    body = api.get("/openapi.json").json()["paths"]["/evaluate"]["post"]["requestBody"]
    assert api.report(body["content"]["application/json"]["examples"][name]["value"])["results"]


def test_the_same_request_is_answered_from_the_store(api, square):
    respelled = dict(reversed(SQUARE.items())) | {"dtype": "torch.Float16"}
    reply = api.evaluate(respelled, wait=0)
    assert (reply.status_code, reply.json()) == (200, square)
    assert api.report(SQUARE | {"ranges": {"x": [1, 2]}})["verdict"] == "safe"


def listed(api, **filters):
    return api.get("/reports", params=filters).raise_for_status().json()["items"]


def test_a_changed_entry_is_judged_again_and_only_its_own_report_is_current(api):
    file, request = api.catalogue / "mine.toml", {"approximation": "mine.abs", "dtype": "fp16"}
    reports, was_current = [], []
    try:
        for formula in ("abs(x*1)", "sqrt(x*x)", "abs(x*1)"):
            entry = f'id = "mine.abs"\nbaseline = "abs(x)"\ncandidate = "{formula}"'
            file.write_text(f"[[entry]]\n{entry}\n")
            was_current.append([item["id"] for item in listed(api, current=True, **request)])
            reports.append(api.report(request))
            assert formula in api.get("/approximations/MINE.abs").text
    finally:
        file.unlink()
    assert [report["verdict"] for report in reports] == ["safe", "unsafe", "safe"]
    assert was_current == [[], [], [reports[0]["id"]]]
    assert [item["current"] for item in listed(api, **request)] == [False, False]


def test_a_broken_file_of_entries_stops_only_what_it_may_hold(api):
    file = api.catalogue / "typo.toml"
    file.write_text("[[entry]\n")
    try:
        assert "migraphx.gelu_erf" in [entry["id"] for entry in api.get("/approximations").json()]
        (error,) = api.get("/capabilities").json()["catalogue_errors"]
        assert error.startswith("typo.toml")
        assert "typo.toml" in api.get("/approximations/mine.lost").text
        assert "typo.toml" in api.evaluate({"approximation": "migraphx.gelu_e*"}).text
        assert api.post("/check", json={"approximation": "migraphx.gelu_erf"}).status_code == 200
    finally:
        file.unlink()
    assert not api.get("/capabilities").json()["catalogue_errors"]


def test_a_check_gives_each_formulas_variables_and_stores_nothing(api):
    before = api.get("/reports").json()["total"]
    request = {"baseline": "x*sigmoid(x)", "candidate": "x/(1 + exp(-z))", "dtype": "fp16"}
    assert api.post("/check", json=request).json() == {
        "work": FINITE_FP16**2,
        "variables": {"candidate": ["x", "z"], "baseline": ["x"], "reference": ["x"]},
    }
    assert api.post("/check", json={"candidate": "x +"}).json()["error"]["field"] == "candidate"
    assert api.get("/reports").json()["total"] == before


def test_a_report_without_its_profile(api, square):
    whole = api.get(f"/reports/{square['id']}")
    headers = {"If-None-Match": whole.headers["etag"]}
    brief = api.get(f"/reports/{square['id']}?profile=false", headers=headers).json()
    assert api.post("/evaluate?profile=false", json=SQUARE).json() == brief
    (full,), (short,) = square["results"], brief["results"]
    assert (bool(full["profile"]["bins"]), short["profile"]["bins"]) == (True, [])
    assert short | {"profile": full["profile"]} == full


def test_filters_hold_of_one_result_and_a_search_finds_formulas(api):
    # The square overflows fp16 only, and fmax turns NaN into 1.
    request = SQUARE | {"candidate": "fmax(sqrt(x * x), 1)", "dtype": ["fp16", "bf16"]}
    report = api.report(request | {"ranges": {"x": [300, 400.5]}})

    def is_found(**filters):
        return report["id"] in [item["id"] for item in listed(api, **filters)]

    assert is_found(dtype="fp16", verdict="unsafe")
    assert is_found(dtype="bf16", verdict="safe")
    assert not is_found(dtype="bf16", verdict="unsafe")
    assert (is_found(verdict="unsafe"), is_found(verdict="safe")) == (True, False)
    assert is_found(q="FMAX(sqrt(x*x) abs(x)")
    assert not is_found(q="fmax gelu")
    assert not is_found(q="%")
    assert is_found(verdict="safe", any_result=True)
    assert (is_found(q="fmax bfloat16"), is_found(q="fmax float32")) == (True, False)
    assert not is_found(q="fmax bfloat16", verdict="unsafe")
    assert not is_found(q="abs-x")
    (item,) = listed(api, q="fmax(sqrt")
    assert item["details"] == "x in [300, 400.5]; for abs(x); backend cpu"


def test_a_long_job_can_be_followed_passed_and_cancelled(api):
    reply = api.evaluate(ENDLESS, wait=0)
    report_id = reply.json()["id"]
    assert (reply.status_code, reply.headers["location"]) == (202, f"/reports/{report_id}")
    assert (reply.json()["verdict"], reply.json()["results"]) == (None, [])
    assert api.queue(ENDLESS) == report_id
    waiting, unwanted = (api.queue(ENDLESS | {"seed": seed}) for seed in (1, 2))
    assert api.post(f"/reports/{report_id}/cancel?unless_shared=true").status_code == 409
    assert api.post(f"/reports/{unwanted}/cancel?unless_shared=true").status_code == 200
    item = listed(api, status="queued")[0]
    assert (item["id"], item["shared"]) == (waiting, False)
    api.under_way(report_id)

    assert api.report(SQUARE | {"ranges": {"x": [2, 3]}})["verdict"] == "safe"
    (item,) = listed(api, status="running")
    assert (item["id"], item["progress"] > 0, item["shared"]) == (report_id, True, True)
    assert api.get(f"/reports/{report_id}?format=csv").status_code == 409

    assert api.delete(f"/reports/{waiting}").status_code == 204
    assert api.get(f"/reports/{waiting}").status_code == 404
    cancelled = api.post(f"/reports/{report_id}/cancel").json()
    assert (cancelled["status"], cancelled["verdict"]) == ("cancelled", None)
    assert api.get(f"/reports/{report_id}").json()["status"] == "cancelled"


def test_cancelling_leaves_a_finished_report_and_deleting_removes_it(api):
    request = SQUARE | {"ranges": {"x": [3, 4]}}
    report = api.report(request)
    assert api.post(f"/reports/{report['id']}/cancel").json() == report
    assert [api.delete(f"/reports/{report['id']}").status_code for _ in range(2)] == [204, 404]
    assert api.get(f"/reports/{report['id']}").status_code == 404
    assert api.report(request)["id"] != report["id"]


def test_listing_pages_and_filters(api):
    entry = {"approximation": "migraphx.gelu_tanh", "dtype": "fp8e5m2"}
    older, newer = api.report(entry), api.report(entry | {"ranges": {"x": [0, 0]}})

    def ids(**more):
        page = api.get("/reports", params=entry | more).json()
        return [item["id"] for item in page["items"]], page["total"]

    both = [newer["id"], older["id"]]
    assert ids() == ids(approximation="MIGraphX.*_tanh", dtype="FP8E5M2") == (both, 2)
    assert [ids(limit=1, offset=at) for at in range(3)] == [(both[:1], 2), (both[1:], 2), ([], 2)]
    assert ids(as_catalogued=True) == ([older["id"]], 1)
    assert ids(as_catalogued=False, verdict="safe", status="done") == ([newer["id"]], 1)
    assert ids(dtype="int8") == ids(status="failed") == ids(approximation="' OR 1 --") == ([], 0)


@pytest.mark.parametrize("path", ["/approximations", "/reports/{id}", "/reports/{id}?format=csv"])
def test_etags(api, square, path):
    url = path.format(id=square["id"])
    tag = api.get(url).headers["etag"]
    current = api.get(url, headers={"If-None-Match": f'"other", {tag}'})
    assert (current.status_code, current.content, current.headers["etag"]) == (304, b"", tag)
    assert api.get(url, headers={"If-None-Match": '"other"'}).status_code == 200


def test_users_text_stays_text_in_csv_and_markdown(api):
    formula = "-sqrt(x*x) # ``` <script> | =cmd"
    report = api.report(SQUARE | {"candidate": formula, "baseline": "-abs(x)"})
    text = api.get(f"/reports/{report['id']}", params={"format": "csv"}).content.decode("utf-8-sig")
    (row,) = csv.DictReader(io.StringIO(text))
    assert (row["candidate"], row["baseline"]) == (f"'{formula}", "'-abs(x)")
    assert (row["verdict"], int(row["candidate_overflow"])) == ("unsafe", SQUARE_OVERFLOWS)
    text = api.get(f"/reports/{report['id']}", params={"format": "markdown"}).text
    assert f"````\n{formula}\n````" in text
    assert "| overflow | 16,384 | 0 |" in text
    assert "overflow in `x*x`" in text


def test_a_report_gives_its_kernel_and_a_witness_script(api, square):
    assert "__global__" in api.get(f"/reports/{square['id']}/kernel").text
    script = api.get(f"/reports/{square['id']}/script").text
    run = subprocess.run([sys.executable, "-"], input=script, capture_output=True, text=True)
    assert "inf" in run.stdout, run.stderr
    for path in ("kernel?result=1", "script?witness=99"):
        assert api.get(f"/reports/{square['id']}/{path}").status_code == 404


def test_given_rows_give_a_kernel(api):
    request = {"candidate": "sum(x)", "dtype": "fp16", "points": {"x": [[1, 2, 3]]}}
    assert "__global__" in api.get(f"/reports/{api.report(request)['id']}/kernel").text


def test_bodies_as_clients_really_send_them(api):
    text = (
        '{"candidate": "1/x",\r\n "dtype": "fp16", "points": {"x": [NaN, -Infinity, -0, "0x1p1"]}}'
    )
    form = {"Content-Type": "application/x-www-form-urlencoded"}  # curl -d
    report = api.post("/evaluate", content=text.encode("utf-8-sig"), headers=form).json()
    nan, infinity, zero, two = report["request"]["points"]["x"]
    assert (nan, infinity, math.copysign(1, zero), two) == ("nan", "-inf", -1, 2)


def test_megabytes_of_rows(api):
    row = [1 + 2**-20] * 70_000
    report = api.report({"candidate": "amax(x)", "dtype": "fp32", "points": {"x": [row]}})
    assert (report["verdict"], report["results"][0]["length"]) == ("safe", len(row))


@pytest.mark.parametrize(
    ("body", "status", "field", "words"),
    [
        (b"", 400, "body", "not valid JSON"),
        (b'{"candidate": "x",}', 400, "body", "line 1 column"),
        (b"\x80\x81", 400, "body", "not valid JSON"),
        pytest.param(b"[" * 100_000, 400, "body", "nested", id="nesting"),
        (b"[]", 422, "body", "object"),
        (b"{}", 422, "candidate", "give a candidate"),
        (b'{"candidate": "x", "candidate": "-x"}', 422, "candidate", "twice"),
        (b'{"candidat": "x"}', 422, "candidat", "did you mean 'candidate'"),
        (b'{"candidate": "x # \\ud800"}', 422, "candidate", "surrogate"),
        (b'{"candidate": "x", "reference": "x # \\udfff"}', 422, "reference", "surrogate"),
        (b'{"fpcore": "(FPCore (x) x) ; \\ud800"}', 422, "fpcore", "surrogate"),
        (b'{"candidate": "x", "points": {"\\ud800": [1]}}', 422, "points", "surrogate"),
        (b'{"candidate": "x", "dtype": "\\ud800"}', 422, "", ""),
        (b'{"candidate": "x", "\\ud800": 1}', 422, "", ""),
        (b'{"candidate": "x", "dtype": "fp17"}', 422, "dtype", "fp16"),
        (b'{"candidate": {"function": "os.system"}}', 422, "candidate", ""),
        (b'{"candidate": "x", "points": {"x": "/a/file.npy"}}', 422, "points.x", "not a number"),
    ],
)
def test_bad_bodies(api, body, status, field, words):
    reply = api.post("/evaluate", content=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["field"][: len(field)]) == (status, field)
    assert words in error["message"]


def test_a_formula_error_has_its_position(api):
    error = api.evaluate({"candidate": "y = 2*x\n1 + tahn(y)"}).json()["error"]
    assert (error["field"], error["position"]) == ("candidate", {"line": 2, "column": 5})
    assert "tanh" in error["message"]


@pytest.mark.parametrize(
    ("method", "path", "status", "field"),
    [
        ("GET", "/nowhere", 404, None),
        ("PUT", "/evaluate", 405, None),
        ("GET", "/reports/none", 404, "id"),
        ("POST", "/reports/none/cancel", 404, "id"),
        ("GET", "/approximations/none", 404, "id"),
        ("GET", "/reports?limit=0", 422, "limit"),
        ("GET", "/reports?dtype=fp17", 422, "dtype"),
        ("POST", "/evaluate?wait=nan", 422, "wait"),
    ],
)
def test_every_error_has_one_shape(api, method, path, status, field):
    reply = api.request(method, path)
    error = reply.json()["error"]
    assert (reply.status_code, error["field"], error["position"]) == (status, field, None)
    assert error["message"]


def test_the_catalogue_says_what_each_entry_costs(api):
    entries = {entry["id"]: entry for entry in api.get("/approximations").json()}
    entry = api.get("/approximations/migraphx.gelu_erf").json()
    assert entry == entries["migraphx.gelu_erf"]
    assert (entry["work"]["fp16"], entry["work"]["fp32"]) == (FINITE_FP16, 2**32 - 2**24)


def test_metrics_count_by_route(api, square):
    def counts():
        families = text_string_to_metric_families(api.get("/metrics").text)
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }

    before = counts()
    api.report(SQUARE)
    api.get("/reports/none")
    after = counts()
    missing = ("ulpgate_http_requests_total", "/reports/{id}", "404")
    for key in (("ulpgate_store_hits_total",), missing):
        assert after[key] - before.get(key, 0) == 1
