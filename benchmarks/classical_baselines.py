"""The MMS2S paper's classical baselines on early-fused features: binary relevance, classifier chains and RAkEL.

Each baseline takes a `Classifier`, the training features and `[rows, labels]` references, the features to predict for
and a seed. It returns `[rows, labels]` booleans. It needs `pip install 'mmseq2set[baselines]'`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from mmseq2set import set_scores
from mmseq2set.data.dataset import PreparedData, get_targets
from mmseq2set.data.schema import IGNORE_INDEX

L2_PENALTIES = (100.0, 10.0, 1.0)  # scikit-learn's alpha
RAKEL_SUBSET_SIZE = 3

# (training features, their classes, query features) -> the classes of the queries. It skips `IGNORE_INDEX`.
type Classifier = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def predict_logistic(l2_penalty: float, features: np.ndarray, classes: np.ndarray, queries: np.ndarray) -> np.ndarray:
    is_annotated = classes != IGNORE_INDEX
    if not is_annotated.any():
        return np.zeros(len(queries), int)
    classes = classes[is_annotated].astype(int)
    class_count = len(np.unique(classes))
    model = LogisticRegression(alpha=l2_penalty, max_iter=1000) if class_count > 1 else DummyClassifier()
    return model.fit(features[is_annotated], classes).predict(queries)


def predict_binary_relevance(
    classify: Classifier, features: np.ndarray, references: np.ndarray, queries: np.ndarray, seed: int
) -> np.ndarray:
    """Train one independent classifier for each label."""
    return np.stack([classify(features, column, queries) for column in references.T], 1) == 1


def predict_classifier_chain(
    classify: Classifier, features: np.ndarray, references: np.ndarray, queries: np.ndarray, seed: int
) -> np.ndarray:
    """Give each label's classifier the preceding labels, in a random order, as further features.

    Those are the true labels in training, where predictions fill the unannotated cells, and the predicted ones later.
    """
    label_order = np.random.default_rng(seed).permutation(references.shape[1])
    predictions = np.zeros((len(queries), references.shape[1]), bool)
    imputed = references == 1
    for position, label_id in enumerate(label_order):
        previous_ids = label_order[:position]
        is_unannotated = references[:, label_id] == IGNORE_INDEX
        chain_features = np.hstack([features, imputed[:, previous_ids]])
        chain_queries = np.hstack([queries, predictions[:, previous_ids]])
        classes = classify(
            chain_features, references[:, label_id], np.vstack([chain_queries, chain_features[is_unannotated]])
        )
        predictions[:, label_id] = classes[: len(queries)]
        imputed[is_unannotated, label_id] = classes[len(queries) :]
    return predictions


def predict_rakel(
    classify: Classifier, features: np.ndarray, references: np.ndarray, queries: np.ndarray, seed: int
) -> np.ndarray:
    """Take the majority vote of label-powerset classifiers on random subsets of the labels."""
    label_count = references.shape[1]
    # Each label sorts first in two of the subsets, so that every label gets a vote.
    sort_keys = np.random.default_rng(seed).random((2 * label_count, label_count))
    sort_keys -= np.tile(np.eye(label_count), (2, 1))
    votes = np.zeros((len(queries), label_count), int)
    for label_ids in np.unique(np.sort(sort_keys.argsort(1)[:, :RAKEL_SUBSET_SIZE]), axis=0):
        bits = 1 << np.arange(len(label_ids))
        is_unannotated = (references[:, label_ids] == IGNORE_INDEX).any(1)
        if not is_unannotated.all():
            classes = np.where(is_unannotated, IGNORE_INDEX, (references[:, label_ids] == 1) @ bits)
            votes[:, label_ids] += np.where(classify(features, classes, queries)[:, None] & bits, 1, -1)
    return votes > 0


BASELINES = {"BR": predict_binary_relevance, "CC": predict_classifier_chain, "RAkEL": predict_rakel}


def compute_mean_features(dataset: PreparedData, split: str) -> np.ndarray:
    """Return `[rows, features]`: the concatenated mean vector of each feature modality, with NaN if it is absent."""
    blocks = []
    for modality in dataset.schema.modalities:
        if modality.kind != "features":
            raise ValueError(f"The classical baselines need feature arrays, but {modality.name} is {modality.kind}.")
        rows = dataset.split(split).select_columns(modality.name).with_format("numpy")
        block = np.full((len(rows), modality.size), np.nan)
        for row_index, row in enumerate(rows):
            vectors = row[modality.name]
            if vectors is not None and np.size(vectors):
                block[row_index] = np.reshape(vectors, (-1, modality.size)).mean(0, float)
        blocks.append(block)
    return np.hstack(blocks)


class BaselineTrainer:
    """Trains the baselines on a dataset's train split, and predicts its test split."""

    def __init__(self, dataset: PreparedData) -> None:
        label_count = len(dataset.schema.labels)
        self.train_references = get_targets(dataset.split("train"), label_count)
        self.validation_references = get_targets(dataset.split("validation"), label_count)
        features = compute_mean_features(dataset, "train")
        queries = np.vstack([compute_mean_features(dataset, split) for split in ("validation", "test")])
        is_observed = ~np.isnan(features).all(0)
        scaler = StandardScaler().fit(features[:, is_observed])
        # After standardization, 0 imputes the training mean for an absent modality.
        self.features = np.nan_to_num(scaler.transform(features[:, is_observed]))
        self.queries = np.nan_to_num(scaler.transform(queries[:, is_observed]))

    def predict_test_split(self, name: str, seed: int) -> np.ndarray:
        """Return the predictions of the baseline `name`, at the regularization with the best validation micro-F1."""
        validation_count = len(self.validation_references)
        candidates = [
            BASELINES[name](partial(predict_logistic, value), self.features, self.train_references, self.queries, seed)
            for value in L2_PENALTIES
        ]
        scores = [
            set_scores(predictions=predictions[:validation_count], references=self.validation_references)["micro_f1"]
            for predictions in candidates
        ]
        return candidates[np.argmax(scores)][validation_count:]
