"""`mmseq2set predict`, and the model arguments that it shares with `serve` and `app`."""

import json
import logging
import os
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .flags import Subparsers, add_decision_rule_arguments
from .prepare_table import add_reader_arguments

if TYPE_CHECKING:
    from ..inference.pipeline import LabelSetPipeline
    from ..inference.rows import Prediction

logger = logging.getLogger(__name__)

MEDIA_FLAGS = ("audio", "image", "video", "transcript")
PIPELINE_OPTIONS = (
    "decision",
    "recall",
    "threshold",
    "family",
    "transcribe",
    "transcriber",
    "language",
    "timeline",
    "split_channels",
)
CALL_OPTIONS = (
    "split",
    "text_column",
    "encoding",
    "header",
    "header_rows",
    "sheet",
    "skip_bad_media",
    "top_k",
    "batch_size",
)

# One row by modality, one path, or several paths.
CommandInput = dict[str, str | list[str]] | Path | list[Path]


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("predict", help="predict one input, files, a directory, a table or a data set")
    add_model_options(parser)

    add_argument = parser.add_argument_group(
        "inputs: FILEs, or any of --text, --audio, --image, --video and --transcript"
    ).add_argument
    files_argument = add_argument(
        "files",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="media files, .vtt or .srt transcripts, directories of them, tables, a .txt with a text on each line, "
        "or one prepared data set",
    )
    files_argument.required = False  # With nargs="*", argparse would not find the files after a flag.
    add_argument("--text", action="append", help="a text")
    add_argument("--audio", action="append", metavar="PATH", help="an audio file")
    add_argument("--image", action="append", metavar="PATH", help="an image; repeat it for a post with several")
    add_argument("--video", action="append", metavar="PATH", help="a video, which is also the default --audio")
    add_argument("--transcript", action="append", metavar="PATH", help="a .vtt or .srt file, alone or of the recording")
    add_argument("--split", help="the split of a prepared data set (default: test)")
    add_argument("--text-column", "--text_column", metavar="NAME", help="the table column that contains the text")
    add_argument("--skip-bad-media", "--skip_bad_media", action="store_true", help="treat unreadable files as absent")
    add_reader_arguments(parser)

    add_argument = parser.add_argument_group("output").add_argument
    add_argument("--output", type=Path, metavar="PATH", help="write .csv, .xlsx, .jsonl or .vtt; a stopped job resumes")
    add_argument("--overwrite", action="store_true", help="replace an existing --output or --figure")
    add_argument("--json", action="store_true", help="print one JSON object for each row")
    add_argument("--explain", action="store_true", help="show how each label changes without a word or a modality")
    add_argument(
        "--figure", type=Path, metavar="PATH", help="plot one input's explanation or timeline: .png, .svg, .pdf"
    )
    add_argument("--top_k", "--top-k", type=int, default=5, metavar="N", help="likeliest sets to list (default: 5)")
    add_argument("--batch_size", "--batch-size", type=int, metavar="N", help="rows to read at a time (default: 1024)")

    add_argument = parser.add_argument_group("active learning").add_argument
    add_argument("--to-label", "--to_label", type=int, metavar="N", help="list only the N rows most useful to label")
    add_argument("--labelled", metavar="DATASET", help="the prepared data set of the rows that already have labels")
    parser.set_defaults(run=run_command)


def add_model_options(parser: ArgumentParser) -> None:
    """Add the arguments that `load_pipeline` reads."""
    parser.add_argument("model", metavar="MODEL", help="a training run's directory, a Hub id, or `starter`")
    add_decision_rule_arguments(parser)
    parser.add_argument("--family", metavar="NAME", help="report only this family of labels, such as emotion")
    add_argument = parser.add_argument_group("recordings").add_argument
    add_argument("--timeline", action=BooleanOptionalAction, help="predict each utterance (default: if it is long)")
    add_argument("--split-channels", "--split_channels", action="store_true", help="read two channels as two speakers")
    add_argument("--language", help="the spoken language, such as de (default: detected for each utterance)")
    add_argument("--transcribe", action=BooleanOptionalAction, help="transcribe a missing text (default: by model)")
    add_argument("--transcriber", metavar="WHISPER", help="the Hub id or directory of another Whisper model")


def load_pipeline(arguments: Namespace, pipeline_class: type[Any] | None = None) -> Any:
    """Load the model, and return a `LabelSetPipeline`, or a `pipeline_class`, with the options of the command."""
    from ..checkpoints import load_model
    from ..inference.pipeline import LabelSetPipeline

    model = load_model(arguments.model)
    options = {name: getattr(arguments, name) for name in PIPELINE_OPTIONS}
    return (pipeline_class or LabelSetPipeline)(model, device=model.device, **options)


def run_command(arguments: Namespace) -> None:
    _pair_transcript(arguments)
    inputs = _get_inputs(arguments)
    _check_arguments(arguments, inputs)
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        _predict_inputs(arguments, inputs, load_pipeline(arguments))
        return

    from ..inference.distributed import DistributedPipeline, run_distributed_job

    run_distributed_job(
        partial(load_pipeline, arguments, DistributedPipeline), partial(_predict_inputs, arguments, inputs)
    )


def _pair_transcript(arguments: Namespace) -> None:
    """Move a single FILE to its flag in `arguments`, if it and another flag are a transcript and its recording."""
    from ..inference.rows import get_media_kind

    file_kinds = [get_media_kind(path) or "table" for path in arguments.files or ()]
    if file_kinds == ["transcript"] and (arguments.audio or arguments.video) and not arguments.transcript:
        arguments.transcript = [str(arguments.files.pop())]
    elif file_kinds in (["audio"], ["video"]) and arguments.transcript and not getattr(arguments, file_kinds[0]):
        setattr(arguments, file_kinds[0], [str(arguments.files.pop())])


def _get_inputs(arguments: Namespace) -> CommandInput:
    flag_values = {name: getattr(arguments, name) for name in ("text", *MEDIA_FLAGS) if getattr(arguments, name)}
    if bool(flag_values) == bool(arguments.files):
        raise ValueError("Give either a FILE, or one input with --text, --audio, --image and --video.")
    for name, values in flag_values.items():
        if len(values) > 1 and name != "image":
            raise ValueError(
                f"--{name} is given twice, but the flags make one input. "
                "Put several in a table, or name files without a flag."
            )
    if flag_values:
        return {name: values if name == "image" else values[0] for name, values in flag_values.items()}
    return arguments.files if len(arguments.files) > 1 else arguments.files[0]


def _check_arguments(arguments: Namespace, inputs: CommandInput) -> None:
    """Reject conflicting flags before the model is loaded."""
    if arguments.output and (arguments.json or arguments.figure):
        raise ValueError("--output cannot be combined with --json or --figure. Give only one of them.")
    if arguments.labelled and arguments.to_label is None:
        raise ValueError("--labelled goes with --to-label N. Add that, or omit it.")

    from ..inference.rows import is_single_input

    if arguments.to_label is not None and (is_single_input(inputs) or arguments.timeline or arguments.split_channels):
        raise ValueError("--to-label selects among whole rows. Give a table or a directory, and request no timeline.")
    if arguments.figure:
        from ..inference.plotting import check_figure_suffix

        check_figure_suffix(arguments.figure)
        if not is_single_input(inputs):
            raise ValueError("--figure plots one input. Give one media file, or use --text, --audio or --image.")


def _predict_inputs(arguments: Namespace, command_input: CommandInput, classify: "LabelSetPipeline") -> None:
    from ..inference.rows import is_single_input

    inputs, input_paths = _expand_inputs(arguments, command_input, classify)
    output_path = arguments.output or arguments.figure
    if output_path:
        from ..inference.outputs import check_output_file

        check_output_file(output_path, input_paths, arguments.overwrite)
    call_options = {name: getattr(arguments, name) for name in CALL_OPTIONS if getattr(arguments, name) is not None}
    call_options["explain"] = arguments.explain or bool(arguments.figure)

    if arguments.to_label is not None:
        _list_rows_to_label(arguments, classify, inputs, call_options)
    elif arguments.output:
        from ..inference.jobs import run_prediction_job

        run_prediction_job(classify, inputs, arguments.output, overwrite=arguments.overwrite, **call_options)
    elif is_single_input(inputs):
        prediction = classify(inputs, **call_options)
        _print_predictions(arguments, [prediction], is_single=True)
        if arguments.figure:
            from ..inference.plotting import write_figure

            write_figure(arguments.figure, prediction, overwrite=arguments.overwrite)
    else:
        _print_predictions(arguments, classify(inputs, **call_options), is_single=False)


def _expand_inputs(
    arguments: Namespace, inputs: CommandInput, classify: "LabelSetPipeline"
) -> tuple[object, list[Path]]:
    """Return the pipeline's input with directories expanded, and the paths of the files that it names."""
    if isinstance(inputs, dict):
        return inputs, [Path(path) for name in MEDIA_FLAGS for path in getattr(arguments, name) or []]

    from ..inference.inputs import find_input_files, is_directory_of_files
    from ..inference.rows import is_single_input

    needs_file_column = arguments.output and is_single_input(inputs)
    if isinstance(inputs, list) or is_directory_of_files(inputs) or needs_file_column:
        files = find_input_files(arguments.files, classify.model.config)
        return files, files.paths
    return inputs, arguments.files


def _list_rows_to_label(
    arguments: Namespace, classify: "LabelSetPipeline", inputs: object, call_options: dict[str, Any]
) -> None:
    from ..data.dataset import open_dataset
    from ..data.tables.writing import check_table_suffix, write_table
    from ..inference.active_learning import build_labelling_records, select_rows_to_label

    if arguments.output:
        check_table_suffix(arguments.output)
    labelled_data = open_dataset(arguments.labelled) if arguments.labelled else None
    predictions = select_rows_to_label(classify, inputs, arguments.to_label, labelled_data, **call_options)
    if not arguments.output:
        _print_predictions(arguments, predictions, is_single=False)
        return
    records = build_labelling_records(predictions, classify.model.config.labels)
    write_table(arguments.output, records, overwrite=arguments.overwrite)
    logger.info("Wrote %s rows to label to %s.", f"{len(predictions):,}", arguments.output)


def _print_predictions(arguments: Namespace, predictions: Iterable["Prediction"], *, is_single: bool) -> None:
    from ..inference.formatting import format_prediction
    from ..utils.formatting import replace_control_characters

    try:
        for prediction in predictions:
            if arguments.json:
                line = json.dumps(prediction, default=str)  # The input cells of --to-label can be dates.
            elif is_single:
                line = format_prediction(prediction)
            else:
                detailed = arguments.explain or bool(prediction.get("timeline"))
                row_id = replace_control_characters(prediction["id"])
                line = f"{row_id}\t{format_prediction(prediction, detailed=detailed)}"
            print(line, flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
