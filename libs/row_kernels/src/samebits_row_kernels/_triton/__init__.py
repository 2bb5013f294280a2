"""The kernels for NVIDIA GPUs.

`language` and `checks` are shared with samebits-gdn-kernels, which pins this library's version.
"""
