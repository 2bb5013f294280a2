"""The handoff protocol between a decode server and a prefill server.

`GET` returns a server's identity. `POST` takes an identity and a prompt, and is refused with 409 unless the identities
are equal, since either side may have been restarted with another model, or been given other weights or another
adapter of the same name. The response is a series of line feeds, as a heartbeat that distinguishes a long prefill from
a frozen server, and then one JSON object.

A prompt's images go as their files, which are far smaller than their pixels, each with the digest that decoding must
give. One that recurs has its file only the first time. Only with images does the identity cover the vision tower, so
servers that differ in it still hand off text.

Either side's weights may still change after that check. Nothing is mixed then, since stored state is keyed by the
fingerprint that computed it: the decode server finds a digest that it did not expect, and does the prefill itself.
"""

import base64
import json
import os.path
from collections.abc import Callable, Mapping

from samebits_chat_templates import ChatError, Field, ImagePart
from samebits_engine import ErrorKind, Finished, Handoff, HandoffError, Image, Published, Request, Sampling

from .._errors import ApiError
from .._generation.service import ModelService, read_salt
from .._http.responses import Json
from .._limits import HANDOFF_ITEMS, check_limit

PATH = "/handoff"
MISMATCH_STATUS = 409
HEARTBEAT_SECONDS = 0.5

_VERSION = "1"
_SHOWN_CHARACTERS = 80
_CONTEXT_CHARACTERS = 24


def identity_of(service: ModelService, adapter: str | None = None, images: bool = False) -> dict[str, str]:
    """What both servers must agree on: the named parts of the engine's and the template's fingerprints."""
    rendering = service.template_fingerprint
    identity = {
        "handoff protocol": _VERSION,
        **service.engine.numerics,
        "--speculate mtp": "on" if service.engine.options.speculate == "mtp" else "off",  # MTP stores more state.
        "tokenizer": rendering["tokenizer"],
        "template": rendering["template"],
        "render options": rendering["options"],
    } | ({} if adapter is None else {"adapter": service.engine.adapters.get(adapter, "not loaded")})
    if images and (vision := service.engine.vision) is not None:
        identity["vision tower"] = vision.fingerprint
        identity["pixels of an image"] = f"{vision.min_pixels} to {vision.max_pixels}"
    return identity


def mismatch(decode: Mapping[str, object], prefill: Mapping[str, object]) -> str | None:
    """A message that names each part in which two identities differ, and shows how. None if they are equal."""
    differences = [
        f"{name} ({_difference(decode.get(name), prefill.get(name))})"
        for name in {**decode, **prefill}
        if decode.get(name) != prefill.get(name)
    ]
    return f"the decode and prefill servers differ in {', '.join(differences)}" if differences else None


def _difference(decode: object, prefill: object) -> str:
    """Long values, such as the digests of a hundred shards, are cut to the place where they first differ."""
    texts = [str(decode), str(prefill)] if str(decode) != str(prefill) else [repr(decode), repr(prefill)]
    start = 0
    if max(map(len, texts)) > _SHOWN_CHARACTERS:
        same = len(os.path.commonprefix(texts))  # noqa: RUF071 - these are not paths
        start = max(same - _CONTEXT_CHARACTERS, 0)
    end = start + _SHOWN_CHARACTERS
    first, second = (("..." if start else "") + text[start:end] + ("..." if text[end:] else "") for text in texts)
    return f"decode {first}, prefill {second}"


def write_request(request: Request, identity: Mapping[str, str]) -> Json:
    optional = {"priority": request.priority or None, "adapter": request.adapter}
    return {
        "identity": identity,
        "token_ids": request.prompt,
        "fork": request.fork,
        "anchors": request.anchors,
        "cache_salt": request.cache_salt,
    } | {name: value for name, value in optional.items() if value is not None}


def write_body(request: Request, identity: Mapping[str, str], file_of: Callable[[Image], bytes | None]) -> list[bytes]:
    """The JSON in pieces, since encoding or joining all of a long session's files at once would hold the GIL."""
    fields = json.dumps(write_request(request, identity), separators=(",", ":")).encode()
    if not request.images:
        return [fields]
    pieces, sent = [fields[:-1] + b',"images":['], set[bytes]()
    for position, image in request.images.items():
        pieces.append(f'{"," if sent else ""}{{"position":{position},"digest":"{image.digest.hex()}"'.encode())
        if image.digest not in sent:
            if (file := file_of(image)) is None:
                raise HandoffError(Handoff.PREFILL_FAILED, "the request has ended")
            pieces += [b',"data":"', base64.b64encode(file), b'"']
            sent.add(image.digest)
        pieces.append(b"}")
    return [*pieces, b"]}"]


def read_images(body: Field, service: ModelService) -> dict[int, Image]:
    entries = body["images"].items()
    firsts = {entry["digest"].text(): entry for entry in reversed(entries)}
    parts = [ImagePart(firsts[entry["digest"].text()]["data"].name(), source=entry.path) for entry in entries]
    measured = service.images.measure([parts], read_salt(body))
    files = [measured[part.data] for part in parts]
    tokens, context = sum(file.tokens for file in files), service.engine.context_limit
    check_limit("the number of tokens of the images", tokens, context, param="images")
    decoded, images = service.images.decode(files), {}
    for entry, file in zip(entries, files, strict=True):
        images[entry["position"].integer()] = image = decoded[file].image
        if image.digest.hex() != entry["digest"].text():
            cause = "decodes to other pixels here; give both servers the same version of Pillow"
            raise ApiError(f"{entry.path} {cause}", status=MISMATCH_STATUS)
    return images


def read_request(body: Field) -> Request:
    check_limit("the number of anchors", len(body["anchors"].integers()), HANDOFF_ITEMS, param="anchors")
    return Request(
        body["token_ids"].integers(),
        Sampling(max_tokens=0),
        fork=body["fork"].optional_integer(),
        anchors=body["anchors"].integers(),
        cache_salt=read_salt(body),
        priority=body["priority"].optional_integer() or 0,
        adapter=body["adapter"].optional_text(),
        publish=True,
    )


def write_response(finished: Finished) -> Json:
    if finished.error_kind is ErrorKind.NOT_STORED:
        return {"outcome": Handoff.NOT_STORED, "message": finished.error}
    if finished.error_kind is not None or finished.published is None:
        return {"outcome": Handoff.PREFILL_FAILED, "message": finished.error or f"it ended with {finished.reason}"}
    return {"outcome": Handoff.COMPLETE, "position": finished.published.position, "digest": finished.published.digest}


def read_response(body: object) -> Published:
    response = Field({"response": body})["response"]  # Errors then say "response", not "the request".
    try:
        outcome = response["outcome"].choice((Handoff.COMPLETE, Handoff.NOT_STORED, Handoff.PREFILL_FAILED))
        if outcome is not Handoff.COMPLETE:
            raise HandoffError(outcome, response["message"].optional_text() or "it gave no cause")
        return Published(response["position"].integer(), response["digest"].text())
    except ChatError as error:
        raise HandoffError(Handoff.PREFILL_FAILED, f"its answer is not that of a prefill server: {error}") from None
