"""`mmseq2set prepare KIND`, with the kinds `mosei` and `mine`. The kind `table` has a module of its own."""

import argparse

from . import prepare_table
from .flags import Subparsers


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("prepare", help="turn a table, CMU-MOSEI or MINE into a data set")
    kind_parsers = parser.add_subparsers(required=True, metavar="KIND")
    prepare_table.add_parser(kind_parsers)
    _add_mosei_parser(kind_parsers)
    _add_mine_parser(kind_parsers)
    for kind_parser in kind_parsers.choices.values():
        kind_parser.add_argument("--skip-bad-media", action="store_true", help="treat unreadable media files as absent")


def _add_source_arguments(parser: argparse.ArgumentParser, default_output: str) -> None:
    parser.add_argument("source", nargs="+", metavar="SOURCE", help="files, directories or archives")
    parser.add_argument(
        "--output", default=default_output, metavar="DIR", help="the directory to write (default: %(default)s)"
    )


def _add_mosei_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "mosei",
        help="CMU-MOSEI: the SDK's .csd files, a published pickle, or raw clips",
        description="Prepare CMU-MOSEI from the SDK's .csd files, a published pickle, or raw clips.",
    )
    _add_source_arguments(parser, "mosei")
    add = parser.add_argument
    add("--labels", metavar="FILE", help="CMU_MOSEI_Labels.csd, if SOURCE lacks it")
    add("--folds", metavar="FILE", help="the SDK's fold file, JSON or a table (default: downloaded when needed)")
    add("--unaligned", dest="aligned", action="store_false", help="keep every frame of .csd files, not word means")
    add(
        "--emotion-order",
        type=lambda text: text.split(","),
        metavar="NAME,...",
        help="the emotion in each column (default: inferred from the counts in the test split)",
    )
    add("--workers", type=int, metavar="N", help="processes that align .csd files (default: up to 4)")
    parser.set_defaults(run=_run_mosei)


def _add_mine_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "mine",
        help="MINE: its labels with the released features or the raw posts",
        description="Prepare MINE from its labels and the released features or the raw posts.",
    )
    _add_source_arguments(parser, "mine")
    add = parser.add_argument
    add("--label-names", metavar="paper|FILE", help="the paper's table order (unverified), or a JSON file of names")
    add("--id-map", metavar="FILE", help="each id's post, for raw posts and for features keyed by post name")
    add("--raw", action="store_true", help="use the raw posts even if SOURCE holds features")
    for name, default in (("id", "id"), ("intention", "goal"), ("emotion", "emotion")):
        add(f"--{name}-column", default=default, metavar="COL", help=f"the column with the {name} (default: {default})")
    parser.set_defaults(run=_run_mine)


def _run_mosei(options: argparse.Namespace) -> None:
    from ..data.mosei import prepare_mosei

    prepare_mosei(**vars(options))


def _run_mine(options: argparse.Namespace) -> None:
    from ..data.mine import prepare_mine

    prepare_mine(**vars(options))
