"""Renders model cards, and publishes models and data sets on the Hugging Face Hub."""
