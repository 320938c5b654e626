"""Train a model, on one process or many. It takes the flags of `mmseq2set train`.

    accelerate launch examples/train.py                                    # the built-in generated data
    accelerate launch examples/train.py --dataset mosei --recipe paper     # the paper's model and settings
    accelerate launch examples/train.py --help

In Python the same run is `mmseq2set.train("mosei", recipe="paper")`.
"""

import sys

from mmseq2set.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
