"""Each format's own type in CUDA."""

from dataclasses import dataclass

from ulpgate.approximations.numbers.formats import BF16, FP8E4M3, FP8E5M2, FP16, FP32, FP64, Format

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}


@dataclass(frozen=True)
class Storage:
    """`read` makes a carrier of a stored `{}`, and `write` the reverse."""

    type: str
    read: str = "{}"
    write: str = "{}"
    include: str = ""


def _fp8(kind: str) -> Storage:
    # The type's constructors saturate, which would turn an infinity into a number.
    code = f"__nv_cvt_float_to_fp8(a, __NV_NOSAT, __NV_{kind.upper()})"
    include = (
        "#include <cuda_fp8.h>\n"
        f"__device__ inline __nv_fp8_{kind} make_{kind}(float a) "
        f"{{ __nv_fp8_{kind} made; made.__x = {code}; return made; }}\n"
    )
    return Storage(f"__nv_fp8_{kind}", "(float){}", f"make_{kind}({{}})", include)


# CUDA has no type for these. Normal codes continue the subnormal ones, so one sum gives both.
# A power of two is made from its bits, since NVRTC 12.8 expands `ldexpf` to products that may fuse.
_UNSIGNED_ZERO = """\
struct {name} {{ unsigned char code; }};
static __device__ inline float from_{name}({name} a) {{
    const int size = a.code & 127, field = size >> {bits} ? (size >> {bits}) - 1 : 0;
    const float step = __int_as_float((127 + field + {least}) << 23);
    const float value = __fmul_rn((float)(size - (field << {bits})), step);
    return a.code == 128 ? __int_as_float(0x7fc00000) : a.code > 128 ? -value : value;
}}
static __device__ inline {name} make_{name}(float a) {{
    if (!(fabsf(a) < {threshold}f)) return {{128}};
    const int above = (__float_as_int(a) >> 23 & 255) - 127 - {normal};
    const int field = above > 0 ? above : 0;
    const float per_step = __int_as_float((127 - field - {least}) << 23);
    const int size = (int)rintf(__fmul_rn(fabsf(a), per_step)) + (field << {bits});
    return {{(unsigned char)(size && a < 0 ? size + 128 : size)}};
}}
"""


def _unsigned_zero(stored: Format) -> Storage:
    name, bits, normal = stored.name, stored.precision - 1, stored.min_exponent
    include = _UNSIGNED_ZERO.format(
        name=name,
        bits=bits,
        normal=f"({normal})",
        least=f"({normal - bits})",
        threshold=stored.overflow_threshold,
    )
    return Storage(name, f"from_{name}({{}})", f"make_{name}({{}})", include)


_FLOATS = {
    FP64: Storage("double", write="(double){}"),
    FP32: Storage("float"),
    FP16: Storage("__half", "__half2float({})", "__float2half_rn({})", "#include <cuda_fp16.h>\n"),
    BF16: Storage(
        "__nv_bfloat16",
        "__bfloat162float({})",
        "__float2bfloat16_rn({})",
        "#include <cuda_bf16.h>\n",
    ),
    FP8E4M3: _fp8("e4m3"),
    FP8E5M2: _fp8("e5m2"),
}


def storage(stored: Format) -> Storage:
    if not stored.is_integer:
        return _FLOATS[stored] if stored.has_negative_zero else _unsigned_zero(stored)
    kind = f"{'signed' if stored.lowest else 'unsigned'} {_INTEGERS[stored.bits]}"
    return Storage(kind, write=f"({kind}){{}}")
