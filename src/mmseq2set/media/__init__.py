"""Files and texts to features through pretrained encoders, and the cache of those."""
