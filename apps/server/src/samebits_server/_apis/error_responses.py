"""Maps an exception, by its type, to an HTTP response in the error format of the API that was called."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from samebits_chat_templates import ChatError
from samebits_engine import PromptTooLongError, RequestError, UnknownAdapterError

from .._errors import NO_ADAPTER, ApiError, prompt_too_long
from .._http.responses import json_response
from . import anthropic_messages, openai_common

CLIENT_ERRORS = (ApiError, ChatError, RequestError, HTTPException, ClientDisconnect)

_RETRY_SECONDS = 5
_SHOWN_CHARACTERS = 2**14  # A message may quote a client's key, which can be as long as the body.


def error_response(path: str, error: ApiError) -> Response:
    if len(text := str(error)) > _SHOWN_CHARACTERS:
        shortened = f"{text[: _SHOWN_CHARACTERS // 2]}...{text[-_SHOWN_CHARACTERS // 2 :]}"
        error = ApiError(shortened, status=error.status, code=error.code)
    api = anthropic_messages if path.startswith("/v1/messages") else openai_common
    sglang = {"success": False, "message": str(error)} if path == "/update_weights_from_disk" else {}
    response = json_response(api.error_body(error) | sglang, error.status)
    if error.status == 429:
        response.headers["retry-after"] = str(_RETRY_SECONDS)
    return response


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case PromptTooLongError():
            return prompt_too_long(error.tokens, error.limit)
        case UnknownAdapterError():
            return ApiError(str(error), status=404, code=NO_ADAPTER)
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
