"""Runs the application on a real uvicorn server on loopback."""

import threading
import time
from contextlib import contextmanager

from mmseq2set.serving.app import create_app, create_listener, create_server, get_listener_url

TIMEOUT_SECONDS = 60


@contextmanager
def start_server(classify, **app_options):
    """Yield the server's URL."""
    server = create_server(create_app(classify, **app_options))
    with create_listener("127.0.0.1", [0]) as listener:
        url = get_listener_url(listener)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(TIMEOUT_SECONDS)
            assert not thread.is_alive()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class GatedPipeline:
    """Records the row ids of each call to a pipeline, and blocks the call until `gate` is set."""

    def __init__(self, classify):
        self.classify = classify
        self.model = classify.model
        self.calls = []
        self.gate = threading.Event()

    def __call__(self, rows, **options):
        self.calls.append([row["id"] for row in rows])
        self.gate.wait(TIMEOUT_SECONDS)
        return self.classify(rows, **options)
