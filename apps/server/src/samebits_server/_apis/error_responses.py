"""Maps an exception, by its type, to an HTTP response in the error format of the API that was called."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from samebits_chat_templates import ChatError
from samebits_engine import PromptTooLongError, RequestError

from .._errors import TOO_LONG, ApiError
from .._http.responses import json_response
from . import anthropic_messages, openai_common

CLIENT_ERRORS = (ApiError, ChatError, RequestError, HTTPException, ClientDisconnect)

_RETRY_SECONDS = 5


def error_response(path: str, error: ApiError) -> Response:
    api = anthropic_messages if path.startswith("/v1/messages") else openai_common
    response = json_response(api.error_body(error), error.status)
    if error.status == 429:
        response.headers["retry-after"] = str(_RETRY_SECONDS)
    return response


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case PromptTooLongError():
            # Agents compact their history when they see this code or these two phrases, so keep the wording.
            return ApiError(
                f"prompt is too long: {error.tokens} tokens > {error.limit - 1} maximum. "
                f"This model's maximum context length is {error.limit} tokens, the output included.",
                code=TOO_LONG,
            )
        case RequestError():
            return ApiError(str(error))
        case ChatError():
            return ApiError(str(error), param=error.field)
        case HTTPException():
            return ApiError(error.detail, status=error.status_code)
        case ClientDisconnect():
            return ApiError("the client left before it had sent its whole request")
        case _:
            return ApiError(f"internal error ({type(error).__name__}); the server's log has the details", status=500)
