"""The layers from which models are built. They only call kernels, and so inherit the kernels' batch invariance.

Each kind of layer has a frozen config, which reads itself from `config.json`, declares what the layer caches and how it
is sharded, and loads the layer. Activations and the residual stream are FP32.
"""

ARITHMETIC_VERSION = 1
"""Raised whenever a change in a layer, a model or a runner changes the bits of any logit."""
