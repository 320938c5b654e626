"""Publishes a prepared data set, with the media that its rows use and nothing else of its source."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import batched, chain, count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import pyarrow.parquet as pq
from huggingface_hub import CommitInfo, CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from tqdm.auto import tqdm

from ..data.card import CARD_FILE_NAME, CardMetadata, read_card_metadata, remove_notes, replace_data_files
from ..data.context import CONTEXT_WINDOW, SPEAKER
from ..data.dataset import DatasetSource, open_dataset
from ..data.schema import MEDIA_KINDS, Schema, normalize_split_name
from ..data.writer import DATA_DIRECTORY_NAME, format_data_file_name, write_dataset
from ..media.files import compute_file_digest, parse_fragment, split_fragment
from ..media.validation import find_media_errors
from ..utils.arguments import name_arguments_in_errors
from ..utils.files import exit_on_sigterm
from .data_tables import (
    MAX_SHARD_BYTES,
    Replacement,
    create_embedder,
    get_media_features,
    iterate_cells,
    resolve_cell,
    write_shards,
)
from .repos import (
    Token,
    create_commit,
    create_writable_repo,
    download_repo_files,
    read_card_text,
    translate_hub_errors,
)

logger = logging.getLogger(__name__)

MAX_FILES_PER_COMMIT = 100  # the Hub recommends 50 to 100, since a larger commit can time out

_DATA_SUFFIXES = (".parquet", ".arrow", ".csv", ".tsv", ".json", ".jsonl")
_PUBLISHED_FILE_PATTERN = re.compile(r"data/.+-[0-9a-f]{16}\.parquet|media/[0-9a-f]{2}/[0-9a-f]{32}.*")


@name_arguments_in_errors()
def push_dataset(
    directory: DatasetSource,
    repo_id: str,
    *,
    private: bool = True,
    token: Token = None,
    original_media: bool = False,
    overwrite: bool = False,
    keep_speaker_names: bool = False,
    redistribution_permitted: bool = False,
) -> str:
    """Push a prepared data set to the Hub, in place of its earlier version there.

    Media become `Audio`, `Image` and `Video` columns, with a copy of the part that a row uses and no metadata.
    Group names and speaker names are replaced by numbers. A row's context keeps only the texts of published rows.

    Args:
        directory: The directory that `prepare` wrote, or data in memory as `open_dataset` takes it.
        repo_id: NAME or OWNER/NAME.
        private: Unless this is false, a new repo is private and an existing public repo is an error.
        token: A Hub token, or None for the stored one.
        original_media: Whether to upload each media file unchanged instead, with its metadata. The columns then hold
            paths, since they may have time ranges.
        overwrite: Whether to replace the card of another data set in the repo.
        keep_speaker_names: Whether to upload the `speaker` column unchanged.
        redistribution_permitted: States that the authors permit publishing data whose source grants no such right,
            such as MINE and CMU-MOSEI.

    Returns:
        The URL of the last commit.

    Raises:
        ValueError: If the data or its media cannot be read, or the push would publish or replace something without
            the argument that allows it.
        OSError: If the upload fails. The earlier version stays readable.
    """
    with exit_on_sigterm(), _open_directory(directory) as (source_directory, metadata):
        schema = metadata.schema
        if not private and not schema.redistributable and not redistribution_permitted:
            raise ValueError(
                "The source of the data grants no right to redistribute it, so it was not published. Keep it private "
                "or, if its authors have given you permission, add --redistribution-permitted."
            )
        table_paths = [source_directory / name for name in metadata.file_names]
        media_cells = _collect_media(source_directory, schema, table_paths)
        replacements = _build_anonymizers(schema, table_paths, keep_speaker_names)

        api = HfApi(token=token)
        repo_id = create_writable_repo(repo_id, private=private, token=token, repo_type="dataset")
        # The card refers to the tables and they refer to any media files, so the new version appears with the card.
        upload = _Upload(api, repo_id, _list_previous_files(api, repo_id, schema, overwrite))
        media_kinds = {modality.name: modality.kind for modality in schema.modalities if modality.kind in MEDIA_KINDS}
        media_features = {}
        if original_media:
            replacements |= dict.fromkeys(media_kinds, _upload_media(source_directory, media_cells, upload).get)
        else:
            replacements |= {name: create_embedder(source_directory, kind) for name, kind in media_kinds.items()}
            media_features = get_media_features(schema, table_paths)

        published_names: dict[str, list[str]] = defaultdict(list)
        with TemporaryDirectory() as staging_name:
            for name, path in tqdm(list(zip(metadata.file_names, table_paths, strict=True)), "Tables", disable=None):
                shards = write_shards(path, Path(staging_name), replacements, media_features)
                for shard in shards if replacements else [path]:
                    published_names[name].append(format_data_file_name(name.rpartition("-")[0], shard))
                    upload.add_file(published_names[name][-1], shard, is_temporary=shard != path)
            card = remove_notes((source_directory / CARD_FILE_NAME).read_text("utf-8-sig"), schema)
            commit = upload.commit_card(replace_data_files(card, published_names))
    logger.info("Pushed the data set to %s/datasets/%s.", api.endpoint, repo_id)
    return commit


@contextmanager
def _open_directory(source: DatasetSource) -> Iterator[tuple[Path, CardMetadata]]:
    """Yield a prepared directory whose media columns hold paths, and its metadata. It may be a temporary copy."""
    if isinstance(source, str | Path):
        directory = Path(source)
        metadata = read_card_metadata(directory)
        if metadata is None:
            raise ValueError(f"{directory} is not a prepared data set. Run `mmseq2set prepare` first.")
        paths = [directory / name for name in metadata.file_names]
        for path in paths:
            if path.suffix != ".parquet" or not path.is_file() or path.parent != directory / DATA_DIRECTORY_NAME:
                raise ValueError(f"The card of {directory} names {path}, which is not its file. Prepare it again.")
        if not any("bytes: binary" in str(column.type) for column in pq.read_schema(paths[0])):
            yield directory, metadata
            return
    own_split = normalize_split_name(str(getattr(source, "split", "")))  # `dataset["test"]` stays the test split
    data = open_dataset(source, split=own_split or "train")
    with TemporaryDirectory() as name:
        write_dataset(name, data.schema, data.iterate_rows())
        yield Path(name), cast(CardMetadata, read_card_metadata(Path(name)))


@dataclass
class _Upload:
    """Commits the files of one push in batches, and skips those that an earlier push uploaded.

    A file is named after its content, so an existing name has the same content.
    """

    api: HfApi
    repo_id: str
    previous_files: set[str]
    current_files: set[str] = field(default_factory=set)
    pending_files: dict[str, Path] = field(default_factory=dict)
    temporary_paths: list[Path] = field(default_factory=list)

    def add_file(self, name: str, path: Path, *, is_temporary: bool = False) -> None:
        """Add a file to the next commit. A temporary one is deleted afterwards, which bounds the disk space."""
        if name not in self.previous_files and name not in self.current_files:
            self.pending_files[name] = path
        self.current_files.add(name)
        if is_temporary:
            self.temporary_paths.append(path)
        staged_bytes = sum(path.stat().st_size for path in self.temporary_paths)
        if len(self.pending_files) >= MAX_FILES_PER_COMMIT or staged_bytes >= MAX_SHARD_BYTES:
            if self.pending_files:
                self._commit_operations([])
            while self.temporary_paths:
                self.temporary_paths.pop().unlink()

    def commit_card(self, card: str) -> CommitInfo:
        """Commit the card with the pending files, and then delete the files of earlier versions."""
        commit = self._commit_operations([CommitOperationAdd(CARD_FILE_NAME, card.encode())])
        for names in batched(sorted(self.previous_files - self.current_files), MAX_FILES_PER_COMMIT):
            commit = self._commit_operations([CommitOperationDelete(name) for name in names])
        return commit

    def _commit_operations(self, operations: Sequence[CommitOperation]) -> CommitInfo:
        operations = [*(CommitOperationAdd(name, path) for name, path in self.pending_files.items()), *operations]
        self.pending_files = {}
        outcome = "The local data is unchanged, and pushing again skips the files that were uploaded."
        with translate_hub_errors(self.repo_id, outcome):
            return create_commit(self.api, self.repo_id, operations, message="Upload the data set", repo_type="dataset")


def _list_previous_files(api: HfApi, repo_id: str, schema: Schema, overwrite: bool) -> set[str]:
    """Return the tables and media of earlier pushes, after checking that they are of the same data set."""
    with download_repo_files(api, repo_id, [CARD_FILE_NAME], repo_type="dataset") as (repo_files, directory):
        if not overwrite:
            metadata = read_card_metadata(directory)
            if metadata:
                is_other_dataset = set(metadata.schema.labels).isdisjoint(schema.labels)
            else:
                card_path = directory / CARD_FILE_NAME
                is_other_dataset = bool(read_card_text(card_path)) or any(
                    name.endswith(_DATA_SUFFIXES) and not _PUBLISHED_FILE_PATTERN.fullmatch(name) for name in repo_files
                )
            if is_other_dataset:
                raise ValueError(
                    f"{repo_id} holds another data set or card, so nothing was uploaded. Choose another name, or pass "
                    "--overwrite to replace it."
                )
    return set(filter(_PUBLISHED_FILE_PATTERN.fullmatch, repo_files))


def _iterate_strings(table_paths: Sequence[Path], column: str) -> Iterator[str]:
    return chain.from_iterable(iterate_cells(table_paths, column))


def _build_anonymizers(schema: Schema, table_paths: Sequence[Path], keep_speaker_names: bool) -> dict[str, Replacement]:
    """Return the replacement for each column that holds names of people, or texts of rows that were not written."""
    replacements: dict[str, Replacement] = {}
    if "group" in schema.optional:
        replacements["group"] = _create_pseudonymizer("{}")
    kinds = {modality.name: modality.kind for modality in schema.modalities}
    # A context modality with `columns` was built from the `text` of neighbouring rows of the source table.
    context_names = [
        modality.name
        for modality in schema.modalities
        if modality.kind == "context" and modality.columns and modality.name != SPEAKER
    ]
    # Without `text`, which is often removed because it may not be redistributed, no neighbour's text is published.
    has_texts = kinds.get("text") == "text" and (context_names or CONTEXT_WINDOW in schema.optional)
    published_texts = {text: text for text in _iterate_strings(table_paths, "text")} if has_texts else {}
    if context_names:
        replacements |= dict.fromkeys(context_names, published_texts.get)
        context_texts = {text for name in context_names for text in _iterate_strings(table_paths, name)}
        removed_count = len(context_texts - published_texts.keys())
        if removed_count:
            logger.warning("Texts of rows that `prepare` left out are removed from the context: %d.", removed_count)
    if kinds.get(SPEAKER) == "context" and not keep_speaker_names:
        replacements[SPEAKER] = _create_pseudonymizer("speaker {}")
        logger.warning("The names in `speaker` are replaced by numbers. --keep-speaker-names uploads them unchanged.")
    if CONTEXT_WINDOW in schema.optional:
        replace_name = replacements.get(SPEAKER, str)

        def anonymize_window(window: Any) -> Any:
            texts = list(map(published_texts.get, window["texts"]))
            names = zip(texts, window["speakers"], strict=True)
            speakers = [replace_name(name) if text and name else None for text, name in names]
            return {"texts": texts, "speakers": speakers, "index": window["index"]}

        replacements[CONTEXT_WINDOW] = anonymize_window
    return replacements


def _create_pseudonymizer(template: str) -> Replacement:
    """Return a function that numbers distinct names in the order of their first occurrence."""
    indices = count()
    pseudonyms: dict[str, str] = defaultdict(lambda: template.format(next(indices)))
    return pseudonyms.__getitem__


def _collect_media(directory: Path, schema: Schema, table_paths: Sequence[Path]) -> list[str]:
    """Return the distinct media cells, after checking that every file can be read."""
    all_cells = []
    errors: dict[str, str] = {}
    for modality in schema.modalities:
        if modality.kind in MEDIA_KINDS:
            cells = list(_iterate_strings(table_paths, modality.name))
            all_cells += cells
            errors |= find_media_errors([resolve_cell(directory, cell) for cell in cells], modality.kind)
    if errors:
        raise ValueError(
            f"Nothing was uploaded, as some media cannot be read ({len(errors):,} in all): "
            f"{' '.join(islice(errors.values(), 5))} Or run `mmseq2set prepare` again with `--skip-bad-media`."
        )
    return list(dict.fromkeys(all_cells))


def _upload_media(directory: Path, cells: Sequence[str], upload: _Upload) -> dict[str, str]:
    """Upload the files of `cells` unchanged, and return the published form of each cell."""
    published_cells = {}
    for cell in tqdm(cells, "Media", disable=None if cells else True):
        value = resolve_cell(directory, cell)
        path = parse_fragment(value).path
        # A file is named after its content, since local paths are private. The Hub allows 10,000 files per directory.
        digest = compute_file_digest(path).hex()
        name = f"media/{digest[:2]}/{digest[:32]}{path.suffix.lower()}"
        upload.add_file(name, path)
        published_cells[cell] = name + split_fragment(value)[1]
    return published_cells
