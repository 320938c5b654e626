"""The web page in a real browser, at laptop and phone width. All tests share the browser and a tiny model."""

import re
import runpy
import shutil
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import pandas as pd
import pytest
import torch
from inference.multimodal_run import get_multimodal_run
from serving.live_server import TIMEOUT_SECONDS, start_server, wait_until
from serving.page_files import FAMILIES, LABELS, REVIEW_COUNT, get_upload_directory, transcribe_by_duration
from transformers import pipeline

from mmseq2set.cli import main
from mmseq2set.media.transcription import Transcriber

playwright_api = pytest.importorskip("playwright.sync_api")
expect = playwright_api.expect

VIEWPORTS = {"laptop": {"width": 1280, "height": 720}, "phone": {"width": 390, "height": 700}}
SCREENSHOT_SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "take_screenshots.py"))
SYNTHETIC_MICROPHONE_FLAGS = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
SINGLE_RENDERER_FLAGS = ["--disable-site-isolation-trials", "--renderer-process-limit=1"]  # saves a process per load
BROWSER_FLAGS = [*SCREENSHOT_SCRIPT["BROWSER_FLAGS"], *SYNTHETIC_MICROPHONE_FLAGS, *SINGLE_RENDERER_FLAGS]
PARAGRAPH = "We won the first game 😍 and it was unreal. " + "Then we lost a secret game that nobody saw. " * 7


@pytest.fixture(scope="module")
def browser():
    executable_path = shutil.which("chromium")
    if not executable_path:
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with (
        playwright_api.sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=executable_path, args=BROWSER_FLAGS)) as browser,
    ):
        yield browser


@pytest.fixture(scope="module")
def shared_page(browser):
    return browser.new_page()


@pytest.fixture(scope="module")
def classify():
    return pipeline("label-set-prediction", model=get_upload_directory() / "model", device="cpu")


@pytest.fixture(scope="module")
def url(classify):
    with start_server(classify, model_name="runs/complaints") as url:
        yield url


@pytest.fixture
def transcriber_gate(monkeypatch):
    """Replaces Whisper by `transcribe_by_duration`, which first waits for this event."""
    gate = threading.Event()
    gate.set()

    def transcribe(transcriber, values):
        gate.wait(TIMEOUT_SECONDS)
        return transcribe_by_duration(transcriber, values)

    monkeypatch.setattr(Transcriber, "__call__", transcribe)
    yield gate
    gate.set()


@pytest.fixture(params=VIEWPORTS)
def page(request, shared_page, url, transcriber_gate):
    """The reloaded page. Afterwards, asserts no script error, no request to another host and no horizontal overflow."""
    errors = []
    hosts = set()
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "request": lambda http_request: hosts.add(urlsplit(http_request.url.removeprefix("blob:")).hostname),
    }
    for event, listener in listeners.items():
        shared_page.on(event, listener)
    shared_page.set_viewport_size(VIEWPORTS[request.param])
    shared_page.emulate_media(color_scheme="light")
    shared_page.goto(url)
    yield shared_page
    for event, listener in listeners.items():
        shared_page.remove_listener(event, listener)
    assert shared_page.evaluate("document.documentElement.scrollWidth") <= VIEWPORTS[request.param]["width"]
    assert not errors
    assert hosts <= {"127.0.0.1", None}


laptop_only = pytest.mark.parametrize("page", ["laptop"], indirect=True)
phone_only = pytest.mark.parametrize("page", ["phone"], indirect=True)


def choose_files(page, *names):
    page.locator("input[name=files]").set_input_files([get_upload_directory() / name for name in names])


def submit_form(page, text=None, files=()):
    """Return the prediction panel."""
    if text is not None:
        page.get_by_role("textbox", name="Text").fill(text)
    if files:
        choose_files(page, *files)
    page.get_by_role("button", name="Predict", exact=True).click()
    return page.get_by_label("Prediction", exact=True)


def download_file(page, group_name, format_name, directory):
    with page.expect_download() as download_info:
        page.get_by_role("group", name=group_name).get_by_role("button", name=format_name).click()
    path = directory / download_info.value.suggested_filename
    download_info.value.save_as(path)
    return path


def set_threshold(monkeypatch, classify, threshold):
    monkeypatch.setattr(classify, "default_options", replace(classify.default_options, threshold=threshold))


def get_player_state(page):
    return page.locator("audio").evaluate("player => [player.paused, player.currentTime]")


@pytest.fixture(scope="module")
def command_line_directory(tmp_path_factory):
    """A directory with what `predict` and `summarize` write for the workbook of reviews."""
    directory = tmp_path_factory.mktemp("command-line")
    inputs = [str(get_upload_directory() / name) for name in ("model", "reviews.xlsx")]
    main(["predict", *inputs, "--text-column", "review", "--output", str(directory / "predictions.csv")])
    options = ["--by", "product", "--by", "date:month", "--text-column", "review", "--title", "Summary of reviews.xlsx"]
    main(["summarize", str(directory / "predictions.csv"), *options, "--output", str(directory / "summary.html")])
    return directory


def test_workbook_becomes_summary_in_one_visit(page, command_line_directory, tmp_path):
    choose_files(page, "reviews.xlsx")
    expect(page.get_by_label("Text column")).to_have_value("headline")
    page.get_by_label("Text column").select_option("review")
    expect(page.locator(".cell").first).to_contain_text(re.compile("we|wow"))
    panel = submit_form(page)
    expect(panel).to_contain_text("Predicted 2,000 rows")
    expect(page.frame_locator("iframe").get_by_role("heading", name="By product")).to_be_visible()

    predictions_path = download_file(page, "Download the predictions", "CSV", tmp_path)
    assert predictions_path.name == "reviews-predictions.csv"
    assert predictions_path.read_bytes() == (command_line_directory / "predictions.csv").read_bytes()
    report_path = download_file(page, "Download the summary", "HTML", tmp_path)
    assert report_path.read_bytes() == (command_line_directory / "summary.html").read_bytes()

    predictions = pd.read_csv(predictions_path, parse_dates=["date"])
    assert len(predictions) == REVIEW_COUNT
    multi_hot = predictions["labels"].str.replace(" ", "").str.get_dummies(",")
    expected = multi_hot.groupby([predictions["product"], predictions["date"].dt.strftime("%Y-%m")]).mean().stack()
    assert expected.nunique() > 2
    summary = pd.read_csv(download_file(page, "Download the summary", "CSV", tmp_path), index_col=[0, 1, 2])
    assert summary["fraction"][expected.index].tolist() == pytest.approx(expected.tolist(), abs=1e-4)

    panel.locator(".result-row").nth(1).click()
    expect(panel.locator(".row-details .words")).to_have_text(predictions["review"][1].removeprefix("'"))


@phone_only
def test_table_errors_name_the_controls_that_fix_them(page, tmp_path):
    choose_files(page, "years.xlsx")
    expect(page.get_by_role("alert")).to_contain_text("Choose one with “Sheet”,")
    page.get_by_label("Sheet", exact=False).and_(page.locator("select")).select_option("2025")
    expect(submit_form(page)).to_contain_text("Predicted 15 rows")
    assert len(pd.read_excel(download_file(page, "Download the predictions", "Excel", tmp_path))) == 15

    (tmp_path / "a.csv").write_bytes("Datum;Text\n01/02/2025;wir müssen\n03/04/2025;we won\n".encode("cp1252"))
    choose_files(page, tmp_path / "a.csv")
    expect(page.get_by_role("alert")).to_contain_text("set “Encoding” to its encoding")
    page.get_by_label("Encoding", exact=True).fill("cp1252")
    page.get_by_label("Encoding", exact=True).blur()
    expect(page.locator(".cell").first).to_have_text("wir müssen")
    expect(submit_form(page).get_by_role("alert")).to_contain_text("Choose a “Date order”")
    page.get_by_label("Date order").select_option("dmy")
    expect(page.frame_locator("iframe").locator("body")).to_contain_text("2025-02 to 2025-04")


@phone_only
def test_several_recordings_have_list_summary_and_own_timelines(page):
    panel = submit_form(page, files=["short.wav", "my <b>holiday.mp4", "long.wav"])
    expect(panel).to_contain_text("Predicted 3 files")
    expect(panel.locator("iframe")).to_be_visible()
    expect(panel.locator(".result-row").nth(1)).to_contain_text("my <b>holiday.mp4 is damaged")
    page.get_by_role("textbox", name="Text").fill("Typing does not discard the result of files.")
    panel.get_by_role("button", name="long.wav").click()
    panel.locator(".utterance").nth(1).click()
    expect(page.locator("audio")).to_have_js_property("duration", 40)
    expect(panel.get_by_role("button", name="Pause")).to_be_visible()
    assert get_player_state(page)[1] > 19.5


def test_timeline_can_be_saved_and_covers_whole_recording(page, tmp_path):
    panel = submit_form(page, files=["long.wav"])
    expect(panel.locator(".utterance")).to_have_count(3)
    expect(panel.locator(".scroller .axis span").last).to_have_text("0:40")
    assert panel.locator(".scroller .axis span").count() > 3
    assert download_file(page, "Download the predictions", "Subtitles", tmp_path).read_text().count("-->") == 3
    assert "seconds" in pd.read_csv(download_file(page, "Download the summary", "CSV", tmp_path))


def test_strip_click_selects_nearest_utterance_and_list_follows(page):
    panel = submit_form(page, files=["meeting.wav", "meeting.vtt"])
    expect(panel.locator(".lane-name")).to_have_text(["Ann", "Bob"])
    overview = panel.locator(".overview .lane")
    expect(overview).to_be_visible()
    assert panel.locator(".scroller .lane span").first.bounding_box()["width"] >= 23.5
    overview.click(position={"x": 0.95 * overview.bounding_box()["width"], "y": 10})  # after the last utterance
    last_utterance = panel.locator(".utterance").last
    expect(last_utterance).to_be_in_viewport(ratio=0.9)
    pause_button = panel.get_by_role("button", name="Pause")
    expect(pause_button).to_be_in_viewport(ratio=0.9)
    pause_button.click()
    is_paused, current_time = get_player_state(page)
    assert is_paused
    assert current_time >= 6 * 79

    last_block = panel.locator(".scroller .lane").last.locator("span").last
    last_block.scroll_into_view_if_needed()
    box = last_block.bounding_box()
    page.mouse.click(box["x"] - 2.5 * box["width"], box["y"] + 10)  # in the gap after Bob's previous utterance
    expect(panel.locator(".utterance.current")).to_contain_text("77.")
    expect(panel.locator(".utterance.current")).to_be_in_viewport(ratio=0.9)


@laptop_only
def test_label_filter_lists_only_matching_utterances(page, classify):
    utterances = classify(get_upload_directory() / "meeting.vtt")["timeline"]
    counts = {label: sum(label in utterance["labels"] for utterance in utterances) for label in LABELS}
    label = next(label for label, count in counts.items() if 0 < count < len(utterances))
    panel = submit_form(page, files=["meeting.vtt"])
    panel.get_by_label("Show utterances with").select_option(label)
    expect(panel.locator(".utterance:visible")).to_have_count(counts[label])
    expect(panel.get_by_role("button", name="Play")).to_be_hidden()


def test_leftover_text_or_recording_is_not_mixed_in(page):
    expect(submit_form(page, "wow secret").locator(".words")).to_have_text("wow secret")
    expect(submit_form(page, files=["short.wav"]).locator(".words")).to_have_text("we won")
    expect(submit_form(page, files=["clip.mp4"]).locator(".words")).to_have_text("we lost")
    assert not page.get_by_text("short.wav").count()
    for name in ("Remove", "Record"):  # the video does not cover them
        page.get_by_role("button", name=name, exact=True).click(trial=True)
    panel = submit_form(page, "wow")
    expect(panel.locator(".words")).to_have_text("wow")
    assert not panel.locator(".note").count()
    page.get_by_label("Both, as one message").check()
    expect(submit_form(page).locator(".note")).to_contain_text("The sound was not used")


def test_examples_give_results_and_name_only_emotional_voices(page, classify):
    page.get_by_role("button", name="I am furious").click()
    expect(page.locator(".words")).to_contain_text("I am furious")
    page.get_by_role("button", name="generated reviews").click()
    expect(page.frame_locator("iframe").locator("body")).to_contain_text("Kettle")

    def add_voices(route):
        prediction = route.fetch().json()
        for index, utterance in enumerate(prediction["timeline"]):
            utterance["voice"] = {"labels": ["anger" if index == 1 else "neutral"]}
        route.fulfill(json=prediction)

    with page.expect_response("**/rows/0") as response_info:
        page.get_by_role("button", name="A support call").click()
    expect(page.locator(".lane-name")).to_have_text(["Agent", "Customer"])
    expect(page.get_by_role("button", name="Play")).to_be_visible()
    assert "call.ogg" not in response_info.value.text()

    page.route("**/rows/0", add_voices, times=1)
    page.get_by_label("Predict from the transcript alone").uncheck()
    submit_form(page)
    expect(page.locator(".utterance", has_text="voice")).to_have_text([re.compile("furious.*in the voice: anger")])


def test_replaced_text_cancels_its_computation(page, classify, monkeypatch):
    events = []
    preprocess = classify.preprocess

    def preprocess_forever(rows, options):
        if rows[0]["text"] != PARAGRAPH:
            return preprocess(rows, options)
        events.append("started")
        try:
            while True:
                torch.nn.Identity()(threading.Event().wait(0.01))
        finally:
            events.append("stopped")

    monkeypatch.setattr(classify, "preprocess", preprocess_forever)
    panel = submit_form(page, PARAGRAPH)
    expect(panel.get_by_role("progressbar")).to_be_in_viewport(ratio=1)
    wait_until(lambda: events)
    assert "download" not in panel.inner_text().lower()
    expect(submit_form(page, "we won").locator(".words")).to_have_text("we won")
    wait_until(lambda: "stopped" in events)


def test_progress_shows_download_and_rows_and_can_be_cancelled(page, transcriber_gate, tmp_path):
    transcriber_gate.clear()
    blob_path = tmp_path / "models--openai--whisper-base" / "blobs" / "0123.incomplete"
    blob_path.parent.mkdir(parents=True)
    with blob_path.open("wb") as file:
        file.truncate(3_000_000)
        panel = submit_form(page, files=["clip.mp4", "short.wav"])
        expect(panel).to_contain_text("Downloading openai/whisper-base for its first use: 3 MB")
    expect(panel.locator(".progress .hint").first).to_have_text("0 of 2 rows done…")
    expect(panel.get_by_role("progressbar")).to_be_in_viewport(ratio=1)
    panel.get_by_role("button", name="Cancel").click()
    transcriber_gate.set()
    expect(submit_form(page, "wow secret").locator(".words")).to_have_text("wow secret")


@laptop_only
def test_input_change_or_error_clears_prediction(page):
    panel = submit_form(page)
    expect(panel.get_by_role("alert")).to_have_text("Type, upload or record something first.")
    expect(submit_form(page, "we won").locator(".bars")).to_be_visible()
    with page.expect_request(lambda http_request: http_request.method == "DELETE"):
        page.get_by_role("textbox", name="Text").press("a")
    assert not panel.locator(".bars").count()
    alert = submit_form(page, files=["my <b>holiday.mp4"]).get_by_role("alert")
    expect(alert).to_contain_text("y <b>holiday.mp4 is damaged")
    assert "mmseq2set-uploads" not in alert.inner_text()
    expect(submit_form(page, files=["mute.mp4"]).locator(".note")).to_have_text("This video has no sound.")
    assert not panel.locator(".bars").count()


def test_recording_options_reach_pipeline_and_errors_use_their_labels(page):
    choose_files(page, "short.wav")
    page.get_by_text("Options for recordings").click()
    page.get_by_label("Make a timeline").check()
    expect(submit_form(page).locator(".utterance")).to_have_count(1)
    page.get_by_label("Each channel").check()
    expect(submit_form(page).get_by_role("alert")).to_contain_text("“Each channel is one speaker”")
    page.get_by_label("Language").fill("Klingon")
    expect(submit_form(page).get_by_role("alert")).to_contain_text("no language 'Klingon'")


@laptop_only
def test_unicode_markup_and_line_breaks_are_rendered_as_text(page):
    for text, direction in [("😍 谢谢\n\nधन्यवाद <img src=x>\nwe won", "ltr"), ("شكرا جزيلا لك wow", "rtl")]:
        words = submit_form(page, text).locator(".words")
        expect(words).to_have_text(text)
        expect(words).to_have_css("direction", direction)
    assert not page.locator("#prediction img").count()


def test_paragraph_has_sentences_and_marks_only_supporting_words(page, classify):
    expected = classify(PARAGRAPH, explain=True)
    panel = submit_form(page, PARAGRAPH)
    sentences = [PARAGRAPH[sentence["start"] : sentence["end"]] for sentence in expected["sentences"]]
    expect(panel.locator(".sentence p")).to_have_text(sentences)
    first_labels = panel.locator(".sentence").first.locator(".chip").all_inner_texts()
    assert set(first_labels) == set(expected["sentences"][0]["labels"])

    expected = classify("wow we won a secret game", explain=True)
    label, explanation = min(
        expected["explanations"].items(), key=lambda item: min(word["change"] for word in item[1]["words"])
    )
    submit_form(page, "wow we won a secret game").get_by_role("button", name=label, exact=True).click()
    changes = {word["word"]: word["change"] for word in explanation["words"]}
    top_word = min(changes, key=changes.get)
    expect(panel).to_contain_text(f"Without “\u2068{top_word}\u2069”, {label} goes from")
    assert all(changes[word] < 0 for word in panel.locator("mark").all_inner_texts())


def test_families_are_apart_with_distinct_colours_and_no_label_is_explained(page, classify, monkeypatch):
    set_threshold(monkeypatch, classify, 1e-9)
    panel = submit_form(page, "we won")
    for family, labels in FAMILIES.items():
        chips = panel.get_by_role("group", name=family).locator(".chip")
        expect(chips).to_have_count(len(labels))
        assert set(chips.all_inner_texts()) == set(labels)
    colours = panel.locator(".headline .chip").evaluate_all(
        "chips => chips.map(chip => getComputedStyle(chip, '::before').backgroundColor)"
    )
    assert len(set(colours)) == len(LABELS)

    set_threshold(monkeypatch, classify, 1 - 1e-6)
    probabilities = classify("we won")["probabilities"]
    closest_label = max(FAMILIES["sentiment"], key=probabilities.get)
    sentiment = submit_form(page).get_by_role("group", name="sentiment")
    expect(sentiment).to_contain_text(f"The closest is {closest_label}, at {probabilities[closest_label]:.0%}")


def test_model_name_and_labels_are_legible_in_both_colour_schemes(page):
    expect(page.get_by_role("button", name="Predict")).to_be_in_viewport(ratio=1)
    expect(page.locator("header")).to_contain_text("runs/complaints")
    panel = submit_form(page, "we won")
    expect(panel.get_by_role("group", name="intention")).to_be_in_viewport(ratio=1)
    assert panel.locator(".bar bdi").evaluate_all("nodes => nodes.every(node => node.scrollWidth <= node.clientWidth)")
    font_sizes = page.evaluate(
        "[...document.querySelectorAll('body *')].map(node => parseFloat(getComputedStyle(node).fontSize))"
    )
    assert min(font_sizes) >= 14
    for scheme, sign in [("light", 1), ("dark", -1)]:
        page.emulate_media(color_scheme=scheme)
        background_level, text_level = (
            panel.evaluate(f"node => +getComputedStyle(node).{key}.match(/\\d+/)")
            for key in ("backgroundColor", "color")
        )
        assert sign * (background_level - text_level) > 180


def test_unplayable_audio_is_extracted_by_server(page):
    for name in ("clip.avi", "clip.flv", "ac3.mp4"):
        choose_files(page, name)
        expect(page.locator("audio")).to_have_js_property("readyState", 4)
        assert page.locator("audio").evaluate("player => player.duration") == pytest.approx(4, abs=0.3)
    expect(submit_form(page).locator(".words")).to_have_text("we lost")


@laptop_only
def test_images_have_previews(page):
    page.locator("input[name=image]").set_input_files([get_multimodal_run().root / name for name in ("0.png", "2.png")])
    expect(page.get_by_alt_text("2.png")).to_have_js_property("naturalWidth", 30)
    expect(submit_form(page).locator(".bars")).to_be_visible()


def test_microphone_is_predicted_and_released_by_choosing_a_file(page):
    page.evaluate("""() => {
        const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
        navigator.mediaDevices.getUserMedia = async (options) => (window.stream = await getUserMedia(options));
    }""")
    record_button = page.get_by_role("button", name="Record", exact=True)
    stop_button = page.get_by_role("button", name="Stop recording")
    record_button.click()
    expect(stop_button).to_be_visible()
    page.wait_for_timeout(500)
    stop_button.click()
    expect(page.get_by_text("Your recording")).to_be_visible()
    expect(submit_form(page).locator(".words")).to_contain_text("we")

    record_button.click()
    expect(stop_button).to_be_visible()
    assert page.evaluate("stream.active")
    choose_files(page, "short.wav")
    expect(record_button).to_be_visible()
    assert not page.evaluate("stream.active")


@laptop_only
def test_api_page_describes_options(page, url):
    page.goto(f"{url}/docs")
    page.get_by_role("button", name="/predict").first.click()
    expect(page.get_by_text("Read two channels as two speakers")).to_be_visible()
