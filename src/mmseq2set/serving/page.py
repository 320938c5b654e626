"""The routes of the web page, whose HTML and scripts are in `static/`."""

import asyncio
import io
import json
import os
import wave
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import Future
from contextlib import aclosing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from fastapi import APIRouter, Request, Response
from starlette.concurrency import iterate_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse, StreamingResponse
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from ..inference.outputs import OUTPUT_SUFFIXES
from ..inference.pipeline import LabelSetPipeline
from ..inference.rows import get_input_kinds
from ..inference.timelines import supports_timelines
from ..media.recordings import SAMPLING_RATE, stream_audio
from ..model.configuration_mms2s import MMS2SConfig
from ..model.errors import RowError, check_choice
from ..summaries import SUMMARY_SUFFIXES, AmbiguousDateError
from ..utils.arguments import keep_flag_names
from .api import convert_errors
from .forms import Form, Upload, read_form
from .middleware import MAX_PAGE_UPLOAD_BYTES
from .page_inputs import get_file_kinds, preview_table
from .page_jobs import PageJob
from .page_results import Result, ResultStore
from .scheduler import Scheduler
from .schemas import PAGE_OPTIONS_ADAPTER, SUMMARY_OPTIONS_ADAPTER, RowSchema, parse_options

MAX_PAGE_FILES = 200  # each is an open file while the form is read, and macOS allows 256
PROGRESS_INTERVAL_SECONDS = 0.2
PRIVATE_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
STATIC_HEADERS = PRIVATE_HEADERS | {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; media-src blob:; frame-ancestors 'none'"
}
SUMMARY_HEADERS = PRIVATE_HEADERS | {
    "Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'self'"
}


class PageFiles(StaticFiles):
    """Serves `static/` with `STATIC_HEADERS`."""

    def __init__(self) -> None:
        super().__init__(directory=Path(__file__).parent / "static", html=True)

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(STATIC_HEADERS)
        if path.endswith(".js"):  # Windows' registry may map the suffix to a type that browsers do not execute
            response.headers["Content-Type"] = "text/javascript"
        return response


def supports_page(config: MMS2SConfig) -> bool:
    """Return whether the model takes an input other than feature arrays."""
    return any(kind != "features" for kind in get_input_kinds(config).values())


def create_page_router(
    classify: LabelSetPipeline, scheduler: Scheduler, row_schema: RowSchema, results: ResultStore, model_name: str
) -> APIRouter:
    """Create the routes under `/page`, which the page's scripts call.

    Args:
        classify: The pipeline.
        scheduler: Runs the predictions.
        row_schema: Validates the fields of a row.
        results: Keeps the predictions until the page deletes them.
        model_name: The name that the page displays.
    """
    router = APIRouter(prefix="/page", include_in_schema=False)
    config = classify.model.config

    @router.get("/model")
    async def describe_model() -> dict[str, object]:
        return {
            "name": model_name,
            "labels": config.labels,
            "families": config.label_families,
            "modalities": [{"name": modality.name, "kind": modality.kind} for modality in config.modalities],
            "fileKinds": get_file_kinds(config),
            "supportsTimelines": supports_timelines(config),
            "maxFileCount": MAX_PAGE_FILES,
            "maxUploadBytes": MAX_PAGE_UPLOAD_BYTES,
        }

    @router.post("/predict")
    async def predict() -> Response:
        return _PredictionResponse(partial(PageJob, classify, row_schema), scheduler, results)

    @router.post("/table")
    async def describe_table(request: Request) -> dict[str, object]:
        with convert_errors():
            options = parse_options(PAGE_OPTIONS_ADAPTER, request.query_params)
            async with read_form(request) as form:
                preview = await asyncio.to_thread(preview_table, _get_only_upload(form).path, config, options)
                if "error" in preview:
                    preview["error"] = form.restore_file_names(str(preview["error"]))
                return preview

    @router.post("/audio")
    async def extract_audio(request: Request) -> Response:
        """Return an upload's audio as a WAV file, for a browser that cannot play its format."""
        with convert_errors():
            async with read_form(request) as form:
                return Response(await _convert_to_wav(_get_only_upload(form).path, request), media_type="audio/wav")

    @router.get("/results/{result_id}/rows/{row_index}")
    async def get_prediction(result_id: str, row_index: int) -> Response:
        with _convert_result_errors(results.get_result(result_id)) as result:
            prediction = await asyncio.to_thread(result.get_prediction, row_index)
        return Response(json.dumps(prediction, default=str), media_type="application/json", headers=PRIVATE_HEADERS)

    @router.get("/results/{result_id}/predictions{suffix}")
    async def download_predictions(result_id: str, suffix: str) -> Response:
        with _convert_result_errors(results.get_result(result_id)) as result:
            check_choice("suffix", suffix, OUTPUT_SUFFIXES)
            path = await asyncio.to_thread(result.export_predictions, suffix)
        return FileResponse(path, filename=path.name, headers=PRIVATE_HEADERS)

    @router.get("/results/{result_id}/columns")
    async def get_group_columns(result_id: str) -> list[dict[str, object]]:
        with _convert_result_errors(results.get_result(result_id)) as result:
            columns = await asyncio.to_thread(result.find_group_columns)
        return [{"name": name, "hasDates": has_dates} for name, has_dates in columns.items()]

    @router.get("/results/{result_id}/summary{suffix}")
    async def download_summary(result_id: str, suffix: str, request: Request) -> Response:
        with _convert_result_errors(results.get_result(result_id)) as result:
            check_choice("suffix", suffix, SUMMARY_SUFFIXES)
            options = parse_options(SUMMARY_OPTIONS_ADAPTER, request.query_params)
            options["by"] = [options.pop(name) for name in ("group", "period") if name in options]
            content = await asyncio.to_thread(result.export_summary, suffix, options)
        media_type = "text/html" if suffix == ".html" else "application/octet-stream"
        return Response(content, media_type=media_type, headers=SUMMARY_HEADERS)

    @router.delete("/results/{result_id}", status_code=204)
    async def delete_result(result_id: str) -> None:
        results.delete_result(result_id)

    return router


class _PredictionResponse(Response):
    """Reads the form and streams JSON lines: any number with `progress`, then one with `result` or `error`.

    It reads the form itself, because uploads must outlive the route function that returns a response.
    """

    def __init__(
        self, create_job: Callable[[Form, dict[str, object]], PageJob], scheduler: Scheduler, results: ResultStore
    ) -> None:
        super().__init__()
        self.create_job = create_job
        self.scheduler = scheduler
        self.results = results

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with convert_errors():
            async with read_form(request, MAX_PAGE_FILES) as form:
                options = parse_options(PAGE_OPTIONS_ADAPTER, request.query_params)
                job = await asyncio.to_thread(self.create_job, form, options)
                async with aclosing(self._stream_messages(job, request)) as messages:
                    await StreamingResponse(messages, media_type="application/jsonl").stream_response(send)

    async def _stream_messages(self, job: PageJob, request: Request) -> AsyncGenerator[str, None]:
        future: Future[dict[str, object]] = Future()
        result_id = None
        try:
            self.scheduler.submit_task(job.predict_form, future, has_files=bool(job.form.uploads))
            description = asyncio.wrap_future(future)
            while True:
                await asyncio.wait([description], timeout=PROGRESS_INTERVAL_SECONDS)
                if await request.is_disconnected():
                    return
                if description.done():
                    break
                yield json.dumps({"progress": await asyncio.to_thread(job.get_progress)}) + "\n"
            result = description.result()
            result_id = self.results.add_result(job.result)
            yield json.dumps({"result": result | {"id": result_id}}) + "\n"
        except (ValueError, OSError) as error:
            message = error.message if isinstance(error, RowError) and job.row_count == 1 else str(error)
            yield json.dumps({"error": job.form.restore_file_names(message[:1].upper() + message[1:])}) + "\n"
        finally:
            future.cancel()
            if result_id is None:
                job.result.close()


@contextmanager
def _convert_result_errors(result: Result) -> Iterator[Result]:
    """Like `convert_errors`, with messages that omit the result's directory, and status 409 for an ambiguous date."""
    with convert_errors(), keep_flag_names():
        try:
            yield result
        except ValueError as error:
            status = 409 if isinstance(error, AmbiguousDateError) else 422
            raise HTTPException(status, str(error).replace(f"{result.directory}{os.sep}", "")) from None


def _get_only_upload(form: Form) -> Upload:
    if len(form.uploads) != 1:
        raise ValueError(f"The form must have one file, not {len(form.uploads)}.")
    return form.uploads[0]


async def _convert_to_wav(path: Path, request: Request) -> bytes:
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, SAMPLING_RATE, 0, "NONE", ""))
        async for block in iterate_in_threadpool(stream_audio(path)):
            if await request.is_disconnected():
                raise ClientDisconnect
            file.writeframes((block.clip(-1, 1) * 32767).astype(np.int16).tobytes())
    return buffer.getvalue()
