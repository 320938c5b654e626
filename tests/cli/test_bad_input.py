"""Every command on empty, truncated, mistyped, mismatched and oversized input, and on a full disk."""

import logging
import pickle
import re
import resource
import shutil
import struct
import zipfile
import zlib
from fractions import Fraction
from pathlib import Path

import datasets
import numpy as np
import psutil
import pytest
from hub.conftest import hub  # noqa: F401
from recordings import create_gray_frames, write_clip
from resource_limits import limit_resource, simulate_full_disk
from tiny_data import train_tiny_model, write_features, write_texts

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.data.writer import write_dataset
from mmseq2set.media.images import read_image
from mmseq2set.media.recordings import read_audio, read_frames

MODEL = Path(__file__).parents[1] / "fixtures/format-1/set"
DATASET = MODEL.with_name("data")


@pytest.fixture(autouse=True)
def isolated_environment(hub, tmp_path, tmp_path_factory, monkeypatch):  # noqa: F811
    """Give the test its own working directory, cache and Hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MMSEQ2SET_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(logging.getLogger("mmseq2set"), "handlers", [])


def get_error_message(command, **paths):
    """Run `command`, which must fail with a single line, and return that line."""
    with pytest.raises(SystemExit) as exit_info:
        main([word.format(model=MODEL, data=DATASET, **paths) for word in command.split()])
    message = str(exit_info.value)
    assert message.startswith("mmseq2set: error: ")
    assert "\n" not in message
    return message


def limit_memory():
    """Allow 500 MB more address space than is in use."""
    return limit_resource(resource.RLIMIT_AS, psutil.Process().memory_info().vms + (500 << 20))


def write_labeled_table(row_count):
    Path("rows.csv").write_text("text,mood\n" + "".join(f"text {i},{'ab'[i % 2]}\n" for i in range(row_count)))


@pytest.fixture(scope="module")
def invalid_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("invalid")
    (directory / "empty").mkdir()
    contents = {
        "truncated.parquet": next(DATASET.rglob("*.parquet")).read_bytes()[:500],
        "truncated.pkl": pickle.dumps([1] * 99)[:50],
        "truncated.json": b'[{"text": "a", "lab',
        "truncated.csd": b"\x89HDF\r\n\x1a\n",
        "nested.json": b"[" * 100_000,
    }
    for suffix in ("csv", "jsonl", "json", "parquet", "xlsx", "npy", "npz", "pkl", "zip", "yaml"):
        contents[f"empty.{suffix}"] = b""
        contents[f"random.{suffix}"] = np.random.default_rng(0).bytes(2000)
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    with zipfile.ZipFile(directory / "traversal.zip", "w") as archive:
        archive.writestr("../outside.csv", "a")
    return [*sorted(directory.iterdir()), directory / "missing", directory / "missing.csv"]


@pytest.mark.parametrize(
    "command",
    [
        "prepare table {path} --output out",
        "prepare table rows.csv --labels mood --features x={path} --output out",
        "prepare table rows.csv --labels mood --label-names {path} --output out",
        "prepare mosei {path} --folds folds.json",
        "prepare mine {path}",
        "train --dataset {path}",
        "train --recipe {path} --dataset missing",
        "evaluate {path} {data}",
        "evaluate {model} {path}",
        "compare {data} --system a {path}",
        "predict {path} {data}",
        "predict {model} {path}",
        "push {path} name",
    ],
)
def test_invalid_file_gives_one_line_and_writes_nothing(command, invalid_paths, tmp_path, capsys):
    write_labeled_table(20)
    Path("folds.json").write_text('{"train": ["a"], "validation": ["b"], "test": ["c"]}')
    for path in invalid_paths:
        get_error_message(command, path=path)
    assert not capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folds.json", "rows.csv"]


def test_inspect_describes_or_rejects_invalid_file(invalid_paths, capsys):
    for path in invalid_paths:
        try:
            main(["inspect", str(path)])
        except SystemExit:
            get_error_message("inspect {path}", path=path)
        else:
            assert capsys.readouterr().out.strip()


def replace_text(old, new):
    return lambda content: content.replace(old.encode(), new.encode())


# Each function maps a file's content to the corrupted one, or to None, which deletes the file.
FILE_CORRUPTIONS = {
    "deleted": lambda content: None,
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
}
MODEL_CORRUPTIONS = {
    **{f"config {name}": ("config.json", corrupt) for name, corrupt in FILE_CORRUPTIONS.items()},
    **{f"weights {name}": ("model.safetensors", corrupt) for name, corrupt in FILE_CORRUPTIONS.items()},
    "config is a list": ("config.json", lambda content: b"[]"),
    "newer format": ("config.json", replace_text('"format_version": 1', '"format_version": 99')),
    "mistyped version": ("config.json", replace_text('"format_version": 1', '"format_version": "one"')),
    "mistyped width": ("config.json", replace_text('"hidden_size": 8', '"hidden_size": "8"')),
    "mismatched width": ("config.json", replace_text('"hidden_size": 8', '"hidden_size": 16')),
}
DATASET_CORRUPTIONS = {
    **{f"rows {name}": ("data/*-test-*", corrupt) for name, corrupt in FILE_CORRUPTIONS.items()},
    "newer format": ("README.md", replace_text("format_version: 1", "format_version: 99")),
    "mistyped version": ("README.md", replace_text("format_version: 1", "format_version: one")),
    "no configs": ("README.md", replace_text("configs:", "config:")),
    "no schemas": ("README.md", replace_text("schemas:", "schema:")),
    "mistyped field": ("README.md", replace_text("size:", "width:")),
    "renamed modality": ("README.md", replace_text("name: face", "name: head")),
    "mismatched width": ("README.md", replace_text("size: 3", "size: 4")),
    "missing label": ("README.md", replace_text("      - thank\n", "")),
}


def write_corrupted_copy(source, pattern, corrupt):
    (path,) = shutil.copytree(source, Path("corrupted").absolute()).glob(pattern)
    content = corrupt(path.read_bytes())
    if content is None:
        path.unlink()
    else:
        path.write_bytes(content)


@pytest.mark.parametrize("case", MODEL_CORRUPTIONS)
def test_corrupted_checkpoint_is_rejected_with_a_remedy(case):
    write_corrupted_copy(MODEL, *MODEL_CORRUPTIONS[case])
    remedy = "Upgrade" if case == "newer format" else "again|output directory|Restore|must be|format"
    for command in ("predict corrupted {data}", "evaluate corrupted {data}", "push corrupted"):
        assert re.search(remedy, get_error_message(command))


@pytest.mark.parametrize("case", DATASET_CORRUPTIONS)
def test_corrupted_dataset_is_rejected_with_a_remedy(case):
    write_corrupted_copy(DATASET, *DATASET_CORRUPTIONS[case])
    remedy = "Upgrade" if case == "newer format" else "[Pp]repare|width|size"
    for command in ("predict {model} corrupted", "evaluate {model} corrupted", "train --dataset corrupted"):
        assert re.search(remedy, get_error_message(command))


@pytest.mark.parametrize(
    ("command", "pattern"),
    [
        ("predict {model} {data} --top_k -1", "top_k"),
        ("predict {model} {data} --batch_size 0", "batch_size"),
        ("predict {model} {data} --decision treshold", "Did you mean 'threshold'"),
        ("predict {model} {data} --split tset", "no split 'tset'"),
        ("predict {model} --text hello", "face, voice"),
        ("predict {data} {model}", "no model"),
        ("evaluate {model} generated", "label"),
        ("evaluate {model} {model}", "not a prepared data ?set"),
        ("evaluate {model} {data} --dataset_config x", "no config 'x'"),
        ("train --dataset= --max_steps 1", "is empty"),
        ("train --dataset {data} --model hidden_size=wide", "hidden_size"),
        ("train --dataset {data} --model id2label=3", "id2label"),
        ("train --dataset {data} --model label_thresholds=3", "label_thresholds"),
        ("train --dataset {data} --encoders text=3", "encoders"),
        ("train --dataset {data} --modalities fcae", "Did you mean 'face'"),
        ("train --dataset {data} --output_dir {data}/README.md", "output_dir"),
        ("train --dataset {data} --model hidden_size=16384 intermediate_size=65536", "memory"),
    ],
)
def test_invalid_option_is_named(command, pattern):
    with limit_memory():
        assert re.search(pattern, get_error_message(command))


PUBLIC_CALLS = {
    "open_dataset": lambda value: mmseq2set.open_dataset(value),
    "prepare_table": lambda value: mmseq2set.prepare_table(value, "out"),
    "prepare_mine": lambda value: mmseq2set.prepare_mine(value, "out"),
    "prepare_mosei": lambda value: mmseq2set.prepare_mosei(value, "out", folds="folds.json"),
    "train": lambda value: mmseq2set.train(3 if value is None else value, max_steps=1),
    "evaluate model": lambda value: mmseq2set.evaluate(value, DATASET),
    "evaluate dataset": lambda value: mmseq2set.evaluate(MODEL, value),
    "compare": lambda value: mmseq2set.compare(value, DATASET),
    "set_scores": lambda value: mmseq2set.set_scores(predictions=value, references=value),
    "model_card": lambda value: mmseq2set.model_card(value),
    "plot_answer": lambda value: mmseq2set.plot_answer(value),
    "push_model": lambda value: mmseq2set.push_model(value, "name"),
    "push_dataset": lambda value: mmseq2set.push_dataset(value, "name"),
}


@pytest.mark.parametrize("value", [None, "", 3, [], {}], ids=repr)
@pytest.mark.parametrize("name", PUBLIC_CALLS)
def test_function_rejects_empty_or_mistyped_argument(name, value):
    with pytest.raises((ValueError, OSError, TypeError)):
        PUBLIC_CALLS[name](value)


def write_png_header(path, side_length):
    """Write a PNG file that declares a square RGB image and has no pixels."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", side_length, side_length, 8, 2, 0, 0, 0), b"IDAT"]
    content = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + content)


def test_oversized_input_is_rejected_in_bounded_memory(text_encoder):
    train_tiny_model(write_texts("texts"), "run", text_encoder=text_encoder, max_steps=1)
    Path("long.txt").write_text("we won " * 150_000)
    Path("cell.csv").write_text("text,mood\n" + "a" * 17_000_000 + ",x\n")
    Path("labels.csv").write_text("text,mood\n" + "".join(f"text {i},label{i}\n" for i in range(5000)))
    write_clip("long.mkv", create_gray_frames(2) * 54, np.zeros(100), fps=Fraction(1, 100))
    write_png_header("huge.png", 60_000)
    with limit_memory():
        assert "100,000" in get_error_message("predict run long.txt")
        assert re.search("16,?777,?216", get_error_message("prepare table cell.csv --labels mood --output out"))
        assert re.search("1,?000", get_error_message("prepare table labels.csv --labels mood --output out"))
        with pytest.raises(ValueError, match="60 minutes"):
            next(read_frames("long.mkv"))
        with pytest.raises(ValueError, match="60 minutes"):
            read_audio("long.mkv")
        with pytest.raises(ValueError, match="pixels"):
            read_image("huge.png")


def test_full_disk_during_prepare_keeps_the_previous_dataset():
    expected = mmseq2set.open_dataset(write_features("out")).split("test").to_list()
    write_labeled_table(2000)
    with simulate_full_disk():
        assert "Free space" in get_error_message("prepare table rows.csv --labels mood --output out")
    assert mmseq2set.open_dataset("out").split("test").to_list() == expected
    assert not list(Path().rglob(".*"))


@pytest.mark.parametrize("flags", ["--html report.html", "--errors errors.xlsx"])
def test_full_disk_during_evaluate_keeps_the_previous_output(flags):
    main(["evaluate", str(MODEL), str(DATASET), *flags.split()])
    path = Path(flags.split()[1])
    expected = path.read_bytes()
    with simulate_full_disk():
        assert "Free space" in get_error_message(f"evaluate {{model}} {{data}} {flags} --overwrite")
    assert path.read_bytes() == expected
    assert list(Path().iterdir()) == [path]


def test_concurrent_prepare_into_one_directory_is_rejected():
    write_labeled_table(20)
    source = mmseq2set.open_dataset(DATASET)

    def generate_rows():
        for row in source.split("test"):
            with pytest.raises(ValueError, match=r"Another .* is writing"):
                mmseq2set.prepare_table("rows.csv", "out", labels="mood")
            yield "train", row

    write_dataset("out", source.schema, generate_rows())
    assert mmseq2set.open_dataset("out").splits["train"].to_list() == source.split("test").to_list()
