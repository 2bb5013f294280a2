"""The vision tower on Triton kernels."""

import torch

from triton_rig import DEVICE  # isort: skip

from samebits_engine._runner.cuda.device import CudaDevice
from samebits_engine._runner.cuda.kernels import TritonKernels
from vision_checkpoints import random_pixels, tower_distances, vision_model, write_vision_checkpoint
from vision_files import encoded, load_weights


def test_the_tower_matches_transformers_and_no_bit_depends_on_its_slices(tmp_path):
    write_vision_checkpoint(tmp_path, vision_model(tower={"depth": 1, "hidden_size": 48, "num_heads": 2}))
    device = CudaDevice(torch.device(DEVICE), kernels := TritonKernels(torch.device(DEVICE)), graphs=False)
    tower, pixels = load_weights(tmp_path, device=device).tower, random_pixels(192, 96)
    ours, theirs = tower_distances(tmp_path, pixels, whole := encoded(tower, pixels))
    assert ours < theirs < 0.03
    kernels.vision.rows, kernels.vision.slice_operations = 40, 1
    assert encoded(tower, pixels).equal(whole)
