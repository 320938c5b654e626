"""Prepare CMU-MOSEI, so that `load_dataset("mosei")` opens it. See docs/how-to/mosei-and-mine.md.

    python datasets_scripts/mosei.py DOWNLOAD [--output mosei]

This is `mmseq2set prepare mosei`. From Python, call `mmseq2set.data.mosei.prepare_mosei`.
"""

import sys

from mmseq2set.cli import main

if __name__ == "__main__":
    main(["prepare", "mosei", *sys.argv[1:]])
