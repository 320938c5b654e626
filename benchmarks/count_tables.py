"""Prints and saves the papers' tables of label counts, which need no training."""

import pandas as pd
from experiments import Experiment

from mmseq2set.utils.files import write_atomically


def write_count_table(experiment: Experiment, name: str, title: str, table: pd.DataFrame | pd.Series) -> None:
    """Print `table`, and write it as `name.md`. A file with other content is replaced only with `--overwrite`."""
    text = f"{title}\n\n{table.to_markdown()}\n"
    path = experiment.directory / f"{name}.md"
    is_current = path.is_file() and path.read_text("utf-8") == text
    with write_atomically(path, overwrite=experiment.overwrite or is_current) as temporary_path:
        temporary_path.write_text(text, "utf-8")
    print(text)
