"""MINE's protocol (Yang et al. 2025): three seeds, selection on macro-F1, joint and separate tasks, and its baselines.

    python benchmarks/mine_protocol.py mine --output runs/mine [--seeds 3] [--jobs 1]

It first writes the tables behind Figures A and B of the supplement: the posts by intention and emotion. Run the same
command again to resume.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from count_tables import write_count_table
from experiments import Experiment, create_parser, run_script

import mmseq2set
from mmseq2set.data.dataset import PreparedData, get_targets
from mmseq2set.data.schema import SPLITS
from mmseq2set.training.arguments import read_recipe

TASKS = ("intention", "emotion")
BASELINE_LEARNING_RATES = {"MulT": 3e-5, "MISA": 3e-5, "MMIN": 1e-5}  # section F of the supplement
METRICS = ("macro_f1", "macro_precision", "macro_recall", "micro_f1", "samples_f1", "exact_match")


def count_intentions_by_emotion(intentions: PreparedData, emotions: PreparedData) -> pd.DataFrame:
    """Count the posts of all splits that have each intention (rows) and each emotion (columns)."""

    def get_indicators(dataset: PreparedData) -> np.ndarray:
        targets = [get_targets(dataset.split(split), len(dataset.schema.labels)) for split in SPLITS]
        return (np.vstack(targets) == 1).astype(int)

    counts = get_indicators(intentions).T @ get_indicators(emotions)
    return pd.DataFrame(counts, intentions.schema.labels, emotions.schema.labels)


def build_systems(task: str) -> dict[str, dict]:
    """Return each system's arguments of `train`. The baselines have the official setting and their own head."""
    official_settings = {name: value for name, value in read_recipe("mine_baseline").items() if name != "decoder"}
    systems = {
        "joint": {"output_dir": "joint", "recipe": "mine", "dataset_config": None},
        "separate": {"output_dir": task, "recipe": "mine"},
        "official setting": {"output_dir": f"{task}-official", "recipe": "mine_baseline"},
    }
    for name, learning_rate in BASELINE_LEARNING_RATES.items():
        recipe = name.lower()
        systems[name] = official_settings | {
            "output_dir": f"{task}-{recipe}",
            "recipe": recipe,
            "learning_rate": learning_rate,
        }
    return systems


def main(arguments: Sequence[str] | None = None) -> None:
    options = create_parser(__doc__).parse_args(arguments)
    experiment = Experiment.from_options(options)
    intentions, emotions = (mmseq2set.open_dataset(options.data, task) for task in TASKS)
    counts = count_intentions_by_emotion(intentions, emotions)
    totals = counts.sum(axis=1)
    write_count_table(experiment, "counts", "Posts by intention and emotion", counts.assign(total=totals))
    fractions = counts[totals > 0].div(totals[totals > 0], axis=0).round(3)
    write_count_table(experiment, "fractions", "The fraction of each intention's posts with each emotion", fractions)
    for task in TASKS:
        systems = build_systems(task)
        experiment.run_table(task, f"Task: {task}", options.data, systems, scores=METRICS, dataset_config=task)


if __name__ == "__main__":
    run_script(main)
