"""The data sets of a run: their joint schema, and what the checkpoint records about them."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..data.dataset import DatasetSource, PreparedData, open_dataset
from ..data.generated import GENERATED_SCHEMA
from ..data.schema import Modality, Schema, merge_families
from ..features.dataset import EncodedDataset
from ..media.recordings import get_duration
from ..model.configuration_mms2s import MMS2SConfig

UNNAMED_DATASET = "data"
DURATION_SAMPLE_SIZE = 32


def open_sources(sources: Iterable[DatasetSource], dataset_config: str | None) -> dict[str, PreparedData]:
    """Open each data set, under a unique name that contains no local path."""
    datasets: dict[str, PreparedData] = {}
    for source in sources:
        data = open_dataset(source, dataset_config)
        base_name = get_public_name(source) if isinstance(source, str | Path) else data.name or UNNAMED_DATASET
        candidates = itertools.chain([base_name], (f"{base_name}-{suffix}" for suffix in itertools.count(2)))
        datasets[next(name for name in candidates if name not in datasets)] = data
    return datasets


def get_public_name(source: str | Path) -> str:
    """Return the last component of a local path, or a Hub id unchanged."""
    return Path(source).resolve().name if Path(source).exists() else str(source)


def merge_schemas(sources: Mapping[str, PreparedData]) -> Schema:
    """Return the schema of a model for all `sources`, in which labels and modalities are matched by name.

    Raises:
        ValueError: If two data sets have a modality of the same name and a different kind or size.
    """
    schemas = [data.schema for data in sources.values()]
    if len(schemas) == 1:
        return schemas[0]
    modalities: dict[str, Modality] = {}
    for name, data in sources.items():
        for modality in data.schema.modalities:
            expected = modalities.setdefault(modality.name, modality)
            if (expected.kind, expected.size) != (modality.kind, modality.size):
                raise ValueError(
                    f"{name} holds {modality.name} as {_describe_modality(modality)}, and an earlier data set as "
                    f"{_describe_modality(expected)}. Prepare one of them with another name for it, or omit it."
                )
    labels = list(dict.fromkeys(label for schema in schemas for label in schema.labels))
    groups = _merge_label_groups(schemas, labels)
    return Schema(labels, list(modalities.values()), groups, families=merge_families(schemas, labels))


def _describe_modality(modality: Modality) -> str:
    return f"features of width {modality.size}" if modality.kind == "features" else f"raw {modality.kind}"


def _merge_label_groups(schemas: list[Schema], labels: list[str]) -> dict[str, list[str]]:
    """Merge the single-label groups that share a label, and keep those that are single-label in every data set."""
    merged_groups: list[tuple[str, set[str]]] = []
    for schema in schemas:
        for name, members in schema.groups.items():
            overlapping = [group for group in merged_groups if not group[1].isdisjoint(members)]
            merged_groups = [group for group in merged_groups if group not in overlapping]
            merged_name = overlapping[0][0] if overlapping else name
            merged_groups.append((merged_name, set(members).union(*(group[1] for group in overlapping))))

    groups: dict[str, list[str]] = {}
    for name, merged_members in merged_groups:
        if all(_is_single_label(merged_members.intersection(schema.labels), schema) for schema in schemas):
            unique_name = f"{name}-{len(groups) + 1}" if name in groups else name
            groups[unique_name] = [label for label in labels if label in merged_members]
    return groups


def _is_single_label(labels: set[str], schema: Schema) -> bool:
    return not labels or labels in map(set, schema.groups.values())


def get_dataset_label_groups(sources: Mapping[str, PreparedData], config: MMS2SConfig) -> dict[str, list[list[int]]]:
    """Return, as label ids, each data set's single-label groups that `merge_schemas` has merged or dropped."""
    if len(sources) == 1:
        return {name: [] for name in sources}
    return {
        name: [
            [config.labels.index(label) for label in group]
            for group in data.schema.groups.values()
            if group not in config.label_groups.values()
        ]
        for name, data in sources.items()
    }


def describe_data(
    sources: Mapping[str, PreparedData],
    train_datasets: Mapping[str, EncodedDataset],
    held_out_datasets: Mapping[str, EncodedDataset],
) -> dict[str, object]:
    """Return the data's part of the run record. It contains no row and no local path."""
    credits = dict.fromkeys(data.schema.credit for data in sources.values() if data.schema.credit)
    return {
        "dataset": " + ".join(sources),
        "credit": "\n\n".join(credits),
        "generated": all(data.schema is GENERATED_SCHEMA for data in sources.values()),
        "rows": {
            "train": sum(len(train_datasets[name]) for name in sources),
            "validation": sum(len(held_out_datasets[name]) for name in sources),
        },
        "support": np.sum([(train_datasets[name].labels == 1).sum(0) for name in sources], 0).tolist(),
    }


def describe_ancestors(parent_name: str, parent_config: MMS2SConfig) -> list[dict[str, object]]:
    """Return a record of the checkpoint that a run starts from, followed by those of its own ancestors."""
    run = parent_config.run or {}
    parent_record: dict[str, object] = {
        key: run[key] for key in ("dataset", "credit", "generated", "rows") if key in run
    }
    return [{"name": parent_name, **parent_record}, *run.get("parents", [])]


def measure_longest_recording(data: PreparedData, splits: Sequence[str], dataset: EncodedDataset) -> float:
    """Return the seconds of the longest audio or video value in `dataset`, which encodes `splits`, or 0 for none.

    Only the files with the longest feature sequences are opened.
    """
    durations = [0.0]
    for modality in data.schema.modalities:
        if modality.kind not in ("audio", "video") or modality.name not in dataset.columns:
            continue
        paths = [path for split in splits for path in data.split(split).select_columns(modality.name)[:][modality.name]]
        lengths = dataset.columns[modality.name].lengths
        for row_index in np.argsort(-lengths, kind="stable")[:DURATION_SAMPLE_SIZE]:
            if lengths[row_index]:
                durations.append(get_duration(str(data.directory / paths[row_index])))
    return max(durations)
