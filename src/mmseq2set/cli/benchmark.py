"""`mmseq2set benchmark`."""

import logging
import shlex
from argparse import SUPPRESS, Namespace
from functools import reduce

from ..training.arguments import merge_settings
from .flags import Subparsers, parse_setting, parse_setting_values

logger = logging.getLogger(__name__)


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "benchmark",
        help="train several recipes with several seeds, and write a table of their scores",
        usage="%(prog)s DATASET [--recipes RECIPE [RECIPE ...]] --output DIR [options]",
        epilog="Run the same command again to resume an interrupted benchmark.",
        argument_default=SUPPRESS,
    )
    parser.add_argument("dataset", help="a prepared dataset's directory or Hub id")
    parser.add_argument(
        "--recipes",
        dest="systems",
        nargs="+",
        action="extend",
        metavar="RECIPE",
        help="built-in recipes or YAML files; every recipe is tested against the first (default: `default`)",
    )
    parser.add_argument(
        "--output", dest="output_dir", required=True, metavar="DIR", help="the directory for the runs and the table"
    )
    parser.add_argument("--seeds", type=int, metavar="N", help="the number of runs of each recipe (default: 3)")
    parser.add_argument(
        "--settings",
        type=parse_setting,
        nargs="+",
        action="extend",
        metavar="NAME=VALUE",
        help="training settings that override every recipe's",
    )
    parser.add_argument(
        "--tune",
        type=parse_setting_values,
        nargs="+",
        action="extend",
        metavar="NAME=A,B",
        help="values of training settings to choose from on the validation split",
    )
    parser.add_argument(
        "--scores", nargs="+", action="extend", metavar="NAME", help="the table's metrics; --tune optimizes the first"
    )
    parser.add_argument("--split", help="the split to score (default: test), or to cross-validate (default: all)")
    cross_validation = parser.add_mutually_exclusive_group()
    cross_validation.add_argument(
        "--folds", type=int, metavar="K", help="cross-validate in K folds of whole groups, and pool the predictions"
    )
    cross_validation.add_argument(
        "--leave-one-group-out",
        action="store_true",
        help="cross-validate with one fold for each group of `prepare table --group`, such as a speaker",
    )
    parser.add_argument("--dataset_config", "--dataset-config", metavar="NAME", help="one of the dataset's configs")
    parser.add_argument("--jobs", type=int, metavar="N", help="the number of runs to train in parallel (default: 1)")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace table files that were edited, or that no benchmark wrote"
    )
    parser.set_defaults(run=run_command)


def run_command(options: Namespace) -> None:
    from ..benchmarking.run import benchmark
    from ..benchmarking.tables import build_benchmark_table, build_fold_tables
    from ..evaluation.formatting import format_tables

    arguments = dict(vars(options))
    arguments.setdefault("systems", ["default"])
    tune = arguments.pop("tune", [])
    if len(dict(tune)) < len(tune):
        raise ValueError("--tune names a setting twice. List all of its values at once: learning_rate=0.001,0.003.")
    settings = reduce(merge_settings, arguments.pop("settings", [{}]))
    try:
        result = benchmark(**arguments, settings=settings, tune=dict(tune))
    except KeyboardInterrupt:
        logger.warning("Run the same command again to resume the benchmark.")
        raise
    print(format_tables([build_benchmark_table(result), *build_fold_tables(result)]))
    print(f"Wrote table.md, table.csv, table.tex and table.json in {options.output_dir}.")
    if result["by_fold"]:
        path = next(iter(result["runs"].values()))["predictions"][0]
        command = ["mmseq2set", "evaluate", path, options.dataset, "--split", result["split"]]
        if "dataset_config" in options:
            command += ["--dataset_config", options.dataset_config]
        print(f"For the full report and the figures of a run's pooled predictions: {shlex.join(command)} --figures DIR")
