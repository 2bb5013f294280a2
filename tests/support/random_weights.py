"""A `WeightSource` for models that are too large to write to disk first."""

import torch


class RandomWeights:
    """Has whatever tensor is asked for, as fresh noise on `device`. On the meta device it takes no memory."""

    def __init__(self, device="cpu"):
        self.device, self.sizes, self.bytes_read = device, {}, {}

    def check(self, part):
        pass

    def read(self, part):
        noise = torch.randn((len(part.rows), *part.row_shape), dtype=torch.bfloat16, device=self.device)
        self.bytes_read[part.name] = self.bytes_read.get(part.name, 0) + noise.nbytes
        if part.name.endswith("dt_bias"):
            return noise - 5  # Slow decays, or a wrong state would soon be forgotten.
        return noise * (part.shape[-1] ** -0.5 if part.row_shape else 0.3)

    def finish(self, skipped):
        return []
