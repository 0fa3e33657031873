"""Python wrappers that launch Triton kernels on host tensors."""

import importlib.util
import linecache
from functools import partial
from pathlib import Path

import pytest

import ulpgate

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 256)], key=[])
@triton.jit(do_not_specialize=["size"])
def exp_kernel(x, y, size, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    error = tl.where(BLOCK == 256, scale, 1.0)
    tl.store(y + at, tl.exp(tl.load(x + at, at < size)) * error, at < size)


def exp(x, scale=1.0, blocks=triton.cdiv):
    y = torch.empty_like(x)
    exp_kernel[lambda meta: (blocks(x.numel(), meta["BLOCK"]),)](x, y, x.numel(), scale)
    return y


@triton.jit
def softmax_kernel(x, y, n, shift, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + at, at < n, -float("inf")).to(tl.float32)
    powers = tl.exp(row - shift * tl.max(row))
    tl.store(y + tl.program_id(0) * n + at, powers / tl.sum(powers), at < n)


def softmax(x, shift):
    assert x.is_cuda
    y = torch.empty(x.shape, dtype=x.dtype, device="cuda")
    softmax_kernel[(len(x),)](x, y, x.shape[1], shift, BLOCK=128)
    return y


def judged_exp(low, **options):
    fields = {"reference": "exp(x)", "dtype": "fp32", "ranges": {"x": [low, low * 1.001]}}
    return ulpgate.evaluate(candidate=partial(exp, **options), **fields).results[0]


def exp_on_its_device(x):
    with torch.cuda.device(x.device.index):
        return exp(x)


def exp_if_on_a_device(x: torch.Tensor) -> torch.Tensor:
    return exp(x) if x.is_cuda else torch.exp(x)


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return exp_if_on_a_device(x)


class ExpLayer(torch.nn.Module):
    def forward(self, x):
        return self.forward_cuda(x)

    def forward_cuda(self, x):
        return Exp.apply(x)


def judged_near_80(candidate):
    fields = {"reference": "exp(x)", "dtype": "fp32", "ranges": {"x": [80, 80.01]}}
    return ulpgate.evaluate(candidate=candidate, **fields).results[0]


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda x: exp(x) if x.is_cuda else torch.exp(x),
        lambda x: torch.exp(x) if x.is_cpu else exp(x),
        lambda x: exp(x.to(x.device)) if x.device.type == "cuda" else torch.exp(x),
        lambda x: torch.exp(x) if x.device == torch.device("cpu") else exp(x),
        lambda x: torch.exp(x) if x.get_device() < 0 else exp(x),
        lambda x: exp(x.cuda().to("cuda:0")).cpu(),
        lambda x: exp(x) if torch.cuda.is_available() else torch.exp(x),
        lambda x: exp(x) if torch.cuda.get_device_capability(x.device) >= (8, 0) else torch.exp(x),
        torch.library.custom_op("ulpgate_test::exp_kernel", exp_if_on_a_device, mutates_args=()),
        torch.nn.Sequential(ExpLayer()),
        lambda x: exp(x) if x.is_cuda and x.numel() >= 1024 else torch.exp(x),
        exp_on_its_device,
    ],
)
def test_a_fallback_for_the_host_is_not_judged_in_the_kernels_place(wrapper):
    result = judged_near_80(wrapper)
    assert (result.verdict, result.simulated) == ("unsafe", True)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_compiled_code_that_branches_on_the_device_runs_in_eager_mode():
    result = judged_near_80(torch.compile(exp_if_on_a_device))
    assert (result.verdict, result.simulated) == ("unsafe", True)
    assert "ran in eager mode" in result.summary


def test_the_option_device_asks_for_the_hosts_branch():
    result = judged_near_80({"function": exp_if_on_a_device, "device": "cpu"})
    assert (result.verdict, result.simulated) == ("safe", False)


def test_a_fault_is_no_refusal_though_the_wrapper_catches_it():
    def forgiving(x):
        try:
            exp_kernel[(triton.cdiv(len(x), 128),)](x, y := torch.empty_like(x), len(x) + 1, 1.0)
        except Exception:
            return torch.exp(x)
        return y

    with pytest.raises(ulpgate.RequestError, match="out of bounds"):
        judged_near_80(forgiving)


def test_exp_drifts_by_the_rounding_of_its_product():
    """Half an ulp of x*log2(e), which is 2**-18 here, moves 2**t by 22 to 44 ULP."""
    result = judged_exp(80)
    assert (result.verdict, result.simulated) == ("unsafe", True)
    assert 22 < result.candidate.max_ulp < 70
    assert f"Triton {triton.__version__}" in result.summary


def test_every_autotuning_configuration_must_pass():
    assert judged_exp(0.1).verdict == "likely_safe"
    result = judged_exp(0.1, scale=1.001)
    assert result.verdict == "inconclusive"
    assert "fails under `autotune`'s configs[1]. At x = 0.1" in result.summary


@triton.jit
def clamp_kernel(x, w, y, stride, N: tl.constexpr):
    at, row = tl.arange(0, N), tl.program_id(0)
    value = tl.load(x + row * N + at, eviction_policy="evict_last")
    tl.store(y + row * N + at, tl.clamp(value, -2.0, 2.0) * tl.load(w + row * stride + at))


def clamp(x, w, stride=0):
    assert w.shape == x.shape[1:]
    y = torch.empty_like(x)
    clamp_kernel[(len(x),)](x, w, y, stride, N=4)
    return y


def test_a_lone_row_is_a_weight_of_one_axis():
    points = {"x": [[-3, -1, 1, 3], [4, 0, -5, 2]], "w": [1, 2, 3, 4]}
    fields = {"reference": "clamp(x, -2, 2)*w", "dtype": "fp32", "points": points}
    assert ulpgate.evaluate(candidate=clamp, **fields).verdict == "safe"
    with pytest.raises(ulpgate.RequestError, match="reads out of bounds: byte 16 of `w`"):
        ulpgate.evaluate(candidate=partial(clamp, stride=4), **fields)


def test_a_grid_that_rounds_down_gets_no_verdict():
    with pytest.raises(ulpgate.RequestError, match=r"left unwritten.*`tl\.store"):
        judged_exp(80, blocks=lambda size, block: size // block)


def test_softmax_needs_its_shift():
    fields = {"reference": "softmax(x)", "dtype": "fp16", "length": 100, "samples": 200}
    shifted, plain = (
        ulpgate.evaluate(candidate=partial(softmax, shift=shift), **fields).results[0]
        for shift in (1.0, 0.0)
    )
    assert (shifted.verdict, plain.verdict) == ("likely_safe", "unsafe")
    assert "powers = tl.exp(row - shift * tl.max(row))" in {one.culprit for one in plain.witnesses}


def test_a_wrapper_is_not_its_own_reference():
    with pytest.raises(ulpgate.RequestError, match="needs a reference"):
        ulpgate.evaluate(candidate=exp, dtype="fp32")


def test_a_file_that_moved_is_blamed_by_its_own_lines(tmp_path, monkeypatch):
    def culprits(path):
        path.write_text(Path(__file__).read_text())
        spec = importlib.util.spec_from_file_location("kernels", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        fields = {"reference": "softmax(x)", "dtype": "fp16", "length": 100, "samples": 200}
        report = ulpgate.evaluate(candidate=partial(module.softmax, shift=0.0), **fields)
        return {witness.culprit for witness in report.results[0].witnesses}

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    culprits(tmp_path / "first.py")
    (tmp_path / "first.py").unlink()
    linecache.clearcache()
    assert "powers = tl.exp(row - shift * tl.max(row))" in culprits(tmp_path / "moved.py")
