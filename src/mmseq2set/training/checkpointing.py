"""A run's output directory, and the checks that a run resumes with the settings and data that it began with.

The directory holds the best checkpoint. Until the run ends it also holds the run's arguments and a resumable state.
"""

import hashlib
import itertools
import json
import pickle
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors import SafetensorError

from ..data.card import CARD_FILE_NAME
from ..data.dataset import PreparedData, get_row_ids, get_targets
from ..evaluation.out_of_fold import OUT_OF_FOLD_FILE_NAME, OutOfFoldPredictions
from ..hub.card import model_card
from ..model.configuration_mms2s import MMS2SConfig
from ..model.modeling_mms2s import MMS2SModel
from ..model.pretrained import suppress_transformers_logging
from ..model.saving import check_save_directory, find_code_files
from ..utils.files import acquire_lock, write_directory_atomically
from .arguments import Settings, TrainingConfig, read_recipe

type Record = dict[str, Any]

STATE_FILE_NAME = "training_state.pt"
ARGUMENTS_FILE_NAME = "training_arguments.yaml"
LOCK_FILE_NAME = ".training.lock"
CONFIG_FILE_NAME = "config.json"
FINGERPRINT_SAMPLE_SIZE = 512

# Settings that do not affect the result, or that the data fingerprint covers. They may change when a run resumes.
# Some contain local paths, so none is recorded in the checkpoint.
UNRECORDED_SETTINGS = (
    "dataset",
    "output_dir",
    "overwrite_output_dir",
    "resume_from_checkpoint",
    "init_from",
    "text_encoder",
    "audio_encoder",
    "image_encoder",
    "video_encoder",
    "encoders",
    "use_cpu",
    "per_device_eval_batch_size",
    "save_steps",
    "logging_steps",
    "report_to",
    "gradient_checkpointing",
    "torch_compile",
    "estimate_time",
    "disable_tqdm",
    "push_to_hub",
    "hub_model_id",
    "hub_private_repo",
)


def get_recorded_settings(
    args: TrainingConfig, config: MMS2SConfig, sources: Mapping[str, PreparedData], process_count: int
) -> Settings:
    """Return everything that the result of a run depends on."""
    settings = {name: value for name, value in asdict(args).items() if name not in UNRECORDED_SETTINGS}
    return settings | {"processes": process_count, "data_fingerprint": _compute_data_fingerprint(config, sources)}


def _compute_data_fingerprint(config: MMS2SConfig, sources: Mapping[str, PreparedData]) -> str:
    """Hash the encoders' settings, every id, label and text, and the other inputs of a sample of rows.

    It hashes nothing that an encoder computes, since that differs between processors.
    """
    model_description = [config.to_dict()["modalities"], config.labels, config.label_groups]
    digest = hashlib.sha256(json.dumps(model_description, sort_keys=True).encode())
    for data, split in itertools.product(sources.values(), ("train", "validation")):
        rows = data.split(split)
        digest.update(get_targets(rows, len(data.schema.labels), soft=True).tobytes())
        text_names = [modality.name for modality in data.schema.modalities if modality.kind in ("text", "context")]
        texts = [rows.select_columns(name)[:][name] for name in text_names]
        sample = rows.select(range(0, len(rows), max(1, len(rows) // FINGERPRINT_SAMPLE_SIZE)), keep_in_memory=True)
        input_hashes = replace(data, splits={"sample": sample}).compute_duplicate_keys("sample")
        digest.update(json.dumps([get_row_ids(rows), texts, input_hashes]).encode())
    return digest.hexdigest()[:16]


def check_unchanged(recorded: Mapping[str, object], current: Mapping[str, object], directory: Path) -> None:
    """Check that a resumed run has the values that it recorded. A run of an earlier version lacks some keys.

    Raises:
        ValueError: If a key that both have differs.
    """
    for name, value in current.items():
        if recorded.get(name, value) != value:
            difference = f"{name}={recorded[name]!r}, not {value!r}"
            if name in ("data_fingerprint", "rows", "support"):
                difference = "other data or encoders"
            raise ValueError(
                f"The run in {directory} used {difference}. Resume it with the same arguments, or start a new run."
            )


def get_default_output_dir(dataset: str) -> str:
    """Return runs/<data set name>, with a numeric suffix if that exists."""
    name = Path(dataset).resolve().name
    candidates = itertools.chain([name], (f"{name}-{suffix}" for suffix in itertools.count(2)))
    return next(str(Path("runs", candidate)) for candidate in candidates if not Path("runs", candidate).exists())


def write_checkpoint_files(model: MMS2SModel, directory: Path) -> None:
    """Write a model and its card into an empty staging directory."""
    with suppress_transformers_logging():
        model.save_pretrained(directory)
    (directory / CARD_FILE_NAME).write_text(model_card(model), "utf-8")


class OutputDirectory:
    """The files of a run. Each write is atomic, and a failed one leaves the previous files in place."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def load_run_record(self) -> Record | None:
        """Return `config.run` of the checkpoint in the directory, or None if no run wrote one."""
        try:
            return json.loads((self.path / CONFIG_FILE_NAME).read_bytes())["run"]
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def load_arguments(self) -> Settings:
        """Return the arguments of the unfinished run in the directory, or an empty dict if there is none."""
        path = self.path / ARGUMENTS_FILE_NAME
        settings = read_recipe(path) if path.is_file() else {}
        return settings if "resume_from_checkpoint" in settings else {}  # Else it is the user's file of that name.

    @property
    def has_state(self) -> bool:
        return (self.path / STATE_FILE_NAME).exists()

    @property
    def is_finished(self) -> bool:
        """Whether the last run that began here has finished. Until then the checkpoint may be an earlier run's."""
        run_record = self.load_run_record() or {}
        return bool(run_record.get("finished")) and not self.load_arguments()

    def check_writable(self, args: TrainingConfig) -> None:
        """Check that the run replaces an earlier run only on request, and never replaces any other file.

        Raises:
            ValueError: Otherwise.
        """
        if self.path.is_file():
            raise ValueError(f"{self.path} is a file. Choose a directory as --output_dir.")
        has_checkpoint = bool(self.load_run_record())
        if (has_checkpoint or self.has_state) and not (args.overwrite_output_dir or args.resume_from_checkpoint):
            options = "--overwrite_output_dir to replace it, or another --output_dir"
            if self.load_arguments():
                options = f"--resume_from_checkpoint {self.path} to continue it, {options}"
            raise ValueError(f"{self.path} holds an earlier run. Pass {options}.")

        if self.has_state and not has_checkpoint:
            return  # The run may have been killed while it moved its first checkpoint into place.
        try:
            check_save_directory(self.path)
        except FileExistsError as error:
            raise ValueError(f"Cannot use --output_dir {self.path}: {error}") from None
        reserved_names = [] if has_checkpoint else [CONFIG_FILE_NAME, CARD_FILE_NAME, OUT_OF_FOLD_FILE_NAME]
        if not self.load_arguments():
            reserved_names.append(ARGUMENTS_FILE_NAME)
        for name in reserved_names:
            if (self.path / name).exists():
                raise ValueError(f"{self.path} holds {name}, which a run would replace. Choose another --output_dir.")

    def acquire_lock(self) -> AbstractContextManager[None]:
        error_message = f"Another run is training in {self.path}. Choose another --output_dir."
        return acquire_lock(self.path / LOCK_FILE_NAME, error_message)

    def begin_run(self, args: TrainingConfig) -> None:
        """Mark the start of a new run by saving its arguments, so that `--resume_from_checkpoint` needs no others."""
        (self.path / STATE_FILE_NAME).unlink(missing_ok=True)
        settings = {name: value for name, value in asdict(args).items() if not name.endswith("output_dir")}
        settings["dataset"] = [_resolve_local_path(dataset) for dataset in args.datasets]
        settings["init_from"] = args.init_from and _resolve_local_path(args.init_from)
        with self._write_files() as staging_directory:
            (staging_directory / ARGUMENTS_FILE_NAME).write_text(yaml.safe_dump(settings), "utf-8")

    def end_run(self) -> None:
        for name in (STATE_FILE_NAME, ARGUMENTS_FILE_NAME):
            (self.path / name).unlink(missing_ok=True)

    def load_state(self) -> Record | None:
        """Return the resumable state, or None if none was saved.

        Raises:
            ValueError: If the file is damaged.
        """
        if not self.has_state:
            return None
        path = self.path / STATE_FILE_NAME
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"{path} is damaged. Start again with --overwrite_output_dir.") from error

    def save_state(self, state: Record) -> None:
        with self._write_files() as staging_directory:
            torch.save(state, staging_directory / STATE_FILE_NAME)

    def save_checkpoint(self, model: MMS2SModel, out_of_fold: OutOfFoldPredictions | None = None) -> None:
        """Replace the checkpoint, and delete the previous one's files that the new one does not have."""
        previous_names = find_code_files(self.path) | {OUT_OF_FOLD_FILE_NAME}
        with self._write_files() as staging_directory:
            write_checkpoint_files(model, staging_directory)
            if out_of_fold:
                out_of_fold.save(staging_directory)
            new_names = {path.name for path in staging_directory.iterdir()}
        for name in previous_names - new_names:
            (self.path / name).unlink(missing_ok=True)

    @contextmanager
    def _write_files(self) -> Iterator[Path]:
        try:
            with write_directory_atomically(self.path, commit_last=CONFIG_FILE_NAME) as staging_directory:
                yield staging_directory
        except (OSError, RuntimeError, SafetensorError) as error:  # torch and safetensors do not raise OSError.
            raise OSError(
                f"Cannot write to {self.path} ({error}). The last good checkpoint is kept: free some space and pass "
                f"--resume_from_checkpoint {self.path}."
            ) from error


def _resolve_local_path(source: str) -> str:
    return str(Path(source).resolve()) if Path(source).exists() else source
