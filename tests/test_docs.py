"""The docs' examples run and give the values that they show, their references resolve, and generated pages are current.

The `bash` and `python` blocks of a page run in order, in one working directory. A block after a comment
`<!-- parse only: REASON -->` is checked by the real argument parser instead. In Python, an expression that is followed
by a comment with a literal must equal that literal.
"""

import argparse
import ast
import csv
import doctest
import pkgutil
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import pytest
from accelerate.commands.launch import launch_command_parser
from datasets import load_dataset
from hub.conftest import hub  # noqa: F401  (a fixture)
from inference.spoken import create_speech
from recordings import SAMPLING_RATE, create_tone, write_wav
from serving.live_server import start_server
from sources import mine_files, mosei_files
from transformers import AutoModel, AutoProcessor, pipeline

import mmseq2set
from mmseq2set.cli import build_parser, main
from mmseq2set.model.encoders import PretrainedEncoder
from mmseq2set.model.text_encoder import TextEncoder
from mmseq2set.training import fitting, step

ROOT = Path(__file__).parents[1]
GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("model_cards/*.md"))]
PAGES = [*GUIDES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
CODE_BLOCK = re.compile(r"(<!-- parse only: .*? -->\n)?^```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
EXECUTED_LANGUAGES = ("bash", "python")
SERVER_URL = "http://127.0.0.1:8000"
# The examples in the other docstrings name the reader's own files.
DOCTEST_MODULES = (
    "data.context",
    "data.labels.cells",
    "evaluation.evaluate_metric",
    "evaluation.metrics",
    "inference.pipeline",
    "media.files",
    "media.validation",
    "model.configuration_mms2s",
    "model.encoders",
    "model.modeling_mms2s",
    "model.processing_mms2s",
    "training.arguments",
    "training.trainer",
    "utils.formatting",
)


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def read_examples(page):
    """Return `(is_parse_only, language, code)` for each block that the tests execute."""
    blocks = CODE_BLOCK.findall(page.read_text("utf-8"))
    return [(bool(marker), language, code) for marker, language, code in blocks if language in EXECUTED_LANGUAGES]


def run_python_block(code, namespace):
    lines = code.splitlines()
    for statement in ast.parse(code).body:
        if not isinstance(statement, ast.Expr):
            exec(ast.unparse(statement), namespace)
            continue
        actual = eval(ast.unparse(statement), namespace)
        comment = lines[statement.end_lineno - 1].partition("  # ")[2]
        try:
            expected = ast.literal_eval(comment)
        except (SyntaxError, ValueError):
            continue
        assert actual == expected, ast.unparse(statement)


class ArgumentsParsed(BaseException):
    """Stops a program once it has accepted its arguments."""


def parse_arguments_and_stop(parser, *arguments):
    _, unknown_arguments = parser.parse_known_args(*arguments)
    assert not unknown_arguments
    raise ArgumentsParsed


def run_shell_block(code, is_parse_only):
    for line in code.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        with pytest.MonkeyPatch.context() as monkeypatch, suppress(ArgumentsParsed):
            while "=" in words[0]:
                monkeypatch.setenv(*words.pop(0).split("=", 1))
            run_command(words, is_parse_only, monkeypatch)


def run_command(words, is_parse_only, monkeypatch):
    """Run a command in this process. Those that never return are only parsed, and `curl` gets a server of its own."""
    program, *arguments = words
    if program == "./run":
        assert f"  {arguments[0]}) " in (ROOT / "run").read_text("utf-8")
        return
    if program == "curl":
        run_curl(arguments)
        return
    if program == "accelerate":
        launch_options = launch_command_parser().parse_args(arguments[1:])
        program = launch_options.training_script
        arguments = launch_options.training_script_args
    elif program == "python":
        program = arguments.pop(0)

    if is_parse_only or arguments[0] in ("app", "serve"):
        monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_arguments_and_stop)
    if program == "mmseq2set":
        main(arguments)
    else:
        script_path = ROOT / program
        monkeypatch.syspath_prepend(script_path.parent)
        monkeypatch.setattr(sys, "argv", [program, *arguments])
        runpy.run_path(str(script_path), run_name="__main__")


def run_curl(arguments):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    assert arguments[0].startswith(f"{SERVER_URL}/")
    with start_server(pipeline("label-set-prediction", model=mmseq2set.STARTER)) as url:
        request_url = arguments[0].replace(SERVER_URL, url)
        command = ["curl", "--fail", "--silent", "--noproxy", "*", request_url, *arguments[1:]]
        assert b'"labels"' in subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def write_csv(path, header, rows):
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def memoize_by_settings(load):
    """Return a property that calls `load(encoder)` once for all encoders with equal settings."""
    results = {}

    def get_result(encoder):
        key = repr(encoder.settings)
        if key not in results:
            results[key] = load(encoder)
        return results[key]

    return property(get_result)


@pytest.fixture(scope="module", autouse=True)
def shared_encoders():
    """Every command would load the same pretrained models again, which would take most of this file's time."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(TextEncoder, "tokenizer", memoize_by_settings(TextEncoder.tokenizer.func))
        monkeypatch.setattr(PretrainedEncoder, "frozen_model", memoize_by_settings(PretrainedEncoder.frozen_model.fget))
        yield


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    """A directory with the input files that the examples name."""
    directory = tmp_path_factory.mktemp("examples")
    with chdir(directory):
        shutil.copytree(ROOT / "examples" / "data", "examples/data")
        for name in ("calls", "audio", "downloads/mine", "downloads/mosei"):
            Path(name).mkdir(parents=True)
        for path in ("call.wav", "calls/first.wav"):
            write_wav(path, create_speech([0.3], 3, first_index=3)[0])
        write_wav("silence.wav", np.zeros(SAMPLING_RATE))

        emotions = ("calm", "sad")
        clips = [
            [write_wav(f"audio/{i}.wav", create_tone(0.2, 200 + i)), emotions[i % 2], i // 2, i, i % 3]
            for i in range(30)
        ]
        write_csv("clips.csv", ["audio", "emotion", "actor", "AU01", "AU02"], clips)
        turns = [[f"This is turn {i}.", emotions[i % 2], i // 3, i % 3, "AB"[i % 2]] for i in range(30)]
        write_csv("turns.csv", ["text", "emotion", "chat", "turn", "speaker"], turns)

        mine_files.write_arrays(Path("downloads/mine"), mine_files.generate_posts())
        mosei_content = mosei_files.generate_videos()
        mosei_files.write_csd(Path("downloads/mosei"), mosei_content)
        mosei_files.write_folds(Path(), mosei_content)
    return directory


@pytest.fixture(scope="module")
def prepared_files(example_files, tmp_path_factory):
    """A directory with the data sets and the model that one page creates and others use."""
    directory = tmp_path_factory.mktemp("prepared")
    mmseq2set.prepare_mine(example_files / "downloads/mine", directory / "mine")
    mmseq2set.prepare_table(example_files / "turns.csv", directory / "turns", one_of="emotion")
    messages_path = example_files / "examples/data/messages.csv"
    mmseq2set.prepare_table(messages_path, directory / "messages", blank_labels="unknown")
    with chdir(directory):
        mmseq2set.train("messages", output_dir="runs/messages")
    return directory


@pytest.fixture
def working_directory(example_files, tmp_path, monkeypatch):
    """A copy of `example_files` as the working directory, in which training runs are short."""
    directory = shutil.copytree(example_files, tmp_path / "work")
    monkeypatch.chdir(directory)
    monkeypatch.setattr(step, "DEFAULT_STEPS", 2)
    monkeypatch.setattr(step, "DEFAULT_EPOCHS", 1)
    monkeypatch.setattr(fitting, "PRIOR_STEPS", 2)
    return directory


@pytest.mark.parametrize("page", [page for page in GUIDES if read_examples(page)], ids=get_page_id)
def test_examples_run(page, working_directory, prepared_files, request):
    examples = read_examples(page)
    page_code = "".join(code for _, _, code in examples)
    for name in ("mine", "turns", "messages", "runs/messages"):
        is_created_by_page = re.search(rf"(--output|--output_dir) {name}\b|datasets_scripts/{name}\.py", page_code)
        if not is_created_by_page:
            shutil.copytree(prepared_files / name, name)

    namespace = {"__name__": "example"}
    for is_parse_only, language, code in examples:
        if "push" in code:
            request.getfixturevalue("hub")
        if language == "python" and is_parse_only:
            ast.parse(code)
        elif language == "python":
            run_python_block(code, namespace)
        else:
            run_shell_block(code, is_parse_only)


def test_incorrect_examples_fail():
    with pytest.raises(AssertionError, match=r"1 \+ 1"):
        run_python_block("1 + 1  # 3\n", {})
    with pytest.raises(AssertionError, match="--no-such-flag"):
        run_shell_block("mmseq2set predict starter --no-such-flag\n", is_parse_only=True)


@pytest.mark.parametrize(("source", "label_count", "group_count"), [("mine", 32, 1), ("mosei", 6, 0)])
def test_dataset_scripts_prepare_the_labels_that_are_trained(source, label_count, group_count, working_directory):
    flags = "--folds cmu_mosei_std_folds.py --workers 1" if source == "mosei" else ""
    run_shell_block(f"python datasets_scripts/{source}.py downloads/{source} {flags}", is_parse_only=False)
    run_shell_block(f"accelerate launch examples/train.py --dataset {source} --max_steps 3", is_parse_only=False)

    config = mmseq2set.MMS2SConfig.from_pretrained(f"runs/{source}")
    assert config.labels == load_dataset(source)["train"].features["labels"].feature.names
    assert len(config.labels) == label_count
    assert len(config.label_groups) == group_count


@pytest.mark.parametrize("module_name", DOCTEST_MODULES)
def test_docstring_examples_give_their_output(module_name, working_directory):
    namespace = {"mmseq2set": mmseq2set, "AutoModel": AutoModel, "AutoProcessor": AutoProcessor, "pipeline": pipeline}
    results = doctest.testmod(pkgutil.resolve_name(f"mmseq2set.{module_name}"), extraglobs=namespace)
    assert results.attempted
    assert not results.failed


def test_reference_is_current():
    render_pages = runpy.run_path(str(ROOT / "docs" / "generate_reference.py"))["render_pages"]
    for page, expected in render_pages().items():
        assert page.read_text("utf-8") == expected, "Run `python docs/generate_reference.py`."


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_resolve_to_files_and_headings(page):
    prose = re.sub(r"`[^`\n]+`", "", CODE_BLOCK.sub("", page.read_text("utf-8")))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", target.read_text("utf-8")), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def collect_flags(parser):
    flags = set(parser._option_string_actions)
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            flags = flags.union(*map(collect_flags, action.choices.values()))
    return flags


def test_flags_in_prose_exist():
    flags = collect_flags(build_parser()) | collect_flags(launch_command_parser())
    for script_path in ROOT.glob("benchmarks/*.py"):
        flags.update(re.findall(r'"(--[\w-]+)"', script_path.read_text("utf-8")))
    for page in GUIDES:
        prose = CODE_BLOCK.sub("", page.read_text("utf-8"))
        assert set(re.findall(r"[` ](--[a-z][\w-]*)", prose)) - flags == set(), page


def test_every_code_block_has_a_language():
    """A shell example without one would be neither run nor parsed."""
    for page in PAGES:
        assert all(language for _, language, _ in CODE_BLOCK.findall(page.read_text("utf-8"))), page
