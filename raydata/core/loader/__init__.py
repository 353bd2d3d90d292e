"""The cursor, its feeds, prefetching, ranks and tensors."""
