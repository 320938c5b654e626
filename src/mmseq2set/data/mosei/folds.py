"""Reads the standard folds: lists of video ids that no `.csd` file holds."""

import ast
import hashlib
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from ..schema import normalize_split_name
from ..strings import format_cell
from ..tables.reading import read_table

logger = logging.getLogger(__name__)

FOLDS_URL = (
    "https://raw.githubusercontent.com/CMU-MultiComp-Lab/CMU-MultimodalSDK/4f2eadcd7e7b9e20e83b868cdad385b41830285c/"
    "mmsdk/mmdatasdk/dataset/standard_datasets/CMU_MOSEI/cmu_mosei_std_folds.py"
)
FOLDS_SHA256 = "4e13a2f538cf02ab56144eb2a91ca48a4024ce64faaae790ab9ff1c3f399b473"
MAX_FILE_BYTES = 4 << 20  # the SDK's file has 46 kB

VIDEO_COLUMNS = ("video_id", "video", "id")
SPLIT_COLUMNS = ("split", "fold", "mode")


def read_folds(path: str | Path) -> dict[str, str]:
    """Return the split of each video id.

    Args:
        path: The SDK's Python file, which is parsed and never run; a JSON object of lists; or a table.

    Raises:
        ValueError: If the file has none of these forms, or puts a video in two splits.
    """
    path = Path(path)
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES)
    if path.suffix.lower() == ".py" or re.search(rb"standard_\w+_fold\s*=", content):
        return _collect_folds(_parse_python_folds(content, path.name), path.name)
    with suppress(json.JSONDecodeError, UnicodeDecodeError):
        lists = json.loads(content)
        if isinstance(lists, dict):
            return _collect_folds(_flatten_folds(lists, path.name), path.name)
    return _collect_folds(_read_fold_table(path), path.name)


def download_folds() -> dict[str, str]:
    """Return the split of each video id, from the SDK's file at `FOLDS_URL`.

    Raises:
        OSError: If the download fails.
        ValueError: If the file's checksum is not `FOLDS_SHA256`.
    """
    logger.info("Downloading the standard folds from %s", FOLDS_URL)
    advice = f"Save {FOLDS_URL} and pass it as --folds."
    try:
        with urlopen(FOLDS_URL, timeout=30) as response:
            content = response.read(MAX_FILE_BYTES)
    except (OSError, HTTPException) as error:
        raise OSError(f"The standard folds could not be downloaded ({error}). {advice}") from error
    if hashlib.sha256(content).hexdigest() != FOLDS_SHA256:
        raise ValueError(f"The downloaded folds do not have the expected checksum. {advice}")
    return dict(_parse_python_folds(content, "The SDK's file"))


def _parse_python_folds(content: bytes, file_name: str) -> Iterator[tuple[str, str]]:
    try:
        lists = {
            target.id: ast.literal_eval(statement.value)
            for statement in ast.parse(content).body
            if isinstance(statement, ast.Assign)
            for target in statement.targets
            if isinstance(target, ast.Name) and _parse_fold_name(target.id)
        }
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ValueError(
            f"{file_name} does not assign literal lists of video ids. Give the SDK's file unchanged."
        ) from None
    return _flatten_folds(lists, file_name)


def _parse_fold_name(name: str) -> str | None:
    return normalize_split_name(name.removeprefix("standard_").removesuffix("_fold"))


def _flatten_folds(lists: dict[str, object], file_name: str) -> Iterator[tuple[str, str]]:
    for fold_name, videos in lists.items():
        split = _parse_fold_name(fold_name)
        if split is None or not isinstance(videos, list | tuple):
            raise ValueError(
                f"{file_name} has the entry {fold_name!r}. Give only the lists train, valid and test of video ids."
            )
        for video in videos:
            yield format_cell(video), split


def _read_fold_table(path: Path) -> Iterator[tuple[str, str]]:
    table = read_table(path, (*VIDEO_COLUMNS, *SPLIT_COLUMNS))
    video_column = table.find_column(*VIDEO_COLUMNS)
    split_column = table.find_column(*SPLIT_COLUMNS)
    if video_column is None or split_column is None:
        raise ValueError(f"{path.name} needs a header with the columns `video_id` and `split`.")
    rows = zip(table.get_texts(video_column), table.get_texts(split_column), strict=True)
    for row_index, (video, fold_name) in enumerate(rows):
        split = normalize_split_name(fold_name)
        if split and not video:
            raise table.make_error(row_index, video_column, "is not a video id. Fill it in, or remove the row")
        if split:
            yield video, split
        elif fold_name:
            raise table.make_error(row_index, split_column, "is not a split. Write train, valid or test")


def _collect_folds(pairs: Iterable[tuple[str, str]], file_name: str) -> dict[str, str]:
    folds: dict[str, str] = {}
    for video, split in pairs:
        if folds.setdefault(video, split) != split:
            raise ValueError(
                f"{file_name} puts the video {video!r} in both {folds[video]} and {split}. Keep it in one."
            )
    if not folds:
        raise ValueError(f"{file_name} lists no videos. Give the SDK's cmu_mosei_std_folds.py, JSON or a table.")
    return folds
