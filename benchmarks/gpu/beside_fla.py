"""The delta rule beside flash-linear-attention (FLA): a prefill beside its chunked form, a decode beside its fused."""

import importlib.util
import os
from functools import partial

import torch
from beside import beside
from device import DEVICE, REHEARSAL, ints, milliseconds, model_named, normal, size
from rows import Row, Status

import samebits_gdn_kernels.triton as gdn

_TARGET = 1.2
_BATCHES = size([(256, 1), (5, 2048)], [(2, 1), (1, 17)])
"""Sequences, and the tokens of each."""


def delta_rule():
    os.environ["FLA_CACHE_RESULTS"] = "0"  # Or it would keep the tiles that it chose in the warm-up, on a busy GPU.
    model = model_named("9B")
    sizes = [model[f"linear_{name}"] for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")]
    key_heads, heads, key_size, value_size = sizes
    for count, length in _BATCHES:
        q, k = normal(2, count, length, key_heads, key_size)
        g, beta = normal(2, count, length, heads, dtype=torch.float32).sigmoid()
        inputs = q, k, normal(count, length, heads, value_size), g * -0.03, beta
        states = normal(count, heads, key_size, value_size, dtype=torch.float32)
        chunks = gdn.OpenChunks.empty(count, *sizes, device=DEVICE, deferred=True)  # As in the engine.
        ours, result = _ours(inputs, states.clone(), chunks)
        name = f"Delta rule: {count} x {length}"
        if importlib.util.find_spec("fla"):
            theirs, expected = min(_peers(inputs, states), key=lambda peer: peer[0])
            yield beside(name, ours, "FLA", theirs, result=result, expected=expected.flatten(0, 1), limit=_TARGET)
        else:
            yield Row(name, size(f"{ours:.4g} ms; ", "") + "fla-core is not installed", Status.SKIPPED)


def _ours(inputs, states, chunks):
    """The time, and the result of a first call. Decoding sequences are timed at all places in a chunk."""
    count, length = inputs[0].shape[:2]
    packed, slots = [each.flatten(0, 1) for each in inputs], ints(range(count))
    out, positions = torch.empty_like(packed[2]), ints([0] * count)
    batch = gdn.StateBatch(ints(range(count + 1)) * length, slots, ints([-1] * count * length))
    step = partial(gdn.chunked_delta_rule, *packed, states, batch, chunks, positions, slots, out=out)
    step()
    result = out.clone()
    if length == 1:
        for position in range(1, size(gdn.CHUNK_TOKENS, 2)):
            positions.fill_(position)
            step()
        positions.copy_(slots % gdn.CHUNK_TOKENS)
    return milliseconds(step), result


def _peers(inputs, states):
    """(milliseconds, result) for each layout of the state. Autotuning a second one for prefill would take too long."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    q, k, v, g, beta = inputs
    chunked = q.shape[1] > 1 and not REHEARSAL  # The interpreter cannot autotune.
    for transposed in [False] if chunked else [False, True]:
        step = partial(
            chunk_gated_delta_rule if chunked else fused_recurrent_gated_delta_rule,
            q,
            k,
            v,
            g=g,
            beta=beta,
            initial_state=states.mT.contiguous() if transposed else states,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            state_v_first=transposed,
        )
        with torch.no_grad():
            result, _ = step()
            time = milliseconds(step)
        yield time, result
