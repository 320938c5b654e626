"""Joins MINE's labels to its features or raw posts, and writes the rows."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ...utils.arguments import name_arguments_in_errors
from ..duplicates import compute_file_fingerprint
from ..files import DataFile, Sources, collect_files, require_unpacked
from ..media_files import drop_bad_media
from ..schema import Schema
from ..writer import DatasetSummary, Row, check_output_directory, write_dataset
from .annotations import AnnotationColumns, Annotations, Post, read_annotations, read_label_names
from .inputs import RawPosts, ReleasedFeatures, read_id_map

logger = logging.getLogger(__name__)

PUBLISHED_COUNTS = {"posts": 20168, "text": 20044, "image": 12428, "video": 3895, "audio": 1615}
CREDIT = (
    "MINE was collected and labelled for Yang, Shi, Wang and Ye, *Uncertain Multimodal Intention and Emotion "
    "Understanding in the Wild*, CVPR 2025. It is for research only, and its posters' privacy must be respected."
)
UNVERIFIED_NAMES_NOTE = (
    "The label names are unverified: they follow the paper's table, and the authors have published no map."
)


@name_arguments_in_errors()
def prepare_mine(
    source: Sources,
    output: str | Path = "mine",
    *,
    label_names: str | Path | None = None,
    id_map: str | Path | None = None,
    raw: bool = False,
    skip_bad_media: bool = False,
    id_column: str = "id",
    intention_column: str = "goal",
    emotion_column: str = "emotion",
) -> DatasetSummary:
    """Write MINE with the configs `default` (both tasks), `intention` and `emotion`.

    >>> prepare_mine("MINE.zip")

    Args:
        source: One or more files, directories or archives.
        output: The directory to write. An earlier prepared data set there is replaced.
        label_names: "paper" for the unverified order of the paper's table, or a JSON file of names.
        id_map: A file that maps post ids to post names. Raw posts need it, and so do features keyed by post name.
        raw: Whether to use the raw posts even if `source` holds features.
        skip_bad_media: Whether to treat unreadable media files as absent, instead of raising an error.
        id_column: The label tables' column of post ids.
        intention_column: Their column of intentions.
        emotion_column: Their column of emotions.

    Returns:
        The counts of what was written.

    Raises:
        ValueError: If `source` is incomplete, ambiguous or damaged, or `output` holds other files.
    """
    check_output_directory(Path(output))
    with collect_files(source, near=Path(output)) as files:
        columns = AnnotationColumns(id_column, intention_column, emotion_column)
        annotations, store, post_names = detect_source(files, columns, label_names=label_names, id_map=id_map, raw=raw)
        logger.info("Reading %s.", store.description)
        emotions = annotations.names["emotion"]
        caveats = [UNVERIFIED_NAMES_NOTE] if label_names == "paper" else []
        schema = Schema(
            labels=[*annotations.names["intention"], *emotions],
            modalities=store.modalities,
            groups={"emotion": emotions},
            credit=" ".join([CREDIT, *caveats]),  # model cards repeat the credit, and with it the caveat
            redistributable=False,
            families=dict(annotations.names),
        )
        notes = [f"Made from {store.description}.", *store.notes, *caveats]
        if "emotion_0" in emotions:
            notes.append("The labels keep their numbers, as the authors have published no names. See --label-names.")
        private_notes: list[str] = []
        inputs: Iterable[Row | None] = (store.read_inputs(post.id, post_names[post.id]) for post in annotations.posts)
        if isinstance(store, RawPosts):
            inputs = list(inputs)
            drop_bad_media([row for row in inputs if row], skip_bad_media, notes, private_notes)
        rows = _generate_rows(annotations.posts, inputs, notes)
        return write_dataset(output, schema, rows, subsets=annotations.names, notes=notes, private_notes=private_notes)


def detect_source(
    files: Sequence[DataFile],
    columns: AnnotationColumns | None = None,
    *,
    label_names: str | Path | None = None,
    id_map: str | Path | None = None,
    raw: bool = False,
) -> tuple[Annotations, ReleasedFeatures | RawPosts, dict[str, str]]:
    """Find MINE's labels and inputs among `files`. The other arguments are those of `prepare_mine`.

    Returns:
        The annotations, the store of the inputs, and the post name of each post id.

    Raises:
        ValueError: With what is missing or ambiguous.
    """
    columns = columns or AnnotationColumns()
    label_files = [file for file in files if not (id_map and file.kind == "table" and file.path.samefile(id_map))]
    annotations = read_annotations(label_files, columns, read_label_names(label_names))
    store: ReleasedFeatures | RawPosts = ReleasedFeatures([] if raw else files)
    if not store.modalities:
        store = RawPosts(files)
        if not store.modalities:
            raise ValueError(
                "MINE's labels are here, but no posts. Add the feature files, such as text_feats_final.npy, or the "
                "raw posts, each in a directory named <topic>_<tweet id>."
            )
        require_unpacked(files)

    post_ids = [post.id for post in annotations.posts]
    if not id_map:
        post_names = {post_id: post_id for post_id in post_ids}
    elif store.names:
        post_names = read_id_map(Path(id_map), columns.id, store.names)
    else:
        raise ValueError("These features are keyed by id, not by post name. Leave out --id-map, or add --raw.")
    unmapped_ids = [post_id for post_id in post_ids if post_id not in post_names]
    if unmapped_ids:
        raise ValueError(
            f"{id_map} lacks {len(unmapped_ids):,} ids of the labels, such as {unmapped_ids[0]!r}. Add them."
        )
    if store.names and store.names.isdisjoint(post_names.values()):
        raise ValueError(
            f"The labels have ids such as {post_ids[0]!r}, but the posts have names such as {min(store.names)!r}, and "
            "the link between them is never guessed. Pass --id-map with a table of the columns `id` and `post`."
        )
    return annotations, store, post_names


def _generate_rows(posts: Sequence[Post], inputs: Iterable[Row | None], notes: list[str]) -> Iterator[tuple[str, Row]]:
    """Yield `(split, row)` for each post that has inputs, then append the statistics to `notes`."""
    counts: Counter[str] = Counter()
    posts_by_hash: dict[bytes, list[Post]] = defaultdict(list)
    missing_ids = []
    empty_count = 0
    for post, row in zip(tqdm(posts, unit="post", disable=None), inputs, strict=True):
        if row is None:
            missing_ids.append(post.id)
            continue
        present_inputs = {name: value for name, value in row.items() if value is not None}
        counts.update(["posts", *present_inputs])
        if present_inputs:
            posts_by_hash[_hash_inputs(present_inputs)].append(post)
        else:
            empty_count += 1
        yield post.split, row | {"id": post.id, "labels": post.labels}

    comparison = ", ".join(f"{name} {counts[name]:,} ({count:,})" for name, count in PUBLISHED_COUNTS.items())
    notes.append(f"Counts, with the published ones in brackets: {comparison}.")
    if missing_ids:
        examples = ", ".join(missing_ids[:3])
        notes.append(f"Left out {len(missing_ids):,} labelled posts that no file holds, such as {examples}.")
    if empty_count:
        notes.append(f"{empty_count:,} posts have no modality. They were kept, so that the splits keep their size.")
    notes.append(_describe_leakage(posts_by_hash.values()))


def _hash_inputs(inputs: Row) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for name, value in inputs.items():
        digest.update(name.encode())
        if isinstance(value, np.ndarray):
            digest.update(value.tobytes())
        elif name == "text":
            digest.update(value.encode())
        else:
            for path in value if isinstance(value, list) else [value]:
                digest.update(compute_file_fingerprint(Path(path)))
    return digest.digest()


def _describe_leakage(duplicate_groups: Iterable[list[Post]]) -> str:
    """Return a sentence on the groups of identical posts that span several splits."""
    groups = [group for group in duplicate_groups if len({post.split for post in group}) > 1]
    if not groups:
        return "No identical rows cross splits."
    train_groups = [group for group in groups if any(post.split == "train" for post in group)]
    counts = Counter(post.split for group in train_groups for post in group)
    example_ids = {post.split: post.id for post in groups[0]}
    example = " = ".join(f"{post_id} in {split}" for split, post_id in example_ids.items())
    return (
        f"{sum(map(len, groups)):,} rows are identical to a row of another split ({example}): "
        f"{counts['validation']:,} validation and {counts['test']:,} test rows also occur in train. All were kept, as "
        "in the benchmark."
    )
