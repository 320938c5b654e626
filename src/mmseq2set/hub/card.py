"""Renders a model's card from its config. The card holds no training text and no local path."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..checkpoints import resolve_checkpoint
from ..data.schema import MEDIA_KINDS
from ..model.configuration_mms2s import EncoderConfig, MMS2SConfig, ModalityConfig
from ..model.decision_rules import DECISIONS
from ..model.modeling_mms2s import MMS2SModel
from ..model.pretrained import DIRECTORY_REVISION_PREFIX
from ..model.registry import FUSIONS, HEADS
from ..model.saving import CUSTOM_CODE_FILE, TASK, render_custom_code
from ..utils.formatting import escape_markdown, format_markdown_table

Record = Mapping[str, Any]  # JSON: `config.run`, a part of it, or a result of `evaluate`
Scores = Mapping[str, Record]  # by split

MAX_LISTED_LABELS = 100
MIN_VALIDATION_ROWS = 20  # a score on fewer rows is not reported
METRIC_NAMES = {
    "micro_f1": "Micro-F1",
    "macro_f1": "Macro-F1",
    "samples_f1": "Samples F1",
    "jaccard": "Jaccard",
    "exact_match": "Exact match",
    "hamming_loss": "Hamming loss",
}
EXAMPLE_INPUTS = {
    "text": "Thank you so much!",
    "context": ["I brought you a present."],
    "speaker": "Alex",
    "audio": "speech.wav",
    "image": "photo.jpg",
    "video": "clip.mp4",
}
MODEL_DESCRIPTION_MARKER = "It is an mmseq2set model"
LIMITS_SECTION = """\
## Limits

- The model predicts the labels that its training data's raters would give, not what anyone feels or intends.
- Expression differs between people, languages, cultures and situations. Expect more errors on any that the training \
data lacks, and on irony. Differences in error between groups of people have not been measured.
- The probabilities are fitted to the training data, and may be miscalibrated elsewhere.
- Attention weights show which inputs the model attended to. They do not prove the cause of a prediction."""
PROBE_LIMIT = """
- The model has a linear probe, whose weights can reveal whether a given text or recording was a training row. Share \
it only with people who may see the training data."""
MISUSE_SECTION = """\
## Misuse

Inferring emotion from a person's words, voice or face is unreliable and intrusive. Do not use this model to watch \
people, to detect lies, to diagnose, or to decide about anyone's work, education, credit, insurance or liberty. Get \
the consent of those whose data you give it. The law may forbid a use: the EU's AI Act bans emotion recognition from \
biometric data at work and in education, except for medical or safety reasons."""


@dataclass
class _Result:
    """One row of the table of scores."""

    dataset_id: str
    dataset_name: str
    split: str
    row_count: int | None
    metrics: dict[str, float]
    is_selection_split: bool


def model_card(
    model: str | Path | MMS2SModel | MMS2SConfig,
    name: str | None = None,
    *,
    scores: Scores | None = None,
    license: str | None = None,
    tags: Sequence[str] = (),
) -> str:
    """Render the card of a model.

    >>> scores = {"test": mmseq2set.evaluate("runs/first", "mosei")}
    >>> card = mmseq2set.model_card("runs/first", "me/first", scores=scores)

    Args:
        model: A checkpoint's directory or Hub id, "starter", a model, or its config.
        name: What the usage example loads: a Hub id, a directory or "starter". By default, the current directory.
        scores: Results of `evaluate` by split, shown beside the run's validation scores. A result with the key
            `dataset` is attributed to that data set, instead of the training data.
        license: One of the Hub's licence ids.
        tags: Further tags for the front matter.

    Returns:
        Markdown with YAML front matter.

    Raises:
        ValueError: If `model` is not a checkpoint.
    """
    if name is None and model == "starter":
        name = "starter"
    if not isinstance(model, MMS2SModel | MMS2SConfig):
        model = MMS2SConfig.from_pretrained(resolve_checkpoint(model))
    config = model.config if isinstance(model, MMS2SModel) else model
    run = config.run or {}
    results = list(_collect_results(run, scores or {}))
    title = Path(name).name if name else "A label-set model"
    encoders = [modality.encoder for modality in config.modalities if modality.encoder]
    front_matter = {
        "library_name": "transformers",
        "pipeline_tag": TASK,
        "license": license,
        "tags": ["mmseq2set", "label-set-prediction", "multi-label-classification", *tags],
        "base_model": sorted({encoder.model for encoder in encoders if not is_local_encoder(encoder)}),
        "datasets": [record["dataset"] for record in _get_dataset_records(run) if "/" in record.get("dataset", "")],
        "model-index": [{"name": title, "results": list(map(_format_index_entry, results))}] if results else None,
    }
    paragraphs = [
        f"---\n{yaml.safe_dump({key: value for key, value in front_matter.items() if value}, sort_keys=False)}---",
        f"# {escape_markdown(title)}",
        *_render_summary(config),
        *_render_usage(config, name),
        *_render_scores(results),
        *_render_labels(config),
        *_render_inputs(config),
        *_render_training(config),
        LIMITS_SECTION + PROBE_LIMIT if has_probe(config) else LIMITS_SECTION,
        MISUSE_SECTION,
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def is_local_encoder(encoder: EncoderConfig) -> bool:
    """Return whether `encoder` is a local directory. Its revision is then a content hash, not a Hub commit."""
    return (encoder.revision or "").startswith(DIRECTORY_REVISION_PREFIX)


def has_probe(config: MMS2SConfig) -> bool:
    """Return whether the model, or a member of its ensemble, is a linear probe."""
    return any(member.decoder == "probe" for member in [config, *config.get_member_configs()])


def _get_dataset_records(run: Record) -> list[Record]:
    """A run on several data sets has a record for each. A run on one is its own record."""
    return run.get("datasets", [run])


def _is_combination(run: Record) -> bool:
    """Return whether the run combined a probe with a network, so that only its validation rows were held out."""
    return run.get("strategy") == "combination"


def _has_estimate(record: Record) -> bool:
    if "cross_validation" in record:
        return bool(record.get("validation"))
    return record["rows"]["validation"] >= MIN_VALIDATION_ROWS


def _collect_results(run: Record, scores: Scores) -> Iterator[_Result]:
    records = {record.get("dataset"): record for record in _get_dataset_records(run)}
    held_out_split = "cross-validation" if "cross_validation" in run and not _is_combination(run) else "validation"
    entries = list(scores.items())
    for dataset, record in records.items():
        if held_out_split not in scores and record.get("validation") and _has_estimate(record):
            row_count = record["rows"]["validation"]
            entries.append((held_out_split, {"dataset": dataset, "rows": row_count, **record["validation"]}))
    for split, entry in entries:
        if not entry:
            continue
        dataset = entry.get("dataset") or run.get("dataset", "unnamed")
        is_generated = records[dataset].get("generated") if dataset in records else dataset == "generated"
        yield _Result(
            dataset_id=dataset,
            dataset_name="generated data" if is_generated else dataset,
            split=split,
            row_count=entry.get("rows"),
            metrics={key: float(entry[key]) for key in METRIC_NAMES if key in entry},
            is_selection_split=dataset in records and split == "validation",
        )


def _format_index_entry(result: _Result) -> dict[str, object]:
    dataset_id = result.dataset_id
    if not re.fullmatch(r"([\w-]+/)?[\w.-]+", dataset_id, re.ASCII):  # the Hub rejects a card with any other id
        dataset_id = re.sub(r"[^\w.-]+", "-", dataset_id, flags=re.ASCII)
    return {
        "task": {"type": "label-set-prediction", "name": "Label-set prediction"},
        "dataset": {"type": dataset_id, "name": result.dataset_name, "split": result.split},
        "metrics": [
            {"type": key, "name": f"{METRIC_NAMES[key]} ({result.split})", "value": round(value, 4)}
            for key, value in result.metrics.items()
        ],
    }


def _render_summary(config: MMS2SConfig) -> Iterator[str]:
    inputs = ", ".join(map(escape_markdown, config.modality_names))
    if len(config.modalities) > 1:
        inputs += ", any of which may be missing"
    rule = DECISIONS[config.decision].description.format(config=config)
    yield (
        f"Predicts a set of labels, out of {config.num_labels:,}, from {inputs}. {MODEL_DESCRIPTION_MARKER} with the "
        f"`{config.decoder}` decoder, and predicts {rule}."
    )
    run = config.run or {}
    if run.get("generated"):
        yield "**It was trained on generated data**, and says nothing about real people."
    if run.get("finished") is False:
        yield "**Training had not finished** when this checkpoint was saved."


def _render_scores(results: Sequence[_Result]) -> Iterator[str]:
    if not results:
        return
    rows = []
    for result in results:
        row_count = "" if result.row_count is None else f"{result.row_count:,}"
        values = [f"{result.metrics[key]:.3f}" if key in result.metrics else "" for key in METRIC_NAMES]
        rows.append([result.dataset_name, result.split, row_count, *values])
    yield "## Scores"
    yield format_markdown_table(["Data", "Split", "Rows", *METRIC_NAMES.values()], rows)
    if any(result.is_selection_split for result in results):
        yield "The checkpoint and its thresholds were chosen on the validation split, so its scores are optimistic."


def _format_string_literal(text: str) -> str:
    """Return `text` as a Python string literal that cannot close a fenced code block."""
    return json.dumps(text, ensure_ascii=False).replace("`", r"\x60")


def _format_example_input(modality: ModalityConfig) -> str:
    if modality.encoder is None:
        return f"np.zeros((1, {modality.size}))"
    return json.dumps(EXAMPLE_INPUTS.get(modality.name, EXAMPLE_INPUTS[modality.kind]))


def _render_usage(config: MMS2SConfig, name: str | None) -> Iterator[str]:
    """Inputs that need a file are commented out, unless the model has no other."""
    has_only_media = all(modality.kind in MEDIA_KINDS for modality in config.modalities)
    lines = ["```python", "import mmseq2set  # registers the model and the pipeline"]
    if any(modality.encoder is None for modality in config.modalities):
        lines.append("import numpy as np")
    source = "mmseq2set.STARTER" if name == "starter" else _format_string_literal(name or ".")
    comment = "" if name else "  # this directory"
    members = [config, *config.get_member_configs()]
    factories = [FUSIONS.get(member.fusion) for member in members] + [HEADS.get(member.decoder) for member in members]
    has_code = not any(factories) or render_custom_code(members) is not None
    lines += ["from transformers import pipeline", ""]
    if any(factory and not factory.__module__.startswith("mmseq2set.baselines") for factory in factories):
        lines.append(
            f"mmseq2set.load_custom_modules({source})  # runs the checkpoint's {CUSTOM_CODE_FILE}"
            if has_code
            else "# Register the author's custom modules here. The checkpoint lacks their code."
        )
    lines += [
        f'classify = pipeline("label-set-prediction", model={source}){comment}',
        "prediction = classify({",
    ]
    for modality in config.modalities:
        prefix = "# " if modality.kind in MEDIA_KINDS and not has_only_media else ""
        lines.append(f"    {prefix}{_format_string_literal(modality.name)}: {_format_example_input(modality)},")
    lines += ["})", 'print(prediction["labels"], prediction["probabilities"])', "```"]
    yield "## Usage"
    yield "\n".join(lines)
    if name != "starter" and has_code:
        yield (
            "Without the package, `pipeline`, `AutoModel` and `AutoProcessor` load it with `trust_remote_code=True`. "
            "It then takes text and feature arrays."
        )


def _render_labels(config: MMS2SConfig) -> Iterator[str]:
    columns: dict[str, Sequence[str]] = {"Label": config.labels}
    if config.label_groups:
        group_by_label = {label: group for group, members in config.label_groups.items() for label in members}
        columns["Exactly one of"] = [group_by_label.get(label, "") for label in config.labels]
    support = (config.run or {}).get("support")
    if support:
        columns["Training rows"] = [f"{count:,}" for count in support]
    if config.decision == "label_thresholds" and config.label_thresholds:
        columns["Threshold"] = [f"{threshold:.2f}" for threshold in config.label_thresholds]
    yield "## Labels"
    yield format_markdown_table(list(columns), list(zip(*columns.values(), strict=True))[:MAX_LISTED_LABELS])
    if len(config.labels) > MAX_LISTED_LABELS:
        yield f"`config.json` lists the other {len(config.labels) - MAX_LISTED_LABELS:,}."


def _render_inputs(config: MMS2SConfig) -> Iterator[str]:
    rows = []
    for modality in config.modalities:
        encoder = modality.encoder
        if encoder is None:
            rows.append([modality.name, f"[steps, {modality.size}] features", "as in the training data", "", ""])
            continue
        settings = [
            f"{key} {value}"
            for key, value in encoder.to_dict().items()
            if key not in ("model", "revision") and value not in (None, "")
        ]
        source = "a local directory" if is_local_encoder(encoder) else encoder.model
        revision = (encoder.revision or "").removeprefix(DIRECTORY_REVISION_PREFIX)[:10]
        rows.append([modality.name, f"raw {modality.kind}", source, revision, "; ".join(settings)])
    yield "## Inputs"
    yield format_markdown_table(["Modality", "Given as", "Encoder", "Revision", "Settings"], rows)


def _render_training(config: MMS2SConfig) -> Iterator[str]:
    yield "## Training"
    if not config.run:
        yield "This checkpoint records no training run."
        return
    if config.members:
        yield f"It is an ensemble that averages the probabilities of {len(config.members)} runs."
    runs = config.run.get("members", [config.run])
    yield from dict.fromkeys(paragraph for run in runs for paragraph in _render_run(run))
    yield "The terms of the data and of the encoders may also bind the use of this model."


def _render_run(run: Record) -> Iterator[str]:
    cross_validation = run.get("cross_validation")
    if not cross_validation:
        selection = f"The checkpoint is from step {run['best_step']:,}."
    else:
        selection = "It was fitted on all of them."
    if not _has_estimate(run):
        selection += " There were too few rows for an estimate of its scores."
    elif cross_validation:
        low, high = cross_validation["micro_f1_interval"]
        source = "Validation" if _is_combination(run) else f"Cross-validation in {cross_validation['folds']} folds"
        selection += (
            f" {source} chose its calibration and thresholds, and gives "
            f"its micro-F1 a 95% interval from {low:.3f} to {high:.3f}."
        )
    yield (
        f"Trained on {_describe_data(run)}, with seed {run['settings']['seed']}. {selection} "
        "`run.settings` in `config.json` holds every setting."
    )
    yield run["credit"] or "The data set names no authors."
    for index, parent in enumerate(run.get("parents", ())):
        training_clause = f", which was trained on {_describe_data(parent)}" if "dataset" in parent else ""
        yield f"{'That' if index else 'It'} started from {escape_markdown(parent['name'])}{training_clause}."
        yield parent.get("credit", "")


def _describe_data(run: Record) -> str:
    descriptions = []
    for record in _get_dataset_records(run):
        name = "generated data" if record["generated"] else escape_markdown(record["dataset"])
        descriptions.append(f"{record['rows']['train']:,} rows of {name}")
    return " and ".join(descriptions)
