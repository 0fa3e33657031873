import pytest

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def test_a_wrong_decomposition_is_listed_and_a_right_one_is_not():
    from benchmarks.torch_decompositions import Rewrite, markdown_section

    aten = torch.ops.aten
    section = markdown_section(
        [
            Rewrite(aten.hardtanh.default, lambda x, low, high: x.clamp(low, high), {}),
            Rewrite(aten.frac.default, lambda x: x - x.floor(), {}),
        ],
        compile=lambda rewrite: rewrite.applying(rewrite.operator),  # a real one takes too long
    )
    assert "| `frac(x)` | fp16 | unsafe, critical |" in section
    assert "The same bits in both formats: `hardtanh`." in section
