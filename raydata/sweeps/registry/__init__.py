"""Saved models, their versions and their predictions."""
