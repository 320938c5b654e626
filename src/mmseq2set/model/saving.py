"""Saves a checkpoint's code, and decides which files belong to a checkpoint, so that saving replaces nothing else."""

import filecmp
import json
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from functools import cache
from logging import getLogger
from pathlib import Path
from typing import Any

from transformers.utils import CONFIG_NAME, FEATURE_EXTRACTOR_NAME, SAFE_WEIGHTS_NAME

from .custom_code import CUSTOM_MODULE_NAME, render_custom_module
from .registry import FUSIONS, HEADS

logger = getLogger(__name__)

TASK = "label-set-prediction"
CUSTOM_CODE_FILE = f"{CUSTOM_MODULE_NAME}.py"
PIPELINE_CLASS = "pipeline_mms2s.StandalonePipeline"

# The modules that release 0.1.0 copied into each checkpoint.
_LEGACY_MODULES = """
backbone bert config decisions decoder ensemble errors frozen fusion head inputs kinds labels lattice layers
loading memory migration modeling outputs packing prefixes pretrained probe processor registry revisions row_labels
search sequence_decoder set_decoder sigmoid_decoder stepwise targets text tiling transfer tuning
"""
LEGACY_CODE_FILES = frozenset(f"{module}.py" for module in _LEGACY_MODULES.split())
_RELATIVE_IMPORT = re.compile(r"^\s*from \.(\w+) import", re.MULTILINE)


def find_checkpoint_files(directory: str | os.PathLike[str]) -> set[str]:
    """Return the names of the configs, weights and code files of the mmseq2set checkpoint in `directory`, if any."""
    directory = Path(directory)
    names = set()
    auto_map: dict[str, str] = {}
    config = _read_json_object(directory / CONFIG_NAME)
    if config.get("model_type") == "mms2s":
        names |= {CONFIG_NAME, SAFE_WEIGHTS_NAME}
        auto_map |= config.get("auto_map", {})
        auto_map |= {task: fields["impl"] for task, fields in config.get("custom_pipelines", {}).items()}
    processor_config = _read_json_object(directory / FEATURE_EXTRACTOR_NAME)
    if processor_config.get("feature_extractor_type") == "MMS2SProcessor":
        names.add(FEATURE_EXTRACTOR_NAME)
        auto_map |= processor_config.get("auto_map", {})

    return names | _find_imported_files(directory, auto_map.values())


def _find_imported_files(directory: Path, class_references: Iterable[str]) -> set[str]:
    """Return the files in `directory` that define the classes `module.Class`, and those that they import."""
    names = set()
    modules = [reference.rpartition(".")[0] for reference in class_references]
    while modules:
        path = directory / f"{modules.pop()}.py"
        if path.name not in names and path.is_file():
            names.add(path.name)
            modules += _RELATIVE_IMPORT.findall(path.read_text("utf-8"))
    return names


def find_code_files(directory: str | os.PathLike[str]) -> set[str]:
    """Return the names of the code files of the mmseq2set checkpoint in `directory`, if any."""
    return {name for name in find_checkpoint_files(directory) if name.endswith(".py")}


def check_save_directory(directory: str | os.PathLike[str]) -> None:
    """Raise a `FileExistsError` if saving would replace a file that is not part of an mmseq2set checkpoint."""
    code_directory = Path(__file__).parent
    names = {CONFIG_NAME, FEATURE_EXTRACTOR_NAME, SAFE_WEIGHTS_NAME, CUSTOM_CODE_FILE}
    names |= {path.name for path in code_directory.glob("[!_]*.py")}
    for name in sorted(names - find_checkpoint_files(directory)):
        path = Path(directory, name)
        source_path = code_directory / name
        if path.exists() and not (source_path.is_file() and filecmp.cmp(path, source_path, shallow=False)):
            raise FileExistsError(
                f"{path} exists and is not part of an mmseq2set checkpoint, so saving would overwrite it. "
                "Move it, or choose another `save_directory`."
            )


def save_remote_code(directory: Path, configs: Sequence[Any]) -> None:
    """Add the pipeline and any custom modules to the checkpoint that transformers has saved in `directory`.

    Args:
        directory: The checkpoint.
        configs: The model's config, and those of the members of its ensemble.
    """
    code_directory = Path(__file__).parent
    fields = _read_json_object(directory / CONFIG_NAME)
    fields.pop("custom_pipelines", None)
    references = []
    if (code_directory / "pipeline_mms2s.py").is_file():
        fields["custom_pipelines"] = {TASK: {"impl": PIPELINE_CLASS, "pt": ["AutoModel"]}}
        references.append(PIPELINE_CLASS)
    source = render_custom_code(configs)
    if source:
        (directory / CUSTOM_CODE_FILE).write_text(source, "utf-8")
        references += [f"{module}." for module in _RELATIVE_IMPORT.findall(source)]
        # Loading either class from that module runs it, which registers the custom modules.
        fields["auto_map"] = {f"Auto{name}": f"{CUSTOM_MODULE_NAME}.MMS2S{name}" for name in ("Config", "Model")}
    for name in _find_imported_files(code_directory, references):
        shutil.copyfile(code_directory / name, directory / name)
    (directory / CONFIG_NAME).write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n", "utf-8")


def render_custom_code(configs: Sequence[Any]) -> str | None:
    """Return the source code of the registered modules that `configs` use, or None if none can or need be saved."""
    fusions = {config.fusion: FUSIONS[config.fusion] for config in configs if config.fusion in FUSIONS}
    heads = {config.decoder: HEADS[config.decoder] for config in configs if config.decoder in HEADS}
    try:
        return render_custom_module(fusions, heads) if fusions or heads else None
    except ValueError as error:
        _warn_once(
            f"The checkpoint lacks the code of {', '.join([*fusions, *heads])}, because {error}. It loads only where "
            "those modules are registered."
        )
        return None


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def _read_json_object(path: Path) -> dict:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
