"""Integer instructions against the PTX ISA's definitions, written in Python's integers."""

import itertools
import operator

import numpy as np
import pytest

from tests.gpu.ptx.harness import Program

_EDGES = [0, 1, -1, 7, 31, 32, 64, 2**15, 2**31 - 1, 2**31, 2**63 - 1, 2**63]
_RANDOM = np.random.default_rng(0).integers(0, 2**64, (3, 112), np.uint64).tolist()
_PAIRS = [*zip(*itertools.product(_EDGES, repeat=2), strict=True), _EDGES[::-1] * len(_EDGES)]
OPERANDS = [
    [v % 2**64 for v in (*edges, *more)] for edges, more in zip(_PAIRS, _RANDOM, strict=True)
]


def held(value, type):
    bits = int(type[1:])
    return (value + (half := 2 ** (bits - 1) * (type[0] == "s"))) % 2**bits - half


def check(meanings, type):
    """None stands for a result that PTX leaves open."""
    for text, results in Program(meanings)(*OPERANDS).items():
        bits = next(bits for bits in (64, 32, 16) if f"d{bits}" in text)
        for got, *row in zip(results.tolist(), *OPERANDS, strict=True):
            wanted = meanings[text](*(held(value, type) for value in row))
            assert wanted is None or got == wanted % 2**bits, (text, row)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("type", ["s16", "u32", "s32", "u64", "s64"])
def test_arithmetic(type):
    n = int(type[1:])
    binary = {
        "add": operator.add, "sub": operator.sub, "mul.lo": operator.mul, "min": min, "max": max,
        "mul.hi": lambda a, b: a * b >> n,
        "div": lambda a, b: quotient(a, b) if b else None,
        "rem": lambda a, b: a - quotient(a, b) * b if b else None,
    }  # fmt: skip
    meanings = {
        f"{name}.{type} d{n}, a{n}, b{n}": lambda a, b, c, meaning=meaning: meaning(a, b)
        for name, meaning in binary.items()
    }
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        meanings[f"setp.{name}.{type} p, a{n}, b{n}; selp.b32 d32, 5, 0, p"] = (
            lambda a, b, c, name=name: 5 * getattr(operator, name)(a, b)
        )
    meanings |= {
        f"mad.lo.{type} d{n}, a{n}, b{n}, c{n}": lambda a, b, c: a * b + c,
        f"sad.{type} d{n}, a{n}, b{n}, c{n}": lambda a, b, c: abs(a - b) + c,
        f"and.b32 u, b32, 127; shr.{type} d{n}, a{n}, u": lambda a, b, c: a >> (b & 127),
        f"and.b32 u, b32, 127; shl.b{n} d{n}, a{n}, u": lambda a, b, c: a << (b & 127),
        f"cvt.s64.{type} d64, a{n}": lambda a, b, c: a,
        f"cvt.sat.u8.{type} d16, a{n}": lambda a, b, c: min(max(a, 0), 255),
    }
    if n < 64:
        meanings[f"mul.wide.{type} d{2 * n}, a{n}, b{n}"] = lambda a, b, c: a * b
    if type[0] == "s":
        meanings[f"abs.{type} d{n}, a{n}"] = lambda a, b, c: abs(a)
        meanings[f"neg.{type} d{n}, a{n}"] = lambda a, b, c: -a
    check(meanings, type)


def permuted(a, b, c):
    picked = [((b << 32 | a) >> 8 * (c >> at & 7) & 255, c >> at & 8) for at in (0, 4, 8, 12)]
    return sum(
        (255 * (byte >> 7) if sign else byte) << 8 * at for at, (byte, sign) in enumerate(picked)
    )


def inserted(a, b, c):
    field = (2 ** (c & 255) - 1) << 5
    return b & ~field | a << 5 & field


def test_bits():
    check({
        "and.b32 d32, a32, b32": lambda a, b, c: a & b,
        "or.b32 d32, a32, b32": lambda a, b, c: a | b,
        "xor.b32 d32, a32, b32": lambda a, b, c: a ^ b,
        "not.b32 d32, a32": lambda a, b, c: ~a,
        "cnot.b32 d32, a32": lambda a, b, c: a == 0,
        "lop3.b32 d32, a32, b32, c32, 0xCA": lambda a, b, c: a & b | ~a & c,
        "popc.b32 d32, a32": lambda a, b, c: a.bit_count(),
        "clz.b32 d32, a32": lambda a, b, c: 32 - a.bit_length(),
        "bfind.u32 d32, a32": lambda a, b, c: a.bit_length() - 1,
        "brev.b32 d32, a32": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
        "bfe.u32 d32, a32, b32, c32": lambda a, b, c: a >> (b & 255) & 2 ** (c & 255) - 1,
        "bfe.s32 d32, a32, 4, 8": lambda a, b, c: held(a >> 4, "s8"),
        "bfi.b32 d32, a32, b32, 5, c32": inserted,
        "prmt.b32 d32, a32, b32, c32": permuted,
        "shf.l.wrap.b32 d32, a32, b32, c32": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
        "shf.r.clamp.b32 d32, a32, b32, c32": lambda a, b, c: (b << 32 | a) >> min(c, 32),
        "mov.b64 d64, {a32, b32}": lambda a, b, c: b << 32 | a,
        "mov.b32 {_, d16}, a32": lambda a, b, c: a >> 16,
        "mul24.lo.u32 d32, a32, b32": lambda a, b, c: a % 2**24 * (b % 2**24),
        "add.sat.s32 d32, a32, b32": lambda a, b, c: sorted(
            [-(2**31), held(a, "s32") + held(b, "s32"), 2**31 - 1]
        )[1],
        "add.cc.u32 u, a32, b32; addc.u32 d32, c32, 0": lambda a, b, c: c + (a + b >> 32),
        "sub.cc.u32 u, a32, b32; subc.u32 d32, c32, 0": lambda a, b, c: c - (a < b),
        "dp4a.u32.s32 d32, a32, b32, c32": lambda a, b, c: c + sum(
            held(a >> at, "u8") * held(b >> at, "s8") for at in range(0, 32, 8)
        ),
    }, "u32")  # fmt: skip


def halves(value, type):
    return held(value, type), held(value >> 16, type)


def packed(bits, *parts):
    return sum(part % 2**bits << bits * slot for slot, part in enumerate(parts))


def test_packing_and_packed_forms():
    def by_halves(meaning, type):
        return lambda a, b, c: packed(16, *map(meaning, halves(a, type), halves(b, type)))

    def saturated(bits, low):
        def meaning(a, b, c):
            both = packed(bits, *(min(max(v, low), low + 2**bits - 1) for v in (b, a)))
            return both | c << 2 * bits

        return meaning

    meanings = {
        "cvt.pack.sat.s16.s32 d32, a32, b32": saturated(16, -(2**15)),
        "cvt.pack.sat.u8.s32.b32 d32, a32, b32, c32": saturated(8, 0),
        "cvt.pack.sat.s4.s32.b32 d32, a32, b32, c32": saturated(4, -8),
        "add.u16x2 d32, a32, b32": by_halves(operator.add, "u16"),
        "min.u16x2 d32, a32, b32": by_halves(min, "u16"),
        "max.relu.s16x2 d32, a32, b32": by_halves(lambda a, b: max(a, b, 0), "s16"),
        "dp2a.hi.s32.u32 d32, a32, b32, c32": lambda a, b, c: (
            c + held(a, "s16") * (b >> 16 & 255) + (a >> 16) * (b >> 24 & 255)
        ),
    }
    check(meanings, "s32")


def test_masks_extensions_and_the_modes_of_prmt():
    def picked(rows):  # the ISA's table, whose rows name the highest byte first
        return lambda a, b, c: packed(8, *((a | b << 32) >> 8 * int(i) for i in rows[c & 3][::-1]))

    meanings = {
        "bmsk.wrap.b32 d32, a32, b32": lambda a, b, c: 2 ** (b & 31) - 1 << (a & 31),
        "bmsk.clamp.b32 d32, a32, b32": lambda a, b, c: 2 ** min(b, 32) - 1 << min(a, 32),
        "szext.wrap.u32 d32, a32, b32": lambda a, b, c: a % 2 ** (b & 31),
        "szext.clamp.s32 d32, a32, b32": lambda a, b, c: held(a, f"s{min(b, 32)}") if b else 0,
        "prmt.b32.f4e d32, a32, b32, c32": picked(["3210", "4321", "5432", "6543"]),
        "prmt.b32.b4e d32, a32, b32, c32": picked(["5670", "6701", "7012", "0123"]),
        "prmt.b32.ecr d32, a32, b32, c32": picked(["0000", "1110", "2210", "3210"]),
    }
    check(meanings, "u32")
