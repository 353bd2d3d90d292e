"""Robot episodes: every step is a sample."""
