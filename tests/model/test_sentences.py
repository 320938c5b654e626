import random

import numpy as np
import pytest

from mmseq2set import MMS2SConfig
from mmseq2set.model.sentences import MAX_SHORT_TEXT_BYTES, read_long_texts, split_sentences

CONFIG = MMS2SConfig(id2label={0: "anger", 1: "neutral"}, split_sentences=True)
PLAIN_SENTENCE = "The parcel left the depot on Monday."


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Li paid $3.50 at shop.example.com, e.g. by card.", "So did I.", "Why?!", "ok"],
        ['He said "no."', "Great. 🙄🙄", "Then he left…", "(Really.)", "J. Smith stayed."],
        ["Hello,\n", "\nfirst line\n", "second line"],
        ["太好了！", "我很高兴。", "好"],  # noqa: RUF001
    ],
)
def test_split_sentences(sentences):
    text = " ".join(sentences)
    assert [text[start:end] for start, end in split_sentences(text)] == [sentence.strip() for sentence in sentences]


@pytest.mark.parametrize("seed", range(20))
def test_sentences_are_short_and_cover_text(seed):
    rng = random.Random(seed)
    pieces = ["word", "好", " ", ",", ". ", "\n", "😀", "\ud800"]
    text = "".join(rng.choices(pieces, [rng.random() ** 6 for _ in pieces], k=600))
    sentences = [text[start:end] for start, end in split_sentences(text)]
    assert "".join("".join(sentences).split()) == "".join(text.split())
    assert all(0 < len(sentence.encode("utf-8", "replace")) <= MAX_SHORT_TEXT_BYTES for sentence in sentences)


def predict_diluted(texts):
    """Return probabilities like those of a model that averages over words."""
    anger = [min(0.9, 0.01 + (4 * text.count("furious") + text.count("odd")) / len(text.split())) for text in texts]
    return np.array([anger, 1 - np.array(anger)], np.float32).T


def read_text(text, config=CONFIG):
    return read_long_texts([None, text], predict_diluted(["none", text]), config, predict_diluted)


@pytest.mark.parametrize("sentence_index", [0, 17, 40])
def test_clear_sentence_keeps_its_label(sentence_index):
    sentences = [PLAIN_SENTENCE] * 40
    sentences.insert(sentence_index, "I am really furious.")
    long_text = read_text(" ".join(sentences))[1]
    assert np.flatnonzero(long_text.sentence_probabilities[:, 0] > 0.3).tolist() == [sentence_index]
    assert long_text.probabilities[0] > 0.25
    assert long_text.probabilities.sum() == pytest.approx(1)


def test_doubtful_sentence_gives_no_label():
    sentence = "That seems odd."
    assert predict_diluted([sentence])[0, 0] > 0.3
    assert read_text(" ".join([PLAIN_SENTENCE] * 40 + [sentence]))[1].probabilities[0] < 0.1


def test_short_texts_and_other_models_are_read_whole():
    assert not read_text(f"{PLAIN_SENTENCE} I am furious.{' ' * 500}")
    assert not read_text(PLAIN_SENTENCE * 20, MMS2SConfig(id2label=CONFIG.id2label))
