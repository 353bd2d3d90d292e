"""Storage, listing, the node cache and secrets."""
