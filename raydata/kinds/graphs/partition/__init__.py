"""Cuts a graph into parts, and sorts its edges by part."""
