r"""Default training against the baselines on several data sets, with equal tuning budgets and trained to convergence.

    python benchmarks/equal_budget.py meld-face:weighted_f1 ravdess:exact_match mosei-faces/data:micro_f1 \
        mosi/data:exact_match --output DIR [--systems network mult ac] [--seeds 3]

Each argument is a prepared data set and its score. `default` has no settings, and so is not tuned. Every other system
keeps the better of two learning rates on validation; `network` is the default network. All have the same features and
batch size, and stop early by the same rule. Run the same command again to resume.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from experiments import run_script
from sequence_comparison import BASELINES

import mmseq2set
from mmseq2set.benchmarking.trials import escape_file_name
from mmseq2set.training.arguments import read_recipe
from mmseq2set.utils.files import write_atomically

TUNED_SYSTEMS = {"network": "default", **{name: name for name in BASELINES}}
LEARNING_RATES = [0.0005, 0.002]
# The step limit is never the reason to stop. It replaces the number of epochs that a baseline's recipe has.
SHARED_SETTINGS = {"per_device_train_batch_size": 64, "max_steps": 100_000}


def compare_systems(dataset: str, metric: str, options: argparse.Namespace) -> dict[str, str]:
    """Train every system on `dataset`. Return each one's score, and its difference from that of `default`."""
    directory = options.output / escape_file_name(dataset)
    arguments = {"seeds": options.seeds, "scores": [metric], "split": options.split, "jobs": options.jobs}
    default_result = mmseq2set.benchmark(dataset, ["default"], directory, name="default", **arguments)
    tuned_result = mmseq2set.benchmark(
        dataset,
        {name: TUNED_SYSTEMS[name] for name in options.systems},
        directory,
        settings=SHARED_SETTINGS | (read_recipe(options.settings) if options.settings else {}),
        tune={"learning_rate": LEARNING_RATES},
        name="tuned",
        **arguments,
    )
    runs = default_result["runs"] | tuned_result["runs"]
    comparison = mmseq2set.compare({name: run["folders"] for name, run in runs.items()}, dataset, options.split)
    cells = {}
    for name, scores in comparison["systems"].items():
        summary = scores[metric]
        cells[name] = f"{summary['mean']:.3f}"
        if "difference" in summary:
            low, high = summary["interval"]
            cells[name] += f", {summary['difference']:+.3f} [{low:+.3f}, {high:+.3f}]"
    return cells


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="+", metavar="DATASET:SCORE")
    parser.add_argument("--output", type=Path, required=True, help="the directory for runs and results")
    parser.add_argument("--systems", nargs="+", choices=TUNED_SYSTEMS, default=list(TUNED_SYSTEMS))
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="(default: 3)")
    parser.add_argument("--split", choices=("validation", "test"), default="test", help="(default: test)")
    parser.add_argument("--settings", metavar="FILE.yaml", help="further training settings of the tuned systems")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="runs to train in parallel (default: 1)")
    options = parser.parse_args(arguments)
    for argument in options.datasets:
        if ":" not in argument:
            parser.error(f"expected DATASET:SCORE, such as {argument}:micro_f1; got {argument}")

    columns = {}
    for argument in options.datasets:
        dataset, _, metric = argument.rpartition(":")
        columns[argument] = compare_systems(dataset, metric, options)
    table = pd.DataFrame(columns).to_markdown(disable_numparse=True)
    text = f"Scores on {options.split}, and the difference from default with its 95% interval.\n\n{table}\n"
    with write_atomically(options.output / "equal_budget.md", overwrite=True) as temporary_path:
        temporary_path.write_text(text, "utf-8")
    print(text)


if __name__ == "__main__":
    run_script(main)
