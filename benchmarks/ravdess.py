"""Emotion accuracy on RAVDESS from the voice, the face and both, with default training.

    mmseq2set prepare table clips.csv --output ravdess --audio audio --features 'face=AU*' --one-of emotion
    python benchmarks/ravdess.py ravdess --split validation --seeds 42 1 2

The recordings are those of Livingstone and Russo (2018), split by actor.
"""

import argparse
import statistics
from collections import defaultdict
from tempfile import TemporaryDirectory

import mmseq2set

MODALITY_SETS = {"both": ["audio", "face"], "audio": ["audio"], "face": ["face"]}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", help="the prepared dataset")
    parser.add_argument("--split", default="validation", help="score test only after every choice has been made")
    parser.add_argument("--seeds", type=int, nargs="+", default=[mmseq2set.TrainingConfig().seed])
    parser.add_argument("--recipe", help="a recipe to use instead of the default settings")
    parser.add_argument("--strategy", choices=("auto", "probe", "network"), default="auto")
    options = parser.parse_args(arguments)

    dataset = mmseq2set.open_dataset(options.dataset)
    accuracies = defaultdict(list)
    for seed in options.seeds:
        for name, modalities in MODALITY_SETS.items():
            with TemporaryDirectory() as directory:
                result = mmseq2set.train(
                    dataset,
                    options.recipe,
                    output_dir=directory,
                    strategy=options.strategy,
                    modalities=modalities,
                    seed=seed,
                )
                report = mmseq2set.evaluate(result.model, dataset, options.split, resamples=0)
            accuracies[name].append(report["exact_match"])
            for dropped_modality, section in report["withheld"].items():
                accuracies[f"both, without {dropped_modality}"].append(section["exact_match"])

    print(f"Accuracy on {options.split} ({report['rows']} clips): the mean, then the seeds {options.seeds}")
    for name, values in accuracies.items():
        print(f"  {name:<24}{statistics.mean(values):.3f}  ({', '.join(f'{value:.3f}' for value in values)})")


if __name__ == "__main__":
    main()
