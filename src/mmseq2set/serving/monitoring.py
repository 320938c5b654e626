"""Prometheus metrics and the access log. Neither contains any part of a request that the client can choose freely."""

import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from http import HTTPMethod
from typing import TextIO

import prometheus_client
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..inference.rows import Prediction

METRIC_NAMESPACE = "mmseq2set"
DURATION_BUCKETS_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
# Any other path or method is reported as `OTHER`, since it may contain a text and would add a time series.
REPORTED_ROUTES = ("/predict", "/upload", "/health", "/metrics", "/docs", "/openapi.json", "/page/predict")
OTHER = "other"
CLIENT_CLOSED_STATUS = 499  # nginx's status for a client that disconnects before the response
ROW_COUNT_KEY = "mmseq2set.row_count"  # in the ASGI scope


class Metrics:
    """The metrics of one application, in a registry of its own.

    Args:
        model_info: The labels of the metric `model_info`.
        labels: The model's labels, whose counters start at 0.
    """

    def __init__(self, model_info: Mapping[str, str], labels: Sequence[str]) -> None:
        self.registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=self.registry)
        info = prometheus_client.Info("model", "The served model", namespace=METRIC_NAMESPACE, registry=self.registry)
        info.info(dict(model_info))
        self.requests = self._create_counter("requests", "Finished requests", ["method", "route", "status"])
        self.rows = self._create_counter("rows", "Rows that the API predicted", [])
        self.labels = self._create_counter("labels", "Rows for which the API predicted the label", ["label"])
        for label in labels:
            self.labels.labels(label)
        self.requests_in_flight = prometheus_client.Gauge(
            "requests_in_flight", "Requests in flight", namespace=METRIC_NAMESPACE, registry=self.registry
        )
        self.request_duration = prometheus_client.Histogram(
            "request_duration_seconds",
            "The time from a request's headers to the end of its response",
            ["route"],
            namespace=METRIC_NAMESPACE,
            registry=self.registry,
            buckets=DURATION_BUCKETS_SECONDS,
        )

    def count_predictions(self, request: Request, predictions: Sequence[Prediction]) -> None:
        """Count the rows and labels of a response, and store the row count for the access log."""
        request.scope[ROW_COUNT_KEY] = len(predictions)
        self.rows.inc(len(predictions))
        label_counts = Counter(label for prediction in predictions for label in prediction["labels"])
        for label, count in label_counts.items():
            self.labels.labels(label).inc(count)

    def _create_counter(self, name: str, description: str, label_names: list[str]) -> prometheus_client.Counter:
        return prometheus_client.Counter(
            name, description, label_names, namespace=METRIC_NAMESPACE, registry=self.registry
        )


class MonitoringMiddleware:
    """Records every request in `metrics`, and as one line of JSON in `access_log` if that is given."""

    def __init__(self, app: ASGIApp, metrics: Metrics, access_log: TextIO | None) -> None:
        self.app = app
        self.metrics = metrics
        self.access_log = access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start_time = time.monotonic()
        response_status: int | None = None
        is_disconnected = False

        async def receive_message() -> Message:
            nonlocal is_disconnected
            message = await receive()
            is_disconnected = message["type"] == "http.disconnect"
            return message

        async def send_message(message: Message) -> None:
            nonlocal response_status
            if message["type"] == "http.response.start":
                response_status = CLIENT_CLOSED_STATUS if is_disconnected else message["status"]
            await send(message)

        try:
            with self.metrics.requests_in_flight.track_inprogress():
                await self.app(scope, receive_message, send_message)
        finally:
            self._record_request(scope, response_status or 500, time.monotonic() - start_time)

    def _record_request(self, scope: Scope, status: int, duration: float) -> None:
        method = scope["method"] if scope["method"] in HTTPMethod else OTHER
        route = scope["path"] if scope["path"] in REPORTED_ROUTES else OTHER
        self.metrics.requests.labels(method, route, status).inc()
        self.metrics.request_duration.labels(route).observe(duration)
        if self.access_log is None:
            return
        record = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "client": scope["client"][0] if scope.get("client") else None,
            "method": method,
            "route": route,
            "status": status,
            "duration_seconds": round(duration, 4),
            "row_count": scope.get(ROW_COUNT_KEY, 0),
        }
        print(json.dumps(record), file=self.access_log, flush=True)
