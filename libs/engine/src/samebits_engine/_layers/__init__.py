"""The forward pass, as calls of kernels. It does no arithmetic of its own, so it inherits their invariance."""

ARITHMETIC_VERSION = 1
"""Raised whenever a change here or in a back end changes the bits of any logit."""
