"""`mmseq2set inspect`."""

import argparse

from .flags import Subparsers
from .prepare_table import add_reader_arguments, get_read_options


def add_parser(subparsers: Subparsers) -> None:
    summary = "report what a file or directory is, what it holds, what is missing and which command comes next"
    parser = subparsers.add_parser("inspect", help=summary, description=f"{summary.capitalize()}.")
    parser.add_argument("source", nargs="+", metavar="SOURCE", help="files, directories or archives")
    add_reader_arguments(parser)
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> None:
    from ..data.inspection import inspect_source

    print(inspect_source(arguments.source, get_read_options(arguments)))
