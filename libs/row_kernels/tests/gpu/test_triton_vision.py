"""The Triton kernels for a vision tower: close to float64, and the same bits beside any other rows."""

import pytest

from triton_rig import DEVICE, shapes  # isort: skip

from samebits_row_kernels import triton_vision
from vision_kernel_checks import CHECKS, attention


@pytest.mark.parametrize("check", CHECKS)
def test_a_kernel_is_close_to_float64_and_writes_nothing_else(check):
    check(triton_vision, DEVICE)


@pytest.mark.parametrize(("size", "tokens"), shapes([(120, 65)], [(64, 3072), (72, 16385)]))
def test_attention_takes_any_head_and_length(size, tokens):
    attention(triton_vision, DEVICE, size, tokens)
