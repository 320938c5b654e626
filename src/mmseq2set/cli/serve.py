"""`mmseq2set serve`."""

import logging
import os
import sys
from argparse import Namespace

from .flags import Subparsers
from .predict import add_model_options, load_pipeline

logger = logging.getLogger(__name__)


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("serve", help="serve predictions over HTTP, as a JSON API")
    add_model_options(parser)
    group = parser.add_argument_group("server")
    group.add_argument("--host", default="127.0.0.1", help="a non-loopback address needs a token in MMSEQ2SET_TOKEN")
    group.add_argument("--port", type=int, default=8000, help="0 selects any free port (default: 8000)")
    group.add_argument(
        "--max_requests",
        "--max-requests",
        type=int,
        default=256,
        metavar="N",
        help="the maximum number of requests in flight (default: 256)",
    )
    group.add_argument(
        "--access-log",
        "--access_log",
        action="store_true",
        help="print a JSON line for each request, without its texts",
    )
    parser.set_defaults(run=run_command)


def run_command(options: Namespace) -> None:
    from ..checkpoints import resolve_checkpoint
    from ..model.pretrained import resolve_revision
    from ..serving.app import create_app, create_listener, get_listener_url, run_server
    from ..serving.middleware import TOKEN_VARIABLE, is_loopback

    host = options.host.strip("[]")
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token and not is_loopback(host):
        raise ValueError(f"Other machines can reach --host {host}, so it needs a token. Set {TOKEN_VARIABLE}.")
    if not (token.isascii() and token.isprintable()):
        raise ValueError(f"{TOKEN_VARIABLE} must fit in a header. Use only ASCII letters, digits and punctuation.")
    if options.max_requests < 1:
        raise ValueError(f"--max_requests must be at least 1, not {options.max_requests}.")

    classify = load_pipeline(options)
    # This loads the text encoder before the first request. A threshold applies to any row, which a recall may not.
    text_names = [modality.name for modality in classify.model.config.modalities if modality.kind == "text"]
    classify([{name: "Hello."} for name in text_names], threshold=0.5)
    app = create_app(
        classify,
        token,
        options.max_requests,
        options.model,
        revision=resolve_revision(resolve_checkpoint(options.model)),
        access_log=sys.stdout if options.access_log else None,
    )
    with create_listener(host, [options.port]) as listener:
        logger.info("Serving at %s/docs. Ctrl+C stops it.", get_listener_url(listener))
        run_server(app, listener)
