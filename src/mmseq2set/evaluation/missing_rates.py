"""Chooses the modalities to drop for the scores against the missing rate.

The missing rate is the fraction of the split's inputs that are dropped, where an input is one modality of one row.
"""

import numpy as np

RATE_STEP_COUNT = 10  # the rates are multiples of its inverse


def sample_dropped_inputs(is_present: np.ndarray) -> list[np.ndarray]:
    """Drop random inputs at increasing rates, up to the rate that leaves each row one. The seed is fixed.

    Args:
        is_present: `[rows, modalities]` booleans.

    Returns:
        A `[rows, modalities]` mask of the dropped inputs for each rate, starting with 0. Each contains the previous
        one. The list is empty if no row has two modalities.
    """
    generator = np.random.default_rng(0)
    retained_modalities = np.where(is_present, generator.random(is_present.shape), -1).argmax(1)
    is_droppable = is_present & (np.arange(is_present.shape[1]) != retained_modalities[:, None])
    drop_order = generator.permutation(np.flatnonzero(is_droppable))
    if not len(drop_order):
        return []
    drop_counts = np.linspace(0, is_present.sum(), RATE_STEP_COUNT + 1).round().clip(max=len(drop_order))
    masks = []
    for drop_count in np.unique(drop_counts).astype(int):
        is_dropped = np.zeros(is_present.shape, bool)
        is_dropped.flat[drop_order[:drop_count]] = True
        masks.append(is_dropped)
    return masks
