"""`mmseq2set compare`."""

import json
from argparse import Namespace
from pathlib import Path

from .evaluate import add_scoring_arguments, get_scoring_options
from .flags import Subparsers


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "compare",
        help="compare systems by their mean scores over seeds, with paired t-tests",
        usage="%(prog)s DATASET --system NAME RUN [RUN ...] [--system NAME RUN [RUN ...]] [options]",
    )
    parser.add_argument(
        "--system",
        action="append",
        nargs="+",
        required=True,
        metavar=("NAME", "RUN"),
        help="a name, then a model or prediction file for each seed; every system is tested against the first",
    )
    add_scoring_arguments(parser)
    parser.set_defaults(run=run_command)


def run_command(options: Namespace) -> None:
    from ..evaluation.comparison import compare
    from ..evaluation.formatting import build_comparison_tables, format_tables

    systems = {}
    for name, *runs in options.system:
        if name in systems:
            raise ValueError(f"Two systems have the name {name!r}. Give each --system a unique name.")
        if Path(name).is_file() or Path(name, "config.json").is_file():
            raise ValueError(f"{name} is a run, but a name is expected there. Write --system NAME RUN [RUN ...].")
        systems[name] = runs
    result = compare(systems, **get_scoring_options(options))
    print(json.dumps(result, allow_nan=False) if options.json else format_tables(build_comparison_tables(result)))
