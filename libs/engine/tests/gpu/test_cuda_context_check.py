"""The start-up check of context-parallel ranks notices a single wrong bit, in whichever variant of the kernels."""

import pytest
import torch

from triton_rig import DEVICE  # isort: skip

import samebits_row_kernels.triton as row
from samebits_engine import SelfTestError
from samebits_engine._layers.attention import AttentionConfig
from samebits_engine._layers.shard import Shard
from samebits_engine._runner.cuda.context_check import check_context
from samebits_row_kernels._triton import attention_plan


def test_one_wrong_bit_in_the_last_variant_is_found(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(attention_plan, "_UNIT", type(attention_plan._UNIT)(64))
    config = AttentionConfig(num_heads=2, num_kv_heads=1, head_dim=16, output_gate=True)
    merge, merged = row.merge_partials, []

    def wrong_at_last(*tables, gate, out):
        merge(*tables, gate=gate, out=out)
        merged.append(out.shape[:2])
        if len(merged) == 8:
            out.view(torch.int16)[-1, -1, -1] ^= 1

    monkeypatch.setattr(row, "merge_partials", wrong_at_last)
    with pytest.raises(SelfTestError, match=r"differ from attend in 0\.2% of their results, for 32 rows of 1 heads"):
        check_context(config, Shard(mtp=True, tp_size=2, cp_size=2, cp_shards=2), 17, torch.device(DEVICE))
    assert merged == [(16, 2), (16, 1), (32, 2), (32, 1)] * 2
