"""A pushed model must work with transformers alone, also with a fusion of its author's."""

import ast
import json
import re
import runpy
import symtable
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import create_tiny_batch, create_tiny_model
from transformers import AutoModel, pipeline

import mmseq2set
from mmseq2set.model import registry
from mmseq2set.model.custom_code import render_custom_module

AUTHOR_SCRIPT = """
import math
import torch.nn.functional as F
from torch import nn
import mmseq2set
from mmseq2set.model.layers import masked_mean

TOKEN = "private value"
SCALE = 0.5
states = object()  # a global with the name of a local variable

def scale_states(states):
    return states * math.sqrt(SCALE)

class Gate(nn.Linear):
    pass

@mmseq2set.register_fusion("authored")
class AuthoredFusion(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate = Gate(config.hidden_size, config.hidden_size)

    def forward(self, inputs):
        return {
            name: (scale_states(states) * F.gelu(self.gate(masked_mean(states, mask)))[:, None], mask)
            for name, (states, mask) in inputs.items()
        }

print("private statement")
"""
TEXTS = ["we won", "we\x92 lost!", "", "we won the game today ! so very wow ! " * 6 + "we lost ! " * 12]
RUN_WITHOUT_PACKAGE = f"""
import io, json, logging
sys.modules["mmseq2set"] = None
from transformers import AutoModel, AutoProcessor, pipeline
log = io.StringIO()
logging.getLogger("transformers").addHandler(logging.StreamHandler(log))
for name, revision in (("me/plain", None), ("me/authored", "main")):
    classify = pipeline(model=name, trust_remote_code=True, revision=revision)
    print(json.dumps([*classify({TEXTS!r}), classify({TEXTS[-1]!r}, threshold=0.3, family="mood")]))
print(json.dumps(log.getvalue()))
model = AutoModel.from_pretrained("me/authored", trust_remote_code=True)
processor = AutoProcessor.from_pretrained("me/authored", trust_remote_code=True)
print(model.generate_set(**processor(text=["we won"])).probabilities[0].tolist())
model.push_to_hub("copy")
AutoModel.from_pretrained("me/plain", trust_remote_code=True).save_pretrained("saved")
"""


@pytest.fixture
def author_script(tmp_path):
    path = tmp_path / "script.py"
    path.write_text(AUTHOR_SCRIPT)
    namespace = runpy.run_path(str(path))
    path.write_text("# The author edits the script while the model trains.\n")
    yield namespace
    registry.FUSIONS.pop("authored", None)


def assert_same_prediction(actual, expected):
    assert (actual["labels"], actual["families"]) == (expected["labels"], expected["families"])
    assert actual["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)
    for sentence, expected_sentence in zip(actual.get("sentences", []), expected.get("sentences", []), strict=True):
        assert (sentence["start"], sentence["end"]) == (expected_sentence["start"], expected_sentence["end"])
        assert_same_prediction(sentence, expected_sentence)


def test_pipeline_without_package_gives_the_same_predictions(
    hub, run_in_subprocess, text_encoder, author_script, tmp_path
):
    fields = {"label_families": {"mood": ["l0", "l1"], "goal": ["l2", "l3"]}, "split_sentences": True}
    expected = []
    for name, fusion, tuned_layers in (("plain", "attention", 1), ("authored", "authored", 0)):
        modalities = [{"name": "text", "encoder": {"model": text_encoder, "tuned_layers": tuned_layers}}]
        model = create_tiny_model(modalities=modalities, fusion=fusion, **fields)
        model.push_to_hub(name)
        classify = pipeline("label-set-prediction", model=model)
        expected += [*classify(TEXTS), classify(TEXTS[-1], threshold=0.3, family="mood")]

    plain, authored, log, probabilities = map(json.loads, run_in_subprocess(RUN_WITHOUT_PACKAGE))
    assert len(plain[-1]["sentences"]) > 1
    for prediction, expected_prediction in zip(plain + authored, expected, strict=True):
        assert_same_prediction(prediction, expected_prediction)
    assert log.count("was downloaded") == 1, log
    np.testing.assert_allclose(probabilities, list(authored[0]["probabilities"].values()), atol=1e-5)
    copy = hub.repos["me/copy"]
    assert copy.private
    assert {"model.safetensors", "pipeline_mms2s.py"} <= copy.files.keys()
    assert copy.files["custom_modules.py"] == hub.repos["me/authored"].files["custom_modules.py"]
    for name in ("config.json", "preprocessor_config.json", "modeling_mms2s.py"):
        assert set(re.findall(r'"(\w+_mms2s)\.[A-Z{]', (tmp_path / "saved" / name).read_text())) == {"modeling_mms2s"}
    assert "custom_pipelines" in (tmp_path / "saved" / "config.json").read_text()


def test_model_files_can_share_one_namespace():
    definitions = defaultdict(set)
    for path in Path(registry.__file__).parent.glob("[!_]*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.level:
                assert not any(alias.asname for alias in node.names), path
            elif isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    definitions[alias.asname or alias.name].add(prefix + alias.name)
            else:
                source = ast.unparse(node)
                for symbol in symtable.symtable(source, path.name, "exec").get_symbols():
                    if symbol.is_assigned() and symbol.get_name().isidentifier() and symbol.get_name()[:2] != "__":
                        definitions[symbol.get_name()].add(source)
    assert {name for name, sources in definitions.items() if len(sources) > 1} == set()


def test_installed_pipeline_needs_neither_task_nor_trust(hub):
    create_tiny_model().push_to_hub("model")
    assert b"pipeline_tag: label-set-prediction" in hub.repos["me/model"].files["README.md"]
    for trust_remote_code in (None, True):
        classify = pipeline(model="me/model", trust_remote_code=trust_remote_code)
        assert type(classify).__module__ == "mmseq2set.inference.pipeline"


def test_custom_fusion_loads_as_its_card_says(tmp_path, author_script, capsys):
    model = create_tiny_model(fusion="authored")
    model.save_pretrained(tmp_path / "model")
    assert "private" not in (tmp_path / "model" / "custom_modules.py").read_text()
    usage = mmseq2set.model_card(model, str(tmp_path / "model")).split("```python\n")[1].split("```")[0]

    del registry.FUSIONS["authored"]
    with pytest.raises(ValueError, match="load_custom_modules"):
        AutoModel.from_pretrained(tmp_path / "model")
    namespace = {}
    exec(usage, namespace)
    batch = create_tiny_batch()
    torch.testing.assert_close(namespace["classify"].model(**batch).logits, model(**batch).logits)

    create_tiny_model().save_pretrained(tmp_path / "model")
    assert not (tmp_path / "model" / "custom_modules.py").exists()


def test_model_is_saved_without_code_that_cannot_be_collected(tmp_path, author_script, caplog):
    fusion = author_script["AuthoredFusion"]
    fusion.forward.__globals__["SCALE"] = torch.tensor(0.5)
    model = create_tiny_model(fusion="authored")
    model.save_pretrained(tmp_path / "model")
    assert "lacks the code of authored, because SCALE is no literal" in caplog.text
    assert "lacks their code" in mmseq2set.model_card(model)
    assert isinstance(AutoModel.from_pretrained(tmp_path / "model").fusion, fusion)


def test_code_of_every_baseline_is_self_contained(monkeypatch):
    def select_baselines(factories):
        return {name: factory for name, factory in factories.items() if ".baselines." in factory.__module__}

    source = render_custom_module(select_baselines(registry.FUSIONS), select_baselines(registry.HEADS))
    assert "mmseq2set" not in source
    monkeypatch.setattr(registry, "FUSIONS", {})
    monkeypatch.setattr(registry, "HEADS", {})
    exec(source, {"__name__": "mmseq2set.model", "__package__": "mmseq2set.model"})
    assert "mult" in registry.FUSIONS
    assert "drs2s" in registry.HEADS
