"""The card of a prepared data set.

Its YAML front matter lists the Parquet files and holds the schema, so replacing the card commits a new version.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml
from huggingface_hub.repocard import RepoCard

from ..utils.formatting import escape_markdown
from .schema import FORMAT_VERSION, Schema

CARD_FILE_NAME = "README.md"
DEFAULT_CONFIG = "default"

_DESCRIPTION_PREFIX = "mmseq2set schema: "
_OPTIONAL_COLUMN_DESCRIPTIONS = {
    "unrated": "`unrated` lists the labels that nobody rated for the row. They are neither present nor absent.",
    "shares": "`shares` holds, for each label, the fraction of the raters who chose it.",
    "group": "Rows with the same `group`, such as those of one speaker, are not independent.",
    "context_window": "`context_window` holds the turns around a row, which a fine-tuned encoder reads with it.",
}
# The list of notes follows the table of counts and the sentences on single-label groups, in every format.
_NOTES_PATTERN = re.compile(r"(\|\n\n(?:Each row has exactly one .*\n\n)*)((?:- .*\n)+)\n?")


@dataclass
class CardMetadata:
    """The front matter of a card.

    Attributes:
        schemas: The schema of each config.
        data_files: The Parquet files by config and split, relative to the data set's directory.
    """

    schemas: dict[str, Schema]
    data_files: dict[str, dict[str, list[str]]]

    @property
    def schema(self) -> Schema:
        return self.schemas[DEFAULT_CONFIG]

    @property
    def file_names(self) -> list[str]:
        return [name for splits in self.data_files.values() for names in splits.values() for name in names]


def read_card_metadata(directory: Path) -> CardMetadata | None:
    """Return the front matter of the card in `directory`, or None if `directory` is not a prepared data set.

    Raises:
        ValueError: If the card is ours, but is damaged or has a newer format.
    """
    path = directory / CARD_FILE_NAME
    if not path.is_file() or b"mmseq2set:" not in path.read_bytes():
        return None
    try:
        front_matter = RepoCard(path.read_text("utf-8-sig")).data.to_dict()
        if "mmseq2set" not in front_matter:
            return None
        version = front_matter["mmseq2set"]["format_version"]
        if version <= FORMAT_VERSION:
            data_files = {
                config["config_name"]: {entry["split"]: entry["path"] for entry in config["data_files"]}
                for config in front_matter["configs"]
            }
            schemas = front_matter["mmseq2set"]["schemas"]
            config_names = dict.fromkeys([DEFAULT_CONFIG, *data_files])
            return CardMetadata({name: Schema.from_dict(schemas[name]) for name in config_names}, data_files)
    except yaml.YAMLError as error:
        raise ValueError(f"The front matter of {path} is not valid YAML: {error}") from None
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"The front matter of {path} is damaged ({error!r:.200}). Restore it, or prepare into a new directory."
        ) from None
    raise ValueError(f"{directory} has data format {version}, newer than this release reads. Upgrade mmseq2set.")


def render_card(metadata: CardMetadata, count_table: str, notes: Sequence[str]) -> str:
    """Return the text of a card.

    Args:
        metadata: The content of the front matter.
        count_table: A Markdown table of row counts.
        notes: Sentences on how the data was prepared, as plain text.
    """
    # `load_dataset` keys its cache on `configs`, not on file contents, so the file names hold a content hash.
    configs = [
        {"config_name": name, "data_files": [{"split": split, "path": paths} for split, paths in splits.items()]}
        | ({"default": True} if name == DEFAULT_CONFIG else {})
        for name, splits in metadata.data_files.items()
    ]
    schemas = {name: schema.to_dict() for name, schema in metadata.schemas.items()}
    front_matter = {
        "task_ids": ["multi-label-classification"],
        "tags": ["mmseq2set"],
        "configs": configs,
        "dataset_info": [
            {"config_name": name, "description": _DESCRIPTION_PREFIX + json.dumps(schema)}
            for name, schema in schemas.items()
        ],
        "mmseq2set": {"format_version": FORMAT_VERSION, "schemas": schemas},
    }
    schema = metadata.schema
    paragraphs = [
        f"---\n{yaml.safe_dump(front_matter, sort_keys=False)}---",
        "# A label-set data set",
        "Prepared by mmseq2set. Each row has an `id`, a set of `labels` and a column for each modality, which is "
        "`None` where the modality is absent.",
        *(_OPTIONAL_COLUMN_DESCRIPTIONS[name] for name in schema.optional),
        count_table,
        *(f"Each row has exactly one label of the group {escape_markdown(name)}." for name in schema.groups),
        "\n".join(f"- {escape_markdown(note)}" for note in notes),
        schema.credit,
    ]
    if not schema.redistributable:
        paragraphs.append("The source grants no right to redistribute these rows. Keep them private.")
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def replace_data_files(card: str, new_names: Mapping[str, Sequence[str]]) -> str:
    """Return `card` in the current format, with each Parquet file replaced by those that `new_names` lists for it."""
    repo_card = RepoCard(card)
    for config in repo_card.data["configs"]:
        for entry in config["data_files"]:
            entry["path"] = [new_name for name in entry["path"] for new_name in new_names[name]]
    repo_card.data["mmseq2set"]["format_version"] = FORMAT_VERSION
    return repo_card.content


def parse_description(description: str) -> list[Schema]:
    """Return the schemas in a `Dataset.info.description`: one, or several after `concatenate_datasets`.

    `load_dataset` copies the description from the card's `dataset_info`, and `filter`, `map` and `save_to_disk` keep
    it. That is how a `Dataset` carries what its column types cannot express, such as single-label groups.
    """
    return [
        Schema.from_dict(json.loads(line.removeprefix(_DESCRIPTION_PREFIX)))
        for line in description.splitlines()
        if line.startswith(_DESCRIPTION_PREFIX)
    ]


def remove_notes(card: str, schema: Schema) -> str:
    """Return `card` without the notes of `render_card`, which may name private columns and files."""
    match = _NOTES_PATTERN.search(card)
    if match and match[2].strip() not in schema.credit:
        card = card[: match.end(1)] + card[match.end() :]
    return re.sub(r"(?m)^- Columns not used.*\n?", "", card)  # a card that was edited by hand
