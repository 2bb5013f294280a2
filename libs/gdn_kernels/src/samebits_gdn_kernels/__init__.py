"""Causal convolution and the gated delta rule, with FP32 snapshots."""
