"""What names mean in pasted code: libraries, constants, and each library's own functions."""

from ulpgate.approximations.numbers.compounds import COMPOUNDS
from ulpgate.approximations.numbers.formats import FP16, FP32, FP64
from ulpgate.approximations.numbers.operations import OPERATIONS


def _each(names: str, meaning: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), meaning)


LIBRARIES = {
    **_each("np numpy scipy sp special cp cupy ml_dtypes", "numpy"),
    **_each("torch F", "torch"),
    **_each("jax jnp jsp", "jax"),
    **_each("tl triton libdevice tl_math", "triton"),
    **_each("tf tensorflow", "tf"),
    **_each("mx mlx", "mlx"),
    "triton_helpers": "math",  # Inductor's, whose `maximum` passes NaN on
    **{name: name for name in ("lax", "nn", "math", "std")},
}
ARRAY_LIBRARIES = {"numpy", "torch", "jax", "tf", "mlx"}
METHOD = "method"  # the library of `x.f()`
TORCH_METHODS = {"float", "type_as", "masked_fill", "unsqueeze", "numel", "contiguous"}

_C_MACROS = {
    "M_PI": "pi", "M_PI_2": "pi/2", "M_PI_4": "pi/4", "M_1_PI": "1/pi", "M_2_PI": "2/pi",
    "M_2_SQRTPI": "2/sqrt(pi)", "M_SQRT2": "sqrt(2)", "M_SQRT1_2": "sqrt(0.5)", "M_E": "exp(1)",
    "M_LN2": "log(2)", "M_LN10": "log(10)", "M_LOG2E": "1/log(2)", "M_LOG10E": "1/log(10)",
}  # fmt: skip
# Free names that are no variables, as formulas or numbers.
CONSTANTS: dict[str, str | float] = {
    **_C_MACROS,
    **{f"{name}f": formula for name, formula in _C_MACROS.items()},
    **_each("inf INFINITY HUGE_VAL HUGE_VALF CUDART_INF_F", "float('inf')"),
    **_each("nan NAN CUDART_NAN_F", "float('nan')"),
    **_each("\u03c0 CUDART_PI_F", "pi"),
    **{
        f"{prefix}_{name}": value
        for prefix, stored in (("FLT", FP32), ("DBL", FP64), ("FLT16", FP16))
        for name, value in {
            "MAX": stored.largest,
            "MIN": stored.least_normal,
            "TRUE_MIN": stored.least_positive,
            "EPSILON": stored.facts["eps"],
            "MANT_DIG": stored.precision,
            "MIN_EXP": stored.min_exponent + 1,
            "MAX_EXP": 2 - stored.min_exponent,
            "RADIX": 2,
        }.items()
    },
    "INT_MAX": 2**31 - 1,
    "INT_MIN": -(2**31),
    **{f"INT{bits}_MAX": 2 ** (bits - 1) - 1 for bits in (8, 16, 32, 64)},
    **{f"INT{bits}_MIN": -(2 ** (bits - 1)) for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}_MAX": 2**bits - 1 for bits in (8, 16, 32)},
}
LIBRARY_CONSTANTS = {"pi": "pi", "e": "exp(1)", "tau": "2*pi", "inf": "inf", "nan": "nan"}

# A function's spellings, and the operation in the graph.
FUNCTIONS = {
    **{name: row.name for row in OPERATIONS.values() for name in (row.name, *row.aliases)},
    **{name: name for name in (*COMPOUNDS, "sum", "mean", "amax", "amin", "concat", "length")},
    **{f"reduce_{name}": name for name in ("sum", "mean", "logsumexp", "std")},
    **_each("cat concatenate hstack", "concat"),
    "numel": "length",
    **_each("vdot inner vecdot", "dot"),
    "reduce_max": "amax", "reduce_min": "amin", "reduce_variance": "var", "vector_norm": "norm",
    "hard_silu": "hardswish", "fdiv": "div", "log_expit": "logsigmoid",
    "sqrt_rn": "sqrt", "div_rn": "div", "average": "mean", "floormod": "remainder",
    "floor_divide": "floordiv", "triton_cast": "triton_cast",
    "sgn": "sign", "is_nan": "isnan", "is_inf": "isinf", "is_finite": "isfinite", "rem": "fmod",
    "bitwise_not": "invert", "integer_pow": "pow", "hard_sigmoid": "hardsigmoid",
    "hard_swish": "hardswish", "clip_by_value": "clamp", "type_as": "type_as", "erf_inv": "erfinv",
}  # fmt: skip
# Those that work along a row, and so may be given its axis.
ALONG_ROWS = {"sum", "mean", "amax", "amin", "concat", "length"} | {
    name for name, row in COMPOUNDS.items() if row.reduces and row.arity == 1
}

_ARRAYS = (*ARRAY_LIBRARIES, METHOD)
TENSOR_MAKERS = "tensor as_tensor array asarray constant"
_GELU = "gelu_tanh(x) if approximate in ('tanh', True) else gelu(x)"
_CLAMP = "x if max is None else minimum(x, max)"
_NAN_TO_NUM = (
    "nan=0, posinf=None, neginf=None: where(isnan(x), nan, where(x == inf, "
    "finfo(x.dtype).max if posinf is None else posinf, where(x == -inf, "
    "finfo(x.dtype).min if neginf is None else neginf, x)))"
)
# Functions as their libraries have them, in the functions above. "library.name" goes before "name".
SIGNATURES = {
    **{f"{library}.round": "lambda x: rint(x)" for library in _ARRAYS},
    **{f"{library}.mod": "lambda x, y: remainder(x, y)" for library in _ARRAYS},
    **{
        f"{library}.{name}": "lambda x, y: true_divide(x, y)"
        for library in _ARRAYS
        for name in ("div", "divide")
    },
    **_each(
        "torch.div torch.divide method.div method.divide",
        "lambda x, y, *, rounding_mode=None: true_divide(x, y) if rounding_mode is None "
        "else trunc(x/y) if rounding_mode == 'trunc' else x//y",
    ),
    **{
        f"{library}.{name}": f"lambda x, other, *, alpha=1: x {sign} other if alpha == 1 "
        f"else x {sign} alpha*other"
        for library in ("torch", METHOD)
        for name, sign in (("add", "+"), ("sub", "-"))
    },
    "rsub": "lambda x, y: y - x",
    "addcmul": "lambda x, tensor1, tensor2, *, value=1: x + value*tensor1*tensor2",
    "addcdiv": "lambda x, tensor1, tensor2, *, value=1: x + value*tensor1/tensor2",
    "logical_xor": "lambda x, y: (x != 0) != (y != 0)",
    "around": "lambda x: rint(x)",
    **_each(
        "torch.sign method.sign torch.sgn",
        "lambda x: where(x > 0, 1, where(x < 0, -1, type_as(0, x)))",
    ),
    **_each("torch.ldexp method.ldexp", "lambda x, y: x*exp2(y)"),
    "method.where": "lambda x, condition, other: where(condition, x, other)",
    "lax.clamp": "lambda min, x, max: clamp(x, min, max)",
    "std.max": "lambda a, b: where(a < b, b, a)",
    "std.min": "lambda a, b: where(b < a, b, a)",
    "triton.maximum": "lambda x, y: fmax(x, y)",
    "triton.minimum": "lambda x, y: fmin(x, y)",
    "triton.clamp": "lambda x, min, max: fmin(fmax(x, min), max)",
    **_each(
        "clamp clip",
        f"lambda x, min=None, max=None: ({_CLAMP}) if min is None "
        "else maximum(x, min) if max is None else clamp(x, min, max)",
    ),
    "clamp_min": "lambda x, min: maximum(x, min)",
    "clamp_max": "lambda x, max: minimum(x, max)",
    **_each("hardtanh hard_tanh", "lambda x, min_val=-1, max_val=1: clamp(x, min_val, max_val)"),
    "relu6": "lambda x: clamp(x, 0, 6)",
    "leaky_relu": "lambda x, negative_slope=0.01: where(x > 0, x, x*negative_slope)",
    "tf.leaky_relu": "lambda x, alpha=0.2: where(x > 0, x, x*alpha)",
    "elu": "lambda x, alpha=1: elu(x) if alpha == 1 else where(x > 0, x, alpha*expm1(x))",
    "gelu": f"lambda x, approximate=False: {_GELU}",
    "jax.gelu": f"lambda x, approximate=True: {_GELU}",
    # Past 20, where PyTorch returns x itself, so does rounding to fp32.
    "softplus": "lambda x, beta=1, threshold=20: softplus(x) if beta == 1 and threshold >= 20 "
    "else where(x*beta > threshold, x, softplus(x*beta)/beta)",
    "celu": "lambda x, alpha=1: where(x > 0, x, alpha*expm1(x/alpha))",
    "selu": "lambda x: 1.0507009873554804934193349852946"
    "*where(x > 0, x, 1.6732632423543772848170429916717*expm1(x))",
    **_each("softsign soft_sign", "lambda x: x/(abs(x) + 1)"),
    "tanhshrink": "lambda x: x - tanh(x)",
    "threshold": "lambda x, threshold, value: where(x <= threshold, value, x)",
    "logit": "lambda x: log(x/(1 - x))",
    "sinc": "lambda x: where(x == 0, 1, sin(pi*x)/(pi*x))",
    "frac": "lambda x: x - trunc(x)",
    "math.log": "lambda x, base=None: log(x) if base is None else log(x)/log(base)",
    "squared_difference": "lambda x, y: square(x - y)",
    "divide_no_nan": "lambda x, y: where(y == 0, 0, x/y)",
    "torch.normalize": "lambda x, p=2, dim=-1, eps=1e-12: x/maximum(norm(x, p, dim), eps)",
    "masked_fill": "lambda x, mask, value: where(mask, value, x)",
    "nan_to_num": f"lambda x, {_NAN_TO_NUM}",
    **_each("numpy.nan_to_num jax.nan_to_num", f"lambda x, copy=True, {_NAN_TO_NUM}"),
    "xlogy": "lambda x, y: where(x == 0 and not isnan(y), 0, x*log(y))",
    "signbit": "lambda x: copysign(1, x) < 0",
    "zeros_like": "lambda x: where(x == x, type_as(0, x), 0)",
    "ones_like": "lambda x: where(x == x, type_as(1, x), 1)",
    "full_like": "lambda x, fill_value: where(x == x, type_as(fill_value, x), fill_value)",
    **_each(
        "torch.layer_norm nn.layer_norm",
        "lambda x, normalized_shape, weight=None, bias=None, eps=1e-5: "
        "layer_norm(x, 1 if weight is None else weight, 0 if bias is None else bias, eps)",
    ),
    "mlx.layer_norm": "lambda x, weight, bias, eps: "
    "layer_norm(x, 1 if weight is None else weight, 0 if bias is None else bias, eps)",
    "torch.rms_norm": "lambda x, normalized_shape, weight=None, eps=None: "
    "rms_norm(x, 1 if weight is None else weight, eps)",
    **_each("contiguous clone detach copy item stop_gradient cpu cuda", "lambda x: x"),
    "expand_as": "lambda x, other: x",
    **_each(
        TENSOR_MAKERS,
        "lambda x, dtype=None, device=None: x if dtype is None else cast(x, dtype)",
    ),
    "__float_as_int": "lambda x: bitcast(fp32(x), int32)",
    "__float_as_uint": "lambda x: bits(fp32(x))",
    **_each("__int_as_float __uint_as_float", "lambda x: fp32_from_bits(x)"),
    **_each("__half2float __bfloat162float", "lambda x: fp32(x)"),
    **_each("__float2half __float2half_rn", "lambda x: fp16(x)"),
    **_each("__float2bfloat16 __float2bfloat16_rn", "lambda x: bf16(x)"),
    "__saturatef": "lambda x: fmin(fmax(fp32(x), 0), 1)",
    "__fmaf_rn": "lambda x, y, z: fma(fp32(x), fp32(y), fp32(z))",
    "__frcp_rn": "lambda x: 1/fp32(x)",
    "method.bool": "lambda x: x != 0",
}

# Other names of parameters. An operation's first two are `x` and `y`.
KEYWORDS = {"input": "x", "exponent": "y", "a_min": "min", "a_max": "max"}

AS_CODE = 'give C as {"c": source}, and CUDA as {"cuda": source}'
AS_PROGRAM = "judge the whole PyTorch program with `ulpgate compare` or ulpgate.compare"
_AS_FUNCTION = "give the Python function itself as the candidate"
# Functions that a formula lacks, or whose meaning it cannot tell, and what to write.
ADVICE = {
    **_each(
        "matmul mm bmm einsum linear conv1d conv2d scaled_dot_product_attention",
        f"a formula has rows, not matrices; write dot(x, w), or {AS_PROGRAM}",
    ),
    **_each(
        "load store program_id arange",
        f"paste only the arithmetic between load and store, or {_AS_FUNCTION}",
    ),
    **_each(
        "chunk split reshape transpose permute flatten stack",
        f"a row keeps its shape; make each part a variable and `concat` them, or {AS_PROGRAM}",
    ),
    **_each(
        "cumsum cumprod logcumsumexp cummax prod sort argmax argmin topk cross_entropy",
        f"a formula has no such reduction; {AS_PROGRAM}",
    ),
    **_each(
        "__expf __logf __log2f __powf __sinf __cosf __fdividef",
        f'write the ordinary function and set "fast_math", or {AS_CODE}',
    ),
    **_each("numpy.select jax.select torch.select method.select", "write where(condition, a, b)"),
    **_each("math.remainder std.remainder triton.remainder", "write a - b*rint(a/b)"),
    "nn.gelu": "Flax's and MLX's differ; write gelu(x) or gelu_tanh(x)",
    **_each("print dropout", "take it out"),
    **_each("nanmax nanmin nansum nanmean", "replace NaN first, with where(isnan(x), a, x)"),
    "logaddexp2": "write log2(exp2(a) + exp2(b))",
    "erfcx": "write exp(x*x)*erfc(x)",
    "frexp": "write floor(log2(abs(x))) + 1 for the exponent, or read bits(x)",
}
# Decorators and `with` blocks that leave the arithmetic alone.
HARMLESS = {"staticmethod", "classmethod", "no_grad", "inference_mode", "enable_grad", "override"}
