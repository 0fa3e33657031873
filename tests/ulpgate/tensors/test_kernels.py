"""Kernels that fail only in another configuration, or on other bytes in uninitialized memory."""

import pytest

import ulpgate

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


def normal(size):
    return torch.randn(size, generator=torch.Generator().manual_seed(0))


@triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 64)], key=[])
@triton.jit
def double_kernel(x, y, size, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, IS_EVEN | (at < size)), IS_EVEN | (at < size))


@pytest.mark.parametrize(("unit", "severity"), [(64, None), (32, "critical")])
def test_a_fast_path_must_suit_every_configuration(unit, severity):
    def doubled(x):
        y, size = torch.empty(x.shape, device=x.device), len(x)
        launch = double_kernel[lambda meta: (triton.cdiv(size, meta["BLOCK"]),)]
        launch(x.contiguous(), y, size, IS_EVEN=size % unit == 0)
        return y

    report = ulpgate.compare(doubled, lambda x: 2 * x, normal(128))
    assert report.severity == severity
    assert ("out of bounds" in report.headline, "configs[1]" in report.headline) == (
        (bool(severity),) * 2
    )


@triton.jit
def absolute_maximum_kernel(x, y, size):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.atomic_max(y, tl.max(tl.abs(tl.load(x + at, at < size, 0.0))))


@pytest.mark.parametrize(("make", "severity"), [(torch.zeros, "edge"), (torch.empty, "critical")])
def test_a_maximum_must_start_from_a_value(make, severity):
    """`tl.max` drops a NaN, so the sound one is `edge`."""

    def absolute_maximum(x):
        y = make((), device=x.device)
        absolute_maximum_kernel[(triton.cdiv(len(x), 128),)](x.contiguous(), y, len(x))
        return y

    report = ulpgate.compare(absolute_maximum, lambda x: x.abs().max(), normal(300))
    assert report.severity == severity


@triton.jit
def positive_kernel(x, y, size, SKIPS_TRUE: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    is_positive = tl.load(x + at, at < size) > 0
    tl.store(y + at, is_positive, (at < size) & ~(is_positive & SKIPS_TRUE))


@pytest.mark.parametrize(("skips_true", "severity"), [(False, None), (True, "critical")])
def test_an_unwritten_boolean_does_not_pass_for_true(skips_true, severity):
    def positive(x):
        y = x.new_empty(len(x), dtype=torch.bool)
        positive_kernel[(triton.cdiv(len(x), 128),)](x.contiguous(), y, len(x), skips_true)
        return y

    assert ulpgate.compare(positive, lambda x: x > 0, normal(300), trials=30).severity == severity


@pytest.mark.parametrize(("precision", "verdict"), [("tf32", "likely_safe"), (None, "unsafe")])
def test_tf32_truncates_its_operands(precision, verdict):
    def product(a, b):
        a, b = ((x.contiguous().view(torch.int32) & -8192).view(torch.float32) for x in (a, b))
        return a @ b

    args = tuple(normal((2, 64, 64)))
    report = ulpgate.compare(product, torch.matmul, args, precision=precision, trials=20)
    assert report.verdict == verdict
