"""Emotions on CMU-MOSEI from its transcripts and Facet face features: the MMS2S paper's ablations and baselines.

    python benchmarks/mosei_faces.py DATA --output DIR [--systems full only-text only-face] [--seeds 3]

DATA is a directory with mosei/{train,valid,test}.csv, whose columns are id, video_id, text and the six emotions, and
mosei_faces/sequences.npz, in which the face of utterance id[i] is values[offsets[i]:offsets[i + 1]]. The faces are not
aligned with the words. Run the same command again to resume.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from experiments import run_script
from mosei_transcripts import CREDIT, EMOTIONS
from sequence_comparison import parse_options, run_comparison

from mmseq2set.data.schema import Modality, Schema
from mmseq2set.data.writer import Row, write_dataset

MODALITY_NAMES = ("text", "face")
SPLIT_FILE_NAMES = {"train": "train.csv", "validation": "valid.csv", "test": "test.csv"}
METRICS = ("micro_f1", "jaccard", "hamming_loss", "precision", "recall")


def iterate_rows(table_directory: Path, faces: dict[str, np.ndarray]) -> Iterator[tuple[str, Row]]:
    """Yield each utterance with its split. An emotion is present if its intensity is above 0."""
    for split, file_name in SPLIT_FILE_NAMES.items():
        table = pd.read_csv(table_directory / file_name, dtype=str, keep_default_na=False)
        is_present = table[EMOTIONS].to_numpy(float) > 0
        for utterance, label_mask in zip(table.itertuples(), is_present, strict=True):
            row = {"id": utterance.id, "labels": np.flatnonzero(label_mask).tolist(), "group": utterance.video_id}
            yield split, row | {"text": utterance.text, "face": faces.get(utterance.id)}


def prepare_dataset(source: Path, output_directory: Path) -> None:
    with np.load(source / "mosei_faces" / "sequences.npz") as archive:
        values = archive["values"]
        faces = dict(zip(archive["id"].tolist(), np.split(values, archive["offsets"][1:-1]), strict=True))
    modalities = [Modality("text", "text"), Modality("face", "features", values.shape[1])]
    schema = Schema(EMOTIONS, modalities, credit=CREDIT, redistributable=False, optional=["group"])
    write_dataset(output_directory, schema, iterate_rows(source / "mosei", faces))


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(__doc__, "a directory with mosei/ and mosei_faces/", MODALITY_NAMES, arguments)
    dataset_directory = options.output / "data"
    prepare_dataset(Path(options.data), dataset_directory)
    run_comparison(options, "CMU-MOSEI, text and face", dataset_directory, METRICS)


if __name__ == "__main__":
    run_script(main)
