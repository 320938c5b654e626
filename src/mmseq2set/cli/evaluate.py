"""`mmseq2set evaluate`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from .flags import Subparsers, add_decision_rule_arguments

SCORING_OPTIONS = ("dataset", "split", "dataset_config", "decision", "recall", "threshold", "resamples")


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("evaluate", help="score a model or a prediction file on a split")
    parser.add_argument("model", help="a training run's directory, a Hub id, or a prediction file")
    add_scoring_arguments(parser)
    detail = parser.add_mutually_exclusive_group()
    detail.add_argument("--brief", action="store_true", help="compute only the overall scores, in one pass")
    detail.add_argument("--html", metavar="FILE.html", help="also write the report as a page with plots")
    parser.add_argument(
        "--withhold",
        action="extend",
        nargs="*",
        metavar="A,B",
        help="the modalities to drop in each further pass (default: each modality in turn)",
    )
    parser.add_argument(
        "--errors", metavar="FILE", help="write the misclassified rows, the worst first, as .csv, .xlsx or .jsonl"
    )
    parser.add_argument("--figures", metavar="DIR", help="write each of the report's plots as a file in this directory")
    parser.add_argument(
        "--figure-format", choices=("pdf", "png", "svg"), default="pdf", help="the format of --figures (default: pdf)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the files of --errors, --html and --figures")
    parser.set_defaults(run=run_command)


def add_scoring_arguments(parser: ArgumentParser) -> None:
    """Add the arguments that `evaluate` and `compare` share."""
    parser.add_argument("dataset", help="a prepared dataset's directory or Hub id")
    parser.add_argument("--split", default="test", help="the split to score, or `all` (default: test)")
    parser.add_argument("--dataset_config", "--dataset-config", metavar="NAME", help="one of the dataset's configs")
    add_decision_rule_arguments(parser)
    parser.add_argument(
        "--resamples", type=int, metavar="N", help="bootstrap resamples, or 0 for no intervals (default: 1000)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def get_scoring_options(options: Namespace) -> dict[str, Any]:
    """Return the keyword arguments for the flags of `add_scoring_arguments` that have a value."""
    return {name: getattr(options, name) for name in SCORING_OPTIONS if getattr(options, name) is not None}


def run_command(options: Namespace) -> None:
    from ..evaluation.formatting import build_report_tables, format_tables
    from ..evaluation.report import evaluate

    if options.html:  # a missing extra or an invalid path should fail before the evaluation
        from ..evaluation.html_report import check_html_path, write_html_report

        check_html_path(options.html, overwrite=options.overwrite)
    report = evaluate(
        options.model,
        brief=options.brief,
        withhold=options.withhold,
        errors=options.errors,
        figures=options.figures,
        figure_format=options.figure_format,
        overwrite=options.overwrite,
        **get_scoring_options(options),
    )
    if options.html:
        title = f"{Path(options.model).resolve().name} on {Path(options.dataset).resolve().name}"
        write_html_report(report, options.html, title, overwrite=options.overwrite)
    print(json.dumps(report, allow_nan=False) if options.json else format_tables(build_report_tables(report)))
