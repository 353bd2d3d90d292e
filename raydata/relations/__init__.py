"""The `relations` kind: typed edges with negatives, for link prediction."""
