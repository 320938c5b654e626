"""Readers of the public corpora. Each returns a table with `split`, `labels`, and `text` or `audio` or both.

Files are located by name at any depth, so a directory may be the download as it unpacks. The speaker, sentence and
emotion of a clip are parsed from its file name.
"""

import csv
import re
import zlib
from pathlib import Path

import pandas as pd

VOICE_LABELS = ["anger", "disgust", "fear", "joy", "neutral", "sadness"]
XED_LABELS = ["anger", "anticipation", "disgust", "fear", "joy", "sadness", "surprise", "trust", "neutral"]
XED_LANGUAGES = {"ar": "Arabic", "cn": "Chinese", "de": "German", "es": "Spanish", "fr": "French", "ru": "Russian"}

CREMA_EMOTIONS = dict(zip(["ANG", "DIS", "FEA", "HAP", "NEU", "SAD"], VOICE_LABELS, strict=True))
CREMA_SENTENCES = {
    "DFA": "Don't forget a jacket.",
    "IEO": "It's eleven o'clock.",
    "IOM": "I'm on my way to the meeting.",
    "ITH": "I think I have a doctor's appointment.",
    "ITS": "I think I've seen this before.",
    "IWL": "I would like a new alarm clock.",
    "IWW": "I wonder what this is about.",
    "MTI": "Maybe tomorrow it will be cold.",
    "TAI": "The airplane is almost full.",
    "TIE": "That is exactly what happened.",
    "TSI": "The surface is slick.",
    "WSI": "We'll stop in a couple of minutes.",
}
# The test actors are the first of HiCMAE's five folds.
CREMA_SPLITS = dict.fromkeys(range(1001, 1019), "test") | dict.fromkeys(range(1019, 1036, 2), "validation")

EMODB_EMOTIONS = dict(zip("WEAFNT", VOICE_LABELS, strict=True))  # its boredom is none of the starter's labels
EMODB_SENTENCES = {
    "a01": "Der Lappen liegt auf dem Eisschrank.",
    "a02": "Das will sie am Mittwoch abgeben.",
    "a04": "Heute abend könnte ich es ihm sagen.",
    "a05": "Das schwarze Stück Papier befindet sich da oben neben dem Holzstück.",
    "a07": "In sieben Stunden wird es soweit sein.",
    "b01": "Was sind denn das für Tüten, die da unter dem Tisch stehen?",
    "b02": "Sie haben es gerade hochgetragen und jetzt gehen sie wieder runter.",
    "b03": "An den Wochenenden bin ich jetzt immer nach Hause gefahren und habe Agnes besucht.",
    "b09": "Ich will das eben wegbringen und dann mit Karl was trinken gehen.",
    "b10": "Die wird auf dem Platz sein, wo wir sie immer hinlegen.",
}
EMODB_SPLITS = {15: "test", 16: "test"}  # a man and a woman


def read_goemotions_labels(directory: Path) -> list[str]:
    return find_file(directory, "emotions.txt", "labels.txt").read_text("utf-8").split()


def read_goemotions(directory: Path) -> pd.DataFrame:
    labels = read_goemotions_labels(directory)
    rows = []
    for split, file_name in {"train": "train.tsv", "validation": "dev.tsv", "test": "test.tsv"}.items():
        for text, label_ids, _ in _read_tsv(find_file(directory, file_name)):
            rows.append((split, text, [labels[int(label_id)] for label_id in label_ids.split(",")]))
    return pd.DataFrame(rows, columns=["split", "text", "labels"])


def read_xed(directory: Path) -> pd.DataFrame:
    """Read the subtitles, with the additional column `language`.

    English lines are split by checksum. Finnish, which was annotated independently, is test data. The other languages
    are translations of the English lines, and their `split` is missing until `align_translations` assigns it.
    """
    file_names = {"English": "en-annotated.tsv", "Finnish": "fi-annotated.tsv"}
    file_names |= {language: f"{code}-projections.tsv" for code, language in XED_LANGUAGES.items()}
    rows = []
    for language, file_name in file_names.items():
        for text, label_ids in _read_tsv(find_file(directory, file_name)):
            if "\n" in text:  # an unbalanced quotation mark merged several lines
                continue
            labels = {XED_LABELS[int(label_id) - 1] for label_id in label_ids.split(",")}
            rows.append((language, text, sorted(labels)))
    rows += [("English", cells[1], ["neutral"]) for cells in _read_tsv(find_file(directory, "neu_en.txt"))]

    subtitles = pd.DataFrame(rows, columns=["language", "text", "labels"])
    subtitles["text"] = subtitles["text"].map(_detokenize_text)
    has_letters = [any(map(str.isalpha, text)) for text in subtitles["text"]]
    subtitles = subtitles[has_letters].drop_duplicates(["language", "text"])
    subtitles["split"] = list(map(_get_xed_split, subtitles["language"], subtitles["text"]))
    return subtitles.reset_index(drop=True)


def read_crema_d(directory: Path) -> pd.DataFrame:
    """Read the clips, labelled with the emotion that the actor was asked for."""
    pattern = r"(?P<speaker>\d{4})_(?P<sentence>[A-Z]{3})_(?P<emotion>[A-Z]{3})_[A-Z]+"
    return read_clips(directory, pattern, CREMA_SPLITS, CREMA_SENTENCES, CREMA_EMOTIONS)


def read_crema_d_votes(directory: Path) -> pd.DataFrame:
    """Return, indexed by clip name, the fraction of the audio-only raters who chose each of `VOICE_LABELS`."""
    path = find_file(directory, "tabulatedVotes.csv", "clips.csv")
    if path.name == "clips.csv":
        return pd.read_csv(path, index_col="id")[VOICE_LABELS]
    votes = pd.read_csv(path, index_col=0)
    votes = votes[votes.index < 200_000].set_index("fileName")  # higher ids are ratings with video
    vote_fractions = votes[["A", "D", "F", "H", "N", "S"]].div(votes["numResponses"], axis=0)
    return vote_fractions.set_axis(VOICE_LABELS, axis=1)


def read_emodb(directory: Path) -> pd.DataFrame:
    pattern = r"(?P<speaker>\d\d)(?P<sentence>[ab]\d\d)(?P<emotion>[A-Z])[a-z]"
    return read_clips(directory, pattern, EMODB_SPLITS, EMODB_SENTENCES, EMODB_EMOTIONS)


def read_clips(
    directory: Path, pattern: str, splits: dict[int, str], sentences: dict[str, str], emotions: dict[str, str]
) -> pd.DataFrame:
    """Return the table of the WAV or Ogg files in `directory`, with the additional column `speaker`.

    Args:
        directory: The unpacked download.
        pattern: A regular expression for a file's stem, with the groups `speaker`, `sentence` and `emotion`.
        splits: The split by speaker id. Other speakers are in `train`.
        sentences: The text by sentence code.
        emotions: The label by emotion code. Clips with other codes are skipped.

    Raises:
        ValueError: If no file matches `pattern`.
    """
    paths = {path.stem: path for suffix in ("ogg", "wav") for path in directory.resolve().rglob(f"*.{suffix}")}
    rows = []
    for stem, path in sorted(paths.items()):
        match = re.fullmatch(pattern, stem)
        if match and match["emotion"] in emotions:
            speaker_id = int(match["speaker"])
            split = splits.get(speaker_id, "train")
            rows.append((split, speaker_id, sentences[match["sentence"]], str(path), [emotions[match["emotion"]]]))
    if not rows:
        raise ValueError(f"{directory} contains none of its corpus's WAV files. Unpack the download into it.")
    return pd.DataFrame(rows, columns=["split", "speaker", "text", "audio", "labels"])


def find_file(directory: Path, *file_names: str) -> Path:
    """Return the least deeply nested file in `directory` that has one of `file_names`."""
    paths = [path for file_name in file_names for path in directory.rglob(file_name)]
    if not paths:
        raise ValueError(f"{directory} does not contain {file_names[0]}. Unpack the download into it.")
    return min(paths, key=lambda path: len(path.parts))


def _read_tsv(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter="\t"))


def _detokenize_text(text: str) -> str:
    return re.sub(r" +(?=[,.!?])", "", text).strip(" -")


def _get_xed_split(language: str, text: str) -> str | None:
    if language == "English":
        return {0: "test", 1: "validation"}.get(zlib.crc32(text.encode()) % 10, "train")
    return "test" if language == "Finnish" else None
