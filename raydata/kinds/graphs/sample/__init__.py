"""Samples subgraphs across the parts of a stored graph."""
