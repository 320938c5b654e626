"""Alignment of XED's translations with their English originals, which its files do not identify."""

import numpy as np
import pandas as pd

from mmseq2set.features.extraction import encode_column
from mmseq2set.model.configuration_mms2s import EncoderConfig
from mmseq2set.model.text_encoder import TextEncoder

from .tables import is_neutral

ENCODER_NAME = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"  # shares the starter's feature cache
MIN_SIMILARITY = 0.7


def align_translations(subtitles: pd.DataFrame) -> pd.DataFrame:
    """Return `subtitles` with the column `original`, and with each translation in the split of its original.

    A translation has the labels of its original, so the original is taken to be the most similar English line with
    those labels. A translation below `MIN_SIMILARITY` is dropped: XED aligned subtitles by time, and many of its pairs
    differ in meaning.
    """
    subtitles = subtitles.assign(original=subtitles["text"].where(subtitles["language"] == "English"))
    candidates = subtitles[(subtitles["language"] != "Finnish") & ~is_neutral(subtitles)]
    embeddings = _embed_texts(list(candidates["text"]))
    is_english = (candidates["language"] == "English").to_numpy()
    for row_indices in candidates.groupby(candidates["labels"].map(" ".join)).indices.values():
        english_indices = row_indices[is_english[row_indices]]
        translation_indices = row_indices[~is_english[row_indices]]
        if not len(english_indices):
            continue
        similarities = embeddings[translation_indices] @ embeddings[english_indices].T
        has_original = similarities.max(1) >= MIN_SIMILARITY
        originals = candidates.iloc[english_indices[similarities.argmax(1)[has_original]]]
        aligned_index = candidates.index[translation_indices[has_original]]
        subtitles.loc[aligned_index, ["original", "split"]] = originals[["text", "split"]].to_numpy()
    return subtitles[subtitles["split"].notna()]


def _embed_texts(texts: list[str]) -> np.ndarray:
    """Return the unit-length mean of each text's last hidden states."""
    encoder = TextEncoder(TextEncoder.resolve_settings(EncoderConfig(model=ENCODER_NAME)))
    features = encode_column(encoder, "text", texts, cache="write").get_rows(np.arange(len(texts)))
    embeddings = np.array([states[:, -encoder.config.hidden_size :].mean(0, np.float32) for states in features])
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
