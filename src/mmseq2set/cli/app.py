"""`mmseq2set app`."""

import logging
from argparse import Namespace

from .flags import Subparsers
from .predict import add_model_options, load_pipeline

logger = logging.getLogger(__name__)

DEFAULT_PORTS = range(7860, 7960)


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("app", help="try a model on a local web page")
    add_model_options(parser)
    parser.add_argument("--port", type=int, help=f"on 127.0.0.1 (default: the first free port from {DEFAULT_PORTS[0]})")
    parser.set_defaults(run=run_command)


def run_command(options: Namespace) -> None:
    from ..serving.app import create_app, create_listener, get_listener_url, run_server
    from ..serving.page import supports_page

    classify = load_pipeline(options)
    if not supports_page(classify.model.config):
        raise ValueError("This model takes only feature arrays, which cannot be typed or recorded. Use `predict`.")
    app = create_app(classify, model_name=options.model)
    with create_listener("127.0.0.1", DEFAULT_PORTS if options.port is None else [options.port]) as listener:
        logger.info("The page is at %s/. Ctrl+C stops it.", get_listener_url(listener))
        run_server(app, listener)
