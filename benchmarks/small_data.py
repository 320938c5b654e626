"""Default training on few rows of NLU++ or BRIGHTER, through `prepare_table`, `train` and `evaluate`.

    python benchmarks/small_data.py DATA banking --output DIR [--setting large] [--setfit PYTHON]
    python benchmarks/small_data.py DATA brighter --output DIR

DATA has nlupp/rows.csv and nlupp/descriptions.csv, and brighter/train.csv and brighter/test.csv. With --setfit, that
interpreter runs setfit_baseline.py on each sample of rows, with the same encoder. Training times include the encoding.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd

import mmseq2set
from mmseq2set.data.dataset import get_targets
from mmseq2set.evaluation.thresholds import fit_thresholds

METRICS = ("micro_f1", "macro_f1")
BRIGHTER_HELD_OUT_ROWS = 1000  # of its train split, which `--split train` scores


def sample_nlupp(options, seed):
    """Return train rows, test rows and arguments of `prepare_table`, as in the paper's `low` and `large` settings."""
    rows = pd.read_csv(options.data / "nlupp/rows.csv", keep_default_na=False)
    rows = rows[rows["domain"] == options.task]
    # `low` trains on one of 20 folds and tests on the others. `large` tests on two folds.
    is_train = rows["fold"] == seed if options.setting == "low" else rows["fold"] // 2 != 9 - seed
    descriptions = pd.read_csv(options.data / "nlupp/descriptions.csv")
    descriptions = descriptions[descriptions["label"].isin(rows["intents"].str.split(";").explode())]
    arguments = {"labels": "intents", "blank_labels": "none", "label_descriptions": descriptions}
    return rows.loc[is_train, ["text", "intents"]], rows.loc[~is_train, ["text", "intents"]], arguments


def sample_brighter(options, seed):
    """Return train rows, test rows and arguments of `prepare_table`."""
    train_rows = pd.read_csv(options.data / "brighter/train.csv").drop(columns="id").sample(frac=1, random_state=seed)
    if options.split == "test":
        test_rows = pd.read_csv(options.data / "brighter/test.csv").drop(columns="id")
    else:
        test_rows = train_rows[-BRIGHTER_HELD_OUT_ROWS:]
    return train_rows[: options.rows], test_rows, {"labels": list(train_rows.columns[1:])}


def run_setfit(interpreter, dataset, encoder, references):
    """Return SetFit's training time, and its scores at its default threshold and at the oracle one."""
    training_splits = [dataset.split("train"), dataset.split("validation")]
    targets = np.vstack([get_targets(rows, len(dataset.schema.labels)) for rows in training_splits])
    inputs = {
        "train_texts": [text for rows in training_splits for text in rows["text"]],
        "train_labels": targets.astype(int).tolist(),
        "test_texts": list(dataset.split("test")["text"]),
    }
    with TemporaryDirectory() as directory:
        input_path = Path(directory, "input.json")
        output_path = Path(directory, "output.json")
        input_path.write_text(json.dumps(inputs), "utf-8")
        script = Path(__file__).with_name("setfit_baseline.py")
        subprocess.run([interpreter, script, encoder, input_path, output_path], check=True)
        output = json.loads(output_path.read_text("utf-8"))
    probabilities = np.array(output["probabilities"])
    results = {}
    for prefix, threshold in (("setfit", 0.5), ("setfit_best", fit_thresholds(probabilities, references)[0])):
        scores = mmseq2set.set_scores(predictions=probabilities > threshold, references=references)
        results |= {f"{prefix}_{metric}": scores[metric] for metric in METRICS}
    return results | output["durations"]


def run_sample(options, seed):
    """Train on one sample of rows. Return the test scores, the model's own estimate, and the training time."""
    sample_rows = sample_brighter if options.task == "brighter" else sample_nlupp
    train_rows, test_rows, arguments = sample_rows(options, seed)
    directory = options.output / f"{options.task}-{seed}"
    mmseq2set.prepare_table({"train": train_rows, "test": test_rows}, directory / "data", text="text", **arguments)
    with TemporaryDirectory() as cache_directory, patch.dict(os.environ, MMSEQ2SET_CACHE=cache_directory):
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        result = mmseq2set.train(
            directory / "data",
            output_dir=directory / "run",
            overwrite_output_dir=True,
            text_encoder=options.encoder,
            strategy=options.strategy,
        )
        durations = {"seconds": time.perf_counter() - start_time, "cpu_seconds": time.process_time() - start_cpu_time}

    config = result.model.config
    dataset = mmseq2set.open_dataset(directory / "data")
    report = mmseq2set.evaluate(result.model, dataset, brief=True)
    references = get_targets(dataset.split("test"), config.num_labels)
    all_label_scores = mmseq2set.set_scores(predictions=np.ones_like(references), references=references)
    low, high = config.run.get("cross_validation", {}).get("micro_f1_interval") or (np.nan, np.nan)
    results = {metric: report[metric] for metric in (*METRICS, "calibration_error")}
    results["every_label_macro_f1"] = all_label_scores["macro_f1"]
    results |= {"estimate": result.scores.get("micro_f1", np.nan), "low": low, "high": high} | durations
    if options.setfit:
        results |= run_setfit(options.setfit, dataset, config.get_modality("text").encoder.model, references)
    return results


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("task", choices=("banking", "hotels", "brighter"))
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--setting", choices=("low", "large"), default="low", help="of NLU++")
    parser.add_argument("--rows", type=int, default=50, help="the number of training rows of BRIGHTER")
    parser.add_argument("--split", choices=("test", "train"), default="test", help="train scores unused training rows")
    parser.add_argument("--draws", type=int, nargs="+", default=range(5), help="the seeds of the samples of rows")
    parser.add_argument("--setfit", metavar="PYTHON", help="an interpreter that has SetFit")
    parser.add_argument("--encoder", help="a text encoder to use instead of the default")
    parser.add_argument("--strategy", choices=("auto", "probe", "network"), default="auto")
    options = parser.parse_args(arguments)

    results = {}
    for seed in options.draws:
        results[seed] = run_sample(options, seed)
        print(f"Sample {seed}: {results[seed]}", file=sys.stderr)
    table = pd.DataFrame(results).T
    table.loc["mean"] = table.mean()
    print(table.to_markdown(floatfmt=".3f"))


if __name__ == "__main__":
    main()
