"""`add_lora` has the bits of two calls of `linear`, for each row with its own adapter."""

import pytest
import torch

from triton_rig import DEVICE, normal  # isort: skip

import samebits_row_kernels.triton as kernels
from lora_kernels import INPUTS, Rig, check_experts, check_projections, check_swiglu
from quantized import FORMATS, random_matrix
from samebits_row_kernels.triton import Weight

RIG = Rig(kernels, {"device": DEVICE})


@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float32), (70, torch.bfloat16)])
def test_each_row_gets_the_composition_with_its_own_adapter(rows, dtype):
    check_projections(RIG, rows, dtype)


@pytest.mark.parametrize(("form", "dtype"), [(None, torch.bfloat16), (None, torch.float32), ("Q4_K", torch.bfloat16)])
def test_swiglu_adds_to_gate_and_up_and_keeps_the_fused_bits_without_an_adapter(form, dtype):
    matrices = (
        [random_matrix(FORMATS[form], 72, INPUTS, seed=seed) for seed in (0, 1)] if form else normal(2, 72, INPUTS)
    )
    separate = (Weight.pack(each, device=DEVICE) for each in matrices)
    check_swiglu(RIG, Weight.pack_swiglu(*matrices, device=DEVICE), *separate, 6, dtype)


@pytest.mark.parametrize(("rows", "gated"), [(1, False), (40, False), (40, True)])
def test_experts_have_a_matrix_for_each_adapter_and_expert(rows, gated):
    check_experts(RIG, rows, gated=gated)
