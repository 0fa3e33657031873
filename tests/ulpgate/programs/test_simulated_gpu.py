"""`ulpgate.simulated_gpu`: what PyTorch and Triton see inside it, and after it."""

import copy
import threading

import pytest

import ulpgate
from ulpgate.gpu.ptx.kernel import KernelError

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def add_kernel(x, y, size, by, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= 64)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < size) + by, at < size)


def plus(x, by=1.0, extra=0):
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    add_kernel[(triton.cdiv(x.numel() + extra, 64),)](x, y, x.numel() + extra, by, 64)
    return y


@pytest.mark.parametrize(("arch", "capability"), [("sm_80", (8, 0)), (89, (8, 9)), ("90", (9, 0))])
def test_pytorch_and_triton_report_one_device(arch, capability):
    with ulpgate.simulated_gpu(arch):
        assert (torch.cuda.is_available(), torch.cuda.device_count()) == (True, 1)
        assert torch.cuda.get_device_capability() == capability
        assert torch.cuda.get_device_properties(0).major == capability[0]
        x = torch.arange(3.0, device="cuda")
        with torch.cuda.device(x.device), torch.cuda.stream(torch.cuda.Stream()):
            compiled = add_kernel[(1,)](x, x, 3, 1.0, 64)
        torch.cuda.current_stream().synchronize()
    assert ".target sm_{}{}".format(*capability) in compiled.asm["ptx"]
    assert x.tolist() == [1, 2, 3]


def test_every_way_to_allocate_shows_what_is_unwritten():
    with ulpgate.simulated_gpu():
        x = torch.ones(2, device="cuda")
        made = [x.new(2), x.new(x.shape), torch.ops.aten.empty_like(x), x.clone().resize_(4)[2:]]
        made += [torch.ops.aten.new_empty.default(x, [2]), x.new_empty(0).resize_as_(x)]
        assert [one.isnan().tolist() for one in made] == [[True, True]] * 6
        assert (x.new([3, 4]).tolist(), x.resize_(4)[:2].tolist()) == ([3, 4], [1, 1])


def test_loading_to_the_device_and_attention_that_only_cuda_has(tmp_path):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    torch.save(torch.ones(1, 1, 4, 8), tmp_path / "x.pt")
    with ulpgate.simulated_gpu(), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        x = torch.load(tmp_path / "x.pt", map_location="cuda")
        assert x.is_cuda
        assert torch.equal(torch.nn.functional.scaled_dot_product_attention(x, x, x), x)


def test_leaving_restores_everything():
    owners = (torch, torch.Tensor, torch.autocast, torch.autograd, triton.runtime.Autotuner)
    with ulpgate.simulated_gpu():
        plus(torch.ones(3))  # which imports what a launch needs
    before = [dict(vars(owner)) for owner in owners], type(torch.cuda), torch.cuda.is_available()
    with pytest.raises(ZeroDivisionError), ulpgate.simulated_gpu(), ulpgate.simulated_gpu("sm_80"):
        _ = (x := torch.ones(3).cuda()), 1 / 0
    after = [dict(vars(owner)) for owner in owners], type(torch.cuda), torch.cuda.is_available()
    assert after == before
    assert (x.is_cuda, x.device.type) == (False, "cpu")


def test_another_thread_sees_no_device():
    seen = []
    with ulpgate.simulated_gpu():
        thread = threading.Thread(target=lambda: seen.append(torch.ones(1).is_cuda))
        thread.start()
        thread.join()
    assert seen == [False]


def test_tensors_are_copied_when_they_would_move():
    earlier = torch.zeros(2)
    with ulpgate.simulated_gpu():
        host = torch.zeros(2)
        device = host.to("cuda:0")
        device.cuda().to(device.device).add_(1)
        device.cpu().add_(5)
        earlier.cuda().add_(1)
        assert (host.tolist(), device.tolist(), earlier.tolist()) == ([0, 0], [1, 1], [0, 0])
        on_device = [device, device * 2, device[1:], device.half(), host.to(device), host.to(0)]
        on_device += [torch.nn.Linear(2, 2).cuda().weight, copy.deepcopy(device)]
        on_device += [torch.randn(2, device="cuda", generator=torch.Generator("cuda"))]
        on_device += [torch.nn.Linear(2, 2).to("cuda", torch.half).bias]
        with torch.device("cuda"):
            on_device.append(torch.ones(2))
        assert [one.device for one in on_device] == [torch.device("cuda:0")] * len(on_device)
        assert not any(one.is_cuda for one in (host, host + 1, device.cpu(), device.cpu() * 2))


def test_autocast_for_cuda_narrows_products():
    with ulpgate.simulated_gpu(), torch.autocast("cuda"):
        x = torch.ones(2, 2, device="cuda")
        assert (x @ x).dtype == torch.float16


def test_a_fault_is_raised_with_its_line():
    with ulpgate.simulated_gpu(), pytest.raises(KernelError, match=r"bounds.*line \d+: `tl.store"):
        plus(torch.ones(3, device="cuda"), extra=1)


@torch.library.custom_op("ulpgate_test::plus", mutates_args=(), device_types="cuda")
def plus_operator(x: torch.Tensor) -> torch.Tensor:
    assert x.is_cuda
    return plus(x)


plus_operator.register_kernel("cpu", lambda x: x + 100)
plus_operator.register_autograd(lambda context, gradient: plus(gradient.contiguous(), 2.0))
LIBRARY = torch.library.Library("ulpgate_test", "FRAGMENT")
LIBRARY.define("composite(Tensor x) -> Tensor")
LIBRARY.impl("composite", plus, "CompositeImplicitAutograd")


def test_an_operator_runs_its_kernel_for_cuda_and_its_derivative():
    with ulpgate.simulated_gpu():
        x = torch.ones(3, device="cuda", requires_grad=True)
        for call in (plus_operator, torch.ops.ulpgate_test.plus, torch.ops.ulpgate_test.composite):
            assert call(x).tolist() == [2, 2, 2]
        plus_operator(x).sum().backward()
    assert x.grad.tolist() == [3, 3, 3]
    assert plus_operator(x).tolist() == [101] * 3


@pytest.mark.parametrize(("restored", "wanted"), [([], 2), (["x"], 1)])
def test_tuning_runs_a_kernel_on_the_callers_tensors(restored, wanted):
    configs = [triton.Config({"BLOCK": size}) for size in (32, 64, 128)]
    tuned = triton.autotune(configs, key=[], restore_value=restored)(add_kernel)
    with ulpgate.simulated_gpu():
        first, second = torch.zeros(2, 3, device="cuda")
        for x in (first, second):
            tuned[(1,)](x, x, 3, 1.0)
    assert (first.tolist(), second.tolist()) == ([wanted] * 3, [1] * 3)
    assert tuned.best_config.kwargs == {"BLOCK": 64}  # 32 fails the kernel's assertion


@triton.jit
def fill_kernel(y, value: tl.bfloat16):
    tl.store(y, value)


def test_a_bf16_scalar_is_truncated():
    """bf16 has 1 and 1 + 2**-7, and this value is nearer the second."""
    with ulpgate.simulated_gpu():
        fill_kernel[(1,)](y := torch.empty(1, device="cuda"), 1 + 0.9 * 2**-7)
    assert y.item() == 1


def test_a_comparison_inside_the_device_judges_the_devices_branch():
    def candidate(x):
        made = torch.zeros(x.shape, device=x.device) + torch.ones(1).cuda()
        return x + 1 if made.is_cuda else x

    with ulpgate.simulated_gpu():
        report = ulpgate.compare(candidate, torch.clone, (torch.ones(4, device="cuda"),), trials=2)
    assert report.severity == "critical"
