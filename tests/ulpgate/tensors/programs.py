"""Tensor programs that are sound by construction, and others with one planted fault each."""

import math

import torch
import torch.nn.functional as F

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32


def normal(dtype, *shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randn(shape, generator=generator).to(dtype) for shape in shapes)


def widened(function):
    """As a kernel computes: in fp32, with one rounding at the end."""

    def kernel(*args):
        result = function(*(one.float() if one.is_floating_point() else one for one in args))
        return result.to(args[0].dtype)

    return kernel


def stepwise_product(a, b, accumulator=SINGLE, step=32):
    total = torch.zeros(len(a), b.shape[1], dtype=accumulator)
    for left, right in zip(a.split(step, 1), b.split(step), strict=True):
        total = (total + left.float() @ right.float()).to(accumulator)
    return total.to(a.dtype)


def strided_sum(x, accumulator=SINGLE, threads=32):
    """Each thread has a running sum, and those are added at the end."""
    total = torch.zeros(len(x), threads, dtype=accumulator)
    for part in F.pad(x, (0, -x.shape[1] % threads)).split(threads, 1):
        total = total + part.to(accumulator)
    return total.float().flip(1).sum(1).to(x.dtype)


def row_sum(x):
    return x.sum(1)


def welford_norm(x, w):
    count, mean, squares = 0, 0, 0
    for part in x.split(64, -1):
        own, size = part.mean(-1, keepdim=True), part.shape[-1]
        delta, count = own - mean, count + size
        squares = squares + (part - own).square().sum(-1, keepdim=True)
        squares = squares + delta.square() * (size * (count - size) / count)
        mean = mean + delta * (size / count)
    return (x - mean) * torch.rsqrt(squares / count + 1e-5) * w


def layer_norm(x, w):
    return F.layer_norm(x, w.shape, w)


def chunked_logsumexp(x):
    parts = torch.stack([part.logsumexp(-1) for part in x.split(48, -1)])
    return parts.logsumexp(0)


def base_two_softmax(x):
    powers = ((x - x.amax(-1, keepdim=True)) * math.log2(math.e)).exp2()
    return powers * powers.sum(-1, keepdim=True).reciprocal()


def causal_attention(q, k, v, diagonal=0):
    """It never reads the keys after a query's tile."""
    rows = []
    for at in range(0, q.shape[-2], 16):
        keys, values = k[..., : at + 17, :].float(), v[..., : at + 17, :].float()
        scores = q[..., at : at + 16, :].float() @ keys.mT / math.sqrt(q.shape[-1])
        is_seen = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(at + diagonal)
        weights = scores.masked_fill(~is_seen, -math.inf).softmax(-1)
        rows.append(
            (weights[..., None] * values[..., None, :, :]).where(is_seen[..., None], 0).sum(-2)
        )
    return torch.cat(rows, -2).to(q.dtype)


def causal_baseline(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def unfolded_convolution(x, w):
    windows = x.unfold(-1, w.shape[-1], 1)
    return torch.einsum("bclk,ock->bol", windows, w)


def masked_mean(x, keep):
    return (x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True).clamp(min=1)


def quantised(x, rounding=torch.round, by_reciprocal=False):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127
    scaled = x.float() * scale.reciprocal() if by_reciprocal else x.float() / scale
    return rounding(scaled).clamp(-127, 127).to(torch.int8), scale


def last_largest(x):
    """Of equal values it takes the last, where PyTorch takes the first."""
    return x.shape[-1] - 1 - x.flip(-1).argmax(-1)


def add_and_norm(x, residual):
    residual.add_(x)
    return F.rms_norm(residual, x.shape[-1:], eps=1e-6)


def fused_add_and_norm(x, residual, stores=True):
    total = x.float() + residual.float()
    if stores:
        residual.copy_(total)
    return F.rms_norm(total, x.shape[-1:], eps=1e-6).to(x.dtype)


def smoothed_loss(logits, labels, ignored=-100):
    logs, counts = logits.float().log_softmax(-1), labels != ignored
    picked = logs.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return -(0.9 * picked + 0.1 * logs.mean(-1)).where(counts, 0).sum() / counts.sum()


def smoothed_baseline(logits, labels):
    return F.cross_entropy(logits.float(), labels, label_smoothing=0.1)


def labelled(dtype):
    return *normal(dtype, (12, 40)), torch.tensor([3, -100, 39, 0, 7, 7, -100, 1, 2, 5, 8, 13])


def padding():
    return torch.arange(20) < torch.tensor([20, 13, 5])[:, None]


def sound_programs(dtype):
    def made(*shapes):
        return normal(dtype, *shapes)

    rows, attended = made((8, 200)), made((2, 40, 16), (2, 40, 16), (2, 40, 16))
    return {
        "stepwise product": (stepwise_product, torch.matmul, made((16, 160), (160, 24))),
        "strided sum": (strided_sum, row_sum, made((80, 256))),
        "welford": (widened(welford_norm), layer_norm, made((8, 200), (200,))),
        "logsumexp": (widened(chunked_logsumexp), lambda x: x.logsumexp(-1), rows),
        "softmax": (widened(base_two_softmax), lambda x: x.softmax(-1), rows),
        "causal attention": (causal_attention, causal_baseline, attended),
        "rotary": (widened(rotary), rotary, made((2, 10, 32), (10, 16), (10, 16))),
        "convolution": (widened(unfolded_convolution), F.conv1d, made((2, 6, 40), (5, 6, 3))),
        "swiglu": (
            widened(lambda a, b: a / (1 + (-a).exp()) * b),
            lambda a, b: F.silu(a) * b,
            made((8, 96), (8, 96)),
        ),
        "gelu": (
            widened(lambda x: x * (2 * 0.7978845608028654 * (x + 0.044715 * x**3)).sigmoid()),
            lambda x: F.gelu(x, approximate="tanh"),
            rows,
        ),
        "masked mean": (widened(masked_mean), masked_mean, (*made((3, 20, 16)), padding())),
        "quantiser": (lambda x: quantised(x, by_reciprocal=True), quantised, rows),
        "ties": (last_largest, lambda x: x.argmax(-1), rows),
        "top values": (
            lambda x: [one[:, :5] for one in x.sort(descending=True)],
            lambda x: x.topk(5),
            rows,
        ),
        "in place": (fused_add_and_norm, add_and_norm, made((8, 96), (8, 96))),
        "ignored labels": (smoothed_loss, smoothed_baseline, labelled(dtype)),
        "variance": (
            widened(lambda x: (x - x.mean(-1, keepdim=True)).square().sum(-1) / (x.shape[-1] - 1)),
            lambda x: x.var(-1),
            rows,
        ),
        "a baseline that overflows fp64": (
            F.softplus,
            lambda x: x.double().exp().log1p().to(x.dtype),
            rows,
        ),
        "a baseline that saturates in fp64": (
            lambda x: F.logsigmoid(-x),
            lambda x: (1 - x.float().sigmoid()).log().to(x.dtype),
            rows,
        ),
        "a mask in the output": (lambda x: torch.where(x > 1, -math.inf, x), masked_above, rows),
        "divergence": (widened(divergence), divergence, made((12, 96), (12, 96))),
        "cosine": (
            widened(lambda a, b: (F.normalize(a, eps=1e-8) * F.normalize(b, eps=1e-8)).sum(-1)),
            lambda a, b: F.cosine_similarity(a.float(), b.float()).to(a.dtype),
            made((70, 64), (70, 64)),
        ),
    }


def masked_above(x, fill=-math.inf):
    return x.masked_fill(x > 1, fill)


def causal_scores(x, first=1):
    return x + torch.full_like(x, -math.inf).triu(first)


def refined_rsqrt(x):
    estimate = x.abs().rsqrt()
    return estimate * (1.5 - 0.5 * x.abs() * estimate * estimate)


def divergence(a, b):
    return (a.softmax(-1) * (a.log_softmax(-1) - b.log_softmax(-1))).sum(-1)


def padded_maximum(x):
    return F.pad(x, (0, -x.shape[-1] % 64)).amax(-1)


def broken_programs():
    """Each with the least severity that it must get."""
    rows, pair = normal(HALF, (8, 128)), normal(HALF, (8, 96), (8, 96))
    attended = normal(HALF, (2, 40, 16), (2, 40, 16), (2, 40, 16))
    softmax = lambda x: x.softmax(-1)  # noqa: E731
    return {
        "no shift": (
            "critical",
            widened(lambda x: x.exp() / x.exp().sum(-1, keepdim=True)),
            softmax,
            rows,
        ),
        "shift from zero": (
            "critical",
            widened(lambda x: F.normalize((x - x.amax(-1, True).clamp(min=0)).exp(), 1, eps=0)),
            softmax,
            rows,
        ),
        "one block only": ("critical", lambda x: x[:, :2048].sum(1), row_sum, rows),
        "padding wins": ("critical", padded_maximum, lambda x: x.amax(-1), rows),
        "sees the future": (
            "critical",
            lambda *args: causal_attention(*args, 1),
            causal_baseline,
            attended,
        ),
        "wrong epsilon": (
            "critical",
            lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-5),
            lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6),
            rows,
        ),
        "squares in half": (
            "critical",
            lambda x: x * (x.square().mean(-1, True) + 1e-6).rsqrt(),
            lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6),
            rows,
        ),
        "biased variance": (
            "critical",
            lambda x: x.var(-1, correction=0),
            lambda x: x.var(-1),
            rows,
        ),
        "tanh for erf": (
            "major",
            lambda x: F.gelu(x, approximate="tanh"),
            F.gelu,
            normal(SINGLE, (8, 128)),
        ),
        "no guard for zeros": (
            "critical",
            widened(lambda x: x / x.norm(dim=-1, keepdim=True)),
            widened(F.normalize),
            rows,
        ),
        "counts ignored labels": (
            "critical",
            lambda *args: smoothed_loss(*args, ignored=-1),
            smoothed_baseline,
            labelled(BRAIN),
        ),
        "residual not stored": (
            "critical",
            lambda *args: fused_add_and_norm(*args, False),
            add_and_norm,
            pair,
        ),
        "truncating codes": (
            "major",
            lambda x: quantised(x, torch.trunc),
            quantised,
            normal(SINGLE, (8, 128)),
        ),
        "empty mask": (
            "critical",
            lambda x, keep: (x * keep[..., None]).sum(1) / keep.sum(1, True),
            masked_mean,
            (*normal(HALF, (3, 20, 16)), padding()),
        ),
        "first batch for all": (
            "critical",
            lambda a, b: a @ b[0],
            torch.bmm,
            normal(HALF, (1, 8, 32), (1, 32, 12)),
        ),
        "ignores strides": (
            "edge",
            lambda x: x.as_strided(x.shape, (x.shape[1], 1)) * 2,
            lambda x: x * 2,
            rows,
        ),
        "drops NaN": ("edge", lambda x: x.where(x > 0, 0), torch.relu, rows),
        "mask by product": ("edge", lambda x: x @ torch.eye(x.shape[1]).to(x), torch.clone, rows),
        "entropy of a mask": (
            "critical",
            widened(lambda x: -(x.softmax(-1) * x.log_softmax(-1)).sum(-1)),
            widened(lambda x: torch.special.entr(x.softmax(-1)).sum(-1)),
            rows,
        ),
        "another format": ("critical", lambda x: x.float() * 2, lambda x: x * 2, rows),
        "half accumulator": (
            "major",
            lambda x: strided_sum(x, HALF),
            row_sum,
            normal(HALF, (80, 256)),
        ),
        "brain accumulator": (
            "major",
            lambda a, b: stepwise_product(a, b, BRAIN),
            torch.matmul,
            normal(BRAIN, (16, 160), (160, 24)),
        ),
        "no saturation": (
            "critical",
            torch.mul,
            lambda a, b: (a.float() * b.float()).clamp(-65504, 65504).half(),
            pair,
        ),
        "no saturation in fp8": (
            "critical",
            lambda x: x.to(torch.float8_e4m3fnuz),
            lambda x: x.clamp(-240, 240).to(torch.float8_e4m3fnuz),
            rows,
        ),
        "no mask in the output": ("critical", torch.clone, masked_above, rows),
        "NaN for a mask": ("critical", lambda x: masked_above(x, math.nan), masked_above, rows),
        "+inf for a mask": ("critical", lambda x: masked_above(x, math.inf), masked_above, rows),
        "-1e4 for a mask": ("edge", lambda x: masked_above(x, -1e4), masked_above, rows),
        "a mask one late": ("critical", lambda x: causal_scores(x, 2), causal_scores, rows),
        "NaN at a pole": ("critical", refined_rsqrt, lambda x: x.abs().rsqrt(), rows),
        "0 for an overflow": ("edge", lambda x: x.exp().nan_to_num(math.nan, 0), torch.exp, rows),
        "a finite mask": (
            "critical",
            lambda x, keep: x.masked_fill(~keep, -1e4).softmax(-1),
            lambda x, keep: x.masked_fill(~keep, -math.inf).softmax(-1),
            (*normal(SINGLE, (8, 128)), torch.ones(8, 128, dtype=torch.bool).tril(20)),
        ),
        "a fast path for vectors": (
            "critical",
            lambda x: row_sum(x[:, : x.shape[1] // 32 * 32] if x.shape[1] % 8 == 0 else x),
            row_sum,
            rows,
        ),
        "a fast path for tiles": (
            "critical",
            lambda x: row_sum(x[:, :128] if x.shape[1] % 128 == 0 else x),
            row_sum,
            normal(HALF, (8, 100)),
        ),
        "a tail of one": (
            "major",
            lambda x: row_sum(x[:, : max(x.shape[1] + 126, 128) // 128 * 128]),
            row_sum,
            rows,
        ),
        "a fast path of one block": (
            "critical",
            lambda x: row_sum(x[:, :8192] if x.shape[1] % 16 == 0 else x),
            row_sum,
            rows,
        ),
        "at or above zero": ("critical", lambda x: x >= 0, lambda x: x > 0, rows),
    }
