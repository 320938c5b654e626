"""Prepare MINE, so that `load_dataset("mine")` opens it. See docs/how-to/mosei-and-mine.md.

    python datasets_scripts/mine.py DOWNLOAD [--output mine]

This is `mmseq2set prepare mine`. From Python, call `mmseq2set.data.mine.prepare_mine`.
"""

import sys

from mmseq2set.cli import main

if __name__ == "__main__":
    main(["prepare", "mine", *sys.argv[1:]])
