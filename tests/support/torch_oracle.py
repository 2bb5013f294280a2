"""Keeps the oracle on torch's own operations.

Where FLA or causal-conv1d is installed, transformers 5.17 calls its GPU kernels even for a model on the CPU. It looks
for them once, when a model's module is imported.
"""

import importlib
import importlib.util
import sys

import pytest
import torch

if torch.cuda.is_available() and importlib.util.find_spec("transformers"):
    with pytest.MonkeyPatch.context() as patch:
        for package in ("fla", "causal_conv1d"):
            patch.setitem(sys.modules, package, None)
        for family in ("qwen3_5", "qwen3_5_moe", "qwen3_next"):
            importlib.import_module(f"transformers.models.{family}.modeling_{family}")
