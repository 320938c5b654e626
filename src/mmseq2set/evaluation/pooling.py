"""The split `all`, which pools the rows of every split of a dataset."""

from dataclasses import replace

from ..data.dataset import PreparedData, get_row_ids

POOLED_SPLIT = "all"


def pool_splits(dataset: PreparedData) -> PreparedData:
    """Return the dataset with `POOLED_SPLIT` as its only split. If ids repeat, each gets the prefix `SPLIT/`."""
    from datasets import concatenate_datasets

    ids_by_split = {split: get_row_ids(rows) for split, rows in dataset.splits.items()}
    row_ids = [row_id for split_ids in ids_by_split.values() for row_id in split_ids]
    if len(set(row_ids)) < len(row_ids):
        row_ids = [f"{split}/{row_id}" for split, split_ids in ids_by_split.items() for row_id in split_ids]
    columns = [name for name in dataset.schema.column_names if name != "id"]
    rows = concatenate_datasets([rows.select_columns(columns) for rows in dataset.splits.values()])
    rows = rows.flatten_indices(keep_in_memory=True) if rows._indices else rows
    return replace(dataset, splits={POOLED_SPLIT: rows.add_column("id", row_ids)})
