"""The one path from rows to predictions: feature extraction, the cache, batching, and running a model over batches."""

# Importing transformers registers the pipeline, which imports this package, so it must come first.
import transformers  # noqa: F401
