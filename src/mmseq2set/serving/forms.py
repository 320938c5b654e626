"""Reads forms. Uploads are saved in a private temporary directory, under names that cannot leave it."""

import asyncio
import hashlib
import re
import shutil
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import NamedTuple

from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from .middleware import MAX_JSON_BYTES

MULTIPART_TYPE = "multipart/form-data"
URLENCODED_TYPE = "application/x-www-form-urlencoded"
MAX_FILES = 32
MAX_STEM_LENGTH = 60  # characters of up to 4 bytes, where file systems allow 255 bytes
# The files of this field keep their names, which select a reader and pair a transcript with its recording.
FILES_FIELD = "files"
UNSAFE_NAME_CHARACTERS = re.compile(r'[\x00-\x1f\ud800-\udfff/\\:*?"<>|#]')


class Upload(NamedTuple):
    field: str
    client_name: str
    path: Path


class Form(NamedTuple):
    """A form's non-empty fields. A browser also submits those that were left empty."""

    texts: Mapping[str, list[str]]
    uploads: list[Upload]

    def restore_file_names(self, message: str) -> str:
        """Replace the temporary paths in `message` by the client's file names."""
        # One path may be a prefix of another.
        for upload in sorted(self.uploads, key=lambda upload: len(upload.path.name), reverse=True):
            message = message.replace(str(upload.path), upload.client_name)
        return message


@asynccontextmanager
async def read_form(request: Request, max_files: int = MAX_FILES) -> AsyncIterator[Form]:
    """Read the request's form. Its files are deleted when the context exits.

    Raises:
        ValueError: If the body is not a form. A ValueError from the `with` block gets the client's file names.
        HTTPException: With status 400, if the form is malformed or truncated.
    """
    with TemporaryDirectory(prefix="mmseq2set-uploads-", ignore_cleanup_errors=True) as directory:
        form_data = await _parse_form(request, max_files)
        try:
            form = await asyncio.to_thread(_save_files, form_data, Path(directory))
        finally:
            await form_data.close()
        try:
            yield form
        except ValueError as error:
            raise ValueError(form.restore_file_names(str(error))) from None


class _StrictMultiPartParser(MultiPartParser):
    """Records whether the closing boundary was read. The base class silently drops an unfinished last part."""

    is_complete = False

    def on_end(self) -> None:
        self.is_complete = True


async def _parse_form(request: Request, max_files: int) -> FormData:
    content_type = request.headers.get("content-type", "").lower()
    if content_type.startswith(URLENCODED_TYPE):
        return await request.form(max_part_size=MAX_JSON_BYTES)
    if not content_type.startswith(MULTIPART_TYPE):
        raise ValueError(
            f"{request.scope['path']} takes a form, as `curl -F audio=@call.wav` sends it. Send JSON to /predict."
        )
    parser = _StrictMultiPartParser(
        request.headers, request.stream(), max_files=max_files, max_part_size=MAX_JSON_BYTES
    )
    try:
        form_data = await parser.parse()
    except MultiPartException as error:
        raise HTTPException(400, error.message) from None
    if not parser.is_complete:
        await form_data.close()
        raise HTTPException(400, "The form is truncated: it has no closing boundary. Send it again.")
    return form_data


def _save_files(form_data: FormData, directory: Path) -> Form:
    texts = defaultdict(list)
    uploads: list[Upload] = []
    for name, value in form_data.multi_items():
        if isinstance(value, str):
            if value:
                texts[name].append(value)
        elif value.filename or value.size:
            client_name = value.filename or name
            path = directory / (_sanitize_file_name(client_name) if name == FILES_FIELD else f"{len(uploads)}.upload")
            if path.exists():
                raise ValueError(f"Two files have the name {client_name}, or one like it. Rename or remove one.")
            with path.open("wb") as file:
                shutil.copyfileobj(value.file, file)
            uploads.append(Upload(name, client_name, path))
    return Form(texts, uploads)


def _sanitize_file_name(client_name: str) -> str:
    name = PurePath(UNSAFE_NAME_CHARACTERS.sub("_", client_name).lstrip(". ") or "_")
    stem = name.stem
    if len(stem) > MAX_STEM_LENGTH:
        digest = hashlib.sha256(stem.encode()).hexdigest()
        stem = f"{stem[: MAX_STEM_LENGTH - 12]}-{digest[:8]}"
    return stem + name.suffix[:12]
