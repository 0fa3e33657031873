"""Choosing a back end, the self-check, and devices that fail."""

import ast
import inspect
import subprocess
import sys
from dataclasses import replace
from functools import reduce
from pathlib import Path
from types import SimpleNamespace

import pytest

import ulpgate
from ulpgate import devices
from ulpgate.approximations.codegen.backend import BackendError
from ulpgate.gpu import device
from ulpgate.gpu.backend import GpuBackend
from ulpgate.gpu.compiler import MissingError, toolkit
from ulpgate.gpu.device import load_cupy
from ulpgate.schema.errors import RequestError
from ulpgate.sweep import launcher as backends

ROOT = Path(__file__).parents[2]
SMALL = {"candidate": "x*x", "dtype": "fp8e5m2"}


def test_a_sound_device_passes_its_self_check(gpu, monkeypatch):
    monkeypatch.setattr(devices, "probe_driver", device.probe_driver)
    monkeypatch.setattr(devices, "load_cupy", device.load_cupy)
    findings = devices.doctor()
    assert all(finding.ok for finding in findings)
    assert "agree with the CPU" in findings[-1].detail


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("add.rn.f32", "add.rn.ftz.f32", "subnormals"),
        ("add.rn.f32", "add.rp.f32", "rounding"),
        ("shared.add.u32", "shared.xor.b32", "scoring"),
    ],
)  # fmt: skip
def test_a_faulty_device_gives_no_verdicts(cupy, monkeypatch, right, wrong, fault):
    def faulty(source, target, compile=device.compile_source):
        made = compile(source, target)
        return replace(made, cubin=made.ptx.replace(right, wrong).encode())

    monkeypatch.setattr(device, "compile_source", faulty)
    with pytest.raises(RequestError, match=f"GPU 0 .simulator. failed its self-check.*{fault}"):
        ulpgate.evaluate(**SMALL, backend="auto")


@pytest.mark.usefixtures("cupy")
@pytest.mark.parametrize(("status", "missing"), [(34, "no NVIDIA driver"), (100, "no device")])
def test_without_a_device_gpu_is_refused_and_auto_says_why(monkeypatch, status, missing):
    monkeypatch.setattr(device, "probe_driver", driver_that_answers(status))
    with pytest.raises(RequestError, match=missing) as raised:
        ulpgate.evaluate(**SMALL, backend="gpu")
    assert raised.value.field == "backend"
    report = ulpgate.evaluate(**SMALL)
    assert report.results[0].backend == "cpu"
    assert missing in report.environment["gpu"]


def driver_that_answers(status, probe=device.probe_driver):
    def patched():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("ctypes.CDLL", lambda name: SimpleNamespace(cuInit=lambda flags: status))
            probe()

    return patched


@pytest.mark.usefixtures("cupy")
def test_auto_does_not_pass_over_a_broken_driver(monkeypatch):
    monkeypatch.setattr(device, "probe_driver", driver_that_answers(803))
    with pytest.raises(RequestError, match="CUDA error 803"):
        ulpgate.evaluate(**SMALL)


def test_doctor_takes_an_absent_gpu_for_no_failure(monkeypatch):
    monkeypatch.setattr(devices, "probe_driver", driver_that_answers(100))
    assert {finding.name: finding.ok for finding in devices.doctor()} == {
        "CPU": True, "NVIDIA driver": None, "NVRTC": True, "CuPy": True, "GPU self-check": None,
    }  # fmt: skip


def test_missing_cupy_is_named_with_the_cure(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(MissingError, match=r"CuPy cannot be imported.*cuda13 extra"):
        load_cupy()


def test_the_cpu_back_end_never_imports_cupy():
    script = f"import sys, ulpgate; ulpgate.evaluate(**{SMALL}, backend='cpu'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "ulpgate.gpu.backend" in loaded
    assert "cupy" not in loaded


@pytest.mark.parametrize(
    ("error", "message"), [(MemoryError, "out of memory"), (RuntimeError, "failed: no luck")]
)
def test_a_failed_launch_fails_only_its_job(cupy, monkeypatch, error, message):
    def fail(*arguments):
        raise error("no luck")

    monkeypatch.setattr(backends, "check_device", lambda found: None)
    for _ in range(backends.backend_named("gpu").workers + 1):
        with monkeypatch.context() as patch:
            patch.setattr(cupy, "launch", fail)
            with pytest.raises(BackendError, match=message):
                ulpgate.evaluate(**SMALL)
    assert ulpgate.evaluate(**SMALL).results[0].backend == "gpu"


def test_devices_of_one_architecture_share_the_shards(cupy, monkeypatch):
    def properties(number):
        return {"name": b"card %d" % number, "major": 8 if number == 1 else 9, "minor": 0}

    used, checked, run = set(), [], device.Device.run
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: 3)
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceProperties", properties)
    monkeypatch.setattr(backends, "check_device", lambda found: checked.append(found.number))
    monkeypatch.setattr(
        device.Device, "run", lambda self, *rest: used.add(self.number) or run(self, *rest)
    )
    whole = ulpgate.evaluate(**SMALL)
    monkeypatch.setattr(GpuBackend, "shard_inputs", 16)
    assert ulpgate.evaluate(**SMALL).results[0].candidate == whole.results[0].candidate
    assert (checked, used) == ([0, 2], {0, 2})
    assert whole.environment["device"] == "card 0, card 2"


@pytest.mark.usefixtures("cupy")
def test_a_broken_driver_is_no_matter_without_cupy(monkeypatch):
    monkeypatch.setattr(device, "probe_driver", driver_that_answers(803))
    monkeypatch.setattr(device, "load_cupy", load_cupy)
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert "CuPy cannot be imported" in ulpgate.evaluate(**SMALL).environment["gpu"]


def test_cupy_and_nvrtc_of_different_majors_are_named(cupy):
    cupy.cuda.driver.get_build_version = lambda: 11080
    with pytest.raises(RequestError, match=f"CuPy is for CUDA 11 and NVRTC is {toolkit().version}"):
        ulpgate.evaluate(**SMALL)


def test_an_architecture_that_nvrtc_lacks_is_named(cupy):
    cupy.cuda.runtime.getDeviceProperties = lambda _: {"name": b"old", "major": 3, "minor": 5}
    with pytest.raises(RequestError, match=r"cannot compile for \w+_35, only for sm_\d+ to"):
        ulpgate.evaluate(**SMALL)


def test_users_source_is_compiled_for_the_device(cupy, monkeypatch):
    monkeypatch.setattr(backends, "check_device", lambda found: None)
    cupy.cuda.runtime.getDeviceProperties = lambda _: {"name": b"A100", "major": 8, "minor": 0}
    source = "__device__ float f(float x) { static_assert(__CUDA_ARCH__ >= 900); return x; }"
    with pytest.raises(RequestError, match="static assertion failed"):
        ulpgate.evaluate(candidate={"cuda": source}, reference="x", dtype="fp8e5m2")


def test_static_and_dynamic_shared_memory_together_need_opting_in(cupy, monkeypatch):
    monkeypatch.setattr(backends, "check_device", lambda found: None)
    asked = set()
    cupy.cuda.driver.funcSetAttribute = lambda kernel, attribute, size: asked.add(size)
    source = """__global__ void k(const float* x, float* out) {
        __shared__ volatile float fixed[8192]; extern __shared__ volatile float sized[];
        int t = threadIdx.x, i = blockIdx.x*blockDim.x + t;
        fixed[t] = x[i]; sized[t] = fixed[t]; out[i] = sized[t]; }"""
    for shared in (16 << 10, 17 << 10):  # beside 32 KiB, where 48 need no asking
        candidate = {"cuda": source, "launch": {"shared": shared, "args": {"out": "result"}}}
        report = ulpgate.evaluate(candidate=candidate, reference="x", dtype="fp32", samples=1024)
        assert (report.verdict, report.results[0].simulated) == ("likely_safe", False)
    assert asked == {17 << 10}


def test_a_kernel_that_the_simulator_refuses_keeps_its_bounds_and_zeros(cupy, monkeypatch):
    monkeypatch.setattr(backends, "check_device", lambda found: None)
    blocks, load = set(), device.Device.load
    monkeypatch.setattr(
        device.Device,
        "load",
        lambda self, code, entry: b"cluster" in code or load(self, code, entry),
    )

    def call(self, kernel, call, outline):
        blocks.add(call.block[0])
        x, out = (given.array for given in call.arguments)
        out += x.reshape(out.shape)

    monkeypatch.setattr(device.Device, "call", call)
    source = """__global__ void __launch_bounds__(64) k(const float* x, float* out) {
        int i = blockIdx.x*blockDim.x + threadIdx.x;
        asm volatile("barrier.cluster.arrive;"); atomicAdd(out + i, x[i]); }"""
    candidate = {"cuda": source, "launch": {"args": {"out": "result"}}}
    result = ulpgate.evaluate(
        candidate=candidate, reference="x", dtype="fp32", samples=1024
    ).results[0]
    assert (result.verdict, blocks) == ("likely_safe", {64})
    assert "unchecked for races" in result.summary


def test_every_cupy_name_and_call_fits_the_installed_cupy():
    cupy, seen = load_cupy(), set()
    for path in [*ROOT.glob("gpu/*.py"), ROOT / "benchmarks" / "gpu_sweep.py"]:
        for node in ast.walk(ast.parse(path.read_text())):
            named = node.func if isinstance(node, ast.Call) else node
            text = ast.unparse(named) if isinstance(named, ast.Attribute) else ""
            if text.startswith("cupy.") and "(" not in text:
                found = reduce(getattr, text.split(".")[1:], cupy)
                seen.add(text)
                if isinstance(node, ast.Call) and inspect.isfunction(found):
                    keywords = dict.fromkeys(keyword.arg for keyword in node.keywords)
                    inspect.signature(found).bind(*node.args, **keywords)
    assert {"cupy.cuda.Module", "cupy.asnumpy", "cupy.cuda.driver.funcSetAttribute"} <= seen
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)
    assert issubclass(cupy.cuda.runtime.CUDARuntimeError, RuntimeError)
    assert issubclass(cupy.cuda.driver.CUDADriverError, RuntimeError)
