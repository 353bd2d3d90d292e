"""Indexing and decoding of frames, for every kind that reads video files."""
