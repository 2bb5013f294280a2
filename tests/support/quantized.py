"""Quantisation formats that between them use every feature of `QuantFormat`, and random matrices in them."""

import hashlib

import numpy as np
import torch

from samebits_row_kernels import QuantFormat, QuantizedMatrix

_HALF, _E4M3, _E8M0 = torch.float16, torch.float8_e4m3fn, torch.float8_e8m0fnu
_K_32, _K_16 = (((_HALF, 256), (torch.int8, group)) for group in (32, 16))
_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_UNEVEN = (-128, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 127)

FORMATS = {
    "Q2_K": QuantFormat(bits=2, scales=_K_16, mins=_K_16),
    "Q3_K": QuantFormat(bits=3, scales=_K_16, zero_point=4),
    "Q4_K": QuantFormat(bits=4, scales=_K_32, mins=_K_32),
    "Q5_1": QuantFormat(bits=5, scales=((_HALF, 32),), mins=((_HALF, 32),)),
    "Q6_K": QuantFormat(bits=6, scales=_K_16, zero_point=32),
    "Q8_0": QuantFormat(bits=8, scales=((_HALF, 32),), zero_point=128),
    "IQ2": QuantFormat(bits=3, scales=_K_16, table=(-43, -25, -8, 8, 25, 43, 0, 0), unit=0.125),
    "IQ4": QuantFormat(bits=4, scales=_K_32, table=_UNEVEN),
    "MXFP4": QuantFormat(bits=4, scales=((_E8M0, 32),), table=_E2M1, unit=0.5),
    "NVFP4": QuantFormat(bits=4, scales=((torch.float32, 0), (_E4M3, 16)), table=_E2M1, unit=0.5),
    "GPTQ": QuantFormat(bits=4, scales=((torch.bfloat16, 128),), zero_point=None, reordered=True),
    "W8": QuantFormat(bits=8, scales=((torch.float32, 0),), zero_point=None),
    "FP8": QuantFormat(bits=8, scales=((torch.float32, 128),), fp8=True),
}


def random_matrix(form, outputs, inputs, seed=0):
    """The same on every machine. Every code occurs, and the order of a reordered format depends on `seed` // 2."""

    def noise(name, *shape):
        stream = hashlib.shake_128(f"{name} {outputs} {inputs}".encode()).digest(int(np.prod(shape)))
        return torch.frombuffer(bytearray(stream), dtype=torch.uint8).view(shape)

    codes = noise(seed, outputs, inputs) >> (8 - form.bits)
    if form.fp8:
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    factors = []
    for number, (dtype, group) in enumerate(form.factors):
        bytes_ = noise((seed, number), outputs, -(-inputs // (group or inputs)))
        if dtype == torch.uint8:
            factors.append(bytes_ >> (8 - form.bits))
        elif dtype == torch.int8:
            factors.append(bytes_.view(dtype) >> 2)
        elif dtype in (_E4M3, _E8M0):
            factors.append((bytes_ % 0x50 if dtype == _E4M3 else bytes_ % 8 + 118).view(dtype))
        else:
            factors.append(((bytes_.float() - 100) * 3.1e-5).to(dtype))  # Some are subnormal in float16.
    order = noise(("order", seed // 2), inputs).argsort(stable=True).int() if form.reordered else None
    return QuantizedMatrix(form, codes, tuple(factors), order)
