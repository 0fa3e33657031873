"""Asynchronous copies give their data once waited for, and a fault with both lines before."""
# ruff: noqa: E501

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.gpu.ptx.cuda import Cuda, X
from ulpgate.gpu.ptx.kernel import KernelError, Pointer, UnsupportedError
from ulpgate.gpu.ptx.tensor_maps import tensor_map

HEAD = r"""
#define PTX(text, ...) asm volatile(text :: __VA_ARGS__ : "memory")
#define AT(p) "r"((unsigned)__cvta_generic_to_shared(p))
#define COPY(to, from, bytes) PTX("cp.async.ca.shared.global [%0], [%1], 16, %2;", AT(to), "l"(from), "r"(bytes))
#define COMMIT() PTX("cp.async.commit_group;")
#define WAIT(left) PTX("cp.async.wait_group " #left ";")
#define INIT(bar, count) PTX("mbarrier.init.shared.b64 [%0], %1;", AT(bar), "r"(count))
#define ARRIVE(bar) PTX("mbarrier.arrive.shared.b64 _, [%0];", AT(bar))
#define EXPECT(bar, bytes) PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", AT(bar), "r"(bytes))
#define AWAIT(bar, parity) PTX("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }", AT(bar), "r"(parity))
#define BULK(to, from, bytes, bar) PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];", AT(to), "l"(from), "r"(bytes), AT(bar))
struct alignas(64) Map { char bytes[128]; };
"""
SHARED = "__shared__ __align__(1024) float s[512]; __shared__ long long bar[2];\n"
QUADS, MISSING = X[:256].reshape(64, 4), "a wait is missing"
TWINS = {
    "groups complete in order": (
        """COPY(s + 4 * t, x + 4 * t, 16); COMMIT();
        COPY(s + 256 + 4 * t, x + 256 + 4 * t, 16); COMMIT(); // here
        WAIT(1); y[t] = s[BROKEN * 256 + 4 * t + 1]; // here""",
        QUADS[:, 1], MISSING,
    ),
    "a copy that is not committed": (
        """COPY(s + 4 * t, x + 4 * t, t % 4 * 4); // here
        if (!BROKEN) COMMIT();
        WAIT(0); ((float4*)y)[t] = ((float4*)s)[t]; // here""",
        np.where(np.arange(4) < np.arange(64)[:, None] % 4, QUADS, 0), MISSING,
    ),
    "a wait is for a thread's own copies": (
        """COPY(s + 4 * t, x + 4 * t, 16); COMMIT(); // here
        __syncthreads(); WAIT(0); if (!BROKEN) __syncthreads();
        y[t] = s[252 - 4 * t]; // here""",
        QUADS[::-1, 0], "in a race",
    ),
    "a copy over what others still read": (
        """COPY(s + 4 * t, x + 4 * t, 16); COMMIT(); WAIT(0); __syncthreads();
        y[t] = s[252 - 4 * t]; // here
        if (!BROKEN) __syncthreads();
        COPY(s + 4 * t, x + 256 + 4 * t, 16); // here""",
        QUADS[::-1, 0], "in a race",
    ),
    "copies that an mbarrier tracks": (
        """if (!t) INIT(bar, 64); __syncthreads();
        COPY(s + 4 * t, x + 4 * t, 16); // here
        if (BROKEN) ARRIVE(bar); else PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", AT(bar));
        AWAIT(bar, 0); y[t] = s[252 - 4 * t]; // here""",
        QUADS[::-1, 0], MISSING,
    ),
    "a wait for the wrong phase": (
        """if (!t) INIT(bar, 1); __syncthreads();
        if (!t) { EXPECT(bar, 256); BULK(s, x, 256, bar); AWAIT(bar, 0); EXPECT(bar, 256); }
        __syncthreads(); if (!t) BULK(s + 64, x + 64, 256, bar + 0); // here
        if (!BROKEN) AWAIT(bar, 1); __syncthreads();
        y[t] = s[t + 64]; // here""",
        X[64:128], MISSING,
    ),
    "a producer that waits for its consumers": (
        """if (!t) { INIT(bar, 1); INIT(bar + 1, 32); } __syncthreads();
        float sum = 0; for (int turn = 0; turn < 4; turn++) if (t == 32) {
            if (turn) AWAIT(bar + 1, turn - 1 & 1);
            EXPECT(bar, 128); BULK(s, x + 32 * turn, 128, bar); // here
        } else if (t < 32) { AWAIT(bar, turn & 1); if (BROKEN) ARRIVE(bar + 1);
            sum += s[t]; // here
            if (!BROKEN) ARRIVE(bar + 1); }
        if (t < 32) y[t] = sum;""",
        X[:128].reshape(4, 32).sum(0), "in a race",
    ),
    "an mbarrier that is used too soon": (
        """if (!t) INIT(bar, 64); // here
        if (!BROKEN) __syncthreads();
        s[t] = x[t]; ARRIVE(bar); // here
        AWAIT(bar, 0); y[t] = s[63 - t];""",
        X[63::-1], "in a race",
    ),
    "a store over the source of a copy": (
        """s[t] = x[t]; __syncthreads(); if (!t) {
            PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256;", "l"(y), AT(s)); // here
            PTX("cp.async.bulk.commit_group;"); if (!BROKEN) PTX("cp.async.bulk.wait_group.read 0;"); }
        __syncthreads(); *(volatile float*)(s + t) = 0; // here""",
        X[:64], MISSING,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TWINS)
def test_a_use_that_comes_too_soon_is_a_fault_and_its_twin_is_right(name):
    body, expected, message = TWINS[name]
    sound, broken = (Cuda(SHARED + body, is_broken, HEAD) for is_broken in (False, True))
    assert_array_equal(sound()[: expected.size], expected.ravel())
    with pytest.raises(KernelError, match=message) as raised:
        broken(check_races=False)
    assert broken.marks(raised.value), (raised.value.location, raised.value.other_location)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("COPY(s, x + 1022, 16);", "reads out of bounds: byte 4,088 of `x`"),
        ("COPY(s, x, 20 + t);", "more bytes than"),
        ("if (!t) INIT(bar, 65); __syncthreads(); ARRIVE(bar); AWAIT(bar, 0);", "never gets"),
        ("ARRIVE(bar);", "mbarrier that is misplaced or not initialised"),
        ("if (!t) { INIT(bar, 1); EXPECT(bar, 16); ARRIVE(bar); }", "more often than"),
    ],
)
def test_a_misuse_is_named(body, message):
    with pytest.raises(KernelError, match=message):
        Cuda(SHARED + body, head=HEAD)()


TILE = """if (!t) { INIT(bar, 1); EXPECT(bar, bytes);
    PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];",
        AT(s), "l"(&from), "r"(column), "r"(row), AT(bar)); }
__syncthreads(); AWAIT(bar, 0); for (int at = t; at < bytes / 4; at += 64) y[at] = s[at];
if (!t) PTX("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];",
    "l"(&to), AT(s), "r"(column), "r"(row));"""
TILE_PARAMETERS = (
    "const __grid_constant__ Map from, const __grid_constant__ Map to, float* y, int row, "
    "int column, int bytes"
)
FLOAT32 = 7  # CU_TENSOR_MAP_DATA_TYPE_FLOAT32


def copy_tile(row, column, width, swizzle, rows=20, dtype=FLOAT32, nan_fill=False):
    """Of 16 rows, from 20 by 37 values in rows of 40. Gives shared memory, and the copy back."""
    source, copy, seen = X[:800].copy(), np.zeros(800, np.float32), np.zeros(16 * width, np.float32)
    maps = [
        tensor_map(
            Pointer("`a`", array), (rows, 37), (40, 1), (16, width), dtype, swizzle, nan_fill
        )
        for array in (source, copy)
    ]
    kernel = Cuda(SHARED + TILE, head=HEAD, parameters=TILE_PARAMETERS)
    kernel.launch([*maps, Pointer("`y`", seen), row, column, 64 * width])
    return seen.reshape(16, width), copy.reshape(20, 40)


@pytest.mark.parametrize(("width", "swizzle"), [(12, 0), (8, 1), (16, 2), (32, 3)])
@pytest.mark.parametrize(("row", "column"), [(2, 4), (9, 32), (-3, -4)])
def test_a_tile_is_swizzled_and_clipped(row, column, width, swizzle):
    padded, back = np.full((2, 100, 100), np.nan, np.float32)
    padded[10:30, 10:47] = X[:800].reshape(20, 40)[:, :37]
    box = np.s_[10 + row : 26 + row, 10 + column : 10 + column + width]
    back[box] = padded[box]
    seen, copy = copy_tile(row, column, width, swizzle, nan_fill=True)
    # The PTX ISA's figures: in each line of 128 bytes, chunks of 16 trade places by its number.
    lines = padded[box].reshape(-1, 8, 4)
    expected = [line[np.arange(8) ^ at % 2**swizzle] for at, line in enumerate(lines)]
    assert_array_equal(seen.ravel(), np.ravel(expected))
    assert_array_equal(copy, np.nan_to_num(back[10:30, 10:50]))


def test_a_descriptor_is_held_to_its_array_and_its_rules():
    with pytest.raises(KernelError, match="a bulk copy of block 0 reads out of bounds: byte 3,200"):
        copy_tile(9, 0, 8, 0, rows=21)
    with pytest.raises(KernelError, match="misaligned"):
        copy_tile(0, 1, 8, 0)
    with pytest.raises(KernelError, match="descriptor that is invalid"):
        copy_tile(0, 0, 16, 1)
    with pytest.raises(UnsupportedError, match="that the simulator lacks"):
        copy_tile(0, 0, 8, 0, dtype=11)
    with pytest.raises(KernelError, match="multiples of 16 bytes"):
        tensor_map(Pointer("`a`", X), (4, 6), (6, 1), (4, 4), FLOAT32, 0)
