"""Columns that a function computes from the samples."""
