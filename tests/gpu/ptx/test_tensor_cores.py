"""Matrix instructions, against values derived by hand and a model in rational arithmetic."""

from contextlib import nullcontext
from functools import partial

import llvmlite.binding as llvm
import numpy as np
import pytest

from tests.gpu.ptx import matrices
from tests.gpu.ptx.matrices import TYPES, by_mma, by_wgmma, by_wmma, codes, hard_operands, model
from ulpgate.cpu.emitter import emit
from ulpgate.gpu.ptx.kernel import KernelError, UnsupportedError
from ulpgate.gpu.ptx.linker import link
from ulpgate.gpu.ptx.parser import parse
from ulpgate.gpu.ptx.translation import translate

HALF = ("f16", "f16", "f32")
# The instruction, the device, the shape, the types, and the published L, F and bits of a result.
PRODUCTS = [
    (by_mma, 80, (16, 8, 16), "f16 f16 f32", 8, 24, 23),
    (by_mma, 80, (16, 8, 8), "f16 f16 f16", 8, 24, 23),
    (by_mma, 80, (16, 8, 16), "bf16 bf16 f32", 8, 24, 23),
    (by_mma, 80, (16, 8, 8), "tf32 tf32 f32", 4, 24, 23),
    (by_mma, 89, (16, 8, 4), "tf32 tf32 f32", 4, 24, 23),
    (by_mma, 89, (16, 8, 32), "e4m3 e5m2 f32", 16, 13, 13),
    (by_mma, 89, (16, 8, 16), "e5m2 e4m3 f16", 16, 13, 13),
    (by_mma, 90, (16, 8, 16), "f16 f16 f16", 16, 25, 23),
    (by_mma, 90, (16, 8, 8), "tf32 tf32 f32", 8, 25, 23),
    (by_wmma, 80, (16, 16, 16), "f16 f16 f16", 8, 24, 23),
    (by_wmma, 80, (8, 32, 16), "bf16 bf16 f32", 8, 24, 23),
    (by_wmma, 90, (32, 8, 16), "f16 f16 f32", 16, 25, 23),
    (by_wmma, 90, (16, 16, 8), "tf32 tf32 f32", 4, 25, 23),
    (by_wgmma, 90, (64, 8, 16), "bf16 bf16 f32", 16, 25, 23),
    (by_wgmma, 90, (64, 16, 16), "f16 f16 f16", 16, 25, 23),
    (by_wgmma, 90, (64, 8, 8), "tf32 tf32 f32", 8, 25, 23),
    (by_wgmma, 90, (64, 8, 32), "e4m3 e4m3 f32", 32, 13, 13),
]


def check_against_model(by, arch, shape, types, terms, fraction, kept, **options):
    types = types.split()
    least = {"f32": -132, "f16": -20}[types[2]] - (arch == 90)
    for seed in range(max(1, 1024 // (shape[0] * shape[1]))):
        a, b, c = hard_operands(seed, shape, types)
        found = np.ascontiguousarray(by(a, b, c, types, arch, **options))
        expected = codes(model(a, b, c, types, terms, fraction, least, kept))
        np.testing.assert_array_equal(found.view(expected.dtype), expected)


@pytest.mark.parametrize("case", PRODUCTS, ids=lambda case: f"{case[0].__name__} {case[1:4]}")
def test_products_follow_the_published_rules(case):
    check_against_model(*case)


@pytest.mark.parametrize("case", [PRODUCTS[0], PRODUCTS[5], PRODUCTS[10], PRODUCTS[14]])
def test_they_do_so_with_avx2(case):
    if "+avx2" not in llvm.get_host_cpu_features().flatten():
        pytest.skip("this processor has no AVX2")
    processor = ("haswell", "+avx2,+fma,+f16c")
    check_against_model(*case, launch=partial(matrices.simulated, processor=processor))


def test_the_code_compiles_for_arm():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine("generic")
    body = """ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {r0, r1}, [w];
    mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {d0, d1}, {r0, r1}, {r0}, {r0, r1};"""
    kernel = link(parse(matrices.ptx_of(body, 1, 2)), "k")
    programs = [translate(kernel, frozenset({0, 1, 2}), 80).program]
    for program in programs:
        text, launched = emit(program, 8, "+neon")
        assert "sweep" in machine.emit_assembly(llvm.parse_assembly(text))
        programs += launched
    assert len(programs) > 2


def dot(by, arch, shape, types, left, right, addend):
    """One result of a product whose other operands are zero."""
    (m, n, k), types = shape, types.split()
    a, b, c = (np.zeros(s, TYPES[t]) for s, t in zip([(m, k), (k, n), (m, n)], types, strict=True))
    a[5, : len(left)], b[: len(right), 3], c[5, 3] = left, right, addend
    return float(by(a, b, c, types, arch)[5, 3])


@pytest.mark.parametrize(
    ("arch", "left", "right", "addend", "expected"),
    [
        # Beside 1, an A100 keeps multiples of 2**-24 and an H100 those of 2**-25.
        (80, [2**-12] * 2, [2**-12] * 2, 1, 1 + 2**-23),
        (80, [2**-12] * 4, [2**-13] * 4, 1, 1),
        (90, [2**-12] * 4, [2**-13] * 4, 1, 1 + 2**-23),
        # Both the terms and the sum are cut toward zero.
        (80, [2**-12] * 3, [2**-12] * 3, 1, 1 + 2**-23),
        (80, [2**-12], [-(2**-13)], 1, 1),
        # 1.5 * 1.5 is not normalised, so its exponent is 0 and 2**-24 still counts.
        (80, [1.5, 1.5, 2**-12], [1.5, -1.5, 2**-12], 0, 2**-24),
        (80, [2.25, 2.25, 2**-12], [1, -1, 2**-12], 0, 0),
        # The ninth product starts a new block on an A100, after the large ones have cancelled.
        (80, [32, 32, *[0] * 6, 2**-10], [32, -32, *[0] * 6, 2**-10], 0, 2**-20),
        (90, [32, 32, *[0] * 6, 2**-10], [32, -32, *[0] * 6, 2**-10], 0, 0),
    ],
)
def test_sums_derived_by_hand(arch, left, right, addend, expected):
    assert dot(by_mma, arch, (16, 8, 16), "f16 f16 f32", left, right, addend) == expected


def test_an_h100_loses_small_fp8_products_in_wgmma_but_not_in_mma():
    given = "e4m3 e4m3 f32", [1] * 32, [1] * 32, 2**14  # the last of 13 bits is worth 2
    assert dot(by_wgmma, 90, (64, 8, 32), *given) == 2**14
    assert dot(by_mma, 90, (16, 8, 32), *given) == 2**14 + 32


def test_an_h100_rounds_each_half_of_an_fp8_mma():
    """Products 0 and 1 give 2049, a tie that goes to 2048. So does adding product 2."""
    given = (16, 8, 32), "e4m3 e4m3 f16", [64, 1, 1], [32, 1, 1], 0
    assert (dot(by_mma, 90, *given), dot(by_mma, 89, *given)) == (2048, 2050)


def whole_operands(shape, types):
    """Small integers, whose products every unit sums exactly."""
    (m, n, k), random = shape, np.random.default_rng(0)
    a, b, c = (random.integers(0, 8, size) for size in [(m, k), (k, n), (m, n)])
    return [x.astype(TYPES[type]) for x, type in zip((a, b, c), types, strict=True)], a @ b, c


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize("k_major", [(True, False), (False, True), (None, False)])
def test_wgmma_reads_each_canonical_layout(swizzle, k_major):
    operands, product, c = whole_operands((64, 136, 16), HALF)
    assert (by_wgmma(*operands, HALF, 90, swizzle, k_major) == product + c).all()


@pytest.mark.parametrize("scales", [(0, 1, 1), (1, -1, 1), (1, 1, -1), (1, -1, -1)])
def test_wgmma_scales_its_operands(scales):
    types = ("e4m3", "e5m2", "f32")
    operands, product, c = whole_operands((64, 8, 32), types)
    expected = scales[0] * c + scales[1] * scales[2] * product
    assert (by_wgmma(*operands, types, k_major=(None, True), scales=scales) == expected).all()


@pytest.mark.parametrize("shape", [(16, 16, 16), (8, 32, 16), (32, 8, 16)])
@pytest.mark.parametrize("types", [("f16", "f16", "f16"), ("s8", "s8", "s32")])
def test_wmma_takes_the_other_layouts_from_shared_memory(shape, types):
    operands, product, c = whole_operands(shape, types)
    assert (by_wmma(*operands, types, 80, ("col", "row", "col"), "shared") == product + c).all()


@pytest.mark.parametrize(
    ("by", "shape", "extra"),
    [(by_mma, (16, 8, 32), ""), (by_mma, (8, 8, 16), ".satfinite"), (by_wgmma, (64, 16, 32), "")],
)
def test_integer_sums_wrap_or_saturate(by, shape, extra):
    a, b, c = hard_operands(0, shape, types := ("s8", "u8", "s32"))
    c[0], c[1] = 2**31 - 1, -(2**31)
    exact = a.astype(int) @ b.astype(int) + c
    expected = exact.clip(-(2**31), 2**31 - 1) if extra else exact.astype(np.int32)
    assert (expected != exact).any()
    assert (by(a, b, c, types, 90, **{"extra": extra} if extra else {}) == expected).all()


@pytest.mark.parametrize("tiles", [1, 2, 4])
@pytest.mark.parametrize("trans", ["", ".trans"])
def test_ldmatrix_and_stmatrix(tiles, trans):
    """Lanes that give no row give an address that is out of bounds."""
    image = np.arange(matrices.SHARED_BYTES // 2, dtype=np.uint16)
    rows = np.random.default_rng(0).permutation(64)[:32]
    offsets = np.where(np.arange(32) < 8 * tiles, rows * 16, 1 << 20).astype(np.uint32)
    form, held = f"sync.aligned.m8n8.x{tiles}{trans}.shared.b16", matrices.registers("d", tiles)
    body = f"""add.u32 u, w, r0; ldmatrix.{form} {held}, [u]; stmatrix.{form} [u+1024], {held};
    bar.sync 0; mad.lo.u32 u, r1, 16, w; ld.shared.v4.b32 {{d4, d5, d6, d7}}, [u+1024];
    {" ".join(f"mov.b32 d{at}, 0;" for at in range(tiles, 4))}"""
    given = np.stack([offsets, rows.astype(np.uint32)], 1)
    found = matrices.run(body, given, 8, 90, image).view(np.uint16)
    stored = image.reshape(-1, 8)[rows[: 8 * tiles]]
    for tile, matrix in enumerate(stored.reshape(-1, 8, 8)):
        assert (found[:, 2 * tile :][:, :2].reshape(8, 8) == (matrix.T if trans else matrix)).all()
    assert (found[: 8 * tiles, 8:] == stored).all()


def test_movmatrix_transposes_in_each_warp():
    given = np.arange(128, dtype=np.uint16).reshape(2, 8, 8)
    body = "movmatrix.sync.aligned.m8n8.trans.b16 d0, r0;"
    found = matrices.run(body, given.reshape(64, 2), 1, 80).view(np.uint16)
    assert (found.reshape(2, 8, 8) == given.transpose(0, 2, 1)).all()


COMMIT, WAIT = "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned"


@pytest.mark.parametrize(
    ("after", "is_sound"),
    [
        (COMMIT, False),
        (f"{WAIT} 0;", False),
        (f"{COMMIT} {WAIT} 1;", False),
        (f"add.f32 v, d0, d0; {COMMIT} {WAIT} 0;", True),
        (f"{COMMIT} add.f32 v, d0, d0; {COMMIT} {WAIT} 0;", False),
        (f"{COMMIT} {COMMIT} {WAIT} 1;", True),
        (f"{COMMIT} mov.b32 u, d0; add.f32 v, u, u; {WAIT} 0; mov.b32 d0, v;", False),
        (f"{COMMIT} mov.b32 u, d0; {WAIT} 0; mov.b32 d0, u;", True),
        (f"{COMMIT} setp.gt.u32 p, t, 999; @p bra past; {WAIT} 0; past:", True),
        (f"{COMMIT} setp.lt.u32 p, t, 999; @p bra past; {WAIT} 0; past:", False),
    ],
)
def test_an_accumulator_must_be_waited_for(after, is_sound):
    operands, product, c = whole_operands((64, 8, 16), HALF)
    if is_sound:
        assert (by_wgmma(*operands, HALF, after=after) == product + c).all()
        return
    with pytest.raises(KernelError, match=r"a `wgmma\.wait_group` must come first") as raised:
        by_wgmma(*operands, HALF, after=after)
    assert raised.value.location


MMA = "mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {d0, d1}, {r0, r0}, {r0}, {r0, r0};"


@pytest.mark.parametrize(
    ("body", "kind", "cause"),
    [
        (f"setp.ne.u32 p, t, 40; @p {MMA}", KernelError, "needs its whole warp"),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {d0}, [w+8];", KernelError, "misaligned"),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {d0}, [w+32768];", KernelError, "bounds"),
        ("stmatrix.sync.aligned.m8n8.x1.shared.b16 [w], {r0};", KernelError, "needs sm_90"),
        (MMA.replace("k8", "k16"), KernelError, "does not take these operands"),
        (MMA.replace("k8", "k16").replace("f16.f16.f16 ", "e4m3.e4m3.f16 "), KernelError, "sm_89"),
        (MMA.replace("row.col", "col.row"), UnsupportedError, "lacks"),
        (MMA.replace("mma.", "mma.sp."), UnsupportedError, "lacks"),
        (MMA.replace("m16n8k8", "m8n8k4"), UnsupportedError, "lacks"),
        (MMA.replace(".f16 ", ".f32 "), UnsupportedError, "lacks"),
        (
            "ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {d0, d1}, [w];",
            UnsupportedError,
            "lacks",
        ),
    ],
)
def test_faults_and_refusals(body, kind, cause):
    with pytest.raises(KernelError, match=cause) as raised:
        matrices.run(body, np.zeros((64, 1), np.uint32), 2, 80)
    assert raised.type is kind


def test_an_operand_may_not_be_overwritten_until_its_wgmma_is_waited_for():
    operands, product, c = whole_operands((64, 8, 16), HALF)
    overwrite = "bar.sync 0; setp.eq.u32 p, t, 0; @p st.shared.b32 [w+8192], -1;"
    assert (by_wgmma(*operands, HALF, after=f"{COMMIT} {WAIT} 0; {overwrite}") == product + c).all()
    with pytest.raises(KernelError) as raised:
        by_wgmma(*operands, HALF, after=f"{COMMIT} {overwrite} {WAIT} 0;")
    assert raised.value.other_location.line == raised.value.location.line - 1


@pytest.mark.parametrize("barrier", ["bar.sync 0;", "bar.warp.sync -1;"])
def test_b_needs_a_barrier_even_where_each_thread_writes_the_next_run(barrier):
    held, descriptor = matrices.registers("d", 32), 8 << 16 | 16 << 32
    body = f"""shr.u32 u, t, 4; mad.lo.u32 v, u, 256, w; bfe.u32 u, t, 1, 3; mad.lo.u32 v, u, 16, v;
    and.b32 u, t, 1; mad.lo.u32 v, u, 128, v; st.shared.v4.b32 [v], {{r0, r0, r0, r0}};
    fence.proxy.async; {barrier} shr.u32 u, w, 4; cvt.u64.u32 x0, u; add.u64 x0, x0, {descriptor};
    wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {held}, {{r0, r0, r0, r0}}, x0, 0, 1, 1, 0;
    {COMMIT} {WAIT} 0;"""
    with pytest.raises(KernelError, match="race") if "warp" in barrier else nullcontext():
        found = matrices.run(body, np.ones((128, 2), np.float16), 32)
        assert (found.view(np.float32) == 16).all()
