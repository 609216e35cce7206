"""The OpenAPI document of the scoring service."""

from importlib.metadata import version
from typing import Any

import msgspec

from clickloom_workers.serving.messages import Problem, Ready, Request, Scores


def openapi(request: type[Request], needs_token: bool) -> dict[str, Any]:
    (body, scores, readiness, problem), schemas = msgspec.json.schema_components(
        (request, Scores, Ready, Problem), ref_template="#/components/schemas/{name}"
    )

    def holding(schema: dict[str, Any], description: str) -> dict[str, Any]:
        return {"description": description, "content": {"application/json": {"schema": schema}}}

    unready = holding(problem, "There is no model or no data, or the state cannot be read")
    score = {
        "operationId": "score",
        "summary": "Click probabilities for candidate ads, and with bids their auction",
        "security": [{"bearer": []}] if needs_token else [],
        "requestBody": {"required": True, **holding(body, "A query, a user and candidate ads")},
        "responses": {
            "200": holding(scores, "The scores"),
            "400": holding(problem, "The request is malformed"),
            "401": holding(problem, "The token is missing or wrong"),
            "403": holding(problem, "There is no token, and the Host header is not loopback"),
            "408": holding(problem, "The request did not arrive in time"),
            "413": holding(problem, "The body is too large, or has too many ads"),
            "503": unready,
        },
    }
    health = {"operationId": "health", "responses": {"200": {"description": "It is running"}}}
    ready = {
        "operationId": "ready",
        "responses": {"200": holding(readiness, "It can score"), "503": unready},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "clickloom", "version": version("clickloom")},
        "paths": {"/score": {"post": score}, "/health": {"get": health}, "/ready": {"get": ready}},
        "components": {
            "schemas": schemas,
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }
