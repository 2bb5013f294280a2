"""The CPU's kernels for a vision tower."""

import hashlib

import pytest
import torch

from samebits_row_kernels import cpu_vision
from vision_kernel_checks import CHECKS, attention, noise


@pytest.mark.parametrize("check", CHECKS)
def test_a_kernel_is_close_to_float64_and_writes_nothing_else(check):
    check(cpu_vision, "cpu")


@pytest.mark.parametrize(("size", "tokens"), [(128, 96), (120, 97), (40, 3000)])
def test_attention_takes_any_head_and_length(size, tokens):
    attention(cpu_vision, "cpu", size, tokens)


def test_rounding_is_to_the_nearest():
    x, out = noise(3, 32), torch.empty(3, 32, dtype=torch.bfloat16)
    cpu_vision.store_bfloat16(x, out)
    assert out.equal(x.bfloat16())


def test_what_lies_outside_a_tensor_is_refused():
    k, kv = noise(5, 1, 8), torch.zeros(cpu_vision.kv_shape(96, 1, 8), dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="5 rows from 92 on do not fit a sequence of 96"):
        cpu_vision.store_full_kv(k, k, kv, 92, 96)
    with pytest.raises(ValueError, match="kv must have the shape"):
        cpu_vision.attend_fully(k, kv, 97)
    with pytest.raises(ValueError, match="multiple of 8 up to 128, not 136"):
        cpu_vision.kv_shape(1, 1, 136)
    places = torch.tensor([[0, 2]], dtype=torch.int32)
    with pytest.raises(IndexError):
        cpu_vision.cut_patches(torch.zeros(8, 8, 3).byte(), noise(3, 256), places, torch.empty(1, 3, 1, 4, 4))
    with pytest.raises(IndexError):
        cpu_vision.add_positions(noise(1, 16), noise(2, 2, 16), places, (2, 2))


def test_the_bits_are_those_of_this_arithmetic_version():
    digest = hashlib.sha256(b"".join(check(cpu_vision, "cpu").numpy().tobytes() for check in CHECKS))
    assert (cpu_vision.ARITHMETIC_VERSION, digest.hexdigest()[:16]) == (1, "bfc3209060101ec9")
