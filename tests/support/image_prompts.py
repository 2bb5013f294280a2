"""Requests with images for the tiny checkpoints, and what `transformers` makes of them."""

import torch
import transformers

from samebits_engine import Image
from stepping import request
from vision_checkpoints import IMAGE_PAD, TOKEN_PIXELS, VISION_END, VISION_START, processed, random_pixels


def picture(columns, rows, seed=0):
    """Its size is given in tokens."""
    width, height = columns * TOKEN_PIXELS, rows * TOKEN_PIXELS
    return Image(random_pixels(width, height, seed).numpy().tobytes(), width, height)


def showing(*parts, max_tokens=4, **fields):
    """Each part is an image or a list of tokens."""
    prompt, images = [], {}
    for part in parts:
        if isinstance(part, Image):
            images[len(prompt) + 1] = part
            prompt += [VISION_START, *[IMAGE_PAD] * (part.width * part.height // TOKEN_PIXELS**2), VISION_END]
        else:
            prompt += part
    return request(prompt, max_tokens, images=images, **fields)


@torch.no_grad()
def oracle_scores(folder, asked, output, dtype):
    """Of the prompt's tokens after the first, and of the output's."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    ids = torch.tensor([[*asked.prompt, *output]])
    arrays = [(torch.frombuffer(bytearray(each.pixels), dtype=torch.uint8), each) for each in asked.images.values()]
    inputs = processed(folder, [values.view(each.height, each.width, 3) for values, each in arrays])
    logits = model(ids, mm_token_type_ids=(ids == IMAGE_PAD).int(), **inputs).logits
    return logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
