import itertools
import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset, DatasetDict
from inference.multimodal_run import build_submodel, write_recording
from tiny import SIZES, create_tiny_batch, create_tiny_model
from transformers import pipeline

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.features.extraction import encode_split
from mmseq2set.features.runner import predict_dataset
from mmseq2set.inference.pipeline import TASK, UNKNOWN_CHARACTERS_NOTE, LabelSetPipeline
from mmseq2set.inference.rows import NO_INPUT_NOTE
from mmseq2set.model.errors import RowError


def stack_probabilities(predictions):
    return np.array([list(prediction["probabilities"].values()) for prediction in predictions])


def read_json_output(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("decoder", ["set", "sequence", "sigmoid"])
def test_every_input_type_matches_generate_set(decoder, caplog):
    model = create_tiny_model(decoder)
    batch = create_tiny_batch(rows=70, absent=0.5)
    rows = [{name: batch[name][index][batch[f"{name}_mask"][index]].numpy() for name in SIZES} for index in range(70)]
    records = [{name: features.tolist() or None for name, features in row.items()} for row in rows]
    expected = model.generate_set(**batch)
    has_input = ~expected.no_input.numpy()
    expected_probabilities = expected.probabilities.numpy() * has_input[:, None]
    expected_labels = [labels if has_input[index] else [] for index, labels in enumerate(expected.labels)]
    classify = pipeline(TASK, model=model, device="cpu")
    dataset = Dataset.from_list(records)
    sources = [
        rows,
        iter(records),
        dataset,
        DatasetDict(test=dataset),
        dataset.to_iterable_dataset(),
        pd.DataFrame(records),
    ]
    for source in sources:
        predictions = list(classify(source, batch_size=66))
        assert [prediction["id"] for prediction in predictions] == list(map(str, range(70)))
        assert [prediction["labels"] for prediction in predictions] == expected_labels
        assert [bool(prediction["modalities"]) for prediction in predictions] == has_input.tolist()
        np.testing.assert_allclose(stack_probabilities(predictions), expected_probabilities, atol=1e-5)
    assert f"{(~has_input).sum()} of 70 rows: {NO_INPUT_NOTE}" in caplog.text
    assert [label_set["labels"] for label_set in classify(rows[0])["top_sets"]] == expected.top_sets[0]
    selected_predictions = classify(dataset.select([9, 3]))
    np.testing.assert_allclose(stack_probabilities(selected_predictions), expected_probabilities[[9, 3]], atol=1e-5)


def test_pipeline_steps_process_one_batch_through_generate_set(classify, monkeypatch):
    calls = []
    generate_set = classify.model.generate_set
    monkeypatch.setattr(
        classify.model, "generate_set", lambda *args, **kwargs: calls.append(1) or generate_set(*args, **kwargs)
    )
    expected = classify(["we won", "wow", "we lost"])
    assert len(calls) == 1
    assert classify.postprocess(classify.forward(classify.preprocess(["we won", "wow", "we lost"]))) == expected
    assert classify.postprocess(classify.forward(classify.preprocess("we won"))) == [classify("we won")]


def test_subclass_overrides_are_called(classify, tmp_path):
    class OptimisticPipeline(LabelSetPipeline):
        def preprocess(self, rows, options=None):
            return super().preprocess([row | {"text": row["text"].replace("lost", "won")} for row in rows], options)

        def postprocess(self, model_outputs):
            return [prediction | {"checked": True} for prediction in super().postprocess(model_outputs)]

    (tmp_path / "lines.txt").write_text("we lost")
    subclass = OptimisticPipeline(classify.model, device="cpu")
    predictions = [subclass("we lost"), *subclass(["we lost"]), *subclass(tmp_path / "lines.txt")]
    assert predictions == [classify("we won") | {"checked": True}] * 3


def test_endless_iterator_is_streamed(classify):
    row_ids = itertools.count()
    predictions = classify(({"id": row_id, "text": "we won"} for row_id in row_ids), batch_size=2)
    assert [prediction["id"] for prediction in itertools.islice(predictions, 3)] == ["0", "1", "2"]
    assert next(row_ids) == 4
    assert classify([]) == []


@pytest.mark.parametrize("text", ["", " \t", "\u200b", None, float("nan")])
def test_blank_text_gets_note_and_no_labels(classify, text):
    blank, filled = classify([{"text": text}, {"text": "wow"}], threshold=0.001, explain=True, embed=True)
    assert filled["labels"] == ["happy", "surprise"]
    assert "notes" not in filled
    assert blank["notes"] == [NO_INPUT_NOTE]
    assert not any([blank["labels"], blank["top_sets"], blank["explanations"], blank["embedding"], blank["confidence"]])
    assert set(blank["probabilities"].values()) == {0}


def test_unknown_characters_are_noted(classify, caplog):
    predictions = classify(["😀 !", "😡😡", "wow"])
    assert [prediction.get("notes") for prediction in predictions] == [
        [f"{UNKNOWN_CHARACTERS_NOTE}: 😀"],
        [f"{UNKNOWN_CHARACTERS_NOTE}: 😡"],
        None,
    ]
    assert f"2 of 3 rows: {UNKNOWN_CHARACTERS_NOTE}" in caplog.text


def test_raw_files_match_cached_training_features(run, classify):
    dataset = encode_split(mmseq2set.open_dataset(run.data), "train", classify.model.config)
    expected = predict_dataset(classify.model, dataset).probabilities
    assert (dataset.lengths > 0).any(axis=0).all()
    assert np.ptp(expected, axis=0).min() > 0.01
    single_predictions = [
        classify(text=row.said, video=row.clip and run.root / row.clip, image=row.photo and run.root / row.photo)
        for row in pd.read_csv(run.table, keep_default_na=False)[:6].itertuples()
    ]
    for predictions in (single_predictions, list(classify(run.table))[:6], classify(run.data, split="train")):
        np.testing.assert_allclose(stack_probabilities(predictions), expected, atol=1e-3)
    assert single_predictions[3]["modalities"] == ["text", "audio", "image", "video"]


@pytest.mark.parametrize("content", [None, b"not a video"])
def test_bad_file_error_follows_preceding_predictions(run, classify, tmp_path, capsys, content):
    bad_path = tmp_path / "bad.mp4"
    if content:
        bad_path.write_bytes(content)
    paths = {"a": run.root / "1.mp4", "b": bad_path, "c": bad_path}
    rows = [{"id": row_id, "video": str(path)} for row_id, path in paths.items()]
    pd.DataFrame(rows).to_csv(tmp_path / "new.csv", index=False)
    with pytest.raises(SystemExit, match=r"(Row b|row 3).*bad\.mp4"):
        main(["predict", str(run.model), "--json", str(tmp_path / "new.csv")])
    assert [prediction["id"] for prediction in read_json_output(capsys)] == ["a"]
    with pytest.raises(ValueError, match=r"Row b.*bad\.mp4") as error_info:
        classify(rows)
    assert [prediction["id"] for prediction in error_info.value.answers] == ["a"]


@pytest.mark.parametrize("is_found_by_scan", [True, False])
def test_skip_bad_media_drops_only_the_bad_files(run, classify, tmp_path, caplog, monkeypatch, is_found_by_scan):
    if not is_found_by_scan:
        monkeypatch.setattr("mmseq2set.media.validation.find_media_errors", lambda paths, kind: {})
    (tmp_path / "bad.mp4").write_text("not a video")
    (tmp_path / "0.png").write_bytes((run.root / "0.png").read_bytes()[:200])
    good_row = {"text": "we won", "image": [run.root / "0.png", run.root / "2.png"]}
    images = [run.root / "0.png", tmp_path / "0.png", run.root / "2.png", "missing.png"]
    bad_row = {"text": "we won", "video": tmp_path / "bad.mp4", "image": images}
    first, repaired, last = classify([good_row, bad_row, good_row], skip_bad_media=True)
    np.testing.assert_allclose(stack_probabilities([repaired, last]), stack_probabilities([first] * 2), atol=1e-4)
    assert not {"skipped", "notes"} & {*first, *last}
    for file_name in ("bad.mp4", "0.png", "missing.png"):
        assert file_name in repaired["skipped"]
        assert any(file_name in note for note in repaired["notes"])
    assert "1 of 3 rows: A media file is unreadable" in caplog.text


def test_skip_bad_media_does_not_hide_other_errors(run, classify):
    with pytest.raises(RowError, match=r"Row 0: .*100,001"):
        classify(text="a" * 100_001, image=run.root / "0.png", skip_bad_media=True)


def test_features_of_another_encoder_are_rejected(run, classify):
    features = Dataset.from_dict({"text": [[[0.5] * 8]]})
    for source in ({"text": np.zeros((3, 8))}, features, mmseq2set.open_dataset("generated")):
        with pytest.raises(ValueError, match="own encoder"):
            list(classify(source))
    with pytest.raises(ValueError, match="other modalities or encoders"):
        pipeline(TASK, model=run.model, processor=build_submodel(run, "text").processor)
    with pytest.raises(ValueError, match="takes text as arrays"):
        pipeline(TASK, model=create_tiny_model())(text="we won")


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ({"txt": "we won"}, {}, "but not 'txt'"),
        ({"audio": 16_000}, {}, "must be the path"),
        ("posts.csv", {}, "names a file"),
        ("we won", {"explian": True}, "Did you mean 'explain'"),
        ("we won", {"split": "test"}, "Only a prepared data set"),
        (Path("posts.csv"), {"split": "test"}, "Only a prepared data set"),
        ("we won", {"text_column": "said"}, "Only a table"),
        ("we won", {"batch_size": 0}, "at least 1"),
    ],
)
def test_invalid_input_is_rejected(run, classify, monkeypatch, inputs, options, message):
    monkeypatch.chdir(run.root)
    with pytest.raises(ValueError, match=message):
        classify(inputs, **options)


def test_usual_text_classification_options_are_accepted(classify):
    assert classify("wow", padding=True, truncation=True, top_k=None) == classify("wow")


def test_call_decision_rule_replaces_pipeline_rule(classify):
    permissive = LabelSetPipeline(classify.model, device="cpu", threshold=0.001)
    assert permissive("wow")["labels"] == ["happy", "surprise"]
    assert permissive("wow", decision="most_probable") == classify("wow", decision="most_probable")


def test_text_model_transcribes_recordings(run, transcribed_values, tmp_path, capsys):
    build_submodel(run, "text").save_pretrained(tmp_path / "model")
    video_path = str(run.root / "1.mp4")
    pd.DataFrame({"text": ["", "wow"], "video": [video_path] * 2}).to_csv(tmp_path / "clips.csv", index=False)
    pd.DataFrame({"text": ["wow"], "video": ["an id"]}).to_csv(tmp_path / "ids.csv", index=False)
    command = ["predict", str(tmp_path / "model")]
    for arguments in (
        ["--text", "we won"],
        ["--video", video_path],
        [video_path],
        [str(tmp_path / "clips.csv")],
        [str(tmp_path / "ids.csv")],
    ):
        main([*command, *arguments, "--json"])
    predictions = read_json_output(capsys)
    assert [prediction.get("transcript") for prediction in predictions] == [None, *["we won"] * 3, None, None]
    np.testing.assert_allclose(
        stack_probabilities(predictions[1:4]), stack_probabilities(predictions[:1] * 3), atol=1e-3
    )
    assert transcribed_values == [video_path] * 3
    assert predictions[4]["modalities"] == ["text"]
    main([*command, "--audio", video_path])
    assert 'transcribed: "we won"' in capsys.readouterr().out


def test_audio_model_transcribes_only_on_request(run, classify, transcribed_values, tmp_path):
    audio_path = write_recording(tmp_path / "a.wav")
    assert classify(audio=audio_path)["modalities"] == ["audio"]
    assert not transcribed_values
    assert classify({"audio": audio_path, "video": run.root / "1.mp4"}, transcribe=True)["transcript"] == "we won"
    assert transcribed_values == [audio_path]
    audio_only = pipeline(TASK, model=build_submodel(run, "audio"))
    assert audio_only({"video": run.root / "1.mp4"}) == audio_only({"audio": run.root / "1.mp4"})


def test_words_and_voice_match_single_modality_predictions(run, classify):
    audio_path = run.root / "1.mp4"
    text_only, both = classify([{"text": "wow"}, {"text": "wow", "audio": audio_path, "image": run.root / "0.png"}])
    assert "words" not in text_only
    assert both["words"]["probabilities"] == pytest.approx(text_only["probabilities"], abs=1e-4)
    assert both["voice"]["probabilities"] == pytest.approx(classify(audio=audio_path)["probabilities"], abs=1e-4)


@pytest.mark.parametrize("is_ensemble", [False, True])
def test_embedding_is_mean_of_standardized_features(is_ensemble):
    model = create_tiny_model()
    if is_ensemble:
        model = create_tiny_model(members=[model.config.get_member_fields()] * 2)
    for name, buffer in model.named_buffers():
        if name.endswith((".mean", ".scale")):
            buffer.fill_(2)
    features = np.random.default_rng(0).normal(size=(4, SIZES["audio"])).astype(np.float32)
    short, long = pipeline(TASK, model=model)([{"audio": features[:1]}, {"audio": features}], embed=True)
    assert short["embedding"] == {"audio": pytest.approx((features[0] - 2) * 2, abs=1e-2)}
    assert long["embedding"] == {"audio": pytest.approx((features.mean(axis=0) - 2) * 2, abs=1e-2)}


def test_modality_may_be_named_transcript():
    model = create_tiny_model(modalities=[{"name": "transcript", "size": 2}])
    prediction = pipeline(TASK, model=model)({"transcript": np.ones((3, 2))})
    assert "transcript" not in json.loads(json.dumps(prediction))


def test_saved_pipeline_loads_without_remote_code(classify, tmp_path):
    classify.save_pretrained(tmp_path)
    assert pipeline(TASK, model=tmp_path, device="cpu")("we won") == classify("we won")


def test_text_prediction_imports_no_table_or_media_library(run, tmp_path):
    build_submodel(run, "text").save_pretrained(tmp_path)
    code = f"""
import sys
import mmseq2set.inference.pipeline
import transformers.pipelines
from mmseq2set.cli import main

transformers.pipelines.check_task({TASK!r})
main(["predict", {str(tmp_path)!r}, "--text", "we won"])
print(*sys.modules, file=sys.stderr)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    unexpected_modules = {"datasets", "av", "matplotlib", "mmseq2set.data.tables.table", "mmseq2set.inference.inputs"}
    assert "confidence" in result.stdout
    imported_modules = unexpected_modules.intersection(result.stderr.split())
    if imported_modules:  # older releases of transformers.pipelines import av themselves
        code = "import sys, transformers.pipelines; print(*sys.modules)"
        imported_modules -= set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not imported_modules


def test_starter_predicts_text_and_real_video(real_data, capsys):
    main(["predict", "starter", "--text", "Thank you so much!", "--json"])
    main(["predict", "starter", "--video", str(real_data / "clips" / "1001_DFA_HAP_XX.flv"), "--json"])
    text_prediction, video_prediction = read_json_output(capsys)
    assert text_prediction["labels"] == ["gratitude"]
    assert "forget" in video_prediction["transcript"]
    assert video_prediction["modalities"] == ["text", "audio"]


def test_example_script_prints_explanations(run, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["predict.py", str(run.model)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "predict.py"))
    assert capsys.readouterr().out.count(" without ") >= 3
