"""The model, its config and its processor. modeling_mms2s.py explains the design."""

# Importing transformers registers the classes of this package (see mmseq2set/__init__.py), so it must come first.
import transformers  # noqa: F401
