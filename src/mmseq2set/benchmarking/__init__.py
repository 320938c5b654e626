"""Trains several systems on one dataset, and writes the table that compares them."""
