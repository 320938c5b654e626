"""The inputs of MINE's posts: released feature files, or a directory of raw files for each post."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import remove_padding
from ..files import DataFile
from ..pickles import load_pickle
from ..schema import Modality, ModalityKind
from ..strings import format_cell
from ..tables.reading import read_table
from ..writer import Row
from .annotations import read_post_ids

MODALITIES: tuple[ModalityKind, ...] = ("text", "image", "video", "audio")
VIDEO_FEATURE_SIZES = (512, 1024)
MIN_PRESENCE_DIFFERENCE = 0.15  # between unnamed text and image files: 99% of posts have a text, and 62% an image
MAX_READS_PER_MAPPING = 128
POST_NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z-]*_\d+")  # <topic>_<tweet id>


class FeatureFile:
    """One modality's features: an array indexed by post id, or a dict keyed by post id or by post name.

    Attributes:
        names: The keys that are post names.
        shape: The [length, size] of the first value, or None if the file holds no features.
    """

    def __init__(self, file: DataFile) -> None:
        self.path = file.path
        self.values: Any = file.content
        self.read_count = 0
        self.names: set[str] = set()
        if isinstance(self.values, np.memmap):
            del file.content
        if isinstance(self.values, dict):
            self.values = {format_cell(key): value for key, value in self.values.items()}
            self.names = {key for key in self.values if not key.isdecimal()}
        self.shape = _infer_shape(self.values)

    def __contains__(self, key: str) -> bool:
        if isinstance(self.values, dict):
            return key in self.values
        if not (key.isdecimal() and int(key) < len(self.values)):
            raise ValueError(
                f"The id {key!r} is none of the rows 0 to {len(self.values) - 1:,} of {self.path.name}. Give labels "
                "and features of the same release, or choose another --id-column."
            )
        return True

    def read_sequence(self, key: str) -> np.ndarray | None:
        """Return a post's [length, size] features without padding, or None if they are missing or all zero."""
        if key not in self:
            return None
        self.read_count += 1
        if isinstance(self.values, np.memmap) and self.read_count % MAX_READS_PER_MAPPING == 0:
            self.values = load_pickle(self.path)  # pages count as resident memory until their mapping is closed
        value = self.values[key if isinstance(self.values, dict) else int(key)]
        if value is None:
            return None
        sequence = _to_sequence(value)
        if sequence is None:
            raise ValueError(f"{self.path.name} holds no [steps, size] numbers for {key!r}. Download it again.")
        return remove_padding(sequence)

    def compute_presence_rate(self) -> float:
        keys = self.values if isinstance(self.values, dict) else map(str, range(len(self.values)))
        return float(np.mean([self.read_sequence(key) is not None for key in keys]))

    def infer_modality(self) -> str | None:
        """Return the modality that the path or the shape shows. Text and image features have the same shape."""
        for name in (self.path.stem, self.path.parent.name):
            modalities = set(re.split(r"[\W_]+", name.lower())).intersection(MODALITIES)
            if len(modalities) == 1:
                return modalities.pop()
        length, size = self.shape or (0, 0)
        if length > 1:
            return "audio"
        return "video" if size in VIDEO_FEATURE_SIZES else None


class ReleasedFeatures:
    """The feature files of a source.

    Attributes:
        files: The file of each modality.
        names: The post names that the files are keyed by. It is empty if they are keyed by id.
    """

    def __init__(self, files: Sequence[DataFile]) -> None:
        candidates = (FeatureFile(file) for file in files if file.kind == "pickle")
        feature_files = [file for file in candidates if file.shape]
        self.notes: list[str] = []
        self.files: dict[str, FeatureFile] = {}
        ambiguous_files = []
        for file in feature_files:
            modality = file.infer_modality()
            if modality:
                self._add_file(modality, file)
            else:
                ambiguous_files.append(file)
        if ambiguous_files:
            self._add_ambiguous_files(ambiguous_files)
        self.files = {name: self.files[name] for name in MODALITIES if name in self.files}
        self.modalities = [Modality(name, "features", file.shape[1]) for name, file in self.files.items() if file.shape]
        self.names = {name for file in feature_files for name in file.names}
        self.description = f"the features in {', '.join(file.path.name for file in self.files.values())}"

    def read_inputs(self, post_id: str, post_name: str) -> Row | None:
        """Return the modalities of a post, or None if no file has it."""
        keys = {modality: post_name if file.names else post_id for modality, file in self.files.items()}
        if not any(key in self.files[modality] for modality, key in keys.items()):
            return None
        return {modality: self.files[modality].read_sequence(key) for modality, key in keys.items()}

    def _add_file(self, modality: str, file: FeatureFile) -> None:
        if modality in self.files:
            raise ValueError(
                f"Both {self.files[modality].path.name} and {file.path.name} hold {modality}. Name only the files to "
                "use."
            )
        self.files[modality] = file

    def _add_ambiguous_files(self, files: list[FeatureFile]) -> None:
        """Assign files to text and image by the fraction of posts that have a value."""
        modalities = [modality for modality in ("text", "image") if modality not in self.files]
        rates = {file: file.compute_presence_rate() for file in files}
        if len(files) != len(modalities) or (len(files) == 2 and np.ptp([*rates.values()]) < MIN_PRESENCE_DIFFERENCE):
            raise ValueError(
                f"It is unclear what {' and '.join(file.path.name for file in files)} hold. Put one of "
                f"{', '.join(MODALITIES)} in the name of each feature file."
            )
        for modality, file in zip(modalities, sorted(files, key=lambda file: -rates[file]), strict=True):
            self._add_file(modality, file)
            self.notes.append(f"{file.path.name} was read as {modality}: {rates[file]:.0%} of its rows are not zero.")


class RawPosts:
    """The post directories of a source. Rows hold the text and the media paths, which training encodes.

    Attributes:
        names: The names of the directories.
    """

    description = "raw posts"

    def __init__(self, files: Sequence[DataFile]) -> None:
        self.posts: dict[str, dict[str, list[DataFile]]] = defaultdict(lambda: defaultdict(list))
        directories: dict[str, Path] = {}
        for file in files:
            kind = "text" if file.name.lower() == "text.txt" else file.kind
            directory = file.path.parent
            if kind not in MODALITIES or not POST_NAME_PATTERN.fullmatch(directory.name):
                continue
            if directories.setdefault(directory.name, directory) != directory:
                raise ValueError(f"One post is in both {directories[directory.name]} and {directory}. Give only one.")
            self.posts[directory.name][kind].append(file)
        self.names = set(self.posts)

        kinds = {kind for post in self.posts.values() for kind in post}
        if "video" in kinds:
            kinds.add("audio")
        self.modalities = [Modality(kind, kind) for kind in MODALITIES if kind in kinds]

        self.notes = []
        multiple_count = sum(len(post["video"]) > 1 or len(post["audio"]) > 1 for post in self.posts.values())
        if multiple_count:
            self.notes.append(f"{multiple_count:,} posts have several video or audio files. Each keeps the first.")

    def read_inputs(self, post_id: str, post_name: str) -> Row | None:
        """Return the modalities of a post, or None if it has no directory."""
        if post_name not in self.posts:
            return None
        post = self.posts[post_name]
        text = post["text"][0].read_text().strip() if post["text"] else None
        video = str(post["video"][0].path) if post["video"] else None
        return {
            "text": text or None,
            "image": [str(file.path) for file in post["image"]] or None,
            "video": video,
            "audio": str(post["audio"][0].path) if post["audio"] else video,
        }


def read_id_map(path: Path, id_column: str, post_names: Collection[str]) -> dict[str, str]:
    """Return the post name of each post id.

    Args:
        path: A JSON object, a table with ids and names, or a `.txt` file with the name of id N on line N, from 0.
        id_column: The table's column of ids.
        post_names: The names in the source, which identify the table's column of names.

    Raises:
        ValueError: If the file has none of these forms, or the map is not one-to-one.
    """
    pairs = _read_id_pairs(path, id_column, post_names)
    for index, category in enumerate(("id", "post")):
        counts = Counter(pair[index] for pair in set(pairs))
        duplicates = [value for value, count in counts.items() if count > 1]
        if duplicates:
            raise ValueError(f"{path.name} has the {category} {min(duplicates)!r} twice. Give each id its own post.")
    return dict(pairs)


def _read_id_pairs(path: Path, id_column: str, post_names: Collection[str]) -> list[tuple[str, str]]:
    with suppress(json.JSONDecodeError, UnicodeDecodeError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict):
            return [(post_id.strip(), format_cell(name)) for post_id, name in content.items()]
    if path.suffix.lower() == ".txt":
        lines = [line.strip() for line in DataFile(path).read_text().rstrip().split("\n")]
        if all(map(POST_NAME_PATTERN.fullmatch, lines)):
            return [(str(post_id), name) for post_id, name in enumerate(lines)]
    table = read_table(path, (id_column, "post"))
    column = table.find_column(id_column)
    name_columns = [
        name for name in table.columns if name != column and any(text in post_names for text in table.get_texts(name))
    ]
    if column is None or len(name_columns) != 1:
        raise ValueError(
            f"{path.name} is not an id map. It needs the column {id_column!r} with the labels' ids and one other with "
            f"the posts' names, such as {min(post_names)!r}, or else one name on every line."
        )
    return list(zip(read_post_ids(table, column), table.get_texts(name_columns[0]), strict=True))


def _infer_shape(values: object) -> tuple[int, ...] | None:
    if not isinstance(values, dict | list | np.ndarray) or (isinstance(values, np.ndarray) and not values.ndim):
        return None
    items = values.values() if isinstance(values, dict) else values
    samples = map(_to_sequence, islice((item for item in items if item is not None), 100))
    return next((sequence.shape for sequence in samples if sequence is not None and sequence.shape[1] > 1), None)


def _to_sequence(value: object) -> np.ndarray | None:
    """Return `value` as a numeric [length, size] array, or None if it is not one."""
    try:
        array = np.array(value, copy=None, ndmin=2)
    except ValueError:  # ragged
        return None
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    return array if array.ndim == 2 and array.dtype.kind in "fiu" else None
