"""Launches the kernels for quantised weights at real shapes, on meta tensors, for `triton_build.py` to compile."""

import torch

import samebits_row_kernels.triton as row
from quantized import FORMATS

_HIDDEN, _INTERMEDIATE, _EXPERTS, _TOP, _EXPERT_SIZE = 4096, 12288, 256, 8, 512


def _meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def _linear(form, rows):
    row.linear(_meta(rows, _HIDDEN), row.Weight.empty(_INTERMEDIATE, _HIDDEN, form, device="meta"))


def _gate_up(form, rows):
    row.linear(_meta(rows, _HIDDEN), row.Weight.empty_swiglu(_INTERMEDIATE, _HIDDEN, form, device="meta"))


def _down(form, rows):
    weight = row.Weight.empty(_HIDDEN, _INTERMEDIATE, form, device="meta")
    row.linear(_meta(rows, _INTERMEDIATE), weight, out=_meta(rows, _HIDDEN, dtype=torch.float32), add=True)


def _experts(form, rows):
    weights = row.ExpertWeights.empty(_EXPERTS, _EXPERT_SIZE, _HIDDEN, form, gated=True, device="meta")
    row.expert_linear(_meta(rows, _HIDDEN), weights, _meta(rows, _TOP, dtype=torch.int32))


def _embed(form, rows):
    row.embed(_meta(rows, dtype=torch.int32), row.Weight.empty(_INTERMEDIATE, _HIDDEN, form, device="meta"))


def _silu_and_mul(form, rows):
    row.silu_and_mul(_meta(rows, _INTERMEDIATE), _meta(rows, _INTERMEDIATE))


WORK = {
    "linear": _linear,
    "gate_up": _gate_up,
    "down": _down,
    "experts": _experts,
    "embed": _embed,
    "silu_and_mul": _silu_and_mul,
}


def launch(case):
    """A case is FORMAT:WORK:ROWS, such as `Q4_K:linear:8`."""
    name, work, rows = case.split(":")
    WORK[work](FORMATS[name], int(rows))
