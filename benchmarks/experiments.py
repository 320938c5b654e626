"""The options, tables and error handling that the scripts for the papers' experiments share."""

import argparse
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mmseq2set
from mmseq2set.benchmarking.tables import build_benchmark_table
from mmseq2set.evaluation.formatting import build_comparison_tables, format_tables
from mmseq2set.training.arguments import read_recipe
from mmseq2set.utils.files import check_output_path, exit_on_sigterm, write_atomically


def create_parser(description: str | None, data_help: str = "a prepared dataset") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help=data_help)
    parser.add_argument("--output", type=Path, required=True, help="the directory for runs and results")
    parser.add_argument("--seeds", type=int, choices=range(1, 101), default=3, metavar="N", help="(default: 3)")
    parser.add_argument("--settings", metavar="FILE.yaml", help="training settings that override the recipe's")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="runs to train in parallel (default: 1)")
    parser.add_argument("--overwrite", action="store_true", help="replace result files that no experiment wrote")
    return parser


@dataclass
class Experiment:
    """The options of `create_parser`, with `--settings` parsed."""

    directory: Path
    seed_count: int
    settings: dict
    jobs: int
    overwrite: bool

    @classmethod
    def from_options(cls, options: argparse.Namespace) -> "Experiment":
        settings = read_recipe(options.settings) if options.settings else {}
        return cls(options.output, options.seeds, settings, options.jobs, options.overwrite)

    def run_table(self, name: str, title: str, dataset: str | Path, systems: dict[str, dict], **options) -> None:
        """Run `mmseq2set.benchmark`. Print its table and the tests of every score, and save them as `name.txt`."""
        text_path = self.directory / f"{name}.txt"
        overwrite_text = self.overwrite or text_path.with_suffix(".json").exists()  # then an earlier run wrote it
        check_output_path(text_path, overwrite=overwrite_text)
        result = mmseq2set.benchmark(
            dataset,
            systems,
            self.directory,
            seeds=self.seed_count,
            settings=self.settings,
            jobs=self.jobs,
            name=name,
            overwrite=self.overwrite,
            **options,
        )
        table = build_benchmark_table(result)
        _, *details = build_comparison_tables(result, result["scores"])
        text = format_tables([table._replace(title=f"{title}. {table.title}"), *details]) + "\n"
        with write_atomically(text_path, overwrite=overwrite_text) as temporary_path:
            temporary_path.write_text(text, "utf-8")
        print(text)


def run_script(main: Callable[[], None]) -> None:
    """Run `main` with the package's log, and turn invalid input into a one-line error."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mmseq2set").setLevel(logging.INFO)
    try:
        with exit_on_sigterm():
            main()
    except (ValueError, OSError, ImportError) as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit("Interrupted. Run the same command again to resume.") from None
