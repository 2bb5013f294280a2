"""Quantised copies of a tiny checkpoint, in the layouts of compressed-tensors, GPTQ, AWQ, FP8 and ModelOpt.

    values = write_quantized(write_checkpoint(plain, hybrid_model(**SIZES)), folder, "W4A16")

Each writer takes a matrix, and gives the tensors that store it, by suffix, with the values that they stand for.
"""

import functools
import re
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from checkpoints import edit_config

SIZES = {"intermediate_size": 192}
"""For the dense models of `checkpoints`, since GPTQ packs whole words."""
PROJECTIONS = r"_proj(_qkv|_qkvz|_z)?(\.weight)?$|mtp\.fc\.weight$"

_E4M3 = torch.float8_e4m3fn
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def pack(codes, bits):
    """Each row as a stream of bits, lowest first, in int32."""
    stream = (codes.long().numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view("<i4"))


def _block_maxima(matrix, block):
    """The largest magnitude in each block, and a function that spreads such a grid over the matrix."""
    rows, inputs = (torch.arange(size) // (step or size) for size, step in zip(matrix.shape, block, strict=True))
    places = (rows[:, None] * (inputs[-1] + 1) + inputs).flatten()
    maxima = torch.zeros(places[-1] + 1).scatter_reduce(0, places, matrix.abs().flatten(), "amax")
    return maxima.view(rows[-1] + 1, -1), lambda grid: grid.float()[rows][:, inputs]


def _integers(matrix, bits, block, dtype, *, symmetric, reorder=False):
    """(unsigned codes, scales, unsigned zero points, each input's group, values)"""
    inputs, middle = matrix.shape[1], 1 << bits - 1
    places = (
        torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs)) if reorder else torch.arange(inputs)
    )
    matrix = matrix[:, places.argsort()]
    maxima, spread = _block_maxima(matrix, block)
    scales, points = (maxima / (middle - 0.5)).to(dtype), torch.full(maxima.shape, middle)
    if not symmetric:  # Mostly near the middle, so that the model stays sane; the first and last are the extremes.
        points += torch.randint(-1, 2, maxima.shape, generator=torch.Generator().manual_seed(bits))
        points.view(-1)[[0, -1]] = torch.tensor([0, 2 * middle - 1])
    codes = (matrix / spread(scales) + spread(points)).round().clamp(0, 2 * middle - 1)
    values = (codes - spread(points)) * spread(scales)
    return codes[:, places].long(), scales, points, (places // (block[1] or inputs)).int(), values[:, places]


def packed(matrix, bits=4, group=32, *, symmetric=True, reorder=False):
    codes, scales, points, groups, values = _integers(
        matrix, bits, (1, group), torch.bfloat16, symmetric=symmetric, reorder=reorder
    )
    stored = {"weight_packed": pack(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(matrix.shape)}
    stored |= {} if symmetric else {"weight_zero_point": pack(points.T, bits).T}
    return stored | ({"weight_g_idx": groups} if reorder else {}), values


def signed(matrix, bits=8, block=(1, 0), *, symmetric=True):
    codes, scales, points, _, values = _integers(matrix, bits, block, torch.float32, symmetric=symmetric)
    middle = 1 << bits - 1
    stored = {"weight": (codes - middle).to(torch.int8), "weight_scale": scales}
    return stored | ({} if symmetric else {"weight_zero_point": (points - middle).to(torch.int8)}), values


def gptq(matrix, bits=4, group=32, *, symmetric=True, reorder=False, version=1):
    codes, scales, points, groups, values = _integers(
        matrix, bits, (1, group), torch.float16, symmetric=symmetric, reorder=reorder
    )
    zeros = pack(points.T, bits)
    if version == 1:  # As GPTQModel does it.
        zeros = pack(points.T - 1, bits) if bits == 3 else zeros - pack(torch.ones(1, 32), bits)[0, 0]
    return {"qweight": pack(codes, bits).T, "qzeros": zeros, "scales": scales.T, "g_idx": groups}, values


def awq(matrix, group=32):
    codes, scales, points, _, values = _integers(matrix, 4, (1, group), torch.float16, symmetric=False)
    words = (
        pack(each.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4) for each in (codes, points)
    )
    return dict(zip(("qweight", "qzeros", "scales"), (*words, scales.T), strict=True)), values


def fp8(matrix, block=(0, 0), scale="weight_scale", dtype=torch.float32):
    """The values are rounded to bfloat16."""
    maxima, spread = _block_maxima(matrix, block)
    scales = (maxima / 220).to(dtype)
    codes = (matrix / spread(scales)).to(_E4M3)
    stored = {"weight": codes, scale: scales[0, 0] if block == (0, 0) else scales}
    if dtype == torch.float8_e8m0fnu:
        stored[scale] = scales.view(torch.uint8)
    return stored, (codes.float() * spread(scales)).bfloat16().float()


def _fp4(matrix, scales):
    codes = ((matrix / scales)[..., None] - _E2M1).abs().argmin(-1)
    return pack(codes, 4).view(torch.uint8), _E2M1[codes] * scales


def nvfp4(matrix, *, modelopt=False):
    maxima, spread = _block_maxima(matrix, (1, 16))
    divisor = 448 * 6 / maxima.max()
    scales = (maxima / 6 * divisor).to(_E4M3)
    codes, values = _fp4(matrix, spread(scales) * (1 / divisor))
    if modelopt:
        return {"weight": codes, "weight_scale": scales, "weight_scale_2": 1 / divisor}, values
    return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": divisor[None]}, values


def mxfp4(matrix):
    maxima, spread = _block_maxima(matrix, (1, 32))
    exponents = maxima.frexp().exponent - 3
    codes, values = _fp4(matrix, spread(2.0**exponents))
    return {"weight_packed": codes, "weight_scale": (exponents + 127).to(torch.uint8)}, values


def compressed_tensors(form, *groups, **settings):
    listed = {f"group_{number}": {"targets": ["Linear"], "weights": each} for number, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": listed} | settings


def _weights(bits, strategy, kind="int", **settings):
    return {"num_bits": bits, "type": kind, "strategy": strategy, "symmetric": True} | settings


def _packed(bits, group, *, symmetric=True, reorder=False):
    weights = _weights(bits, "group" if group else "channel", group_size=group or None, symmetric=symmetric)
    writer = functools.partial(packed, bits=bits, group=group, symmetric=symmetric, reorder=reorder)
    return compressed_tensors("pack-quantized", weights | {"actorder": "group" if reorder else None}), writer


def _gptq(bits, group, *, symmetric=True, reorder=False, version=1):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group or -1, "sym": symmetric, "desc_act": reorder}
    writer = functools.partial(gptq, bits=bits, group=group, symmetric=symmetric, reorder=reorder, version=version)
    return config | {"checkpoint_format": "gptq" if version == 1 else "gptq_v2"}, writer


def _with(writer, **settings):
    return functools.partial(writer, **settings)


_FP8_ROWS, _NVFP4 = _weights(8, "channel", "float"), _weights(4, "tensor_group", "float", group_size=16)
_AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False, "data_type": "int"}

SCHEMES = {
    "W4A16": _packed(4, 32),
    "W4A16 with zero points": _packed(4, 64, symmetric=False),
    "W4A16 with activation order": _packed(4, 32, reorder=True),
    "W3A16 with zero points": _packed(3, 32, symmetric=False),
    "W5A16": _packed(5, 16),
    "W6A16": _packed(6, 32),
    "W8A16": _packed(8, 0, symmetric=False),
    "W8A8": (compressed_tensors("int-quantized", _weights(8, "channel")), signed),
    "W4A8 with zero points": (
        compressed_tensors("int-quantized", _weights(4, "group", group_size=32, symmetric=False)),
        _with(signed, bits=4, block=(1, 32), symmetric=False),
    ),
    "FP8 by tensor": (compressed_tensors("float-quantized", _weights(8, "tensor", "float")), fp8),
    "FP8 by channel": (
        compressed_tensors("float-quantized", _FP8_ROWS),
        _with(fp8, block=(1, 0), dtype=torch.bfloat16),
    ),
    "FP8 by block": (
        compressed_tensors("float-quantized", _weights(8, "block", "float", block_structure=[48, 64])),
        _with(fp8, block=(48, 64)),
    ),
    "MXFP8": (
        compressed_tensors("mxfp8-quantized", _weights(8, "group", "float", group_size=32)),
        _with(fp8, block=(1, 32), dtype=torch.float8_e8m0fnu),
    ),
    "NVFP4": (compressed_tensors("nvfp4-pack-quantized", _NVFP4), nvfp4),
    "MXFP4": (compressed_tensors("mxfp4-pack-quantized", _weights(4, "group", "float", group_size=32)), mxfp4),
    "mixed precision": (
        compressed_tensors(
            "mixed-precision", _NVFP4, _FP8_ROWS, _weights(4, "group", group_size=32), _weights(8, "channel")
        ),
        {"down_proj": _with(fp8, block=(1, 0)), "mlp": nvfp4, "k_proj": _with(packed, bits=8, group=0), "": packed},
    ),
    "GPTQ": _gptq(4, 32),
    "GPTQ with activation order": _gptq(4, 64, symmetric=False, reorder=True),
    "GPTQ in 2 bits": _gptq(2, 16, symmetric=False),
    "GPTQ in 3 bits": _gptq(3, 32, symmetric=False),
    "GPTQ in 8 bits": _gptq(8, 0, symmetric=False),
    "GPTQ v2": _gptq(4, 32, symmetric=False, version=2),
    "GPTQ with dynamic": (
        _gptq(4, 32)[0] | {"dynamic": {r"+:.*down_proj": {"bits": 8, "group_size": 64}, r"-:.*k_proj": {}}},
        {"down_proj": _with(gptq, bits=8, group=64), "k_proj": None, "": gptq},
    ),
    "AWQ": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}, awq),
    "AutoRound": (
        _AUTO_ROUND | {"packing_format": "auto_round", "extra_config": {"k_proj": {"bits": 16, "data_type": "fp"}}},
        {"k_proj": None, "": _with(gptq, symmetric=False, version=2)},
    ),
    "AutoRound as AWQ": (_AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, awq),
    "fp8": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        _with(fp8, block=(128, 128), scale="weight_scale_inv", dtype=torch.bfloat16),
    ),
    "fp8 by tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, fp8),
    "ModelOpt FP8": ({"quant_method": "modelopt", "quant_algo": "FP8"}, fp8),
    "ModelOpt NVFP4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, _with(nvfp4, modelopt=True)),
    "ModelOpt mixed precision": (
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                "down_proj": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
                "mlp": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
                "self_attn": {"quant_algo": "FP8"},
            },
        },
        {"down_proj": _with(fp8, block=(1, 0)), "mlp": _with(nvfp4, modelopt=True), "k_proj": None, "": fp8},
    ),
}
"""Each is a `quantization_config` and a writer, or writers by a part of the matrix's name."""


def quantize_tensors(tensors, writers, matrices=PROJECTIONS):
    """(the tensors to store, the FP32 values of those that are now quantised). Only rows' layouts stack experts."""
    stored, values = {}, {}
    for name, tensor in tensors.items():
        write = next(each for key, each in writers.items() if key in name) if isinstance(writers, dict) else writers
        if write is None or not re.search(matrices, name):
            stored[name] = tensor
        elif tensor.ndim == 2:
            parts, values[name] = write(tensor.float())
            stored |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
        else:
            experts, each_values = zip(*map(write, tensor.float()), strict=True)
            values[name] = torch.stack(each_values)
            parts = {suffix: torch.stack([expert[suffix] for expert in experts]) for suffix in experts[0]}
            parts |= {"weight_shape": torch.tensor(tensor.shape)} if "weight_shape" in parts else {}
            stored |= {name + suffix.removeprefix("weight"): part for suffix, part in parts.items()}
    return {name: tensor.contiguous() for name, tensor in stored.items()}, values


def write_quantized(plain, folder, scheme, matrices=PROJECTIONS):
    """Copy the checkpoint in `plain`, quantising the matrices whose names match. Gives their values in FP32."""
    config, writers = SCHEMES[scheme]
    stored, values = quantize_tensors(load_file(plain / "model.safetensors"), writers, matrices)
    save_file(stored, shutil.copytree(plain, folder) / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=config)
    return values
