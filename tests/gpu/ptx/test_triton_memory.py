"""Triton's ways of sharing memory: locks, replicated loads, pipelines and tensor descriptors."""

from contextlib import nullcontext

import pytest
import torch
import triton
import triton.language as tl

import ulpgate
from ulpgate.gpu.ptx.kernel import KernelError

X = torch.randint(-8, 9, (24, 48), generator=torch.Generator().manual_seed(0)).float()


@triton.jit
def column_sums(x, sums, locks, WAY: tl.constexpr):
    """As a layer norm's backward pass gathers its weight's gradient, in two groups of rows."""
    columns, group = tl.arange(0, 64), tl.program_id(0) % 2
    lock, count = (
        locks + (tl.program_id(0) % 4 if WAY == "wrong lock" else group),
        locks + 4 + group,
    )
    at, live = sums + group * 48 + columns, columns < 48
    row = tl.load(x + tl.program_id(0) * 48 + columns, live)
    if WAY == "atomic":
        tl.atomic_add(at, row, live)
    elif WAY == "no lock":
        tl.store(at, tl.load(at, live) + row, live)
    else:
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        if tl.load(count) == 0:
            tl.atomic_xchg(count, 1)
        else:
            row += tl.load(at, live)
        if WAY == "freed early":
            tl.atomic_xchg(lock, 0)
        tl.store(at, row, live)
        tl.debug_barrier()
        tl.atomic_xchg(lock, 0, sem="relaxed" if WAY == "relaxed" else "acq_rel")


@pytest.mark.parametrize(
    "way", ["lock", "atomic", "no lock", "wrong lock", "freed early", "relaxed"]
)
def test_blocks_that_add_to_one_row_need_a_lock_or_atomics(way):
    is_sound = way in ("lock", "atomic")
    expectation = (
        nullcontext() if is_sound else pytest.raises(KernelError, match=r"race.*the other")
    )
    with expectation, ulpgate.simulated_gpu():
        sums = torch.zeros(2, 48).cuda()
        column_sums[(24,)](X.cuda(), sums, torch.zeros(6, dtype=torch.int32).cuda(), way)
        assert torch.equal(sums, X.view(12, 2, 48).sum(0))


@triton.jit
def centre_in_place(x, WIDTH: tl.constexpr):
    at = x + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(at)
    tl.store(at, row - tl.max(row, 0))


@pytest.mark.parametrize("width", [1, 16, 64])
def test_threads_that_repeat_a_load_and_store_nothing_are_in_no_race(width):
    with ulpgate.simulated_gpu():
        rows = X.view(-1, width).clone().cuda()
        centre_in_place[(len(rows),)](rows, width)
    assert torch.equal(rows, X.view(-1, width) - X.view(-1, width).amax(1, keepdim=True))


@triton.jit
def described_product(a, b, c, sums, m, n, k):
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [64, 16])
    right = tl.make_tensor_descriptor(b, [k, n], [n, 1], [16, 32])
    total, column = tl.zeros((64, 32), tl.float32), tl.program_id(0) * 32
    for start in range(0, k, 16):
        total = tl.dot(left.load([0, start]), right.load([start, column]), total)
    tl.make_tensor_descriptor(c, [m, n], [n, 1], [64, 32]).store([0, column], total.to(tl.float16))
    tl.make_tensor_descriptor(sums, [m, 20], [20, 1], [64, 32]).atomic_add([0, 0], total)


def test_a_product_through_descriptors_that_the_kernel_makes():
    with ulpgate.simulated_gpu():
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8).cuda())
        a, b = X.half().cuda(), X.repeat(2, 1).half().cuda()
        c, sums = torch.empty_like(a), torch.zeros(24, 20).cuda()
        described_product[(2,)](a, b, c, sums, 24, 48, 48)
    exact = X @ X.repeat(2, 1)
    assert torch.equal(c, exact.half())
    assert torch.equal(sums, exact[:, :20] + torch.nn.functional.pad(exact[:, 32:], (0, 4)))


@triton.jit
def described_squares(x, y):
    rows = tl.make_tensor_descriptor(x, [24, 48], [48, 1], [8, 16]).load([0, 0])
    squares = rows * rows
    tl.store(y + tl.arange(0, 8), tl.sum(squares.to(tl.float32), 1))


def test_a_line_is_blamed_in_a_kernel_that_waits_on_an_mbarrier():
    def candidate(x):
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8).cuda())
        described_squares[(1,)](x, y := x.new_empty(8, dtype=torch.float32))
        return y

    def baseline(x):
        return x[:8, :16].float().square().sum(1)

    report = ulpgate.compare(candidate, baseline, (X.half() * 100,), trials=1, sizes=False)
    assert report.witnesses[0].culprit == "squares = rows * rows"


@triton.jit
def dot_product(x, y, total):
    at = tl.arange(0, 128)
    tl.store(total, tl.sum(tl.load(x + at) * tl.load(y + at)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_lanes_whose_narrow_sums_round_apart_are_in_no_race(dtype):
    pairs = torch.rand(8, 2, 128, generator=torch.Generator().manual_seed(0)).to(dtype)
    with ulpgate.simulated_gpu():
        for x, y in pairs.cuda():
            dot_product[(1,)](x, y, total := x.new_empty(1))
            exact = (x.double() @ y.double()).item()
            assert total.item() == pytest.approx(exact, rel=4 * torch.finfo(dtype).eps)


@triton.jit
def sum_kernel(x, total, ZEROES: tl.constexpr):
    if ZEROES and tl.program_id(0) == 0:
        tl.store(total, 0.0)
    tl.atomic_add(total, tl.sum(tl.load(x + tl.program_id(0) * 128 + tl.arange(0, 128))))


def test_an_atomic_whose_result_is_unused_orders_nothing():
    x, total = torch.ones(256), torch.ones(1)
    with ulpgate.simulated_gpu():
        sum_kernel[(2,)](x, total, False)
        assert total.item() == 257
        with pytest.raises(KernelError, match="in a race: thread 0 of another block writes it"):
            sum_kernel[(2,)](x, total, True)
