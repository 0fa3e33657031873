"""Races and undefined values: each broken kernel is a fault with its lines, and its twin is right."""
# ruff: noqa: E501

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.gpu.ptx.cuda import Cuda, X
from ulpgate.gpu.ptx import checking, simulator
from ulpgate.gpu.ptx.kernel import KernelError, Pointer, UnsupportedError
from ulpgate.gpu.ptx.simulator import Outcome

ROWS, LANE = X[:256].reshape(4, 64), np.arange(64)
LOCK = "while (atomicCAS({}, 0, 1)) {{}} __threadfence();"


class Twins(NamedTuple):
    """They run as 4 blocks of 64 threads."""

    body: str
    expected: np.ndarray
    message: str = "in a race"
    head: str = ""


TWINS = {
    "a barrier before reading": Twins(
        """__shared__ float s[64]; s[t] = x[i]; // here
        if (!BROKEN) __syncthreads();
        y[i] = s[63 - t]; // here""",
        ROWS[:, ::-1], "`s` in a race: thread .* of the same block writes it",
    ),
    "a barrier before writing again": Twins(
        """__shared__ float s[64]; s[t] = x[i]; __syncthreads();
        float own = s[63 - t]; // here
        if (!BROKEN) __syncthreads();
        s[t] = 2 * own; // here
        __syncthreads(); y[i] = s[t ^ 1];""",
        2 * ROWS[:, 63 - (LANE ^ 1)], "writes .* reads it",
    ),
    "one reader among many is not waited for": Twins(
        """__shared__ float s; if (!t) s = x[i]; __syncthreads();
        y[i] = s; // here
        if (BROKEN) __syncwarp(); else __syncthreads();
        if (t == 63) *(volatile float*)&s = -1; // here""",
        ROWS[:, :1].repeat(64, 1),
    ),
    "inside a warp": Twins(
        """__shared__ volatile float s[64]; s[t] = x[i]; __syncthreads();
        for (int d = 32; d; d /= 2) {
            if (t < d) s[t] += s[t + d]; // here
            if (!BROKEN) __syncwarp();
        }
        if (!t) y[b] = s[0];""",
        ROWS.sum(1), "no `__syncwarp",
    ),
    "half a warp": Twins(
        """__shared__ float s[64]; s[t] = x[i]; // here
        __syncwarp(t & 16 ? 0xffff0000 : 0xffff);
        y[i] = s[t ^ (BROKEN ? 16 : 8)]; // here""",
        ROWS[:, LANE ^ 8],
    ),
    "a whole warp writes one value": Twins(
        """__shared__ volatile float s; if (t < 32) s = x[b * 64]; // here
        if (!BROKEN) __syncthreads();
        y[i] = s; // here""",
        ROWS[:, :1].repeat(64, 1),
    ),
    "all write the same value, and read it": Twins(
        """volatile float* w = work; *w = x[BROKEN ? b : 0]; // here
        y[i] = *w;""",
        np.full(256, X[0]), "another block",
    ),
    "a workspace for each block": Twins(
        """if (!t) work[BROKEN ? 0 : b] = x[i]; // here
        __syncthreads(); y[i] = work[BROKEN ? 0 : b];""",
        ROWS[:, :1].repeat(64, 1), "byte 0 of `work` in a race: thread 0 of another block",
    ),
    "in place": Twins(
        """float sum = 0; for (int at = 0; at < 64; at++) sum += x[b * 64 + at]; // here
        if (!BROKEN) __syncthreads();
        y[i] = x[i] = x[i] - sum; // here""",
        ROWS - ROWS.sum(1, keepdims=True),
    ),
    "a later block overwrites what one has read": Twins(
        """y[i] = x[i + 64]; // here
        (BROKEN ? x : work)[i] = 0; // here""",
        X[64:320], "another block reads it",
    ),
    "a load and a store for an atomic": Twins(
        """if (t) return;
        if (BROKEN) *(volatile float*)y += x[i]; else atomicAdd(y, x[i]); // here""",
        ROWS[:, 0].sum(),
    ),
    "atomics of one block": Twins(
        "atomicAdd_block(y + (BROKEN ? 0 : b), x[i]); // here", ROWS.sum(1), "another block",
    ),
    "zeroing what is zero, before atomics": Twins(
        """if (!t) y[b] = 0; // here
        if (!BROKEN) __syncthreads();
        atomicAdd(y + b, x[i]); // here""",
        ROWS.sum(1),
    ),
    "the first block zeroes what all add to": Twins(
        """float* sum = y + (BROKEN ? 0 : b); if (!t && (!b || !BROKEN)) *sum = 1; // here
        __syncthreads();
        atomicAdd(sum, x[i]); // here""",
        1 + ROWS.sum(1), "another block writes it",
    ),
    "a thread's own atomic does not hide its write": Twins(
        """__shared__ float s; if (!t) s = 0; // here
        if (!BROKEN) __syncthreads();
        atomicAdd(&s, x[i]); // here
        __syncthreads(); y[i] = s;""",
        ROWS.sum(1).repeat(64),
    ),
    "the last block reads a sum that it has added to": Twins(
        """__shared__ bool last;
        atomicAdd(work, x[i]); // here
        if (!BROKEN) __threadfence();
        __syncthreads(); if (!t) last = atomicAdd(flags, 1) == 3; __syncthreads();
        if (last && !t) *y = *(volatile float*)work; // here""",
        ROWS.sum(), "with its fence",
    ),
    "a fence before the store": Twins(
        """if (t) return; if (BROKEN) __threadfence();
        work[b] = x[i]; // here
        if (!BROKEN) __threadfence();
        if (atomicAdd(flags, 1) != 3) return;
        *y = work[0] + work[1] + work[2] + work[3]; // here""",
        ROWS[:, 0].sum(), "with its fence",
    ),
    "a compare-and-swap that is not tried again": Twins(
        """if (t) return; int *at = (int*)y, old = *at, assumed; // here
        do { assumed = old;
            old = atomicCAS(at, assumed, __float_as_int(__int_as_float(old) + x[i])); // here
        } while (!BROKEN && old != assumed);""",
        ROWS[:, 0].sum(),
    ),
    "compare-and-swap in shared memory": Twins(
        """__shared__ int s; if (!t) s = 0; __syncthreads();
        for (int k = 0; k <= flags[0]; k++) { int old = s, assumed;
            do { assumed = old; old = atomicCAS(&s, assumed, old + x[i]); // here
            } while (old != assumed); }
        if (!BROKEN) __syncthreads();
        y[i] = *(volatile int*)&s; // here""",
        ROWS.sum(1).repeat(64),
    ),
    "the last of some atomics reads their sum": Twins(
        """__shared__ float s; if (!t) s = 0; __syncthreads();
        atomicAdd(&s, x[i]); // here
        if (!BROKEN) __syncthreads();
        if (t == 63) y[b] = s; // here""",
        ROWS.sum(1),
    ),
    "a racing value that is used in one thread": Twins(
        """float own = *(volatile float*)(x + b * 64 + t % 32); // here
        if (t < 32) y[i] = x[i] = own + 1; // here
        else if (BROKEN && t == 40) y[i] = own;""",
        np.where(LANE < 32, ROWS + 1, 0),
    ),
    "a racing value that decides a branch": Twins(
        """__shared__ int s[64]; s[t] = 1; __syncthreads();
        int seen = s[t ^ 1]; // here
        if (!BROKEN) __syncthreads();
        *(volatile int*)&s[t] = 0; // here
        if (seen) y[i] = x[i];""",
        ROWS,
    ),
    "a racing value that is compared with what the writer writes": Twins(
        """__shared__ volatile int s; if (!t) s = 3; __syncthreads();
        y[i] = s == 7 ? -1 : 5; // here
        if (!BROKEN) __syncthreads();
        if (t == 63) s = 7; // here""",
        np.full(256, 5),
    ),
    "neighbouring bytes": Twins(
        """__shared__ __align__(4) char s[64]; s[t] = x[i]; // here
        if (BROKEN && t == 5) *(volatile char*)(s + 6) = 0; // here
        __syncthreads(); y[i] = ((int*)s)[t / 4] >> t % 4 * 8 & 255;""",
        ROWS,
    ),
    "the threadfence reduction": Twins(
        """__shared__ bool last; if (!t) {
            work[b] = x[i]; // here
            if (!BROKEN) __threadfence();
            last = atomicInc((unsigned*)flags, gridDim.x) == gridDim.x - 1;
        }
        __syncthreads();
        if (last && t < 4) atomicAdd(y, work[t]); // here
        if (last && !t) *flags = 0;""",
        ROWS[:, 0].sum(), "with its fence",
    ),
    "a ticket taken before all threads have written": Twins(
        """__shared__ bool last; work[i] = x[i]; // here
        __threadfence(); if (!BROKEN) __syncthreads();
        if (!t) last = atomicAdd(flags, 1) == 3;
        __syncthreads();
        if (last) y[t] = work[t] + work[t + 64] + work[t + 128] + work[t + 192]; // here""",
        ROWS.sum(0),
    ),
    "a lock for blocks": Twins(
        f"""int* lock = flags + (BROKEN ? b % 2 : 0); if (!t) {{ {LOCK.format("lock")} }}
        __syncthreads();
        y[t] += x[i]; // here
        __threadfence(); __syncthreads(); if (!t) atomicExch(lock, 0);""",
        ROWS.sum(0),
    ),
    "each block waits for the one before": Twins(
        """if (t) return; if (!BROKEN) while (atomicAdd(flags, 0) != b) {}
        *(volatile float*)y += x[i]; // here
        __threadfence(); atomicAdd(flags, 1);""",
        ROWS[:, 0].sum(),
    ),
    "a lock for threads, freed too soon": Twins(
        f"""{LOCK.format("flags")} if (BROKEN) atomicExch(flags, 0);
        *(volatile float*)y += x[i]; // here
        __threadfence(); if (!BROKEN) atomicExch(flags, 0);""",
        ROWS.sum(),
    ),
    "a flag that a warp waits for": Twins(
        """__shared__ float s; __shared__ volatile int ready; if (!t) ready = 0; __syncthreads();
        if (t < 32) { while (!ready) {}
            y[i] = *(volatile float*)&s; // here
        } else if (t == 40) { if (BROKEN) ready = 1;
            *(volatile float*)&s = x[i]; // here
            __threadfence_block(); ready = 1; }""",
        np.where(LANE < 32, ROWS[:, 40:41], 0),
    ),
    "a loop of compare-and-swap": Twins(
        """int *at = (int*)y, old = *at, assumed;
        do { assumed = old; int sum = __float_as_int(__int_as_float(old) + x[i]);
            if (BROKEN) *(volatile int*)at = sum; // here
            else old = atomicCAS(at, assumed, sum);
        } while (old != assumed);""",
        ROWS.sum(),
    ),
    "all lanes store their butterfly's sum": Twins(
        """float sum = x[i] * x[i + 256] / 4096 * (x[i] / 3), own = sum;
        for (int d = 16; d; d /= 2) sum += __shfl_xor_sync(~0u, sum, d);
        work[i / 32] = BROKEN ? sum + own : sum * 2; // here
        y[i] = x[i];""",
        ROWS,
    ),
    "named barriers": Twins(
        """__shared__ float s[32]; if (t >= 32) {
            if (BROKEN) asm volatile("bar.arrive 1, 64;" ::: "memory");
            s[t - 32] = x[i]; // here
            if (!BROKEN) asm volatile("bar.arrive 1, 64;" ::: "memory");
        } else { asm volatile("bar.sync 1, 64;" ::: "memory");
            y[i] = s[t]; // here
        }""",
        np.where(LANE < 32, np.roll(ROWS, 32, 1), 0),
    ),
    "CUB's reductions": Twins(
        """using Sum = cub::BlockReduce<float, 64>; __shared__ Sum::TempStorage s;
        float sum = Sum(s).Sum(x[i], 50); if (!BROKEN) __syncthreads(); sum += Sum(s).Sum(2 * x[i]); // here
        if (!t) y[b] = sum;""",
        ROWS[:, :50].sum(1) + 2 * ROWS.sum(1), head="#include <cub/block/block_reduce.cuh>",
    ),
    "unwritten shared memory": Twins(
        """__shared__ volatile float s[32]; if (t < 2) s[t] = x[i]; __syncthreads();
        float part = s[t % 32]; // here
        for (int d = BROKEN ? 16 : 1; d; d /= 2) part = fminf(part, __shfl_down_sync(~0u, part, d));
        if (!t) y[b] = part;""",
        ROWS[:, :2].min(1), "byte .* of `s`, which is unwritten",
    ),
    "an unwritten counter": Twins(
        """__shared__ int s; if (!BROKEN && !t) s = 0; __syncthreads();
        atomicMin(&s, -t); // here
        __syncthreads(); y[i] = s;""",
        np.full(256, -63), "unwritten",
    ),
    "unwritten local memory": Twins(
        """float own[40]; for (int at = 0; at < 8 + flags[0]; at++) own[at] = x[i] + at;
        y[i] = own[t % (BROKEN ? 9 : 8)]; // here""",
        ROWS + LANE % 8, "thread 8 of block 0 reads byte 32 of its local memory, which is unwritten",
    ),
    "inactive lanes": Twins(
        """float sum = x[i]; if (t < 24) for (int d = 16; d; d /= 2) {
            float other = __shfl_down_sync(0xffffff, sum, d); // here
            sum += BROKEN || t + d < 24 ? other : 0;
        }
        __syncthreads(); if (!t) y[b] = sum;""",
        ROWS[:, :24].sum(1), "inactive lane",
    ),
    "an index from unwritten memory": Twins(
        """__shared__ int s[64]; if (t < 60 || !BROKEN) s[t] = t; __syncthreads();
        int at = s[63 - t]; // here
        y[i] = x[at];""",
        np.tile(X[63::-1], 4), "unwritten",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TWINS)
def test_a_broken_kernel_is_a_fault_and_its_twin_is_right(name):
    body, expected, message, head = TWINS[name]
    sound, broken = (Cuda(body, is_broken, head) for is_broken in (False, True))
    for outcome in (Outcome(), Outcome("atomics", 1)):
        assert_array_equal(sound(4, outcome=outcome)[: np.size(expected)], np.ravel(expected))
    with pytest.raises(KernelError, match=message) as raised:
        broken(4)
    assert broken.marks(raised.value), (raised.value.location, raised.value.other_location)


def test_a_fault_that_is_kept_does_not_keep_the_checkers_memory():
    with pytest.raises(KernelError) as raised:
        Cuda("y[0] = t;")()
    frames = [entry.frame.f_locals for entry in raised.traceback]
    assert not any(isinstance(one, checking._Pass) for frame in frames for one in frame.values())


def test_two_arguments_may_be_one_array():
    shift, whole = Cuda("y[i] = x[i] + 1;", parameters="float* x, float* y"), X.copy()
    shift.launch([Pointer("`x`", whole), Pointer("`y`", whole)], 4)
    assert_array_equal(whole[:256], X[:256] + 1)
    with pytest.raises(KernelError, match="race"):
        shift.launch([Pointer("`x`", whole), Pointer("`y`", whole[1:])], 4)
    shift.launch([Pointer("`x`", whole), Pointer("`y`", whole[1:])], 4, check_races=False)


def test_arguments_in_one_array_can_be_subtracted():
    parameters = "float* x, float* end, float* y"
    kernel = Cuda("*y = end - x; y[1] = x == y;", parameters=parameters)
    whole = X.copy()
    kernel.launch([Pointer(name, whole, at) for name, at in (("x", 0), ("end", 160), ("y", 0))])
    assert whole[:2].tolist() == [40, 1]


def test_a_table_of_pointers_is_refused_and_a_wild_index_is_a_fault():
    kernel = Cuda("y[0] = table[0][0];", parameters="float** table, float* y")
    values = np.zeros(1 << 20, np.float32)  # large, so it is mapped at a high address
    with pytest.raises(UnsupportedError, match="pointer that is loaded"):
        kernel.launch([Pointer("table", np.array([values.ctypes.data])), Pointer("y", values)])
    kernel = Cuda("y[0] = y[table[0]];", parameters="long* table, float* y")
    with pytest.raises(KernelError, match="out of bounds"):
        kernel.launch([Pointer("table", np.array([1 << 44])), Pointer("y", values)])


@pytest.mark.parametrize(("start", "is_defined"), [("", False), ("= 0", True)])
def test_an_uninitialized_register_shows(start, is_defined):
    body = f"float sum {start}; for (int k = 0; k <= flags[0]; k++) sum += x[i + k]; y[i] = sum;"
    assert_array_equal(Cuda(body)()[:64], X[:64] if is_defined else np.nan)


def test_a_suspect_that_matters_is_found_after_many_that_do_not(monkeypatch):
    monkeypatch.setattr(checking, "_FIRST_SLOTS", 4)
    body = """float own = *(volatile float*)(x + b * 64);
    if (!t) x[i] = -own; else if (i == 255) y[0] = own;"""
    with pytest.raises(KernelError, match=r"thread 0 of block 3 writes .* thread 63"):
        Cuda(body)(4)


@pytest.mark.parametrize(
    "name", ["a workspace for each block", "a later block overwrites what one has read"]
)
def test_blocks_on_several_cores_have_the_same_races(name, monkeypatch):
    monkeypatch.setattr(simulator.Simulator, "_workers", lambda *_: 4)
    body, expected, message, _ = TWINS[name]
    assert_array_equal(Cuda(body)(4)[:256], np.ravel(expected))
    with pytest.raises(KernelError, match=message):
        Cuda(body, broken=True)(4)
