"""The search: what it tries next, and the Tune experiment that runs it."""
