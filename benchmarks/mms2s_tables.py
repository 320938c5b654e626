"""Tables 1 to 4 of the MMS2S paper (Zhang et al. 2020), on prepared CMU-MOSEI features.

    python benchmarks/mms2s_tables.py mosei --output runs/mms2s [--tables 1 2 3 4] [--seeds 3] [--jobs 1]

Run the same command again to resume.
"""

from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import quote

import numpy as np
import pandas as pd
from count_tables import write_count_table
from datasets import ClassLabel, List
from experiments import Experiment, create_parser, run_script

import mmseq2set
from mmseq2set.data.dataset import PreparedData, get_row_ids, get_targets
from mmseq2set.data.schema import SPLITS
from mmseq2set.training.arguments import read_recipe

METRICS = ("jaccard", "hamming_loss", "micro_f1", "precision", "recall")
NEURAL_BASELINES = ("AC", "LSAN", "DRS2S", "GMFN", "RAVEN", "MulT")
# The settings of the `paper` recipe that every neural system shares. A baseline keeps its own optimizer.
PROTOCOL_SETTINGS = (
    "num_train_epochs",
    "eval_strategy",
    "early_stopping_patience",
    "metric_for_best_model",
    "decision_metric",
    "calibrate",
    "averaging_epochs",
)
LABEL_ORDER_SEEDS = (1, 2)
TITLES = {1: "Dataset statistics", 2: "Approaches and ablations", 3: "Random label orders", 4: "Single modalities"}


def count_labels(dataset: PreparedData) -> pd.Series:
    """Count the rows of all splits by their number of labels, and by label."""
    labels = dataset.schema.labels
    positive = np.vstack([get_targets(dataset.split(split), len(labels)) == 1 for split in SPLITS])
    counts = {f"labels: {size}": count for size, count in enumerate(np.bincount(positive.sum(1)))}
    return pd.Series(counts | dict(zip(labels, positive.sum(0), strict=True)), name="rows")


def shuffle_label_order(dataset: PreparedData, seed: int) -> PreparedData:
    """Return the same rows, with the labels numbered and listed in a random order."""
    order = np.random.default_rng(seed).permutation(len(dataset.schema.labels))
    names = [dataset.schema.labels[old_id] for old_id in order]
    new_ids = order.argsort().tolist()
    splits = {}
    for split, rows in dataset.splits.items():
        column = [sorted(new_ids[old_id] for old_id in label_ids) for label_ids in rows["labels"]]
        feature = List(ClassLabel(names=names))
        splits[split] = rows.remove_columns("labels").add_column("labels", column, feature=feature)
    return replace(dataset, schema=replace(dataset.schema, labels=names), splits=splits)


def predict_classical_baselines(dataset: PreparedData, seed_count: int) -> dict[str, list[pd.DataFrame]]:
    """Return each classical baseline's test predictions, one table for each seed."""
    from classical_baselines import BASELINES, BaselineTrainer

    trainer = BaselineTrainer(dataset)
    label_names = np.array(dataset.schema.labels)
    row_ids = get_row_ids(dataset.split("test"))
    tables = {}
    for name in BASELINES:
        seeds = [1] if name == "BR" else range(1, seed_count + 1)  # binary relevance is deterministic
        runs = [trainer.predict_test_split(name, seed) for seed in seeds]
        tables[name] = [
            pd.DataFrame({"id": row_ids, "labels": [label_names[row].tolist() for row in sets]}) for sets in runs
        ]
    return tables


def build_system(directory: str, recipe: str = "paper", **settings) -> dict:
    """Return the arguments of `train` for `recipe` under the paper's protocol."""
    protocol = {name: value for name, value in read_recipe("paper").items() if name in PROTOCOL_SETTINGS}
    return {"output_dir": directory, "recipe": recipe} | protocol | settings


def run_approaches_table(experiment: Experiment, source: str, dataset: PreparedData) -> None:
    systems = {
        "MMS2S": build_system("mms2s"),
        "MMS2S w/o M": build_system("without-m", model={"fusion": "concatenation"}),
        "MMS2S w/o L": build_system("without-l", decoder="sigmoid"),
    }
    systems |= {name: build_system(name.lower(), name.lower()) for name in NEURAL_BASELINES}
    baselines = predict_classical_baselines(dataset, experiment.seed_count)
    experiment.run_table("table2", f"Table 2: {TITLES[2]}", source, systems, scores=METRICS, others=baselines)


def run_label_order_tables(experiment: Experiment, source: str, dataset: PreparedData) -> None:
    """Write one table for each model, so that each is tested against its own default label order."""
    mms2s = {"MMS2S": build_system("mms2s")}
    drs2s = {"DRS2S": build_system("drs2s", "drs2s")}
    for seed in LABEL_ORDER_SEEDS:
        shuffled = shuffle_label_order(dataset, seed)
        mms2s[f"MMS2S, order {seed}"] = build_system(f"order-{seed}", dataset=shuffled)
        drs2s[f"DRS2S, order {seed}"] = build_system(
            f"drs2s-order-{seed}", "drs2s", dataset=shuffled, model={"head_options": {"by_frequency": False}}
        )
    experiment.run_table("table3", f"Table 3: {TITLES[3]}", source, mms2s | drs2s, scores=METRICS)
    experiment.run_table("table3-drs2s", f"Table 3: {TITLES[3]}, DRS2S", source, drs2s, scores=METRICS)


def run_modalities_table(experiment: Experiment, source: str, dataset: PreparedData) -> None:
    systems = {"MMS2S": build_system("mms2s")}
    for modality in dataset.schema.modalities:
        directory = f"only-{quote(modality.name, '')}"
        systems[f"SMS2S, {modality.name}"] = build_system(directory, modalities=[modality.name])
    experiment.run_table("table4", f"Table 4: {TITLES[4]}", source, systems, scores=METRICS)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--tables", type=int, nargs="+", choices=TITLES, default=list(TITLES))
    options = parser.parse_args(arguments)
    experiment = Experiment.from_options(options)
    dataset = mmseq2set.open_dataset(options.data)
    if 1 in options.tables:
        write_count_table(experiment, "table1", f"Table 1: {TITLES[1]}", count_labels(dataset))
    for table, run_table in ((2, run_approaches_table), (3, run_label_order_tables), (4, run_modalities_table)):
        if table in options.tables:
            run_table(experiment, options.data, dataset)


if __name__ == "__main__":
    run_script(main)
