"""Small helpers that several packages share. None imports torch."""
