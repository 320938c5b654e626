"""`mmseq2set prepare table`, and the flags of every command that reads a table."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from .flags import Subparsers

if TYPE_CHECKING:
    from ..data.tables.reading import ReadOptions

DESCRIPTION = """Convert your own table to a data set. Refer to a column by its name or its position: positions count
from 1, or from 0 if one of them is 0. Label and input columns that are unambiguous need no flag."""


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "table",
        help="your own CSV, TSV, JSON Lines, Parquet or xlsx, or a Hub data set",
        description=DESCRIPTION,
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a table, a directory with a table for each split, or a Hub id")
    add("--output", required=True, metavar="DIR", help="the directory to write")
    add("--credit", metavar="TEXT", help="who made the data; data set and model cards repeat it")
    add("--id", metavar="COL", help="the rows' ids (default: the column id, else the row index)")
    add("--config", metavar="NAME", help="the config of a Hub data set")
    add_reader_arguments(parser)
    _add_label_arguments(parser)
    _add_input_arguments(parser)
    _add_split_arguments(parser)
    parser.set_defaults(run=run_command)


def add_reader_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `get_read_options` reads."""
    add = parser.add_argument_group("reading tables").add_argument
    add("--encoding", metavar="NAME", help="the encoding of text files, such as cp1252 (default: UTF-8)")
    add("--header", action=argparse.BooleanOptionalAction, help="whether a row names the columns (default: detected)")
    add("--header-rows", type=int, metavar="N", help="the first N rows are the header, as in survey exports")
    add("--sheet", metavar="NAME", help="the worksheet to read, if a workbook has several tables")


def get_read_options(arguments: argparse.Namespace) -> "ReadOptions":
    """Return the values of the flags that `add_reader_arguments` adds."""
    from ..data.tables.reading import ReadOptions

    return ReadOptions(arguments.encoding, arguments.header, arguments.header_rows, arguments.sheet)


def run_command(arguments: argparse.Namespace) -> None:
    from ..data.tables import prepare_table

    options = vars(arguments).copy()
    options["rename"] = _parse_renames(options.get("rename", ()))
    options["features"] = _parse_features(options.get("features", ()))
    prepare_table(**options)


def _add_label_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("labels").add_argument
    add_repeatable = partial(add, action="append")
    add_repeatable("--labels", metavar="COL,...", help="0/1 or intensity columns, or one column of label names or ids")
    add_repeatable("--one-of", metavar="COL", help="a column with exactly one label a row; repeatable")
    add_repeatable("--sign-of", metavar="COL", help="a column of numbers, as negative, neutral or positive")
    add("--label-names", metavar="FILE|A,B,...", help="the names of ids 0, 1, ... (default: labels.txt beside SOURCE)")
    add("--label-descriptions", metavar="FILE", help="a table with the columns label and description, for few rows")
    add("--label-threshold", type=float, metavar="X", help="an intensity above this means present (default: 0)")
    add("--label-separator", metavar="TEXT", help="the separator between the labels in a cell (default: , ; or |)")
    add("--blank-labels", choices=("none", "unknown"), help="whether a blank means no such label, or not rated")
    add("--soft-labels", action="store_true", help="keep ratings from 0 to 1, and train on them")
    add_repeatable("--rename", metavar="OLD=NEW", help="rename or merge a label; OLD= drops it; repeatable")


def _add_input_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("inputs").add_argument
    add_repeatable = partial(add, action="append")
    add_repeatable("--text", metavar="COL,...", help="texts; several columns are joined")
    add("--audio", metavar="COL", help="paths of audio files, relative to the table, or a template: 'clips/{id}.wav'")
    add_repeatable("--image", metavar="COL,...", help="paths of images")
    add("--video", metavar="COL", help="paths of videos, whose audio track is the audio unless --audio is given")
    add("--no-video-audio", dest="video_audio", action="store_false", help="do not use the videos' audio tracks")
    add_repeatable("--features", metavar="NAME=GLOB", help="numeric columns, or an .npy or .npz file; repeatable")
    add("--key", metavar="COL", help="the column that joins rows to the vectors of an .npz file")
    add("--context", type=int, metavar="N", help="add the texts of N neighbours on each side")
    add_repeatable("--conversation", metavar="COL,...", help="the conversation or video that neighbours share")
    add("--order", metavar="COL", help="a row's position or time in its conversation (default: the row order)")
    add("--past-only", action="store_true", help="use only the neighbours before a row, as in live use")
    add("--speaker", metavar="COL", help="who speaks; with --context, also which neighbours are the same person")


def _add_split_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("splits").add_argument
    add("--split-column", metavar="COL", help="train, validation or test for each row (default: the column split)")
    add("--group", action="append", metavar="COL,...", help="a speaker or video whose rows stay in one random split")
    add("--resplit", action="store_true", help="replace the source's splits by random ones")
    add("--seed", type=int, metavar="N", help="the seed of random splits (default: 0)")


def _parse_renames(specs: Sequence[str]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for spec in specs:
        old_name, _, new_name = (part.strip() for part in spec.rpartition("="))
        if not old_name or renames.setdefault(old_name, new_name) != new_name:
            raise ValueError(f"--rename {spec!r} needs the form OLD=NEW or OLD=, and each OLD only once.")
    return renames


def _parse_features(specs: Sequence[str]) -> dict[str, str]:
    features = {}
    for spec in specs:
        name, _, columns = (part.strip() for part in spec.partition("="))
        if not name or not columns or name in features:
            raise ValueError(f"--features {spec!r} needs a name of its own and columns, as in --features 'face=AU*'.")
        features[name] = columns
    return features
