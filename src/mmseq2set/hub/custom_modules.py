"""Registers the custom fusion and head that a checkpoint carries."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from transformers.utils import cached_file

from .. import model
from ..checkpoints import resolve_checkpoint
from ..media.files import compute_file_digest
from ..model.custom_code import CUSTOM_MODULE_NAME
from .repos import Token


def load_custom_modules(checkpoint: str | Path, *, revision: str | None = None, token: Token = None) -> None:
    """Run a checkpoint's `custom_modules.py`, which registers its fusion and head. Read that file before you call this.

    >>> mmseq2set.load_custom_modules("runs/shared")
    >>> report = mmseq2set.evaluate("runs/shared", "generated")

    Args:
        checkpoint: A directory or a Hub id.
        revision: The commit, branch or tag on the Hub.
        token: A Hub token, or None for the stored one.

    Raises:
        OSError: If the checkpoint has no such file.
    """
    file_name = f"{CUSTOM_MODULE_NAME}.py"
    path = Path(str(cached_file(resolve_checkpoint(checkpoint), file_name, revision=revision, token=token)))
    # As a member of `model`, the file imports the installed code, and not the checkpoint's copy of it.
    name = f"{model.__name__}.{CUSTOM_MODULE_NAME}_{compute_file_digest(path).hex()[:16]}"
    spec = spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # an import would write __pycache__ beside the file
