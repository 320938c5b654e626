"""`mmseq2set audit`."""

from argparse import Namespace
from pathlib import Path

from ..utils.files import check_output_path
from .flags import Subparsers

PREVIEW_ROW_COUNT = 10
PREVIEW_TEXT_LENGTH = 60
ENCODER_SETTINGS = ("text_encoder", "audio_encoder", "image_encoder", "video_encoder")


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("audit", help="list the rows whose labels are most likely wrong")
    parser.add_argument("dataset", help="a prepared directory, or a Hub id")
    parser.add_argument(
        "--output", type=Path, metavar="PATH", help="a .csv, .xlsx or .jsonl file (default: DATASET-audit.csv)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing output file")
    parser.add_argument("--split", default=(), metavar="A,B", help="the splits to fit on and to list (default: all)")
    parser.add_argument("--dataset_config", "--dataset-config", metavar="NAME", help="one of the data set's configs")
    parser.add_argument(
        "--skip-bad-media", "--skip_bad_media", action="store_true", help="treat unreadable media files as absent"
    )
    for name in ENCODER_SETTINGS:
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}", metavar="MODEL", help="as in `train`")
    parser.set_defaults(run=run_command)


def run_command(options: Namespace) -> None:
    from ..data.tables.writing import check_table_suffix, write_table
    from ..evaluation.formatting import ReportTable, format_tables
    from ..training.label_audit import audit

    output_path = options.output or Path(f"{Path(options.dataset).resolve().name}-audit.csv")
    check_table_suffix(output_path)
    check_output_path(output_path, overwrite=options.overwrite)
    settings = {name: getattr(options, name) for name in ("dataset_config", "skip_bad_media", *ENCODER_SETTINGS)}
    rows = audit(options.dataset, options.split, **settings)
    write_table(output_path, rows, overwrite=options.overwrite)

    has_text = any("text" in row for row in rows[:PREVIEW_ROW_COUNT])
    preview = [["id", "suspicion", "labels", "suggested", "text" if has_text else ""]]
    for row in rows[:PREVIEW_ROW_COUNT]:
        label_cells = [", ".join(row[name]) or "(no label)" for name in ("labels", "suggested")]
        text = str(row.get("text") or "")[:PREVIEW_TEXT_LENGTH]
        preview.append([row["id"], f"{row['suspicion']:.2f}", *label_cells, text])
    note = f"{output_path} has all {len(rows):,} rows, by decreasing suspicion."
    print(format_tables([ReportTable("Most likely label errors", preview, [note])]))
