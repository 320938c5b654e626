"""Training data of the starter: public corpora, generated audio, and rows that combine them."""
