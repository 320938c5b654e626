"""The MMS2S paper's comparison at a size that a CPU can train: modalities, ablations and baselines.

`mosi_aligned.py` and `mosei_faces.py` run it on their data. Unlike in `mms2s_tables.py`, the ablations have the size of
the default network, and every system stops early, is calibrated and has its decision rule fitted on validation.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from experiments import Experiment, create_parser

import mmseq2set

BASELINES = ("gmfn", "raven", "ac", "lsan", "drs2s", "misa", "mmin", "mult")
REFERENCE_SYSTEM = "full"


def build_systems(modality_names: Sequence[str]) -> dict[str, dict]:
    """Return each system's arguments of `train`, by its name."""
    # Like the paper and the baselines, the ablations train without modality dropout.
    network = {"strategy": "network", "modality_dropout": 0}
    return {
        REFERENCE_SYSTEM: network,
        **{f"only-{name}": network | {"modalities": [name]} for name in modality_names},
        "without-modality-attention": network | {"model": {"fusion": "concatenation"}},
        "without-set-decoder": network | {"decoder": "sigmoid"},
        **{recipe: {"recipe": recipe} for recipe in ("default", *BASELINES, "paper")},
    }


def parse_options(
    description: str | None, data_help: str, modality_names: Sequence[str], arguments: Sequence[str] | None
) -> argparse.Namespace:
    """Parse the options of `create_parser`, and those that select systems and a split."""
    names = list(build_systems(modality_names))
    parser = create_parser(description, data_help)
    parser.add_argument(
        "--systems",
        nargs="+",
        choices=names,
        default=names,
        metavar="NAME",
        help=f"each is tested against the first (default: {' '.join(names)})",
    )
    parser.add_argument("--split", choices=("validation", "test"), default="test", help="(default: test)")
    return parser.parse_args(arguments)


def run_comparison(options: argparse.Namespace, title: str, dataset_directory: Path, metrics: Sequence[str]) -> None:
    """Train the systems of `options`, and write their table under the name of the split."""
    modalities = mmseq2set.open_dataset(dataset_directory).schema.modalities
    available_systems = build_systems([modality.name for modality in modalities])
    systems = {name: available_systems[name] for name in options.systems}
    experiment = Experiment.from_options(options)
    experiment.run_table(options.split, title, dataset_directory, systems, scores=metrics, split=options.split)
