"""Revisions, download errors and Hub arguments. The Hub is a loopback server or a prepared cache."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants
from tiny import create_tiny_model
from transformers import AutoModel, AutoProcessor

from mmseq2set.model.pretrained import resolve_revision

COMMIT = "a" * 40


@pytest.fixture
def hub_cache(text_encoder, tmp_path, monkeypatch):
    """A cache with one model, fetched by its commit, while the Hub is offline."""
    shutil.copytree(text_encoder, tmp_path / "cache" / "models--some--bert" / "snapshots" / COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache"


def test_model_fetched_by_commit_is_found_offline(hub_cache, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub_cache))
    assert resolve_revision("some/bert") == COMMIT
    with pytest.raises(OSError, match=r"'some/other' is not in the Hub cache.*offline"):
        resolve_revision("some/other")


@pytest.mark.parametrize("tuned_layers", [0, 1])
def test_cache_dir_reaches_the_encoders(hub_cache, tuned_layers, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_CACHE", str(hub_cache))
        encoder = {"model": "some/bert", "tuned_layers": tuned_layers}
        model = create_tiny_model(modalities=[{"name": "text", "encoder": encoder}])
        expected = model.generate_set(**model.processor(text="we won")).probabilities
        model.save_pretrained(tmp_path / "model")
    with pytest.raises(OSError, match="'some/bert' is not in the Hub cache"):
        AutoProcessor.from_pretrained(tmp_path / "model")(text="we won")
    processor = AutoProcessor.from_pretrained(tmp_path / "model", cache_dir=hub_cache, local_files_only=True)
    model = AutoModel.from_pretrained(tmp_path / "model", cache_dir=hub_cache, local_files_only=True)
    assert model.generate_set(**processor(text="we won")).probabilities.allclose(expected)


@pytest.mark.parametrize(
    ("status", "error_code", "message"),
    [(403, "GatedRepo", "is gated"), (429, "", "rate limit"), (404, "RepoNotFound", "is neither a directory nor")],
)
def test_download_error_names_the_model_and_the_cause(status, error_code, message, tmp_path, monkeypatch):
    authorizations = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            authorizations.append(self.headers["Authorization"])
            self.send_response(status)
            self.send_header("X-Error-Code", error_code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's retries
        try:
            with pytest.raises(OSError, match=f"'some/bert' .*{message}"):
                resolve_revision("some/bert", COMMIT, {"token": "secret", "cache_dir": tmp_path})
        finally:
            server.shutdown()
    assert set(authorizations) == {"Bearer secret"}
