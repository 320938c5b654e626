"""Trains SetFit on the rows that small_data.py writes. It needs `pip install setfit`, and not this package.

The settings are those of SetFit's quick start, with 20 positive and 20 negative pairs for each row, as in its paper.
Its default of all pairs takes several times as long.
"""

import argparse
import json
import time
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("encoder")
    parser.add_argument("input_path", type=Path)
    parser.add_argument("output_path", type=Path)
    options = parser.parse_args()

    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    rows = json.loads(options.input_path.read_text("utf-8"))
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    model = SetFitModel.from_pretrained(options.encoder, multi_target_strategy="one-vs-rest")
    arguments = TrainingArguments(str(options.output_path.parent / "setfit"), num_iterations=20, save_strategy="no")
    Trainer(model, arguments, Dataset.from_dict({"text": rows["train_texts"], "label": rows["train_labels"]})).train()
    durations = {
        "setfit_seconds": time.perf_counter() - start_time,
        "setfit_cpu_seconds": time.process_time() - start_cpu_time,
    }
    probabilities = model.predict_proba(rows["test_texts"]).tolist()
    options.output_path.write_text(json.dumps({"probabilities": probabilities, "durations": durations}), "utf-8")


if __name__ == "__main__":
    main()
