"""`mmseq2set train`."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from dataclasses import MISSING, Field, fields
from functools import reduce
from typing import get_args, get_origin

from ..training.arguments import TrainingConfig, merge_settings
from .flags import Subparsers, parse_setting


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("train", help="train a model", argument_default=SUPPRESS)
    parser.add_argument(
        "--recipe", help="a YAML file of these settings, or a built-in recipe's name; flags override it"
    )
    for option in fields(TrainingConfig):
        _add_option(parser, option)
    parser.set_defaults(run=run_command)


def _add_option(parser: ArgumentParser, option: Field[object]) -> None:
    flags = dict.fromkeys([f"--{option.name}", f"--{option.name.replace('_', '-')}"])
    help_text = option.metadata["help"]
    if option.default and option.default is not MISSING:
        help_text += f" (default: {option.default})"
    value_types = (option.type, *get_args(option.type))
    if bool in value_types:
        parser.add_argument(*flags, help=help_text, nargs="?", const=True, metavar="false")
    elif get_origin(option.type) is dict:
        parser.add_argument(
            *flags, help=help_text, nargs="+", action="extend", type=parse_setting, metavar="NAME=VALUE"
        )
    elif list[str] in value_types:
        parser.add_argument(*flags, help=help_text, nargs="+", action="extend", metavar="NAME")
    else:
        parser.add_argument(*flags, help=help_text, metavar="|".join(option.metadata["choices"] or ["VALUE"]))


def run_command(options: Namespace) -> None:
    from ..training.trainer import train

    settings = dict(vars(options))
    for name in settings.keys() & {"model", "encoders"}:
        assignments = settings[name]
        settings[name] = reduce(merge_settings, assignments)
        if settings[name] != reduce(merge_settings, reversed(assignments)):
            raise ValueError(f"--{name} gives one setting two values: {', '.join(map(str, assignments))}. Keep one.")
    train(**settings)
