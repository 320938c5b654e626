import io
import json
import re
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hub.loopback_hub import READ_TOKEN, Repo
from huggingface_hub import ModelCard
from inference.multimodal_run import get_multimodal_run
from tiny import create_tiny_model
from tiny_data import train_tiny_model, write_features
from transformers import pipeline

import mmseq2set
from mmseq2set.cli import main

FORMAT_2 = Path(__file__).parents[1] / "fixtures" / "format-2"
LOAD_WITH_PACKAGE = """
import json, pathlib, datasets
from transformers import AutoModel, AutoProcessor
model = AutoModel.from_pretrained("me/model")
processor = AutoProcessor.from_pretrained("me/model")
print(model.generate_set(**processor(text=["we won"])).probabilities[0].tolist())
print([list(prediction["probabilities"].values()) for prediction in classify(pathlib.Path("me/posts"))])
rows = datasets.load_dataset("me/posts")["test"]
print(json.dumps([list(rows["id"]), rows.features["labels"].feature.names]))
"""


def get_probabilities(prediction):
    return list(prediction["probabilities"].values())


def test_pushed_model_and_data_load_in_new_process_and_leak_nothing(hub, run_in_subprocess):
    run = get_multimodal_run()
    (run.model / "notes.txt").write_text("secret")
    (run.root / "text" / "trainer.log").write_text("secret")
    main(["push", str(run.model), "--evaluate", str(run.data)])
    main(["push", str(run.data)])
    assert [repo.private for repo in hub.repos.values()] == [True] * 5  # with three encoders
    for repo_id, repo in hub.repos.items():
        for name, content in repo.files.items():
            text = str(pq.read_table(io.BytesIO(content)).to_pylist() if name.endswith(".parquet") else content)
            assert run.root.name not in text, name
            assert Path(name).name not in ("notes.txt", "trainer.log")
            if repo_id == "me/model" and not name.endswith(".py"):
                assert "secret" not in text and '"history"' not in text, name

    card = ModelCard(hub.repos["me/model"].files["README.md"].decode())
    scores = {
        (result.dataset_name, result.dataset_split, result.metric_type): result for result in card.data.eval_results
    }
    expected_score = mmseq2set.evaluate(run.model, run.data)["micro_f1"]
    assert scores["posts", "test", "micro_f1"].metric_value == round(expected_score, 4)

    usage_example = re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1]
    usage_output, *lines = run_in_subprocess(usage_example + LOAD_WITH_PACKAGE)
    text_probabilities, dataset_probabilities, rows = map(json.loads, lines)
    classify = pipeline("label-set-prediction", model=run.model)
    assert usage_output.startswith(str(classify("Thank you so much!")["labels"]))
    np.testing.assert_allclose(text_probabilities, get_probabilities(classify("we won")), atol=1e-5)
    np.testing.assert_allclose(dataset_probabilities, list(map(get_probabilities, classify(run.data))), atol=1e-5)
    assert rows == [[f"r{index}" for index in range(12, 18)], ["happy", "surprise"]]


PUSH_METHODS = {
    "push_model": lambda model, directory: mmseq2set.push_model(model, "model"),
    "push_to_hub": lambda model, directory: model.push_to_hub("me/model", private=None),
    "save_pretrained": lambda model, directory: model.save_pretrained(directory / "model", push_to_hub=True),
    "pipeline": lambda model, directory: pipeline("label-set-prediction", model=model).push_to_hub("model"),
}


@pytest.mark.parametrize("push", PUSH_METHODS.values(), ids=PUSH_METHODS)
def test_push_is_complete_and_never_public_by_default(hub, tmp_path, push):
    push(create_tiny_model(), tmp_path / "first")
    repo = hub.repos["me/model"]
    assert repo.private
    assert {"model.safetensors", "preprocessor_config.json", "modeling_mms2s.py"} < repo.files.keys()
    assert b"## Misuse" in repo.files["README.md"]

    repo = hub.repos["me/model"] = Repo(private=False)
    with pytest.raises(ValueError, match=r"is public.*--public"):
        push(create_tiny_model(), tmp_path / "second")
    assert not repo.files


def test_probe_is_published_only_with_explicit_flag(hub):
    arguments = ["push", str(FORMAT_2 / "probe"), "--public"]
    with pytest.raises(SystemExit, match=r"reveal.*--allow-training-data-exposure"):
        main(arguments)
    ensemble = mmseq2set.average([FORMAT_2 / "probe"] * 2)
    with pytest.raises(ValueError, match="reveal"):
        ensemble.push_to_hub("ensemble", private=False)
    assert not hub.repos
    main([*arguments, "--allow-training-data-exposure"])
    main(["push", str(FORMAT_2 / "probe"), "private"])
    main(["push", str(FORMAT_2 / "set"), "--public"])
    assert [repo.private for repo in hub.repos.values()] == [False, True, False]
    assert [b"can reveal" in repo.files["README.md"] for repo in hub.repos.values()] == [True, True, False]


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": b'{"model_type": "bert"}', "model.safetensors": b"weights"},
        {"config.json": b'{"model_type": "mms2s", "id2label": {"0": "other"}}'},
        {"config.json": b"not JSON"},
        {"pytorch_model.bin": b"weights"},
        {"README.md": b"---\nlicense: mit\n---\n# My own card"},
    ],
)
def test_other_model_or_card_is_replaced_only_with_overwrite(hub, tmp_path, files):
    repo = hub.repos["me/model"] = Repo(private=True, files=dict(files))
    create_tiny_model().save_pretrained(tmp_path / "model")
    with pytest.raises(SystemExit, match=r"holds a.*--overwrite"):
        main(["push", str(tmp_path / "model")])
    assert repo.files == files
    main(["push", str(tmp_path / "model"), "--overwrite"])
    assert repo.files["model.safetensors"] == (tmp_path / "model" / "model.safetensors").read_bytes()


def test_only_model_of_same_labels_and_dataset_is_updated_without_overwrite(hub, tmp_path):
    model = train_tiny_model(write_features(tmp_path / "data"), tmp_path / "run", max_steps=4).model
    model.push_to_hub("model")
    model.config.run["best_step"] = 123
    model.push_to_hub("model")
    assert b"step 123" in hub.repos["me/model"].files["README.md"]
    for card in ("# First card", "# Second card"):
        mmseq2set.push_model(model, "model", card=card)
    with pytest.raises(ValueError, match="a card that mmseq2set did not write"):
        model.push_to_hub("model")
    model.config.run["dataset"] = "other data"
    with pytest.raises(ValueError, match="another model"):
        mmseq2set.push_model(model, "model", card="# Third card")
    assert hub.repos["me/model"].files["README.md"] == b"# Second card"


def test_code_files_of_previous_checkpoint_are_deleted(hub):
    model = create_tiny_model()
    auto_map = {"AutoConfig": "config.MMS2SConfig", "AutoModel": "modeling.MMS2SModel"}
    config = {"model_type": "mms2s", "id2label": model.config.id2label, "auto_map": auto_map}
    old_code = {"config.py": b"", "modeling.py": b"from .tiling import Tiling\n", "tiling.py": b""}
    files = {"config.json": json.dumps(config).encode(), "demo.py": b"# mine"} | old_code
    repo = hub.repos["me/model"] = Repo(private=True, files=files)
    model.push_to_hub("model")
    model.push_to_hub("new")
    assert repo.files.keys() == hub.repos["me/new"].files.keys() | {"demo.py"}


@pytest.mark.parametrize(
    ("token", "repo_id", "message"),
    [
        ("", "a", "needs a Hub token"),
        ("hf_expired", "a", "does not accept the token"),
        (READ_TOKEN, "me/private", "may not write"),
        (None, "others/a", "may not write"),
        (None, "a b/c/d", "cannot name a Hub repo"),
        (None, "me/public", "is public"),
        (None, "me/private", "another model"),
    ],
)
def test_training_checks_repo_before_any_work(hub, monkeypatch, tmp_path, token, repo_id, message):
    hub.repos["me/private"] = Repo(private=True, files={"config.json": b"{}"})
    hub.repos["me/public"] = Repo(private=False)
    if token is not None:
        monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises((ValueError, OSError), match=message):
        train_tiny_model(write_features(tmp_path / "data"), tmp_path / "out", push_to_hub=True, hub_model_id=repo_id)
    assert not (tmp_path / "out").exists()


def test_pull_request_needs_no_write_access(hub):
    repo = hub.repos["others/model"] = Repo(private=False, files={"README.md": b"# Their card"})
    with pytest.raises(OSError, match="may not write"):
        mmseq2set.push_model(create_tiny_model(), "others/model", private=False)
    with pytest.raises(ValueError, match="is public"):
        mmseq2set.push_model(create_tiny_model(), "others/model", create_pr=True)
    mmseq2set.push_model(create_tiny_model(), "others/model", private=False, create_pr=True, revision="main")
    assert list(repo.files) == ["README.md"]
    assert "model.safetensors" in repo.pull_requests[0].files


def test_failed_upload_preserves_checkpoint(hub, tmp_path):
    dataset = write_features(tmp_path / "data")
    output_directory = tmp_path / "out"
    hub.commit_failures = [(400, {})]
    with pytest.raises(OSError, match=r"(?s)commit was rejected.*safe in .*out"):
        train_tiny_model(dataset, output_directory, push_to_hub=True)
    repo = hub.repos["me/out"]
    assert not repo.files
    assert "## Scores" in (output_directory / "README.md").read_text()
    train_tiny_model(dataset, output_directory, push_to_hub=True, resume_from_checkpoint=output_directory)
    assert repo.files["model.safetensors"] == (output_directory / "model.safetensors").read_bytes()
    assert repo.private


def test_documented_calls_push_one_model_twice(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_tiny_model(write_features("posts"), "runs/posts").model.push_to_hub("me/posts-model")
    mmseq2set.push_model("runs/posts", "me/posts-model", license="apache-2.0")
    assert ModelCard(hub.repos["me/posts-model"].files["README.md"].decode()).data.license == "apache-2.0"
