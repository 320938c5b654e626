import socket
import subprocess
import sys

import pytest
from hub.loopback_hub import WRITE_TOKEN, LoopbackHub
from huggingface_hub import constants

# `datasets` also queries a second server beside the Hub, and continues if that fails.
LOOPBACK_GUARD = """
import sys
def reject_remote_host(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise OSError(f"A test may not resolve {arguments[0]}")
sys.addaudithook(reject_remote_host)
"""


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub that this process and its subprocesses use."""
    server = LoopbackHub()
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            raise OSError(f"A test may not resolve {host}")
        return getaddrinfo(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    # The client derives the URL template of downloads from the endpoint once, when it is imported.
    url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    # Both libraries also keep a client with the endpoint that it was created with.
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    monkeypatch.setattr("datasets.config.HF_ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf-home" / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    variables = {
        "HF_ENDPOINT": server.url,
        "HF_TOKEN": WRITE_TOKEN,
        "HF_HOME": tmp_path / "hf-home",
        "HF_HUB_CACHE": tmp_path / "hf-home" / "hub",
        "HF_HUB_DISABLE_XET": 1,
        "HF_HUB_DISABLE_TELEMETRY": 1,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def run_in_subprocess(hub, tmp_path):
    """A function that runs Python code in a new process, and returns the lines of its output."""

    def run_code(code):
        command = [sys.executable, "-c", LOOPBACK_GUARD + code]
        process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, stdin=subprocess.DEVNULL)
        assert process.returncode == 0, process.stderr
        return process.stdout.splitlines()

    return run_code
