"""Generated rows that pair a text with a voice or with emoji.

The actors say only neutral sentences, so a model trained on their clips alone would ignore the text whenever audio is
present. Each clip is therefore also paired with an unrelated text, and the row gets the labels of both.
"""

import unicodedata

import numpy as np
import pandas as pd

from .tables import is_neutral

MAX_NEUTRAL_PROBABILITY = 0.6  # the teachers seldom give even a plain statement more than this


def generate_voice_text_rows(clips: pd.DataFrame, texts: pd.DataFrame, labels: list[str]) -> pd.DataFrame:
    """Return each clip once with a random row of `texts`, and once with its transcript or without a text.

    Both tables have `labels` and `soft_labels`. Neutral clips are paired twice, since most speech is calmer than acted
    speech.
    """
    rng = np.random.default_rng(0)
    oversampled_clips = pd.concat([clips, clips[is_neutral(clips)]])
    text_indices = rng.integers(len(texts), size=len(oversampled_clips))
    paired_rows = pair_clips_with_texts(oversampled_clips, texts.iloc[text_indices], labels)
    transcript_rows = clips.assign(text=clips["text"].where(rng.random(len(clips)) < 0.5))
    return pd.concat([paired_rows, transcript_rows], ignore_index=True)


def pair_clips_with_texts(clips: pd.DataFrame, texts: pd.DataFrame, labels: list[str]) -> pd.DataFrame:
    """Pair the tables row by row. A pair has the emotions of either member, and is neutral only if both are."""
    audio_probabilities = np.stack(clips["soft_labels"])
    text_probabilities = np.stack(texts["soft_labels"])
    neutral_id = labels.index("neutral")
    soft_labels = 1 - (1 - audio_probabilities) * (1 - text_probabilities)
    text_neutrality = (text_probabilities[:, neutral_id] / MAX_NEUTRAL_PROBABILITY).clip(max=1)
    soft_labels[:, neutral_id] = audio_probabilities[:, neutral_id] * text_neutrality
    label_sets = [
        sorted({*audio_labels, *text_labels} - {"neutral"}) or ["neutral"]
        for audio_labels, text_labels in zip(clips["labels"], texts["labels"], strict=True)
    ]
    return clips.assign(text=texts["text"].to_numpy(), labels=label_sets, soft_labels=list(soft_labels))


def generate_emoji_rows(comments: pd.DataFrame, subtitles: pd.DataFrame) -> pd.DataFrame:
    """Return each comment's emoji with the comment's labels, both alone and after a neutral row of `subtitles`.

    In the comments themselves the words already predict the labels, so they teach little about the emoji.
    """
    emoji_rows = comments.assign(text=comments["text"].map(_extract_emoji))
    emoji_rows = emoji_rows.query("text != ''")[["split", "text", "labels"]]
    prefixes = subtitles["text"][is_neutral(subtitles)].sample(len(emoji_rows), replace=True, random_state=0)
    prefixed_rows = emoji_rows.assign(text=prefixes.str.rstrip(".").to_numpy() + " " + emoji_rows["text"])
    return pd.concat([emoji_rows, prefixed_rows])


def _extract_emoji(text: str) -> str:
    return "".join(character for character in text if unicodedata.category(character) == "So")
