"""`mmseq2set download`."""

import logging
from argparse import Namespace
from pathlib import Path

from .flags import Subparsers

logger = logging.getLogger(__name__)


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("download", help="download all that a model needs in order to run offline")
    parser.add_argument("model", metavar="MODEL", help="a training run's directory, a Hub id, or `starter`")
    parser.add_argument("--transcriber", metavar="WHISPER", help="the Whisper model that `predict` will be given")
    parser.add_argument(
        "--text-only", "--text_only", action="store_true", help="leave out what only recordings and images need"
    )
    parser.set_defaults(run=run_command)


def run_command(arguments: Namespace) -> None:
    from huggingface_hub import constants

    from ..offline import download_model

    names = download_model(arguments.model, transcriber=arguments.transcriber, text_only=arguments.text_only)
    for name in names:
        if Path(name).is_dir():
            logger.warning("%s is a local directory and not in the cache. Another machine needs a copy of it.", name)
    logger.info(
        "%s can run with HF_HUB_OFFLINE=1. Its downloads are in %s, which HF_HOME moves.",
        arguments.model,
        constants.HF_HUB_CACHE,
    )
