"""Typed configs, YAML, and users' functions with their fingerprints."""
