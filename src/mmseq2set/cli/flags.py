"""The argument parser, and the flags and value types that several commands share."""

import argparse
from typing import Any

import yaml

from ..training.arguments import expand_dotted_key

type Subparsers = argparse._SubParsersAction[CommandParser]


class CommandParser(argparse.ArgumentParser):
    """A parser that rejects two values for a single-value flag, where `argparse` would keep the last one."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _StoreOnceAction)


class _StoreOnceAction(argparse.Action):
    last_namespace: argparse.Namespace | None = None

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if namespace is self.last_namespace and getattr(namespace, self.dest) != values:
            first_value = getattr(namespace, self.dest)
            raise argparse.ArgumentError(self, f"is given twice, but takes one value; got {first_value} and {values}.")
        self.last_namespace = namespace
        setattr(namespace, self.dest, values)


def add_decision_rule_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the mutually exclusive flags that override a model's decision rule."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--decision", metavar="RULE", help="a decision rule to use instead of the model's own")
    group.add_argument(
        "--recall", type=float, metavar="0.9", help="predict sets that contain this fraction of a row's true labels"
    )
    group.add_argument("--threshold", type=float, metavar="0.2", help="predict the labels above this probability")


def parse_setting(text: str) -> dict[str, Any]:
    """Parse `a.b=1` as `{"a": {"b": 1}}`."""
    return expand_dotted_key(*_parse_assignment(text, "{}"))


def parse_setting_values(text: str) -> tuple[str, list[Any]]:
    """Parse `a.b=1,2` as `("a.b", [1, 2])`."""
    return _parse_assignment(text, "[{}]")


def _parse_assignment(text: str, yaml_template: str) -> tuple[str, Any]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    if value.rstrip().endswith(":"):  # YAML would read text.prefix="query: " as a mapping
        return name, value
    try:
        return name, yaml.safe_load(yaml_template.format(value))
    except yaml.YAMLError:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE: the value is not valid YAML") from None
