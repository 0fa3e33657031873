"""Pasted source as NVRTC takes it, in a tenth of a second and with no host compiler."""

import re

from ulpgate.programs.scanner import code_of, spaces, statements, without_comments

FILE = "source.cu"
_INCLUDE = re.compile(r"(?m)^[ \t]*#[ \t]*include\b[ \t]*(\S*).*")
# NVRTC has no system headers. The prelude stands in for what device code takes from them.
_DROPPED_HEADER = re.compile(
    r'<\w+>|<(torch|ATen|c10|pybind11|sys)/[\w/]+\.h>|[<"](cuda|cuda_runtime(_api)?|device_\w+|math'
    r'|float|limits|assert|string|time|std\w+)\.h[>"]'
)
_TOOLKIT_HEADER = re.compile(
    r'[<"](cuda_\w+\.h|math_constants\.h|vector_\w+\.h|(cub|cuda|cooperative_groups)(/\w+)*(\.\w+)?)[>"]'
)
_ALL_OF_CUB = "cub/cub.cuh", "cub/block/block_reduce.cuh"  # NVRTC cannot take its host parts
_LIBRARY_OF_TYPES = """\
#include <cuda/std/limits>
#include <cuda/std/type_traits>
namespace std { using namespace cuda::std; }
"""
# CUB 3 dropped these, which many kernels still use.
_CUB_OPERATORS = """\
#include <cub/block/block_reduce.cuh>
#if CUB_MAJOR_VERSION >= 3
namespace cub { using Sum = cuda::std::plus<>; using Max = cuda::maximum<>;
                using Min = cuda::minimum<>; }
#endif
"""
IMPLIED_HEADERS = """\
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <math_constants.h>
#include <cuda/std/cfloat>
#include <cuda/std/climits>
#include <cuda/std/cstdint>
"""
# NVRTC's `pow(float, int)` works in fp32 and nvcc's in fp64, so a rival leaves that call to nvcc.
_PRELUDE = """\
inline namespace ulpgate_rival { void pow(float, int); }
#define INFINITY CUDART_INF_F
#define NAN CUDART_NAN_F
#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476
#define HUGE_VALF CUDART_INF_F
typedef unsigned uint;
namespace std {
template <class T> constexpr const T& min(const T& a, const T& b) { return b < a ? b : a; }
template <class T> constexpr const T& max(const T& a, const T& b) { return a < b ? b : a; }
using ::abs; using ::fabs; using ::fmin; using ::fmax; using ::fma;
using ::sqrt; using ::exp; using ::exp2; using ::expm1; using ::log; using ::log2; using ::log1p;
using ::pow; using ::sin; using ::cos; using ::tanh; using ::erf; using ::erfc; using ::floor;
using ::ceil; using ::rint; using ::copysign; using ::isnan; using ::isinf; using ::size_t;
using ::log10; using ::tan; using ::asin; using ::acos; using ::atan; using ::atan2; using ::sinh;
using ::cosh; using ::cbrt; using ::hypot; using ::round; using ::trunc; using ::nearbyint;
using ::fmod; using ::ldexp; using ::frexp; using ::isfinite; using ::signbit;
}
"""
_HOST_CODE = re.compile(
    r"<<<|\b(?:main|cuda[A-Z]\w*|PYBIND11_MODULE|TORCH_\w+|fprintf|exit|rand)\s*\(|\b(?:torch|at)::"
    r"|\bstd::(?:vector|string|cout|cerr|chrono|mt19937)"
)
# A backslash may split a directive anywhere, and a comment may follow its sign.
_ANY_INCLUDE = re.compile(
    r"(?s)(?:#|%(?:\\\s*\n)*:)(?:\s|\\|/(?:\\\s*\n)*\*.*?/)*?(?:{})".format(
        "|".join(r"(?:\\\s*\n)*".join(word) for word in ("include", "import", "embed"))
    )
)


def without_host_code(source: str) -> str:
    """Blanks the functions that only a host could run, such as those that launch kernels."""
    code = code_of(source)
    for start, opening, end, _ in statements(code):
        head = code[start:opening]
        if not re.search("__device__|__global__", head) and _HOST_CODE.search(code, start, end):
            start += len(head) - len(head.lstrip())
            source = source[:start] + spaces(source[start:end]) + source[end:]
    return source


def headers_lacking(source: str) -> tuple[list[str], list[str]]:
    """Those that the prelude stands in for, and those that only nvcc can include."""
    named = _INCLUDE.findall(without_comments(source))
    others = [name for name in named if not _TOOLKIT_HEADER.fullmatch(name)]
    dropped = [name for name in named if _DROPPED_HEADER.fullmatch(name)]
    return dropped, [name for name in others if name not in dropped]


def with_prelude(source: str, before: str, scope: str) -> str:
    """In a `scope`, the source may reuse the name of one of CUDA's functions."""
    own = without_host_code(source)
    code, head = without_comments(own), [IMPLIED_HEADERS, _PRELUDE, before]
    parts, end = [], 0
    for found in _INCLUDE.finditer(code):
        header, line = found[1], ""
        if header in ("<limits>", "<type_traits>"):
            head.append(_LIBRARY_OF_TYPES)
        elif _TOOLKIT_HEADER.fullmatch(header) and not _DROPPED_HEADER.fullmatch(header):
            line = f"#include {header.replace(*_ALL_OF_CUB)}"
            head += [f"{line}\n"] if scope else []
        parts += [_without_includes(code[end : found.start()]), line]
        end = found.end()
    if re.search(r"\bcub::(Sum|Max|Min)\b", code):
        head.append(_CUB_OPERATORS)
    own = f'#line 1 "{FILE}"\n{"".join(parts)}{_without_includes(code[end:])}\n\n'
    own = f"namespace {scope} {{\n{own}}}\n" if scope else own
    return f"{''.join(dict.fromkeys(head))}{own}"


def _without_includes(code: str) -> str:
    """NVRTC would read any file, and does not tell which it has read."""
    return _ANY_INCLUDE.sub("#error an include must be spelled plainly:", code)
