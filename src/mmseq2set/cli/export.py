"""`mmseq2set export`."""

from argparse import Namespace
from pathlib import Path

from .flags import Subparsers


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("export", help="write a model as ONNX, to run without PyTorch")
    add_argument = parser.add_argument
    add_argument("model", metavar="MODEL", help="a training run's directory, a Hub id, or `starter`")
    add_argument("--output", type=Path, required=True, metavar="DIR", help="the directory to write")
    add_argument("--int8", action="store_true", help="quantize the weights to 8 bits, for a quarter of the size")
    add_argument("--check", metavar="DATASET", help="also compare the predictions on this data set's validation rows")
    add_argument("--overwrite", action="store_true", help="write into a directory that is not empty")
    add_argument = parser.add_argument_group("the thresholds to store instead of the model's own").add_argument
    add_argument("--decision", help="threshold, label_thresholds or majority")
    add_argument("--recall", type=float, metavar="0.9", help="the thresholds that find this fraction of true labels")
    add_argument("--threshold", type=float, metavar="0.2", help="this threshold for every label")
    parser.set_defaults(run=run_command)


def run_command(arguments: Namespace) -> None:
    from ..onnx_export import export_model

    agreement = export_model(**vars(arguments))
    row_source = "validation" if arguments.check else "generated"
    print(
        f"Wrote {arguments.output}. On {agreement.rows:,} {row_source} rows, "
        f"{agreement.same_labels:.1%} get the original's labels, "
        f"and no probability differs by more than {agreement.largest_difference:.4f}."
    )
