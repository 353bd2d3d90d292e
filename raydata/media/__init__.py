"""Indexing, decoding and caching of frames, for every kind that reads video files.

`decode`, `decord_decode` and `probe` run in a child process, which starts once for each actor and
after each crash. So they import only `ffmpeg`, `index` and `crops` from here, and no config, store
or Ray. The other modules do not import FFmpeg until they need it.
"""
