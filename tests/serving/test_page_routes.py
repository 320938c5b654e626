"""The routes behind the web page, compared with the files that the command line writes."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import requests
from inference.multimodal_run import get_multimodal_run
from serving.live_server import start_server, wait_until
from serving.page_files import get_upload_directory, transcribe_by_duration
from tiny import create_tiny_model
from transformers import pipeline

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.media.transcription import Transcriber
from mmseq2set.serving import page_results

TASK = "label-set-prediction"


@pytest.fixture(scope="module")
def classify():
    return pipeline(TASK, model=get_upload_directory() / "model", device="cpu")


@pytest.fixture(scope="module")
def url(classify):
    with start_server(classify) as url:
        yield url


@pytest.fixture(autouse=True)
def mock_transcriber(monkeypatch):
    monkeypatch.setattr(Transcriber, "__call__", transcribe_by_duration)


def post_files(url, contents_by_name, route="predict", **options):
    """Return the last message of the response."""
    files = [("files", (name, content)) for name, content in contents_by_name.items()]
    return json.loads(requests.post(f"{url}/page/{route}", files=files, params=options).text.splitlines()[-1])


def get_result_url(url, message):
    return f"{url}/page/results/{message['result']['id']}"


@pytest.mark.parametrize(
    ("names", "suffixes"),
    [
        (["years.csv"], [".csv", ".jsonl"]),
        (["long.wav"], [".csv", ".jsonl", ".vtt"]),
        (["meeting.wav", "meeting.vtt"], [".jsonl", ".vtt"]),
        (["short.wav", "my <b>holiday.mp4", "long.wav", "clip.mp4"], [".csv", ".jsonl"]),
    ],
    ids=["table", "recording", "transcript", "recordings"],
)
def test_downloads_equal_command_line_output(url, names, suffixes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("years.csv").write_text("id;transcript;labels\n007;we won;a\n8;;b\n9;=wow we lost;a\n")
    for name in set(names) - {"years.csv"}:
        shutil.copy(get_upload_directory() / name, name)
    result_url = get_result_url(url, post_files(url, {name: Path(name).read_bytes() for name in names}))
    for suffix in suffixes:
        main(["predict", str(get_upload_directory() / "model"), *names, "--skip-bad-media", "--output", f"out{suffix}"])
        assert requests.get(f"{result_url}/predictions{suffix}").text == Path(f"out{suffix}").read_bytes().decode()
    source = "out.csv" if ".csv" in suffixes else "out.jsonl"
    main(["summarize", source, "--output", "summary.csv"])
    assert requests.get(f"{result_url}/summary.csv").content == Path("summary.csv").read_bytes()


def test_summary_quotes_text_column_with_reserved_name(url):
    table = "transcript,other\n" + "we won,a much longer sentence than the other one\n" * 3
    result_url = get_result_url(url, post_files(url, {"a.csv": table}, text_column="transcript"))
    report = requests.get(f"{result_url}/summary.html", params={"text_column": "transcript"}).text
    assert "we won" in report
    assert "much longer" not in report


def test_table_reads_only_uploaded_files(url):
    image_path = get_multimodal_run().root / "0.png"
    for path in (image_path, image_path.with_name("missing.png"), "../0.png"):
        for files in ({"a.csv": f"text,image\nwe won,{path}\n"}, {"a.txt": f"{path}\n"}):
            assert "reads only the files that you choose" in post_files(url, files)["error"]
    message = post_files(url, {"a.csv": "text,image\nwe won,0.png\n", "0.png": image_path.read_bytes()})
    assert message["result"]["rowCount"] == 1
    assert requests.get(f"{get_result_url(url, message)}/rows/0").json()["modalities"] == ["text", "image"]


def test_table_of_array_files_is_rejected(classify, tmp_path):
    np.save(tmp_path / "face.npy", np.ones(3))
    config = mmseq2set.MMS2SConfig.from_pretrained(get_upload_directory() / "model")
    config.modalities = [config.modalities[0], {"name": "face", "size": 3}]
    with start_server(pipeline(TASK, model=mmseq2set.MMS2SModel(config).eval(), device="cpu")) as url:
        assert "NumPy file" in post_files(url, {"a.csv": f"text,face\nwow,{tmp_path / 'face.npy'}\n"})["error"]
        assert post_files(url, {"a.csv": "text,face\nwow,[1 2 3]\n"})["result"]["rowCount"] == 1


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"old.xls": "x"}, "The format of old.xls is not supported. Save a spreadsheet as .xlsx"),
        ({"my book.xlsx": "x"}, "book.xlsx is not a valid .xlsx file"),
        ({"empty.csv": "text\n"}, ".csv has no rows"),
        ({"a?.csv": "text\nwow\n", "a*.csv": "text\nwow\n"}, "Two files have the name a*.csv"),
    ],
)
def test_invalid_files_are_reported_by_client_name(url, files, message):
    error = post_files(url, files)["error"]
    assert message in error
    assert "mmseq2set-uploads" not in error


@pytest.mark.parametrize("name", ["../../a.csv", "C:\\a #t=1.CSV", "语" * 200 + ".csv", "..a.csv"])
def test_any_file_name_is_saved_inside_the_upload_directory(url, name, tmp_path, monkeypatch):
    directory = tmp_path / "a" / "b"
    directory.mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(directory))
    assert post_files(url, {name: "text\nwow\n"})["result"]["rowCount"] == 1
    wait_until(lambda: [path.name for path in tmp_path.rglob("*.*")] == ["predictions.pickle"])


@pytest.mark.parametrize(
    ("table", "expected_column"),
    [
        ("id,Comment,summary\n1,wow,a far longer sentence than the comment\n", "Comment"),
        ("title,body\nWe won it,We lost the second one by far\nWe did not,It was a long game for us\n", "body"),
        ("id,image\n1,a.png\n", ""),
    ],
)
def test_preview_selects_text_column(url, table, expected_column):
    assert post_files(url, {"a.csv": table}, "table")["textColumn"] == expected_column


def test_results_are_deleted_on_request_overflow_and_shutdown(classify, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(page_results, "MAX_STORED_RESULTS", 2)
    with ExitStack() as stack:
        url = stack.enter_context(start_server(classify))
        result_urls = [get_result_url(url, post_files(url, {"a.csv": "text\nwow\n"})) for _ in range(3)]
        requests.delete(result_urls[1])
        assert [requests.get(f"{result_url}/rows/0").status_code for result_url in result_urls] == [404, 404, 200]
        for path in ("rows/1", "rows/-1", "predictions.pickle", "summary.pickle", "summary.csv?group=missing"):
            response = requests.get(f"{result_urls[2]}/{path}")
            assert response.status_code == 422
            assert str(tmp_path) not in response.text
        assert len(list(tmp_path.glob("mmseq2set-result-*"))) == 1
    assert not list(tmp_path.iterdir())


def test_result_that_is_deleted_during_summary_leaves_no_file(url, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    result_url = get_result_url(url, post_files(url, {"a.csv": "text\nwow\nwe won\n"}))

    def summarize_then_delete(*arguments, **options):
        summary = mmseq2set.summarize(*arguments, **options)
        requests.delete(result_url)
        return summary

    monkeypatch.setattr(page_results, "summarize", summarize_then_delete)
    assert requests.get(f"{result_url}/summary.html").ok
    wait_until(lambda: not list(tmp_path.iterdir()))


def test_api_schema_describes_families_and_sentences(url):
    text = "We won the game, and it was unreal. " * 8
    (prediction,) = requests.post(f"{url}/predict?family=sentiment", json={"inputs": [{"text": text}]}).json()
    assert list(prediction["families"]) == ["sentiment"]
    schemas = requests.get(f"{url}/openapi.json").json()["components"]["schemas"]
    assert prediction.keys() <= schemas["PredictionResponse"]["properties"].keys()
    assert prediction["sentences"][0].keys() == schemas["Sentence"]["properties"].keys()


def test_port_in_use_error_names_flag(url):
    port = urlsplit(url).port
    with pytest.raises(SystemExit, match=f"Port {port} is in use.*--port"):
        main(["app", str(get_multimodal_run().model), "--port", str(port)])


def test_feature_only_model_has_no_page(tmp_path):
    create_tiny_model().save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="only feature arrays"):
        main(["app", str(tmp_path)])
