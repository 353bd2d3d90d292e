"""The `table` kind: rows of features and a target."""
