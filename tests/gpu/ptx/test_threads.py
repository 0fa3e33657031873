"""How threads branch, exchange values and share memory; and each way in which a kernel can fail."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.gpu.ptx.harness import Program, ptx_of
from ulpgate.gpu.ptx.kernel import KernelError
from ulpgate.gpu.ptx.linker import link
from ulpgate.gpu.ptx.parser import parse
from ulpgate.gpu.ptx.simulator import Outcome

A = np.random.default_rng(0).integers(1, 50, 128)
WARPS, LANE = A.reshape(4, 32), np.arange(32)
STORED = "mov.u64 at, s; mad.wide.u32 at, t, 4, at; st.shared.u32 [at], a32"


def test_shuffles_votes_and_reductions():
    odd = "and.b32 u, a32, 1; setp.ne.u32 p, u, 0"
    expected = {
        "shfl.sync.bfly.b32 d32, a32, 5, 31, -1": WARPS[:, LANE ^ 5],
        "shfl.sync.down.b32 d32|p, a32, 3, 31, -1": WARPS[:, np.where(LANE < 29, LANE + 3, LANE)],
        "shfl.sync.up.b32 d32, a32, 3, 0, -1": WARPS[:, np.where(LANE < 3, LANE, LANE - 3)],
        "shfl.sync.idx.b32 d32, a32, 2, 0x181f, -1": WARPS[:, LANE // 8 * 8 + 2],
        f"{odd}; vote.sync.ballot.b32 d32, p, -1": ((WARPS & 1) << LANE).sum(1, keepdims=True),
        "setp.gt.u32 p, a32, 1; vote.sync.all.pred q, p, -1; selp.b32 d32, 1, 0, q":
            (WARPS > 1).all(1, keepdims=True),
        "redux.sync.add.u32 d32, a32, -1": WARPS.sum(1, keepdims=True),
        "redux.sync.max.s32 d32, a32, -1": WARPS.max(1, keepdims=True),
        "match.any.sync.b32 d32, a32, -1": ((WARPS[:, :, None] == WARPS[:, None]) << LANE).sum(2),
        f"{odd}; bar.red.popc.u32 d32, 0, p": (A & 1).sum(),
    }  # fmt: skip
    for text, results in Program(expected)(A).items():
        assert_array_equal(results.reshape(4, 32), np.broadcast_to(expected[text], (4, 32)), text)


def test_threads_that_loop_apart_meet_again():
    triangle = (
        "mov.u32 d32, 0; mov.u32 u, a32; again: add.u32 d32, d32, u; sub.u32 u, u, 1; "
        "setp.ne.u32 p, u, 0; @p bra again; shfl.sync.bfly.b32 d32, d32, 1, 31, -1"
    )
    assert_array_equal(Program([triangle])(A)[triangle], (A * (A + 1) // 2)[np.arange(128) ^ 1])


def test_shared_memory_is_a_blocks_own_and_atomics_take_turns():
    mirror = f"{STORED}; bar.sync 0; xor.b64 at, at, 252; ld.shared.u32 d32, [at]"
    count = "st.shared.u32 [s+1024], 0; bar.sync 0; atom.shared.add.u32 d32, [s+1024], a32"
    program, blocks = Program([mirror, count]), A.reshape(2, 64)
    results = program(A, block=64)
    assert_array_equal(results[mirror], blocks[:, ::-1].ravel())
    assert_array_equal(results[count], (blocks.cumsum(1) - blocks).ravel())
    assert program.simulator.other_outcomes() == [Outcome("atomics", 1)]
    backward = program(A, block=64, outcome=Outcome("atomics", 1))[count]
    assert_array_equal(backward, (blocks.sum(1, keepdims=True) - blocks.cumsum(1)).ravel())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ld.global.u32 d32, [from+24]", "thread 127 .* out of bounds: byte 3,072 of `given`"),
        ("mov.u32 d32, 0; st.u32 [a64], 0", "writes out of bounds, .* in no array"),
        ("ld.shared.u32 d32, [s+4096]", "out of bounds: byte 4,096 of `s`"),
        ("ld.global.u32 d32, [from+2]", "misaligned"),
        (f"{STORED}; ld.shared.u32 d32, [s]", "thread 1 .* race: thread 0 of the same block"),
        ("mov.u32 d32, 0; setp.lt.u32 p, t, 40; @p bar.sync 0", "deadlock"),
        ("mov.u32 d32, 0; setp.eq.u32 p, t, 9; spin: @p bra spin", "may never end"),
        ("mov.u32 d32, 0; setp.eq.u32 p, t, 9; @p trap", "thread 9 of block 0 traps"),
        ("tex.1d.v4.u32.s32 {d32, u, u, u}, [a64, {t}]", "lacks textures"),
        ("barrier.cluster.wait; mov.u32 d32, 0", "lacks clusters"),
        ("tcgen05.fence::after_thread_sync; mov.u32 d32, 0", "lacks Blackwell's tensor cores"),
        ("add.fancy.f32 d32, a32, a32", "lacks the instruction `add.fancy.f32`"),
        ("mov.u32 d32, %clock", "lacks the register `%clock`"),
        ("add.f32 d32, a32", "does not take these operands"),
    ],
)  # fmt: skip
def test_a_fault_is_named_with_its_line(text, message):
    with pytest.raises(KernelError, match=message) as raised:
        Program([text])(A)
    assert ptx_of([text]).split("\n")[raised.value.location.line - 1] == f"{text};"


def test_damaged_text_is_refused_or_read():
    text, random, refused = ptx_of(["add.f32 d32, a32, b32"]), np.random.default_rng(0), 0
    for start in random.integers(len(text), size=200):
        try:
            module = parse(text[:start] + text[start + random.integers(1, 9) :])
            for entry in module.entries:
                link(module, entry)
        except KernelError:
            refused += 1
    assert refused > 100
