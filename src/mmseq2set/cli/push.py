"""`mmseq2set push`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .flags import Subparsers

_CARD_OPTIONS = ("evaluate", "license")
_MODEL_OPTIONS = (*_CARD_OPTIONS, "card", "allow_training_data_exposure")
_DATASET_OPTIONS = ("original_media", "keep_speaker_names", "redistribution_permitted")


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("push", help="publish a model or a prepared data set on the Hub")
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a training run's directory, or a prepared data set")
    add("repo", metavar="REPO", nargs="?", help="NAME or OWNER/NAME (default: the directory's name)")
    add("--public", action="store_true", help="create a public repo, or push to an existing one")
    add("--overwrite", action="store_true", help="replace another model, data set or hand-written card in the repo")

    add = parser.add_argument_group("a model").add_argument
    add("--evaluate", metavar="DATASET", help="add the model's scores on this data set to its card")
    add("--split", default="test", help="the split to score (default: test)")
    add("--dataset_config", "--dataset-config", metavar="NAME", help="one of that data set's configs")
    add("--license", metavar="ID", help="one of the Hub's licence ids, such as apache-2.0")
    add("--card", type=Path, metavar="FILE", help="a card of your own, instead of the rendered one")
    add(
        "--allow-training-data-exposure",
        action="store_true",
        help="with --public, publish a linear probe although its weights can reveal which rows it was trained on",
    )

    add = parser.add_argument_group("a data set").add_argument
    add(
        "--original-media",
        "--original_media",
        action="store_true",
        help="upload media files unchanged and with their metadata, not only the parts that the rows use",
    )
    add("--keep-speaker-names", action="store_true", help="upload speakers' names instead of numbers")
    add(
        "--redistribution-permitted",
        action="store_true",
        help="with --public, state that the authors of MINE or CMU-MOSEI have permitted you to publish their data",
    )
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> None:
    from ..data.card import read_card_metadata

    repo_id = options.repo or Path(options.source).resolve().name
    if read_card_metadata(Path(options.source)):
        _push_dataset(options, repo_id)
    else:
        _push_model(options, repo_id)


def _reject_options(options: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    for name in names:
        if getattr(options, name):
            raise ValueError(f"--{name.replace('_', '-')} {reason}. Leave it out.")


def _push_dataset(options: argparse.Namespace, repo_id: str) -> None:
    _reject_options(options, _MODEL_OPTIONS, f"is for a model, and {options.source} is a data set")

    from ..hub.data import push_dataset

    dataset_options = {name: getattr(options, name) for name in _DATASET_OPTIONS}
    push_dataset(options.source, repo_id, private=not options.public, overwrite=options.overwrite, **dataset_options)


def _push_model(options: argparse.Namespace, repo_id: str) -> None:
    _reject_options(options, _DATASET_OPTIONS, f"is for a prepared data set, and {options.source} is not one")
    card = None
    if options.card:
        _reject_options(options, _CARD_OPTIONS, "adds to the rendered card, which --card replaces")
        card = options.card.read_text("utf-8-sig")

    from ..evaluation.report import evaluate
    from ..hub.models import push_model

    scores = None
    if options.evaluate:
        dataset = Path(options.evaluate)
        report = evaluate(
            options.source, options.evaluate, options.split, dataset_config=options.dataset_config, brief=True
        )
        # The card holds no local path.
        scores = {options.split: report | {"dataset": dataset.resolve().name if dataset.exists() else options.evaluate}}
    push_model(
        options.source,
        repo_id,
        private=not options.public,
        scores=scores,
        license=options.license,
        card=card,
        overwrite=options.overwrite,
        allow_training_data_exposure=options.allow_training_data_exposure,
    )
