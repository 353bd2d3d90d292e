"""Views of videos and episodes: some of a store's samples, with more columns and no copy."""
