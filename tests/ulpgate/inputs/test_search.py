"""The directed search over scalars, and the families of rows."""

import numpy as np
import pytest

import ulpgate
from ulpgate.approximations.numbers.formats import FORMATS
from ulpgate.inputs.families import FAMILIES, Draw

TWO_PASS = "d = x - mean(x); mean(d*d)"
ONE_PASS = "m = mean(x); mean(x*x) - m*m"


def judged(candidate, dtype="fp32", **fields):
    return ulpgate.evaluate(candidate=candidate, dtype=dtype, backend="cpu", **fields).results[0]


@pytest.mark.parametrize(
    "trap",
    [
        "x == 97 and y == -113",
        "x == -y and abs(x) > 200 and abs(x) < 1e9",
        "x == 0.044715 and y == 0",
        "abs(x*x*x - 777.7) < 1e-3",
    ],
    ids=["integers", "opposites", "constants", "cancellation"],
)
def test_needles_that_uniform_sampling_would_miss(trap):
    result = judged(f"where({trap}, nan, max(x, y))", reference="max(x, y)", samples=400_000)
    assert (result.verdict, result.exhaustive, result.inputs) == ("unsafe", False, 400_000)


def test_a_sample_is_repeatable_stays_in_range_and_proves_nothing():
    fields = {"samples": 5_000, "ranges": {"x": [1, 2], "y": [-3, -2]}}
    first, again, other = (judged("fma(x, y, z)", seed=seed, **fields) for seed in (1, 1, 2))
    assert first.verdict == "likely_safe"
    assert first.model_dump_json() == again.model_dump_json() != other.model_dump_json()
    assert all(
        1 <= row.lo[0] <= row.hi[0] <= 2 and -3 <= row.lo[1] <= row.hi[1] <= -2
        for row in first.profile.bins
    )


def test_a_sample_as_large_as_the_range_is_the_whole_range():
    assert judged("x*3", "fp16", samples=2_000, ranges={"x": [1, 2]}).verdict == "safe"
    assert judged("x*3", "fp16", samples=1_024, ranges={"x": [1, 2]}).inputs == 1_024


def test_a_witness_is_shrunk_and_replays():
    fields = {"candidate": "log(exp(x) + exp(y))", "baseline": "logaddexp(x, y)"}
    witness = judged(samples=20_000, **fields).witnesses[0]
    assert all(len(f"{value:g}") <= 4 for value in witness.inputs.values())
    replay = judged(points={name: [value] for name, value in witness.inputs.items()}, **fields)
    assert replay.witnesses[0].cause == witness.cause


@pytest.mark.parametrize(("low", "high"), [(-1000, 1000), (0, 1), (100, 101), (-5, -4.5), (2, 2)])
def test_families_stay_inside_the_range(low, high):
    random = np.random.default_rng(0)
    draw = Draw(
        random, (4, 50), FORMATS["fp16"], low, high, np.arange(4), {}, random.normal(size=999)
    )
    for family in FAMILIES:
        for level in family.levels(draw.dtype, max(-low, high), 50):
            rows = draw.placed(family.draw(draw, level))
            assert low <= rows.min() <= rows.max() <= high


def test_one_pass_variance_fails_with_the_offset_and_the_witness_replays():
    fields = {"baseline": TWO_PASS, "tolerance": {"rtol": 1e-3, "atol": 1e-5}}
    result = judged(ONE_PASS, length=96, ranges={"x": [-1e5, 1e5]}, samples=1_000, **fields)
    families = {family.name: family for family in result.families}
    # The relative error is about ratio**2 * 2**-24: 1e-3 near a ratio of 130, and 1 near 4,000.
    assert 30 <= families["offset"].onset <= 300
    assert "goes negative where the mean is" in families["offset"].summary
    assert not families["normal"].failing
    witness = result.witnesses[0]
    assert "96 values" in witness.description
    replay = judged(ONE_PASS, points={"x": [witness.inputs["x"]]}, **fields)
    assert replay.witnesses[0].candidate == witness.candidate


@pytest.mark.parametrize("length", [3, 1000])
@pytest.mark.parametrize(
    ("candidate", "reference"),
    [
        ("e = exp(x - amax(x)); e/sum(e)", "e = exp(x); e/sum(e)"),
        (TWO_PASS, "mean(x*x) - mean(x)**2"),
    ],
    ids=["softmax", "variance"],
)
def test_sound_code_is_cleared(candidate, reference, length):
    fields = {"tolerance": "torch", "ranges": {"x": [-1000, 1000]}, "samples": 400}
    result = judged(candidate, reference=reference, length=length, **fields)
    assert (result.verdict, result.undecided) == ("likely_safe", 0)


def test_the_length_at_which_a_sum_stalls():
    fields = {
        "reference": "sum(x)",
        "ranges": {"x": [0.5, 1]},
        "samples": 64,
        "tolerance": {"rtol": 0.1},
    }
    report = ulpgate.evaluate(
        candidate={"formula": "sum(x)", "order": "sequential"},
        dtype="bf16",
        length=[8, 1024],
        **fields,
    )
    assert [result.verdict for result in report.results] == ["likely_safe", "unsafe"]
    assert {family.onset_length for family in report.results[1].families} == {1024}


def test_a_family_that_could_not_be_judged_is_not_clear():
    """A row with -inf has no variance."""
    result = judged("fmax(amax(x), 12345)", "fp16", baseline="var(x)", length=8, samples=300)
    (masked,) = (family for family in result.families if "-inf" in family.name)
    assert masked.summary.startswith("Nothing could be judged")
    assert {level.judged for level in masked.levels} == {0}
    assert "are clear" not in result.summary


def test_an_onset_says_where_the_failures_end():
    wrong = "amax(x) + where(2 < amax(abs(x)) < 500, 1e3, 0)"
    result = judged(wrong, reference="amax(x)", length=8, samples=600)
    (constant,) = (family for family in result.families if family.name == "constant")
    last = max(level.level for level in constant.levels if level.regressions)
    assert last < 500
    assert constant.summary.endswith(f" to {last:g}.")


def test_a_long_integer_is_shown_with_all_its_digits():
    result = judged("int64(fp64(x))", "int64", reference="x", points={"x": [2**53 + 1]})
    assert f"{2**53} for an exact {2**53 + 1}" in result.headline
