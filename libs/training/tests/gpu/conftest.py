import torch_oracle  # noqa: F401
