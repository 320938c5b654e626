"""Assembles the ASGI application and runs it on uvicorn."""

import errno
import signal
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import TextIO

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from .. import __version__
from ..inference.pipeline import LabelSetPipeline
from .api import create_api_router
from .middleware import AuthorizationMiddleware, RequestLimitMiddleware, create_error_response
from .monitoring import Metrics, MonitoringMiddleware
from .page import PageFiles, create_page_router, supports_page
from .page_results import ResultStore
from .scheduler import Scheduler
from .schemas import RowSchema

SHUTDOWN_TIMEOUT_SECONDS = 8  # `docker stop` sends SIGKILL after 10


def create_app(
    classify: LabelSetPipeline,
    token: str | None = None,
    max_requests: int = 256,
    model_name: str = "model",
    *,
    revision: str = "",
    access_log: TextIO | None = None,
) -> FastAPI:
    """Create the ASGI application.

    Args:
        classify: The pipeline to serve.
        token: The bearer token that POST requests and `/metrics` must send. Without one, only local requests are
            accepted, and the web page is served at `/`.
        max_requests: The maximum number of requests in flight.
        model_name: The name that the web page, `/health` and `/metrics` report. An absolute path is reduced to its last
            component.
        revision: The model's Hub commit, or the digest of its files.
        access_log: Receives one line of JSON for each request.
    """
    config = classify.model.config
    row_schema = RowSchema(config)
    scheduler = Scheduler(classify)
    results = ResultStore()
    display_name = Path(model_name).name if Path(model_name).is_absolute() else model_name
    model_info = {"model": display_name, "revision": revision, "version": __version__}
    metrics = Metrics(model_info, config.labels)

    @asynccontextmanager
    async def run_scheduler(app: FastAPI) -> AsyncIterator[None]:
        with closing(results), scheduler:
            yield

    async def handle_error(request: Request, error: HTTPException) -> Response:
        return create_error_response(error)

    app = FastAPIOffline(
        title="mmseq2set",
        version=__version__,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
        lifespan=run_scheduler,
        exception_handlers={HTTPException: handle_error},
        # FastAPI would otherwise report to any collector that the environment names.
        telemetry=dict.fromkeys(("auto_configure", "tracing", "metrics", "logs"), False),
    )
    app.add_middleware(RequestLimitMiddleware, max_requests=max_requests)
    app.add_middleware(AuthorizationMiddleware, token=token)
    app.add_middleware(MonitoringMiddleware, metrics=metrics, access_log=access_log)  # added last, so it runs first
    app.include_router(create_api_router(scheduler, row_schema, metrics, model_info, requires_token=bool(token)))
    if not token and supports_page(config):
        app.include_router(create_page_router(classify, scheduler, row_schema, results, display_name))
        app.router.default = PageFiles()  # a mount at "/" would turn the API's 405 responses into 404
    return app


def create_listener(host: str, ports: Sequence[int]) -> socket.socket:
    """Listen on the first available port of `ports`.

    Raises:
        ValueError: If a port is invalid, or none is available.
    """
    for port in ports:
        if not 0 <= port < 1 << 16:
            raise ValueError(f"There is no port {port}. Give --port a number from 1024 to 65535.")
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
        else:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # avoids a 40 ms delay before each body
            return listener
    raise ValueError(f"Port {ports[-1]} is in use or reserved. Choose another with --port.")


def get_listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def create_server(app: FastAPI) -> uvicorn.Server:
    """Create a server that, on shutdown, cancels the requests still in flight after `SHUTDOWN_TIMEOUT_SECONDS`."""
    config = uvicorn.Config(
        app, log_level="warning", proxy_headers=False, ws="none", timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS
    )
    return uvicorn.Server(config)


def run_server(app: FastAPI, listener: socket.socket) -> None:
    """Serve until SIGINT or SIGTERM. After SIGTERM, the exit status is 0."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn shuts down first, then raises the signal again
    create_server(app).run([listener])
