"""ASGI middleware that decides which requests are accepted, before their bodies are read."""

import asyncio
import ipaddress
import time
from collections import Counter
from collections.abc import Iterator
from secrets import compare_digest

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

TOKEN_VARIABLE = "MMSEQ2SET_TOKEN"
PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")

MAX_JSON_BYTES = 16 << 20
MAX_UPLOAD_BYTES = 256 << 20
MAX_PAGE_UPLOAD_BYTES = 1 << 30
MAX_BODY_BYTES = {
    "/predict": MAX_JSON_BYTES,
    "/upload": MAX_UPLOAD_BYTES,
    "/page/predict": MAX_PAGE_UPLOAD_BYTES,
    "/page/table": MAX_PAGE_UPLOAD_BYTES,
    "/page/audio": MAX_PAGE_UPLOAD_BYTES,
}
MAX_BODIES_IN_FLIGHT = 4  # a route's requests together may hold this many times its `MAX_BODY_BYTES`

IDLE_TIMEOUT_SECONDS = 30
MIN_BYTES_PER_SECOND = 1024  # the mean transfer rate after the first `IDLE_TIMEOUT_SECONDS`
RESPONSE_CHUNK_BYTES = 1 << 16


class AuthorizationMiddleware:
    """Requires `token` for `/metrics` and every method except GET and HEAD. Without one, a request must be local."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app = app
        self.token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._find_error(scope) if scope["type"] == "http" else None
        app = create_error_response(error) if error else self.app
        await app(scope, receive, send)

    def _find_error(self, scope: Scope) -> HTTPException | None:
        if not self.token:
            if is_local_request(scope):
                return None
            message = (
                "Without a token, the server accepts only direct HTTP/1.1 requests from this machine. "
                f"Set {TOKEN_VARIABLE} to serve other machines or a proxy."
            )
            return HTTPException(403, message)
        if scope["method"] in ("GET", "HEAD") and scope["path"] != "/metrics":
            return None
        scheme, _, credentials = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and compare_digest(credentials.strip().encode(), self.token.encode()):
            return None
        message = "Send the server's token in the header `Authorization: Bearer TOKEN`."
        return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


class RequestLimitMiddleware:
    """Limits the number, size and transfer time of the POST requests in flight."""

    def __init__(self, app: ASGIApp, max_requests: int) -> None:
        self.app = app
        self.max_requests = max_requests
        self.request_count = 0
        self.bytes_in_flight: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST" or scope["path"] not in MAX_BODY_BYTES:
            return await self.app(scope, receive, send)
        path = scope["path"]
        try:
            content_length = int(Headers(scope=scope).get("content-length", 0))
            self._check_limits(path, content_length, content_length, self.request_count + 1)
        except HTTPException as error:
            return await create_error_response(error)(scope, receive, send)

        request_transfer = _Transfer()
        is_body_complete = False
        has_response_started = False

        async def receive_with_limits() -> Message:
            nonlocal is_body_complete
            try:
                async with asyncio.timeout(None if is_body_complete else request_transfer.get_timeout()):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, "The request's body stalled or arrived too slowly. Send it again.") from None
            is_body_complete = not message.get("more_body")
            chunk_size = len(message.get("body", b""))  # a chunked request declares no length
            self._check_limits(path, request_transfer.byte_count + chunk_size, chunk_size, self.request_count)
            request_transfer.byte_count += chunk_size
            self.bytes_in_flight[path] += chunk_size
            return message

        async def send_with_timeout(message: Message) -> None:
            nonlocal has_response_started
            has_response_started = True
            # Small chunks make `send` wait for the client, so an unread response is not buffered without a limit.
            response_transfer = _Transfer()
            for chunk in _split_message(message):
                try:
                    async with asyncio.timeout(response_transfer.get_timeout()):
                        await send(chunk)
                except TimeoutError:
                    raise ClientDisconnect from None
                response_transfer.byte_count += RESPONSE_CHUNK_BYTES

        self.request_count += 1
        try:
            await self.app(scope, receive_with_limits, send_with_timeout)
        except ClientDisconnect:
            pass  # the client stopped reading; the server closes a connection whose response is incomplete
        except asyncio.CancelledError:  # the server's shutdown timeout, for which it would log a traceback
            if not has_response_started:
                response = create_error_response(HTTPException(503, "The server is shutting down. Try again later."))
                await response(scope, receive, send)
        finally:
            self.request_count -= 1
            self.bytes_in_flight[path] -= request_transfer.byte_count

    def _check_limits(self, path: str, body_size: int, added_bytes: int, request_count: int) -> None:
        max_bytes = MAX_BODY_BYTES[path]
        if body_size > max_bytes:
            message = f"{path} takes at most {max_bytes >> 20} MB. Split the input, or use `mmseq2set predict`."
            raise HTTPException(413, message)
        exceeds_memory = self.bytes_in_flight[path] + added_bytes > MAX_BODIES_IN_FLIGHT * max_bytes
        if exceeds_memory or request_count > self.max_requests:
            raise HTTPException(429, "The server's queue is full. Try again shortly.", {"Retry-After": "1"})


class _Transfer:
    """The progress of one body in either direction."""

    def __init__(self) -> None:
        self.start_time = time.monotonic()
        self.byte_count = 0

    def get_timeout(self) -> float:
        """Return the seconds within which the next chunk must be transferred."""
        deadline = self.start_time + IDLE_TIMEOUT_SECONDS + self.byte_count / MIN_BYTES_PER_SECOND
        return min(IDLE_TIMEOUT_SECONDS, deadline - time.monotonic())


def is_loopback(host: str) -> bool:
    """Return whether a host name or IP address always refers to this machine."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def is_local_request(scope: Scope) -> bool:
    """Return whether a request comes directly from this machine, and not from a proxy or another web site's page."""
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    client_address, _ = scope.get("client") or ("", 0)
    # nginx's default configuration adds no header, and is recognizable only by its use of HTTP/1.0.
    is_proxied = scope["http_version"] == "1.0" or any(name in headers for name in PROXY_HEADERS)
    has_local_host = is_loopback(host) or is_loopback(host.rpartition(":")[0])  # this prevents DNS rebinding
    is_same_origin = headers.get("origin") in (None, f"http://{host}")
    return is_loopback(client_address) and has_local_host and is_same_origin and not is_proxied


def create_error_response(error: HTTPException) -> JSONResponse:
    """Return `{"error": message}` with the status and headers of `error`."""
    message = error.detail.encode(errors="replace").decode()  # it may quote unpaired surrogates from the request
    return JSONResponse({"error": message}, error.status_code, error.headers)


def _split_message(message: Message) -> Iterator[Message]:
    body = message.get("body", b"")
    if len(body) <= RESPONSE_CHUNK_BYTES:
        yield message
        return
    for offset in range(0, len(body), RESPONSE_CHUNK_BYTES):
        yield {**message, "body": body[offset : offset + RESPONSE_CHUNK_BYTES], "more_body": True}
    yield {**message, "body": b""}
