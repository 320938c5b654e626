"""`mmseq2set summarize`."""

import logging
from argparse import Namespace
from pathlib import Path

from ..utils.files import check_not_an_input
from ..utils.formatting import replace_control_characters
from .flags import Subparsers

logger = logging.getLogger(__name__)


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("summarize", help="report how often each label is predicted, by group and period")
    parser.add_argument("predictions", type=Path, metavar="PREDICTIONS", help="a file that `predict --output` wrote")
    parser.add_argument(
        "--by",
        action="append",
        default=[],
        metavar="COLUMN",
        help="a column to group by, or COLUMN:day, :week, :month, :quarter or :year for dates; it can be repeated",
    )
    parser.add_argument("--family", metavar="NAME", help="include only one family of labels, such as emotion")
    parser.add_argument(
        "--label", action="append", default=[], dest="labels", metavar="NAME", help="include only these labels"
    )
    parser.add_argument(
        "--unit",
        choices=("rows", "seconds"),
        help="count each input once, or the seconds of utterances (default: seconds if every row is an utterance)",
    )

    add_argument = parser.add_argument_group("output").add_argument
    add_argument("--output", type=Path, metavar="PATH", help="write .csv, .xlsx or .html (default: print a table)")
    add_argument("--overwrite", action="store_true", help="replace an existing --output")
    add_argument("--title", help="the report's heading (default: the file's name)")
    add_argument(
        "--examples",
        type=int,
        default=3,
        dest="example_count",
        metavar="N",
        help="rows to quote for each label; 0 keeps all texts out of the report (default: 3)",
    )

    add_argument = parser.add_argument_group("reading predictions").add_argument
    add_argument("--text-column", "--text_column", metavar="NAME", help="the column to quote (default: inferred)")
    add_argument(
        "--date-order",
        "--date_order",
        choices=("dmy", "mdy", "ymd"),
        help="the order in dates such as 01/02/2024 (default: inferred)",
    )
    add_argument(
        "--time-zone",
        "--time_zone",
        metavar="NAME",
        help="convert times with a UTC offset to this zone, such as UTC (default: keep the date that each shows)",
    )
    add_argument("--encoding", metavar="NAME", help="the encoding of a text file, such as cp1252 (default: UTF-8)")
    add_argument("--sheet", metavar="NAME", help="the worksheet to read, if a workbook has several tables")
    parser.set_defaults(run=run_command)


def run_command(arguments: Namespace) -> None:
    from ..summaries.summary import check_summary_path, summarize

    options = vars(arguments).copy()
    output_path = options.pop("output")
    overwrite = options.pop("overwrite")
    if output_path:
        check_not_an_input(output_path, [arguments.predictions])
        check_summary_path(output_path, overwrite=overwrite)
    summary = summarize(**options)
    for note in summary.notes:
        logger.warning(note)
    if output_path:
        summary.save(output_path, overwrite=overwrite)
        logger.info("Wrote %s.", output_path)
        return

    from tabulate import tabulate

    table = summary.table[summary.table["row_count"] > 0]
    rows = [[_format_value(value) for value in row] for row in table.itertuples(index=False, name=None)]
    print(tabulate(rows, [_format_value(name) for name in table], disable_numparse=True))


def _format_value(value: object) -> str:
    return f"{value:.3f}" if isinstance(value, float) else replace_control_characters(str(value))
