"""Readers that turn files into Arrow."""
