"""Emotions on CMU-MOSEI from its transcripts alone, with the recipe `mosei_transcripts`.

    python benchmarks/mosei_transcripts.py DATA --output DIR [--seeds 3] [--recipe PATH]

DATA is a directory with a table for each split, whose columns are id, video_id, start, text and the six emotions.
Each run is saved as DIR/seed*, and its test predictions as DIR/seed*-test.jsonl. Run the same command again to resume.
"""

from collections.abc import Sequence

from experiments import Experiment, create_parser, run_script

import mmseq2set

EMOTIONS = ["happy", "sad", "anger", "surprise", "disgust", "fear"]
CREDIT = "CMU-MOSEI (Zadeh et al. 2018), labelled by its authors' raters. It states no licence: for research only."
METRICS = ("jaccard", "micro_f1", "precision", "recall", "hamming_loss", "exact_match")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = create_parser(__doc__, "a directory of CMU-MOSEI's transcripts")
    parser.add_argument("--recipe", default="mosei_transcripts", help="another recipe's name or path")
    options = parser.parse_args(arguments)
    dataset_directory = options.output / "data"
    mmseq2set.prepare_table(
        options.data,
        dataset_directory,
        text="text",
        labels=EMOTIONS,
        context=20,
        conversation="video_id",
        order="start",
        credit=CREDIT,
    )
    systems = {"mosei_transcripts": {"recipe": options.recipe, "output_dir": "."}}
    experiment = Experiment.from_options(options)
    experiment.run_table("scores", "CMU-MOSEI transcripts", dataset_directory, systems, scores=METRICS)


if __name__ == "__main__":
    run_script(main)
