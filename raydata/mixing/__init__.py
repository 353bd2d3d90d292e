"""Several stores as one, by weights."""
