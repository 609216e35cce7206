"""The scoring service as an ASGI application."""

import hmac
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from clickloom_featurestore.project import Project
from clickloom_models.errors import ClickloomError
from clickloom_workers.serving.messages import Problem, request_type
from clickloom_workers.serving.openapi import openapi
from clickloom_workers.serving.options import TOKEN_VARIABLE, ServeOptions, is_loopback
from clickloom_workers.serving.scorer import BadRequestError, Scorer


def create_app(project: Project, options: ServeOptions) -> Starlette:
    """Scoring waits for no network, so it runs on the event loop: a thread would cost more."""
    scorer, kind = Scorer(project), request_type(project.settings.attributes)
    decoder, document = msgspec.json.Decoder(kind), openapi(kind, bool(options.token))
    with suppress(ClickloomError):  # /ready will say what is wrong
        scorer.check()

    async def score(request: Request) -> Response:
        _admit(request, options.token)
        try:
            asked = decoder.decode(await _body(request, options.max_body_bytes))
        except (ValueError, RecursionError) as error:
            raise BadRequestError(f"{error}. /openapi.json describes the request.") from error
        if len(asked.ads) > options.max_ads:
            raise HTTPException(413, f"The limit is {options.max_ads} ads. Split the request.")
        return _json(scorer.score(asked))

    async def health(_: Request) -> Response:
        return _json({"status": "running"})

    async def ready(_: Request) -> Response:
        return _json(scorer.check())

    async def describe(_: Request) -> Response:
        return _json(document)

    routes = [
        Route("/score", score, methods=["POST"]),
        Route("/health", health),
        Route("/ready", ready),
        Route("/openapi.json", describe),
    ]
    handlers = dict.fromkeys((HTTPException, ClickloomError), _problem)
    return Starlette(routes=routes, exception_handlers=handlers)


def _admit(request: Request, token: str) -> None:
    if token:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode("latin-1"), token.encode())
        if not matches or scheme.lower() != "bearer":
            challenge = {"WWW-Authenticate": "Bearer"}
            raise HTTPException(401, "Send the token as `Authorization: Bearer ...`.", challenge)
        return
    # A web page can point its own name at loopback, and would then be free to read the answers.
    with suppress(ValueError):
        if is_loopback(urlsplit(f"//{request.headers.get('host', '')}").hostname or ""):
            return
    raise HTTPException(403, f"Ask for localhost, or give the server a token in {TOKEN_VARIABLE}.")


async def _body(request: Request, limit: int) -> bytearray:
    too_large = f"The limit on a request is {limit} bytes. Split it."
    if int(request.headers.get("content-length", 0)) > limit:
        raise HTTPException(413, too_large)
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise HTTPException(413, too_large)
    except ClientDisconnect as error:
        raise BadRequestError("The request was cut short.") from error
    return body


async def _problem(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = _json(Problem(error.detail), error.status_code)
        response.headers.update(error.headers or {})
        return response
    return _json(Problem(str(error)), 400 if isinstance(error, BadRequestError) else 503)


def _json(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")
