"""The `video` kind: an index of frames at ingest, clips decoded in actors at load time."""
