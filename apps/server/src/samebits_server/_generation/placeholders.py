"""Gives images their places in a raw prompt, which its client has rendered."""

from collections.abc import Sequence

from samebits_chat_templates import Field

from .._images import ImageFile


def place_images(
    prompt: Sequence[int], files: Sequence[ImageFile], placeholder: int, field: Field
) -> tuple[list[int], dict[int, ImageFile]]:
    """The prompt with all placeholders of each image, and the images by the position of their first.

    As in SGLang, a prompt may have one placeholder for an image, or already all of them.
    """
    tokens: list[int] = []
    images, done = {}, 0
    for number, file in enumerate(files):
        try:
            start = prompt.index(placeholder, done)
        except ValueError:
            raise field.error(f"must have a placeholder for each image, but has {number} for {len(files)}") from None
        run = [placeholder] * file.tokens
        tokens += prompt[done:start]
        images[len(tokens)] = file
        tokens += run
        done = start + (len(run) if list(prompt[start : start + len(run)]) == run else 1)
    if placeholder in prompt[done:]:
        lengths = ", ".join(str(file.tokens) for file in files)
        wanted = f"must have a placeholder for each image, or one for each of its tokens ({lengths})"
        raise field.error(f"{wanted}, but has more")
    return tokens + list(prompt[done:]), images
