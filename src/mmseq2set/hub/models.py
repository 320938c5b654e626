"""Publishes a model: weights, config, processor, code and card, in one commit."""

import copy
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from transformers.utils import CONFIG_NAME, FEATURE_EXTRACTOR_NAME

from ..checkpoints import load_model
from ..data.card import CARD_FILE_NAME
from ..model.configuration_mms2s import EncoderConfig, MMS2SConfig
from ..model.encoders import PretrainedEncoder
from ..model.modeling_mms2s import MMS2SModel
from ..model.pretrained import DIRECTORY_REVISION_PREFIX, suppress_transformers_logging
from ..model.saving import find_code_files
from ..utils.files import exit_on_sigterm
from .bundling import bundle_code
from .card import MODEL_DESCRIPTION_MARKER, Scores, has_probe, is_local_encoder, model_card
from .repos import (
    Token,
    create_commit,
    create_writable_repo,
    download_repo_files,
    read_card_text,
    select_top_level_files,
    translate_hub_errors,
)

logger = logging.getLogger(__name__)

_MODEL_FILE_PATTERNS = ("*config.json", "*.safetensors", "*.bin", "*.onnx", "*.gguf", "*.pt", "*.py")
# What loading an encoder needs. A directory from `Trainer` also holds its state, logs and pickled arguments.
_ENCODER_FILE_PATTERNS = (
    *("config.json", "*processor_config.json", "*.safetensors", "pytorch_model*.bin", "*.index.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
)


def push_model(
    model: str | Path | MMS2SModel,
    repo_id: str,
    *,
    private: bool = True,
    token: Token = None,
    scores: Scores | None = None,
    license: str | None = None,
    tags: Sequence[str] | None = None,
    card: str | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
    commit_description: str | None = None,
    create_pr: bool = False,
    overwrite: bool = False,
    allow_training_data_exposure: bool = False,
) -> str:
    """Push a model to the Hub. An encoder from a local directory is pushed to a private repo of its own.

    Args:
        model: A checkpoint's directory or Hub id, or a model.
        repo_id: NAME or OWNER/NAME.
        private: Unless this is false, a new repo is private and an existing public repo is an error.
        token: A Hub token, or None for the stored one.
        scores: Results of `evaluate` by split, for the card.
        license: One of the Hub's licence ids, for the card.
        tags: Further tags for the card.
        card: The text of the card, instead of the rendered one.
        revision: The branch to commit to. It is created if it is missing.
        commit_message: The commit's subject.
        commit_description: The commit's body.
        create_pr: Whether to open a pull request instead of committing.
        overwrite: Whether to replace another model or a hand-written card. An earlier version of the same model, with
            the same labels and data set, is always replaced.
        allow_training_data_exposure: Whether to publish a linear probe with `private=False`, although its weights can
            reveal which rows it was trained on.

    Returns:
        The URL of the commit.

    Raises:
        ValueError: If the model cannot be loaded, or the push would publish or replace something without the argument
            that allows it.
        OSError: If the upload fails.
    """
    published_model = copy.copy(load_model(model, "cpu"))
    config = published_model.config = copy.deepcopy(published_model.config)
    if config.run:
        config.run.pop("history", None)
    local_encoders = {
        modality.encoder.model: modality.encoder
        for modality in config.modalities
        if modality.encoder and is_local_encoder(modality.encoder)
    }
    for encoder in local_encoders.values():
        _ = PretrainedEncoder(encoder).pretrained_arguments  # raises if the directory is missing or has changed

    api = HfApi(token=token)
    outcome = "The model is unchanged: try again."
    if isinstance(model, str | Path):
        outcome = f"The model is safe in {model}: `mmseq2set push` tries again."
    _check_probe_exposure(config, private, allow_training_data_exposure)
    repo_id = create_writable_repo(repo_id, private=private, token=token, create_pr=create_pr)
    if revision and not create_pr and not revision.startswith("refs/pr/"):
        with translate_hub_errors(repo_id, outcome):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
    patterns = [CONFIG_NAME, FEATURE_EXTRACTOR_NAME, CARD_FILE_NAME, "*.py"]
    with download_repo_files(api, repo_id, patterns, repo_type="model", revision=revision) as (repo_files, directory):
        if not overwrite and not create_pr:  # the owner reviews what a pull request replaces
            dataset_name = (config.run or {}).get("dataset")
            _check_replacement(repo_id, repo_files, directory, config, dataset_name, has_custom_card=card is not None)
        previous_code_files = find_code_files(directory)

    # The target of a pull request may have another owner, so the encoder then goes to the user's own account.
    encoder_prefix = repo_id.rpartition("/")[2] if create_pr else repo_id
    for source, encoder in local_encoders.items():
        encoder_id, encoder_revision = _push_encoder(api, encoder, encoder_prefix, outcome, allow_public=not private)
        config.modalities = [
            replace(modality, encoder=replace(modality.encoder, model=encoder_id, revision=encoder_revision))
            if modality.encoder and modality.encoder.model == source
            else modality
            for modality in config.modalities
        ]

    with exit_on_sigterm(), TemporaryDirectory() as staging_directory:
        with suppress_transformers_logging():
            published_model.save_pretrained(staging_directory)
        bundle_code(Path(staging_directory))
        tags = [tags] if isinstance(tags, str) else tags or ()
        card = card or model_card(config, repo_id, scores=scores, license=license, tags=tags)
        Path(staging_directory, CARD_FILE_NAME).write_text(card, "utf-8")
        paths = sorted(Path(staging_directory).iterdir())
        stale_files = previous_code_files.intersection(repo_files).difference(path.name for path in paths)
        operations: list[CommitOperation] = [CommitOperationAdd(path.name, path) for path in paths]
        operations += [CommitOperationDelete(name) for name in sorted(stale_files)]
        with translate_hub_errors(repo_id, outcome):
            commit = create_commit(
                api,
                repo_id,
                operations,
                message=commit_message or "Upload the model",
                description=commit_description,
                revision=revision,
                create_pr=create_pr,
            )
    logger.info("Pushed the model to %s/%s.", api.endpoint, repo_id)
    return commit


def prepare_model_repo(
    config: MMS2SConfig,
    repo_id: str,
    *,
    private: bool = True,
    overwrite: bool = False,
    allow_training_data_exposure: bool = False,
    dataset_name: str | None = None,
) -> str:
    """Create the repo and run the checks of `push_model`, so that a training run can fail before its work.

    Args:
        config: The config of the model that will be pushed.
        dataset_name: The name of its training data. The other arguments are those of `push_model`.

    Returns:
        The repo's id with its owner.

    Raises:
        ValueError: If `push_model` would reject these arguments.
        OSError: If the Hub cannot be reached or rejects the token.
    """
    _check_probe_exposure(config, private, allow_training_data_exposure)
    repo_id = create_writable_repo(repo_id, private=private)
    if not overwrite:
        patterns = [CONFIG_NAME, CARD_FILE_NAME]
        with download_repo_files(HfApi(), repo_id, patterns, repo_type="model") as (repo_files, directory):
            _check_replacement(repo_id, repo_files, directory, config, dataset_name, has_custom_card=False)
    return repo_id


def _check_probe_exposure(config: MMS2SConfig, private: bool, allow_training_data_exposure: bool) -> None:
    if not private and not allow_training_data_exposure and has_probe(config):
        raise ValueError(
            "The model has a linear probe, whose weights can reveal which texts or recordings it was trained on, so it "
            "was not published. Keep it private or, if its training data may be public, run `mmseq2set push --public "
            "--allow-training-data-exposure` (`allow_training_data_exposure=True`)."
        )


def _read_config(directory: Path) -> dict | None:
    """Return the content of config.json, or None unless it is that of an mmseq2set model."""
    with suppress(FileNotFoundError, ValueError):
        fields = json.loads((directory / CONFIG_NAME).read_bytes())
        if isinstance(fields, dict) and fields.get("model_type") == MMS2SConfig.model_type:
            return fields
    return None


def _check_replacement(
    repo_id: str,
    repo_files: set[str],
    directory: Path,
    config: MMS2SConfig,
    dataset_name: str | None,
    *,
    has_custom_card: bool,
) -> None:
    """Check that the repo, whose config and card are in `directory`, is empty or holds a version of the same model."""
    fields = _read_config(directory)
    if fields is None:
        is_other_model = bool(select_top_level_files(repo_files, _MODEL_FILE_PATTERNS))
    else:
        dataset_names = {dataset_name, (fields.get("run") or {}).get("dataset")} - {None}
        is_other_model = set(fields.get("id2label", {}).values()) != set(config.labels) or len(dataset_names) > 1
    card_text = read_card_text(directory / CARD_FILE_NAME)
    is_card_update = has_custom_card and fields is not None
    if is_other_model or (card_text and MODEL_DESCRIPTION_MARKER not in card_text and not is_card_update):
        content = "another model" if is_other_model else "a card that mmseq2set did not write"
        raise ValueError(
            f"{repo_id} holds {content}, so nothing was uploaded. Choose another name, or replace it with `mmseq2set "
            "push --overwrite` (`overwrite=True`)."
        )


def _push_encoder(
    api: HfApi, encoder: EncoderConfig, prefix: str, outcome: str, *, allow_public: bool
) -> tuple[str, str]:
    """Push a local encoder to a repo that is named after its content, and return the repo's id and revision."""
    content_hash = (encoder.revision or "").removeprefix(DIRECTORY_REVISION_PREFIX)[:8]
    repo_id = create_writable_repo(f"{prefix}-encoder-{content_hash}", allow_public=allow_public, token=api.token)
    paths = sorted({path for pattern in _ENCODER_FILE_PATTERNS for path in Path(encoder.model).glob(pattern)})
    operations = [
        CommitOperationAdd(path.name, _remove_paths(path) if path.name.endswith(("config.json", "map.json")) else path)
        for path in paths
    ]
    with translate_hub_errors(repo_id, outcome):
        revision = create_commit(api, repo_id, operations, message="Upload the encoder").oid
    logger.warning("The encoder in %s went to the repo %s. Users of the model need access.", encoder.model, repo_id)
    return repo_id, revision


def _remove_paths(path: Path) -> bytes:
    """Return a JSON file without the local paths that transformers records in it."""

    def filter_keys(fields: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in fields.items() if not key.endswith(("name_or_path", "_file"))}

    return json.dumps(json.loads(path.read_bytes(), object_hook=filter_keys), indent=2).encode()
