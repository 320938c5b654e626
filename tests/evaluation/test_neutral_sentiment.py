import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score
from tiny import WORDS, create_tiny_model

import mmseq2set
from mmseq2set.evaluation.neutral_sentiment import find_polar_sentiments

FAMILIES = {"emotion": ["joy", "neutral"], "sentiment": ["positive", "negative"]}
CLASSES = np.array(["positive", "negative", "neutral"])


@pytest.mark.parametrize("is_prepared", [False, True])
def test_three_class_sentiment_is_scored_by_its_most_probable_class(text_encoder, is_prepared, tmp_path):
    model = create_tiny_model("union", modalities=[{"name": "text", "encoder": {"model": text_encoder}}], sharpen=1)
    model.config.id2label = dict(enumerate(["joy", "neutral", "positive", "negative"]))
    model.config.label2id = {label: label_id for label_id, label in model.config.id2label.items()}
    model.config.label_families = FAMILIES
    readout = model.head.readouts[0]
    readout.weight.data *= 30
    rng = np.random.default_rng(0)
    texts = list(dict.fromkeys(" ".join(rng.choice(WORDS, 3)) for _ in range(60)))
    inputs = model.processor(text=texts)
    readout.bias.data -= model(**inputs).logits.detach().quantile(0.65, dim=0)
    positive, negative = model.generate_set(**inputs).probabilities[:, 2:].T.numpy()
    class_probabilities = [positive * (1 - negative), negative * (1 - positive), (1 - positive) * (1 - negative)]
    expected_classes = CLASSES[np.argmax(class_probabilities, 0)]
    assert set(expected_classes) == set(CLASSES)
    references = np.where(np.arange(len(texts)) % 4, expected_classes, rng.choice(CLASSES, len(texts)))
    data = pd.DataFrame({"text": texts, "label": references})
    if is_prepared:
        mmseq2set.prepare_table({"test": data}, tmp_path / "data")
        data = tmp_path / "data"

    report = mmseq2set.evaluate(model, data, brief=True, resamples=0)

    assert report["micro_f1"] == pytest.approx(accuracy_score(references, expected_classes))
    assert report["unscored_labels"] == ["joy"]


@pytest.mark.parametrize("data_labels", [["neutral"], ["positive", "negative"], ["joy", "neutral", "positive"]])
def test_other_data_keeps_the_meaning_of_neutral(data_labels):
    assert find_polar_sentiments(FAMILIES, data_labels) == []
