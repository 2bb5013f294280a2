"""Tiny hybrids with random weights that between them load quantised matrices in every way that the engine has."""

import gguf

from checkpoints import moe_model, write_checkpoint
from gguf_files import tiny_gguf
from quantized_checkpoints import write_quantized


def _up_in_its_own_type(metadata, tensors):
    """As in mixed files, where each tensor's type follows its importance."""
    for name in [name for name in tensors if "ffn_up" in name]:
        kind = gguf.GGMLQuantizationType.Q8_0
        tensors[name] = gguf.quants.quantize(gguf.quants.dequantize(*tensors[name]), kind), kind


def _floats(folder):
    return write_checkpoint(folder / "floats", moe_model())


def _safetensors(scheme):
    def write(folder):
        write_quantized(_floats(folder), folder / "quantized", scheme)
        return folder / "quantized"

    return write


QUANTIZED_MODELS = {
    "Q4_K_M": (lambda folder: tiny_gguf(folder, "qwen3_5_text"), None),
    "mixed GGUF": (lambda folder: tiny_gguf(folder, "qwen3_5_moe_text", edit=_up_in_its_own_type), None),
    "GPTQ": (_safetensors("GPTQ with activation order"), None),
    "FP8": (_safetensors("fp8"), None),
    "int4": (_floats, "int4"),
}
"""A function that writes the model in a folder and returns its path, and the option `quantize`."""
