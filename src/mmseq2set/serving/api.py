"""The routes of the JSON API."""

import asyncio
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from fastapi import APIRouter, Request, Response, Security
from fastapi.security import HTTPBearer
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse

from ..inference.rows import Prediction
from .forms import MULTIPART_TYPE, read_form
from .monitoring import Metrics
from .scheduler import Job, Scheduler
from .schemas import OPTIONS_ADAPTER, ErrorResponse, JsonSchema, PredictionResponse, RowSchema, parse_options

logger = logging.getLogger(__name__)

METRICS_CONTENT_TYPE = "text/plain; version=0.0.4"
ERROR_DESCRIPTIONS = {
    400: "The form is malformed or truncated, or has too many parts",
    401: "The token is missing or wrong",
    403: "The server has no token, and the request is not local",
    408: "The request's body stalled",
    413: "The request is too large",
    422: "The input is invalid",
    429: "The queue is full",
    503: "The server lacks a resource, such as disk space or an encoder",
}


def create_api_router(
    scheduler: Scheduler, row_schema: RowSchema, metrics: Metrics, model_info: dict[str, str], requires_token: bool
) -> APIRouter:
    """Create the routes `/predict`, `/upload`, `/health` and `/metrics`.

    Args:
        scheduler: Runs the requests.
        row_schema: Validates their rows.
        metrics: Counts their predictions, and is the content of `/metrics`.
        model_info: The fields of `/health` other than `status`.
        requires_token: Whether the OpenAPI schema declares a bearer token.
    """
    router = APIRouter()

    async def create_response(request: Request, job: Job) -> Response:
        predictions = await _run_job(request, scheduler, job)
        metrics.count_predictions(request, predictions)
        return Response(json.dumps(predictions), media_type="application/json")

    @router.post("/predict", **_describe_route("application/json", row_schema.get_json_schema(), requires_token))
    async def predict(request: Request) -> Response:
        """Predict rows of texts and arrays, in order."""
        with convert_errors():
            rows = row_schema.parse_json(await request.body())
            return await create_response(request, Job(rows, parse_options(OPTIONS_ADAPTER, request.query_params)))

    @router.post("/upload", **_describe_route(MULTIPART_TYPE, row_schema.get_form_schema(), requires_token))
    async def upload(request: Request) -> Response:
        """Predict one row, whose recordings, images and transcript are sent as files."""
        with convert_errors():
            async with read_form(request) as form:
                options = parse_options(OPTIONS_ADAPTER, request.query_params)
                job = Job([row_schema.parse_form(form)], options, has_files=bool(form.uploads))
                return await create_response(request, job)

    @router.get("/health")
    async def get_health() -> dict[str, str]:
        """Report that the model is loaded and the server is running, with their versions. It needs no token."""
        return {"status": "ok"} | model_info

    @router.get("/metrics", response_class=PlainTextResponse, dependencies=_describe_security(requires_token))
    async def get_metrics() -> Response:
        """Report request counts, latencies and label counts in Prometheus' text format."""
        return Response(generate_latest(metrics.registry), media_type=METRICS_CONTENT_TYPE)

    return router


@contextmanager
def convert_errors() -> Iterator[None]:
    """Convert the package's exceptions to HTTP errors."""
    try:
        yield
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    except ClientDisconnect:
        raise HTTPException(408) from None  # the response is discarded
    except (OSError, MemoryError, torch.OutOfMemoryError) as error:
        logger.error("A request failed: %r", error)
        raise HTTPException(503, "The server cannot process this request now. Its log says why.") from None


async def _run_job(request: Request, scheduler: Scheduler, job: Job) -> list[Prediction]:
    """Return the job's predictions. The job is cancelled if the client disconnects."""
    predictions = asyncio.wrap_future(scheduler.submit(job))
    # A disconnection is the only message that can follow the body.
    disconnection: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([predictions, disconnection], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnection.cancel()
        predictions.cancel()
    if predictions.cancelled():
        raise ClientDisconnect
    return predictions.result()


def _describe_security(requires_token: bool) -> list[Any]:
    return [Security(HTTPBearer(auto_error=False))] if requires_token else []


def _describe_route(content_type: str, body_schema: JsonSchema, requires_token: bool) -> dict[str, Any]:
    """Return a route's OpenAPI arguments. Routes parse their own requests, since the types depend on the model."""
    parameters = [
        {"name": name, "in": "query", "description": schema["description"], "schema": schema}
        for name, schema in OPTIONS_ADAPTER.json_schema()["properties"].items()
    ]
    return {
        "response_model": list[PredictionResponse],
        "responses": {
            status: {"model": ErrorResponse, "description": description}
            for status, description in ERROR_DESCRIPTIONS.items()
        },
        "dependencies": _describe_security(requires_token),
        "openapi_extra": {
            "parameters": parameters,
            "requestBody": {"required": True, "content": {content_type: {"schema": body_schema}}},
        },
    }
