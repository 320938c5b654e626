"""Times fine-tuning beside `transformers.Trainer`, with the same encoder, tuned layers, rows, batch size and epochs.

    python benchmarks/finetuning_speed.py DATA [--encoder NAME] [--tuned_layers 2] [--epochs 3]

DATA is a prepared dataset of texts. Each side goes from strings to a saved model, and predicts the validation split
after every epoch. mmseq2set starts with an empty feature cache.
"""

import argparse
import os
import time
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

import mmseq2set
from mmseq2set.data.dataset import get_targets

BATCH_SIZE = 32


def train_with_mmseq2set(dataset, directory, options):
    with patch.dict(os.environ, MMSEQ2SET_CACHE=f"{directory}/cache"):
        mmseq2set.train(
            dataset,
            output_dir=f"{directory}/run",
            modalities=["text"],
            text_encoder=options.encoder,
            tuned_layers=options.tuned_layers,
            num_train_epochs=options.epochs,
            eval_strategy="epoch",
            per_device_train_batch_size=BATCH_SIZE,
        )


def train_with_trainer(dataset, directory, options):
    label_count = len(dataset.schema.labels)
    tokenizer = AutoTokenizer.from_pretrained(options.encoder)
    model = AutoModelForSequenceClassification.from_pretrained(
        options.encoder, num_labels=label_count, problem_type="multi_label_classification", dtype=torch.float32
    )
    layers = next(
        module
        for module in model.modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) == model.config.num_hidden_layers
    )
    model.base_model.requires_grad_(False)
    layers[-options.tuned_layers :].requires_grad_(True)

    def tokenize_split(split):
        rows = dataset.split(split)
        input_ids = tokenizer(list(rows["text"]), truncation=True)["input_ids"]
        targets = get_targets(rows, label_count).tolist()
        return [{"input_ids": ids, "labels": labels} for ids, labels in zip(input_ids, targets, strict=True)]

    training_arguments = TrainingArguments(
        directory,
        num_train_epochs=options.epochs,
        eval_strategy="epoch",
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(),
        dataloader_pin_memory=torch.cuda.is_available(),
        disable_tqdm=True,
    )
    trainer = Trainer(
        model,
        training_arguments,
        train_dataset=tokenize_split("train"),
        eval_dataset=tokenize_split("validation"),
        processing_class=tokenizer,
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()  # saves a checkpoint at the end


def measure_seconds(train, dataset, options):
    with TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        train(dataset, directory, options)
        return time.perf_counter() - start_time


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--tuned_layers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args(arguments)
    dataset = mmseq2set.open_dataset(options.data)
    # `Trainer` runs first, since mmseq2set changes the allocator's settings for the whole process.
    trainer_seconds = measure_seconds(train_with_trainer, dataset, options)
    our_seconds = measure_seconds(train_with_mmseq2set, dataset, options)
    print(
        f"{len(dataset.split('train')):,} rows, {options.epochs} epochs: mmseq2set {our_seconds:.1f} s, "
        f"Trainer {trainer_seconds:.1f} s, {trainer_seconds / our_seconds:.2f}x"
    )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    main()
