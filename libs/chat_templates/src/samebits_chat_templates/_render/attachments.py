"""Recognises what agents send in a user message after a tool has returned an image.

OpenAI's chat API has no images in tool results, so opencode sends them in a user message, under a label. Claude Code
adds a note if it has scaled one down. Many templates would take either for a new query, and strip the loop's reasoning.
"""

import re

from .._chat import Message
from .images import ImageMarks
from .inline_system import is_reminder

_LABEL = r"\(?attached (?:image\(s\)|images?|media) from [a-z ]{0,20}tool [a-z]+[:)]?"
_SIZE_NOTE = r"\[Image\b[^\n]{0,1000}\]"
_AGENTS_LINE = re.compile(rf"^(?:{_LABEL}|{_SIZE_NOTE})$", re.IGNORECASE | re.MULTILINE)


def is_attachment(message: Message, marks: ImageMarks, *, results_have_images: bool) -> bool:
    """Whether a message that follows tool results has only their images, or notes on them, and no words of a person."""
    texts = marks.texts_in(message.content)
    if message.role != "user" or not (len(texts) > 1 or (results_have_images and message.content)):
        return False
    rests = (_AGENTS_LINE.sub("", text.strip()) for text in texts)
    return all(not rest.strip() or is_reminder(rest) for rest in rests)
