"""Binary sentiment on CMU-MOSI's word-aligned features: the MMS2S paper's ablations and baselines.

    python benchmarks/mosi_aligned.py DATA --output DIR [--systems full gmfn mult] [--seeds 3]

DATA is a directory with mosi.npz, which has the arrays of github.com/pliang279/MFN as SPLIT_text, SPLIT_audio and
SPLIT_video, each [rows, steps, size] and zero-padded at the front, and SPLIT_sentiment, for the splits train, valid and
test. Exact match is the binary accuracy, for which MFN (Zadeh et al. 2018) published .774. Run the same command again
to resume.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from experiments import run_script
from sequence_comparison import parse_options, run_comparison

from mmseq2set.data.schema import Modality, Schema
from mmseq2set.data.writer import Row, write_dataset

MODALITY_NAMES = ("text", "audio", "video")
LABELS = ["negative", "positive"]
SPLIT_PREFIXES = {"train": "train", "validation": "valid", "test": "test"}
CREDIT = "CMU-MOSI (Zadeh et al. 2016), labelled by its authors' raters, with the features of MFN. For research only."
METRICS = ("exact_match", "weighted_f1", "mean_recall")


def iterate_rows(arrays: dict[str, np.ndarray]) -> Iterator[tuple[str, Row]]:
    """Yield each utterance with its split, without the leading steps in which every modality is zero."""
    for split, prefix in SPLIT_PREFIXES.items():
        for row_index, sentiment in enumerate(arrays[f"{prefix}_sentiment"]):
            sequences = {name: arrays[f"{prefix}_{name}"][row_index] for name in MODALITY_NAMES}
            first_step = np.hstack(list(sequences.values())).any(1).argmax()
            row = {"id": f"{prefix}-{row_index}", "labels": [int(sentiment >= 0)]}
            yield split, row | {name: sequence[first_step:] for name, sequence in sequences.items()}


def prepare_dataset(source: Path, output_directory: Path) -> None:
    with np.load(source / "mosi.npz") as archive:
        arrays = dict(archive)
    modalities = [Modality(name, "features", arrays[f"train_{name}"].shape[2]) for name in MODALITY_NAMES]
    schema = Schema(LABELS, modalities, {"sentiment": LABELS}, credit=CREDIT, redistributable=False)
    write_dataset(output_directory, schema, iterate_rows(arrays))


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(__doc__, "a directory with mosi.npz", MODALITY_NAMES, arguments)
    dataset_directory = options.output / "data"
    prepare_dataset(Path(options.data), dataset_directory)
    run_comparison(options, "CMU-MOSI", dataset_directory, METRICS)


if __name__ == "__main__":
    run_script(main)
