from ulpgate.gpu.ptx.parser import parse


def test_inline_assembly_keeps_the_line_that_it_stands_on():
    text = """.entry k() {
    .loc 1 5 7
    // begin inline asm
    .loc 1 7 7
    mul.f32 t, a, a;
    .loc 1 8 7
    ex2.approx.f32 b, t;
    // end inline asm
    mov.b32 c, b;
    .loc 1 6 1
    ret;
    }
    .file 1 "kernel.py"
    """
    statements = parse(text, lambda file: True).functions["k"].statements
    assert [statement.location.line for statement in statements] == [5, 5, 5, 6]
