import os
import pickle
import re
import shlex
import shutil

import pytest
from sources import media_files, mine_files, mosei_files
from sources.mosei_files import write_table

from mmseq2set.cli import main
from mmseq2set.data.inspection import inspect_source
from mmseq2set.data.mosei import folds


@pytest.fixture(autouse=True)
def isolated_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(folds, "FOLDS_URL", (tmp_path / "absent").as_uri())


def write_mosei_csd(directory):
    content = mosei_files.generate_videos(5)
    return mosei_files.write_folds(mosei_files.write_csd(directory, content), content).parent


def write_mosei_pickle(directory):
    return mosei_files.write_multibench(directory, mosei_files.generate_videos(5))


def write_mine_archive(directory):
    return shutil.make_archive(directory, "zip", mine_files.write_arrays(directory, mine_files.generate_posts(10)))


def write_user_table(directory):
    header = ["text", "emotion", "audit", "AU1", "AU2", "AU3"]
    rows = [[f"row {index}", "ab"[index % 2], "x", index, 0.5, 2] for index in range(20)]
    return write_table(directory / "it's.csv", [header, *rows])


def run_inspect_and_next_command(arguments, capsys):
    """Return the first line of the report."""
    main(["inspect", *map(str, arguments)])
    first_line, *_, missing_line, command_line = capsys.readouterr().out.splitlines()
    assert missing_line == "Missing: nothing."
    main(shlex.split(command_line.removeprefix("Next: mmseq2set ")))
    return first_line


@pytest.mark.parametrize(
    ("write_source", "description", "output", "expected_text"),
    [
        (write_mosei_csd, "CMU-MOSEI", "mosei", "audio: 74 features"),
        (write_mosei_pickle, "CMU-MOSEI", "mosei", "6 labels"),
        (write_mine_archive, "MINE", "mine", "exactly one emotion a row, of 11"),
        (write_user_table, "a table", "it-s-prepared", "au: 3 features"),
    ],
)
def test_suggested_command_runs(write_source, description, output, expected_text, tmp_path, capsys):
    first_line = run_inspect_and_next_command([write_source(tmp_path / "my files")], capsys)
    assert first_line.startswith(f"This is {description}")
    report = inspect_source(output)
    assert expected_text in str(report)
    assert report.command == ["train", "--dataset", output]


def test_reader_flags_are_used_and_repeated_in_suggested_command(tmp_path, capsys):
    rows = [f"café number {index},{'ab'[index % 2]}" for index in range(10)]
    path = tmp_path / "survey.csv"
    path.write_text("\n".join(["text,emotion", "What happened?,How did you feel?", *rows]), "cp1252")
    main(["inspect", str(path), "--encoding", "cp1252"])
    assert re.search("Missing: .*Pass --header-rows 2", capsys.readouterr().out)
    run_inspect_and_next_command([path, "--encoding", "cp1252", "--header", "--header-rows", "2"], capsys)
    assert "2 labels: 'a', 'b'" in str(inspect_source("survey-prepared"))


def test_missing_parts_are_reported(tmp_path):
    report = inspect_source(mosei_files.write_mmsa(tmp_path / "a", mosei_files.generate_videos(5)))
    assert "no emotions" in report.missing
    assert report.command[-2:] == ["--labels", "CMU_MOSEI_Labels.csd"]
    assert "'audio': an array (6, 50, 74) of float64" in str(report)
    posts = mine_files.write_posts(
        tmp_path / "b", mine_files.generate_posts(10), media_files.encode_image(), media_files.encode_video()
    )
    assert inspect_source(posts).command[-2:] == ["--id-map", "FILE"]


def test_files_neither_run_code_nor_emit_escape_sequences(tmp_path):
    (tmp_path / "\x1b[2J.pkl").write_bytes(pickle.dumps(os.getcwd))
    text = str(inspect_source(tmp_path))
    assert "never loaded" in text
    assert "\x1b" not in text


def test_real_mosi_files(real_data):
    text = str(inspect_source(real_data / "csd"))
    for expected_text in ("words, no emotions", "sentiment labels only, no emotions", "2,199 rows"):
        assert expected_text in text


def test_incomplete_mine_lists_missing_files(tmp_path):
    directory = mine_files.write_arrays(tmp_path / "in", mine_files.generate_posts(10))
    file_names = ["dev_new_update.json", "video_feats_final.npy"]
    for name in file_names:
        next(directory.rglob(name)).unlink()
    assert re.findall(r"\((.*?)\)", inspect_source(directory).missing) == file_names


@pytest.mark.parametrize(
    ("video_ids", "description"), [(("video_0001", "video_0002"), "a table"), (("-3g5yACwYnA", "81406"), "CMU-MOSEI")]
)
def test_mmsa_columns_alone_do_not_imply_mosei(video_ids, description, tmp_path):
    splits = ("train", "valid", "test")
    rows = [[video_ids[index % 2], index, f"text {index}", index / 5 - 1, splits[index % 3]] for index in range(12)]
    report = inspect_source(write_table(tmp_path / "a.csv", [["video_id", "clip_id", "text", "label", "mode"], *rows]))
    assert description in report.description
    assert ("--sign-of" in report.command) == (description == "a table")
