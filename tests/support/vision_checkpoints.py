"""Tiny checkpoints with a vision tower, in the published layout, and images for them."""

import copy
import json

import tokenizers
import torch
import transformers

from checkpoints import FAMILIES, _randomised, write_checkpoint

VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
VISION_START, VISION_END, IMAGE_PAD, VIDEO_PAD = 265, 266, 267, 268
TOKEN_PIXELS = 32
MIN_PIXELS, MAX_PIXELS = 2 * TOKEN_PIXELS**2, 256 * TOKEN_PIXELS**2

# As in the larger published towers, a head is no multiple of 16 and the MLP's width none of 32.
TOWER = {
    "depth": 2,
    "hidden_size": 160,
    "num_heads": 4,
    "intermediate_size": 112,
    "num_position_embeddings": 25,
}
PREPROCESSOR = {
    "size": {"shortest_edge": MIN_PIXELS, "longest_edge": MAX_PIXELS},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.4, 0.6],  # The published ones are all 0.5, which would hide swapped channels.
    "image_std": [0.5, 0.6, 0.4],
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
}


def vision_model(model_type="qwen3_5", seed=0, tower=None, **text):
    """`FAMILIES` must list `model_type` with `_text` after it. `tower` and `text` override the two tiny configs."""
    text = copy.deepcopy(FAMILIES[f"{model_type}_text"] | text)
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=TOWER | {"out_hidden_size": text["hidden_size"]} | (tower or {}),
        tie_word_embeddings=text.get("tie_word_embeddings", False),
        image_token_id=IMAGE_PAD,
        video_token_id=VIDEO_PAD,
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
    )
    model = _randomised(transformers.AutoModelForImageTextToText.from_config(config), seed)
    with torch.no_grad():  # A patch and its position count alike.
        visual = model.model.visual
        patches, positions = visual.patch_embed.proj.weight, visual.pos_embed.weight
        patches.mul_((patches.shape[-1] / patches[0].numel()) ** 0.5)
        positions.mul_(0.5 * positions.shape[-1] ** 0.5)
    return model


def write_vision_checkpoint(folder, model=None, template="qwen3_5_think", **options):
    """By default of `vision_model()`."""
    write_checkpoint(folder, vision_model() if model is None else model, template, **options)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(VISION_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    return folder


def random_pixels(width, height, seed=0):
    """uint8 [height, width, 3]."""
    return torch.randint(256, (height, width, 3), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)


def processed(folder, images):
    """`pixel_values` and `image_grid_thw`, as `transformers` makes them of `images`, each uint8 [height, width, 3]."""
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    return processor([each.numpy() for each in images], input_data_format="channels_last", return_tensors="pt")


@torch.no_grad()
def tower_distances(folder, pixels, embeddings):
    """The root-mean-square distances from the oracle's tower in FP32: of these embeddings, and its own in bfloat16."""
    inputs = processed(folder, [pixels])
    visual = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).model.visual
    exact = visual(inputs.pixel_values, inputs.image_grid_thw).pooler_output
    for weight in visual.parameters():  # RoPE's frequencies stay in FP32, as in a model that is loaded in bfloat16.
        weight.data = weight.data.bfloat16()
    rough = visual(inputs.pixel_values, inputs.image_grid_thw).pooler_output
    return [(each.float() - exact).square().mean().sqrt().item() for each in (embeddings, rough)]
