"""Creates the random splits that a source lacks. A split follows from a hash, so it is stable as rows are added."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from itertools import compress

# A unit's hash lies in [0, 1). These ranges are held out, and the remainder is train.
HELD_OUT_RANGES = {"test": (0.0, 0.1), "validation": (0.1, 0.2)}


def complete_splits(
    source_splits: Sequence[str | None],
    units: Sequence[str],
    seed: int,
    notes: list[str],
    row_mask: Sequence[bool] | None = None,
) -> list[str]:
    """Add a test split if the source has no splits, and a validation split if it has none.

    Args:
        source_splits: The split that the source gives each row. All are None if it has no splits.
        units: Rows with the same unit stay in one split. See `duplicates.get_split_units`.
        seed: The seed of the hash.
        notes: Receives sentences for the data set's card.
        row_mask: Which rows will be written. The others do not count towards a split.

    Returns:
        Each row's split.

    Raises:
        ValueError: If there are fewer units than splits.
    """
    splits = [split or "train" for split in source_splits]
    rows = list(zip(units, splits, strict=True))
    if row_mask is not None:
        rows = list(compress(rows, row_mask))
    unit_sizes = Counter(unit for unit, split in rows if split == "train")
    if not unit_sizes:
        notes.append("The source has no train split, so this data set is for evaluation. --resplit creates all three.")
        return splits
    if any(split == "validation" for _, split in rows):
        return splits

    missing_splits = ["test", "validation"] if source_splits[0] is None else ["validation"]
    if len(unit_sizes) <= len(missing_splits):
        raise ValueError(
            f"Creating {' and '.join(missing_splits)} needs at least {len(missing_splits) + 1} different rows or "
            f"groups, and there are {len(unit_sizes)}, since duplicates and the groups that share one stay together. "
            "Add rows, choose another --group, or state the splits in a column."
        )
    notes.append(
        f"The source has no {' or '.join(missing_splits)} split, so about a tenth was drawn for it with seed {seed}."
    )
    unit_splits = _assign_units(unit_sizes, missing_splits, seed, notes)
    return [
        unit_splits.get(unit, split) if split == "train" else split for unit, split in zip(units, splits, strict=True)
    ]


def count_train_overlap(splits: Sequence[str], duplicate_keys: Sequence[str], groups: Sequence[str]) -> int:
    """Return the number of validation and test rows that have a duplicate, or a row of their group, in train."""
    row_keys = [{duplicate_key, group} - {""} for duplicate_key, group in zip(duplicate_keys, groups, strict=True)]
    rows = list(zip(splits, row_keys, strict=True))
    train_keys = {key for split, keys in rows if split == "train" for key in keys}
    return sum(split != "train" and not train_keys.isdisjoint(keys) for split, keys in rows)


def _assign_units(unit_sizes: Counter[str], held_out_splits: list[str], seed: int, notes: list[str]) -> dict[str, str]:
    """Return the split of each unit, such that no split is empty."""
    largest_size, largest_unit = max((size, unit) for unit, size in unit_sizes.items())
    max_fraction = 0.5 if len(unit_sizes) < 20 else 0.25
    pinned_units = []  # holding out a dominant unit would leave too few train rows
    if largest_size > max_fraction * unit_sizes.total():
        pinned_units.append(largest_unit)
        notes.append(f"One group, or several that share duplicates, has {largest_size:,} rows. It stays in train.")

    members: dict[str, list[str]] = {split: [] for split in ("train", *held_out_splits)}
    for value, unit in sorted((_hash_unit(unit, seed), unit) for unit in unit_sizes if unit not in pinned_units):
        matches = (name for name in held_out_splits if HELD_OUT_RANGES[name][0] <= value < HELD_OUT_RANGES[name][1])
        members[next(matches, "train")].append(unit)

    def count_units(split: str) -> int:
        return len(members[split]) + (len(pinned_units) if split == "train" else 0)

    for split, split_units in members.items():
        if not count_units(split):
            # Test and validation take from each other, or else from opposite ends of train's hash range. A row that
            # stayed in train is then not taken when the table grows.
            donor = next(name for name in reversed(members) if count_units(name) > 1)
            split_units.append(members[donor].pop(0 if split == "test" else -1))
            notes.append(
                f"The random split left {split} empty, so it took a row or group from {donor}. More rows may undo that."
            )
    members["train"] += pinned_units
    return {unit: split for split, split_units in members.items() for unit in split_units}


def _hash_unit(unit: str, seed: int) -> float:
    digest = hashlib.sha256(f"{seed} {unit}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48
