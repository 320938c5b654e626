"""Rebuild the model that ships with the package.

    python examples/build_starter.py DATA RUN

DATA contains the directories goemotions, xed, crema_d and emodb, each with its public download unpacked in it. The
starter's model card lists their sources. RUN is the working directory, from which an interrupted build resumes. The
synthetic voices require the program `espeak-ng`.
"""

import argparse
import json
import logging
import shutil
from pathlib import Path

import pandas as pd
import torch
from starter_data import corpora
from starter_data.clips import augment_clips, synthesize_clips
from starter_data.composition import generate_emoji_rows, generate_voice_text_rows, pair_clips_with_texts
from starter_data.tables import encode_multi_hot, predict_table, write_table
from starter_data.teachers import predict_mean_probabilities, train_teachers
from starter_data.thresholds import fit_balanced_thresholds
from starter_data.translations import align_translations
from transformers.utils import ModelOutput

import mmseq2set
from mmseq2set.evaluation.thresholds import fit_recall_thresholds

TEACHER_WEIGHT = 0.7  # in a comment's soft labels; the raters' labels have the remainder
VOTE_WEIGHT = 0.25  # of the raters' votes in a CREMA-D clip's soft labels; the acted emotion has the remainder
# The first stage's dropout makes the audio generalize to other corpora, but keeps the model from fitting its teachers.
SECOND_STAGE_ARGUMENTS = {
    "model": {"input_dropout": 0.05, "dropout": 0.0},
    "weight_decay": 0.02,
    "learning_rate": 8e-4,
    "lr_scheduler_type": "linear",
    "num_train_epochs": 6,
    "averaging_epochs": 0,
    "calibrate": False,  # its probabilities are as well calibrated as its teachers'
    "eval_strategy": "steps",
    "eval_steps": 1_000_000,  # only at the end
}
DECODER_STAGE_ARGUMENTS = {"max_steps": 300, "eval_steps": 300, "learning_rate": 5e-3, "modality_dropout": 0}

TEXT_CREDIT = (
    "[GoEmotions](https://aclanthology.org/2020.acl-main.372/) (Demszky et al. 2020, CC BY 4.0), with its raters' "
    "labels, and subtitles from [XED](https://aclanthology.org/2020.coling-main.575/) (Öhman et al. 2020, CC BY 4.0), "
    "which are model-labelled."
)
AUDIO_CREDIT = (
    "Generated rows, which join those texts with acted and synthetic voices. Contains information from "
    "[CREMA-D](https://github.com/CheyneyComputerScience/CREMA-D) (Cao et al. 2014), which is made available under the "
    "[Open Database License](https://opendatacommons.org/licenses/odbl/1.0/), and from EmoDB (Burkhardt et al. 2005, "
    "CC0)."
)


def label_comments(teachers: list[mmseq2set.MMS2SModel], comments: pd.DataFrame, labels: list[str]) -> pd.DataFrame:
    """Add `soft_labels` that mix the teachers' probabilities with the raters' labels."""
    probabilities = predict_mean_probabilities(teachers, comments["text"])
    soft_labels = TEACHER_WEIGHT * probabilities + (1 - TEACHER_WEIGHT) * encode_multi_hot(comments, labels)
    return comments.assign(soft_labels=list(soft_labels))


def label_subtitles(teachers: list[mmseq2set.MMS2SModel], subtitles: pd.DataFrame, labels: list[str]) -> pd.DataFrame:
    """Replace XED's eight broad emotions by the teachers' predictions for each subtitle's English original."""
    originals = pd.Index(subtitles["original"].unique())
    probabilities = predict_mean_probabilities(teachers, originals)[originals.get_indexer(subtitles["original"])]
    top_labels = [[labels[label_id]] for label_id in probabilities.argmax(1)]
    return subtitles.assign(labels=top_labels, soft_labels=list(probabilities))


def add_multi_hot_soft_labels(table: pd.DataFrame, labels: list[str]) -> pd.DataFrame:
    return table.assign(soft_labels=list(encode_multi_hot(table, labels)))


def label_crema_d(directory: Path, labels: list[str]) -> pd.DataFrame:
    """Return the clips, with `soft_labels` that mix the raters' votes with the acted emotion."""
    clips = corpora.read_crema_d(directory)
    votes = corpora.read_crema_d_votes(directory).loc[[Path(path).stem for path in clips["audio"]]]
    vote_fractions = votes.reindex(columns=labels, fill_value=0).to_numpy()
    soft_labels = VOTE_WEIGHT * vote_fractions + (1 - VOTE_WEIGHT) * encode_multi_hot(clips, labels)
    return clips.assign(soft_labels=list(soft_labels))


def generate_audio_rows(
    data_directory: Path, audio_directory: Path, subtitles: pd.DataFrame, texts: pd.DataFrame, labels: list[str]
) -> pd.DataFrame:
    """Return generated training rows, followed by the clips of CREMA-D's validation actors."""
    crema_clips = label_crema_d(data_directory / "crema_d", labels)
    crema_train_clips = crema_clips.query("split == 'train'")
    emodb_clips = corpora.read_emodb(data_directory / "emodb").query("split == 'train'")
    emodb_clips = add_multi_hot_soft_labels(emodb_clips, labels)
    spoken_subtitles = synthesize_clips(subtitles, audio_directory)
    monotone_clips = spoken_subtitles.assign(labels=[["neutral"]] * len(spoken_subtitles))
    monotone_clips = add_multi_hot_soft_labels(monotone_clips, labels)
    clip_tables = [
        crema_train_clips,
        augment_clips(crema_train_clips, 0, audio_directory),
        augment_clips(crema_train_clips, 1, audio_directory, dereverberate=True),
        emodb_clips,
        emodb_clips,
        *(augment_clips(emodb_clips, variant_index, audio_directory) for variant_index in range(3)),
        monotone_clips.assign(text=None),
    ]
    row_tables = [
        generate_voice_text_rows(pd.concat(clip_tables), texts, labels),
        pair_clips_with_texts(monotone_clips, spoken_subtitles, labels),
        crema_clips.query("split == 'validation'"),
    ]
    return pd.concat(row_tables)


def write_datasets(data_directory: Path, run_directory: Path, comments: pd.DataFrame, labels: list[str]) -> list[Path]:
    """Return the directories of the text, audio and emoji datasets.

    They are written only once, since a run resumes only on identical data.
    """
    directories = [run_directory / name for name in ("words", "generated-voice-rows", "generated-emoji-rows")]
    if all(directory.exists() for directory in directories):
        return directories
    teachers = train_teachers(comments, labels, run_directory / "teachers")
    train_comments = label_comments(teachers, comments.query("split == 'train'"), labels)
    validation_comments = add_multi_hot_soft_labels(comments.query("split == 'validation'"), labels)
    subtitles = align_translations(corpora.read_xed(data_directory / "xed")).query("split == 'train'")
    subtitles = label_subtitles(teachers, subtitles, labels)
    texts = pd.concat([train_comments, subtitles])
    audio_rows = generate_audio_rows(data_directory, run_directory / "sounds", subtitles, texts, labels)
    write_table(pd.concat([texts, validation_comments]), labels, directories[0], TEXT_CREDIT)
    write_table(audio_rows, labels, directories[1], AUDIO_CREDIT)
    write_table(generate_emoji_rows(train_comments, subtitles), labels, directories[2])
    return directories


def compute_distillation_loss(output: ModelOutput, labels: torch.Tensor) -> torch.Tensor:
    """Favor the marginal loss over the set decoder's, whose target sets are noisy samples of the soft labels."""
    marginal_loss = torch.nn.functional.binary_cross_entropy_with_logits(output.logits, labels, reduction="sum")
    return 0.2 * output.loss + 0.8 * marginal_loss / len(labels)


def refit_set_decoder(model: mmseq2set.MMS2SModel, dataset_directories: list[Path], output_directory: Path) -> None:
    """Fit the set decoder's output layer, which does not affect the label probabilities, on the hard label sets.

    Unlike real sets, those sampled from soft labels are often empty or combine `neutral` with an emotion.
    """
    datasets = [mmseq2set.open_dataset(directory) for directory in dataset_directories]
    for dataset in datasets:
        dataset.splits = {name: rows.remove_columns("shares") for name, rows in dataset.splits.items()}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.startswith(("head.out.", "head.prior.")))  # every run fits the prior
    result = mmseq2set.train(
        datasets, model=model, output_dir=output_directory, overwrite_output_dir=True, **DECODER_STAGE_ARGUMENTS
    )
    model.head.out.load_state_dict(result.model.head.out.state_dict())


def fit_thresholds(model: mmseq2set.MMS2SModel, comments: pd.DataFrame, clips: pd.DataFrame) -> None:
    """Set the decision thresholds and the recall thresholds of `model` from validation `comments` and `clips`."""
    config = model.config
    text_probabilities = predict_table(model, comments).probabilities
    text_references = encode_multi_hot(comments, config.labels)
    config.label_thresholds = fit_balanced_thresholds(text_probabilities, text_references)
    config.recall_thresholds = fit_recall_thresholds(text_probabilities, text_references)

    clip_references = encode_multi_hot(clips, config.labels)
    audio_thresholds = fit_recall_thresholds(predict_table(model, clips[["audio"]]).probabilities, clip_references)
    joint_thresholds = fit_recall_thresholds(predict_table(model, clips).probabilities, clip_references)
    config.recall_thresholds_by_modalities = {
        "text": config.recall_thresholds,
        "audio": audio_thresholds,
        # The clips' sentences are neutral, so the minimum preserves the recall of labels that only a text expresses.
        "text+audio": list(map(min, config.recall_thresholds, joint_thresholds)),
    }


def export_starter(model: mmseq2set.MMS2SModel, checkpoint_directory: Path, output_directory: Path) -> None:
    """Write the checkpoint without its copy of the model code, which the package already contains."""
    config = model.config
    default_config = mmseq2set.MMS2SConfig()
    # A run with `init_from` would otherwise inherit the second stage's dropout.
    config.update({name: getattr(default_config, name) for name in SECOND_STAGE_ARGUMENTS["model"]})
    config.run.pop("history", None)
    for record in (config.run, *config.run["datasets"]):
        record.pop("validation")  # scored with other thresholds
        record["generated"] = record["dataset"].startswith("generated-")
    model.save_pretrained(checkpoint_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(checkpoint_directory / "model.safetensors", output_directory / "model.safetensors")
    for file_name in ("config.json", "preprocessor_config.json"):
        settings = json.loads((checkpoint_directory / file_name).read_bytes())
        del settings["auto_map"]
        (output_directory / file_name).write_text(json.dumps(settings, indent=2) + "\n", "utf-8")


def build_starter(
    data_directory: Path, run_directory: Path, output_directory: Path, recipe: str | Path = "starter"
) -> None:
    labels = corpora.read_goemotions_labels(data_directory / "goemotions")
    comments = corpora.read_goemotions(data_directory / "goemotions")
    text_dataset, audio_dataset, emoji_dataset = write_datasets(data_directory, run_directory, comments, labels)
    first_stage_directory = run_directory / "model"
    second_stage_directory = run_directory / "second-stage"
    if not second_stage_directory.exists():
        mmseq2set.train([text_dataset, audio_dataset], recipe, resume_from_checkpoint=first_stage_directory)
    model = mmseq2set.train(
        [text_dataset, audio_dataset, emoji_dataset],
        recipe,
        loss=compute_distillation_loss,
        init_from=first_stage_directory,
        resume_from_checkpoint=second_stage_directory,
        **SECOND_STAGE_ARGUMENTS,
    ).model
    refit_set_decoder(model, [text_dataset, audio_dataset], run_directory / "last-stage")
    clips = corpora.read_crema_d(data_directory / "crema_d")
    fit_thresholds(model, comments.query("split == 'validation'"), clips.query("split == 'validation'"))
    export_starter(model, run_directory / "export", output_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, metavar="DATA")
    parser.add_argument("run_directory", type=Path, metavar="RUN")
    parser.add_argument("--output", type=Path, default=Path(mmseq2set.STARTER), help="default: the package's starter")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mmseq2set").setLevel(logging.INFO)
    build_starter(arguments.data_directory, arguments.run_directory, arguments.output)


if __name__ == "__main__":
    main()
