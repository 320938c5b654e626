"""`mmseq2set average`."""

from argparse import Namespace

from .flags import Subparsers


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("average", help="create an ensemble that averages the probabilities of several runs")
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="directories or Hub ids, with the same labels and encoders"
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty directory")
    parser.set_defaults(run=run_command)


def run_command(options: Namespace) -> None:
    from ..training.ensembling import average

    ensemble = average(options.runs, options.output)
    print(f"Wrote the average of {len(ensemble.config.members or ())} runs to {options.output}.")
