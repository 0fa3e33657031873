"""How threads branch, exchange values and share memory; and each way in which a kernel can fail."""

import struct
from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.gpu.ptx.cuda import Cuda, X
from tests.gpu.ptx.harness import Program, ptx_of
from ulpgate.gpu.ptx.kernel import Call, KernelError, Pointer, Struct
from ulpgate.gpu.ptx.linker import link, outline
from ulpgate.gpu.ptx.parser import parse
from ulpgate.gpu.ptx.simulator import Outcome, check_call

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
        "shl.b64 b64, a64, 32; match.any.sync.b64 d32, b64, -1":
            ((WARPS[:, :, None] == WARPS[:, None]) << LANE).sum(2),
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
        ("atom.global.add.f16 d16, [to], a16", "lacks the instruction"),
        ("atom.global.min.f32 d32, [to], a32", "lacks the instruction"),
        ("ld.global.shared.u32 d32, [from]", "lacks the instruction"),
        ("redux.sync.add.f32 d32, a32, -1", "lacks the instruction"),
        ("shfl.bfly.b32 d32, a32, 1, 31", "lacks the instruction"),
        ("setp.lt.u32 p, t, 32; selp.b32 d32, 1, 2, p; bar.sync d32, 128", "deadlock"),
        ("mov.u32 d32, %envreg2", "lacks barriers across a grid"),
        ("mov.u32 d32, %reserved_smem_offset_1", "lacks tiles of over 32 threads"),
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


def test_shuffles_on_two_paths_meet():
    arms = (
        "and.b32 u, t, 1; setp.eq.u32 p, u, 0; @p bra even; "
        "shfl.sync.bfly.b32 c32, a32, 1, 31, -1; shfl.sync.bfly.b32 d32, c32, 3, 31, -1; bra join; "
        "even: add.u32 u, a32, 100; shfl.sync.bfly.b32 b32, u, 1, 31, -1; "
        "shfl.sync.bfly.b32 d32, b32, 3, 31, -1; join: add.u32 d32, d32, 0"
    )
    guarded = "@p vote.sync.ballot.b32 d32, p, -1; @!p vote.sync.ballot.b32 d32, p, -1"
    results, threads = Program([arms, guarded])(A), np.arange(128)
    assert_array_equal(results[arms], np.where(threads % 2, A, A + 100)[threads ^ 2])
    assert_array_equal(results[guarded], 0x55555555)


def test_half_of_a_register_is_an_address_by_itself():
    text = f"{STORED}; or.b64 at, at, 0x700000000; mov.b64 {{u, c32}}, at; ld.shared.u32 d32, [u]"
    assert_array_equal(Program([text])(A)[text], A)


def test_atomics_on_floats_flush_and_take_vectors():
    def added(name, operand="a32"):
        at = "[to+32]"
        return f"st.global.b64 {at}, 0; red.global.{name} {at}, {operand}; ld.global.b64 d64, {at}"

    tiny, halves = [3], [0x3C00_4000]  # a subnormal; 1 and 2 in fp16
    texts = [
        added("add.f32"),
        added("add.noftz.f32"),
        added("add.v2.f32", "{b32, 0f3F800000}"),
        added("max.noftz.v2.f16x2", "{b32, 0xBC003C00}"),
        "mov.b64 d64, 0",
    ]
    results = [int(values[0]) for values in Program(texts)(tiny, halves).values()]
    assert results[:4] == [0, 3, 0x3F800000_3C004000, 0x00003C00_3C004000]


def test_structures_are_passed_by_value():
    head = "struct Many { short shift; int at[5]; float* rows[2]; };"
    body = "y[t] = many.rows[t % 2][many.at[t % 5]] + many.rows[1][1] + many.shift + size.z;"
    kernel, y = Cuda(body, head=head, parameters="Many many, uint3 size, float* y"), X[:64] * 0
    rows = {24: Pointer("`a`", X), 32: Pointer("`b`", X[:108].copy(), 400)}
    size, threads = Struct(struct.pack("3I", 1, 2, 3)), np.arange(64)

    def run(*places):
        many = Struct(struct.pack("h5i2P", -7, *places, 0, 0), rows)
        kernel.launch([many, size, Pointer("`y`", y)])

    run(4, 0, 3, 1, 7)
    places = np.array([4, 0, 3, 1, 7])[threads % 5] + 100 * (threads % 2)
    assert_array_equal(y, X[places] + X[101] - 4)
    with pytest.raises(KernelError, match="out of bounds: byte 432 of `b`"):
        run(4, 0, 3, 1, 8)


@pytest.mark.parametrize(
    ("static", "launch", "arch", "message"),
    [
        (4096, ((1, 65_536), (1,)), 90, "the grid's y is 65,536"),
        (4096, ((1, 1, 65_536), (1,)), 90, "the grid's z"),
        (4096, ((1,), (1, 1, 65)), 90, "the block's z is 65"),
        (49_160, ((1,), (1,)), 90, "49,160 bytes of static shared memory"),
        (4096, ((1,), (1,), 95 * 1024 + 1), 89, "from 0 to 97,280 on sm_89"),
        (49_152, ((65_536, 1), (4, 4, 64), 179 * 1024), 90, None),
    ],
)
def test_a_launch_keeps_to_cudas_limits(static, launch, arch, message):
    text = ptx_of(["ld.shared.u32 d32, [s]; tcgen05.fence::after_thread_sync"])
    kernel = outline(parse(text.replace("s[4096]", f"s[{static}]")), "k")
    with pytest.raises(KernelError, match=message) if message else nullcontext():
        check_call(kernel, Call([], *launch), arch)
