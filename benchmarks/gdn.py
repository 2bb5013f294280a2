"""The gated delta rule beside `transformers`' CPU code, at Qwen3.5-0.8B's shape, on all cores.

usage: python benchmarks/gdn.py
"""

import timeit

import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as oracle

from samebits_gdn_kernels import StateBatch, gated_delta_rule

HEADS, SIZE = 16, 128


@torch.no_grad()
def compare(sequences, tokens, theirs):
    q, k, v = torch.randn(3, sequences, tokens, HEADS, SIZE)
    g, beta = -0.1 * torch.rand(sequences, tokens, HEADS), torch.rand(sequences, tokens, HEADS)
    states, rows = torch.zeros(sequences, HEADS, SIZE, SIZE), sequences * tokens
    tables = torch.arange(0, rows + 1, tokens), torch.arange(sequences), torch.full((rows,), -1)
    batch, packed = StateBatch(*(table.int() for table in tables)), [x.flatten(0, 1) for x in (q, k, v, g, beta)]
    options = {"initial_state": states.clone(), "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    runs = [lambda: gated_delta_rule(*packed, states, batch), lambda: theirs(q, k, v, g=g, beta=beta, **options)[0]]
    torch.testing.assert_close(runs[0](), runs[1]().flatten(0, 1), atol=1e-4, rtol=1e-3)
    ours, other = (min(timeit.repeat(run, number=1, repeat=12)) * 1000 for run in runs)
    print(f"{sequences} x {tokens}: {ours:.2f} ms against {other:.2f} ms, {other / ours:.1f} times as fast")


if __name__ == "__main__":
    compare(1, 512, oracle.torch_chunk_gated_delta_rule)
    compare(1, 2048, oracle.torch_chunk_gated_delta_rule)
    compare(8, 1, oracle.torch_recurrent_gated_delta_rule)
