"""The JSON API on a real server, compared with the pipeline's own predictions."""

import http.client
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace
from urllib.parse import urlsplit

import hypothesis
import pytest
import requests
import schemathesis
import torch
from inference.multimodal_run import get_multimodal_run
from prometheus_client.parser import text_string_to_metric_families
from serving.live_server import TIMEOUT_SECONDS, GatedPipeline, start_server, wait_until
from transformers import pipeline

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.serving import app, middleware
from mmseq2set.serving.middleware import is_local_request
from mmseq2set.serving.schemas import FILE_KINDS

MULTIPART_HEADERS = {"Content-Type": "multipart/form-data; boundary=b"}
MULTIPART_BODY = (
    b'--b\r\nContent-Disposition: form-data; name="text"\r\n\r\nwow\r\n'
    b'--b\r\nContent-Disposition: form-data; name="image"; filename="a.ppm"\r\n\r\nP6 1 1 255 abc\r\n--b--\r\n'
)


@pytest.fixture(scope="module")
def classify():
    """A pipeline with a random model that has every kind of modality."""
    config = mmseq2set.MMS2SConfig.from_pretrained(get_multimodal_run().model)
    context = replace(config.modalities[0], name="context", kind="context", columns=[])
    config.modalities = [*config.modalities, context, {"name": "face", "size": 3}]
    torch.manual_seed(0)
    return pipeline("label-set-prediction", model=mmseq2set.MMS2SModel(config).eval(), device="cpu")


@pytest.fixture(scope="module")
def url(classify):
    with start_server(classify) as url:
        yield url


class StubPipeline:
    """Calls `function` in place of a pipeline."""

    def __init__(self, classify, function):
        self.model = SimpleNamespace(config=classify.model.config)
        self.function = function

    def __call__(self, rows, **options):
        return self.function(rows)


def post_rows(url, *rows, **options):
    return requests.post(f"{url}/predict", json={"inputs": rows}, timeout=TIMEOUT_SECONDS, **options)


def assert_predictions_close(predictions, expected_predictions):
    for prediction, expected in zip(predictions, expected_predictions, strict=True):
        assert prediction["id"] == expected["id"]
        assert prediction["modalities"] == expected["modalities"]
        assert prediction["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)


@contextmanager
def send_request(url, body, path="/predict", content_length=None, headers=None):
    """Yield a connection whose response is unread. With a larger `content_length`, the request is incomplete."""
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("POST", path, body, {"Content-Length": str(content_length or len(body)), **(headers or {})})
        yield connection


def test_json_rows_match_pipeline(url, classify):
    rows = [
        {"text": "we won"},
        {"id": "b", "text": "wow", "context": ["we lost", "secret"], "face": [[1, 2, 3], [0.5, 0, -1]]},
        {"id": 7, "face": [1, 2, 3], "context": "we won", "text": None},
        {"face": []},
    ]
    assert_predictions_close(post_rows(url, *rows).json(), classify(rows))
    assert post_rows(url).json() == []
    body_with_bom = b"\xef\xbb\xbf" + json.dumps({"inputs": rows}).encode()  # saved by Notepad, sent by `curl -d`
    assert_predictions_close(requests.post(f"{url}/predict", data=body_with_bom).json(), classify(rows))


def test_query_options_reach_pipeline(url):
    (prediction,) = post_rows(url, {"text": "we won"}, params={"explain": "true", "top_k": 1}).json()
    assert prediction["explanations"]
    assert len(prediction["top_sets"]) == 1
    assert post_rows(url, {"text": "we won"}, params={"threshold": 1e-6}).json()[0]["labels"] == ["happy", "surprise"]
    assert "The options are top_k, " in post_rows(url, params={"transcriber": "a"}).json()["error"]


def test_concurrent_long_and_short_requests_match_pipeline(url, classify, monkeypatch):
    monkeypatch.setattr("mmseq2set.serving.scheduler.TIME_SLICE_SECONDS", 0)
    rows = [{"text": f"we won {'wow ' * word_count}"} for word_count in (1, 70, 2, 80, 90)]
    expected_predictions = [classify([row], explain=True)[0] for row in rows]
    with ThreadPoolExecutor(len(rows)) as executor:
        predictions = list(executor.map(lambda row: post_rows(url, row, params={"explain": True}).json()[0], rows))
    assert_predictions_close(predictions, expected_predictions)
    for prediction, expected in zip(predictions, expected_predictions, strict=True):
        for label, explanation in expected["explanations"].items():
            expected_weights = pytest.approx(explanation["steps"]["text"]["weights"], abs=1e-4)
            assert prediction["explanations"][label]["steps"]["text"]["weights"] == expected_weights


def test_uploads_match_pipeline_and_are_deleted(url, classify, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    video_path, *image_paths = (get_multimodal_run().root / name for name in ("1.mp4", "0.png", "2.png"))
    files = [("video", ("../../a.mp4", video_path.read_bytes()))]
    files += [("image", ("a.png", path.read_bytes())) for path in image_paths]
    form = {"id": "post", "text": "wow", "context": ["we won", "we lost"], "face": "[1, 2, 3]", "audio": ""}
    expected = classify(form | {"face": [1, 2, 3], "audio": None, "video": video_path, "image": image_paths})
    assert_predictions_close(requests.post(f"{url}/upload", form, files=files).json(), [expected])
    for files, message in [
        ({"audio": ("my call.wav", b"no sound")}, "Row 0: my call.wav is damaged"),
        ([("audio", video_path.read_bytes())] * 2, "audio takes one file"),
        ({"text": b"we won"}, "text takes no file"),
        ({"text": (None, "")}, "The form is empty"),
    ]:
        response = requests.post(f"{url}/upload", files=files)
        assert response.status_code == 422
        assert response.json()["error"].startswith(message)
    assert not list(tmp_path.glob("mmseq2set-*"))


@pytest.mark.parametrize("path", ["/upload", "/page/predict"])
def test_truncated_form_returns_400(url, path):
    def post_prefix(length):
        return requests.post(url + path, MULTIPART_BODY[:length], headers=MULTIPART_HEADERS).status_code

    assert post_prefix(len(MULTIPART_BODY)) == 200
    assert {post_prefix(length) for length in range(0, len(MULTIPART_BODY) - 2, 5)} == {400}


def test_uploaded_transcript_gives_timeline_with_its_speakers(url):
    subtitles = "1\n00:00:01,000 --> 00:00:02,500\nAnn: we won\n\n2\n00:00:03,000 --> 00:00:04,000\nBob: we lost\n"
    response = requests.post(f"{url}/upload", files={"transcript": ("a.srt", subtitles)})
    assert response.ok, response.text
    (prediction,) = response.json()
    utterances = [(item["start"], item["speaker"], item["transcript"]) for item in prediction["timeline"]]
    assert utterances == [(1, "Ann", "we won"), (3, "Bob", "we lost")]


def test_paths_and_urls_are_never_read(url):
    video_path = str(get_multimodal_run().root / "1.mp4")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        video_url = f"http://127.0.0.1:{listener.getsockname()[1]}/1.mp4"
        for row in [{name: value} for name in FILE_KINDS for value in (video_path, video_url)]:
            form_responses = [requests.post(url + path, row) for path in ("/upload", "/page/predict")]
            for response in (post_rows(url, row), *form_responses):
                assert response.status_code == 422
                assert "reads no paths or URLs" in response.json()["error"]
        for path in ("/page/predict", "/page/audio"):
            assert requests.post(url + path, {"recording": video_path}).status_code == 422
        assert [post_rows(url, row).status_code for row in (video_path, {"face": video_path})] == [422, 422]
        assert requests.post(f"{url}/predict", json={"inputs": video_path}).status_code == 422
        assert post_rows(url, {"text": video_path}).json()[0]["modalities"] == ["text"]
        concat_script = f"ffconcat version 1.0\nfile '{video_path}'\n"
        for playlist in (concat_script, f"#EXTM3U\n#EXTINF:1,\n{video_url}\n#EXT-X-ENDLIST\n"):
            assert requests.post(f"{url}/upload", files={"audio": ("a.m3u8", playlist)}).status_code == 422
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert requests.get(f"{url}/%2e%2e/page.py").status_code == 404


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('{"inputs": [{"text": "a"}, {"txt": "a"}]}', "inputs.1.txt: This model takes text, "),
        ('{"text": "a"}', 'Send {"inputs": [{"text"'),
        ('{"inputs": [{"face": [1, 2]}]}', "at least 3 items"),
        ('{"inputs": [{"face": [1, 2, NaN]}]}', "finite"),
        ('{"inputs": [{"face": [1, 2, 1e300]}]}', "NaN or infinity"),
        ('{"inputs": [{"\\ud800": "\\ud800"}]}', "inputs.0"),
        (json.dumps({"inputs": [{"text": "a" * 100_001}]}), "at most 100000 characters"),
        (json.dumps({"inputs": [{"face": [[0, 0, 0]] * 10_001}]}), "at most 10000 items"),
        (json.dumps({"inputs": [{}] * 1025}), "at most 1024 items"),
        ("[" * 100_000, "not JSON"),
        ('{"inputs": [{"text": "é"}]}'.encode("cp1252"), "not JSON in UTF-8"),
    ],
    ids=range(11),
)
def test_invalid_body_returns_422_with_cause(url, body, message):
    response = requests.post(f"{url}/predict", body)
    assert response.status_code == 422
    assert message in response.json()["error"]


def test_excessive_explanation_work_is_rejected(url):
    response = post_rows(url, *[{"text": "word " * 1000}] * 1024, params={"explain": True})
    assert response.status_code == 422
    assert "too much text for explain=true" in response.json()["error"]


def test_oversized_request_is_rejected_with_or_without_content_length(url):
    with send_request(url, b"{", content_length=(16 << 20) + 1) as connection:
        assert connection.getresponse().status == 413
    response = requests.post(f"{url}/predict", (b" " * (1 << 20) for _ in range(17)))
    assert response.status_code == 413
    assert "16 MB" in response.json()["error"]
    assert requests.post(f"{url}/upload", files=[("image", b"x")] * 33).status_code == 400


def test_stalled_request_times_out_and_frees_its_slot(classify, monkeypatch):
    monkeypatch.setattr(middleware, "IDLE_TIMEOUT_SECONDS", 0.5)
    with start_server(classify, max_requests=1) as url, send_request(url, b"{", content_length=100) as connection:
        assert connection.getresponse().status == 408
        wait_until(lambda: post_rows(url, {"text": "wow"}).ok)


@pytest.mark.parametrize("idle_timeout", [0.5, 600])
def test_unread_response_blocks_neither_its_slot_nor_shutdown(classify, monkeypatch, idle_timeout):
    monkeypatch.setattr(middleware, "IDLE_TIMEOUT_SECONDS", idle_timeout)
    monkeypatch.setattr(app, "SHUTDOWN_TIMEOUT_SECONDS", 0.1)
    stub = StubPipeline(classify, lambda rows: [{"labels": [], "id": "a" * (32 << 20)} for _ in rows])
    with ExitStack() as stack, start_server(stub, max_requests=1) as url:  # the connection outlives the server
        connection = stack.enter_context(send_request(url, b'{"inputs": [{}]}'))
        assert connection.sock.recv(1, socket.MSG_PEEK)
        if idle_timeout < 1:
            wait_until(lambda: post_rows(url).ok)
        else:
            assert post_rows(url).status_code == 429


def test_full_queue_returns_429_and_disconnection_frees_slot(classify):
    gated = GatedPipeline(classify)
    with start_server(gated, max_requests=2) as url, ThreadPoolExecutor() as executor:
        first_response = executor.submit(post_rows, url, {"id": "first", "text": "wow"})
        wait_until(lambda: gated.calls)
        with send_request(url, b'{"inputs": [{"id": "disconnected"}]}'):
            wait_until(lambda: requests.post(f"{url}/predict").status_code == 429)
            assert requests.get(f"{url}/health").json()["status"] == "ok"
        wait_until(lambda: requests.post(f"{url}/predict").status_code == 422)
        gated.gate.set()
        assert first_response.result().ok
        assert post_rows(url, {"id": "last"}).ok
    assert gated.calls == [["first"], ["last"]]


@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        ("/predict?explain=true", json.dumps({"inputs": [{"text": "word " * 200}]}).encode(), {}),
        ("/upload", MULTIPART_BODY, MULTIPART_HEADERS),
        ("/page/predict", MULTIPART_BODY, MULTIPART_HEADERS),
    ],
    ids=["explain", "upload", "page"],
)
def test_disconnection_cancels_running_job(classify, tmp_path, monkeypatch, path, body, headers):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    events = []

    def compute_forever(rows):
        events.append("started")
        try:
            while True:
                torch.nn.Identity()(None)
        finally:
            events.append("stopped")

    with start_server(StubPipeline(classify, compute_forever)) as url:
        with send_request(url, body, path, headers=headers):
            wait_until(lambda: events)
        wait_until(lambda: "stopped" in events and not list(tmp_path.iterdir()))


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.test"},
        {"Origin": "http://example.test"},
        {"Origin": "null"},
        {"X-Forwarded-For": "127.0.0.1"},
        {"Forwarded": "for=192.0.2.1"},
        {"X-Real-IP": "192.0.2.1"},
        {"Via": "1.1 proxy"},
    ],
)
def test_non_local_request_returns_403(url, headers):
    assert post_rows(url, headers=headers).status_code == 403
    assert requests.get(url, headers=headers).status_code == 403


def test_http_1_0_and_remote_peers_are_not_local():
    scope = {"headers": [(b"host", b"127.0.0.1:8000")], "http_version": "1.1", "client": ("127.0.0.1", 1)}
    assert is_local_request(scope)
    assert not is_local_request(scope | {"http_version": "1.0"})
    assert not is_local_request(scope | {"client": ("192.0.2.1", 1)})


def test_token_is_required_for_post_requests(classify):
    with start_server(classify, token="s3cret") as url:
        credentials = ["", "Bearer", "Bearer s3cre", "Bearer é", "Basic s3cret", "Bearer s3cret"]
        proxy_headers = {"Host": "example.test", "X-Forwarded-For": "192.0.2.1"}
        responses = [post_rows(url, headers=proxy_headers | {"Authorization": value}) for value in credentials]
        assert [response.status_code for response in responses] == [401] * 5 + [200]
        assert requests.post(f"{url}/upload", {"text": "wow"}).status_code == 401
        assert requests.get(f"{url}/health").ok
        assert requests.get(f"{url}/metrics").status_code == 401
        assert requests.get(f"{url}/metrics", headers={"Authorization": "Bearer s3cret"}).ok
        assert requests.get(f"{url}/page/model").status_code == 404


def test_health_names_model_and_versions(classify, tmp_path):
    with start_server(classify, model_name=str(tmp_path / "complaints"), revision="abc") as url:
        health = requests.get(f"{url}/health").json()
    assert health == {"status": "ok", "model": "complaints", "revision": "abc", "version": mmseq2set.__version__}


def test_metrics_and_access_log_count_requests_and_contain_no_input(classify):
    access_log = io.StringIO()
    with start_server(classify, access_log=access_log) as url:
        post_rows(url, {"id": "secret", "text": "secret"}, {"text": "wow"}, params={"threshold": 1e-6})
        post_rows(url, {"text": "secret"}, params={"secret": "secret"})
        requests.post(f"{url}/upload", files={"audio": ("secret.wav", b"secret")})
        requests.get(f"{url}/secret")
        requests.get(f"{url}/health", headers={"X-Forwarded-For": "secret"})
        metrics_text = requests.get(f"{url}/metrics").text
    records = [json.loads(line) for line in access_log.getvalue().splitlines()]
    assert [(record["method"], record["route"], record["status"], record["row_count"]) for record in records] == [
        ("POST", "/predict", 200, 2),
        ("POST", "/predict", 422, 0),
        ("POST", "/upload", 422, 0),
        ("GET", "other", 404, 0),
        ("GET", "/health", 403, 0),
        ("GET", "/metrics", 200, 0),
    ]
    values = {
        (sample.name.removeprefix("mmseq2set_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(metrics_text)
        for sample in family.samples
    }
    assert values["requests_total", "POST", "/predict", "200"] == 1
    assert values["request_duration_seconds_count", "/predict"] == 2
    assert values["rows_total",] == values["labels_total", "happy"] == 2
    assert values["requests_in_flight",] == 1
    assert "secret" not in access_log.getvalue() + metrics_text


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_non_loopback_host_requires_token(monkeypatch, host):
    monkeypatch.setenv("MMSEQ2SET_TOKEN", " ")
    with pytest.raises(SystemExit, match="needs a token"):
        main(["serve", "no-model", "--host", host])  # without a model, nothing can start to listen


def test_openapi_page_loads_only_local_resources(url):
    links = re.findall(r'(?:src|href)="(.*?)"', requests.get(f"{url}/docs").text)
    assert links
    assert all(link.startswith("/") and requests.get(url + link).ok for link in links)


@pytest.mark.parametrize("path", ["/predict", "/upload"])
def test_generated_requests_get_responses_that_match_schema(url, path):
    operation = schemathesis.openapi.from_url(f"{url}/openapi.json")[path]["POST"]
    strategies = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

    @hypothesis.given(hypothesis.strategies.one_of(*strategies))
    @hypothesis.settings(
        max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=[*hypothesis.HealthCheck]
    )
    def check_response(case):
        response = case.call()
        assert response.status_code < 500
        operation.validate_response(response)

    check_response()


def is_listening(url):
    with suppress(requests.ConnectionError):
        return requests.get(f"{url}/health").ok
    return False


def test_sigterm_completes_requests_in_flight_and_deletes_uploads(tmp_path):
    code = "from mmseq2set.serving import app; app.SHUTDOWN_TIMEOUT_SECONDS = 3; from mmseq2set.cli import main; main()"
    arguments = [sys.executable, "-c", code, "serve", str(get_multimodal_run().model), "--port", "0"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    body = b'{"inputs": [{"text": "wow"}]}'
    with (
        subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=environment) as process,
        ExitStack() as stack,
    ):
        stack.callback(process.kill)
        url = next(url for line in process.stderr for url in re.findall(r"http://[\d.:]+", line))
        stack.enter_context(send_request(url, MULTIPART_BODY, "/upload", 10_000, MULTIPART_HEADERS))
        connection = stack.enter_context(send_request(url, body[:1], content_length=len(body)))
        wait_until(lambda: is_listening(url) and list(tmp_path.glob("mmseq2set-*")))
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_listening(url))
        connection.send(body[1:])
        assert json.load(connection.getresponse())[0]["modalities"] == ["text"]
        _, log = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0
    assert "Traceback" not in log
    assert not list(tmp_path.glob("mmseq2set-*"))
