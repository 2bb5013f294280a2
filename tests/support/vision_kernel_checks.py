"""Checks of the vision kernels against float64, for `cpu_vision` and `triton_vision` alike.

Each writes into the middle of a buffer of NaN, and returns its result for a comparison of bits.
"""

import hashlib
import math

import numpy as np
import torch
from torch.nn import functional

from tensors import error, same_bits


def noise(*shape, scale=1.0):
    """Uniform, with a variance of scale squared. Unlike torch's normal values, it is the same on every machine."""
    bits = np.frombuffer(hashlib.shake_128(repr((shape, scale)).encode()).digest(2 * math.prod(shape)), np.int16)
    return torch.from_numpy(bits * (scale * 3**0.5 / 2**15)).float().view(shape)


def _framed(values, device):
    """A copy among NaN, and a function that returns it on the host, once it has checked that the NaN are intact."""
    rows, width = len(values), values[0].numel()
    whole = torch.full((rows + 2, width + 32), torch.nan, device=device)
    inner = whole[1:-1, 16:-16].view(values.shape).copy_(values)

    def result():
        assert whole.isfinite().sum() == inner.isfinite().sum() == inner.numel()
        return inner.cpu()

    return inner, result


def patches(kernels, device):
    pixels, levels = (noise(8, 12, 3) * 73 + 128).byte(), noise(3, 256)
    places = torch.tensor([[1, 2], [0, 1], [1, 0]], dtype=torch.int32)
    out, result = _framed(torch.zeros(3, 3, 2, 4, 4), device)
    kernels.cut_patches(pixels.to(device), levels.to(device), places.to(device), out)
    squares = levels.gather(1, pixels.flatten(0, 1).T.long()).view(3, 2, 4, 3, 4).permute(1, 3, 0, 2, 4)
    assert result().equal(squares[*places.T][:, :, None].expand(-1, -1, 2, -1, -1))
    return result()


def positions(kernels, device):
    table, results = noise(5, 5, 40), []
    for grid in ((2, 14), (9, 1)):
        places, x = torch.cartesian_prod(*map(torch.arange, grid)).int(), noise(math.prod(grid), 40)
        out, result = _framed(x, device)
        kernels.add_positions(out, table.to(device), places.to(device), grid)
        exact = functional.interpolate(table.double().permute(2, 0, 1)[None], grid, mode="bilinear", align_corners=True)
        assert error(result(), x + exact[0].flatten(1).T) < 1e-6
        results.append(result())
    return torch.cat(results)


def layer_norm(kernels, device):
    """The mean is far from zero, and one row is constant."""
    x, scale, bias = noise(19, 72) + 300, noise(72), noise(72, scale=0.5)
    x[3] = 2.0
    out, result = _framed(x, device)
    kernels.layer_norm(_framed(x, device)[0], scale.to(device), bias.to(device), 1e-2, out)
    assert error(result(), functional.layer_norm(x.double(), (72,), scale.double(), bias.double(), 1e-2)) < 1e-4
    return result()


def gelu(kernels, device):
    """The two forms differ by up to 5e-4."""
    x, bias, results = noise(19, 72, scale=3), noise(72), []
    x[0, :4] = torch.tensor([-1e4, 1e4, -20, 20])
    for form in ("tanh", "none"):
        out, result = _framed(x, device)
        kernels.gelu(out, bias.to(device), tanh=form == "tanh")
        assert result().double().allclose(functional.gelu(x.double() + bias, approximate=form), rtol=1e-6, atol=2e-6)
        results.append(result())
    return torch.cat(results)


def attention(kernels, device, size=72, tokens=203, sharpness=1.0):
    """Keys are stored in two parts, and some queries are also computed without the others."""
    q, k, v = (noise(rows, 2, size, scale=scale) for rows, scale in ((70, sharpness), (tokens, 1.5), (tokens, 2)))
    kv = torch.zeros(kernels.kv_shape(tokens, 2, size), dtype=torch.bfloat16, device=device)
    for part in (slice(tokens // 3, tokens), slice(0, tokens // 3 or 1)):
        kernels.store_full_kv(_framed(k[part], device)[0], _framed(v[part], device)[0], kv, part.start, tokens)
    (out, result), (few, few_result) = _framed(q, device), _framed(q[61:66, 1:], device)
    kernels.attend_fully(out, kv, tokens)
    kernels.attend_fully(few, kv[1:], tokens)
    exact = functional.scaled_dot_product_attention(*(x.bfloat16().double().transpose(0, 1) for x in (q, k, v)))
    assert error(result(), exact.transpose(0, 1)) < 2.5e-3
    assert same_bits(few_result(), result()[61:66, 1:])
    return result()


def sharp_attention(kernels, device):
    """Scores are in the thousands, so that most weights underflow and the maximum leaps from span to span."""
    return attention(kernels, device, size=64, tokens=300, sharpness=500)


def short_attention(kernels, device):
    """With one key, half the queries have only a negative score, which must not lose to padding."""
    return attention(kernels, device, size=8, tokens=1, sharpness=100)


CHECKS = patches, positions, layer_norm, gelu, attention, sharp_attention, short_attention
