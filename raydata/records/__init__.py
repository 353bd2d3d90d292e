"""What the columns of a table mean, once for all kinds: roles, ids, splits and filters."""
