"""The reading of a compiled program, on one small enough to count by eye."""

import pytest

from tests.benchmarks.gpu_model.kernels import read

PROGRAM = """HloModule step

%corner (p: bf16[1000,64], q: bf16[1000,64]) -> f32[64] {
  %p = bf16[1000,64]{1,0} parameter(0)
  %wide = f32[1000,64]{1,0} convert(%p)
  %row = f32[1,64]{1,0} slice(%wide), slice={[0:1], [0:64]}
  ROOT %flat = f32[64]{0} bitcast(%row)
}

%gram (a: bf16[1000,64], b: bf16[64,1000]) -> f32[64,64] {
  %a = bf16[1000,64]{1,0} parameter(0)
  %b = bf16[64,1000]{0,1} parameter(1)
  ROOT %dot = f32[64,64]{1,0} dot(%a, %b), lhs_contracting_dims={0}, rhs_contracting_dims={1}
}

ENTRY %main (x: bf16[1000,64]) -> f32[64,64] {
  %x = bf16[1000,64]{1,0} parameter(0)
  %images = bf16[2,8,8,4]{3,2,1,0} parameter(1)
  %dy = bf16[2,4,4,16]{3,2,1,0} parameter(2)
  %pivot = f32[64]{0} fusion(%x), kind=kLoop, calls=%corner
  %turned = bf16[64,1000]{0,1} bitcast(%x)
  %s = f32[64,64]{1,0} fusion(%x, %turned), kind=kCustom, calls=%gram
  %square = (f32[64,64]{1,0}, s8[999]{0}) custom-call(%s, %s), backend_config={\
"lhs_contracting_dimensions":["1"],"operand_precision":["HIGHEST","HIGHEST"]}
  %d_filter = (bf16[16,3,3,4]{3,2,1,0}, u8[0]{0}) custom-call(%images, %dy), \
dim_labels=b01f_o01i->b01f, custom_call_target="__cudnn$convBackwardFilter"
  %g = f32[64,64]{1,0} get-tuple-element(%square), index=0
  ROOT %sweeps = f32[64,64]{1,0} while(%g), condition=%test, body=%sweep
}
"""


def test_bytes_and_loops():
    matrix = 4 * 64 * 64
    assert [(kernel.name, kernel.bytes, kernel.loop) for kernel in read(PROGRAM)] == [
        ("pivot", 2 * 64 + 4 * 64, False),
        ("s", 2 * 1000 * 64 + matrix, False),
        ("square", 2 * matrix, False),
        ("d_filter", 2 * (512 + 512 + 576), False),
        ("sweeps", 2 * matrix, True),
    ]


def test_arithmetic():
    expected = [0, 2000 * 64**2 / 989e12, 2 * 64**3 / 67e12, 2 * 512 * 36 / 989e12, 0]
    assert [kernel.arithmetic for kernel in read(PROGRAM)] == pytest.approx(expected, abs=0)


def test_a_kernel_costs_its_launch_its_traffic_or_its_arithmetic():
    small = read(PROGRAM)[0]
    large = small._replace(bytes=3e9, arithmetic=5e-3)
    times = [small.seconds(), large.seconds(), large.seconds(arithmetic=True)]
    assert times == pytest.approx([2e-6, 1e-3, 5e-3])


def test_an_element_of_a_tuple_as_tensorflow_writes_it():
    text = """
ENTRY %main (x: f32[8]) -> f32[4] {
  %x = f32[8]{0} parameter(0)
  %pair = (f32[2]{0}, f32[4]{0}) custom-call(%x), custom_call_target="pair"
  ROOT %negated = f32[4]{0} negate(%pair#1)
}
"""
    assert [kernel.bytes for kernel in read(text)] == [4 * (8 + 2 + 4), 4 * (4 + 4)]
