"""The kinds `sequences` and `items`: user histories, and the items in them."""
