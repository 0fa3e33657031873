"""Matrix products through PTX, with the layouts written out as the ISA has them, and a model."""

import math
from fractions import Fraction
from functools import cache

import ml_dtypes
import numpy as np

from ulpgate.cpu.backend import CpuBackend
from ulpgate.gpu.ptx.kernel import Call, Pointer
from ulpgate.gpu.ptx.linker import link
from ulpgate.gpu.ptx.parser import parse
from ulpgate.gpu.ptx.simulator import Outcome, Simulator

TYPES = {
    "f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "f32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8, "u8": np.uint8, "s32": np.int32,
}  # fmt: skip
SHARED_BYTES = 32 * 1024


def size_of(type):
    return np.dtype(TYPES[type]).itemsize


def registers(name, count, first=0):
    return "{" + ", ".join(f"{name}{at}" for at in range(first, first + count)) + "}"


def ptx_of(body, reads, writes, arch=90):
    """Thread `t` starts with its row of `given` in `r0`..., and ends by saving `d0`...

    `image` and `s`, which starts as a copy of it, are memory for the body.
    """
    loads = "".join(f"ld.global.b32 r{at}, [from+{4 * at}];" for at in range(reads))
    stores = "".join(f"st.global.b32 [to+{4 * at}], d{at};" for at in range(writes))
    return f""".version 8.7
.target sm_{"90a" if arch == 90 else arch}
.address_size 64
.visible .entry k(.param .u64 given, .param .u64 results, .param .u64 memory) {{
.reg .b64 from, to, image, at, x<4>; .reg .b32 t, u, v, w, r<160>, d<160>; .reg .pred p;
.shared .align 1024 .b8 s[{SHARED_BYTES}];
ld.param.u64 from, [given]; ld.param.u64 to, [results]; ld.param.u64 image, [memory];
mov.u32 t, %tid.x; mad.wide.u32 from, t, {4 * reads}, from; mad.wide.u32 to, t, {4 * writes}, to;
mov.u32 v, %ntid.x; mov.u32 u, t;
copy: mad.wide.u32 at, u, 4, image; ld.global.b32 d0, [at]; mov.u32 w, s; mad.lo.u32 w, u, 4, w;
st.shared.b32 [w], d0; add.u32 u, u, v; setp.lt.u32 p, u, {SHARED_BYTES // 4}; @p bra copy;
{"fence.proxy.async;" if arch == 90 else ""} bar.sync 0; mov.u32 w, s; {loads}
{body}
{stores}
ret;
}}"""


@cache
def simulator_of(text, arch, processor=None):
    return Simulator(link(parse(text), "k"), frozenset({0, 1, 2}), CpuBackend(processor), arch)


def simulated(text, arch, arrays, threads, processor=None):
    pointers = [Pointer(f"`{at}`", array) for at, array in enumerate(arrays)]
    simulator_of(text, arch, processor).run(Call(pointers, (1,), (threads,)), Outcome())


def run(body, given, writes, arch=90, image=None, launch=simulated):
    """`given` has a row for each thread. Gives such rows of words."""
    given = np.ascontiguousarray(given).view(np.uint32)
    results = np.zeros((len(given), writes), np.uint32)
    image = np.zeros(SHARED_BYTES, np.uint8) if image is None else image
    launch(ptx_of(body, given.shape[1], writes, arch), arch, [given, results, image], len(given))
    return results


def a_places(m, k, size, threads=32):
    """Of A in `mma`, and in `wgmma`, where each warp has the next 16 rows."""
    thread, i = np.indices((threads, m * k // threads))
    group, member, per = thread % 32 >> 2, thread % 4, 4 // size
    row = thread // 32 * 16 + group + np.where(i % (2 * per) >= per, 8, 0)
    return row, member * per + i % per + np.where(i >= 2 * per, 4 * per, 0)


def b_places(k, size):
    lane, i = np.indices((32, k // 4))
    per = 4 // size
    return lane % 4 * per + i % per + np.where(i >= per, 4 * per, 0), lane >> 2


def c_places(m, n, threads=32):
    thread, i = np.indices((threads, m * n // threads))
    row = thread // 32 * 16 + (thread % 32 >> 2) + np.where(i % 4 >= 2, 8, 0)
    return row, i // 4 * 8 + thread % 4 * 2 + (i & 1)


def words(matrix, places):
    return np.ascontiguousarray(matrix[places]).view(np.uint32)


def by_mma(a, b, c, types, arch, extra="", **options):
    """`types` are those of A, B and the accumulator."""
    (m, k), size = a.shape, a.itemsize
    parts = words(a, a_places(m, k, size)), words(b, b_places(k, size)), words(c, c_places(m, 8))
    counts = [part.shape[1] for part in parts]
    sources = ", ".join(registers("r", count, sum(counts[:at])) for at, count in enumerate(counts))
    name = f"mma.sync.aligned.m{m}n8k{k}.row.col{extra}.{types[2]}.{'.'.join(types)}"
    body = f"{name} {registers('d', counts[2])}, {sources};"
    d = np.empty_like(c)
    d[c_places(m, 8)] = run(body, np.hstack(parts), counts[2], arch, **options).view(c.dtype)
    return d


def by_wmma(a, b, c, types, arch, layouts=("row", "col", "row"), space="global", **options):
    """Each matrix lies in `image` with 32 bytes between its lines, and D is stored over C."""
    (m, k), n, image = a.shape, b.shape[1], np.zeros(SHARED_BYTES, np.uint8)
    shape, lines, operands = f"m{m}n{n}k{k}", [], []
    for at, (matrix, type, layout) in enumerate(zip((a, b, c), types, layouts, strict=True)):
        stored = matrix if layout == "row" else matrix.T
        stride = stored.shape[1] + 32 // matrix.itemsize
        view = image[8192 * at :].view(matrix.dtype)[: len(stored) * stride].reshape(-1, stride)
        view[:, : stored.shape[1]] = stored
        count = 8 if type == "f16" and at < 2 else matrix.nbytes // 128
        operands.append(registers("r", count, 8 * at))
        base = "image" if space == "global" or at == 2 else "w"
        form = f"sync.aligned.{layout}.{shape}.{'shared' if base == 'w' else 'global'}.{type}"
        place = f"[{base}+{8192 * at}]"
        lines.append(f"wmma.load.{'abc'[at]}.{form} {operands[-1]}, {place}, {stride};")
    named = [types[2], *(types[:2] if types[0] != "f16" else []), types[2]]
    name = ".".join(["wmma.mma.sync.aligned", *layouts[:2], shape, *named])
    lines += [f"{name} {operands[2]}, {', '.join(operands)};"]
    lines += [f"wmma.store.d.{form} {place}, {operands[2]}, {stride};"]
    run("\n".join(lines), np.zeros((32, 1), np.uint32), 1, arch, image, **options)
    d = view[:, : stored.shape[1]]
    return d if layouts[2] == "row" else d.T


def place_in_shared(image, start, matrix, is_k_major, swizzle):
    """Writes an operand, as m or n by k, by the ISA's canonical layouts. Gives its descriptor."""
    row, k = np.indices(matrix.shape)
    t, width = 16 // matrix.itemsize, max(swizzle // 16, 1)
    leading, stride = 128, 256 * width if width < 8 else 1024
    size = matrix.itemsize
    if is_k_major:
        at = (row % 8 * width * t + k % t) * size + row // 8 * stride
        at += k // t * (16 if swizzle else leading)
    else:
        leading, stride = (256 * width, 128 * width) if swizzle else (leading, stride)
        at = (row % (width * t) + k % 8 * width * t) * size
        outer, inner = (leading, stride) if swizzle else (stride, leading)
        at += row // (width * t) * outer + k // 8 * inner
    at += start
    at ^= (at >> 7 & width - 1) << 4
    image.view(matrix.dtype)[at // size] = matrix
    mode = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle]
    return start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | mode << 62


WAIT = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"


def by_wgmma(
    a, b, c, types, arch=90, swizzle=128, k_major=(True, True), scales=(1, 1, 1), after=WAIT,
    **options,
):  # fmt: skip
    """A is in registers where `k_major[0]` is None. `scales` are those of D, A and B."""
    (k, n), image = b.shape, np.zeros(SHARED_BYTES, np.uint8)
    held = [words(c, c_places(64, n, 128)), words(a, a_places(64, k, a.itemsize, 128))]
    count, lines = held[0].shape[1], ["shr.u32 u, w, 4; cvt.u64.u32 x3, u;"]
    for at, matrix in enumerate((a, b.T)):
        descriptor = place_in_shared(image, 8192 * at, matrix, k_major[at] is not False, swizzle)
        lines.append(f"add.u64 x{at}, x3, {descriptor:#x};")
    operands = [registers("r", 4, count) if k_major[0] is None else "x0", "x1", scales[0]]
    operands += scales[1:] if types[2] != "s32" else []
    operands += [int(not is_k) for is_k in k_major if is_k is not None and a.itemsize == 2]
    name = f"wgmma.mma_async.sync.aligned.m64n{n}k{k}.{types[2]}.{types[0]}.{types[1]}"
    lines += [*(f"mov.b32 d{at}, r{at};" for at in range(count)), "wgmma.fence.sync.aligned;"]
    lines += [f"{name} {registers('d', count)}, {', '.join(map(str, operands))};", after]
    d = np.empty_like(c)
    results = run("\n".join(lines), np.hstack(held), count, arch, image, **options)
    d[c_places(64, n, 128)] = results.view(c.dtype)
    return d


def _exponent(value, type):
    return max(math.frexp(value)[1] - 1, ml_dtypes.finfo(TYPES[type]).minexp)


def _block(a, b, c, types, fraction, least, kept):
    """One block of products, in rational arithmetic."""
    plain = sum(x * y for x, y in zip(a, b, strict=True)) + c
    if not math.isfinite(plain):
        return plain
    terms = [(Fraction(c), _exponent(c, types[2]))] + [
        (Fraction(x) * Fraction(y), _exponent(x, types[0]) + _exponent(y, types[1]))
        for x, y in zip(a, b, strict=True)
    ]
    unit = Fraction(2) ** (max([least, *(e for term, e in terms if term)]) - fraction)
    total = sum(math.trunc(term / unit) for term, _ in terms) * unit
    step = Fraction(2) ** (_exponent(total, types[2]) - (10 if types[2] == "f16" else kept))
    result = float((round if types[2] == "f16" else math.trunc)(total / step) * step)
    fits = abs(result) <= float(np.finfo(TYPES[types[2]]).max)
    return result if fits else math.copysign(math.inf, result)


def model(a, b, c, types, terms, fraction, least, kept=23):
    """The published rules, for one result at a time."""
    if types[0] == "tf32":
        a, b = ((x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in (a, b))
    with np.errstate(invalid="ignore"):
        rows, columns, d = a.astype(float).tolist(), b.T.astype(float).tolist(), c.astype(float)
    for i, j in np.ndindex(d.shape):
        for k in range(0, a.shape[1], terms):
            x, y = rows[i][k : k + terms], columns[j][k : k + terms]
            d[i, j] = _block(x, y, float(d[i, j]), types, fraction, least, kept)
    return d.astype(c.dtype)


def hard_matrix(random, shape, type):
    """Rows near 1, of wide range, tiny and huge, with zeros and a few infinities and NaN."""
    if type[0] in "su":
        limits = np.iinfo(TYPES[type])
        return random.integers(limits.min, limits.max, shape, TYPES[type], endpoint=True)
    limits = ml_dtypes.finfo(TYPES[type])
    low, high = limits.minexp - limits.nmant, limits.maxexp - 2
    centres = random.choice(
        [0, 0, 0, low // 2 - 2, low + 3, limits.minexp, high // 2], (shape[0], 1)
    )
    spreads = random.choice([1, 4, high], (shape[0], 1))
    exponents = np.clip(centres + spreads * random.uniform(-1, 1, shape), low - 1, high)
    values = random.choice([-1, 1, 1, 0], shape) * 2.0**exponents
    values.flat[random.integers(0, values.size, 3)] = np.inf, -np.inf, np.nan
    return values.astype(TYPES[type])


def hard_operands(seed, shape, types):
    (m, n, k), random = shape, np.random.default_rng(seed)
    a, b = hard_matrix(random, (m, k), types[0]), hard_matrix(random, (n, k), types[1]).T
    return a, b, hard_matrix(random, (m, n), types[2])


def codes(matrix):
    """Bits, with every NaN as a device gives it."""
    bits = np.ascontiguousarray(matrix).view(f"u{matrix.itemsize}")
    return np.where(np.isnan(matrix), 2 ** (8 * matrix.itemsize - 1) - 1, bits)
