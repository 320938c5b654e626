import copy
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from summaries.conftest import LABELS, create_call, create_fields

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.summaries import aggregation, find_group_columns, summarize

STATISTICS = ["label", "row_count", "fraction", "low", "high"]
SUFFIXES = [".csv", ".xlsx", ".jsonl"]


def get_statistic(summary, column):
    keys = [name for name in summary.table if name not in (*STATISTICS[1:], "seconds")]
    return summary.table.set_index(keys)[column].to_dict()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_command_matches_pandas_and_scipy(reviews, write_output, tmp_path, suffix):
    output_path = tmp_path / "summary.csv"
    flags = ["--by", "Product", "--by", "date:month", "--output", str(output_path)]
    main(["summarize", str(write_output(reviews, suffix)), *flags])
    table = pd.read_csv(output_path, keep_default_na=False)
    assert list(table) == ["product", "date", *STATISTICS]

    frame = pd.DataFrame(
        [review["columns"] | {label: label in review["labels"] for label in LABELS} for review in reviews]
    )
    groups = frame.groupby([frame["product"].str.strip().str.title(), frame["date"].dt.strftime("%Y-%m")])[LABELS]
    counts = groups.sum().stack()
    actual = table.set_index(["product", "date", "label"])
    assert actual["row_count"].to_dict() == counts.to_dict()
    assert actual["fraction"].to_dict() == pytest.approx(groups.mean().stack().to_dict())
    sizes = groups.size()
    for key, count in counts.items():
        expected = binomtest(count, sizes[key[:2]]).proportion_ci(method="wilson")
        assert actual.loc[key, ["low", "high"]].tolist() == pytest.approx(list(expected))


def test_every_source_gives_the_same_summary(reviews, write_output, tmp_path):
    original = copy.deepcopy(reviews)
    expected = mmseq2set.summarize(reviews, ["product", "date:week"])
    assert reviews == original
    assert {name: set(labels) for name, labels in expected.families.items()} == {
        "emotion": {"joy", "anger"},
        "intention": {"complain", "ask"},
    }
    assert expected.labels == [*expected.families["emotion"], *expected.families["intention"], "fear"]

    printed_path = tmp_path / "printed.json"
    printed_path.write_text("".join(json.dumps(review, default=str) + "\n" for review in reviews))
    paths = [write_output(reviews, suffix) for suffix in SUFFIXES]
    for source in [*paths, printed_path, pd.read_csv(paths[0]), pd.read_json(paths[2], lines=True), iter(reviews)]:
        summary = summarize(source, ["product", "date:week"])
        pd.testing.assert_frame_equal(summary.table, expected.table)
        assert summary.families == expected.families
        for label in LABELS:
            assert [item.text for item in summary.examples[label]] == [item.text for item in expected.examples[label]]


def test_examples_are_the_most_probable_distinct_texts(reviews):
    angry_reviews = [review for review in reviews if "anger" in review["labels"]]
    angry_reviews[-2]["columns"]["review"] = angry_reviews[-1]["columns"]["review"].upper()
    expected = [angry_reviews[index]["columns"]["review"] for index in (-1, -3, -4)]
    assert [example.text for example in summarize(reviews).examples["anger"]] == expected


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_rows_without_input_are_not_counted(write_output, suffix):
    blank = create_fields([]) | {"probabilities": dict.fromkeys(LABELS, 0.0), "notes": ["No input."]}
    rows = [create_fields(["joy"]), create_fields([]), blank]
    summary = summarize(write_output([row | {"id": str(index)} for index, row in enumerate(rows)], suffix))
    assert get_statistic(summary, "fraction")["joy"] == 0.5
    assert summary.notes == ["Rows with nothing to read, such as a blank text, are not counted: 1."]


def test_columns_that_a_user_adds_are_no_labels(reviews, write_output):
    frame = pd.read_csv(write_output(reviews, ".csv")).assign(stars=4, checked=[0, 1] * 60, remark="call back")
    frame["labels"] = frame["labels"].str.upper()
    summary = summarize(frame, "checked")
    assert sorted(summary.labels) == sorted(LABELS)
    assert summary.table["row_count"].sum() == sum(len(review["labels"]) for review in reviews)


def test_total_row_and_percent_format_change_nothing(reviews, write_output, tmp_path):
    reviews[0] |= create_fields([]) | {"probabilities": dict.fromkeys(LABELS, 0.0), "confidence": 0.0}
    frame = pd.read_csv(write_output(reviews, ".csv"), dtype={"id": str})
    numeric_columns = ["confidence", *LABELS]
    frame.loc[len(frame)] = {"id": "Total", **frame[numeric_columns].sum()}
    frame[numeric_columns] = frame[numeric_columns].map(lambda value: f"{100 * value:.1f} %".replace(".", ","))
    frame.to_csv(tmp_path / "edited.csv", sep=";", index=False)
    pd.testing.assert_frame_equal(summarize(tmp_path / "edited.csv").table, summarize(reviews[1:]).table)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_reserved_names_and_separators_in_labels_and_columns(write_output, suffix):
    labels = ["confidence", "start", "sentences", "late, damaged", "NA", "7"]
    predictions = [
        {
            "id": label,
            "columns": {"speaker": "Ann", "label": "x", "time: local": "am"}
            | dict.fromkeys(["notes", "coverage", "families"], "some"),
            "labels": [label],
            "probabilities": {name: 0.9 if name == label else 0.1 for name in labels},
            "confidence": 0.5,
        }
        for label in labels
    ]
    path = write_output(predictions, suffix, labels, {})
    assert summarize(path, "families", text_column="notes").examples["NA"][0].text == "some"
    summary = summarize(path, ["speaker", "label", "time: local"])
    assert list(summary.table)[:4] == ["input_speaker", "input_label", "time: local", "label"]
    assert get_statistic(summary, "fraction") == {("Ann", "x", "am", label): 1 / 6 for label in labels}


def test_groups_are_in_natural_order_with_blanks_last():
    frame = pd.DataFrame({"group": ["", "10", "call 10", "9", "Call 2", "-1.5", "NA"], "labels": "joy"})
    assert summarize(frame, "group").table["group"].tolist() == ["-1.5", "9", "10", "Call 2", "call 10", "NA", ""]


def test_family_and_labels_select_lines_but_keep_the_denominator(reviews):
    expected = get_statistic(summarize(reviews), "fraction")
    assert get_statistic(summarize(reviews, family="Intention"), "fraction") == {
        label: expected[label] for label in ("complain", "ask")
    }
    assert get_statistic(summarize(reviews, labels=["JOY", "fear"]), "fraction") == {"joy": expected["joy"], "fear": 0}


@pytest.mark.parametrize("suffix", [*SUFFIXES, None])
def test_timelines_give_each_speakers_seconds(calls, write_output, suffix):
    summary = summarize(write_output(calls, suffix) if suffix else calls)
    assert list(summary.table) == ["file", "speaker", *STATISTICS, "seconds"]
    rows = summary.table.query("row_count > 0")[["file", "speaker", "label", "seconds", "fraction"]]
    assert set(rows.itertuples(index=False, name=None)) == {
        ("a.wav", "2", "anger", 30, 0.75),
        ("a.wav", "2", "joy", 10, 0.25),
        ("a.wav", "2", "ask", 10, 0.25),
        ("A.wav", "1", "joy", 20, 1),
        ("A.wav", "2", "anger", 2.125, 1),
    }
    assert summary.examples["anger"][0].origin == "a.wav · 0:10 · speaker 2"
    assert get_statistic(summarize(calls, "speaker"), "fraction")["1", "joy"] == pytest.approx(20 / 30)


def test_single_printed_prediction_is_read(calls, tmp_path):
    (tmp_path / "call.json").write_text(json.dumps(calls[0]))
    pd.testing.assert_frame_equal(summarize(tmp_path / "call.json").table, summarize(calls[0]).table)


def test_subtitles_give_the_same_seconds(calls, write_output):
    expected = summarize(calls[0], "speaker").table.query("label in ('anger', 'joy', 'ask')")
    actual = summarize(write_output(calls[:1], ".vtt"), "speaker").table
    assert set(actual.itertuples(index=False)) == set(expected.itertuples(index=False))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_recordings_count_once_beside_rows_without_a_timeline(calls, write_output, suffix):
    voicemail = {"id": "short.wav", "columns": {"file": "short.wav"}} | create_fields(["joy"])
    path = write_output([*calls, voicemail], suffix)
    fractions = get_statistic(summarize(path), "fraction")
    assert fractions == pytest.approx(dict.fromkeys(LABELS, 0) | {"anger": 1 / 3, "joy": 1 / 3})
    by_speaker = summarize(path, "speaker")
    assert get_statistic(by_speaker, "seconds")["2", "anger"] == 32.125
    assert "without a timeline are not counted: 1." in by_speaker.notes[0]
    with pytest.raises(ValueError, match="'speaker' varies within a recording"):
        summarize(path, "speaker", unit="rows")


def test_interval_of_seconds_accounts_for_correlated_utterances():
    """Each generated call has its own rate of anger, so its utterances are not independent."""
    generator = np.random.default_rng(0)
    trial_count, call_count, utterance_count = 300, 15, 20
    rates = generator.beta(0.6, 1.4, trial_count * call_count).repeat(utterance_count)
    frame = pd.DataFrame(
        {
            "file": np.arange(trial_count * call_count).repeat(utterance_count),
            "trial": np.arange(trial_count).repeat(call_count * utterance_count),
            "start": 0.0,
            "end": generator.uniform(1, 8, len(rates)),
            "labels": np.where(generator.random(len(rates)) < rates, "anger", ""),
        }
    )
    table = summarize(frame, "trial").table
    assert 0.9 < ((table["low"] < 0.3) & (table["high"] > 0.3)).mean() < 0.99

    equal_utterances = [(start, start + 2, 1, ["anger"] if start < 6 else []) for start in range(0, 20, 2)]
    row = summarize(create_call("a.wav", equal_utterances)).table.iloc[0]
    assert [row["low"], row["high"]] == pytest.approx(list(binomtest(3, 10).proportion_ci(method="wilson")))


def test_find_group_columns_lists_categories_and_dates(reviews, calls):
    for index, review in enumerate(reviews):
        review["columns"] |= {"postal code": 45000 + index % 3, "shop": "only one", "opened": "01/02/2025"}
    assert find_group_columns(reviews) == {"product": False, "date": True, "postal code": False, "opened": True}
    assert find_group_columns(calls) == {"file": False, "speaker": False}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--by", "shop"], "has no column 'shop'. It has the columns 'id', 'product'"),
        (["--by", "date:hour"], "unknown period 'hour'"),
        (["--by", "date:day", "--by", "Date:month"], "names the column 'date' twice"),
        (["--by", "product:day"], "row 2, column 'product': 'Kettle' is not a date"),
        (["--by", "date:day", "--time-zone", "Mars"], "'Mars' is unknown"),
        (["--family", "mood"], "no family 'mood'. It has 'emotion', 'intention'"),
        (["--label", "rage"], "no label 'rage'"),
        (["--unit", "seconds"], "has no timeline"),
        (["--examples", "-1"], "from 0 to 100"),
        (["--output", "summary.pdf"], "one of .csv, .xlsx, .html"),
        (["--output", "predictions.csv", "--overwrite"], "is an input"),
        (["--output", "existing.html"], "Pass --overwrite"),
    ],
)
def test_invalid_flags_name_the_cause_and_write_nothing(reviews, write_output, tmp_path, monkeypatch, flags, message):
    write_output(reviews[:20], ".csv")
    (tmp_path / "existing.html").write_text("mine")
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(["summarize", "predictions.csv", *flags])
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("reviews.csv", "id,text\n1,Great kettle\n", "has no column `labels`.*mmseq2set predict"),
        ("empty.csv", "id,labels\n", "has no predictions"),
        ("blank.csv", "id,labels,joy\n1,,0\n", "No row of .* had an input"),
        ("times.csv", "file,start,end,labels\na.wav,5,2,joy\n", "row 2, column 'end'"),
        ("scores.csv", "id,labels\n1,joy:0.5\n", "row 2, column 'labels'.* not a list of labels"),
        ("bad.csv", "labels,probabilities\njoy,{3\n", "not a JSON object"),
        ("meeting.vtt", "WEBVTT\n\n00:00:01.000 --> 00:00:02.000\nHello there\n", "has no labels in its cue"),
    ],
)
def test_invalid_files_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        summarize(tmp_path / name)


def test_too_many_groups_are_refused(reviews, monkeypatch):
    monkeypatch.setattr(aggregation, "MAX_CELL_COUNT", 100)
    with pytest.raises(ValueError, match="120 groups"):
        summarize(reviews, "id").to_html()


def test_command_prints_a_table_without_importing_torch(reviews, write_output):
    script = "import sys; from mmseq2set.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "summarize", str(write_output(reviews, ".csv")), "--label", "joy"]
    header, _, line = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    count = sum("joy" in review["labels"] for review in reviews)
    assert header.split() == STATISTICS
    assert line.split()[:3] == ["joy", str(count), f"{count / 120:.3f}"]


def test_timelines_with_the_same_id_are_separate_recordings(calls):
    predictions = [{name: value for name, value in call.items() if name != "columns"} for call in calls]
    renamed_predictions = [prediction | {"id": "0"} for prediction in predictions]
    pd.testing.assert_frame_equal(
        summarize(renamed_predictions, unit="rows").table, summarize(predictions, unit="rows").table
    )
    assert len(summarize(renamed_predictions).table) == len(summarize(predictions).table)


def test_normalized_json_gives_the_same_counts(reviews):
    predictions = [{name: value for name, value in review.items() if name != "columns"} for review in reviews]
    summary = summarize(pd.json_normalize(predictions))
    assert get_statistic(summary, "fraction") == get_statistic(summarize(predictions), "fraction")
    with pytest.raises(ValueError, match=r"no column 'product'.*keep_columns=True"):
        summarize(predictions, by="product")


def test_recordings_of_a_table_may_share_an_id():
    columns = {"id": 7, "audio": ["a.wav", "a.wav", "b.wav"], "start": [0, 2, 0], "end": [1, 3, 1]}
    frame = pd.DataFrame(columns | {"labels": ["joy", "joy", "fear"], "recording_labels": ["joy", "joy", "fear"]})
    assert get_statistic(summarize(frame, unit="rows"), "fraction") == {"joy": 0.5, "fear": 0.5}
