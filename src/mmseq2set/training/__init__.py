"""Training. `trainer.train` is the entry point, and its module docstring lists the steps of a run."""
