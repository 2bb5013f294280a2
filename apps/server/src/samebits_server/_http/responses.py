"""JSON as every response and stream event encodes it."""

import json
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]


def to_json(value: object) -> str:
    """Floats keep every digit. The text is ASCII, since some clients end an event's line at U+2028."""
    return json.dumps(value, separators=(",", ":"))


def json_response(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")
