import re

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from tiny import create_tiny_model
from tiny_data import train_tiny_model, write_features

import mmseq2set

MARKUP = "a|b <script>x</script> [c](d) ```\n# e"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    root = tmp_path_factory.mktemp("private-directory")
    train_tiny_model(write_features(root / "posts"), root / "run", max_steps=4)
    return root / "run"


@pytest.fixture
def config(checkpoint):
    return mmseq2set.MMS2SConfig.from_pretrained(checkpoint)


def test_checkpoint_card_describes_run_without_local_paths(checkpoint, config):
    card = ModelCard.load(checkpoint / "README.md")
    headings = re.findall("^## (.*)", card.text, re.MULTILINE)
    assert headings == ["Usage", "Scores", "Labels", "Inputs", "Training", "Limits", "Misuse"]
    assert {result.dataset_split for result in card.data.eval_results} == {"validation"}
    assert card.data.eval_results[0].metric_value == round(config.run["validation"]["micro_f1"], 4)
    label_sets = mmseq2set.open_dataset(checkpoint.parent / "posts").split("train")["labels"]
    assert f"| b | {sum(1 in labels for labels in label_sets)} |" in card.text
    assert "61 rows of posts" in card.text
    assert "private-directory" not in card.content
    assert "not finished" not in card.text


def test_scores_are_attributed_to_split_and_dataset(config):
    config.run |= {"generated": True, "dataset": "generated"}
    scores = {"test": {"micro_f1": 0.5}, "train": {"micro_f1": 0.25, "dataset": "me/other"}}
    card = ModelCard(mmseq2set.model_card(config, "me/model", scores=scores, license="mit"))
    results = [result for result in card.data.eval_results if result.metric_type == "micro_f1"]
    assert [(result.dataset_name, result.dataset_split) for result in results] == [
        ("generated data", "test"),
        ("me/other", "train"),
        ("generated data", "validation"),
    ]
    assert "trained on generated data" in card.text
    assert card.data.license == "mit"


@pytest.mark.parametrize(
    "fields",
    [
        {"rows": {"train": 61, "validation": 5}},
        {"validation": {}, "cross_validation": {"folds": 5, "micro_f1_interval": None}},
    ],
    ids=["network", "probe"],
)
def test_no_score_is_reported_for_too_few_rows(config, fields):
    config.run |= fields
    card = ModelCard(mmseq2set.model_card(config))
    assert "too few rows for an estimate" in card.text
    assert "## Scores" not in card.text
    assert not card.data.eval_results


def test_names_are_escaped_and_usage_example_runs(tmp_path, monkeypatch, capsys):
    model = create_tiny_model(modalities=[{"name": MARKUP + '"', "size": 2}])
    model.config.id2label[0] = MARKUP
    model.save_pretrained(tmp_path)
    text = ModelCard(mmseq2set.model_card(tmp_path)).text
    html = MarkdownIt().enable("table").render(text)
    assert "<td>a|b &lt;script&gt;x&lt;/script&gt; [c](d) ``` # e</td>" in html
    assert "<script" not in html and "<a " not in html
    assert html.count("<h1>") == 1
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})
    assert repr(MARKUP) in capsys.readouterr().out
